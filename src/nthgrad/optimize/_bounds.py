"""Solutions within bounds. In a minimum, an unknown that a bound holds back obeys y = bound."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nthgrad._implicit.linearization import Linearization
from nthgrad._implicit.trees import Tree
from nthgrad._implicit.values import Values, compute
from nthgrad._solvers.control import Control, SingularError
from nthgrad._solvers.nonlinear.box import Box
from nthgrad._solvers.nonlinear.problem import Derivative, Problem
from nthgrad._solvers.vectors import Product, epsilon, signs


class Held(NamedTuple):
    """How the bounds act on a solution. These come first among its equation's tensors."""

    doubts: Tensor  # The problems in which an unknown touches its bound with no force.
    sides: Tensor  # For each unknown, −1 or 1 for the bound that holds it, or else 0.
    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, jacobian: Linearization) -> "Held":
        return cls(*map(jacobian.expanded, range(HELD)))


HELD = len(Held._fields)


def read(name: str, bounds: Any, y0: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Return the start moved inside, and both bounds with its shape."""
    limits = [_limit(name, *pair, y0) for pair in _sides(name, bounds)]

    def job(values: Values) -> list[Tensor]:
        start, low, high = map(values.expanded, range(3))
        if (crossed := ~(low <= high) | (low == math.inf) | (high == -math.inf)).any():
            raise ValueError(
                f"{name}: bounds must have low ≤ high, with a finite number between, "
                f"got {low[crossed][0]:g} and {high[crossed][0]:g}."
            )
        return [Box(low, high).project(start)]

    return compute(job, y0, *limits)[0], limits


def packed(name: str, bounds: Any, tree: Tree) -> list[Tensor]:
    """Return both bounds of a tree of unknowns as vectors."""

    def pack(side: Any, default: float) -> Tensor:
        parts = zip(tree.parts("each of bounds", side, spreads=True), tree.leaves, strict=True)
        return tree.pack([_limit(name, part, default, leaf) for part, leaf in parts])

    return [pack(*pair) for pair in _sides(name, bounds)]


def _sides(name: str, bounds: Any) -> list[tuple[Any, float]]:
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise TypeError(f"{name}: bounds must be a pair (low, high), got {bounds!r}.")
    return [(bounds[0], -math.inf), (bounds[1], math.inf)]


def _limit(name: str, bound: Any, default: float, y0: Tensor) -> Tensor:
    if y0.is_complex():
        raise TypeError(f"{name}: y0 must be real where there are bounds, got {y0.dtype}.")
    if isinstance(bound, tuple | list) and any(isinstance(each, Tensor) for each in bound):
        bound = torch.stack(
            [torch.as_tensor(each, dtype=y0.dtype, device=y0.device) for each in bound]
        )
    try:
        limit = torch.as_tensor(
            default if bound is None else bound, dtype=y0.dtype, device=y0.device
        )
        return limit.expand_as(y0)
    except (TypeError, ValueError, RuntimeError):
        got = f"shape {tuple(bound.shape)}" if hasattr(bound, "shape") else repr(bound)
        raise ValueError(
            f"{name}: each of bounds must be numbers that broadcast to the shape of y0, "
            f"{tuple(y0.shape)}, got {got}."
        ) from None


class Confined(Problem):
    """Equations, evaluated at the nearest point inside."""

    def __init__(self, problem: Problem, box: Box) -> None:
        self._problem, self._box = problem, box
        self.box: Box | None = box

    def _inside(self, y: Tensor) -> Tensor:
        return self._box.project(y.nan_to_num(0))

    def residual(self, y: Tensor) -> Tensor:
        return self._problem.residual(self._inside(y)) + 0 * y.sum(-1, keepdim=True)

    def objective(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return self._problem.objective(self._inside(y))

    def derivative(self, y: Tensor) -> Derivative:
        return self._problem.derivative(self._inside(y))


class Bounded(Confined):
    """A minimum's equations, in which a bound cancels a push against it."""

    def residual(self, y: Tensor) -> Tensor:
        return self.objective(y)[1]

    def objective(self, y: Tensor) -> tuple[Tensor, Tensor]:
        value, gradient = self._problem.objective(inside := self._inside(y))
        lost = 0 * y.sum(-1, keepdim=True)  # NaN, if y has one.
        return value + lost, gradient.masked_fill(self._box.blocks(inside, -gradient), 0) + lost

    def derivative(self, y: Tensor) -> Derivative:
        y = self._inside(y)
        return self._problem.derivative(y).without(self._box.blocks(y, -self._problem.residual(y)))

    def conclude(self, y: Tensor, start: Tensor, control: Control) -> tuple[Tensor, Tensor, Tensor]:
        """Return y, −1, 0 or 1 for the bound that holds each unknown, and the rows in doubt.

        There, an unknown touches its bound with no more force than the error in y could cause.
        """
        if not y.numel():
            return y, y, y.any(-1)
        (low, high), gradient = self._box, self._problem.residual(y := self._inside(y))
        is_low = (y <= low) & ((low < high) | (gradient >= 0))
        sides = ((y >= high) & ~is_low).to(y.dtype) - is_low.to(y.dtype)
        error = control.default_tolerance(y) * y.abs() + 8 * epsilon(y) * start.abs()
        gap = torch.minimum(y - low, high - y)
        if not (is_near := (gap <= 1e3 * error.amax(-1, True)) & (low < high)).any():
            return y, sides, is_near.any(-1)
        product = self._hessian(y, error)

        def size(v: Tensor) -> Tensor:
            return torch.stack([product(v * signs(y, seed)) for seed in range(3)]).abs().sum(0)

        force = gradient.abs() + size(gap.where(is_near, 0)) * (gap > 0)
        return y, sides, (is_near & (force <= size(error))).any(-1)

    def _hessian(self, y: Tensor, error: Tensor) -> Product:
        try:
            (product := self._problem.derivative(y).product)(error)
        except RuntimeError:  # With no second derivative, the result has no derivative anyway.
            return torch.zeros_like
        return product


def _kept_inside(y: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The value stays inside even where a check moves y, and the slope is that of y itself."""
    return y.detach().clamp(low.detach(), high.detach()) + (y - y.detach())


def confined(residual: Callable[..., Tensor], y: Tensor, *tensors: Tensor) -> Tensor:
    """Return the residual of a root within bounds, which come first among the tensors."""
    return residual(_kept_inside(y, *tensors[:2]), *tensors[2:])


def equation(gradient: Callable[..., Tensor], y: Tensor, *tensors: Tensor) -> Tensor:
    """Return the residual of a minimum within bounds. Its Jacobian is symmetric."""
    (_, sides, low, high), own = Held(*tensors[:HELD]), tensors[HELD:]
    bound = torch.where(sides < 0, low, torch.where(sides > 0, high, 0))
    free = _kept_inside(y, low, high)
    return torch.where(sides == 0, gradient(torch.where(sides == 0, free, bound), *own), y - bound)


def require_force(name: str, held: Held, problems: Tensor) -> None:
    if (held.doubts & problems).any():
        raise SingularError(
            f"{name}: the solution touches a bound with no force on it, so its derivative differs "
            "on the two sides. Move that bound a little, or leave it out."
        )
