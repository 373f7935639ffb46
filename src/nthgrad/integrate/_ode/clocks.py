"""Solving the entries of a `vmap` together, although each has times of its own.

Each entry gets a *clock*, t = first + rate · s, so that all spans are the same in s. The batch is
then solved at the times in s of all its entries, and each picks its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad._implicit.values import Level, Values, entry_by_entry
from nthgrad._solvers.vectors import OUTSIDE_DOMAIN
from nthgrad.integrate._ode.solution import OdePlan

_GROUP = 64  # Entries at a time, since each is interpolated at the times of all.


class Shared(NamedTuple):
    """A problem whose entries have the same times."""

    plan: OdePlan
    values: Values
    places: Tensor | None = None  # Of each entry's own times among them.
    clocks: tuple[Tensor, Tensor] | None = None  # Likewise each one's first time and rate.


Job = Callable[[Shared], Sequence[Tensor]]


def together(job: Job, plan: OdePlan, values: Values, place: int) -> Sequence[Tensor]:
    """Run `job` on entries whose times are at `place`: at once, or if that fails, one by one."""
    if not values.levels:
        return job(Shared(plan, values))

    def on(part: Values) -> Sequence[Tensor]:
        return together(job, plan, part, place)

    (size, batched), *rest = values.levels
    if batched[place] and size > _GROUP:
        groups = []
        for start in range(0, size, _GROUP):
            own = slice(start, min(size, start + _GROUP))
            pairs = zip(values.tensors, batched, strict=True)
            tensors = tuple(t[own] if varies else t for t, varies in pairs)
            groups.append(on(Values(tensors, (Level(own.stop - start, batched), *rest))))
        return [torch.cat(parts) for parts in zip(*groups, strict=True)]
    try:
        if not values.is_batched(place):
            return job(Shared(plan, values))
        if shared := _on_clocks(plan, values, place):
            return job(shared)
    except OUTSIDE_DOMAIN:  # If batching was not the cause, an entry raises again.
        pass
    return entry_by_entry(on, values)


def _on_clocks(plan: OdePlan, values: Values, place: int) -> Shared | None:
    ts = values.tensors[place]
    ts = ts if ts.is_mps else ts.double()
    spans = ts[..., -1:] - ts[..., :1]
    shares = torch.where(spans == 0, ts - ts[..., :1], (ts - ts[..., :1]) / spans)
    is_valid = (shares.diff() >= 0).all() & spans.isfinite().all() & spans.any()
    if plan.equation.source.precondition or plan.equation.has_corners or not is_valid:
        return None
    length = spans.abs().max()
    times, places = (shares * length).unique(return_inverse=True)
    clock = ts[..., 0], *ts.aminmax(dim=-1), spans[..., 0] / length
    tensors = (*values.tensors[:place], times, *values.tensors[place + 1 :], *clock)
    levels = tuple(
        Level(size, (*flags[:place], False, *flags[place + 1 :], *[flags[place]] * len(clock)))
        for size, flags in values.levels
    )
    shared, plan = Values(tensors, levels), replace(plan, equation=plan.equation.on_clocks())
    places = replace(shared, tensors=(*tensors[:-1], places)).expanded(-1)
    return Shared(plan, shared, places, (shared.expanded(-len(clock)), shared.expanded(-1)))
