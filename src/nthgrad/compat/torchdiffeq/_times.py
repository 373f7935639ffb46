"""Solving with steps that end at given times, which need not be those of the outputs."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.arguments import check_choice
from nthgrad.integrate import solve_ivp

State = tuple[Tensor, ...]
Field = Callable[[Tensor, State], State]


def in_pieces(
    field: Field, t: Tensor, y: State, cuts: Sequence[Any], settings: Mapping[str, Any]
) -> State:
    """Solve adaptively from each cut to the next."""
    if not cuts:
        return tuple(solve_ivp(field, t, y, **settings))
    sign = -1 if t[-1] < t[0] else 1
    stops = (sign * torch.cat([torch.as_tensor(c).detach().to(t).flatten() for c in cuts])).unique()
    stops = sign * stops[(stops > sign * t[0]) & (stops < sign * t[-1])]
    pieces = [[part[None] for part in y]]
    for start, stop in itertools.pairwise([t[0], *stops, t[-1]]):
        inside = t[(sign * t > sign * start) & (sign * t <= sign * stop)]
        own = functools.partial(_between, field, ((start + stop) / 2).item())
        found = solve_ivp(own, torch.cat([start[None], inside, stop[None]]), y, **settings)
        pieces.append([part[1:-1] for part in found])
        y = tuple(part[-1] for part in found)
    return tuple(map(torch.cat, zip(*pieces, strict=True)))


def _between(field: Field, middle: float, t: Tensor, y: State) -> State:
    """At a jump, the field has the value of this piece's side."""
    return field(t.detach().nextafter(torch.full_like(t, middle).detach()) + (t - t.detach()), y)


def even_grid(t: Tensor, size: float) -> Tensor:
    """Return steps of this size from the first time, and a shorter one to the last."""
    if not (span := (t[-1] - t[0]).detach()).isfinite() or not size > 0:
        raise ValueError(f"odeint: t must be finite and step_size positive, got {size!r}.")
    steps = torch.arange(math.ceil(span.abs() / size), dtype=t.dtype, device=t.device)
    grid = t[0] + steps * size * span.sign()
    return torch.cat([grid[(t[-1] - grid) * span > 0], t[-1:]])


def on_grid(
    field: Field, t: Tensor, y0: State, grid: Tensor, interp: str, settings: Mapping[str, Any]
) -> State:
    """Take fixed steps, and interpolate between them."""
    check_choice("odeint", "interp", interp, ("linear", "cubic"))
    states: State = solve_ivp(field, grid, y0, **settings)
    if grid is t:
        return states
    sign, times = -1 if t[-1] < t[0] else 1, grid.to(states[0].real.dtype)
    right = torch.searchsorted(sign * grid.detach(), sign * t.detach()).clamp(1, len(grid) - 1)
    lengths = grid[right] - grid[right - 1]
    shares = (t - grid[right - 1]) / lengths

    def slopes_at(places: Tensor) -> State:
        found = (field(times[i], tuple(y[i] for y in states)) for i in places)
        return tuple(map(torch.stack, zip(*found, strict=True)))

    def between(y: Tensor, *slopes: Tensor) -> Tensor:
        x, h = (v.to(y.real.dtype).view(-1, *[1] * (y.ndim - 1)) for v in (shares, lengths))
        rise = y[right] - y[right - 1]
        if slopes:
            rise = rise + (1 - x) * ((1 - x) * (h * slopes[0] - rise) - x * (h * slopes[1] - rise))
        return y[right - 1] + x * rise

    slopes = map(slopes_at, (right - 1, right) if interp == "cubic" else ())
    return tuple(map(between, states, *slopes))
