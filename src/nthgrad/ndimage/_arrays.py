"""Taking arrays or tensors in, and giving the same kind back, in SciPy's dtypes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nthgrad._core import arguments, arrays
from nthgrad._core.memory import require_room
from nthgrad._core.private import internals

_MODES = (
    "reflect",
    "grid-mirror",
    "constant",
    "grid-constant",
    "nearest",
    "mirror",
    "grid-wrap",
    "wrap",
)
_SINGLE = torch.float16, torch.bfloat16, torch.float32, torch.complex64


class ArgumentError(ValueError, RuntimeError):
    """SciPy raises either, and programs catch them."""


def read_mode(function: str, mode: str) -> str:
    if mode not in _MODES:
        raise ArgumentError(f"{function}: mode must be one of {_MODES}, got {mode!r}.")
    return "reflect" if mode == "grid-mirror" else mode


def read_order(function: str, order: int, least: int = 0) -> str:
    """Return the name of the interpolation mode."""
    if order not in range(least, 6):
        raise ArgumentError(f"{function}: order must be from {least} to 5, got {order!r}.")
    return ("half-up", "bilinear")[order] if order < 2 else f"bspline{order}"


def read_axis(function: str, name: str, axis: int, count: int) -> int:
    return arguments.check_integer(function, name, axis, -count, count - 1) % count


def for_each_axis(function: str, name: str, value: Any, count: int) -> list[Any]:
    is_one = value is None or isinstance(value, (str, int, float)) or getattr(value, "ndim", 1) == 0
    if len(values := [value] * count if is_one else list(value)) != count:
        raise ArgumentError(
            f"{function}: {name} must have 1 or {count} entries, got {len(values)}."
        )
    return values


# Takes real or integer data, the value outside it, and the result's dtype.
Compute = Callable[[Tensor, Any, torch.dtype], Tensor]


class ArrayJob:
    """One call's input, and what to make of its result. `output` is None, a dtype or an array."""

    def __init__(self, function: str, input: Any, output: Any) -> None:
        self.function, self._given = function, input
        self.input = arrays.as_tensor(function, "input", input)
        self._destination: Any = output if isinstance(output, (Tensor, np.ndarray)) else None
        dtype = output.dtype if self._destination is not None else output
        if dtype is not None and not isinstance(dtype, torch.dtype):
            dtype = _dtype_of(function, dtype)
        self.dtype: torch.dtype = dtype or self.input.dtype
        if self.input.is_complex() and not self.dtype.is_complex:
            if self._destination is not None:
                raise ArgumentError(f"{function}: output must be complex as input is, got {dtype}.")
            self.dtype = torch.promote_types(self.dtype, torch.complex64)
        # SciPy works in float64. Only where nothing finer than float32 comes or goes does this not.
        is_single = self.input.dtype in _SINGLE and self.dtype in _SINGLE
        self.real = torch.float32 if is_single else arrays.widest(self.input)

    def numbers(self, name: str, value: Any) -> Any:
        """Return finite numbers, as `arrays.as_numbers` does."""
        demand = f"{self.function}: {name} must be finite"
        if not arrays.are_finite(found := arrays.as_numbers(self.function, name, value), demand):
            raise ArgumentError(f"{demand}, got {value}.")
        return found

    def for_each_axis(self, name: str, value: Any) -> list[Any]:
        found = for_each_axis(self.function, name, self.numbers(name, value), self.input.ndim)
        if arrays.shape_of(found) != (len(found),):
            raise ArgumentError(f"{self.function}: {name} must be a list of numbers, got {value}.")
        return found

    def shape(self, default: Sequence[int]) -> Sequence[int]:
        return default if self._destination is None else self._destination.shape

    def run(self, shape: Sequence[int], compute: Compute, cval: Any) -> Any:
        function, shape, data, dtype = self.function, (*shape,), self.input, self.dtype
        if self._destination is not None and (*self._destination.shape,) != shape:
            raise ArgumentError(
                f"{function}: output must have shape {shape}, got {self.shape(shape)}."
            )
        require_room(function, shape, data)
        outside = arrays.as_numbers(function, "cval", cval)
        if arrays.shape_of(outside) != ():
            raise ArgumentError(f"{function}: cval must be one number, got {cval}.")
        outside = outside.to(data.device) if isinstance(outside, Tensor) else outside
        if 0 in (*shape, *data.shape):
            result = data.new_zeros(shape, dtype=dtype)
        elif data.is_complex():
            parts = zip(
                (data.real, data.imag), ((outside + 0j).real, (outside + 0j).imag), strict=True
            )
            result = torch.complex(*(compute(a, b, self.real) for a, b in parts)).to(dtype)
        else:
            outside = outside.real if isinstance(outside, complex) else outside
            result = compute(data, outside, self.real if dtype.is_complex else dtype)
            result = result if result.dtype == dtype else result.to(dtype)
        result = result.contiguous() if data.is_contiguous() else result
        if self._destination is None:
            return arrays.like(result, self._given)
        self._destination[...] = arrays.like(result, self._destination)
        return self._destination


@internals.constant_when_compiled
def _dtype_of(function: str, dtype: Any) -> torch.dtype:
    return arrays.as_tensor(function, "output", np.empty(0, dtype)).dtype
