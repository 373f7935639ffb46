"""Taking arguments as NumPy and nibabel give them."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nthgrad._core import arguments
from nthgrad._core.private import dispatcher, internals, transforms

_NUMBERS = int, float, complex, bool


def as_tensor(function: str, name: str, value: Any) -> Tensor:
    """Share an array's memory, unless it is flipped, misaligned or of the other byte order."""
    if isinstance(value, Tensor):
        return arguments.check_dense(function, name, value)
    if torch.compiler.is_dynamo_compiling():  # It takes arrays for tensors in any case.
        return torch.as_tensor(value)
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"{function}: {name} must hold numbers, got {array.dtype}.")
    size, flags = array.itemsize, array.flags
    is_strided = flags.forc and 1 not in array.shape and array.size  # Then nothing is flipped.
    is_strided = is_strided or not any(step < 0 or step % size for step in array.strides)
    if not (array.dtype.isnative and flags.aligned and is_strided):
        array = array.astype(array.dtype.newbyteorder("="), "K")
    elif not flags.writeable:  # PyTorch would warn that it might write.
        interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return torch.from_numpy(array)


def like(result: Tensor, given: Any) -> Any:
    """Arrays give arrays."""
    return result if isinstance(given, Tensor) else result.numpy(force=True)


def is_fixed(tensor: Tensor) -> bool:
    """Whether a tensor is no more than its numbers, which may be read."""
    if torch.compiler.is_compiling() or not dispatcher.has_values(tensor):
        return False
    return not transforms.carries_derivative(tensor)


def as_numbers(function: str, name: str, value: Any) -> Any:
    """Return a number or nested lists of numbers. Tensors that are more than that stay in place."""
    if type(value) in _NUMBERS:
        return value
    if isinstance(value, (list, tuple)):
        return [x if type(x) in _NUMBERS else as_numbers(function, name, x) for x in value]
    if isinstance(value, Tensor):
        return value.tolist() if is_fixed(arguments.check_dense(function, name, value)) else value
    found = as_tensor(function, name, value)
    return found if torch.compiler.is_dynamo_compiling() else found.tolist()


def has_tensors(numbers: Any) -> bool:
    if isinstance(numbers, list):
        for each in numbers:
            if type(each) not in _NUMBERS and has_tensors(each):
                return True
    return isinstance(numbers, Tensor)


def widest(like: Tensor, wanted: torch.dtype = torch.float64) -> torch.dtype:
    """Return the real dtype that is wanted, or float32 on Apple's GPUs, which have no float64."""
    return torch.float32 if like.is_mps else wanted


def stacked(numbers: Any, like: Tensor) -> Tensor:
    """Return what `as_numbers` gave as one tensor, in the widest dtype of the device of `like`."""
    wide = widest(like)
    if isinstance(numbers, Tensor):
        if numbers.dtype == wide and numbers.device == like.device:
            return numbers
        return numbers.to(widest(numbers, wide)).to(like.device).to(wide)
    if has_tensors(numbers):
        return torch.stack([stacked(each, like) for each in numbers])
    return torch.tensor(numbers, dtype=wide, device=like.device)


def shape_of(numbers: Any) -> tuple[int, ...] | None:
    """Return None for lists of unlike lengths."""
    if not isinstance(numbers, list):
        return (*numbers.shape,) if isinstance(numbers, Tensor) else ()
    shapes = [() if type(each) in _NUMBERS else shape_of(each) for each in numbers] or [()]
    is_even = shapes[0] is not None and shapes.count(shapes[0]) == len(shapes)
    return (len(numbers), *shapes[0]) if is_even else None  # type: ignore[misc]


def are_finite(numbers: Any, demand: str) -> bool:
    """Whether they are real and finite. `demand` is as in `holds`."""
    if isinstance(numbers, list):
        for each in numbers:
            if not (each - each == 0 if type(each) in (int, float) else are_finite(each, demand)):
                return False
        return True
    if not isinstance(numbers, Tensor):
        return not isinstance(numbers, complex) and -math.inf < numbers < math.inf
    return holds(numbers.isfinite(), demand)


def holds(condition: Tensor | bool, demand: str) -> bool:
    """Whether it is true throughout. A recorded graph checks when it runs, and raises `demand`."""
    if not isinstance(condition, Tensor):
        return condition
    if torch.compiler.is_compiling() or not dispatcher.has_values(condition):
        internals.assert_in_graph(condition, demand)
        return True
    return not transforms.in_any_batch(~condition).any()


def require(condition: Tensor, message: str) -> None:
    if not holds(condition, message):
        raise ValueError(message)


def as_spacing(function: str, spacing: Any, dims: int, like: Tensor) -> Tensor:
    demand = f"{function}: spacing must be 1 or {dims} positive numbers"
    numbers = as_numbers(function, "spacing", spacing)
    is_fit = shape_of(numbers) in ((), (dims,)) and are_finite(numbers, demand)
    if not (is_fit and holds((steps := stacked(numbers, like)) > 0, demand)):
        raise ValueError(f"{demand}, got {spacing}.")
    return steps
