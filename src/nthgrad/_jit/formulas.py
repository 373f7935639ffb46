"""The kinds of value that a shared formula computes with."""

from typing import TypeVar

import torch
from torch import Tensor

from nthgrad._jit.llvm.values import Value
from nthgrad._jit.triton.source import Tile

T = TypeVar("T", Tensor, Value, Tile)
V = TypeVar("V", Value, Tile)


def like(model: T, value: T | float) -> T:
    """Turn a Python number into a value of the same kind and shape as `model`."""
    if isinstance(model, Tensor):
        return value if isinstance(value, Tensor) else torch.full_like(model, value)
    return model.like(value)
