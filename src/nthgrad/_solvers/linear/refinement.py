"""Iterative linear solves whose error is small, and in which each equation holds in its own units.

A Krylov method bounds the residual's norm. A direction that A all but erases adds nothing to that,
however wrong x is along it. So x is corrected until ‖A⁻¹‖ ‖r‖ is small, or r is only rounding.

An equation in small units adds nothing to the norm either. So each is then compared with the size
of its own terms, |r| ≤ tolerance · (|A| |x| + |b|), and those that fall short are corrected too.
"""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from nthgrad._solvers.control import Control, Outcome
from nthgrad._solvers.linear import krylov, scaling
from nthgrad._solvers.vectors import Product, epsilon, largest, length, probe, signs

_CORRECTIONS = 10
_PROBES = 3
_DIGIT = 0.05  # A larger relative error leaves none.


@dataclass
class Conditioning:
    """What a probe has shown of some maps, for all the solves with them and their adjoints."""

    # About ‖A⁻¹‖ once A's rows have size 1, or more. Infinite if the probe got no solution.
    growth: float | None = None
    contracts: bool = False  # Whether a series has been seen to shrink every direction fast.


@dataclass
class System:
    """A linear map on stacks of rows, and what is known about it."""

    product: Product
    adjoint: Product | None = None  # `product` itself, if that is Hermitian.
    contraction: Product | None = None  # G, for a product 1 − G that plain iteration may solve.
    precondition: Product | None = None
    known: Conditioning = field(default_factory=Conditioning)
    _units: tuple[Tensor, Tensor] | None = None  # Of its rows and columns, once those are needed.
    _is_measured: bool = False

    def solve(self, b: Tensor, control: Control) -> Outcome:
        """A tolerance of the caller's own bounds the norm alone."""
        outcome, r = self._solve_by_norm(b, control)
        if {"rtol", "atol"} & control.options.keys() or not outcome.converged.any():
            return outcome
        if not self.known.contracts:
            outcome, r = self._bound_error(b, outcome, control)
        x, converged, iterations, _ = outcome
        is_solved = converged[..., None]
        tolerance, noise = control.default_tolerance(b), torch.zeros_like(b.real[..., :1])
        for attempt in range(_CORRECTIONS + 1):
            allowed = self._allowed(x, b, r, scaling.each_tolerance(tolerance))
            if allowed is None or not (is_short := (r.abs() > allowed + noise) & is_solved).any():
                break
            if attempt == _CORRECTIONS or iterations >= control.get("maxiter", math.inf):
                is_solved = is_solved & ~is_short.any(-1, keepdim=True)
                break
            rest, least = r * is_short, allowed.masked_fill(~is_short, math.inf).amin(-1, True)
            rtol = (0.1 * least / length(rest)).min().clamp(tolerance, 0.1).item()
            correction, left = self._solve_by_norm(rest, _after(iterations, control), rtol)
            x, iterations = x + correction.solution, iterations + correction.iterations
            r, is_solved = b - self.product(x), is_solved & correction.converged[..., None]
            # If a good correction does not shrink the residual, that is the product's own rounding
            # error.
            is_noise = (rest.abs() > 100 * left.abs()) & (r.abs() > allowed.maximum(rest.abs() / 4))
            noise = noise.maximum(4 * largest(r * is_noise))
        return Outcome(x, is_solved[..., 0], iterations, length(r)[..., 0])

    def is_singular(self, like: Tensor, caller: str) -> Tensor:
        """Mark the rows in which a right-hand side with no pattern gets no solution."""
        if self.known.growth is not None and self.known.growth < math.inf:
            return torch.zeros_like(like[..., 0], dtype=torch.bool)
        outcome = self._probe(self._row_sizes(like), like, Control(caller, None))
        return ~outcome.converged & (outcome.iterations < krylov.default_budget(like.shape[-1]))

    @property
    def _columns(self) -> Tensor | float:
        return 1.0 if self._units is None else self._units[1]

    def _row_sizes(self, like: Tensor) -> Tensor:
        return scaling.row_sizes(self.product, torch.ones_like(like) * self._columns)

    def _probe(self, sizes: Tensor, like: Tensor, control: Control) -> Outcome:
        """Solve for a right-hand side with a part along every direction, and note the growth."""
        b, columns = probe(like.shape[-1:], like) * sizes, self._columns
        outcome, _ = self._solve_by_norm(b, control, _probe_tolerance(b))
        growth = length(outcome.solution / columns)[..., 0].where(outcome.converged, math.inf)
        self.known.growth = growth.max().item()
        return outcome

    def _bound_error(self, b: Tensor, first: Outcome, control: Control) -> tuple[Outcome, Tensor]:
        """Go on from the `first` solution. Take back the verdict where rounding leaves no digit."""
        r = b - self.product(first.solution)  # The method's own is of a scaled b, or foretold.
        columns, share = self._columns, scaling.each_tolerance(control.default_tolerance(b))
        sizes, allowed = self._row_sizes(b[:1]), share * length(first.solution / columns)
        floor = self._rounding(b, first.solution, sizes)
        # The probe is worth its steps only if rounding is about as far off as its own tolerance.
        is_far = length(r / sizes) * _probe_tolerance(b) > floor / 100
        if self.known.growth is None and is_far.any():
            self._probe(sizes, b[:1], Control(control.caller, None, {"maxiter": first.iterations}))
        growth = self.known.growth or math.inf
        outcome, r = self._reach(first, r, sizes, floor, allowed / growth, control)
        if growth == math.inf:
            # An x that stays put on the way to rounding is the solution, or one of many.
            is_loose = (self._change(first, outcome, r, sizes, floor) > allowed)[..., 0]
            if (is_loose & outcome.converged).any():
                outcome = outcome.without(is_loose & self._loses_all(sizes, b[:1], control.caller))
        return outcome, r

    def _loses_all(self, sizes: Tensor, like: Tensor, caller: str) -> Tensor:
        """Mark the rows in which no digit of a known solution is recovered, as a dense solve does.

        A map may erase some directions and keep all others clearly. Its solutions still stay put.
        """
        columns, control = self._columns, Control(caller, None)
        x = probe(like.shape[-1:], like).expand_as(like) * columns
        first, r = self._solve_by_norm(b := self.product(x), control)
        floor = self._rounding(b, x, sizes)
        last, r = self._reach(first, r, sizes, floor, floor, control)
        error = largest((last.solution - x) / columns)
        return ~(error.minimum(self._change(first, last, r, sizes, floor)) < _DIGIT)[..., 0]

    def _change(
        self, first: Outcome, last: Outcome, r: Tensor, sizes: Tensor, floor: Tensor
    ) -> Tensor:
        """Return how far x moved until its residual r was rounding: infinite if that never came."""
        change = length((last.solution - first.solution) / self._columns)
        return change.where(length(r / sizes) <= floor, math.inf)

    def _rounding(self, b: Tensor, x: Tensor, sizes: Tensor) -> Tensor:
        """Return the norm of a residual of a few roundings, with each row at size 1."""
        return 2 * epsilon(b) * (length(self.product(x * signs(x)) / sizes) + length(b / sizes))

    def _reach(
        self,
        start: Outcome,
        r: Tensor,
        sizes: Tensor,
        floor: Tensor,
        goal: Tensor,
        control: Control,
    ) -> tuple[Outcome, Tensor]:
        """Bring the norm of r / `sizes` down to `goal`, or to the `floor` of its rounding."""
        outcome, r = self._correct(start, r, sizes, goal.maximum(16 * floor), control)
        # The rest gets a short try: b's own rounding may lie outside a singular map's range.
        limit = min(control.get("maxiter", math.inf), 2 * outcome.iterations + _CORRECTIONS)
        brief = replace(control, options={**control.options, "maxiter": limit})
        last, r = self._correct(outcome, r, sizes, goal.maximum(floor), brief)
        return last._replace(converged=outcome.converged), r

    def _correct(
        self, start: Outcome, r: Tensor, sizes: Tensor, goal: Tensor, control: Control
    ) -> tuple[Outcome, Tensor]:
        x, converged, iterations, _ = start
        rows, size = converged[..., None], length(r / sizes)
        for attempt in range(1, _CORRECTIONS):
            rows = rows & (size > goal)
            if not rows.any() or iterations >= control.get("maxiter", math.inf):
                break
            # A further attempt shows that the norm hides the rows in small units.
            share = ((goal / size)[rows].min().item() / 2) ** attempt
            rtol = max(share, control.default_tolerance(r))
            step, _ = self._solve_by_norm(r * rows, _after(iterations, control), rtol)
            x, r = x + step.solution, r - self.product(step.solution)
            before, size, iterations = size, length(r / sizes), iterations + step.iterations
            rows = rows & (step.converged[..., None] | (size < before / 2))
        return Outcome(x, converged & (size <= goal)[..., 0], iterations, length(r)[..., 0]), r

    def _allowed(self, x: Tensor, b: Tensor, r: Tensor, tolerance: float) -> Tensor | None:
        """Return each equation's bound, or None as soon as it is clear that all are met."""
        needed = r.abs() / tolerance
        terms = b.abs() if self.contraction is None else b.abs() + x.abs()
        columns = self._columns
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


def _probe_tolerance(b: Tensor) -> float:
    """A typical part of b along one direction is 1 / √size of it."""
    return 1e-3 / math.sqrt(b.shape[-1])


def _after(iterations: int, control: Control) -> Control:
    """Return `control` with what is left of its `maxiter`."""
    if "maxiter" not in control.options:
        return control
    return replace(
        control, options={**control.options, "maxiter": control.get("maxiter") - iterations}
    )
