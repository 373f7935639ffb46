"""The inputs at which kernels break, made from those that the caller gave."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad._implicit.calculus import is_continuous
from nthgrad.check._calling.maps import Tensors, typical, wide
from nthgrad.check._comparing.rounding import precision

_LARGER = 40  # Then exp overflows in every dtype, and a sum of squares does in float16.
_SMALLER = 512  # Then a variance is as small as the usual epsilons.
_BELOW = 256  # So far below zero, exp underflows.
_NORMAL = 128  # Times the least normal number, a tensor has few subnormal elements.
_ZERO_EVERY = 5
_MASKED = -1e4  # An additive mask has such values.
_APART = 4  # Sizes that differ by this factor are unlike.
_LEAST = 4  # A shorter axis may be in order by chance.


class Variant(NamedTuple):
    range: str
    words: str  # They follow "With".
    change: Callable[[Tensor, float], Tensor]  # Also gets the tensor's size.
    is_for_data: bool = False  # Tensors with fewer axes than the others stay, as weights do.


def _larger(tensor: Tensor, _size: float) -> Tensor:
    return tensor * _LARGER


def _smaller(times: int, tensor: Tensor, size: float) -> Tensor:
    # One with no negative element may be a variance, which shrinks twice as fast.
    factor = times ** -(1 + _is_not_negative(tensor))
    least = _NORMAL * torch.finfo(tensor.dtype).tiny / size
    return tensor * min(1.0, max(factor, least))


def _offset(tensor: Tensor, size: float) -> Tensor:
    """The elements keep half of their digits, so a difference of their squares keeps none."""
    return _shifted(torch.finfo(tensor.dtype).eps ** -0.5, tensor, size)


def _shifted(times: float, tensor: Tensor, size: float) -> Tensor:
    return tensor + times * size


def _with_zeros(tensor: Tensor, _size: float) -> Tensor:
    """Tensors of one shape get theirs in the same places."""
    result = tensor.clone(memory_format=torch.contiguous_format)
    result.view(-1)[::_ZERO_EVERY] = 0
    if result.ndim > 1:
        result[..., 0, :] = result[..., 0] = 0
    return result


def _with_ties(tensor: Tensor, _size: float) -> Tensor:
    for axis in range(tensor.ndim)[-2:]:
        places = torch.arange(tensor.shape[axis], device=tensor.device)
        tensor = tensor.index_select(axis, places // 2 * 2)
    return tensor


def _with_a_row_of(value: bool, mask: Tensor, _size: float) -> Tensor:
    """Either value of a Boolean mask may be the one that hides."""
    result = mask.clone(memory_format=torch.contiguous_format)
    is_additive = _is_additive_mask(mask)
    result.view(-1, mask.shape[-1])[0] = (0 if value else mask.min()) if is_additive else value
    return result


VARIANTS = (
    Variant("large", f"inputs {_LARGER} times larger", _larger),
    Variant("small", f"data {_SMALLER} times smaller", partial(_smaller, _SMALLER), True),
    Variant("small", f"all inputs {_SMALLER} times smaller", partial(_smaller, _SMALLER)),
    Variant("small", f"data {_SMALLER**2:,} times smaller", partial(_smaller, _SMALLER**2), True),
    Variant("offset", "inputs far above zero", _offset),
    Variant("offset", "inputs far below zero", partial(_shifted, -_BELOW)),
    Variant("zeros", "exact zeros", _with_zeros),
    Variant("ties", "neighbours that are equal", _with_ties),
    Variant("masked", "a mask whose first row is all false", partial(_with_a_row_of, False)),
    Variant("masked", "a mask whose first row is all true", partial(_with_a_row_of, True)),
)
FAR = ("large", "offset")  # Those at which a kernel may overflow.


class Ranges:
    """Changes tensors, but keeps what they plainly have in common with all valid inputs."""

    def __init__(self, tensors: Tensors, is_free: Sequence[bool]) -> None:
        """The free tensors change, and masks. Other shares, such as soft targets, get zeros."""
        self._tensors = tensors
        usable = {i: t for i, t in enumerate(tensors) if t.layout == torch.strided and t.numel()}
        masks = [i for i, t in usable.items() if t.ndim and _is_mask(t)]
        data = {i: t for i, t in usable.items() if i not in masks and _is_data(t)}
        self._free = [i for i in data if is_free[i]]
        shares = [i for i, t in data.items() if _is_share(t)]
        self._places = {"masked": masks, "zeros": sorted({*self._free, *shares})}
        traits = [_is_not_negative, _is_not_positive, _is_increasing, _is_symmetric, _is_triangular]
        # Beside other data, numbers in [0, 1] are gates or shares. Alone, they came from `rand`.
        traits += [] if {*self._free} <= {*shares} else [_is_share]
        self._traits = {i: [has for has in traits if has(t)] for i, t in data.items()}
        self._norms = {i: _unit_norm(t) for i, t in data.items()}
        self._sizes: dict[int, float] = {}
        for place in self._free:  # Tensors of about one size get one offset, and so stay close.
            size = _size_of(tensors[place])
            alike = (each for each in self._sizes.values() if 1 / _APART < each / size < _APART)
            self._sizes[place] = next(alike, size)

    def changed(self, variant: Variant) -> list[Tensor] | None:
        """Returns None if the variant has nothing to change."""
        tensors = [*self._tensors]
        most = max((tensors[place].ndim for place in self._free), default=0)
        for place in self._places.get(variant.range, self._free):
            old = tensors[place]
            if variant.is_for_data and old.ndim < most:
                continue
            new = variant.change(old, self._sizes.get(place, 1.0))
            if order := self._norms.get(place):
                norms = new.norm(order, -1, True)
                new = (new / norms).where(norms > 0, old)
            is_valid = variant.range == "masked" or bool((new.isfinite() == old.isfinite()).all())
            if is_valid and all(has(new) for has in self._traits.get(place, ())):
                tensors[place] = old if torch.equal(new, old) else new
        return None if all(a is b for a, b in zip(tensors, self._tensors, strict=True)) else tensors


def centred(tensors: Tensors) -> list[Tensor] | None:
    """Take the offset from each tensor that has one, along any axis. Returns None if none has."""

    def without_offset(tensor: Tensor) -> Tensor:
        def rests() -> Iterator[Tensor]:
            for axis in (axis for axis, length in enumerate(tensor.shape) if length > 1):
                yield tensor - tensor.mean(axis, True)

        rest = min(rests(), key=_size_of, default=tensor)
        return rest if _APART * _size_of(rest) < _size_of(tensor) else tensor

    found = [without_offset(tensor) for tensor in tensors]
    return None if all(a is b for a, b in zip(found, tensors, strict=True)) else found


def _size_of(tensor: Tensor) -> float:
    return typical(wide(tensor)) or 1.0


def _is_data(tensor: Tensor) -> bool:
    """A single number is a setting, and whole numbers are counts or labels."""
    return is_continuous(tensor) and tensor.ndim > 0 and bool(wide(tensor).frac().any())


def _is_mask(tensor: Tensor) -> bool:
    if tensor.dtype == torch.bool or _is_additive_mask(tensor):
        return True
    is_binary = tensor.ndim > 1 and bool(((tensor == 0) | (tensor == 1)).all())
    return is_binary and not tensor.is_complex() and not bool((tensor.sum(-1) == 1).all())


def _is_additive_mask(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or not (hidden := tensor <= _MASKED).any():
        return False
    return bool(((tensor == 0) | hidden).all())


def _is_not_negative(tensor: Tensor) -> bool:
    return not (tensor.is_complex() or (tensor < 0).any())


def _is_not_positive(tensor: Tensor) -> bool:
    return _is_not_negative(-tensor)


def _is_share(tensor: Tensor) -> bool:
    return _is_not_negative(tensor) and not (tensor > 1).any()


def _is_increasing(tensor: Tensor) -> bool:
    is_long = tensor.shape[-1] >= _LEAST and not tensor.is_complex()
    return is_long and bool((tensor.diff() > 0).all())


def _is_symmetric(tensor: Tensor) -> bool:
    return tensor.ndim > 1 and tensor.shape[-1] > 1 and torch.equal(tensor, tensor.mH)


def _is_triangular(tensor: Tensor) -> bool:
    is_matrix = tensor.ndim > 1 and min(tensor.shape[-2:]) > 1
    return is_matrix and not (tensor.triu(1).any() and tensor.tril(-1).any())


def _unit_norm(tensor: Tensor) -> int:
    """Return 1 if the rows are probabilities, 2 if they are unit vectors, and otherwise 0."""
    reach = precision([tensor]).agreement
    is_unit = (bool(((tensor.norm(order, -1) - 1).abs() < reach).all()) for order in (1, 2))
    return next((order for order, holds in enumerate(is_unit, 1) if holds), 0)
