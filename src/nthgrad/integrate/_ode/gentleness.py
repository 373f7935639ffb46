"""Telling from a few calls that no pulse or front can hide in a step, which spares a closer look.

A polynomial has no pulse that error control would miss. Nor has tanh(u) while u changes by less
than 1, or 1 / u while u changes by less than half of itself. Any other operation must keep its
arguments as they are. A kernel reads the same from its graph, in `compiled/features.py`.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from nthgrad._implicit.calculus import for_each
from nthgrad.integrate._features.arguments import Argument, Arguments, Kind
from nthgrad.integrate._ode.batch import Batch
from nthgrad.integrate._ode.equation import Theta
from nthgrad.integrate._ode.stepping.rules import HARMLESS_SHARE
from nthgrad.integrate._ode.stepping.trajectory import evaluate

_Step = TypeVar("_Step", bound=tuple[Any, ...])


def _stays(kind: Kind, before: Tensor, after: Tensor) -> Tensor:
    if not before.is_floating_point() or kind not in (Kind.SCALED, Kind.WAVE, Kind.UNSCALED):
        return (before == after).all()
    harmless = HARMLESS_SHARE * before.abs().minimum(after.abs()) if kind is Kind.UNSCALED else 1
    return ((after - before).abs() <= harmless).all()


def without_gentle(batch: Batch, sign: float, steps: Sequence[_Step]) -> list[_Step]:
    """Each step begins with its start, stop and polynomial. It is judged at its ends and middle."""
    (starts, stops, polynomials, *_), shares = zip(*steps, strict=True), np.array([0, 0.5, 1])
    times = batch.times(sign * (np.outer(starts, 1 - shares) + np.outer(stops, shares)))
    states = batch.own(evaluate(torch.stack(polynomials), shares))

    def judge(times: Tensor, *given: Any) -> Tensor:
        *points, theta = given
        calls = [_arguments(batch, t, y, theta) for t, y in zip(times, points, strict=True)]
        verdict = torch.ones_like(points[0][0], dtype=torch.bool)
        for before, after in itertools.pairwise(calls):
            if [(a.name, len(a.u)) for a in before] != [(a.name, len(a.u)) for a in after]:
                return verdict & False
            for a, b in zip(before, after, strict=True):
                verdict = verdict & _stays(a.kind, a.u, b.u).to(verdict.device)
        return verdict

    def of_step(times: Tensor, states: Tensor) -> Tensor:
        return batch.each(functools.partial(judge, times), states.unbind()).all()

    return [*itertools.compress(steps, (~for_each(of_step, times, states)).tolist())]


def _arguments(batch: Batch, t: Tensor, y: Tensor, theta: Theta) -> list[Argument]:
    batch.equation.primal(t, y, theta, mode := Arguments())
    return mode.found
