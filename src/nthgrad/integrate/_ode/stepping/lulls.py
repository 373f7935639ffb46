"""Noticing a solution that all but stops and then speeds up, like a pendulum near the top.

If fcn does not read t, a small error along the path is a shift in time. So it grows by the same
factor as the speed does.
"""

import math

import torch
from torch import Tensor

from nthgrad.integrate._ode.stepping import rules

_AT_ONCE, _NUMBERS_AT_ONCE = 64, 2**19  # Steps to look at together, and their states' size.
_FEW, _SAMPLE = 32, 512  # In a larger state all elements share one size, and some stand for all.


class Lulls:
    """For one solve. Each row of `width` numbers starts with the `own` ones of the user's state."""

    def __init__(self, width: int, own: int) -> None:
        self._width, self._columns = width, slice(0, own, own // _SAMPLE | 1)
        self._steps: list[tuple[float, float, Tensor, Tensor]] = []
        self._first = math.nan
        # For each element, and then for each row.
        self._peaks = self._slowest = self._tightness = torch.ones(1, device="cpu")

    def add(self, start: float, stop: float, before: Tensor, after: Tensor) -> None:
        if len(self._steps) >= min(_AT_ONCE, _NUMBERS_AT_ONCE / len(after)):
            self._look()
        self._steps.append((start, stop, before, after))

    def retract(self) -> None:
        del self._steps[-1:]

    def tightness(self) -> Tensor:
        """Return each row's factor for the tolerance, which is 1 if it has left no lull."""
        self._look()
        return self._tightness

    def _sampled(self, states: list[Tensor]) -> Tensor:
        if self._width <= _SAMPLE:  # One slice is then quicker than one of each state.
            return torch.stack(states).view(len(states), -1, self._width)[..., self._columns]
        return torch.stack([y.view(-1, self._width)[:, self._columns] for y in states])

    def _look(self) -> None:
        if not self._steps:
            return
        (starts, stops, *states), self._steps = zip(*self._steps, strict=True), []
        with torch.no_grad():
            both = self._sampled([*states[0], *states[1]]).detach()
        before, after = both.unflatten(0, (2, -1))
        changes, sizes = (after - before).abs(), after.abs().maximum(before.abs())
        if both.shape[-1] > _FEW:
            changes, sizes = changes.amax(-1, keepdim=True), sizes.amax(-1, keepdim=True)
        if math.isnan(self._first):
            self._first, self._peaks = starts[0], sizes[0]
            self._slowest = torch.full_like(before[0, :, 0], math.inf)
            self._tightness = torch.ones_like(self._slowest)
        times = [[b - a, b - self._first] for a, b in zip(starts, stops, strict=True)]
        lengths, elapsed = torch.tensor(times, dtype=both.dtype, device=both.device).T[..., None]
        peaks = sizes.cummax(0).values.maximum(self._peaks)
        speeds = (changes / peaks).nan_to_num(0).amax(-1) / lengths
        slowest = speeds.where(speeds > 0, math.inf).cummin(0).values.minimum(self._slowest)
        needed = rules.tightness_after_lull(slowest, speeds, elapsed).amin(0)
        self._tightness = self._tightness.minimum(needed)
        self._peaks, self._slowest = peaks[-1], slowest[-1]
