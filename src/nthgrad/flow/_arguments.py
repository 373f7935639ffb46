"""Checks on flows."""

from torch import Tensor

from nthgrad._core import arguments


def check_flow(function: str, name: str, flow: Tensor, least: int = 1) -> None:
    arguments.check_floating(function, name, flow)
    if not 3 <= flow.ndim <= 5 or flow.shape[1] != flow.ndim - 2 or min(flow.shape[2:]) < least:
        raise ValueError(
            f"{function}: {name} must have shape (N, D, *size), with D = 1, 2 or 3 spatial axes of "
            f"length {least} or more, got {tuple(flow.shape)}."
        )
