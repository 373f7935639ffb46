"""The *cuts* of an integral: the places where its integrand has a jump or a kink.

For ∫₀¹ f with f = [x < a], the cut is at c = a. The quadrature treats either side of it alone.
Moving the cut by δc adds (f(c−) − f(c+)) δc, and c is a root of the switch's gap, x − a = 0, so it
has derivatives of every order. A kink is a jump in a derivative's integrand, with the same cut.

Several switches can share a cut and still move apart. They are flipped one at a time, and each
flip, an *event*, has a term of its own.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from nthgrad._core.private import transforms
from nthgrad._implicit.calculus import for_each, is_continuous
from nthgrad._implicit.linearization import divide_by_slope
from nthgrad._implicit.root import root, wants_derivatives
from nthgrad._implicit.values import compute
from nthgrad._solvers.control import Control
from nthgrad._switches.lines import Integrand
from nthgrad._switches.reading import Columns, Switches
from nthgrad.integrate import _cut_search


class Cuts(NamedTuple):
    """Tensors for each cut, and then for each event that moves. `vmap` pads both kinds."""

    edges: Tensor  # All the cuts, from a to b.
    is_fixed: Tensor  # Whether no event follows a cut.
    places: Tensor  # Of the events. Only these have derivatives.
    sides: Tensor  # (events, 2): an x just left of each, and one just right.
    holds: Tensor  # (events, 2, columns): how the switches are held there.
    is_real: Tensor  # False for padding.


class Found(NamedTuple):
    cuts: Cuts
    columns: Columns
    is_partial: bool = False  # Whether there were too many cuts to follow,
    orders: float = math.inf  # and how many derivatives in θ are then right.


def no_cuts(like: Tensor) -> Found:
    nothing = torch.empty(0, dtype=like.dtype, device=like.device)
    return Found(Cuts(*[nothing] * len(Cuts._fields)), Columns())


def find_cuts(
    integrand: Integrand,
    inputs: Sequence[Tensor],
    points: Tensor,
    has_switches: bool,
    require_unchanged: Callable[[], None],
) -> Found:
    """Return the cuts at `points` and at the switches. `inputs` are a, b and θ."""
    a, _, *theta = inputs
    # An enclosing solver may differentiate any tensor, and must always see the same calls.
    is_nested, is_wanted = has_torch_function((a,)), wants_derivatives(a)
    *free, points_move = (
        is_wanted and is_continuous(t) and (is_nested or transforms.carries_derivative(t))
        for t in (*theta, points)
    )
    search = _cut_search.Search(integrand, has_switches, free, points_move)
    found = compute(search.run, *inputs, points)
    cuts, (column, side) = Cuts(*found[:6]), found[6:]
    places = cuts.places[: len(column)]
    if len(column):
        places = root(
            functools.partial(_gaps, integrand, search.columns),
            places,
            [places, column, side, cuts.holds[: len(column)], cuts.is_real[: len(column)], *theta],
            converged=torch.ones_like(column, dtype=torch.bool),
            linear=divide_by_slope,
            control=Control("quad", None, is_derivative=True),
            require_unchanged=require_unchanged,
        )
    if points_move:
        places = torch.cat([places, cuts.places[len(column) :] + (points - points.detach())])
    return Found(cuts._replace(places=places), search.columns, search.is_partial, search.orders)


def _gaps(integrand: Integrand, columns: Columns, x: Tensor, *tensors: Tensor) -> Tensor:
    """Return each event's gap at its x, with the switches held as on one `side` of it."""
    start, column, side, holds, is_real, *theta = tensors

    def gap(x: Tensor, column: Tensor, sides: Tensor) -> Tensor:
        integrand(x, switches := Switches(columns, sides), *theta)
        return switches.gaps(x).gather(0, column[None])[0]

    sides = torch.where(side[:, None], holds[:, 1], holds[:, 0])
    return torch.where(is_real, for_each(gap, x, column, sides), x - start)


def heights(integrand: Integrand, columns: Columns, cuts: Cuts, theta: Sequence[Tensor]) -> Tensor:
    """Return f(c−) − f(c+) for each event, in differentiable operations."""

    def value(x: Tensor, sides: Tensor) -> Tensor:
        return integrand(x, Switches(columns, sides), *theta)

    x = cuts.sides + (cuts.places - cuts.places.detach())[:, None]
    f = for_each(value, x.flatten(), cuts.holds.flatten(0, 1)).unflatten(0, (-1, 2))
    return torch.where(cuts.is_real[:, None], f[:, 0] - f[:, 1], 0)
