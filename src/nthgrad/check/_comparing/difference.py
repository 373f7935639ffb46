"""One tensor against what it should be, element by element, with a given tolerance."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from nthgrad._implicit.calculus import is_continuous
from nthgrad.check._calling.maps import ArgumentSlot, Tensors, as_real, wide
from nthgrad.check._reports import heat
from nthgrad.check._reports.records import Comparison, Element

Sides = tuple[Tensors, Tensors]  # Results with opposite rounding errors.

_WORST = 5  # Elements that a report lists.
_JUMP = 8.0  # Times its smooth change under rounding, an element has crossed a kink.
_RARE = 1e3  # The same, for telling one trial of an element from its others.
_PATIENCE, _MOST_TRIALS = 6, 36
_FEW = 8  # So few wrong elements may be where kinks cross, on a side that has not come up yet.
_HOPELESS = 3.0  # Times its limit, an error will not be explained by a few more trials.


class Difference:
    """An element may be off by its slack, or lie within a jump that rounding shows at a kink."""

    def __init__(
        self,
        name: str,
        actual: Tensor,
        expected: Tensor,
        rtol: float = 0.0,
        atol: Tensor | float = 0.0,
        *,
        is_strict: bool = False,
    ) -> None:
        """Unless `is_strict`, anything will do where `expected` overflows or is NaN."""
        self.slot, self.shape = ArgumentSlot(name, expected.is_complex()), expected.shape
        self.real_shape = as_real(expected.detach()).shape
        self._shown = got, wanted = wide(actual), wide(expected)
        if is_continuous(expected) and is_continuous(actual):
            limit = torch.finfo(actual.dtype).max / 2
            counts = wanted.abs() < limit
            is_alike = (got * wanted.sign() >= limit / 2) | (got.isnan() & wanted.isnan())
            others = torch.where(is_alike | (not is_strict), 0.0, math.inf)
            self.expected, self.actual = wanted.where(counts, 0.0), got.where(counts, others)
            self.slack = rtol * self.expected.abs() + atol
        else:  # float64 cannot tell large integers apart.
            is_hidden = (actual.cpu() != expected.cpu()).flatten() & (got == wanted)
            self.expected, self.actual = wanted, got.masked_fill(is_hidden, math.inf)
            self.slack = torch.zeros_like(wanted)
        self.error = (self.actual - self.expected).abs_().nan_to_num_(math.inf, math.inf)
        self.kinks = torch.zeros_like(got, dtype=torch.bool)  # Those that excuse an error.
        self.is_at_a_kink = False  # Anywhere, whether or not the error is there.
        self._lowest = self._highest = self.expected
        self._trials: list[Tensor] = []

    @property
    def allowed(self) -> Tensor:
        return self.slack

    @property
    def wrong(self) -> Tensor:
        return (self.error > self.allowed) & ~self.kinks

    @property
    def excess(self) -> float:
        """The worst error over its limit, so that above 1 is a fault."""
        return float(self._shares().max())

    def accepts(self, values: Tensor) -> bool:
        """Whether `values` would pass in place of the actual ones."""
        return bool((((values - self.expected).abs() <= 2 * self.allowed) | self.kinks).all())

    def fit(self) -> tuple[float, float]:
        """Fit actual = factor · expected. Returns the factor, and how far from 1 it may be."""
        weights = self._weights(~self.kinks)
        if weights is None:
            return 1.0, math.inf
        return float(weights @ self.actual), float(weights.abs() @ self.slack)

    @property
    def sensitivity(self) -> float:
        """The smallest wrong factor that would show, or 0 if there is nothing to scale."""
        return limit if (limit := self.fit()[1]) < math.inf else 0.0

    def simulate(self, above: Tensor, below: Tensor) -> None:
        """Take in two results with opposite rounding errors."""
        up, down = (wide(side) - self._shown[1] for side in (above, below))
        # A jump shows on one side only, so the smaller change is the smooth one.
        smaller = up.where(~(down.abs() < up.abs()) & up.isfinite(), down)
        self._trials.append(smaller.nan_to_num_(0.0, 0.0, 0.0))
        self._lowest = self._lowest.fmin(self.expected + up.fmin(down))
        self._highest = self._highest.fmax(self.expected + up.fmax(down))
        spread, least = (self._highest - self._lowest).nan_to_num_(0.0, 0.0), self._least()
        smooth = self._smooth_trials().abs().amax(0)
        margin = least + 2 * smooth
        jumps = spread > _JUMP * smooth + least
        reach = margin + spread / _RARE  # The far side has rounding too.
        is_between = (self.actual >= self._lowest - reach) & (self.actual <= self._highest + reach)
        self.kinks = jumps & is_between & (self.error > margin)
        self.is_at_a_kink |= bool(((up + down).abs() > least + smaller.abs()).any())

    def comparison(self, order: int, chain: str, allowed: Tensor | None = None) -> Comparison:
        """`allowed` replaces the elements' own limits, to show a fault that none of them has."""
        error, zero = self.error.masked_fill(self.kinks, 0.0), self._shown[1] == 0
        shares = self._shares(allowed)
        values, places = shares.topk(min(_WORST, len(shares)))
        relative = (error / self.expected.abs()).masked_fill_(zero | (error == 0), 0.0)
        return Comparison(
            order,
            chain,
            self.slot.name,
            len(error),
            int((shares > 1).sum()),
            int(self.kinks.sum()),
            float(error.max()),
            float(relative.max()),
            float(error.where(zero, 0.0).max()),
            tuple(map(self.element, places[values > 0].tolist())),
            heat.of_elements(f"{self.slot.name}, {chain}", shares, self.shape),
        )

    def element(self, flat: int) -> Element:
        name, index = self.slot.element(self.real_shape, flat)
        part = name.removeprefix(self.slot.name).removeprefix(".")
        return Element(index, float(self._shown[0][flat]), float(self._shown[1][flat]), part)

    def _shares(self, allowed: Tensor | None = None) -> Tensor:
        error = self.error.masked_fill(self.kinks, 0.0)
        return (error / (self.allowed if allowed is None else allowed)).nan_to_num_(0.0, math.inf)

    def _least(self) -> Tensor:
        """Return the errors that pass before any trial."""
        return self.slack

    def _smooth_trials(self) -> Tensor:
        """Where two kinks cross, both sides may jump. That shows beside a trial that does not."""
        trials = torch.stack(self._trials)
        return trials.where(trials.abs() <= _RARE * (trials.abs().amin(0) + self._least()), 0.0)

    def _weights(self, among: Tensor) -> Tensor | None:
        """Weigh the elements so that the expected ones sum to 1, and no large one rules."""
        weights = self.expected / (self.expected.square() + rms(self.expected) ** 2) * among
        total = float(weights @ self.expected)
        return weights / total if total > 0 else None


def allow_for_rounding(
    judged: Mapping[int, Difference], trial: Callable[[int], Sides | None], limit: float = 1.0
) -> None:
    """Run numbered trials of rounding, for as long as they may yet excuse one of the results."""
    fewest, deadlines = dict.fromkeys(judged, math.inf), dict.fromkeys(judged, 0)
    for turn in range(_MOST_TRIALS):
        judged = {place: each for place, each in judged.items() if each.excess > limit}
        for place, each in judged.items():
            count = int(each.wrong.sum())
            if count < fewest[place] or 0 < count <= _FEW:
                fewest[place], deadlines[place] = count, turn + _PATIENCE // 2
            if each.excess < _HOPELESS * limit:
                deadlines[place] = max(deadlines[place], 2 * _PATIENCE)
        judged = {
            place: each
            for place, each in judged.items()
            if turn < deadlines[place] and each.error.isfinite().all()
        }
        if not judged:
            return
        if sides := trial(turn):
            for place, each in judged.items():
                each.simulate(sides[0][place], sides[1][place])


def rms(vector: Tensor) -> float:
    return float(vector.norm()) / math.sqrt(len(vector)) if len(vector) else 0.0
