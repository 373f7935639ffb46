"""Newton's method with a line search, for roots and for minima, dense or by Krylov iterations."""

import contextlib
import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from nthgrad._solvers.control import Control
from nthgrad._solvers.linear import conjugate, krylov, scaling
from nthgrad._solvers.linear.dense import DENSE_SIZE
from nthgrad._solvers.nonlinear import verdict
from nthgrad._solvers.nonlinear.monitor import PATIENCE, Monitor
from nthgrad._solvers.nonlinear.problem import Derivative, Problem
from nthgrad._solvers.nonlinear.search import reduce_objective, reduce_residual, stay_finite
from nthgrad._solvers.vectors import (
    OUTSIDE_DOMAIN,
    dot,
    epsilon,
    largest,
    length,
    norm,
    or_one,
    quotient,
    signs,
)

_DENSE_RESCUE_ENTRIES = 2**22
_ITERATIONS = 500
_FREE_STEPS = 12
_FAST = 1e-4  # After a step that leaves less of ‖f‖, its Jacobian serves for one more.
_LEAST_CURVE = 10  # Roundings of the largest curvature. A smaller one counts as this much.
_INEXACT = 1e-3  # The share of its right-hand side that an iterative step may leave.

# Gives the step for a gradient, and the size of the terms that each of its elements is a sum of.
_Descent = Callable[[Derivative, Monitor, Tensor, Tensor], Tensor]


def _is_dense(monitor: Monitor) -> bool:
    automatic = "dense" if monitor.y.shape[-1] <= DENSE_SIZE else "krylov"
    return bool(monitor.control.get("linear_solver", automatic) == "dense")


def _divide(matrix: Tensor, b: Tensor) -> Tensor:
    x: Tensor = torch.linalg.solve_ex(matrix, b).result
    return x


def _steps(problem: Problem, monitor: Monitor) -> Callable[[], tuple[Tensor, Tensor | None]]:
    """Return a way to get Newton's step, which is not finite where it fails, and its matrix."""
    is_dense, options = _is_dense(monitor), {"rtol": _INEXACT, "maxiter": _ITERATIONS}
    may_rescue = (
        "linear_solver" not in monitor.control.options
        and monitor.y.numel() * monitor.y.shape[-1] <= _DENSE_RESCUE_ENTRIES
    )

    def step() -> tuple[Tensor, Tensor | None]:
        nonlocal is_dense
        derivative, b = problem.derivative(monitor.y), -monitor.f
        if not is_dense:
            control = Control(monitor.control.caller, "gmres", options)
            outcome, _ = krylov.solve(derivative.product, b * ~monitor.finished, control)
            fails = ~(outcome.residual.unsqueeze(-1) <= 0.1 * monitor.residual)
            if not (is_dense := may_rescue and monitor.any(fails)):
                return outcome.solution.masked_fill(fails, math.nan), None
        matrix = derivative.matrix()
        # An infinite slope would make a step of zero.
        return _divide(matrix, b) + 0 * largest(matrix.flatten(-2)), matrix

    return step


def find_root(problem: Problem, monitor: Monitor, limit: float = _ITERATIONS) -> None:
    """Newton steps, shortened until ‖f‖ falls; where none does, Levenberg–Marquardt steps."""
    newton, matrix, previous = _steps(problem, monitor), None, None
    norms = [monitor.residual] * 2  # Before each of the last two steps.

    def error(f: Tensor, norm: Tensor) -> Tensor:
        if matrix is None or not monitor.has_default_tolerance:
            return size
        return length(_divide(matrix, f)).where((norm < _FAST * norms[1]) & (norm > 0), size)

    while monitor.running(limit, PATIENCE):
        previous, (step, matrix), norms = matrix, newton(), [norms[1], monitor.residual]
        size = length(step).nan_to_num(math.inf, math.inf)
        finite = step.nan_to_num(0, 0, 0)
        failed = reduce_residual(problem, monitor, finite, PATIENCE, None, error, persists=True)
        if failed is not None:
            monitor.give_up(failed & (size <= math.sqrt(epsilon(size)) * monitor.size), size)
            if (
                matrix is None
                or (failed := _damp(problem, monitor, matrix, failed, size)) is not None
            ):
                monitor.give_up(failed, size)
    monitor.has_matrix = matrix is not None
    if matrix is not None and monitor.has_default_tolerance:
        # One more step with the last Jacobian is as good for each unknown as for the largest.
        last = _divide(matrix, -monitor.f).where(monitor.residual > 0, step)
        is_small = monitor.converged & monitor.is_negligible(length(last))
        monitor.best = torch.where(
            is_small & (monitor.residual > 0), monitor.y + last, monitor.best
        )
        share = scaling.each_tolerance(monitor.control.default_tolerance(last))
        is_settled = verdict.is_negligible(last.abs(), monitor.y.abs(), share, 0)
        monitor.may_miss = _stops_short(problem, monitor, matrix, last)
        monitor.is_resolved = is_small & is_settled.all(-1, keepdim=True) & ~monitor.may_miss
        # An unknown in small units lags behind the norm, and gains most of its digits from this.
        lags = is_small & ~monitor.is_resolved & (monitor.box is None)
        while lags.any():
            before, last = last, _divide(matrix, -problem.residual(monitor.best))
            gains = lags & (last.abs() < before.abs() / 2)
            monitor.best = torch.where(gains, monitor.best + last, monitor.best)
            lags = gains & ~verdict.is_negligible(last.abs(), monitor.best.abs(), share, 0)
        if previous is not None:  # At a multiple root, each step leaves a quarter of ‖f‖ or more.
            change = _divide(matrix, matrix - previous).abs().sum(-1)
            monitor.is_regular = (largest(change) < 1 / 4) & (norms[1] <= 0.1 * norms[0])


def _stops_short(problem: Problem, monitor: Monitor, matrix: Tensor, step: Tensor) -> Tensor:
    """Mark the rows in which Newton's last `step` does not point back from well beyond its end."""
    share = largest(step / scaling.sizes_of(monitor.y))
    rows = monitor.converged & (monitor.residual > 0) & (share > verdict.ROUNDINGS * epsilon(step))
    if rows.any():
        factor = (monitor.control.default_tolerance(step) / share).clamp(min=8)
        with contextlib.suppress(*OUTSIDE_DOMAIN):
            f = problem.residual(monitor.y + (factor * step).where(rows, 0))
            return rows & ~(dot(_divide(matrix, f), step / largest(step)) > 0)
    return rows


def _damp(
    problem: Problem, monitor: Monitor, matrix: Tensor, rows: Tensor, error: Tensor
) -> Tensor | None:
    """Turn from Newton's direction towards steepest descent until ‖f‖ falls."""
    pending = rows if monitor.any(rows) else None
    left, values, right = torch.linalg.svd(matrix.nan_to_num(0, 0, 0))
    weights, top = (monitor.f.unsqueeze(-2) @ left).squeeze(-2), largest(values)
    values, damping = quotient(values, top), epsilon(matrix)
    while pending is not None and damping < 1e6:
        step = quotient(-weights * values / (values**2 + damping), top).unsqueeze(-2) @ right
        pending = reduce_residual(problem, monitor, step[..., 0, :], 1, pending, lambda *_: error)
        damping *= 30
    return pending


def try_again(problem: Problem, monitor: Monitor, *, leaps: bool) -> None:
    """Descent can crawl into a local minimum of ‖f‖. Whole Newton steps usually leap out of it."""
    newton, limit, rows = _steps(problem, monitor), _ITERATIONS - monitor.earlier, ~monitor.finished
    while leaps and monitor.iterations < _FREE_STEPS and monitor.running(limit):
        stay_finite(problem, monitor, newton()[0])
    monitor.converged = monitor.converged & (monitor.residual == 0)  # A secant proves nothing here.
    monitor.resume(rows)
    find_root(problem, monitor, limit)


def find_minimum(problem: Problem, monitor: Monitor) -> None:
    """Newton steps on a Hessian made positive, so that they lead down and away from saddles."""
    monitor.has_matrix = _is_dense(monitor)
    is_restless = _descend(
        problem, monitor, _dense_descent if monitor.has_matrix else _truncated_descent
    )
    # On a level floor, the gradient's rounding makes long steps, which leave it again if it curves.
    if monitor.has_matrix and is_restless.any():
        finished = monitor.finished
        monitor.resume(is_restless)
        _descend(problem, monitor, functools.partial(_dense_descent, skips_rounding=True))
        monitor.finished = monitor.finished.where(is_restless, finished)


def _descend(problem: Problem, monitor: Monitor, solve: _Descent) -> Tensor:
    """Return the rows that have stopped with a gradient that is more than rounding."""
    value, rows = problem.objective(monitor.y)[0], ~monitor.finished
    while monitor.running(4 * _ITERATIONS, PATIENCE):
        y, derivative = monitor.y, problem.derivative(monitor.y)
        derivative = derivative._replace(matrix=functools.cache(derivative.matrix))
        if monitor.has_matrix:
            terms = (derivative.matrix() * y.unsqueeze(-2)).abs().sum(-1)
        else:
            terms = scaling.row_sizes(derivative.product, y)
        step = _descent(solve, derivative, monitor, terms)
        # In a sum of squares the residuals' pulls cancel too, and each is about this large.
        terms = terms + (value * quotient(terms, length(y))).abs().sqrt()
        # Products give only rough sizes, and among many equations some would always fall short.
        sizes = (monitor.f, terms) if monitor.has_matrix else (monitor.residual, length(terms))
        is_rounding = verdict.holds(*sizes, 0, verdict.ROUNDINGS * epsilon(y))
        is_rounding, size = is_rounding.all(-1, keepdim=True), length(step)
        monitor.is_rounding = monitor.is_rounding.where(monitor.finished, is_rounding)
        # Steps that grow are made of that rounding, and would only lead off a valley's floor.
        monitor.give_up(is_rounding & (size > monitor.error), size)
        value = reduce_objective(problem, monitor, value, step, is_rounding)
    return rows & ~monitor.is_rounding & monitor.finished & ~monitor.converged


def finish_minimum(problem: Problem, monitor: Monitor) -> None:
    """From close by, all steps can use one Hessian. A row stops if its steps do not shrink fast."""
    inverse = torch.linalg.inv_ex(problem.derivative(monitor.y).matrix()).inverse
    longest, monitor.has_matrix = 0.1 * monitor.size, True
    while monitor.running(math.inf):
        step = -(inverse * monitor.f.unsqueeze(-2)).sum(-1)
        monitor.give_up(~((size := length(step)) < longest) | (dot(step, monitor.f) > 0))
        y, longest = monitor.y + step.masked_fill(monitor.finished, 0), size / 4
        monitor.move(y, problem.residual(y), size, gains=~monitor.finished)


def _descent(solve: _Descent, derivative: Derivative, monitor: Monitor, terms: Tensor) -> Tensor:
    """An unknown that would cross its bound goes to the bound, and the others are solved again."""
    y, f, box = monitor.y, monitor.f, monitor.box
    step, held = solve(derivative, monitor, f, terms), torch.zeros_like(y, dtype=torch.bool)
    while box is not None and (stops := box.stops(y, step, f) & ~held).any():
        held, fixed = held | stops, box.project(y + step) - y
        rest = solve(derivative.without(held), monitor, f.masked_fill(held, 0), terms)
        step = fixed.where(held, rest)
    return step


def balanced_hessian(hessian: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the eigenpairs of H / (u uᵀ), and the units u.

    Unit diagonals keep a badly scaled problem's small curvatures above rounding.
    """
    hessian = hessian.nan_to_num(0, 0, 0)
    units = hessian.diagonal(0, -2, -1).abs().sqrt()
    units = torch.where(units > 0, units, hessian.abs().amax(-1).sqrt())
    units = or_one(units)
    scaled = hessian / units.unsqueeze(-1) / units.unsqueeze(-2)
    # At a saddle, a diagonal element can be far below the rest of its row.
    excess = scaled.abs().amax(-1).clamp(min=1).sqrt()
    values, vectors = torch.linalg.eigh(scaled / excess.unsqueeze(-1) / excess.unsqueeze(-2))
    return values, vectors, units * excess


def balanced_product(derivative: Derivative, y: Tensor) -> tuple[Callable[..., Tensor], Tensor]:
    """Return the product with H · (u uᵀ), and the units u that even it out."""
    balanced = scaling.balance(derivative.product, derivative.product, y)
    units = torch.ones_like(y) if balanced is None else balanced[0]
    return lambda v: units * derivative.product(units * v), units


def _dense_descent(
    derivative: Derivative, monitor: Monitor, f: Tensor, terms: Tensor, skips_rounding: bool = False
) -> Tensor:
    values, vectors, units = balanced_hessian(hessian := derivative.matrix())
    weights = ((f / units).unsqueeze(-2) @ vectors).squeeze(-2)
    top = largest(values)
    if skips_rounding:
        terms = norm(vectors.mT * (terms / units).unsqueeze(-2)).squeeze(-1)
        is_level = values.abs() < math.sqrt(epsilon(f)) * top
        weights = weights.masked_fill(is_level & (weights.abs() < 2 * epsilon(f) * terms), 0)
    # A scale that does not count gives a curvature below zero, within ‖gradient‖ / ‖y‖. Taken as it
    # is, that would send y along the scale in place of downhill.
    slight = quotient(norm(weights), norm(monitor.y * units)).minimum(top)
    curvatures = values.where(values > 0, (-values).maximum(slight))
    along = -weights / curvatures.maximum(_LEAST_CURVE * epsilon(top) * top).masked_fill(
        top == 0, 1
    )
    # The gradient can have no part along the way down from a saddle.
    saddle = values[..., :1] < -(monitor.control.default_tolerance(top) ** 0.5) * top
    first, least = along[..., :1], norm(along) / 100
    along[..., :1] = torch.where(saddle & (first.abs() < least), least.copysign(first), first)
    step: Tensor = (vectors @ along.unsqueeze(-1)).squeeze(-1) / units
    # Rounding in the vectors must not move an unknown that nothing pulls, as when a bound holds it.
    is_alone = (hessian.count_nonzero(-1) == 1) & (hessian.diagonal(0, -2, -1) > 0)
    return step.masked_fill(is_alone & (f == 0), 0)


def _truncated_descent(
    derivative: Derivative, monitor: Monitor, f: Tensor, terms: Tensor
) -> Tensor:
    product, units = balanced_product(derivative, monitor.y)
    b = -units * f * ~monitor.finished
    # On a level floor, a curvature that is only rounding would send y as far as it likes.
    least = _LEAST_CURVE * epsilon(f) * largest(product(signs(f).expand_as(f)))
    rtol = quotient(epsilon(f) * length(units * terms * (f != 0)), length(b)).clamp(min=_INEXACT)
    steps = conjugate.descend(lambda v: product(v).addcmul(least, v), b, rtol, 2 * f.shape[-1])
    return units * torch.add(*steps)
