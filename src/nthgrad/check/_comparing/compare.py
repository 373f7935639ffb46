"""One tensor of the candidate's against the reference's, element by element."""

import math

import torch
from torch import Tensor

from nthgrad._implicit.calculus import is_continuous
from nthgrad.check._calling.maps import Slot, as_real, largest, typical, wide
from nthgrad.check._reports import causes, heat, places
from nthgrad.check._reports.records import Comparison, Element, Failure
from nthgrad.check._rules import patterns

_WORST = 5


def dtype_rtol(eps: float) -> float:
    """Half precision rounds once per step; wider types also sum in different orders."""
    return 1e-10 if eps < 1e-10 else max(1e-5, 2 * eps)


class Difference:
    """Starts from the dtype's tolerance, and widens it by what rounding does to the reference."""

    def __init__(
        self,
        name: str,
        actual: Tensor,
        expected: Tensor,
        eps: float,
        rtol: float | None,
        atol: float | None,
    ) -> None:
        self.slot, self.shape = Slot(name, expected.is_complex()), expected.shape
        self._real_shape = as_real(expected.detach()).shape
        self.actual, self.expected = wide(actual), wide(expected)
        self._fixed = rtol is not None or atol is not None
        self.error = (self.actual - self.expected).abs_()
        exact = not is_continuous(expected)
        if exact:  # float64 cannot tell large integers apart.
            self.error += (actual.cpu() != expected.cpu()).flatten() & (self.error == 0)
        elif not self.error.isfinite().all():
            rounded = wide(expected.cpu().to(actual.dtype))  # It may overflow there.
            agree = (self.actual == rounded) | (self.actual.isnan() & rounded.isnan())
            self.error = self.error.nan_to_num_(math.inf, math.inf).masked_fill_(agree, 0.0)
        sizes = self.expected.abs().nan_to_num_(0.0, 0.0)
        if exact:
            self._fixed, self._base = True, torch.zeros_like(sizes)
        elif self._fixed:
            self._base = sizes.mul_(rtol or 0.0).add_(atol or 0.0)
        else:
            info = torch.finfo(actual.dtype)
            self._base = sizes.add_(typical(sizes)).mul_(dtype_rtol(eps)).add_(4 * info.tiny * eps)
        self.allowed = self._base
        self._rounding = torch.zeros_like(self._base)
        self._lowest = self._highest = self.expected
        self._changes: list[Tensor] = []

    def widen(self, above: Tensor, below: Tensor) -> None:
        """Take in the reference's results at inputs a rounding error away, on opposite sides."""
        sides = wide(above), wide(below)
        # A jump shows on one side only, so the smaller change is the smooth one.
        changes = [(side - self.expected).abs_() for side in sides]
        self._changes.append(torch.fmin(*changes).nan_to_num_(0.0, 0.0))
        # Where two kinks cross, both sides may jump. That shows beside a pair that does not.
        seen = torch.stack(self._changes)
        self._rounding = seen.where(seen <= 1e3 * (seen.amin(0) + self._base), 0.0).amax(0)
        self._lowest = self._lowest.fmin(torch.fmin(*sides))
        self._highest = self._highest.fmax(torch.fmax(*sides))
        if not self._fixed:
            self.allowed = self._base + 2 * (self._rounding + self._shared_rounding())

    def _shared_rounding(self) -> float:
        """An element that rounding hardly moves may be the difference of two that it does."""
        return max(typical(self._rounding), float(self._rounding.square().mean().sqrt()))

    def _masks(self) -> tuple[Tensor, Tensor]:
        """Return the mismatches, and apart from them those that a kink explains."""
        beyond = self.error > self.allowed
        if not beyond.any():
            return beyond, beyond
        spread = (self._highest - self._lowest).nan_to_num_(0.0, 0.0)
        slack = self._base + 2 * self._rounding + 1e-3 * spread  # The far side has rounding too.
        jumps = spread > 8 * self._rounding + self._base
        between = (self.actual >= self._lowest - slack) & (self.actual <= self._highest + slack)
        kinks = beyond & jumps & between
        return beyond & ~kinks, kinks

    @property
    def mismatched(self) -> bool:
        return bool(self.mismatches)

    @property
    def mismatches(self) -> int:
        return int(self._masks()[0].sum())

    @property
    def sensitivity(self) -> float:
        """The typical tolerance, relative to the reference."""
        signal = self.expected.abs()
        return 2 * typical(self.allowed / signal.where(signal > self.allowed, 0.0))

    @property
    def drowned(self) -> bool:
        """Whether rounding alone changes the reference about as much as its own size."""
        noisy = self.allowed > 0.5 * self.expected.abs() + self._base
        # Derivatives that are zero come out as rounding errors, and match as such.
        return bool(noisy.all()) and largest(self.error) > 1e-3

    def comparison(self, order: int, chain: str) -> Comparison:
        mismatches, kinks = self._masks()
        error, zero = self.error.masked_fill(kinks, 0.0), self.expected == 0
        excess = (error / self.allowed).nan_to_num_(0.0, math.inf)
        values, places = excess.topk(min(_WORST, len(excess)))
        return Comparison(
            order,
            chain,
            self.slot.name,
            len(error),
            int(mismatches.sum()),
            int(kinks.sum()),
            float(error.max()),
            float(
                (error / self.expected.abs())
                .masked_fill_(zero | (error == 0), 0.0)
                .nan_to_num_(math.inf, math.inf)
                .max()
            ),
            float(error.where(zero, 0.0).max()),
            tuple(map(self._element, places[values > 0].tolist())),
            heat.of_elements(f"{self.slot.name}, {chain}", excess, self.shape),
        )

    def failure(
        self, row: Comparison, cause: str = "", detail: str = "", where: str = ""
    ) -> Failure:
        """Without a `cause`, it is guessed from the mismatches."""
        if not cause:
            cause, detail = self.cause()
            if cause not in (causes.FACTOR, causes.SIGN, causes.MISSING, causes.SWAPPED):
                where = places.describe(places.ranges(self._masks()[0].view(self._real_shape)))
        worst, place = row.worst[0], ", ".join(filter(None, [places.short_name(row.name), where]))
        return Failure(
            row.order,
            row.chain,
            cause,
            f"{place}: {detail[0].lower()}{detail[1:]}",
            output=f"{row.name}.{worst.part}".removesuffix("."),
            output_index=worst.index,
            actual=worst.actual,
            expected=worst.expected,
            where=where,
        )

    def _element(self, flat: int) -> Element:
        name, index = self.slot.element(self._real_shape, flat)
        part = name.removeprefix(self.slot.name).removeprefix(".")
        return Element(index, float(self.actual[flat]), float(self.expected[flat]), part)

    def cause(self) -> tuple[str, str]:
        """Guess the cause from the pattern of the mismatches."""
        actual, expected = self.actual, self.expected
        mismatches = self._masks()[0]

        is_sharp = not bool((self.allowed > expected.abs() / 4).all())  # Or any guess would fit.

        def explains(values: Tensor) -> bool:
            return (
                bool(((values.flatten() - expected).abs() <= 2 * self.allowed).all()) and is_sharp
            )

        if not actual[mismatches].isfinite().all():
            return causes.NON_FINITE, "It is not finite where the reference is."
        if not actual.any():
            return causes.MISSING, "It is zero everywhere."
        factor = float(actual @ expected / (expected @ expected))
        if explains(-actual):
            return causes.SIGN, "It has the opposite sign everywhere."
        # A few wrong elements also move the fitted factor, but the others do not follow it.
        others = (actual @ (expected * ~mismatches)) / (expected @ (expected * ~mismatches))
        is_shared = not abs(others - factor) > abs(factor - 1) / 2
        is_shared = is_shared or float(expected[~mismatches].norm()) < float(expected.norm()) / 4
        if len(actual) > 1 and is_shared and explains(actual / factor):
            return causes.FACTOR, f"It is {factor:.6g} times the reference everywhere."
        if self.slot.paired and explains(patterns.conjugated(actual)):
            return causes.CONJUGATE, "It is the conjugate of the reference."
        for words, swap in patterns.swaps(self.shape):
            if explains(swap(actual)):
                return causes.SWAPPED, f"It is right with {words} swapped."
        for interior in patterns.interiors(self.shape, self.slot.paired):
            if not (mismatches * interior).any():
                return causes.BORDER, "It is right except at the border."
        return causes.VALUE, f"{int(mismatches.sum())} of {len(actual)} elements differ."
