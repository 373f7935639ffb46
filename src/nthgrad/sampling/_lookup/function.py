"""Choosing how to look up: one kernel for values alone, and the samplers for derivatives."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._core import arrays, backends
from nthgrad._core.batching import batch_first
from nthgrad._core.calls import Call
from nthgrad._core.memory import is_channels_last, laid_out, nesting, with_sign
from nthgrad._core.private import transforms
from nthgrad._jit.llvm.backend import serves_values_of
from nthgrad._stencils.axis import position_dtype
from nthgrad._stencils.rounding import as_dtype, limits
from nthgrad.sampling import _outside
from nthgrad.sampling._lookup import cpu, portable
from nthgrad.sampling._lookup.query import Query
from nthgrad.sampling._sample.form import Form, Sizes, apply_affine, sample

Rows = Tensor | Sequence[Sequence[float]]  # Of an affine map, or in a tensor of a batch of them.


def check_labels(function: str, labels: Tensor, prefilter: bool, fill: object) -> int:
    """Return the label of the outside."""
    if labels.is_floating_point() or labels.is_complex():
        raise TypeError(f"{function}: input must be integer with labels=True, got {labels.dtype}.")
    if prefilter:
        raise ValueError(f"{function}: prefilter must be False with labels=True, got True.")
    low, high = limits(labels.dtype)
    if not isinstance(fill, int | float) or not low <= fill <= high or fill % 1:
        raise ValueError(f"{function}: fill must be a label of {labels.dtype}, got {fill!r}.")
    return int(fill)


def look_up(
    query: Query,
    field: Tensor,
    position: Tensor,
    points: Sequence[int],
    dtype: torch.dtype,
    real: torch.dtype,
    fill: _outside.Fill = 0,
    place: torch.dtype = torch.float32,
) -> Tensor:
    """The tensors are as the samplers take them. Positions are computed in `place` at least.

    `dtype` is that of the result, and `real` of the sums. A tensor `fill` is one for each channel.
    """
    is_whole = dtype == field.dtype and not (dtype.is_floating_point or isinstance(fill, Tensor))
    if is_whole and max(query.sides) == 1:  # Then no number passes through a float.
        query = query._replace(labels=True)
    if torch.uint64 in (field.dtype, dtype):
        if not query.labels:
            found = look_up(query, field.to(real), position, points, real, real, fill, place)
            return as_dtype(found, dtype)
        outside = (int(_outside.in_dtype(fill, dtype)) + 2**63) % 2**64 - 2**63  # type: ignore[arg-type]
        signed = look_up(
            query, with_sign(field), position, points, torch.int64, real, outside, place
        )
        return signed.view(dtype)
    counted = () if query.source == "grid" else points
    place = torch.promote_types(position.dtype, place)
    place = position_dtype(place, (*field.shape[2:], *counted))
    if field.shape[0] != position.shape[0]:
        batch = field.shape[0] if position.shape[0] == 1 else position.shape[0]
        field, position = (each.expand(batch, *each.shape[1:]) for each in (field, position))
    if serves_values_of(field, position, *([fill] if isinstance(fill, Tensor) else [])):
        return cpu.look_up(query, field, position, points, (dtype, real, place), fill)

    if query.labels and not torch.compiler.is_dynamo_compiling() and transforms.active():
        elect = functools.partial(look_up, query, points=points, dtype=dtype, real=real)
        job = functools.partial(elect, fill=fill, place=place)
        labels: Tensor = transforms.apply(_Labels, job, field, position.detach())
        return labels

    position = (position.detach() if query.labels else position).to(place)
    if query.labels or len({*query.modes}) > 1:
        found = portable.look_up(query, field, position, points, real, fill)
    else:
        found = _by_sampler(query, field, position, points, real, fill)
    if query.edge is not None:
        spread = fill.view(-1, *[1] * len(points)) if isinstance(fill, Tensor) else fill
        found = _outside.where(_is_within(query, field, position, points)[:, None], found, spread)
    found = as_dtype(found, dtype)
    return laid_out(found, [0, *range(2, found.ndim), 1]) if is_channels_last(field) else found


class _Labels(torch.autograd.Function):
    """Labels have no derivative, so under `torch.func` they can still come from the kernel."""

    @staticmethod
    def forward(job: Callable[..., Tensor], field: Tensor, position: Tensor) -> Tensor:
        return job(field, position)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], job: Any, *tensors: Tensor) -> tuple[Tensor, int]:
        stacks = [
            batch_first(t, a, info.batch_size) for t, a in zip(tensors, axes[1:], strict=True)
        ]
        return job(*(each.flatten(0, 1) for each in stacks)).unflatten(0, stacks[0].shape[:2]), 0


def _by_sampler(
    query: Query,
    field: Tensor,
    position: Tensor,
    points: Sequence[int],
    real: torch.dtype,
    fill: _outside.Fill,
) -> Tensor:
    if query.fold:
        if query.source == "affine":
            position, query = _as_grid(position, points), query._replace(source="grid")
        position = query.folded(position, position.new_tensor(field.shape[:1:-1]))
    if max(query.sides) == 1 and position.dtype == torch.float64:
        real = torch.float64  # Rounding a position must not change its pixel.
    elif position.dtype != real and query.in_pixels and query.edge is None:
        position = _in_first_period(query, field, position)
    position, dims = position.to(real), len(query.modes)

    def read(data: Tensor) -> Tensor:
        options = (
            query.padding_of(query.modes[0]),
            query.aligned,
            is_channels_last(data),
            query.in_pixels,
        )
        sizes = Sizes(data.shape[0], data.shape[1], (*data.shape[2:],), (*points,))
        form = Form(query.source, dims, query.modes[0], *options)
        call = Call(form, sizes, ("value",), backends.choice.name)
        return sample(call, {"position": position, "field": data})[0]

    found = read(field.to(real) if field.is_floating_point() else field)
    if query.padding != "zeros" or not (isinstance(fill, Tensor) or fill):
        return found
    inside = read(position.new_ones(()).expand(field.shape[0], 1, *field.shape[2:]))
    outside = _outside.as_tensor(fill, found).view(-1, *[1] * len(points))
    return _outside.blended(found, inside, outside)


def _in_first_period(query: Query, field: Tensor, position: Tensor) -> Tensor:
    """Drop whole periods of the padding, whose digits a narrower dtype has no room for."""
    if query.padding not in ("circular", "reflection"):
        return position
    sizes = position.new_tensor(field.shape[:1:-1])
    periods = (
        sizes if query.padding == "circular" else (2 * (sizes - int(query.aligned))).clamp_min(1)
    )
    if query.source == "grid":
        return position.fmod(periods)
    return torch.cat([position[..., :-1], position[..., -1:].fmod(periods[:, None])], -1)


def _as_grid(matrix: Tensor, points: Sequence[int]) -> Tensor:
    steps = [torch.arange(n, dtype=matrix.dtype, device=matrix.device) for n in reversed(points)]
    lattice = [each.view(-1, *[1] * axis) for axis, each in enumerate(steps, 1)]
    return apply_affine(matrix[(slice(None), *[None] * len(points))].unbind(-1), lattice)


def _is_within(query: Query, field: Tensor, position: Tensor, points: Sequence[int]) -> Tensor:
    """Positions with an edge count in pixels, and come from a grid or a matrix."""
    assert query.edge is not None
    sizes, position = position.new_tensor(field.shape[:1:-1]), position.detach()
    if query.source == "grid":
        return query.is_within(position.unbind(-1), sizes.unbind(), query.edge)
    reach = query.edge + query.slack * sizes
    matrix = torch.cat([position[..., :-1].flip(-1), position[..., -1:]], -1)
    return _outside.within(matrix, points, -reach, lambda x: x > sizes - 1 + reach)


def warp(
    query: Query,
    field: Tensor,
    rows: Rows,
    size: Sequence[int],
    dtype: torch.dtype,
    real: torch.dtype,
    fill: _outside.Fill = 0,
) -> Tensor:
    """Look up under a matrix in pixels. It and the modes take the axes in their order, not x first.

    The result's axes lie in memory as the field's do, so that the reads run along them.
    """
    order = [axis - 2 for axis in nesting(field) if axis >= 2]
    x_first, is_turned = order[::-1], order != sorted(order)
    if isinstance(rows, Tensor):
        matrix = rows[:, x_first][:, :, [*x_first, len(order)]]
    else:
        numbers = [[[rows[i][j] for j in (*x_first, -1)] for i in x_first]]
        matrix = torch.tensor(numbers, dtype=arrays.widest(field), device=field.device)
    if is_turned:
        field = field.permute(0, 1, *[axis + 2 for axis in order])
    query = query._replace(modes=(*[query.modes[axis] for axis in x_first],))
    found = look_up(query, field, matrix, [size[axis] for axis in order], dtype, real, fill)
    return (
        found.permute(0, 1, *[order.index(a) + 2 for a in range(len(order))])
        if is_turned
        else found
    )
