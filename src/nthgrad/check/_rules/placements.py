"""A kernel's tensors in awkward memory: between guard bands, unaligned, sliced and transposed."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from nthgrad._implicit.calculus import is_continuous
from nthgrad.check._calling.maps import Map, Sparse, gradients, summary
from nthgrad.check._calling.subject import Subject, same_values
from nthgrad.check._reports import causes
from nthgrad.check._reports.causes import Finding
from nthgrad.check._rules.yardstick import Yardstick

_ALIGNMENT, _WIDEST_BAND = 256, 1 << 16  # In elements.
_GUARDED = "surrounded by NaN"


class _Arena:
    """Copies each tensor into a larger buffer of its own."""

    def __init__(self, way: str) -> None:
        self._way = way
        self._bands: list[tuple[Tensor, Tensor]] = []

    def place(self, tensor: Tensor) -> Tensor:
        if tensor.layout != torch.strided or not tensor.numel():
            return tensor.clone()
        way, shape = self._way, [*tensor.shape] or [1]
        step = 2 if way == "sliced from wider rows" and len(shape) == 1 else 1
        shape[-1] = shape[-1] * step + 3 * (way == "sliced from wider rows")
        band = -(-min(2 * math.prod(shape[-2:]), _WIDEST_BAND) // _ALIGNMENT) * _ALIGNMENT
        start, count = band + (way == "unaligned"), math.prod(shape)
        # A stray integer may be used as an index, so it is one that the tensor has.
        filler = (
            (math.nan if way == _GUARDED else 0.75)
            if is_continuous(tensor)
            else tensor.flatten()[0].item()
        )
        buffer = tensor.new_full((start + count + band,), filler)
        inner = buffer[start : start + count]
        if way == "transposed":
            view = inner.view(shape[::-1]).permute(*reversed(range(len(shape))))
        else:
            view = inner.view(shape)[..., : (tensor.shape or (1,))[-1] * step : step]
        view = (view if tensor.ndim else view[0]).copy_(tensor)
        self._bands += [(part, part.clone()) for part in (buffer[:start], buffer[start + count :])]
        return view.detach()

    @property
    def is_intact(self) -> bool:
        return all(same_values(*pair) for pair in self._bands)


def findings(
    subject: Subject,
    map: Map,
    cotangents: Sparse | None,
    yardstick: Yardstick,
    note: Callable[[str], None],
) -> Iterator[Finding | None]:
    """`yardstick` holds the gradients for `cotangents`, or the outputs if there are none."""
    for way in (_GUARDED, "unaligned", "sliced from wider rows", "transposed"):
        arena = _Arena(way)
        leaves = [arena.place(tensor).requires_grad_() for tensor in map.point]
        subject.copy = arena.place
        try:
            results = map.call(leaves, False)
        except Exception as error:
            note(f"Inputs that are {way} are refused: {summary(error)}")
            continue
        finally:
            subject.copy = Tensor.clone
        if cotangents is not None:
            placed = {index: arena.place(cotangent) for index, cotangent in cotangents.items()}
            try:
                results = gradients(results, leaves, placed)
            except RuntimeError as error:
                detail = f"The backward fails when the tensors are {way}: {summary(error)}"
                yield Finding(causes.STRIDES, detail)
                continue
        who, what = ("forward", "result") if cotangents is None else ("backward", "gradient")
        if not arena.is_intact:
            yield Finding(
                causes.BOUNDS, f"The {who} writes just outside a tensor that it is given."
            )
        cause = causes.BOUNDS if way == _GUARDED else causes.STRIDES
        yield yardstick.compare(results, cause, f"The {what} changes when the tensors are {way}.")
