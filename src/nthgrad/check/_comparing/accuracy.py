"""Whether one tensor's errors are those of rounding.

In bfloat16 a right element may be 1% off, so no single tolerance finds a 1% fault. But rounding
errors have a known size, are spread over the tensor, and average out. A fault breaks one of these.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from nthgrad.check._calling.maps import as_real, wide
from nthgrad.check._comparing import rounding
from nthgrad.check._comparing.compare import Difference
from nthgrad.check._reports import causes, places

_ELEMENT = 10.0  # Times its typical rounding error, an element is wrong.
_MARKED = 5.0  # The same, for showing where a tensor is wrong.
_BIAS = 1.4  # Roundings that all elements may share, as that of a constant.
_JUMP = 32.0  # Roundings, beyond which a change in the reference comes from a kink or is all noise.


class Accuracy:
    """Starts from one rounding of each element. `admit` and `simulate` allow for more."""

    def __init__(
        self,
        name: str,
        actual: Tensor,
        exact: Tensor,
        dtype: torch.dtype,
        rtol: float,
        floor: float,
    ) -> None:
        """`floor` is an absolute error that any element may have."""
        self.difference = Difference(name, actual, exact, torch.finfo(dtype).eps, 0.0, 0.0)
        self.name, self._shape, self._unit = name, as_real(exact).shape, rounding.unit(dtype)
        exact, stored = self.difference.expected, torch.finfo(actual.dtype)
        self._counts = exact.abs() < stored.max / 2  # Elsewhere it may overflow.
        self._exact = exact.where(self._counts, 0.0)
        self._actual = self.difference.actual.where(self._counts, 0.0)
        self._rtol, self.size = rtol, _rms(self._exact)
        gradual = torch.finfo(dtype).tiny * self._unit * (self._exact != 0)
        last = self._unit * self._exact.abs() + gradual
        self._base = last.square() / 3 + (rtol * self._exact).square() + floor**2 + 1e-300
        self._own = torch.zeros_like(self._base)
        self._draws: list[Tensor] = []

    def admit(self, own: Tensor) -> None:
        """Take in what the reference itself gives in the candidate's dtypes."""
        self._own = self._error_of(own)

    def simulate(self, noisy: Tensor) -> None:
        """Take in one result of the reference under `Rounding`."""
        self._draws.append(self._error_of(noisy))

    @property
    def noise(self) -> float:
        """The root mean square of the errors that rounding explains."""
        return max(float(self._variance.mean()) ** 0.5, _rms(self._own))

    @property
    def excess(self) -> float:
        """The worst of the tests' figures over its limit, so that above 1 is a fault."""
        if not self._actual.isfinite().all():
            return math.inf
        slope, limit = self._slope()
        return max(abs(slope - 1) / limit, *self._excesses(self._actual))

    @property
    def sensitivity(self) -> float:
        """The smallest wrong factor that would show. It is 0 for a tensor of mere rounding."""
        return self._slope()[1] if self.size > self.noise else 0.0

    def explain(self) -> tuple[str, str, str]:
        """Return a fault's cause, a sentence and its place. Also marks it in `difference`."""
        difference, deviations = self.difference, self._deviations()
        difference.allowed = (_MARKED * deviations).where(self._counts, math.inf)
        slope, limit = self._slope()
        is_finite = bool(self._actual.isfinite().all())
        is_scaled = is_finite and len(self._exact) > 1 and min(abs(slope - 1), abs(slope)) > limit
        if is_scaled and max(self._excesses(self._actual / slope)) <= 1:
            share = min(limit, abs(slope - 1) / 2)
            difference.allowed = difference.allowed.minimum(share * self._exact.abs() + 1e-300)
            if abs(slope + 1) <= limit:
                return causes.SIGN, "It has the opposite sign everywhere.", ""
            digits = min(6, 1 - math.floor(math.log10(limit)))
            return (
                causes.FACTOR,
                f"It is {slope:.{digits}g} times the reference everywhere.",
                "",
            )
        wrong = ~((self._actual - self._exact).abs() <= difference.allowed)
        found = places.ranges(wrong.view(self._shape))
        rest = self._exact.where(places.mask(found, self._shape).flatten(), self._actual)
        if not max(self._excesses(rest)) <= 1:  # Those were only the worst of many.
            found = []
        cause, detail = difference.cause()
        if cause in (causes.VALUE, causes.FACTOR, causes.BORDER):
            cause = causes.TAIL if any(each.is_tail for each in found) else causes.VALUE
            detail = self._size_of_error(wrong) if found else self._size_of_error(self._counts)
        if not found and is_finite:
            difference.allowed = (deviations / 2).where(self._counts, math.inf)
        return cause, detail, places.describe(found)

    def settle(self) -> None:
        """Give `difference` the tolerance of a tensor that has passed."""
        difference = self.difference
        difference.allowed = (_ELEMENT * self._deviations()).where(self._counts, math.inf)

    def _size_of_error(self, part: Tensor) -> str:
        error, size = _rms((self._actual - self._exact)[part]), _rms(self._exact[part])
        share = f", {100 * error / size:.2g}% of its size" if error < size else ""
        times = float(f"{error / self.noise:.2g}")
        words = f"The error is {times:g} times what rounding explains{share}."
        if part is self._counts and error < size / 10:
            words += " Look for a sum kept in low precision, or a small term that is missing."
        return words

    def _error_of(self, result: Tensor) -> Tensor:
        return (wide(result) - self._exact).nan_to_num_(0.0, 0.0, 0.0) * self._counts

    @property
    def _variance(self) -> Tensor:
        return self._base + sum(draw.square() for draw in self._draws) / max(1, len(self._draws))

    def _smooth(self) -> Tensor:
        """Mark the elements that rounding only nudges. The others would drown the rest."""
        reach = _JUMP * self._unit * (self._exact.abs() + self.size) + self._base.sqrt()
        is_smooth = (self._variance.sqrt() <= reach) & (self._own.abs() <= reach)
        return is_smooth | (is_smooth.double().mean() < 0.9)

    def _deviations(self) -> Tensor:
        """Return each element's typical error. A small one may be what is left of large terms."""
        variance = self._variance.maximum(self._own.square())
        return (variance + _usual(variance[self._smooth()])).sqrt()

    def _excesses(self, actual: Tensor) -> Iterator[float]:
        """Judge each element, the whole tensor, and each slice along each axis."""
        squares = (actual - self._exact).square()
        yield float((squares.sqrt() / self._deviations()).max()) / _ELEMENT
        is_smooth = self._smooth()
        stack = torch.stack([squares, self._variance, self._own.square()]) * is_smooth
        scale = float(stack[1:].max())
        stack = torch.cat([stack / scale, (stack[1:2] / scale).square()]).view(4, *self._shape)
        shared = max(_usual(stack[1].flatten()), _usual(stack[2].flatten()))
        for axis in range(len(self._shape) + 1):
            groups = (
                stack.movedim(axis, 1).reshape(4, stack.shape[axis], -1)
                if axis
                else stack.reshape(4, 1, -1)
            )
            errors, variance, own, fourth = groups.mean(-1)
            # Where a few elements have most of the error, their sum is as uncertain as theirs.
            chance = (fourth / variance.square() / groups.shape[-1]).nan_to_num(1.0).sqrt()
            expected = variance.maximum(own) + (shared if axis else 0)
            limit = 2.5 + 6 * chance if axis else 2 + 3 * chance
            yield float(((errors / expected).sqrt() / limit).max())

    def _slope(self) -> tuple[float, float]:
        """Fit actual = slope · exact. Returns the slope, and how far from 1 it may be."""
        if not self.size:
            return 1.0, math.inf
        weights = self._exact / (self._exact.square() + self.size**2) * self._smooth()
        if not (total := float(weights @ self._exact)):
            return 1.0, math.inf
        weights /= total
        slope = float(weights @ self._actual)
        scatter = float((weights * (self._actual - slope * self._exact)).square().sum())
        spread = max(scatter, float(weights.square() @ self._base))
        if self._draws:  # These also show errors that whole rows share.
            spread = max(
                spread, sum(float(weights @ d) ** 2 for d in self._draws) / len(self._draws)
            )
        bias = max(_BIAS * self._unit, 1.5 * abs(float(weights @ self._own)))
        return slope, bias + self._rtol + 4 * spread**0.5


def _usual(variances: Tensor) -> float:
    """Return their mean, but for a few outliers, such as a cross-entropy's target classes."""
    sample = variances[:: len(variances) >> 13 | 1]
    return float(sample.clamp(max=sample.quantile(0.99)).mean())


def _rms(vector: Tensor) -> float:
    return float(vector.square().mean().sqrt()) if vector.numel() else 0.0
