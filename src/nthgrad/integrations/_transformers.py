"""Switching Hugging Face models to nthgrad's deformable attention.

Layers are recognised by what they call, so that `transformers` is never imported and its own
classes stay as they are.
"""

import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any, cast

from torch import Tensor, nn

from nthgrad._core.pickling import pickled_part
from nthgrad.deformable._attention.function import Shapes, ms_deform_attn


def _kernel_forward(
    self: nn.Module,
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_spatial_shapes_list: Shapes | None,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
) -> Tensor:
    shapes = (
        value_spatial_shapes if value_spatial_shapes_list is None else value_spatial_shapes_list
    )
    return ms_deform_attn(value, shapes, sampling_locations, attention_weights)


@pickled_part
def _attention_v2(
    value: Tensor,
    value_spatial_shapes: Shapes,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    num_points_list: Sequence[int],
    method: str = "default",
) -> Tensor:
    tensors = value, value_spatial_shapes, sampling_locations, attention_weights
    return ms_deform_attn(*tensors, num_points_list=num_points_list, method=method)


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "multi_scale_deformable_attention": ms_deform_attn,
    "multi_scale_deformable_attention_v2": _attention_v2,
}
_BOUND = "ms_deformable_attn_core"  # Where D-FINE keeps its function.


def _new_forward(layer: type[nn.Module]) -> Callable[..., Any] | None:
    forward = layer.forward
    if layer.__name__ == "MultiScaleDeformableAttention":
        names = [inspect.signature(f).parameters.keys() for f in (forward, _kernel_forward)]
        return _kernel_forward if list(names[0]) == list(names[1]) else None
    if not inspect.isfunction(forward) or _FUNCTIONS.keys().isdisjoint(forward.__code__.co_names):
        return None
    # The same code, with our functions as its globals. Given a module's name, the compiler
    # would look them up in that module instead.
    scope = {name: item for name, item in forward.__globals__.items() if name != "__name__"}
    copy = types.FunctionType(
        forward.__code__, scope | _FUNCTIONS, None, forward.__defaults__, forward.__closure__
    )
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


@functools.cache
def _switched(layer: Any) -> type[nn.Module] | None:
    """Return a subclass that calls nthgrad, or None if `layer` has nothing to switch."""
    if "_switched_from" in vars(layer) or (forward := _new_forward(layer)) is None:
        return None

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (layer,), self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "_switched_from": layer}
    return type(layer.__name__, (layer,), members)


@pickled_part
def _blank(layer: type) -> nn.Module:
    """Start an unpickled or copied layer."""
    return object.__new__(_switched(layer) or layer)


def patch_transformers(model: nn.Module) -> int:
    """Switch a Hugging Face model's deformable attention to `ms_deform_attn`, in place.

    Its parameters and `state_dict` stay the same, and other models are not affected.

    Returns:
        The number of layers that were changed. A second call changes none.

    Raises:
        ValueError: If the model has no deformable attention.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch_transformers: model must be a Module, got {type(model).__name__}.")
    changed, is_patched = 0, False
    for layer in model.modules():
        bound = vars(layer).get(_BOUND)
        is_patched |= hasattr(layer, "_switched_from") or bound in _FUNCTIONS.values()
        if replacement := _FUNCTIONS.get(getattr(bound, "__name__", "")):
            setattr(layer, _BOUND, replacement)
        elif switched := _switched(cast(type, type(layer))):
            layer.__class__ = switched
        else:
            continue
        changed += 1
    if not (changed or is_patched):
        raise ValueError(
            "patch_transformers: model must have deformable attention, "
            f"got a {type(model).__name__} without any."
        )
    return changed
