"""Taking arrays or tensors in, and giving the same kind back, in SciPy's dtypes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nthgrad._core import arguments
from nthgrad._core.memory import require_room
from nthgrad._core.private import transforms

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


class ArgumentError(ValueError, RuntimeError):
    """SciPy raises either, and programs catch them."""


def as_tensor(function: str, name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return arguments.check_dense(function, name, value)
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"{function}: {name} must hold numbers, got {array.dtype}.")
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W", "A"]))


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
    is_one = (
        value.ndim == 0
        if isinstance(value, Tensor)
        else isinstance(value, str) or not np.iterable(value)
    )
    if len(values := [value] * count if is_one else list(value)) != count:
        raise ArgumentError(
            f"{function}: {name} must have 1 or {count} entries, got {len(values)}."
        )
    return values


def needs_derivative(value: Any) -> bool:
    return any(
        isinstance(v, Tensor) and transforms.carries_derivative(v)
        for v in transforms.flatten(value)[0]
    )


class Job:
    """One call's input, and what to make of its result. `output` is None, a dtype or an array."""

    def __init__(self, function: str, input: Any, output: Any) -> None:
        self.function, self._gives_array = function, not isinstance(input, Tensor)
        self.input = as_tensor(function, "input", input)
        self._destination: Any = output if isinstance(output, Tensor | np.ndarray) else None
        dtype = output.dtype if self._destination is not None else output
        if dtype is not None and not isinstance(dtype, torch.dtype):
            dtype = as_tensor(function, "output", np.empty(0, dtype)).dtype
        self.dtype: torch.dtype = dtype or self.input.dtype
        if self.input.is_complex() and not self.dtype.is_complex:
            if self._destination is not None:
                raise ArgumentError(f"{function}: output must be complex as input is, got {dtype}.")
            self.dtype = torch.promote_types(self.dtype, torch.complex64)
        # SciPy works in float64. Only where nothing finer than float32 comes or goes does this not.
        ends = self.input.dtype, self.dtype
        is_single = all(
            (d.is_floating_point or d.is_complex) and d.to_real().itemsize < 8 for d in ends
        )
        self.real = torch.float32 if is_single or self.input.is_mps else torch.float64

    def numbers(self, name: str, value: Any) -> Tensor:
        """Return finite numbers as a tensor. Any tensors among them keep their derivatives."""
        if isinstance(value, list | tuple) and any(
            isinstance(v, Tensor) for v in transforms.flatten(value)[0]
        ):
            return torch.stack([self.numbers(name, each) for each in value])
        wide = torch.float32 if self.input.is_mps else torch.float64
        found = as_tensor(self.function, name, value).to(self.input.device, wide)
        if transforms.in_any_batch(~found.isfinite()).any():
            raise ArgumentError(f"{self.function}: {name} must be finite, got {value}.")
        return found

    def shape(self, default: Sequence[int]) -> Sequence[int]:
        return default if self._destination is None else self._destination.shape

    def run(
        self, shape: Sequence[int], compute: Callable[[Tensor, Tensor], Tensor], cval: Any
    ) -> Any:
        """`compute` takes real data, and the value outside it."""
        function, shape, data = self.function, (*shape,), self.input
        if (*self.shape(shape),) != shape:
            raise ArgumentError(
                f"{function}: output must have shape {shape}, got {self.shape(shape)}."
            )
        require_room(function, shape, data)
        outside = as_tensor(function, "cval", cval).to(data.device)
        arguments.check_shape(function, "cval", outside, ())
        if 0 in (*shape, *data.shape):
            result = data.new_zeros(shape, dtype=self.real)
        elif data.is_complex():
            parts = zip((data.real, data.imag), torch.view_as_real(outside + 0j), strict=True)
            result = torch.complex(
                *(compute(a.to(self.real), b.to(self.real)).to(self.real) for a, b in parts)
            )
        else:
            result = compute(data.to(self.real), outside.to(self.real))
        result = (
            self.rounded(result.clone() if result is data else result).to(self.dtype).contiguous()
        )
        if self._destination is None:
            return result.detach().numpy() if self._gives_array else result
        self._destination[...] = (
            result if isinstance(self._destination, Tensor) else result.detach().cpu().numpy()
        )
        return self._destination

    @property
    def is_whole(self) -> bool:
        return not (self.dtype.is_floating_point or self.dtype.is_complex)

    def rounded(self, result: Tensor) -> Tensor:
        """An integer result takes a half away from zero, and stays within its dtype."""
        if not self.is_whole:
            return result
        if self.dtype == torch.bool:
            return result.trunc()
        limits, whole = torch.iinfo(self.dtype), (result + result.sign() / 2).trunc()
        return whole.clamp(float(limits.min), float(np.nextafter(limits.max + 1.0, 0)))
