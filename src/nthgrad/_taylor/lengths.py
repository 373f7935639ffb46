"""Noticing the square of a length that is zero, such as |x|² at 0.

It is smooth, but the length's jet has lost the slopes. `any_order` remembers them.
"""

from typing import Any

from torch import Tensor

from nthgrad._catalogue.repairs.distances import SQUARES
from nthgrad._core.private import dispatcher, transforms
from nthgrad._taylor import compiled
from nthgrad._taylor.jet import Jet, Unfollowable

# A root's slopes at zero are not finite, which shows in the result.
_LENGTHS = {name.split(".")[0] for name in SQUARES} - {"sqrt"}


class Lengths:
    def __init__(self) -> None:
        self._has_zero: Tensor | bool = False  # A tensor in a recorded graph.

    def check(self, name: str, args: Any, result: Any) -> None:
        """Look at an operator that has just run on jets."""
        if not isinstance(result, Jet) or result.algebra.order < 2:
            return
        if name in _LENGTHS and self._has_zero is not True:
            is_zero = result.value == 0
            if dispatcher.has_values(is_zero):
                self._has_zero = bool(transforms.in_any_batch(is_zero).any())
            else:
                self._has_zero = is_zero.any() | self._has_zero
        elif self._has_zero is not False and name in ("mul", "pow"):
            first, second = args[0], args[1] if name == "mul" else args[0]
            if isinstance(first, Jet) and isinstance(second, Jet):
                both = (first.value == 0) & (second.value == 0) & self._has_zero
                if compiled.happens(both, "a length that is zero may be squared"):
                    raise Unfollowable("it may square a length that is zero")
