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
from torch.overrides import TorchFunctionMode

from nthgrad._core.private import transforms
from nthgrad._implicit import operations
from nthgrad._implicit.calculus import for_each
from nthgrad._implicit.watch import name_of
from nthgrad.integrate._ode.batch import Batch
from nthgrad.integrate._ode.equation import Theta
from nthgrad.integrate._ode.stepping.rules import HARMLESS_SHARE
from nthgrad.integrate._ode.stepping.trajectory import evaluate

_Step = TypeVar("_Step", bound=tuple[Any, ...])
_OF_UNIT_SCALE = {"exp", "sin", "cos", "tanh", "sigmoid", "erf", "silu", "gelu", "mish", "softplus"}
_DIVISIONS = {"div", "__truediv__"}
_OF_NO_SCALE = {"reciprocal", "__rdiv__", "sqrt", "rsqrt", "log", *_DIVISIONS}
_POWERS, _LOW_DEGREE = {"pow", "__pow__"}, 8


class _Arguments(TorchFunctionMode):
    """Collects those of each operation that is no polynomial."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[tuple[str, Tensor]] = []

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = name_of(func), transforms.flatten((args, kwargs or {}))[0]
        if name in _POWERS and isinstance(args[1], int | float) and abs(args[1]) <= _LOW_DEGREE:
            name, given = "square" if args[1] in range(_LOW_DEGREE + 1) else "sqrt", args[:1]
        if name != "square" and not operations.is_linear(name):
            given = given[1:] if name in _DIVISIONS and len(given) == 2 else given
            if name == "softplus":
                given = [args[0] * (args[1] if args[1:] else (kwargs or {}).get("beta", 1))]
            self.found += [(name, each.clone()) for each in given if isinstance(each, Tensor)]
        return func(*args, **(kwargs or {}))


def _stays(name: str, before: Tensor, after: Tensor) -> Tensor:
    if not before.is_floating_point() or name not in _OF_UNIT_SCALE | _OF_NO_SCALE:
        return (before == after).all()
    harmless = 1 if name in _OF_UNIT_SCALE else HARMLESS_SHARE * before.abs().minimum(after.abs())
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
            if [(name, u.shape) for name, u in before] != [(name, u.shape) for name, u in after]:
                return verdict & False
            for (name, u), (_, v) in zip(before, after, strict=True):
                verdict = verdict & _stays(name, u, v).to(verdict.device)
        return verdict

    def of_step(times: Tensor, states: Tensor) -> Tensor:
        return batch.each(functools.partial(judge, times), states.unbind()).all()

    return [*itertools.compress(steps, (~for_each(of_step, times, states)).tolist())]


def _arguments(batch: Batch, t: Tensor, y: Tensor, theta: Theta) -> list[tuple[str, Tensor]]:
    batch.equation.primal(t, y, theta, mode := _Arguments())
    return mode.found
