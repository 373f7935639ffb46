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
from nthgrad._core.private import transforms
from nthgrad._taylor import compiled
from nthgrad._taylor.carried import found_in
from nthgrad._taylor.jet import Jet, Unfollowable

# A root's slopes at zero are not finite, which shows in the result.
_LENGTHS = {name.split(".")[0]: when for name, (_, when) in SQUARES.items() if name != "sqrt"}


def check(name: str, args: Any, result: Any) -> None:
    """Look at an operator that has just run on jets."""
    result = result[0] if name == "std_mean" else result
    if not isinstance(result, Jet) or result.algebra.order < 2:
        return
    is_kink = name == "abs" and not args[0].dtype.is_complex
    if name in _LENGTHS and _LENGTHS[name](*args) and not is_kink:
        is_zero = result.value == 0
        if name in ("abs", "hypot"):  # Elements that do not move are right as they are.
            moves = [(jet.stack[1:] != 0).any(0) for jet in found_in(args, Jet)]
            is_zero = is_zero & (moves[0] | moves[-1])
        if compiled.happens(is_zero, "a length is zero"):
            raise Unfollowable("a length is zero")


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
