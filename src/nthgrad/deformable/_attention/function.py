"""The public function of deformable attention, and the reading of its arguments."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from nthgrad._core import arguments, backends
from nthgrad._core.calls import Call, Operands
from nthgrad._core.shards import call_on_shards, is_distributed
from nthgrad._core.shortcuts import Prepared, shortcut
from nthgrad.deformable._attention.form import (
    SHAPES,
    STARTS,
    Form,
    Levels,
    Sizes,
    attend,
    check_levels,
    check_starts,
)

Shapes = Tensor | Sequence[Sequence[int]]
Starts = Tensor | Sequence[int] | None

_NAME = "ms_deform_attn"
_MOST_POINTS = 1024  # A query's taps are held on the stack.
_PUBLIC_NAMES = {"field": "value", "position": "sampling_locations", "weight": "attention_weights"}


def ms_deform_attn(
    value: Tensor,
    spatial_shapes: Shapes,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    *,
    num_points_list: Sequence[int] | None = None,
    method: str = "default",
    level_start_index: Starts = None,
) -> Tensor:
    """For each query and head, sum weighted samples from several feature maps.

    Differentiable to any order in `value`, the locations and the weights. The samples
    themselves are never stored. There is no softmax inside.

    Args:
        value: Shape `(N, S, heads, channels)`: the pixels of all L levels, one after another.
        spatial_shapes: Each level's `(H, W)` or `(D, H, W)`, as a list or an integer tensor.
        sampling_locations: Shape `(N, Q, heads, L, P, 2 or 3)`, x first, from 0 to 1 across
            each level. A head takes at most 1,024 points in all.
        attention_weights: Shape `(N, Q, heads, L, P)`.
        num_points_list: Each level's own number of points. With it, the locations and weights
            have one axis of their sum in place of `L, P`.
        method: "default" interpolates linearly at pixel `location · size − 0.5`, with zeros
            outside. "discrete" reads pixel `floor(location · size + 0.5)`, clamped to the level.
        level_start_index: If given, it is checked against `spatial_shapes`.

    Returns:
        Shape `(N, Q, heads · channels)`.

    >>> value = torch.tensor([1.0, 3.0, 10.0]).view(1, 3, 1, 1)
    >>> centres, weights = torch.full((1, 1, 1, 2, 1, 2), 0.5), torch.ones(1, 1, 1, 2, 1)
    >>> nthgrad.ms_deform_attn(value, [(1, 2), (1, 1)], centres, weights)
    tensor([[[12.]]])
    """
    given = value, spatial_shapes, sampling_locations, attention_weights
    if has_torch_function(given):
        return handle_torch_function(
            ms_deform_attn,
            given,
            *given,
            num_points_list=num_points_list,
            method=method,
            level_start_index=level_start_index,
        )
    tensors = sampling_locations, attention_weights, value
    levels, options = (spatial_shapes, level_start_index), (num_points_list, method)
    if isinstance(spatial_shapes, Tensor) and not isinstance(level_start_index, Sequence):
        return _ms_deform_attn((*tensors, *levels), options)
    return _ms_deform_attn(tensors, (*levels, *options))


@shortcut
def _ms_deform_attn(
    locations: Tensor,
    weights: Tensor,
    value: Tensor,
    shapes: Shapes,
    starts: Starts,
    counts: Sequence[int] | None,
    method: str,
) -> Prepared[Tensor]:
    call, operands = _read(value, shapes, locations, weights, counts, method, starts)
    if is_distributed(*operands.values()):
        return _attend_on_shards, (call, operands)
    kernels = attend.binding(call, (*operands,))

    def run(position: Tensor, weight: Tensor, *others: Tensor) -> Tensor:
        return kernels(position.flatten(3, -2), weight.flatten(3), *others)[0].flatten(2)

    return run, (*operands.values(),)


def ms_deform_attn_gradients(
    value: Tensor,
    shapes: Shapes,
    starts: Starts,
    locations: Tensor,
    weights: Tensor,
    cotangent: Tensor,
) -> list[Tensor]:
    """Return the gradients in `value`, the locations and the weights, without the forward pass."""
    call, operands = _read(value, shapes, locations, weights, None, "default", starts)
    batch, queries, heads, channels = call.sizes[:4]
    arguments.check_floating(_NAME, "grad_output", cotangent)
    arguments.check_device(_NAME, "grad_output", cotangent, "value", value)
    arguments.check_shape(_NAME, "grad_output", cotangent, (batch, queries, heads * channels))
    operands["value"] = cotangent.unflatten(2, (heads, channels))
    gradients = _attend(call._replace(wanted=("field", "position", "weight")), operands)
    owners = value, locations, weights
    return [g.view(owner.shape).to(owner.dtype) for g, owner in zip(gradients, owners, strict=True)]


def _attend(call: Call[Form, Sizes], operands: Operands) -> Sequence[Tensor]:
    """Join the levels' points into one axis, as the family takes them."""
    position, weight = operands["position"].flatten(3, -2), operands["weight"].flatten(3)
    return attend(call, operands | {"position": position, "weight": weight})


def _attend_on_shards(call: Call[Form, Sizes], operands: Operands) -> Tensor:
    def run(call: Call[Form, Sizes], parts: Operands) -> list[Tensor]:
        return [_attend(call, parts)[0].flatten(2)]

    public = {name: _PUBLIC_NAMES.get(name, name) for name in operands}
    return call_on_shards(_NAME, attend.declare(call.form), run, call, operands, public)[0]


def _read(
    value: Tensor,
    shapes: Shapes,
    locations: Tensor,
    weights: Tensor,
    counts: Sequence[int] | None,
    method: str,
    starts: Starts,
) -> tuple[Call[Form, Sizes], Operands]:
    names = tuple(_PUBLIC_NAMES.values())
    for name, tensor in zip(names, (value, locations, weights), strict=True):
        arguments.check_floating(_NAME, name, tensor)
        arguments.check_device(_NAME, name, tensor, "value", value)
    value, locations, weights = arguments.autocast_to_widest(value, locations, weights)
    arguments.check_dtype_beside(_NAME, names[1], locations, "value", value)
    arguments.check_dtype_beside(_NAME, names[2], weights, "value", value)
    arguments.check_choice(_NAME, "method", method, ("default", "discrete"))
    arguments.check_shape(_NAME, "value", value, ("N", "S", "heads", "channels"))
    batch, pixels, heads, channels = value.shape

    integers, lengths, levels, dims = _read_levels(shapes, starts, value)
    points: tuple[int | str, ...] = (levels, "P")
    if counts is not None:
        counts = arguments.as_lengths(_NAME, "num_points_list", counts)
        if len(counts) != levels:
            raise ValueError(
                f"{_NAME}: num_points_list must have an entry for each of the {levels} levels, "
                f"got {counts}."
            )
        points = (sum(counts),)
    arguments.check_shape(_NAME, names[1], locations, (batch, "Q", heads, *points, dims))
    arguments.check_shape(_NAME, names[2], weights, locations.shape[:-1])
    if counts is None:
        counts = (locations.shape[4],) * levels
    if sum(counts) > _MOST_POINTS:
        raise ValueError(
            f"{_NAME}: {names[1]} must have at most {_MOST_POINTS} points for each query and "
            f"head, got {sum(counts)}."
        )

    form = Form(dims, tuple(map(arguments.concrete, counts)), method == "discrete")
    sizes = Sizes(batch, locations.shape[1], heads, channels, pixels, lengths)
    operands = {"position": locations, "weight": weights, "field": value, **integers}
    return Call(form, sizes, ("value",), backends.choice.name), operands


def _read_levels(
    shapes: Shapes, starts: Starts, value: Tensor
) -> tuple[Operands, Levels, int, int]:
    """Return the integer operands, the lengths if they came as a list, and (levels, dims).

    A tensor's entries are checked by the back end, where tracing does not hide them.
    """
    integers: Operands = {}
    levels: Levels = ()
    if isinstance(shapes, Tensor):
        integers[SHAPES], shape = _check_integers(SHAPES, shapes, value), tuple(shapes.shape)
    elif isinstance(shapes, Sequence):
        levels = (*[arguments.as_lengths(_NAME, f"each of {SHAPES}", each) for each in shapes],)
        shape = (len(levels), *sorted({len(level) for level in levels}))
    else:
        raise TypeError(f"{_NAME}: {SHAPES} must be a list or a tensor, got {shapes!r}.")
    if len(shape) != 2 or shape[0] < 1 or shape[1] not in (2, 3):
        raise ValueError(
            f"{_NAME}: {SHAPES} must hold one or more levels, all (H, W) or all (D, H, W), "
            f"got {[*levels] or f'shape {shape}'}."
        )
    if levels:
        check_levels(levels, value.shape[1])

    if starts is not None and not isinstance(starts, Tensor):
        listed = list(arguments.as_lengths(_NAME, STARTS, starts))
        starts = None if levels else torch.tensor(listed, dtype=torch.int64, device="cpu")
        if levels:
            check_starts(listed, levels)
    if starts is not None:
        arguments.check_shape(_NAME, STARTS, starts, shape[:1])
        integers[STARTS] = _check_integers(STARTS, starts, value)
    return integers, levels, arguments.concrete(shape[0]), arguments.concrete(shape[1])


def _check_integers(name: str, tensor: Tensor, value: Tensor) -> Tensor:
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{_NAME}: {name} must have dtype int32 or int64, got {tensor.dtype}.")
    if not tensor.is_cpu:
        arguments.check_device(_NAME, name, tensor, "value", value)
    return tensor
