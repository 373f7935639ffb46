"""The kinds of value that a shared formula computes with."""

from typing import TypeVar

from torch import Tensor

from nthgrad._jit.triton_source import Tile
from nthgrad._jit.values import Value

T = TypeVar("T", Tensor, Value, Tile)
V = TypeVar("V", Value, Tile)
