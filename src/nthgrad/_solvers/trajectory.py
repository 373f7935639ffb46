"""An ODE's solution at given times, and what a gradient needs of the times between them."""

import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nthgrad._solvers.runge_kutta import Field, Stalled, Step, Stepper, Stepping

_POWERS = np.arange(5)


class Stretch(NamedTuple):
    """Consecutive steps: the progress at their ends, and a polynomial for each."""

    knots: list[float]
    polynomials: Tensor

    def at(self, s: float) -> Tensor:
        index = bisect.bisect(self.knots, s, 1, len(self.knots) - 1) - 1
        start, stop = self.knots[index : index + 2]
        return _evaluate(self.polynomials[index], [(s - start) / (stop - start)])[0]

    def at_each(self, s: NDArray[np.float64]) -> Tensor:
        knots = np.asarray(self.knots)
        index = np.searchsorted(knots[1:-1], s, side="right")
        theta = (s - knots[index]) / (knots[index + 1] - knots[index])
        powers = self.polynomials.new_tensor(theta[:, None, None] ** _POWERS)
        return torch.bmm(powers, self.polynomials[torch.from_numpy(index)])[:, 0]


def _evaluate(polynomial: Tensor, thetas: Sequence[float]) -> Tensor:
    return polynomial.new_tensor([[1, x, x * x, x**3, x**4] for x in thetas]) @ polynomial


def _on_host(numbers: Sequence[object]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.float64, device="cpu")


class EveryStep:
    """Records each step's polynomial."""

    def __init__(self) -> None:
        self.knots: list[float] = []
        self.polynomials: list[Tensor] = []

    def add(self, stepper: Stepper, step: Step) -> None:
        self.knots[-1:] = step.start, step.stop
        self.polynomials.append(stepper.polynomial(step))

    def tensors(self) -> list[Tensor]:
        return [_on_host(self.knots), torch.stack(self.polynomials)] if self.knots else []

    @staticmethod
    def backwards(kept: Sequence[Tensor], field: Field, stepping: Stepping) -> Iterator[Stretch]:
        yield Stretch(kept[0].tolist(), kept[1])


class Checkpoints:
    """Records at most √(2n) + 1 states of n steps, thinning them out as the steps go on."""

    def __init__(self) -> None:
        self._steps: list[Step] = []  # Every `stride`-th.
        self._stride, self._count, self._end = 1, 0, 0.0

    def add(self, stepper: Stepper, step: Step) -> None:
        if self._count % self._stride == 0:
            self._steps.append(step._replace(after=step.before))
            if len(self._steps) > 2 * self._stride:
                self._steps, self._stride = self._steps[::2], 2 * self._stride
        self._count, self._end = self._count + 1, step.stop

    def tensors(self) -> list[Tensor]:
        if not self._steps:
            return []
        ends = [*(step.start for step in self._steps[1:]), self._end]
        spans = [(step.start, step.stop, end) for step, end in zip(self._steps, ends, strict=True)]
        return [_on_host(spans), torch.stack([step.before for step in self._steps])]

    @staticmethod
    def backwards(kept: Sequence[Tensor], field: Field, stepping: Stepping) -> Iterator[Stretch]:
        """Yield the stretches between checkpoints, last first, each solved forwards again."""
        stepper = Stepper(stepping, kept[1][0])
        for (start, stop, end), y in zip(
            kept[0].tolist()[::-1], kept[1].unbind()[::-1], strict=True
        ):
            record, stepper.h, stepper.steps = EveryStep(), stop - start, 0
            for step in stepper.march(field, start, end, y):
                record.add(stepper, step)
            yield Stretch(record.knots, torch.stack(record.polynomials))


def solve(
    field: Field,
    progress: Sequence[float],
    y0: Tensor,
    stepping: Stepping,
    record: EveryStep | Checkpoints | None,
) -> tuple[Tensor, Stalled | None]:
    """Return the state at each point of `progress`. If the steps stall, the rest is NaN."""
    states = y0.new_full((len(progress), len(y0)), torch.nan)
    done = bisect.bisect(progress, progress[0])
    states[:done] = y0
    stepper = Stepper(stepping, y0)
    try:
        for step in stepper.march(field, progress[0], progress[-1], y0):
            if record is not None:
                record.add(stepper, step)
            if progress[done] <= step.stop:
                reached, length = bisect.bisect(progress, step.stop), step.stop - step.start
                thetas = [(s - step.start) / length for s in progress[done:reached]]
                states[done:reached] = _evaluate(stepper.polynomial(step), thetas)
                done = reached
    except Stalled as stall:
        return states, stall
    return states, None
