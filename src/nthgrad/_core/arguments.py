"""Checks on arguments, with errors that name the function, the expectation and the value."""

import operator
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nthgrad._core.private import internals, soundness

HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (torch.float32, torch.float64, *HALF_DTYPES)


def check_dense(function: str, name: str, value: object) -> Tensor:
    """Require a tensor that is neither sparse nor nested."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{function}: {name} must be a tensor, got {type(value).__name__}.")
    if value.layout != torch.strided or value.is_nested:
        kind = "a nested tensor" if value.is_nested else value.layout
        raise TypeError(f"{function}: {name} must be a dense tensor, got {kind}.")
    check_usable(function, name, value)
    return value


def check_usable(function: str, name: str, tensor: Tensor) -> None:
    """Require that a tensor has its memory, and that PyTorch can be relied on."""
    if torch.compiler.is_dynamo_compiling():
        return
    soundness.require()
    has, needs = internals.bytes_held_and_needed(tensor)
    if has < needs:
        raise ValueError(
            f"{function}: {name} must have a storage of at least {needs} bytes, got {has}. "
            "It may have been freed, as FSDP frees parameters between uses."
        )


def check_floating(function: str, name: str, value: object) -> Tensor:
    """Require a dense tensor of a supported floating-point dtype."""
    tensor = check_dense(function, name, value)
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{function}: {name} must have dtype float64, float32, bfloat16 or float16, "
            f"got {tensor.dtype}."
        )
    return tensor


def check_device(function: str, name: str, value: Tensor, owner: str, like: Tensor) -> None:
    if value.device != like.device:
        raise ValueError(
            f"{function}: {name} must be on the device of {owner}, {like.device}, "
            f"got {value.device}."
        )


def check_dtype_beside(function: str, name: str, value: Tensor, owner: str, like: Tensor) -> None:
    """Require the dtype of `like`, or float32 beside half precision."""
    halved = like.dtype in HALF_DTYPES
    if value.dtype != like.dtype and not (halved and value.dtype == torch.float32):
        raise TypeError(
            f"{function}: {name} must have the dtype of {owner}, {like.dtype}"
            f"{', or torch.float32' if halved else ''}, got {value.dtype}."
        )


def autocast_to_widest(*tensors: Tensor) -> Sequence[Tensor]:
    """Cast as autocast does for PyTorch's sampler: to the wider dtype, or float32 on the CPU."""
    first = tensors[0]
    if not internals.autocast_is_on(first):
        return tensors
    if not first.is_cpu and all(tensor.dtype == first.dtype for tensor in tensors):
        return tensors
    return [tensor.float() if tensor.dtype in HALF_DTYPES else tensor for tensor in tensors]


def check_shape(function: str, name: str, value: Tensor, shape: Sequence[int | str]) -> None:
    """Require `shape`, in which a string labels an axis of any length."""
    if value.ndim == len(shape):
        for expected, length in zip(shape, value.shape, strict=True):
            if not isinstance(expected, str) and expected != length:
                break
        else:
            return
    raise ValueError(
        f"{function}: {name} must have shape ({', '.join(map(str, shape))}), "
        f"got {tuple(value.shape)}."
    )


def check_choice(function: str, name: str, value: object, choices: Collection[object]) -> None:
    if not isinstance(value, (str, int)) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{function}: {name} must be one of {listed}, got {value!r}.")


def check_callable(function: str, name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{function}: {name} must be callable, got {type(value).__name__}.")


def as_flag(function: str, name: str, value: object) -> bool:
    """Read a boolean option, for which None means False."""
    if value is None or value is False:
        return False
    if isinstance(value, str) or value not in (False, True):
        raise TypeError(f"{function}: {name} must be True or False, got {value!r}.")
    return bool(value)


def as_integers(function: str, name: str, value: Sequence[int]) -> tuple[int, ...]:
    """Read a sequence of integers, leaving symbolic ones symbolic."""
    try:
        return tuple(
            item if isinstance(item, (int, torch.SymInt)) else operator.index(item)
            for item in value
        )
    except TypeError:
        raise TypeError(
            f"{function}: {name} must be a sequence of integers, got {value!r}."
        ) from None


def as_lengths(function: str, name: str, value: Sequence[int]) -> tuple[int, ...]:
    lengths = as_integers(function, name, value)
    for length in lengths:
        if length < 0:
            raise ValueError(f"{function}: {name} must have no negative length, got {lengths}.")
    return lengths


def as_real(function: str, name: str, value: object) -> float:
    """Read a plain number. A tensor is refused, since it would get no derivative."""
    if not isinstance(value := plain_number(value), (int, float, Real)):
        raise TypeError(f"{function}: {name} must be a number, got {type(value).__name__}.")
    return float(value)


def plain_number(value: Any) -> Any:
    """Return a NumPy scalar as Python's, and anything else as it is."""
    if type(value) in (int, float, list, tuple) or torch.compiler.is_dynamo_compiling():
        return value
    return value.item() if isinstance(value, (np.generic, np.ndarray)) and not value.ndim else value


def concrete(length: int) -> int:
    """Return a length as a plain integer. Compiled code is then specialised on it."""
    return operator.index(length)


def check_integer(
    function: str, name: str, value: object, low: int, high: int | None = None
) -> int:
    """Require a whole number from `low` to `high`, both included."""
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, Integral)):
        raise TypeError(f"{function}: {name} must be an integer, got {value!r}.")
    number = int(value)
    if number < low or (high is not None and number > high):
        expected = f"at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{function}: {name} must be {expected}, got {number}.")
    return number


def check_count(function: str, name: str, value: object) -> int:
    """Require a whole number of 1 or more."""
    return check_integer(function, name, value, 1)
