"""An ODE's solution at given times, and what a gradient needs of the times between them."""

import bisect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from nthgrad.integrate._ode.stepping.method import Stalled, System
from nthgrad.integrate._ode.stepping.stepper import Caution, Step, Stepper, Stepping
from nthgrad.integrate._ode.stepping.tolerance import Tolerance


def powers(thetas: ArrayLike, polynomial: Tensor) -> Tensor:
    """Return the weights of a polynomial's coefficients at each θ, along a last axis."""
    return polynomial.new_tensor(np.asarray(thetas)[..., None] ** np.arange(polynomial.shape[-2]))


def evaluate(polynomial: Tensor, thetas: ArrayLike) -> Tensor:
    return powers(thetas, polynomial) @ polynomial


def derivative(polynomial: Tensor) -> Tensor:
    """Return the coefficients of d/dθ."""
    return polynomial[..., 1:, :] * polynomial.new_tensor(range(1, polynomial.shape[-2]))[:, None]


def interpolate(knots: Tensor, polynomials: Tensor, at: Tensor) -> Tensor:
    """Return the states at these points, in operations that autograd and `vmap` can follow."""
    # Under `vmap`, these differences are contiguous along the batch too, as the search wants.
    index = torch.searchsorted(knots[1:-1] - knots[0], at.detach() - knots[0])
    theta = ((at - knots[index]) / (knots[index + 1] - knots[index])).to(polynomials.dtype)
    *lower, total = polynomials.index_select(0, index).unbind(1)
    for coefficient in reversed(lower):
        total = torch.addcmul(coefficient, total, theta[:, None])
    return total


class Stretch(NamedTuple):
    """Consecutive steps: the progress at their ends, and a polynomial for each."""

    knots: list[float]
    polynomials: Tensor

    def at(self, s: float) -> Tensor:
        index = bisect.bisect(self.knots, s, 1, len(self.knots) - 1) - 1
        start, stop = self.knots[index : index + 2]
        return evaluate(self.polynomials[index], (s - start) / (stop - start))

    def lengths(self, s: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the length of the step around each point."""
        return np.diff(self.knots)[np.searchsorted(self.knots[1:-1], s, side="right")]

    def at_each(self, s: NDArray[np.float64]) -> Tensor:
        knots = np.asarray(self.knots)
        index = np.searchsorted(knots[1:-1], s, side="right")
        theta = (s - knots[index]) / (knots[index + 1] - knots[index])
        weights = powers(theta[:, None], self.polynomials)
        return torch.bmm(weights, self.polynomials[torch.from_numpy(index)])[:, 0]


def _on_host(numbers: Sequence[object]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.float64, device="cpu")


class EveryStep:
    """Records each step's polynomial."""

    def __init__(self) -> None:
        self.knots: list[float] = []
        self.polynomials: list[Tensor] = []

    def add(self, step: Step) -> None:
        self.knots[-1:] = step.start, step.stop
        self.polynomials.append(step.polynomial())

    def tensors(self) -> list[Tensor]:
        return [_on_host(self.knots), torch.stack(self.polynomials)] if self.knots else []

    @staticmethod
    def backwards(kept: Sequence[Tensor], system: System, stepping: Stepping) -> Iterator[Stretch]:
        yield Stretch(kept[0].tolist(), kept[1])


class Checkpoints:
    """Records at most √(2n) + 1 states of n steps, thinning them out as the steps go on."""

    def __init__(self) -> None:
        self._steps: list[tuple[float, float, Tensor, Caution]] = []  # Every `stride`-th.
        self._stride, self._count, self._end = 1, 0, 0.0

    def add(self, step: Step) -> None:
        if self._count % self._stride == 0:
            self._steps.append((step.start, step.stop, step.before, step.caution))
            if len(self._steps) > 2 * self._stride:
                self._steps, self._stride = self._steps[::2], 2 * self._stride
        self._count, self._end = self._count + 1, step.stop

    def tensors(self) -> list[Tensor]:
        if not self._steps:
            return []
        starts, stops, states, cautions = zip(*self._steps, strict=True)
        ends = [*starts[1:], self._end]
        spans = [*zip(*zip(*cautions, strict=True), starts, stops, ends, strict=True)]
        return [_on_host(spans), torch.stack(states)]

    @staticmethod
    def backwards(kept: Sequence[Tensor], system: System, stepping: Stepping) -> Iterator[Stretch]:
        """Yield the stretches between checkpoints, last first, each solved forwards again."""
        stepper, (spans, states) = Stepper(stepping, kept[1][0]), kept
        peaks = states.abs().cummax(0).values
        for index, (*caution, start, stop, end) in reversed([*enumerate(spans.tolist())]):
            record, stepper.h, stepper.steps, y = EveryStep(), stop - start, 0, states[index]
            stepper.caution = Caution(*caution)
            stepping.tolerance.rewind()
            # What had died away by then needs no more digits than it got the first time.
            stepping.tolerance.begin(peaks[index])
            for step in stepper.march(system, start, end, y):
                record.add(step)
            yield Stretch(record.knots, torch.stack(record.polynomials))


Recorder = type[EveryStep | Checkpoints]


def settled(
    tolerance: Tolerance, steps: Callable[[], Iterable[Step]], progress: Sequence[float], y0: Tensor
) -> tuple[Tensor, Stalled | None]:
    """Return the state at each point of `progress`, from as many solves as the tolerance needs.

    If the steps stall, the rest is NaN.
    """
    states: list[Tensor] = []

    def solve() -> Tensor:
        done = bisect.bisect(progress, progress[0])
        states[:] = [y0.expand(done, -1)]
        for step in steps():
            if progress[done] <= step.stop:
                reached, length = bisect.bisect(progress, step.stop), step.stop - step.start
                thetas = [(s - step.start) / length for s in progress[done:reached]]
                states.append(evaluate(step.polynomial(), thetas))
                done = reached
        return torch.cat(states)

    try:
        return tolerance.settle(solve, tolerance.agree), None
    except Stalled as stall:
        known = torch.cat(states[:1] if math.isnan(stall.time) else states)
        return F.pad(known, (0, 0, 0, len(progress) - len(known)), value=math.nan), stall
