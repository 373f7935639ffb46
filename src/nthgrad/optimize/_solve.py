"""From a user's function to a residual, its root, and the root's derivatives."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from nthgrad._core.arguments import as_flag, check_callable, check_integer
from nthgrad._implicit import leaks
from nthgrad._implicit.calculus import is_functional, pullback
from nthgrad._implicit.closure import Closure
from nthgrad._implicit.linearization import Jacobian, Linearization, Rows, general_solver
from nthgrad._implicit.regularity import require_regular, require_separate
from nthgrad._implicit.root import root, wants_derivatives
from nthgrad._implicit.trees import Tree, is_tree
from nthgrad._implicit.values import Values, compute
from nthgrad._solvers import arguments
from nthgrad._solvers.control import Control, Outcome, SingularError, Status, exact
from nthgrad._solvers.linear import krylov
from nthgrad._solvers.linear.dense import DENSE_SIZE
from nthgrad._solvers.nonlinear import bracket
from nthgrad._solvers.nonlinear.box import Box, inside
from nthgrad._solvers.nonlinear.driver import Driver
from nthgrad._solvers.nonlinear.monitor import OPTIONS
from nthgrad._solvers.nonlinear.problem import Derivative, NotDifferentiable, Problem
from nthgrad._solvers.nonlinear.valley import STILL_FALLS
from nthgrad.optimize import _bounds, _finish, _polish, _review, _valleys
from nthgrad.optimize._fit import LOSSES, Fit, Loss, in_pairs
from nthgrad.optimize._methods import Method

Function = Callable[[Tensor], Tensor]

_ADVICE = (
    "Check that a solution exists, then try a closer y0, a larger maxiter, a looser f_tol or "
    "another method. With return_status=True you get the best point found."
)
_MOST_AXES = 64
_KINKS = " The minimum must be smooth: write a kink such as abs(y) as two unknowns with bounds."


@dataclass(frozen=True)
class Kind:
    """What is sought: a root, a fixed point or a minimum."""

    name: str
    methods: Mapping[str | None, Method]
    residual: Callable[[Function, Tensor], Tensor]
    is_minimum: bool = False
    is_fixed_point: bool = False
    loss: Loss | None = None  # Of a fit, whose function returns residuals.


def value_and_gradient(function: Function, y: Tensor) -> tuple[Tensor, Tensor]:
    value, pull = pullback(function, y)
    return value, pull(torch.ones_like(value))[0]


class _Problem:
    """A function on plain tensors, as the real rows that the methods iterate on."""

    box: Box | None = None

    def __init__(self, kind: Kind, function: Function, rows: Rows) -> None:
        self._kind, self._function, self._rows = kind, function, rows
        self._residual = partial(kind.residual, function)

    def residual(self, y: Tensor) -> Tensor:
        if self._kind.is_minimum:
            return self.objective(y)[1]
        return self._rows.pack(self._residual(self._rows.unpack(y)))

    def mapping(self, y: Tensor) -> Tensor:
        return self._rows.pack(self._function(self._rows.unpack(y)))

    def objective(self, y: Tensor) -> tuple[Tensor, Tensor]:
        value, gradient = value_and_gradient(self._function, self._rows.unpack(y))
        if not value.requires_grad:
            raise self._not_differentiable("Write it with PyTorch operations.")
        value = value.detach().reshape(-1, 1).to(y.dtype)
        # Outside the domain, as of a logarithm, the gradient alone can look fine.
        return value, self._rows.pack(gradient) + 0 * value

    def derivative(self, y: Tensor) -> Derivative:
        rows, is_minimum = self._rows, self._kind.is_minimum
        jacobian = Jacobian(self._residual, rows.unpack(y))
        if jacobian.is_constant and not is_minimum:
            raise self._not_differentiable("Method 'broyden1' needs no derivative.")
        return Derivative(
            lambda v: rows.pack(jacobian.times(rows.unpack(v)[None], is_minimum)[0]),
            lambda: jacobian.matrix(rows),
        )

    def _not_differentiable(self, remedy: str) -> ValueError:
        return NotDifferentiable(
            f"{self._kind.name}: fcn must be differentiable in y, but autograd finds no path "
            f"from y to its result, as when it returns a cached one. {remedy}"
        )


def _check_result(kind: Kind, result: object, y0: Tensor, batch_dims: int) -> None:
    if not isinstance(result, Tensor):
        raise TypeError(f"{kind.name}: fcn must return a tensor, got {type(result).__name__}.")
    shape = tuple(result.shape)
    if kind.loss:
        if shape[:batch_dims] != y0.shape[:batch_dims] or (y0.numel() and not result.numel()):
            axes = "".join(f"{length}, " for length in y0.shape[:batch_dims])
            raise ValueError(
                f"{kind.name}: fcn must return residuals of shape ({axes}...), got {shape}."
            )
    elif kind.is_minimum:
        batch = tuple(y0.shape[:batch_dims])
        if shape[:batch_dims] != batch or result.shape[batch_dims:].numel() != 1:
            expected = f"shape {batch}, a value for each problem" if batch else "one value"
            raise ValueError(f"{kind.name}: fcn must return {expected}, got shape {shape}.")
        if not result.is_floating_point():
            raise TypeError(f"{kind.name}: fcn must return real values, got {result.dtype}.")
        return
    elif shape != y0.shape:
        raise ValueError(
            f"{kind.name}: fcn must return the shape of y0, {tuple(y0.shape)}, got {shape}."
        )
    if result.dtype != y0.dtype and not (
        kind.loss and result.dtype.to_real() == y0.dtype.to_real()
    ):
        raise TypeError(
            f"{kind.name}: fcn must return the dtype of y0, {y0.dtype}, got {result.dtype}."
        )


def solve(
    kind: Kind,
    fcn: Callable[..., Any],
    y0: Any,
    params: Sequence[Any],
    method: str | None,
    batch_dims: int,
    return_status: bool,
    derivative_options: Mapping[str, Any] | None,
    options: Mapping[str, Any],
    bounds: Any = None,
) -> Any:
    name = kind.name
    check_callable(name, "fcn", fcn)
    if is_tree(y0):
        tree = Tree(name, "y0", y0, check_integer(name, "batch_dims", batch_dims, 0, _MOST_AXES))

        def on_vector(y: Tensor, *params: Any) -> Any:
            result = fcn(tree.unpack(y), *params)
            return result if kind.is_minimum else tree.pack_like("the result of fcn", result)

        bounds = None if bounds is None else _bounds.packed(name, bounds, tree)
        settings = method, batch_dims, return_status, derivative_options, options, bounds
        found = solve(kind, on_vector, tree.vector, params, *settings)
        return (tree.unpack(found[0]), found[1]) if return_status else tree.unpack(found)
    arguments.check_tensor(name, "y0", y0)
    arguments.check_params(name, params)
    check_integer(name, "batch_dims", batch_dims, 0, y0.ndim)
    return_status = as_flag(name, "return_status", return_status)
    offered = {key: entry.options for key, entry in kind.methods.items()}
    control = Control.for_solver(
        name,
        offered,
        method,
        options,
        _ADVICE + _KINKS * kind.is_minimum,
        krylov.METHODS,
        derivative_options,
    )
    for_derivatives = control.derived
    if kind.is_fixed_point and y0.shape[batch_dims:].numel() > DENSE_SIZE:
        # Such layers converge linearly, so each further digit costs as much as the first.
        control, for_derivatives = (
            replace(c, double_tolerance=3e-8) for c in (control, for_derivatives)
        )
    y0, limits = (y0, []) if bounds is None else _bounds.read(name, bounds, y0)
    closure = Closure(name, fcn, params)
    first = closure.observe(y0)
    _check_result(kind, first, y0, batch_dims)
    if control.options.keys().isdisjoint(OPTIONS[1:]):
        closure.refuse_randomness(y0)
    # Outside transforms and other solvers, that evaluation is already the plain one.
    is_reusable = not (kind.is_minimum or is_functional() or has_torch_function((y0,)))
    chosen = kind.methods[method]
    is_regular = is_separate = contracts = has_leak = False
    is_plain_fit = kind.loss is LOSSES["linear"] and not limits
    leak = f"{name}: fcn's slope in y {leaks.REMEDY}"

    def evaluate(y: Tensor, *tensors: Tensor) -> Tensor:
        result: Tensor = closure.evaluate([y], tensors)
        return kind.loss.cost(result, batch_dims) if kind.loss else result

    def residual(y: Tensor, *tensors: Tensor) -> Tensor:
        return kind.residual(lambda z: evaluate(z, *tensors), y)

    def factors_of_fit(jacobian: Linearization) -> Tensor | None:
        """A Hessian that rounding has made singular may come from a Jacobian that is not."""
        rows = Rows(jacobian.y, jacobian.batch_dims)
        if not is_plain_fit or rows.size > DENSE_SIZE:
            return None
        function = jacobian.lift(lambda y, *tensors: closure.evaluate([y], tensors))
        return _review.linear_factors(
            lambda y: in_pairs(function(rows.unpack(y))).reshape(len(y), -1), rows.pack(jacobian.y)
        )

    def check(jacobian: Linearization, problems: Tensor, transposed: bool) -> None:
        nonlocal is_regular, is_separate
        if has_leak:
            raise RuntimeError(f"{leak} A derivative of the solution needs it.")
        if batch_dims and not is_separate:
            require_separate(name, jacobian, Rows(jacobian.y, jacobian.batch_dims))
            is_separate = True
        if limits and kind.is_minimum:
            _bounds.require_force(name, _bounds.Held.of(jacobian), problems)
        # A gradient through a fast contraction fails by itself if the Jacobian is singular.
        if not (is_regular or (contracts and transposed)):
            try:
                require_regular(for_derivatives, jacobian, problems)
            except SingularError:
                if factors_of_fit(jacobian) is None:
                    raise
            is_regular = bool(problems.all())

    def linear(jacobian: Linearization, stack: Tensor, transposed: bool) -> Tensor:
        jacobian.known.contracts = contracts and method is None
        is_dense = for_derivatives.method in (None, "dense")
        if is_dense and (factors := factors_of_fit(jacobian)) is not None:
            return _review.divide(factors, jacobian, stack)
        return general_solver(for_derivatives)(jacobian, stack, transposed)

    def search(problem: Problem, function: Function, rows: Rows, y: Tensor) -> tuple[Outcome, str]:
        """Return what the method finds from y, and what to advise if that is no solution."""
        nonlocal is_regular, contracts
        box = None if kind.is_minimum or method or rows.size != 1 else problem.box
        if box and (box.low.isfinite() & box.high.isfinite()).all():
            return bracket.find_root(problem.residual, box, control), bracket.ADVICE
        fit = Fit(function, rows, kind.loss, control.get("linear_solver")) if kind.loss else None
        plan = chosen.plan(rows.size, kind.is_fixed_point, fit.stages() if fit else None)
        if is_reusable:
            f = rows.pack(kind.residual(lambda _: first.detach(), rows.unpack(y)))
        else:
            f = problem.residual(y)
        if not return_status:
            arguments.check_finite(name, "y0", y)
            arguments.check_finite(name, "fcn(y0)", f)
        driver = Driver(problem, plan, control, y, f)
        polishes = control.options.keys().isdisjoint(OPTIONS)
        driver.will_be_polished = partial(_polish.is_close, fit, y) if fit and polishes else None
        outcome = driver.solve()
        is_regular, contracts = driver.is_regular, driver.contracts
        advice, is_loose = "", driver.is_loose
        if fit and polishes:
            outcome, is_level, advice = _finish.finished(fit, y, outcome, problem.box)
            is_loose = is_loose if fit.matrix is None else is_level
        if chosen.descends:
            is_loose = is_loose & outcome.converged.unsqueeze(-1)
            falls = _valleys.still_falls(problem, fit, y, outcome.solution, is_loose)[:, 0]
            outcome, advice = outcome.without(falls), STILL_FALLS if falls.any() else advice
        if fit:
            is_flat = _review.is_flat_start(fit.residuals, y, outcome.solution, problem.box)
            outcome = outcome.without(is_flat)
            advice = advice or (_review.FLAT_START if is_flat.any() else "")
        return outcome, advice or control.advice

    def job(values: Values) -> list[Tensor]:
        nonlocal has_leak
        start = values.expanded(0)
        rows = Rows(start, len(values.levels) + batch_dims)
        own, y = slice(1 + len(limits), None), rows.pack(start).clone()
        problem: Problem = _Problem(kind, values.lift(lambda y, *t: evaluate(y, *t[own])), rows)
        if limits:
            problem = (_bounds.Bounded if kind.is_minimum else _bounds.Confined)(
                problem, Box(*(rows.pack(values.expanded(i)) for i in (1, 2)))
            )
        function = values.lift(lambda y, *t: closure.evaluate([y], t[own]))
        outcome, advice = exact(y, 0), control.advice
        if y.numel():
            outcome, advice = search(problem, function, rows, y)
            if not outcome.iterations:
                at = [rows.unpack(outcome.solution)[(0,) * len(values.levels)]], values.first()[own]
                is_level = _review.is_level(problem.residual, y)
                if is_level.any() and closure.is_analytic(*at):
                    outcome, advice = outcome.without(is_level), _review.UNDERFLOW
            if closure.exports and outcome.solution.isfinite().all():
                kept = partial(inside, problem.box)
                has_leak = leaks.leaks(
                    lambda y: function(rows.unpack(y)), outcome.solution, None, kept
                )
        if has_leak and kind.is_minimum:
            raise NotDifferentiable(leak)
        if not return_status:
            if batch_dims and not outcome.converged.all():  # Mixing would explain that.
                with contextlib.suppress(RuntimeError):
                    equation = values.lift(lambda y, *t: residual(y, *t[own]))
                    require_separate(name, Jacobian(equation, rows.unpack(outcome.solution)), rows)
            replace(control, advice=advice).conclude(outcome)
        solution, verdict = outcome.solution, [t.reshape(rows.batch_shape) for t in outcome.status]
        if isinstance(problem, _bounds.Bounded):
            solution, sides, doubts = problem.conclude(solution, rows.pack(start), control)
            verdict += [doubts.reshape(rows.batch_shape), rows.unpack(sides)]
        return [rows.unpack(solution), *verdict]

    y, *verdict = compute(job, y0, *limits, *closure.tensors)
    status = Status(*verdict[:4])
    if wants_derivatives(y):
        closure.remember(y)
        equation = _bounds.equation if kind.is_minimum else _bounds.confined
        held = [*verdict[4:], *(limits if kind.is_minimum else map(Tensor.detach, limits))]
        y = root(
            partial(equation, residual) if limits else residual,
            y,
            [*held, *closure.tensors],
            converged=status.converged,
            linear=linear,
            check=check,
            is_symmetric=kind.is_minimum,
            control=for_derivatives,
            require_unchanged=closure.require_unchanged,
            mapping=evaluate if kind.is_fixed_point else None,
        )
        if closure.exports:
            y = y + closure.leak_guard(y, through=residual)
    return (y, status) if return_status else y
