"""A function's residuals, as the rows that the least-squares method iterates on."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad._implicit.linearization import Jacobian, Rows
from nthgrad._solvers.linear.dense import DENSE_SIZE
from nthgrad._solvers.nonlinear import marquardt, newton
from nthgrad._solvers.nonlinear.driver import Stage
from nthgrad._solvers.nonlinear.monitor import Monitor
from nthgrad._solvers.nonlinear.problem import Problem
from nthgrad._solvers.vectors import probe

_DENSE_ENTRIES = 1 << 26
_RESCUE_SIZE = 2048  # Up to so many unknowns, J is formed once products have cost as much.
_PROBES = 8
NEAR = 1e-4  # A step that gains a smaller share of the cost ends close to the minimum.


def in_pairs(residuals: Tensor) -> Tensor:
    """Give complex residuals a last axis, for their real and imaginary parts."""
    return (
        torch.stack([residuals.real, residuals.imag], -1) if residuals.is_complex() else residuals
    )


def _squares(r: Tensor) -> Tensor:
    return r.real * r.real + r.imag * r.imag if r.is_complex() else r * r


class Loss(NamedTuple):
    """ρ(z) and its slope, where z is a residual's square."""

    value: Callable[[Tensor], Tensor]
    slope: Callable[[Tensor], Tensor] | None = None

    def cost(self, residuals: Tensor, batch_dims: int) -> Tensor:
        return self.value(_squares(residuals)).unsqueeze(-1).flatten(batch_dims).sum(-1) / 2


LOSSES = {
    "linear": Loss(lambda z: z),
    "soft_l1": Loss(lambda z: 2 * z / ((1 + z).sqrt() + 1), lambda z: (1 + z).rsqrt()),
    "huber": Loss(
        lambda z: z.where(z <= 1, 2 * z.clamp(min=1).sqrt() - 1), lambda z: z.clamp(min=1).rsqrt()
    ),
    "cauchy": Loss(torch.log1p, lambda z: 1 / (1 + z)),
    "arctan": Loss(torch.atan, lambda z: 1 / (1 + z * z)),
}


class Fit:
    def __init__(
        self,
        function: Callable[[Tensor], Tensor],
        rows: Rows,
        loss: Loss,
        linear_solver: str | None,
    ) -> None:
        self._function, self._rows, self._loss = function, rows, loss
        self._linear_solver = linear_solver
        self._is_complex = self._needs_matrix = False
        self.matrix: Tensor | None = None  # The latest Jacobian, if it was formed.
        self.point = torch.empty(0)  # Where that was.
        self._products = 0  # With Jacobians that were not.
        self._shape = 0, 0, 0  # Problems, unknowns and residuals.

    def stages(self) -> list[Stage]:
        """Newton's method finishes, since residuals that are not zero make the other one crawl.

        A row that fails goes on more patiently, and at last starts again with other scales.
        """

        def run(is_relative: bool, least_gain: float, problem: Problem, monitor: Monitor) -> None:
            rows = ~monitor.finished
            is_near = marquardt.fit(self, monitor, is_relative, least_gain)
            if self.matrix is not None or not least_gain:
                stuck = monitor.finished
                monitor.resume(rows & is_near)
                # There may be no second derivative.
                with contextlib.suppress(RuntimeError):
                    (newton.finish_minimum if least_gain else newton.find_minimum)(problem, monitor)
                monitor.finished = monitor.finished.where(is_near, stuck)

        return [
            Stage(partial(run, False, NEAR)),
            Stage(partial(run, False, 0)),
            Stage(partial(run, True, 0), "y0"),
        ]

    def residuals(self, y: Tensor) -> Tensor:
        r = self._function(self._rows.unpack(y))
        self._is_complex = r.is_complex()
        return in_pairs(r).reshape(len(y), -1)

    def _whole(self, r: Tensor) -> Tensor:
        """A robust loss acts on a complex residual's size, and not on each part."""
        return torch.complex(r[:, 0::2], r[:, 1::2]) if self._is_complex else r

    def cost(self, r: Tensor) -> Tensor:
        return self._loss.cost(self._whole(r), 1).unsqueeze(-1)

    def weights(self, r: Tensor) -> Tensor | float:
        if self._loss.slope is None:
            return 1.0
        weights = self._loss.slope(_squares(self._whole(r))).sqrt()
        return weights.repeat_interleave(2, -1) if self._is_complex else weights

    @property
    def budget(self) -> int:
        """The products that one exact step may take, from those that the fit has taken so far."""
        return 2 * (self._shape[1] + self._products)

    def turn_to_matrix(self) -> bool:
        """Form the Jacobian from now on, if that is allowed and affordable."""
        self._needs_matrix = True
        return self.prefers_matrix()

    def prefers_matrix(self) -> bool:
        if self._linear_solver:
            return self._linear_solver == "dense"
        count, size, length = self._shape
        is_worth = size <= _RESCUE_SIZE and (self._needs_matrix or size <= self._products / 2)
        return (size <= DENSE_SIZE or is_worth) and count * size * max(
            size, length
        ) <= _DENSE_ENTRIES

    def slopes(self, y: Tensor, weights: Tensor | float) -> marquardt.Slopes:
        jacobian = Jacobian(
            lambda y: weights * self.residuals(y) if self._loss.slope else self.residuals(y), y
        )
        (count, size), length = y.shape, jacobian.value.shape[1]
        self._shape = count, size, length

        def times(v: Tensor) -> Tensor:
            self._products += 1
            return jacobian.times(v[None])[0]

        if not self.prefers_matrix():
            noise = probe((_PROBES, 1, length), y).sign().expand(-1, count, -1)
            return marquardt.Slopes(
                times,
                lambda u: jacobian.times(u[None], transposed=True)[0],
                jacobian.times(noise, transposed=True).square().mean(0).sqrt(),
                None,
            )
        columns = (
            jacobian.columns(jacobian.value, True).mT if length < size else jacobian.columns(y)
        )
        columns = columns.contiguous()
        self.matrix, self.point = columns.mT, y
        return marquardt.Slopes(
            lambda v: (v.unsqueeze(-2) @ columns).squeeze(-2),
            lambda u: (u.unsqueeze(-2) @ columns.mT).squeeze(-2),
            torch.linalg.vector_norm(columns, dim=-1),
            columns.mT,
        )
