"""The model of rounding: what it may do to a result, in every check.

A correct operator gives the exact result of inputs that are off by one `unit`. So the way to learn
how far a result may move is to move the inputs that far, and look. Where the operator's steps can
be seen and it runs in float64, `Rounding` disturbs those steps too. Differences measure their own
noise, and `Precision` gives the least that they assume.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nthgrad._implicit.calculus import is_continuous
from nthgrad.check._calling.maps import Tensors, bands, largest, shaped, typical, wide
from nthgrad.check._calling.randomness import Stream

_HALF, SINGLE = torch.finfo(torch.float16).eps, torch.finfo(torch.float32).eps
_SINGLE_UNIT = 2.0**-19

_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot", "convolution"}
_PRODUCTS |= {"convolution_backward"}
_ARITHMETIC = _PRODUCTS | {"add", "sub", "rsub", "mul", "div", "pow", "exp", "log", "sigmoid"}
_ARITHMETIC |= {"sum", "mean", "var", "cumsum", "logsumexp", "_log_softmax", "erf"}
# The places of the results that may be saved in low precision.
_SAVED = {name: [0] for name in ("_softmax", "mean", "rsqrt", "sqrt", "tanh", "linalg_vector_norm")}
_SAVED |= {"native_layer_norm": [1, 2], "native_group_norm": [1, 2], "_fused_rms_norm": [1]}
_SAVED |= {"native_batch_norm": [1, 2]}


class Precision(NamedTuple):
    """The relative errors that go with a dtype."""

    eps: float
    unit: float  # Of one step. Above half precision it has room for long sums in any order.
    agreement: float  # Between two implementations, without a look at their rounding.
    slope: float  # Between a derivative and differences.

    @classmethod
    def of(cls, eps: float) -> "Precision":
        if eps >= _HALF:
            return cls(eps, eps / 2, 2 * eps, 8 * eps)
        if eps >= SINGLE:
            return cls(eps, _SINGLE_UNIT, 1e-5, 1e-3)
        return cls(eps, 2.0**-44, 1e-10, 1e-5)

    @property
    def is_half(self) -> bool:
        return self.eps >= _HALF

    @property
    def is_double(self) -> bool:
        return self.eps < SINGLE

    @property
    def inner(self) -> float:
        """The unit inside an operator, which computes in float32 at least."""
        return min(self.unit, _SINGLE_UNIT)

    @property
    def last_bits(self) -> float:
        """The least move of the inputs that changes every rounding error."""
        return 4 * self.eps

    @property
    def formula(self) -> float:
        """What any formula of a few steps may lose."""
        return 16 * self.eps

    @property
    def hidden(self) -> float:
        """A change that may vanish in a sum with larger terms."""
        return 64 * self.eps

    @property
    def cancelled(self) -> float:
        """The most that is left of terms that cancel, relative to their size."""
        return 1e3 * self.eps


def coarsest_dtype(tensors: Iterable[Tensor]) -> torch.dtype:
    dtypes = (tensor.dtype.to_real() for tensor in tensors if is_continuous(tensor))
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)


def precision(tensors: Iterable[Tensor]) -> Precision:
    return Precision.of(torch.finfo(coarsest_dtype(tensors)).eps)


def residues(results: Tensors, unit: float) -> list[float]:
    """Return the error of each result that is zero throughout, or 0 for the others.

    Such a one may be computed as a difference of terms as large as the other results.
    """
    sizes = [largest(wide(result)) if is_continuous(result) else 0.0 for result in results]
    residue = unit * max(sizes, default=0.0)
    return [8 * residue * (size < residue) for size in sizes]


def nudged(point: Tensors, unit: float, stream: Stream) -> tuple[list[Tensor], list[Tensor]]:
    """Return two points on opposite sides of `point`, each a rounding error away."""
    above, below = [], []
    for tensor in point:
        vector = wide(tensor)
        sizes = vector.abs().nan_to_num_(0.0, 0.0)
        # A small element is often added to a larger one, and rounded as that.
        if not bands(vector):
            sizes += min(typical(sizes) or 1.0, 1.0)
        sizes *= unit * stream.signs(sizes.shape)
        above.append(shaped(vector + sizes, tensor))
        below.append(shaped(vector - sizes, tensor))
    return above, below


class Rounding:
    """Gives a float64 reference a correct kernel's errors, through `watching_operations`.

    Such a kernel computes and sums in float32, in any order. It rounds to its inputs' dtype what it
    feeds to a matrix product, and a few results that it saves, such as a softmax's. Two of these
    with one `seed` and opposite `sign` make opposite errors.
    """

    def __init__(self, dtype: torch.dtype, seed: int, sign: int) -> None:
        self.is_backward, self._dtype, self._stream, self._sign = False, dtype, Stream(seed), sign
        self._precision = Precision.of(torch.finfo(dtype).eps)

    def stored(self, tensor: Tensor) -> Tensor:
        """Return `tensor` with an error like that of rounding it to the dtype."""
        info = torch.finfo(self._dtype)
        gradual = tensor.abs().clamp(max=info.tiny * info.eps / 2)  # Of a subnormal number.
        size = self._precision.unit * tensor.abs() + gradual
        return tensor + self._noise(tensor) * size.nan_to_num(0, 0)

    def _computed(self, tensor: Tensor) -> Tensor:
        return tensor * (1 + self._precision.inner * self._noise(tensor))

    def __call__(self, name: str, run: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        varies = [_is_real(a) and (self.is_backward or a.requires_grad) for a in arguments]
        if name in _PRODUCTS:
            pairs = zip(arguments, varies, strict=True)
            arguments = [_unless_exact(a, self._dtype, self.stored) if v else a for a, v in pairs]
        result = run(*arguments)
        saved = [0] if "attention" in name and not self.is_backward else _SAVED.get(name, [])
        if not (saved and any(varies)) and name in _ARITHMETIC and _is_real(result):
            change = self._computed
            return change(result) if any(varies) else _unless_exact(result, torch.float32, change)
        for place in saved if any(varies) else ():
            target = result[place] if isinstance(result, tuple) else result
            target.copy_(self.stored(target))
        if name == "_softmax" and any(varies):  # It may be made again from its log-sum-exp.
            top = arguments[0].amax(arguments[1], True).nan_to_num(0.0, 0.0, 0.0)
            result.mul_((self._computed(top) - top).exp())
        return result

    def _noise(self, like: Tensor) -> Tensor:
        noise = self._sign * self._stream.uniform(like.shape, -1.0)
        return noise.to(like.device, like.dtype.to_real())


def _is_real(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.layout == torch.strided


def _unless_exact(tensor: Tensor, dtype: torch.dtype, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Change the elements that `dtype` cannot hold."""
    return tensor.where(tensor.to(dtype) == tensor, change(tensor))
