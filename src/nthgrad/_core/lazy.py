"""A cached property for code that runs backward passes."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

_Value = TypeVar("_Value")


class cached_property(functools.cached_property[_Value]):
    """Python 3.11's has one lock for all instances, and holds it while it computes.

    On a GPU, a backward pass runs on another thread, where an inner solver would wait for it.
    """

    def __init__(self, function: Callable[[Any], _Value]) -> None:
        super().__init__(function)
        self.lock = nullcontext()
