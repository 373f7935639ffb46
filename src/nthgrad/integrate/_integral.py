"""An adaptive integral, whose every derivative is another one.

d ∫ₐᵇ f(x, θ) dx = ∫ₐᵇ (∂f/∂θ) dθ dx + f(b, θ) db − f(a, θ) da.

A jump of f that moves with θ would add a term that autograd cannot see, so it raises.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from nthgrad._implicit.calculus import for_each, pullback, pushforward, restricted
from nthgrad._implicit.packing import Packing
from nthgrad._implicit.rule import Point, Seeds, attach
from nthgrad._implicit.values import Values, compute, together_or_apart
from nthgrad._solvers.control import Outcome
from nthgrad._solvers.jumps import find_jumps, heights
from nthgrad._solvers.quadrature import Accuracy, Domain, Integrand, gauss_kronrod
from nthgrad._solvers.tanh_sinh import tanh_sinh
from nthgrad._solvers.vectors import probe
from nthgrad.integrate._settings import Settings, failed_status

METHODS = {"gauss_kronrod": gauss_kronrod, "tanh_sinh": tanh_sinh}

_ADVICE = {
    "gauss_kronrod": "For a singular end, use method='tanh_sinh'. Otherwise split the interval at "
    "any singularity, or try a larger maxiter or a looser rtol or atol.",
    "tanh_sinh": "Split the interval at any kink or singularity, move a singular end to 0, or try "
    "method='gauss_kronrod', a larger maxiter or a looser rtol or atol.",
}
_LIMITS = 2  # The inputs are a, b, and then the integrand's tensors.


def within(a: Tensor, b: Tensor) -> Tensor:
    """Return an unremarkable point between the limits."""
    a, b = a.detach(), b.detach()
    start = torch.where(a.isfinite(), a, b.nan_to_num(0, 0, 0) + a.sign())
    stop = torch.where(b.isfinite(), b, a.nan_to_num(0, 0, 0) + b.sign())
    return 0.4142 * start + 0.5858 * stop


@dataclass(frozen=True)
class Integral:
    integrand: Callable[..., Tensor]  # (x, *θ) ↦ a real vector
    size: int
    epsilon: float
    settings: Settings
    require_unchanged: Callable[[], None]
    # A derivative starts from the pieces that its integral ended with, since a step in the
    # integrand is a peak in the derivative's, which coarser nodes could miss.
    pieces: Tensor | None = None

    def __call__(self, *inputs: Tensor) -> Tensor:
        rule = replace(self, pieces=None)

        def job(values: Values) -> Sequence[Tensor]:
            def solve(part: Values) -> list[Tensor]:
                nonlocal rule
                value, pieces = self._solve(part)
                if part is values:
                    rule = replace(self, pieces=pieces)
                return [value]

            return together_or_apart(solve, values)

        (value,) = compute(job, *inputs)
        return attach(rule, value, inputs)

    def push(self, inputs: Sequence[Tensor], tangents: Seeds) -> Tensor:
        self.require_unchanged()
        terms = [self._slope(inputs, end) * tangents[end] for end in (0, 1) if end in tangents]
        if free := [place for place in tangents if place >= _LIMITS]:
            compute(partial(together_or_apart, partial(self._require_fixed_jumps, free)), *inputs)

            def integrand(x: Tensor, *given: Tensor) -> Tensor:
                theta, seeds = given[: -len(free)], given[-len(free) :]
                return pushforward(*self._in_tensors(x, theta, free), seeds)[0]

            derivative = replace(self, integrand=integrand, settings=self.settings.derived)
            terms.append(derivative(*inputs, *(tangents[place] for place in free)))
        return sum(terms[1:], terms[0])

    def pull(self, point: Point, cotangent: Tensor, free: Sequence[int]) -> Seeds:
        self.require_unchanged()
        inputs = point.inputs
        found = {end: (self._slope(inputs, end) * cotangent).sum() for end in (0, 1) if end in free}
        if free := [place for place in free if place >= _LIMITS]:
            compute(partial(together_or_apart, partial(self._require_fixed_jumps, free)), *inputs)
            packing = Packing([inputs[place] for place in free], cotangent.dtype)

            def integrand(x: Tensor, *given: Tensor) -> Tensor:
                function, variables = self._in_tensors(x, given[:-1], free)
                return packing.pack(pullback(function, *variables)[1](given[-1]))

            epsilon = max(self.epsilon, packing.epsilon)
            derivative = replace(
                self,
                integrand=integrand,
                size=packing.size,
                epsilon=epsilon,
                settings=self.settings.derived,
            )
            found |= zip(free, packing.unpack(derivative(*inputs, cotangent)), strict=True)
        return found

    def _in_tensors(
        self, x: Tensor, theta: Sequence[Tensor], free: Sequence[int]
    ) -> tuple[Callable[..., Tensor], list[Tensor]]:
        """Return the integrand at x as a function of the `free` inputs, and their values."""
        places = [place - _LIMITS for place in free]
        return restricted(partial(self.integrand, x), theta, places), [theta[i] for i in places]

    def _slope(self, inputs: Sequence[Tensor], end: int) -> Tensor:
        """Return the derivative in one limit: ±f as x nears it, or 0 if that limit is infinite.

        One step of rounding inside, f is on the right side of a jump or a kink at the limit. Where
        it is still moving there, as a root does, its value at the limit itself is the right one.
        """
        limit, other, theta = inputs[end], inputs[1 - end], inputs[_LIMITS:]
        is_finite, far = limit.isfinite(), within(limit, other)
        step = torch.nextafter(limit.detach(), other.detach()) - limit.detach()
        x = torch.where(is_finite, torch.stack([limit, limit + step, limit + 16 * step, far]), far)
        f = torch.where(is_finite, for_each(lambda x: self.integrand(x, *theta), x), 0)
        at, near, further, typical = f.detach().unbind()
        size = torch.maximum(near.abs(), typical.abs().nan_to_num(0, 0))
        is_steady = (near - further).abs() <= 1000 * self.epsilon * size
        approaches = (near - at).abs() <= (further - at).abs() + 1000 * self.epsilon

        def require_limit(values: Values) -> list[Tensor]:
            if not values.tensors[0].all():
                self.settings.derived.fail(
                    f"needs the integrand at the limit {'ab'[end]}, where it is not finite. "
                    "Substitute a variable whose singular end is a constant.",
                    failed_status(0, torch.inf),
                )
            return []

        compute(require_limit, at.isfinite() & (is_steady | approaches))
        value = torch.where(is_steady, f[1], f[0])
        return value if end else -value

    def _require_fixed_jumps(self, free: Sequence[int], values: Values) -> list[Tensor]:
        """Nudge the `free` inputs both ways: a jump that moves is then gone from its place."""
        if self.settings.method != "gauss_kronrod":  # No other method converges across a jump.
            return []
        pieces = self._solve(values)[1] if self.pieces is None else self.pieces
        jumps = None if pieces is None else find_jumps(self._on(values), pieces, self.epsilon)
        if jumps is None:
            return []
        moves = jumps.heights > 0
        for step in (-(self.epsilon**0.5), self.epsilon**0.5):
            nudged = list(values.tensors)
            for place in free:
                tensor = nudged[place]
                size = torch.where(tensor == 0, 1, tensor.abs())
                nudged[place] = tensor + step * size * probe(tensor.shape, tensor)
            integrand = self._on(replace(values, tensors=tuple(nudged)))
            moves &= heights(integrand, jumps.sides)[0][0] < jumps.heights / 4
        if moves.any():
            values.require_single()
            self.settings.derived.fail(
                f"would miss the term of a jump or kink at x = {jumps.sides[0][moves][0]:.7g}, "
                "which moves with a tensor. Split the integral there, with that place as a limit.",
                failed_status(0, torch.inf),
            )
        return []

    def _on(self, values: Values) -> Integrand:
        a, b = values.expanded(0), values.expanded(1)
        lifted = values.lift(lambda x, _a, _b, *theta: self.integrand(x, *theta))

        def function(x: Tensor) -> Tensor:
            return for_each(lifted, x.reshape(-1, *a.shape)).reshape(*x.shape, self.size)

        return Integrand(function, Domain(a.flatten(), b.flatten()), self.size, self.pieces)

    def _solve(self, values: Values) -> tuple[Tensor, Tensor | None]:
        """Return the integral, and the pieces that it ended with."""
        a, b = values.expanded(0), values.expanded(1)
        if a.isnan().any() or b.isnan().any():
            raise ValueError("quad: a and b must be numbers or infinities, got a NaN.")
        if not self.size or (a == b).all():
            return a.new_zeros((*a.shape, self.size)), None
        settings, method = self.settings, str(self.settings.method)
        usual = 1e-10 if self.epsilon < 1e-10 else 1e-5
        atol = settings.get("atol")
        accuracy = Accuracy(self.epsilon, settings.get("rtol", 0 if atol else usual), atol)
        integrand = self._on(values)
        limit = {"maxiter": settings.get("maxiter")} if "maxiter" in settings.options else {}
        outcome = METHODS[method](integrand, accuracy, **limit)
        if not outcome.converged.all():
            values.require_single()
            settings.fail(_shortfall(outcome, integrand.evaluations, method), outcome.status)
        return outcome.solution.reshape(*a.shape, self.size), integrand.pieces


def _shortfall(outcome: Outcome, evaluations: int, method: str) -> str:
    if not outcome.solution.isfinite().all():
        return "met a NaN or an infinity: check the integrand's domain, and that it is integrable."
    error = outcome.residual[~outcome.converged].max()
    return (
        f"did not meet its tolerance: the estimated error is {error:.2g} after {evaluations} "
        f"evaluations. The integral may diverge. {_ADVICE[method]}"
    )
