"""The kinds of value that a shared formula computes with."""

from collections.abc import Sequence
from typing import Any, TypeVar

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


def determinant(rows: Sequence[Sequence[Any]]) -> Any:
    """Of a small matrix, whose entries may also be plain numbers."""
    if len(rows) == 1:
        return rows[0][0]
    if len(rows) == 2:
        return rows[0][0] * rows[1][1] - rows[0][1] * rows[1][0]
    (a, b, c), (d, e, f), (g, h, i) = rows
    return a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g)


def cramer(rows: Sequence[Sequence[Any]], vector: Sequence[Any]) -> list[Any]:
    """Return the x with rows · x = vector, times the determinant."""
    pairs = [*zip(rows, vector, strict=True)]
    return [determinant([[*r[:j], x, *r[j + 1 :]] for r, x in pairs]) for j in range(len(rows))]
