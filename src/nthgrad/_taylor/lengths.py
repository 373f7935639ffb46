"""Noticing the square of a length that is zero, such as |x|² at 0.

It is smooth, but the length's jet has lost the slopes. `any_order` remembers them.
"""

from typing import Any

from nthgrad._catalogue.repairs.distances import SQUARES
from nthgrad._core.private import dispatcher, transforms
from nthgrad._taylor.jet import Jet, Unfollowable

# A root's slopes at zero are not finite, which shows in the result.
_LENGTHS = {name.split(".")[0] for name in SQUARES} - {"sqrt"}


def _vanish_together(first: Jet, second: Jet) -> bool:
    is_zero = (first.value == 0) & (second.value == 0)
    return dispatcher.has_values(first.stack) and bool(transforms.in_any_batch(is_zero).any())


class Lengths:
    def __init__(self) -> None:
        self._has_zero = False

    def check(self, name: str, args: Any, result: Any) -> None:
        """Look at an operator that has just run on jets."""
        if not isinstance(result, Jet) or result.algebra.order < 2:
            return
        if name in _LENGTHS:
            self._has_zero = self._has_zero or _vanish_together(result, result)
        elif self._has_zero and name in ("mul", "pow"):
            first, second = args[0], args[1] if name == "mul" else args[0]
            if (
                isinstance(first, Jet)
                and isinstance(second, Jet)
                and _vanish_together(first, second)
            ):
                raise Unfollowable("it may square a length that is zero")
