"""An adaptive integral, whose every derivative is another one.

d ∫ₐᵇ f(x, θ) dx = ∫ₐᵇ (∂f/∂θ) dθ dx + f(b, θ) db − f(a, θ) da + Σ (f(c−, θ) − f(c+, θ)) dc,

with a term for each cut c that moves. A jump that moves but is no cut has no term, so it raises.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nthgrad._implicit.attachment import Point, Seeds, Series, with_rests
from nthgrad._implicit.calculus import for_each, pull_through, push_through
from nthgrad._implicit.packing import Packing
from nthgrad._implicit.rule import attach
from nthgrad._implicit.values import Values, compute, examine, together_or_apart
from nthgrad._solvers.control import Control, Outcome, Status, exact, failed_status
from nthgrad._switches import jumps
from nthgrad._switches.lines import within
from nthgrad._switches.reading import Columns
from nthgrad.integrate._cut_search import LIMIT_STEPS, require_limits
from nthgrad.integrate._cuts import Cuts, heights
from nthgrad.integrate._features.arguments import Table
from nthgrad.integrate._quadrature import suspects
from nthgrad.integrate._quadrature.gauss import gauss_kronrod
from nthgrad.integrate._quadrature.integrand import RESOLUTION, Accuracy, Domain, Integrand
from nthgrad.integrate._quadrature.tanh_sinh import tanh_sinh

METHODS = {"gauss_kronrod": gauss_kronrod, "tanh_sinh": tanh_sinh}

_ADVICE = {
    "gauss_kronrod": "For a singular end, use method='tanh_sinh'. Otherwise split the interval at "
    "any singularity, or try a larger maxiter or a looser rtol or atol.",
    "tanh_sinh": "Split the interval at any kink or singularity, move a singular end to 0, or try "
    "method='gauss_kronrod', a larger maxiter or a looser rtol or atol.",
}
# The inputs are a, b, the fields of `Cuts`, and then the integrand's tensors θ.
_EDGES, _FIXED, _PLACES = 2, 3, 4
_THETA = 2 + len(Cuts._fields)
_CHEAP = 64  # Up to so many numbers at each point, a call costs much the same for many points.
_POINTS_AT_ONCE = 4096
_ROUNDS = 3, 14  # Of a search for jumps. These narrow a piece to a 256th, and to rounding.


@dataclass(frozen=True)
class Integral:
    integrand: Callable[..., Tensor]  # (x, a mode that sees its operations or None, *θ) ↦ a vector
    size: int
    epsilon: float
    settings: Control
    require_unchanged: Callable[[], None]
    may_branch: Callable[[], bool]
    has_features: Callable[[], bool]
    columns: Columns  # Of the switches that the cuts hold.
    orders: float  # How many more derivatives in θ the cuts allow.
    lacks_cuts: bool
    # A derivative starts from the pieces that its integral ended with, since a step in the
    # integrand is a peak in the derivative's, which coarser nodes could miss.
    pieces: Tensor | None = None
    may_ask_for_cut: bool = False  # By raising `BulkAtZero`.
    is_at_zero: bool = False  # Whether this derivative is taken in a 0, such as a peak's height.

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, Status]:
        rule = replace(self, pieces=None, may_ask_for_cut=False)

        def job(values: Values) -> Sequence[Tensor]:
            def solve(part: Values) -> list[Tensor]:
                nonlocal rule
                outcome, pieces = self._solve(part)
                if part is values:
                    rule = replace(rule, pieces=pieces)
                return [outcome.solution, *outcome.status]

            return together_or_apart(solve, values)

        value, *status = compute(job, *inputs)
        return attach(rule, value, inputs), Status(*status)

    def push(self, inputs: Sequence[Tensor], tangents: Seeds) -> Tensor:
        self.require_unchanged()
        terms = [self._slope(inputs, end) * tangents[end] for end in (0, 1) if end in tangents]
        if _PLACES in tangents:
            terms.append((tangents[_PLACES][:, None] * self._cut_slopes(inputs)).sum(0))
        if free := [place for place in tangents if place >= _THETA]:

            def integrand(x: Tensor, mode: object, *given: Tensor) -> Tensor:
                theta, seeds = given[: -len(free)], given[-len(free) :]
                along = {place - _THETA: seed for place, seed in zip(free, seeds, strict=True)}
                return push_through(partial(self.integrand, x, mode), theta, along)

            derivative = self._derived(inputs, free, integrand=integrand)
            terms.append(derivative(*inputs, *(tangents[place] for place in free))[0])
        return sum(terms[1:], terms[0])

    def pull(self, point: Point, cotangent: Tensor, free: Sequence[int]) -> Seeds:
        self.require_unchanged()
        inputs = point.inputs
        found = {end: (self._slope(inputs, end) * cotangent).sum() for end in (0, 1) if end in free}
        if _PLACES in free:
            found[_PLACES] = (self._cut_slopes(inputs) * cotangent).sum(-1)
        if free := [place for place in free if place >= _THETA]:
            packing = Packing([inputs[place] for place in free], cotangent.dtype, cotangent.device)

            def integrand(x: Tensor, mode: object, *given: Tensor) -> Tensor:
                function, places = partial(self.integrand, x, mode), [i - _THETA for i in free]
                return packing.pack(
                    [*pull_through(function, given[:-1], given[-1], places).values()]
                )

            epsilon = max(self.epsilon, packing.epsilon)
            derivative = self._derived(
                inputs, free, integrand=integrand, size=packing.size, epsilon=epsilon
            )
            found |= zip(free, packing.unpack(derivative(*inputs, cotangent)[0]), strict=True)
        return found

    def widened(self, series: Series, inputs: Sequence[Tensor], rests: Seeds) -> Tensor | None:
        """Between fixed limits and with no switch, each row is the integral of the integrand's."""
        if min(rests) < _THETA or inputs[_PLACES].numel() or self.orders < series.order:
            return None
        self.require_unchanged()
        free, moved = [*rests], [place - _THETA for place in rests]

        def integrand(x: Tensor, mode: object, *given: Tensor) -> Tensor:
            theta = with_rests(given[: -len(moved)], moved, given[-len(moved) :])
            return series.of(partial(self.integrand, x, mode), theta, moved).flatten()

        size, orders = series.rows * self.size, self.orders - series.order + 1
        whole = replace(self, integrand=integrand, size=size, orders=orders)
        inputs = [*inputs, *rests.values()]
        return whole._derived(inputs, free)(*inputs)[0].view(series.rows, self.size)

    def _derived(self, inputs: Sequence[Tensor], free: Sequence[int], **changes: Any) -> "Integral":
        """Return the integral of a derivative in the `free` inputs, if no term would be missing."""
        if self.orders < 1:
            self._refuse(
                "would miss the terms of jumps or kinks that move with a tensor, since there are "
                "too many to follow. Integrate over shorter intervals, or use method='leggauss' "
                "for the derivatives of a sum."
            )
        compute(partial(together_or_apart, partial(self._require_fixed_jumps, free)), *inputs)
        changes["is_at_zero"] = self.is_at_zero or examine(_has_zeros, *(inputs[i] for i in free))
        return replace(self, settings=self.settings.derived, orders=self.orders - 1, **changes)

    def _refuse(self, reason: str) -> None:
        self.settings.derived.fail(reason, failed_status(0, torch.inf))

    def _require_finite(self, is_finite: Tensor, place: str, remedy: str) -> None:
        if not examine(lambda values: values.tensors[0].all(), is_finite):
            self._refuse(f"needs the integrand at {place}, where it is not finite. {remedy}")

    def _slope(self, inputs: Sequence[Tensor], end: int) -> Tensor:
        """Return the derivative in one limit: ±f as x nears it, or 0 if that limit is infinite.

        A few steps of rounding inside, f is on the right side of a jump or a kink at the limit.
        Where it is still moving there, as a root does, its value at the limit is the right one.
        """
        limit, other, theta = inputs[end], inputs[1 - end], inputs[_THETA:]
        is_finite, far = limit.isfinite(), within(limit, other)
        step = torch.nextafter(limit.detach(), other.detach()) - limit.detach()
        x = torch.stack([*(limit + n * step for n in (0, 1, LIMIT_STEPS, 2 * LIMIT_STEPS)), far])
        x = torch.where(is_finite, x, far)
        f = torch.where(is_finite, for_each(lambda x: self.integrand(x, None, *theta), x), 0)
        at, near, further, furthest, typical = f.detach().unbind()
        rounding = self.epsilon * torch.maximum(further.abs(), typical.abs().nan_to_num(0, 0))
        drift = (further - furthest).abs()
        is_steady = drift <= 1000 * rounding
        approaches = (near - at).abs() <= (further - at).abs() + 1000 * self.epsilon
        self._require_finite(
            at.isfinite() & (is_steady | approaches),
            f"the limit {'ab'[end]}",
            "Substitute a variable whose singular end is a constant.",
        )
        inside = torch.where((near - further).abs() <= 4 * (drift + rounding), f[1], f[2])
        value = torch.where(is_steady, inside, f[0])
        return value if end else -value

    def _cut_slopes(self, inputs: Sequence[Tensor]) -> Tensor:
        """Return the derivative in the place of each event."""
        slopes = heights(self.integrand, self.columns, Cuts(*inputs[2:_THETA]), inputs[_THETA:])
        self._require_finite(
            slopes.isfinite(),
            "a jump or kink that moves",
            "Substitute a variable in which that place is a constant.",
        )
        return torch.where(inputs[0] > inputs[1], -slopes, slopes)

    def _require_fixed_jumps(self, free: Sequence[int], values: Values) -> list[Tensor]:
        """Look for jumps that no event follows, and nudge the `free` inputs both ways.

        A jump that moves is then gone from its place.
        """
        if not values.expanded(0).numel():
            return []
        integrand = self._on(values)
        least = suspects.least_jump(integrand, 100 * self.epsilon)
        slight = self.epsilon**0.5
        searches = [(suspects.at_cuts(integrand, values.expanded(_FIXED), least), least, slight)]
        if self.settings.method == "gauss_kronrod":  # No other method converges across a jump.
            pieces = self._solve(values)[1] if self.pieces is None else self.pieces
            if pieces is not None:
                least = suspects.least_jump(integrand, self.epsilon**0.4, pieces)
                search = partial(suspects.inside_pieces, integrand, pieces, least)
                each = jumps.fronts_and_jumps(search, _ROUNDS, slight)
                searches += [(found, least, step) for found, step in each]

        def nudged(step: float) -> Integrand:
            tensors = list(values.tensors)
            for place in free:
                tensors[place] = tensors[place] + step * jumps.nudge(tensors[place], 0)
            return self._on(replace(values, tensors=tuple(tensors)))

        for found, least, step in searches:
            if found is None:
                continue
            moves = jumps.moving(found, [suspects.along(nudged(h), least) for h in (-step, step)])
            if moves.any():
                values.require_single()
                self._refuse(
                    f"would miss the term of a jump or kink at x = {found.sides[0][moves][0]:.7g}, "
                    "which moves with a tensor in a way that autograd cannot follow. Pass that "
                    "place, as a tensor, in points."
                )
        return []

    def _on(self, values: Values) -> Integrand:
        a, b, edges = (values.expanded(place) for place in (0, 1, _EDGES))
        edges = torch.cat([a[..., None], edges, b[..., None]], -1).reshape(a.numel(), -1)
        lifted = values.lift(lambda x, *inputs: self.integrand(x, None, *inputs[_THETA:]))

        is_cheap = a.numel() * self.size <= _CHEAP and not self.may_branch()
        chunk = {"at_once": _POINTS_AT_ONCE} if is_cheap else {}

        def function(x: Tensor) -> Tensor:
            return for_each(lifted, x.reshape(-1, *a.shape), **chunk).reshape(*x.shape, self.size)

        def arguments(table: Table, x: Tensor) -> Tensor:
            def row(x: Tensor, *inputs: Tensor) -> Tensor:
                return table.row(lambda mode: self.integrand(x, mode, *inputs[_THETA:]), x)

            found = table.rows(values.lift(row), x.reshape(-1, *a.shape))
            return found.reshape(*x.shape, found.shape[-1])

        may_ask = self.may_ask_for_cut and not self.settings.is_derivative
        domain = Domain(edges.T)
        # A peak that is too low for the value may be all of a derivative. On a finite range, a
        # cheap integrand has kept all the pieces of its scan.
        is_new = self.is_at_zero or (is_cheap and domain.is_unbounded)
        read = arguments if self.has_features() else None
        given = function, domain, self.size, is_cheap, self.pieces, may_ask, is_new, read
        return Integrand(*given, self.lacks_cuts, values.tensors[_THETA:])

    def _solve(self, values: Values) -> tuple[Outcome, Tensor | None]:
        """Return the integral, and the pieces that it ended with."""
        a, b = values.expanded(0), values.expanded(1)
        require_limits(a, b)
        if not self.size or (a == b).all():
            return exact(a.new_zeros((*a.shape, self.size)), 0), None
        settings, method = self.settings, str(self.settings.method)
        usual = 1e-10 if self.epsilon < 1e-10 else 1e-5
        atol = settings.get("atol")
        rtol = settings.get("rtol", 0 if atol else usual)
        accuracy = Accuracy(self.epsilon, rtol, atol, settings.get("resolution", RESOLUTION))
        integrand = self._on(values)
        limit = {"maxiter": settings.get("maxiter")} if "maxiter" in settings.options else {}
        outcome = METHODS[method](integrand, accuracy, **limit)
        if not outcome.converged.all():
            values.require_single()
            settings.fail(_shortfall(outcome, integrand.evaluations, method), outcome.status)
        value, converged, error = (
            t.reshape(*a.shape, -1) for t in (outcome.solution, outcome.converged, outcome.residual)
        )
        whole = Outcome(value, converged.all(-1), outcome.iterations, error.amax(-1))
        return whole, integrand.pieces


def _has_zeros(values: Values) -> bool:
    return not all(tensor.all() for tensor in values.tensors if tensor.layout == torch.strided)


def _shortfall(outcome: Outcome, evaluations: int, method: str) -> str:
    if not outcome.solution.isfinite().all():
        return "met a NaN or an infinity: check the integrand's domain, and that it is integrable."
    error = outcome.residual[~outcome.converged].max()
    return (
        f"did not meet its tolerance: the estimated error is {error:.2g} after {evaluations} "
        f"evaluations. The integral may diverge, or fcn's own rounding may exceed the tolerance. "
        f"{_ADVICE[method]}"
    )
