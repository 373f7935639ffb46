"""Running a float64 reference with the rounding errors that a correct kernel may have.

A correct kernel computes and sums in float32, in any order. It rounds to its inputs' dtype what it
feeds to a matrix product, and a few results that it saves, such as a softmax's.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad.check._calling.randomness import Stream

# The relative errors of float32 and of float64 arithmetic, with room for long sums in any order.
SINGLE, DOUBLE = 2.0**-19, 2.0**-44

_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot", "convolution"}
_PRODUCTS |= {"convolution_backward"}
_ARITHMETIC = _PRODUCTS | {"add", "sub", "rsub", "mul", "div", "pow", "exp", "log", "sigmoid"}
_ARITHMETIC |= {"sum", "mean", "var", "cumsum", "logsumexp", "_log_softmax", "erf"}
# The places of the results that may be saved in low precision.
_SAVED = {name: [0] for name in ("_softmax", "mean", "rsqrt", "sqrt", "tanh", "linalg_vector_norm")}
_SAVED |= {"native_layer_norm": [1, 2], "native_group_norm": [1, 2], "_fused_rms_norm": [1]}


def unit(dtype: torch.dtype) -> float:
    """Return the largest relative error of one step of a kernel that stores this dtype."""
    eps = torch.finfo(dtype).eps
    return eps / 2 if eps > 1e-5 else SINGLE if eps > 1e-10 else DOUBLE


class Rounding:
    """Give it to `watching_operations`."""

    def __init__(self, dtype: torch.dtype, stream: Stream) -> None:
        self.is_backward, self._dtype, self._stream = False, dtype, stream
        self._coarse, self._fine = unit(dtype), min(unit(dtype), SINGLE)

    def stored(self, tensor: Tensor) -> Tensor:
        """Return `tensor` with an error like that of rounding it to the dtype."""
        info = torch.finfo(self._dtype)
        gradual = tensor.abs().clamp(max=info.tiny * info.eps / 2)  # Of a subnormal number.
        return tensor + self._noise(tensor) * (self._coarse * tensor.abs() + gradual).nan_to_num(
            0, 0
        )

    def computed(self, tensor: Tensor) -> Tensor:
        return tensor * (1 + self._fine * self._noise(tensor))

    def __call__(self, name: str, run: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        varies = [_is_real(a) and (self.is_backward or a.requires_grad) for a in arguments]
        if name in _PRODUCTS:
            pairs = zip(arguments, varies, strict=True)
            arguments = [_unless_exact(a, self._dtype, self.stored) if v else a for a, v in pairs]
        result = run(*arguments)
        saved = [0] if "attention" in name and not self.is_backward else _SAVED.get(name, [])
        if not (saved and any(varies)) and name in _ARITHMETIC and _is_real(result):
            change = self.computed
            return change(result) if any(varies) else _unless_exact(result, torch.float32, change)
        for place in saved if any(varies) else ():
            target = result[place] if isinstance(result, tuple) else result
            target.copy_(self.stored(target))
        return result

    def _noise(self, like: Tensor) -> Tensor:
        return self._stream.uniform(like.shape, -1.0).to(like.device, like.dtype.to_real())


def _is_real(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.layout == torch.strided


def _unless_exact(tensor: Tensor, dtype: torch.dtype, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Change the elements that `dtype` cannot hold."""
    return tensor.where(tensor.to(dtype) == tensor, change(tensor))
