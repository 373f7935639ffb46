"""Sampling at points that move by δ, as the sum of (δ · ∇)ⁿ S / n!.

At each point that is a small matrix product, of δ's powers with the interpolant's derivatives.
"""

import itertools
import math
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from nthgrad._core.calls import Call
from nthgrad._core.private import dispatcher, internals, transforms
from nthgrad._products.kernel import ONE
from nthgrad._taylor.algebra import Monomial, factorial, row_terms
from nthgrad._taylor.jet import Jet, product
from nthgrad._taylor.rules import multiplying
from nthgrad.sampling._sample.form import JET, Form, Sizes, lattice_coordinate, sample


def sampled(call: Call[Form, Sizes], field: Jet | Tensor, position: Jet) -> Jet:
    rows, (batch, channels, _, points) = position.rows, call.sizes
    dims, order, count = call.form.dims, position.algebra.order, batch * math.prod(points)
    # The rows of a field are further channels.
    planes = field.stack.transpose(0, 1).flatten(1, 2) if isinstance(field, Jet) else field
    sizes = call.sizes._replace(channels=planes.shape[1])
    call = call._replace(form=call.form._replace(channels_last=True), sizes=sizes)
    rests = [
        rest
        for length in range(1, order - 1)
        for rest in itertools.combinations_with_replacement(range(dims), length)
    ]
    slopes, change = _slopes(call, planes, position.value, order, rests), _changes(call, position)
    if not isinstance(field, Jet) and _is_uniform(change.stack, slopes[0]):
        powers = _powers(change.of(change.stack[..., :1]), rests)[..., 0].to(slopes[0].dtype)
        found = _mixed(powers, slopes)
    else:
        powers, joined = _powers(change, rests).to(slopes[0].dtype), torch.cat(slopes)
        if isinstance(field, Jet):
            right = joined.view(len(joined), count, rows, channels).permute(2, 1, 0, 3)
            found = multiplying.tabled(row_terms(field.algebra, rows), powers.mT[:, :, None], right)
        else:
            left, right = powers.permute(2, 0, 1), joined.transpose(0, 1)
            found = multiplying.tabled(ONE, left[None], right[None]).squeeze(0).transpose(0, 1)
    return position.of(found.view(rows, batch, *points, channels).movedim(-1, 2))


def _is_uniform(change: Tensor, value: Tensor) -> bool:
    """Whether all points move alike, as they do after x has only been scaled and shifted."""
    is_plain = internals.are_plain(tensors := (change, value)) and not has_torch_function(tensors)
    is_known = (
        is_plain and change.is_cpu and not (change.requires_grad or transforms.tangents_flow())
    )
    return is_known and torch.equal(change[..., 1:], change[..., :-1])


def _mixed(powers: Tensor, slopes: list[Tensor]) -> Tensor:
    """Return powers @ cat(slopes). Each of the slopes reaches only some of the rows."""
    blocks = []
    for part in powers.split_with_sizes([*map(len, slopes)], 1):
        reached = part.any(1).nonzero()[:, 0].tolist() or [0]
        blocks.append((rows := slice(reached[0], reached[-1] + 1), part[rows]))
    return _mix(len(powers), blocks, *(each.flatten(1) for each in slopes))  # type: ignore[return-value]


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, count: int, blocks: list[tuple[slice, Tensor]], *slopes: Tensor
    ) -> Tensor:
        ctx.blocks, result, done = blocks, slopes[0].new_empty(count, slopes[0].shape[1]), 0
        for (rows, block), slope in zip(blocks, slopes, strict=True):
            is_first = rows.start == done
            if not is_first:
                result[done : rows.stop] = 0
            result[rows].addmm_(block, slope, beta=0 if is_first else 1)
            done = max(done, rows.stop)
        result[done:] = 0
        return result

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        pairs = ((block.T, cotangent[rows]) for rows, block in ctx.blocks)
        with dispatcher.without_autocast():  # MKL is slow on a product with no sum.
            return None, None, *(a * b if len(b) == 1 else a @ b for a, b in pairs)


_mix = internals.recorder(_Mix)


def _changes(call: Call[Form, Sizes], position: Jet) -> Jet:
    """Return δ, with shape (axes, points)."""
    form, lengths, change = call.form, call.sizes.points, position.change().stack
    if form.source == "affine":
        aligned, axes = change.new_tensor(form.aligned), []
        for length in lengths:
            index, size = torch.arange(length).to(change), change.new_tensor(length)
            axes.append(index if form.in_pixels else lattice_coordinate(index, size, aligned))
        lattice = torch.meshgrid(axes, indexing="ij")[::-1]
        change = change @ torch.stack([*lattice, torch.ones_like(lattice[0])]).flatten(1)
    return position.of(change.movedim(-1 if form.source == "grid" else 2, 1).flatten(2))


def _slopes(
    call: Call[Form, Sizes], field: Tensor, position: Tensor, order: int, rests: list[Monomial]
) -> list[Tensor]:
    """Return S, ∇S, ∇²S and its derivative along each rest, each as (entries, points, channels)."""
    dims, given = call.form.dims, {"field": field, "position": position}
    units: Any = torch.eye(dims, dtype=position.dtype, device=position.device)
    if call.form.source == "affine":  # Its last column moves all points alike.
        units = torch.nn.functional.pad(units[..., None], (dims, 0))
    elif call.form.source == "flow":
        units = units.view(dims, dims, *[1] * dims)
    found = [*sample(call._replace(wanted=JET[: order + 1]), given)]
    for rest in rests:
        moves = {f"position:{n}": units[axis].expand_as(position) for n, axis in enumerate(rest)}
        found += sample(call._replace(wanted=JET[2:]), given | moves)
    ndim = 2 + len(call.sizes.points)
    turned = [t.permute(*range(ndim, t.ndim), 0, *range(2, ndim), 1) for t in found]
    return [t.reshape(-1, found[0][:, 0].numel(), field.shape[1]) for t in turned]


def _powers(change: Jet, rests: list[Monomial]) -> Tensor:
    """Return what multiplies each of those entries, as (rows, entries, points)."""
    stack, order = change.stack, change.algebra.order
    found = [change.stack_for(stack.new_ones(1, stack.shape[-1])), stack][: order + 1]
    if order > 1:
        pairs = product(change.of(stack[:, :, None]), change.of(stack[:, None]))
        powers: dict[Monomial, Jet] = {(): change.of(pairs.stack.flatten(1, 2))}
        for rest in rests:
            powers[rest] = product(powers[rest[:-1]], change.of(stack[:, rest[-1], None]))
        for rest, power in powers.items():
            found.append(power.stack / (factorial(rest) * (len(rest) + 1) * (len(rest) + 2)))
    return torch.cat(found, 1)
