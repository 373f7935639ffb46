"""The Jacobian of a residual at plain tensors, and the linear solves that derivatives need."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.lazy import cached_property
from nthgrad._implicit.calculus import Pull, for_each, pullback, transpose
from nthgrad._implicit.values import Values
from nthgrad._solvers.control import Control, Outcome, exact
from nthgrad._solvers.linear import dense
from nthgrad._solvers.linear.dense import DENSE_SIZE
from nthgrad._solvers.linear.refinement import Conditioning, System
from nthgrad._solvers.vectors import Product

DENSE_RESCUE_SIZE = 4096  # Up to here a Jacobian is formed when a Krylov method has failed.
_NOISE = 2  # Machine epsilons in an element of a Jacobian, which many operations have rounded.


class Rows:
    """Views a tensor as real rows, one for each problem that its leading axes index."""

    def __init__(self, like: Tensor, batch_dims: int) -> None:
        self.batch_shape = like.shape[:batch_dims]
        self._shape, self._is_complex = like.shape, like.is_complex()
        self.count = math.prod(self.batch_shape)
        self.size = math.prod(like.shape[batch_dims:]) * (1 + self._is_complex)

    def pack(self, tensor: Tensor) -> Tensor:
        stack = tensor.shape[: tensor.ndim - len(self._shape)]
        if self._is_complex:
            tensor = torch.view_as_real(tensor.resolve_conj())
        return tensor.reshape(*stack, self.count, self.size)

    def unpack(self, rows: Tensor) -> Tensor:
        if self._is_complex:
            rows = torch.complex(rows[..., 0::2], rows[..., 1::2])
        return rows.reshape((*rows.shape[:-2], *self._shape))


class Jacobian:
    """The Jacobian of `function` at `y`. Its products take a stack of tensors like `y`."""

    def __init__(self, function: Callable[[Tensor], Tensor], y: Tensor) -> None:
        self._output, self._pull = pullback(function, y)
        self.is_constant = not self._output.requires_grad
        self.value: Tensor = self._output.detach()

    @cached_property
    def _push(self) -> Pull:
        return transpose(self._pull, self._output)

    def times(self, stack: Tensor, transposed: bool = False) -> Tensor:
        if transposed:
            return for_each(lambda u: self._pull(u)[0], stack)
        push = self._push
        return for_each(lambda v: push((v,))[0], stack)

    def columns(self, like: Tensor, transposed: bool = False) -> Tensor:
        """For a function of rows: return the products with each unit vector, as rows `like`."""
        basis = torch.eye(like.shape[-1], dtype=like.dtype, device=like.device).unsqueeze(1)
        return self.times(basis.expand(-1, len(like), -1), transposed).transpose(0, 1)

    def matrix(self, rows: Rows) -> Tensor:
        """Return each problem's real Jacobian, `(count, size, size)`."""
        identity = torch.eye(rows.size, dtype=self.value.real.dtype, device=self.value.device)
        basis = rows.unpack(identity.unsqueeze(1).expand(-1, rows.count, -1))
        return rows.pack(self.times(basis, transposed=True)).transpose(0, 1)


class Linearization(Jacobian):
    """A residual's Jacobian at its root, whose first `batch_dims` axes index separate problems."""

    def __init__(self, function: Callable[..., Tensor], is_symmetric: bool, point: Values) -> None:
        self._point, self._is_symmetric = point, is_symmetric
        self.known = Conditioning()
        self.y = point.expanded(0)
        self.converged = point.expanded(1)
        self.batch_dims = self.converged.ndim
        self._function = self.lift(function)
        super().__init__(self._function, self.y)

    def residual(self, y: Tensor) -> Tensor:
        result: Tensor = self._function(y)
        return result

    def at(self, y: Tensor) -> Jacobian:
        """Return the Jacobian at another point."""
        return Jacobian(self.residual, y)

    @cached_property
    def dense(self) -> Tensor:
        return self.matrix(Rows(self.y, self.batch_dims))

    @property
    def has_dense(self) -> bool:
        return "dense" in vars(self)

    def system(self, transposed: bool) -> System:
        """Return the Jacobian or its transpose, as a map on stacks of real rows."""
        product = self._on_rows(self.times, transposed or self._is_symmetric)
        adjoint = product if self._is_symmetric else self._on_rows(self.times, not transposed)
        return System(product, adjoint, known=self.known)

    def _on_rows(self, times: Callable[[Tensor, bool], Tensor], transposed: bool) -> Product:
        rows = Rows(self.y, self.batch_dims)
        return lambda v: rows.pack(times(rows.unpack(v), transposed))

    def expanded(self, index: int) -> Tensor:
        """Return one of the residual's tensors, with an axis for every `vmap`."""
        return self._point.expanded(2 + index)

    def lift(self, function: Callable[..., Any]) -> Callable[[Tensor], Any]:
        """Bind `function(x, *tensors)` to the tensors of the residual, under every `vmap`."""
        return self._point.lift(lambda x, _y, _converged, *rest: function(x, *rest))


class FixedPoint(Linearization):
    """The Jacobian 1 − G of y − g(y), from `g`. Iterating with G alone saves three sums a step."""

    def __init__(self, g: Callable[..., Tensor], is_symmetric: bool, point: Values) -> None:
        super().__init__(g, is_symmetric, point)
        self.value, self.is_constant = self.y - self.value, False

    def residual(self, y: Tensor) -> Tensor:
        return y - super().residual(y)

    def system(self, transposed: bool) -> System:
        contraction = self._on_rows(self.contract, transposed)
        return replace(super().system(transposed), contraction=contraction)

    def contract(self, stack: Tensor, transposed: bool) -> Tensor:
        return super().times(stack, transposed)

    def times(self, stack: Tensor, transposed: bool = False) -> Tensor:
        return stack - self.contract(stack, transposed)


# (Jacobian, stack of right-hand sides, transposed) ↦ stack of solutions
LinearSolver = Callable[[Linearization, Tensor, bool], Tensor]
# (Jacobian, the problems whose derivatives are wanted, transposed)
Check = Callable[[Linearization, Tensor, bool], None]


def solve_linearized(
    linearize: Callable[[Values], Linearization],
    linear: LinearSolver,
    check: Check | None,
    control: Control,
    transposed: bool,
    values: Values,
) -> list[Tensor]:
    """Solve for `values`: b, y, whether y converged, and the other tensors."""
    point, shared = values.without_first()  # Right-hand sides along `shared` have one Jacobian.
    front = list(range(len(shared)))
    b = values.expanded(0).movedim(shared, front)
    # A tangent's right-hand side can vanish because the Jacobian does, as for y³ − a³ at 0.
    if not b.numel() or ((transposed or check is None) and not b.count_nonzero()):
        return [torch.zeros_like(values.expanded(0))]
    jacobian = linearize(point)
    stack = b.reshape(-1, *jacobian.y.shape)
    if not jacobian.converged.all() and stack[:, ~jacobian.converged].any():
        control.refuse_derivative(jacobian.converged, jacobian.value)
    if check is not None:
        problems = jacobian.converged
        if transposed and problems.numel() > 1:
            problems = problems & stack.reshape(len(stack), *problems.shape, -1).any(-1).any(0)
        check(jacobian, problems, transposed)
    if not stack.sum().isfinite():
        # As in any other operator, these spread: loss scaling looks for them in the gradient.
        spoiled = ~stack.isfinite().reshape(*stack.shape[: 1 + jacobian.batch_dims], -1).all(-1)
        spoiled = spoiled.reshape(*spoiled.shape, *[1] * (stack.ndim - spoiled.ndim))
        u = linear(jacobian, stack.masked_fill(spoiled, 0), transposed)
        u = u.masked_fill(spoiled, math.nan)
    else:
        u = linear(jacobian, stack, transposed)
    return [u.reshape(b.shape).movedim(front, shared)]


def divide_by_slope(jacobian: Linearization, stack: Tensor, _transposed: bool) -> Tensor:
    """Solve for a residual whose every element depends on one element of y alone."""
    return stack / jacobian.times(torch.ones_like(jacobian.y)[None], transposed=True)


def general_solver(control: Control) -> LinearSolver:
    """Return a solver that knows nothing of the Jacobian but its products."""

    def solve(jacobian: Linearization, stack: Tensor, transposed: bool) -> Tensor:
        rows = Rows(jacobian.y, jacobian.batch_dims)
        outcome = solve_rows(jacobian, rows.pack(stack), transposed, control)
        control.conclude(outcome)
        return rows.unpack(outcome.solution)

    return solve


def solve_rows(jacobian: Linearization, b: Tensor, transposed: bool, control: Control) -> Outcome:
    """Solve for a stack of real rows. A dense solve raises if the Jacobian is singular."""
    (_, count, size), automatic = b.shape, control.method is None
    if control.method != "dense" and not (automatic and (size <= DENSE_SIZE or jacobian.has_dense)):
        outcome = jacobian.system(transposed).solve(b, control)
        if not (automatic and count * size**2 <= DENSE_RESCUE_SIZE**2) or outcome.converged.all():
            return outcome
    matrix = jacobian.dense
    # A problem with no right-hand side needs no solution, even if it is singular.
    idle = ~b.any(-1).any(0)
    if idle.any():
        identity = torch.eye(size, dtype=b.dtype, device=b.device)
        matrix = torch.where(idle[:, None, None], identity, matrix)
    u, singular = dense.solve(matrix.mT if transposed else matrix, b.permute(1, 2, 0), _NOISE)
    control.require_regular(singular, "the Jacobian at the solution")
    return exact(u.permute(2, 0, 1))
