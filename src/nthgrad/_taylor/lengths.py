"""Lengths that are zero, such as |x| at 0.

Their jets have lost the slopes. `any_order` remembers those for a square. Any other function of
such a length, as cos |x| is, would get a wrong second derivative.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._catalogue.repairs.distances import SQUARES
from nthgrad._catalogue.squares import Zero
from nthgrad._core.arrays import require
from nthgrad._core.private import dispatcher, transforms
from nthgrad._taylor import compiled
from nthgrad._taylor.carried import found_in
from nthgrad._taylor.jet import Jet, Unfollowable

SQUARED = "it may square a length that is zero"
# A root's slopes at zero are not finite, which shows in the result.
_LENGTHS = {name.split(".")[0]: when for name, (_, when) in SQUARES.items() if name != "sqrt"}


class Lengths:
    def __init__(self, looks_aside: bool) -> None:
        """A walk that `looks_aside` goes on past a real `abs` at zero. See `sides.py`."""
        self.is_on_kink = self.is_squared = False
        self._looks_aside = looks_aside
        self._has_zero: Tensor | bool = False  # Of a real `abs`. A tensor in a recorded graph.

    def check(self, name: str, args: Any, result: Any) -> None:
        """Look at an operator that has just run on jets."""
        result = result[0] if name == "std_mean" else result
        if not isinstance(result, Jet):
            return
        if name == "abs" and not args[0].dtype.is_complex:
            self._note(result.value == 0, args[0])
        elif result.algebra.order < 2:
            return
        elif name in _LENGTHS and _LENGTHS[name](*args):
            is_zero = result.value == 0
            if name in ("abs", "hypot"):  # Elements that do not move are right as they are.
                moves = [(jet.stack[1:] != 0).any(0) for jet in found_in(args, Jet)]
                is_zero = is_zero & (moves[0] | moves[-1])
            if compiled.happens(is_zero, "a length is zero"):
                raise Unfollowable("a length is zero")
        elif self._has_zero is not False and name in ("mul", "pow"):
            first, second = args[0], args[1] if name == "mul" else args[0]
            if isinstance(first, Jet) and isinstance(second, Jet):
                both = (first.value == 0) & (second.value == 0) & self._has_zero
                if compiled.happens(both, "a length that is zero may be squared"):
                    self.is_squared = True
                    if not self.is_on_kink:
                        raise Unfollowable(SQUARED)

    def _note(self, is_zero: Tensor, x: Jet) -> None:
        if not dispatcher.has_values(is_zero):
            self._has_zero = is_zero.any() | self._has_zero
        elif not self.is_on_kink and dispatcher.may_hold(is_zero):
            self._has_zero = True
            moves = (x.stack[1:] != 0).any(0)
            self.is_on_kink = self._looks_aside and dispatcher.may_hold(is_zero & moves)


def require_still(
    caller: str, order: int, y: Tensor, zeros: Sequence[Zero], curvature: Callable[[Tensor], Tensor]
) -> None:
    """Raise if y uses a length that leaves zero. `curvature` takes a second derivative."""
    message = (
        f"{caller}: a length is zero at one of these points, and has no such derivative there. "
        "Write the function in the length's square, or move the point."
    )
    # A power above the order has derivatives of zero, as `any_order` says.
    flat: Any = [each for each in zeros if each.degree > order and each.is_of_length]
    nodes = set(transforms.graph_nodes([y], flat)) if zeros else set()
    for zero in zeros:
        if zero.degree > order or zero.grad_fn not in nodes or not zero.mask.numel():
            continue
        speeds = curvature(zero.square).detach().abs()
        rounding = 16 * torch.finfo(speeds.dtype).eps * speeds.nan_to_num(0, 0, 0).max()
        leaves = zero.mask & (speeds > rounding)  # `cdist` takes squares from a product.
        require(~leaves, message)
