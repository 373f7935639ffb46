"""What a method sees of a problem, in the user's units or in the problem's own."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from nthgrad._solvers.nonlinear.box import Box


class NotDifferentiable(ValueError):
    """A method needs a derivative of a function that autograd cannot follow."""


class Derivative(NamedTuple):
    """The Jacobian at a point, as a product and as a matrix."""

    product: Callable[[Tensor], Tensor]
    matrix: Callable[[], Tensor]

    def without(self, held: Tensor) -> "Derivative":
        """Return it with the rows and columns of the `held` unknowns from the identity."""

        def matrix() -> Tensor:
            is_cut = held.unsqueeze(-1) | held.unsqueeze(-2)
            return self.matrix().masked_fill(is_cut, 0) + held.diag_embed()

        return Derivative(lambda v: v.where(held, self.product(v.masked_fill(held, 0))), matrix)


class Problem(Protocol):
    """Separate equations f(y) = 0, one in each real row. To minimise, f is a gradient."""

    box: Box | None  # With one, f is zero where a bound holds an unknown back.

    def residual(self, y: Tensor) -> Tensor: ...

    def mapping(self, y: Tensor) -> Tensor:
        """Return g(y), where f = y − g(y)."""
        return y - self.residual(y)

    def objective(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the value, as a column, and the gradient."""

    def derivative(self, y: Tensor) -> Derivative: ...


class Scaled(Problem):
    """A problem in z = y / `units`, with each equation times `weights`.

    Below `floor` an equation counts as solved, or its rounding would hide the smaller ones.
    """

    def __init__(self, problem: Problem, units: Tensor, weights: Tensor, floor: Tensor) -> None:
        self._problem, self.units, self._weights, self._floor = problem, units, weights, floor
        self.box = problem.box and Box(problem.box.low / units, problem.box.high / units)

    def _weighted(self, f: Tensor) -> Tensor:
        return f.masked_fill(f.abs() <= self._floor, 0) * self._weights

    def residual(self, y: Tensor) -> Tensor:
        return self._weighted(self._problem.residual(y * self.units))

    def objective(self, y: Tensor) -> tuple[Tensor, Tensor]:
        value, f = self._problem.objective(y * self.units)
        return value, self._weighted(f)

    def derivative(self, y: Tensor) -> Derivative:
        inner, weights = self._problem.derivative(y * self.units), self._weights
        return Derivative(
            lambda v: weights * inner.product(self.units * v),
            lambda: weights.unsqueeze(-1) * inner.matrix() * self.units.unsqueeze(-2),
        )
