"""Which methods each function offers, and their options."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from nthgrad._solvers.linear.dense import DENSE_SIZE
from nthgrad._solvers.nonlinear import descent, newton, secant
from nthgrad._solvers.nonlinear.driver import Run, Stage, Strategy
from nthgrad._solvers.nonlinear.monitor import OPTIONS, PATIENCE, Monitor
from nthgrad._solvers.nonlinear.problem import NotDifferentiable, Problem

_NEWTON_MINIMUM_SIZE = 100


class Method(NamedTuple):
    run: Run
    own_options: tuple[str, ...] = ()
    descends: bool = False  # Whether it promises a minimum, and not just a stationary point.
    later: Callable[[int], list[Stage]] = lambda _: []  # For so many unknowns, if `run` fails.

    @property
    def options(self) -> tuple[str, ...]:
        return (*OPTIONS, *self.own_options)

    def plan(self, size: int, is_fixed_point: bool, own: list[Stage] | None = None) -> Strategy:
        """Whatever fails on uneven units gets two tries in even ones. A fit has `own` stages."""
        rescues = Stage(self._finish, "last", True, True), Stage(self._finish, "y0", True, True)
        if own:
            stages = [*own[:-1], rescues[0], own[-1], rescues[0]]
        else:
            stages = [Stage(self.run), *rescues, *self.later(size)]
        return Strategy(stages, self._finish, is_fixed_point, self.descends)

    def _finish(self, problem: Problem, monitor: Monitor) -> None:
        """Go on by Newton's method, if autograd allows."""
        if self.run is _find_fixed_point:
            return secant.accelerate(problem, monitor)
        with contextlib.suppress(NotDifferentiable, RuntimeError):
            return (newton.find_minimum if self.descends else newton.find_root)(problem, monitor)
        return self.run(problem, monitor)


def _escapes(size: int) -> list[Stage]:
    leap, fresh = (partial(newton.try_again, leaps=leaps) for leaps in (True, False))
    rounds = PATIENCE if size <= DENSE_SIZE else 1
    return [
        Stage(leap, "best", True),
        *[Stage(fresh, "near y0", True), Stage(leap, "last", True)] * rounds,
    ]


def _find_fixed_point(problem: Problem, monitor: Monitor) -> None:
    if monitor.has_default_tolerance:
        secant.contract(problem, monitor)
    if monitor.any(~monitor.finished):
        secant.accelerate(problem, monitor)


def _if_differentiable(run: Run, problem: Problem, monitor: Monitor) -> None:
    with contextlib.suppress(NotDifferentiable):
        run(problem, monitor)


def _after_anderson(size: int) -> list[Stage]:
    """Anderson's and Newton's methods can get lost, so plain iteration has a turn after each."""
    by_newton = [Stage(newton.find_root, "best", True), *_escapes(size)]
    return [
        Stage(partial(secant.iterate, patience=100), "y0"),
        *(stage._replace(run=partial(_if_differentiable, stage.run)) for stage in by_newton),
        Stage(partial(secant.iterate, patience=1000), "y0"),
    ]


def _find_minimum(problem: Problem, monitor: Monitor) -> None:
    if monitor.y.shape[-1] > _NEWTON_MINIMUM_SIZE:
        return descent.lbfgs(problem, monitor, iterations=1000)
    return newton.find_minimum(problem, monitor)


def _after_lbfgs(size: int) -> list[Stage]:
    return [Stage(newton.find_minimum, "best", True)] * (size > _NEWTON_MINIMUM_SIZE)


_BROYDEN = ("alpha", "history", "line_search")
_NEWTON = Method(newton.find_root, ("linear_solver",), later=_escapes)
ROOT: dict[str | None, Method] = {
    None: _NEWTON,
    "newton": _NEWTON,
    "broyden1": Method(partial(secant.broyden, first=True), _BROYDEN),
    "broyden2": Method(partial(secant.broyden, first=False), _BROYDEN),
    "linearmixing": Method(secant.linear_mixing, ("alpha", "line_search")),
    "anderson": Method(partial(secant.anderson, is_fixed_point=False), ("beta", "history")),
}
BOUNDED_ROOT = {name: ROOT[name] for name in (None, "newton")}
EQUILIBRIUM = ROOT | {
    None: Method(_find_fixed_point, later=_after_anderson),
    "anderson": Method(partial(secant.anderson, is_fixed_point=True), ("beta", "history")),
}
MINIMUM = ROOT | {
    None: Method(_find_minimum, (), True, _after_lbfgs),
    "newton": Method(newton.find_minimum, ("linear_solver",), True),
    "lbfgs": Method(descent.lbfgs, ("history",), True),
    "gd": Method(descent.gradient_descent, ("step", "momentum"), True),
    "adam": Method(descent.adam, ("step", "beta1", "beta2", "eps"), True),
}
BOUNDED_MINIMUM = {name: method for name, method in MINIMUM.items() if method.descends}
# `_fit.py` has the method itself. This one stands by for a function with no second derivative.
FIT: dict[str | None, Method] = {None: Method(descent.lbfgs, ("linear_solver",), True)}
