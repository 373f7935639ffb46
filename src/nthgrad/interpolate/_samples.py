"""Checks on positions and on the values sampled at them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nthgrad._core.arguments import check_device, check_floating
from nthgrad._core.arrays import require
from nthgrad._core.private.transforms import in_any_batch


def may_hold(mask: Tensor) -> bool:
    """Whether `mask` holds for some element, in any entry of a `vmap`, or has no values to tell."""
    if torch.compiler.is_compiling() or mask.is_meta:
        return mask.numel() > 0
    return bool(in_any_batch(mask.any()))


def check_positions(caller: str, x: Tensor) -> None:
    check_floating(caller, "x", x)
    if x.ndim == 0 or x.shape[-1] < 2:
        raise ValueError(
            f"{caller}: x must have 2 or more positions on its last axis, "
            f"got shape {tuple(x.shape)}."
        )
    require(x.isfinite(), f"{caller}: x must be finite, got a NaN or an infinity.")


def check_values(caller: str, y: object, x: Tensor) -> Tensor:
    if not (isinstance(y, Tensor) and y.dtype in (torch.complex64, torch.complex128)):
        y = check_floating(caller, "y", y)
    check_device(caller, "y", y, "x", x)
    return y


def check_match(caller: str, y: Tensor, x: Tensor) -> None:
    """Require a value for each position along the last axis, and batches that broadcast."""
    if y.shape[-1:] != x.shape[-1:]:
        got = y.shape[-1] if y.ndim else "a scalar"
        raise ValueError(
            f"{caller}: y must have a value for each of the {x.shape[-1]} positions, got {got}."
        )
    check_batch(caller, "y", y.shape[:-1], "x", x.shape[:-1])


def check_batch(
    caller: str, name: str, batch: Sequence[int], owner: str, other: Sequence[int]
) -> None:
    if any(a != b and 1 not in (a, b) for a, b in zip(batch[::-1], other[::-1], strict=False)):
        raise ValueError(
            f"{caller}: the batch of {name} must broadcast with that of {owner}, {tuple(other)}, "
            f"got {tuple(batch)}."
        )


def widened(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast to the precision of `dtype`, and float32 at least. A real tensor stays real."""
    real = torch.float64 if dtype in (torch.float64, torch.complex128) else torch.float32
    return tensor.to(torch.promote_types(tensor.dtype, real))
