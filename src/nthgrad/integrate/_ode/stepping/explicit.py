"""Steps of the explicit Runge–Kutta methods."""

from collections.abc import Callable

import torch
from torch import Tensor

from nthgrad.integrate._ode.stepping.method import Attempt, Method, System
from nthgrad.integrate._ode.stepping.tableaus import Tableau


def fixed_step(
    tableau: Tableau, field: Callable[[Tensor, Tensor], Tensor], t: Tensor, h: Tensor, y: Tensor
) -> Tensor:
    """Take one step, in operations that are differentiable in t and h too."""
    slopes: list[Tensor] = []
    state = y
    for c, row in zip((0, *tableau.c), tableau.a, strict=False):
        slopes.append(field(t + c * h if c else t, state))
        (lead, total), *others = ((a, k) for a, k in zip(row, slopes, strict=True) if a)
        for a, slope in others:
            total = total.add(slope, alpha=a / lead)
        state = torch.addcmul(y, h, total, value=lead)
    return state


class RungeKutta(Method):
    """Keeps its slopes in one buffer, so that a stage costs two tensor operations."""

    safety = 0.7
    advice = (
        "The problem may be stiff, which explicit methods cannot follow: try method='stiff'. "
        "If it is not, raise maxiter."
    )

    def __init__(self, tableau: Tableau, like: Tensor) -> None:
        self.error_power, self.nodes = tableau.error_power, sorted({0.0, *tableau.c})
        self._tableau = tableau
        self._slopes = like.new_empty(len(tableau.error), len(like))
        self._stages = [
            (c, self._slopes[: len(row)].T, like.new_tensor(row), self._slopes[len(row)])
            for c, row in zip(tableau.c, tableau.a, strict=True)
        ]
        self._first, self._last, self._columns = self._slopes[0], self._slopes[-1], self._slopes.T
        self._error = like.new_tensor(tableau.error)
        self._interpolant = like.new_tensor(tableau.interpolant)

    def start(self, system: System, t: float, y: Tensor) -> Tensor:
        self._field = system.field
        return self._first.copy_(system.field(t, y))

    def attempt(self, t: float, stop: float, y: Tensor) -> Attempt:
        h = stop - t
        for c, earlier, weights, slope in self._stages:
            state = torch.addmv(y, earlier, weights, alpha=h)
            slope.copy_(self._field(stop if c == 1 else t + c * h, state))
        self._h, self._before = h, y
        # Not `mv`: this keeps a state that has overflowed from passing as exact.
        return Attempt(state, torch.addmv(state - state, self._columns, self._error, alpha=h))

    def interpolant(self) -> Tensor:
        coefficients = torch.mm(self._interpolant, self._slopes).mul_(self._h)
        coefficients[0] = self._before
        return coefficients

    def accept(self) -> None:
        self._first.copy_(self._last)

    def linear_steps(self, matrices: Tensor) -> tuple[Tensor, Tensor]:
        tableau, n = self._tableau, matrices.shape[-2]
        slopes = matrices.new_empty(len(tableau.error), *matrices.shape[1:])
        slopes[0] = matrices[0]

        def combine(weights: tuple[float, ...]) -> Tensor:
            total: Tensor = slopes.new_tensor(weights) @ slopes[: len(weights)].flatten(1)
            return total.view(slopes.shape[1:])

        for fraction, row in zip(tableau.c, tableau.a, strict=True):
            change, matrix = combine(row), matrices[self.nodes.index(fraction)]
            slopes[len(row)] = matrix + change[..., :n] @ matrix
        return change, combine(tableau.error)


class DifferentiableRungeKutta(RungeKutta):
    """The same steps, in operations that autograd and `torch.func` can follow."""

    def __init__(self, tableau: Tableau, like: Tensor) -> None:
        super().__init__(tableau, like)
        count = len(tableau.error)
        self._weights = like.new_tensor([[*row, *[0] * (count - len(row))] for row in tableau.a]).T

    def start(self, system: System, t: float, y: Tensor) -> Tensor:
        self._field = system.field
        self._slope = system.field(t, y)
        return self._slope

    def attempt(self, t: float, stop: float, y: Tensor) -> Attempt:
        h, slopes, states = stop - t, [self._slope], y
        # Adding each slope to all the stages' states at once leaves autograd the fewest nodes.
        for stage, (c, weights) in enumerate(zip(self._tableau.c, self._weights * h, strict=False)):
            states = torch.addr(states, weights, slopes[-1])
            state = states[stage]
            slopes.append(self._field(stop if c == 1 else t + c * h, state))
        self._h, self._before, self._taken = h, y, slopes
        with torch.no_grad():
            error = torch.addmv(state - state, torch.stack(slopes).T, self._error, alpha=h)
        return Attempt(state, error.detach())

    def interpolant(self) -> Tensor:
        weights = self._interpolant[1:] * self._h
        return torch.cat([self._before[None], weights @ torch.stack(self._taken)])

    def accept(self) -> None:
        self._slope = self._taken[-1]
