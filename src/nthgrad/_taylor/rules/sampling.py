"""Sampling at points that move by δ, as the sum of (δ · ∇)ⁿ S / n!.

At each point that is a small matrix product, of δ's powers with the interpolant's derivatives.
"""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.calls import Call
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
    slopes = _slopes(call, planes, position.value, order, rests)
    powers = _powers(_changes(call, position), rests).to(slopes.dtype)
    if isinstance(field, Jet):
        right = slopes.view(len(slopes), count, rows, channels).permute(2, 1, 0, 3)
        found = multiplying.tabled(row_terms(field.algebra, rows), powers.mT[:, :, None], right)
    else:
        left, right = powers.permute(2, 0, 1), slopes.transpose(0, 1)
        found = multiplying.tabled(ONE, left[None], right[None]).squeeze(0).transpose(0, 1)
    return position.of(found.view(rows, batch, *points, channels).movedim(-1, 2))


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
) -> Tensor:
    """Return S, ∇S, ∇²S and its derivative along each rest, as (entries, points, channels)."""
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
    return torch.cat([t.reshape(-1, found[0][:, 0].numel(), field.shape[1]) for t in turned])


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
