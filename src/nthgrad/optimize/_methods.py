"""Which methods each function offers, and their options."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from nthgrad._solvers import descent, newton, secant
from nthgrad._solvers.monitor import OPTIONS, Monitor, Problem

_NEWTON_MINIMUM_SIZE = 100


class Method(NamedTuple):
    run: Callable[[Problem, Monitor], None]
    own_options: tuple[str, ...] = ()

    @property
    def options(self) -> tuple[str, ...]:
        return (*OPTIONS, *self.own_options)


def _anderson_then_newton(problem: Problem, monitor: Monitor) -> None:
    if monitor.has_default_tolerance and not monitor.finished.any():
        secant.contract(problem, monitor)
    if not monitor.finished.all():
        secant.anderson(problem, monitor, is_fixed_point=True, patience=12, iterations=300)
    if not monitor.converged.all():
        monitor.restart(problem, monitor.best)
        newton.find_root(problem, monitor)


def _lbfgs_then_newton(problem: Problem, monitor: Monitor) -> None:
    if monitor.y.shape[-1] > _NEWTON_MINIMUM_SIZE:
        descent.lbfgs(problem, monitor, iterations=1000)
        if monitor.converged.all():
            return
        monitor.restart(problem, monitor.y)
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
    None: Method(_anderson_then_newton),
    "anderson": Method(partial(secant.anderson, is_fixed_point=True), ("beta", "history")),
}
MINIMUM = ROOT | {
    None: Method(_lbfgs_then_newton),
    "newton": Method(newton.find_minimum, ("linear_solver",)),
    "lbfgs": Method(descent.lbfgs, ("history",)),
    "gd": Method(descent.gradient_descent, ("step", "momentum")),
    "adam": Method(descent.adam, ("step", "beta1", "beta2", "eps")),
}
