"""Iterative linear solves in which each equation holds, whatever its units.

A Krylov method bounds the residual's norm, to which an equation in small units adds nothing. So
each equation is then compared with the size of its own terms, |r| ≤ tolerance · (|A| |x| + |b|),
and those that fall short are solved for a correction.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nthgrad._solvers.control import Control, Outcome
from nthgrad._solvers.linear import krylov, scaling
from nthgrad._solvers.vectors import Product, largest, length, probe, signs

_CORRECTIONS = 10
_PROBES = 3


@dataclass
class System:
    """A linear map on stacks of rows, and what is known about it."""

    product: Product
    adjoint: Product | None = None  # `product` itself, if that is Hermitian.
    contraction: Product | None = None  # G, for a product 1 − G that plain iteration may solve.
    precondition: Product | None = None
    _units: tuple[Tensor, Tensor] | None = None  # Of its rows and columns, once those are needed.
    _is_measured: bool = False

    def solve(self, b: Tensor, control: Control) -> Outcome:
        """A tolerance of the caller's own bounds the norm alone."""
        outcome, r = self._solve_by_norm(b, control)
        if {"rtol", "atol"} & control.options.keys() or not outcome.converged.any():
            return outcome
        x, is_solved, iterations = (
            outcome.solution,
            outcome.converged[..., None],
            outcome.iterations,
        )
        tolerance, noise = control.default_tolerance(b), torch.zeros_like(b.real[..., :1])
        for attempt in range(_CORRECTIONS + 1):
            allowed = self._allowed(x, b, r, scaling.each_tolerance(tolerance))
            if allowed is None or not (is_short := (r.abs() > allowed + noise) & is_solved).any():
                break
            budget = control.get("maxiter", math.inf) - iterations
            if attempt == _CORRECTIONS or budget < 1:
                is_solved = is_solved & ~is_short.any(-1, keepdim=True)
                break
            rest, least = r * is_short, allowed.masked_fill(~is_short, math.inf).amin(-1, True)
            rtol = (0.1 * least / length(rest)).min().clamp(tolerance, 0.1).item()
            limited = (
                {**control.options, "maxiter": budget} if budget < math.inf else control.options
            )
            correction, left = self._solve_by_norm(rest, replace(control, options=limited), rtol)
            x, iterations = x + correction.solution, iterations + correction.iterations
            r, is_solved = b - self.product(x), is_solved & correction.converged[..., None]
            # If a good correction does not shrink the residual, that is the product's own rounding
            # error.
            is_noise = (rest.abs() > 100 * left.abs()) & (r.abs() > allowed.maximum(rest.abs() / 4))
            noise = noise.maximum(4 * largest(r * is_noise))
        return Outcome(x, is_solved[..., 0], iterations, length(r)[..., 0])

    def is_singular(self, like: Tensor, caller: str) -> Tensor:
        """Mark the rows in which a right-hand side with no pattern gets no solution."""
        size = like.shape[-1]
        b = probe((size,), like) * scaling.row_sizes(self.product, torch.ones_like(like), count=2)
        # A typical part of b that lies outside the map's range is 1 / √size of it.
        outcome, _ = self._solve_by_norm(b, Control(caller, None), 1e-3 / math.sqrt(size))
        return ~outcome.converged & (outcome.iterations < krylov.default_budget(size))

    def _allowed(self, x: Tensor, b: Tensor, r: Tensor, tolerance: float) -> Tensor | None:
        """Return each equation's bound, or None as soon as it is clear that all are met."""
        needed = r.abs() / tolerance
        terms = b.abs() if self.contraction is None else b.abs() + x.abs()
        columns = 1 if self._units is None else self._units[1]
        for seed in range(_PROBES):
            if (needed <= terms).all():
                return None
            units = columns * scaling.sizes_of(x / columns) * signs(x, seed)
            terms = terms + self.product(units).abs()
        return tolerance * terms

    def _solve_by_norm(
        self, b: Tensor, control: Control, rtol: float | None = None
    ) -> tuple[Outcome, Tensor]:
        """Return the residual too. If progress is slow and the units are uneven, even them out."""
        is_hermitian, spent = self.adjoint is self.product, 0
        may_balance = self.precondition is None and not {"rtol", "atol"} & control.options.keys()

        def is_uneven() -> bool:
            if may_balance and not self._is_measured:
                self._units = scaling.balance(self.product, self.adjoint, b)
                self._is_measured = True
            return self._units is not None

        if self._units is None:
            outcome, r = krylov.solve(
                self.product,
                b,
                control,
                hermitian=is_hermitian,
                contraction=self.contraction,
                precondition=self.precondition,
                rtol=rtol,
                gives_up=is_uneven,
            )
            spent = outcome.iterations
            if (
                outcome.converged.all()
                or spent >= control.get("maxiter", math.inf)
                or not is_uneven()
            ):
                return outcome, r
        assert self._units is not None
        rows, columns = self._units
        outcome, r = krylov.solve(
            lambda z: rows * self.product(columns * z),
            rows * b,
            control,
            hermitian=is_hermitian,
            rtol=rtol,
        )
        x, r = columns * outcome.solution, r / rows
        return Outcome(x, outcome.converged, spent + outcome.iterations, length(r)[..., 0]), r
