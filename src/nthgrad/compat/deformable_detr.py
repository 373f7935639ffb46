"""Deformable DETR's operator, in place of its compiled extension.

`im2col_step` is how the extension cut up a batch. It has no effect on results, so any value
serves here.
"""

from typing import Any

from torch import Tensor

from nthgrad.compat import _modules
from nthgrad.deformable._attention.function import Shapes, ms_deform_attn, ms_deform_attn_gradients
from nthgrad.nn import MSDeformAttn

__all__ = [
    "MSDeformAttn",
    "MSDeformAttnFunction",
    "install",
    "ms_deform_attn_backward",
    "ms_deform_attn_core_pytorch",
    "ms_deform_attn_forward",
]


def ms_deform_attn_core_pytorch(
    value: Tensor,
    value_spatial_shapes: Shapes,
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """`nthgrad.ms_deform_attn`, under the name of the plain PyTorch version."""
    return ms_deform_attn(value, value_spatial_shapes, sampling_locations, attention_weights)


def ms_deform_attn_forward(*arguments: Any) -> Tensor:
    """Takes `value, shapes, level_start_index, locations, weights, im2col_step`.

    The older form, without `level_start_index`, works too.
    """
    value, shapes, starts, locations, weights = _unpack("ms_deform_attn_forward", arguments, 6)
    return ms_deform_attn(value, shapes, locations, weights, level_start_index=starts)


def ms_deform_attn_backward(*arguments: Any) -> list[Tensor]:
    """Takes the forward's arguments, with `grad_output` before `im2col_step`.

    Returns the gradients in the value, the locations and the weights.
    """
    return ms_deform_attn_gradients(*_unpack("ms_deform_attn_backward", arguments, 7))


def _unpack(function: str, arguments: tuple[Any, ...], count: int) -> tuple[Any, ...]:
    if len(arguments) not in (count - 1, count):
        raise TypeError(
            f"{function}: takes {count} arguments, or {count - 1} without level_start_index, "
            f"got {len(arguments)}."
        )
    if not isinstance(arguments[-1], int):
        raise TypeError(
            f"{function}: the last argument, im2col_step, must be an integer, "
            f"got {type(arguments[-1]).__name__}."
        )
    return arguments[:-1] if len(arguments) == count else (*arguments[:2], None, *arguments[2:-1])


class MSDeformAttnFunction:
    """`apply` takes the arguments of `ms_deform_attn_forward`, and has every derivative."""

    apply = staticmethod(ms_deform_attn_forward)


EXTENSION_FUNCTIONS = {f.__name__: f for f in (ms_deform_attn_forward, ms_deform_attn_backward)}


def install() -> None:
    """Make `import MultiScaleDeformableAttention` give this module's two extension functions.

    Call it before importing the repository's code.
    """
    _modules.provide_extension("MultiScaleDeformableAttention", EXTENSION_FUNCTIONS)
