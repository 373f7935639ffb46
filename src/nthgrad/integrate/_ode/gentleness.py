"""Telling from a few calls that no pulse can hide in a step, which spares a look at many points.

A polynomial has no pulse that error control would miss. Nor has tanh(u) while u changes by less
than 1, or 1 / u while u changes by less than half of itself. Any other operation must keep its
arguments as they are. A kernel reads the same from its graph, in `compiled/features.py`.
"""

import functools
import itertools
from typing import Any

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


def are_gentle(batch: Batch, times: Tensor, states: Tensor) -> list[bool]:
    """Judge each step from its row of times and of the user's own states: start, middle and end."""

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

    return for_each(of_step, times, states).tolist()


def _arguments(batch: Batch, t: Tensor, y: Tensor, theta: Theta) -> list[tuple[str, Tensor]]:
    batch.equation.primal(t, y, theta, mode := _Arguments())
    return mode.found
