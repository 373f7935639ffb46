"""Linear systems. The unknown is kept as rows, one for each column of X: each is a problem."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.arguments import as_flag
from nthgrad._core.private.transforms import isolated
from nthgrad._implicit.calculus import for_each
from nthgrad._implicit.linearization import Linearization, general_solver
from nthgrad._implicit.root import root, wants_derivatives
from nthgrad._implicit.values import Values, compute
from nthgrad._solvers.arguments import check_finite, check_tensor
from nthgrad._solvers.control import Control, Outcome, Status, exact
from nthgrad._solvers.linear import dense, krylov
from nthgrad._solvers.linear.refinement import Conditioning, System
from nthgrad._solvers.vectors import Product, length
from nthgrad.linalg import _direct, _operands
from nthgrad.linalg._claims import require_linear_at
from nthgrad.linalg._kinds import Matrix
from nthgrad.linalg._operands import Lift, Operands
from nthgrad.linalg._operator import LinearOperator
from nthgrad.linalg._shapes import broadcast

_ADVICE = (
    "The system may be singular or ill-conditioned. Try a preconditioner, a larger maxiter, an "
    "rtol of your own or another method; 'cg' needs a definite Hermitian system."
)


@isolated
def solve(
    A: LinearOperator | Tensor,
    B: Tensor,
    E: Tensor | None = None,
    M: LinearOperator | Tensor | None = None,
    *,
    method: str | None = None,
    preconditioner: LinearOperator | Tensor | None = None,
    return_status: bool = False,
    derivative_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Solve A X − M X diag(E) = B for X. Batch dimensions broadcast.

    Differentiable to any order in B, E and every tensor that A and M use.

    Args:
        A: Shape `(..., n, n)`.
        B: Shape `(..., n, k)`, or `(n,)` for one vector.
        E: Shape `(..., k)`: a shift for each column. None means no shift.
        M: Shape `(..., n, n)`. None means the identity.
        method: "dense", "cg", "bicgstab" or "gmres"; or "direct", which factors a sparse A with
            SciPy, once for all derivatives. The default is "dense" for matrices and
            small operators, else "cg" if the system is flagged Hermitian, else "gmres".
        preconditioner: An approximate inverse of the system, for the iterative methods.
        return_status: Return `(X, status)`, and do not raise when there is no solution.
        derivative_options: Replace `method` and `options` in the solves behind derivatives.
        **options: `rtol`, `atol`, `maxiter`, `restart`, `progress` and `on_failure`.

    >>> nthgrad.linalg.solve(torch.tensor([[2.0, 0.0], [1.0, 1.0]]), torch.tensor([4.0, 3.0]))
    tensor([2., 1.])
    """
    A = _operands.as_square("solve", A)
    M = _operands.as_companion("solve", "M", M, A)
    P = _operands.as_preconditioner("solve", preconditioner, A, method)
    rows, shifts = _right_hand_side(A, B, E, M, P)
    return_status = as_flag("solve", "return_status", return_status)
    if derivative_options is None:
        # A cotangent has a scale of its own, so an absolute tolerance does not carry over.
        derivative_options = {"method": method} | {k: v for k, v in options.items() if k != "atol"}
    methods = {**krylov.METHODS, "direct": ()}
    derivative_methods = methods if method == "direct" else krylov.METHODS
    control = Control.for_solver(
        "solve", methods, method, options, _ADVICE, derivative_methods, derivative_options
    )
    name = "A" if shifts is None else "A − E M"

    if method == "direct" and not isinstance(A, Matrix):
        system = _direct.factored(A, rows, shifts, M, control.derived)
        y, status = _solve_by_factors(system, name, rows, control, return_status)
    elif method in ("dense", "direct") or (
        method is None and P is None and _operands.is_dense(A, M)
    ):
        y, status = _solve_by_factors(
            _dense(A, rows, shifts, M), name, rows, control, return_status
        )
    else:
        y, status = _solve_iteratively(A, rows, shifts, M, P, control, return_status)
    require_linear_at("solve", y.mT, options, A=A, M=M)
    X = y.squeeze(-2) if B.ndim == 1 else y.mT
    return (X, status) if return_status else X


def _right_hand_side(
    A: LinearOperator,
    B: Tensor,
    E: Tensor | None,
    M: LinearOperator | None,
    P: LinearOperator | None,
) -> tuple[Tensor, Tensor | None]:
    """Return the columns of B as rows, of the result's batch shape and dtype, and E as a column."""
    _operands.check_alike("solve", "B", check_tensor("solve", "B", B), A)
    size = A.shape[-1]
    if B.ndim == 0 or B.shape[-2:][0] != size:
        raise ValueError(
            f"solve: B must have shape (..., {size}, k) or ({size},), got {tuple(B.shape)}."
        )
    rows = B.unsqueeze(0) if B.ndim == 1 else B.mT
    given: dict[str, Any] = {"A": A, "B": rows, "M": M, "preconditioner": P}
    if E is not None:
        _operands.check_alike("solve", "E", check_tensor("solve", "E", E), A)
        if E.shape[-1:] != rows.shape[-2:-1]:
            raise ValueError(
                f"solve: E must have shape (..., {rows.shape[-2]}), a shift for each column of B, "
                f"got {tuple(E.shape)}."
            )
        E = given["E"] = E.unsqueeze(-1)
    elif M is not None:
        raise ValueError("solve: M multiplies the shifts, so it needs E, got None.")
    present = {name: value for name, value in given.items() if value is not None}
    batch = broadcast("solve", **{name: value.shape[:-2] for name, value in present.items()})
    dtype = functools.reduce(torch.promote_types, [value.dtype for value in present.values()])
    return rows.to(dtype).expand(*batch, *rows.shape[-2:]), E


def _divide(transposed: bool, b: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Solve for rows. `matrix` has an axis for them, of length 1 if they share it."""
    matrix = matrix.mH if transposed else matrix
    if matrix.shape[-3] == 1:
        x, singular = dense.solve(matrix.squeeze(-3), b.mT)
        return x.mT, singular.unsqueeze(-1).expand(b.shape[:-1])
    x, singular = dense.solve(matrix, b.unsqueeze(-1))
    return x.squeeze(-1), singular.expand(b.shape[:-1])


def _dense_residual(y: Tensor, b: Tensor, matrix: Tensor) -> Tensor:
    if matrix.shape[-3] == 1:
        return y @ matrix.squeeze(-3).mT - b
    return (matrix @ y.unsqueeze(-1)).squeeze(-1) - b


def _dense(
    A: LinearOperator, rows: Tensor, shifts: Tensor | None, M: LinearOperator | None
) -> _direct.Factored:
    matrix = _operands.dense_matrix("solve", A).unsqueeze(-3).to(rows.dtype)
    if shifts is not None:
        identity = torch.eye(A.shape[-1], dtype=A.dtype, device=A.device)
        metric = identity if M is None else _operands.dense_matrix("solve", M).unsqueeze(-3)
        matrix = matrix - shifts.unsqueeze(-1) * metric

    def divide(values: Values) -> Any:
        return values.lift(lambda b, _, matrix: _divide(False, b, matrix))(values.expanded(0))

    def linear(jacobian: Linearization, stack: Tensor, transposed: bool) -> Tensor:
        divide = jacobian.lift(lambda b, _, matrix: _divide(transposed, b, matrix)[0])
        return for_each(divide, stack).masked_fill(~jacobian.converged.unsqueeze(-1), 0)

    return _direct.Factored([matrix], _dense_residual, divide, linear)


def _solve_by_factors(
    system: _direct.Factored, name: str, rows: Tensor, control: Control, return_status: bool
) -> tuple[Tensor, Status]:
    tensors, residual, divide, linear = system

    def job(values: Values) -> list[Tensor]:
        if not return_status:
            check_finite("solve", name, values.tensors[1])
            check_finite("solve", "B", values.tensors[0])
        if not (b := values.expanded(0)).numel():
            return [b.clone(), *exact(b, 0).status]
        y, singular = divide(values)
        converged = ~singular & y.isfinite().all(-1)
        if not return_status:
            control.require_regular(~converged, name)
        outcome = Outcome(y, converged, 1, length(values.lift(residual)(y)).squeeze(-1))
        return [y.masked_fill(~converged.unsqueeze(-1), 0), *outcome.status]

    y, *verdict = compute(job, rows, *tensors)
    later = control.derived
    y = root(residual, y, [rows, *tensors], converged=verdict[0], linear=linear, control=later)
    return y, Status(*verdict)


def _solve_iteratively(
    A: LinearOperator,
    rows: Tensor,
    shifts: Tensor | None,
    M: LinearOperator | None,
    P: LinearOperator | None,
    control: Control,
    return_status: bool,
) -> tuple[Tensor, Status]:
    operands, later = Operands("solve", rows.mT, A=A, M=M, P=P), control.derived
    is_shifted = shifts is not None
    name = "A − E M" if is_shifted else "A"
    shifts = rows.real.new_zeros(1, 1) if shifts is None else shifts
    is_hermitian = A.is_hermitian and operands.is_flagged("M") and not shifts.is_complex()
    known = Conditioning()

    def residual(y: Tensor, b: Tensor, shifts: Tensor, *tensors: Tensor) -> Tensor:
        def times(name: str) -> Tensor:
            product = operands.hermitian_times if operands.is_flagged(name) else operands.times
            return product(name, y.mT, tensors).mT

        return times("A") - shifts * times("M") - b if is_shifted else times("A") - b

    def shifted(lift: Lift, like: Tensor, transposed: bool) -> Product:
        times_A, times_M = (operands.on_rows(name, lift, like, transposed) for name in "AM")
        if not is_shifted:
            return times_A
        shift = lift(lambda y, _b, shifts, *_: shifts.expand(*y.shape[:-1], 1))(like)
        shift = shift.conj() if transposed else shift
        return lambda y: times_A(y) - shift * times_M(y)

    def system(lift: Lift, like: Tensor, transposed: bool) -> System:
        """Return the system as a map on stacks of plain rows."""
        product = functools.partial(for_each, shifted(lift, like, transposed))

        def adjoint(stack: Tensor) -> Tensor:
            return for_each(shifted(lift, like, not transposed), stack)

        precondition = functools.partial(for_each, operands.on_rows("P", lift, like, transposed))
        return System(
            product, product if is_hermitian else adjoint, None, precondition if P else None, known
        )

    def job(values: Values) -> list[Tensor]:
        b = values.expanded(0)
        if not b.numel():
            return [b.clone(), *exact(b, 0).status]
        if not return_status:
            check_finite("solve", "B", b)
        x, converged, iterations, rest = system(values.lift, b, False).solve(b[None], control)
        outcome = Outcome(x[0], converged[0], iterations, rest[0])
        if not return_status:
            control.conclude(outcome)
        return [outcome.solution, *outcome.status]

    is_regular = later.method == "dense"  # That method finds out for itself.

    def check(jacobian: Linearization, problems: Tensor, transposed: bool) -> None:
        nonlocal is_regular
        if not is_regular:
            own = system(jacobian.lift, jacobian.y, transposed)
            later.require_regular(own.is_singular(jacobian.y[None], "solve") & problems, name)
            is_regular = bool(problems.all())

    def linear(jacobian: Linearization, stack: Tensor, transposed: bool) -> Tensor:
        if later.method == "dense":
            return general_solver(later)(jacobian, stack, transposed)
        outcome = system(jacobian.lift, jacobian.y, transposed).solve(stack, later)
        later.conclude(outcome)
        return outcome.solution

    y, *verdict = compute(job, rows, shifts, *operands.tensors)
    if wants_derivatives(y):
        operands.prepare_derivatives(y.mT)
        tensors = [rows, shifts, *operands.tensors]
        y = root(
            residual,
            y,
            tensors,
            converged=verdict[0],
            linear=linear,
            control=later,
            check=check,
            require_unchanged=operands.require_unchanged,
        )
        y = operands.guarded(y, y.mT)
    return y, Status(*verdict)
