"""Storing a real result in any dtype."""

import torch
from torch import Tensor

from nthgrad._jit.formulas import T, V
from nthgrad._jit.numbers import ELEMENTS, I32, I64

_ROUNDINGS = 32  # A sum of taps may be off by so many units in the last place.


def _whole(x: T, dtype: torch.dtype, bits: int, truncates: bool) -> T:
    """Return a number in the dtype's range, whose fraction is still to be cut off.

    Halves go away from zero, as in SciPy. A boolean is true above one half. With `truncates`,
    the fraction is dropped, unless only rounding keeps it from the next integer.
    """
    epsilon = 2.0 ** (-23 if bits == 32 else -52)
    if truncates:
        x = x * (1 + _ROUNDINGS * epsilon)
    elif dtype == torch.bool:
        x = x + (0.5 - _ROUNDINGS * epsilon)
    else:
        x = (x + 0.5).where(x > 0, x - 0.5) if dtype.is_signed else x + 0.5
    low, high = limits(dtype)
    return x.clamp_min(float(low)).clamp_max((high + 1) * (1 - epsilon))


def limits(dtype: torch.dtype) -> tuple[int, int]:
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def stored(x: V, dtype: torch.dtype, truncates: bool = False) -> V:
    """For kernels."""
    if dtype.is_floating_point:
        return x.to(ELEMENTS[dtype])
    wide = I64 if limits(dtype)[1] >= 1 << 31 else I32
    return _whole(x, dtype, x.element.bits, truncates).to(wide).to(ELEMENTS[dtype])


def as_dtype(x: Tensor, dtype: torch.dtype, truncates: bool = False) -> Tensor:
    """For tensors. NaN becomes the least integer."""
    if dtype.is_floating_point or dtype.is_complex or not x.is_floating_point():
        return x.to(dtype)
    x = x.detach().nan_to_num(-torch.inf)
    return _whole(x, dtype, 8 * x.element_size(), truncates).trunc().to(dtype)


def working_for(*dtypes: torch.dtype) -> torch.dtype:
    """Return the real dtype that holds the values of all these."""
    for dtype in dtypes:
        if dtype.itemsize > (4 if dtype.is_floating_point else 2):
            return torch.float64
    return torch.float32


def as_working(tensor: Tensor) -> Tensor:
    return tensor.to(working_for(tensor.dtype))
