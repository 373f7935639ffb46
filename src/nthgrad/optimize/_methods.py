"""Which methods each function offers, and their options."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from nthgrad._solvers.nonlinear import descent, newton, secant
from nthgrad._solvers.nonlinear.monitor import OPTIONS, Monitor, NotDifferentiable, Problem

_NEWTON_MINIMUM_SIZE = 100


class Method(NamedTuple):
    run: Callable[[Problem, Monitor], None]
    own_options: tuple[str, ...] = ()
    descends: bool = False  # Whether it promises a minimum, and not just a stationary point.

    @property
    def options(self) -> tuple[str, ...]:
        return (*OPTIONS, *self.own_options)

    def finish(self, problem: Problem, monitor: Monitor) -> None:
        """Go on from an answer that does not stand up, by Newton's method if autograd allows."""
        if self.run is not _find_fixed_point:
            with contextlib.suppress(NotDifferentiable, RuntimeError):
                return (newton.find_minimum if self.descends else newton.find_root)(
                    problem, monitor
                )
        return self.run(problem, monitor)


def _find_fixed_point(problem: Problem, monitor: Monitor) -> None:
    """Anderson's and Newton's methods can get lost, so plain iteration has a turn after each."""
    if monitor.has_default_tolerance and not monitor.finished.any():
        secant.contract(problem, monitor)
    plain, skipped = monitor.y, monitor.finished
    if not monitor.finished.all():
        secant.anderson(problem, monitor, is_fixed_point=True, patience=12, iterations=300)
    if monitor.restart(problem, plain, skipped):
        secant.iterate(problem, monitor, patience=100, iterations=1000)
        plain = monitor.y
    if monitor.restart(problem, monitor.best, skipped):
        with contextlib.suppress(NotDifferentiable):
            newton.find_root(problem, monitor)
    if monitor.restart(problem, plain, skipped):
        secant.iterate(problem, monitor, patience=1000, iterations=100_000)


def _lbfgs_then_newton(problem: Problem, monitor: Monitor) -> None:
    if monitor.y.shape[-1] > _NEWTON_MINIMUM_SIZE:
        skipped = monitor.finished
        descent.lbfgs(problem, monitor, iterations=1000)
        if not monitor.restart(problem, monitor.y, skipped):
            return
    newton.find_minimum(problem, monitor)


_BROYDEN = ("alpha", "history", "line_search")
ROOT: dict[str | None, Method] = {
    None: Method(newton.find_root, ("linear_solver",)),
    "newton": Method(newton.find_root, ("linear_solver",)),
    "broyden1": Method(partial(secant.broyden, first=True), _BROYDEN),
    "broyden2": Method(partial(secant.broyden, first=False), _BROYDEN),
    "linearmixing": Method(secant.linear_mixing, ("alpha", "line_search")),
    "anderson": Method(partial(secant.anderson, is_fixed_point=False), ("beta", "history")),
}
EQUILIBRIUM = ROOT | {
    None: Method(_find_fixed_point),
    "anderson": Method(partial(secant.anderson, is_fixed_point=True), ("beta", "history")),
}
MINIMUM = ROOT | {
    None: Method(_lbfgs_then_newton, (), True),
    "newton": Method(newton.find_minimum, ("linear_solver",), True),
    "lbfgs": Method(descent.lbfgs, ("history",), True),
    "gd": Method(descent.gradient_descent, ("step", "momentum"), True),
    "adam": Method(descent.adam, ("step", "beta1", "beta2", "eps"), True),
}
BOUNDED_MINIMUM = {name: method for name, method in MINIMUM.items() if method.descends}
# `_fit.py` has the method itself. This one stands by for a function with no second derivative.
FIT: dict[str | None, Method] = {None: Method(descent.lbfgs, ("linear_solver",), True)}
