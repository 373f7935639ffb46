"""The root primitive: derivatives of a y that solves F(y, θ) = 0, to any order.

With J = ∂F/∂y, a tangent is −J⁻¹ (∂F/∂θ) δθ, and a cotangent g gives −(∂F/∂θ)ᵀ J⁻ᵀ g.
Each needs the u with J u − b = 0 or Jᵀ u − b = 0. That is again a root, whose own Jacobian is
J or Jᵀ, so no order runs out and one linear solver serves them all. Complex numbers count as
pairs of real ones, so F need not be holomorphic.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from nthgrad._core.private import internals, transforms
from nthgrad._implicit.attachment import Point, Seeds, by_newer_vmap, with_derivatives
from nthgrad._implicit.calculus import (
    ONCE_DIFFERENTIABLE,
    pull_through,
    pullback,
    push_through,
    pushforward,
)
from nthgrad._implicit.linearization import (
    Check,
    FixedPoint,
    Linearization,
    LinearSolver,
    solve_linearized,
)
from nthgrad._implicit.values import compute
from nthgrad._solvers.control import Control

Residual = Callable[..., Tensor]


@dataclass(frozen=True, slots=True)
class _Equation:
    residual: Residual  # (y, *θ) ↦ F
    divide: Callable[..., Tensor]  # (transposed, b, y, *θ) ↦ J⁻¹ b or J⁻ᵀ b, differentiably
    require_unchanged: Callable[[], None]
    reads_output: ClassVar[bool] = True

    def push(self, point: Point, tangents: Seeds) -> Tensor:
        b = push_through(functools.partial(self.residual, point.output), point.inputs, tangents)
        return self._divide(False, -b, point)

    def pull(self, point: Point, cotangent: Tensor, free: Sequence[int]) -> Seeds:
        self.require_unchanged()
        y, inputs, _ = point
        u = self._divide(True, -cotangent, point)
        found = pull_through(functools.partial(self.residual, y), inputs, u, free)
        if torch.is_grad_enabled() and not transforms.active():
            nodes = transforms.graph_nodes(found.values(), [u, y, *inputs])
            if any(map(transforms.refuses_derivative, nodes)):
                return {place: transforms.apply(_Final, g, u, y) for place, g in found.items()}
        return found

    def _divide(self, transposed: bool, b: Tensor, point: Point) -> Tensor:
        return by_newer_vmap(
            lambda b: [self.divide(transposed, b, point.output, *point.inputs)], b
        )[0]

    def batched(self, axes: Sequence[int | None]) -> "_Equation":
        return _Equation(
            torch.func.vmap(self.residual, (0, *axes)),
            torch.func.vmap(self.divide, (None, 0, 0, *axes)),
            self.require_unchanged,
        )


def wants_derivatives(tensor: Tensor) -> bool:
    """Whether a solver must go on to `root`. An enclosing solver must always see the same calls."""
    return transforms.derivatives_are_possible() or has_torch_function((tensor,))


def root(
    residual: Residual,
    y: Tensor,
    tensors: Sequence[Tensor],
    *,
    converged: Tensor,
    linear: LinearSolver,
    control: Control,
    require_unchanged: Callable[[], None] = lambda: None,
    check: Check | None = None,
    is_symmetric: bool = False,
    mapping: Residual | None = None,
) -> Tensor:
    """Return `y`, with the derivatives that `residual(y, *tensors) = 0` implies.

    Args:
        residual: Uses no tensor but its arguments, and returns the shape and dtype of `y`.
        y: The solution, from `compute`.
        converged: Whether it is one. Covers the leading axes of `y` that index separate problems.
        linear: Solves with the Jacobian, on plain tensors.
        control: What to do when a derivative is asked of a problem that did not converge.
        require_unchanged: Raises if `residual` is no longer the function that was solved.
        check: Raises if the Jacobian is singular, where `linear` might not notice.
        is_symmetric: Whether the Jacobian is.
        mapping: g, if the residual is y − g(y).
    """
    is_plain = not (transforms.active() or has_torch_function((y,)))
    if is_plain and not internals.may_be_differentiated(tensors):
        return y
    linearize = functools.partial(
        FixedPoint if mapping else Linearization, mapping or residual, is_symmetric
    )
    job = functools.partial(solve_linearized, linearize, linear, check, control)

    def whole(y: Tensor, _converged: Tensor, *tensors: Tensor) -> Tensor:
        return residual(y, *tensors)

    divide = functools.partial(_solve_linear, whole, job, require_unchanged)
    return _attach(_Equation(whole, divide, require_unchanged), y, converged, *tensors)


def _solve_linear(
    residual: Residual,
    job: Callable[..., list[Tensor]],
    require_unchanged: Callable[[], None],
    transposed: bool,
    b: Tensor,
    *point: Tensor,
) -> Tensor:
    """Return J⁻¹ b or J⁻ᵀ b, as the root of a linear equation."""

    def linearized(u: Tensor, b: Tensor, y: Tensor, *rest: Tensor) -> Tensor:
        if transposed:
            return pullback(lambda z: residual(z, *rest), y)[1](u)[0] - b
        return pushforward(lambda z: residual(z, *rest), [y], [u])[0] - b

    def divide(flipped: bool, c: Tensor, _u: Tensor, _b: Tensor, *at: Tensor) -> Tensor:
        return _solve_linear(residual, job, require_unchanged, transposed != flipped, c, *at)

    (u,) = compute(functools.partial(job, transposed), b, *point)
    return _attach(_Equation(linearized, divide, require_unchanged), u, b, *point)


def _attach(equation: _Equation, *tensors: Tensor) -> Tensor:
    if has_torch_function(tensors):  # Taylor mode has a rule of its own for a root.
        result: Tensor = handle_torch_function(_attach, tensors, equation, *tensors)
        return result
    return with_derivatives(equation, *tensors)


class _Final(torch.autograd.Function):
    """Ties a gradient that has lost its graph to its sources, so that going on raises."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> None:
        raise NotImplementedError(ONCE_DIFFERENTIABLE)
