"""Whether one tensor's errors are those of rounding.

In bfloat16 a right element may be 1% off, so no single tolerance finds a 1% fault. But rounding
errors have a known size, are spread over the tensor, and average out. A fault breaks one of these.
"""

import math
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from nthgrad._implicit.calculus import is_continuous
from nthgrad.check._calling.maps import wide
from nthgrad.check._comparing.difference import Difference, rms
from nthgrad.check._comparing.rounding import Precision

ELEMENT = 10.0  # Times its typical rounding error, an element is wrong.
# The same for the whole tensor and for a slice: a limit, and what chance adds for few elements.
_WHOLE, _SLICE = (2.0, 3.0), (2.5, 6.0)
_DEVIATIONS = 4.0  # Of a fitted factor, or of an element before any trial.
_BIAS = 1.4  # Roundings that all elements may share, as that of a constant.
_ROUGH = 32.0  # Roundings, beyond which a change in the reference is all noise.
_MOST = 0.9  # Of the elements are smooth, or else none is set apart as rough.
_NOTHING = 1e-300  # Keeps variances above zero.


class Accuracy(Difference):
    """Judges what lies beyond the slack. Starts from one rounding of each element in `dtype`."""

    def __init__(
        self,
        name: str,
        actual: Tensor,
        expected: Tensor,
        dtype: torch.dtype,
        rtol: float = 0.0,
        atol: Tensor | float = 0.0,
        *,
        is_strict: bool = False,
        scatter: float = 0.0,
    ) -> None:
        """`scatter` is a relative error that is typical, where `rtol` is one that is the most."""
        super().__init__(name, actual, expected, rtol, atol, is_strict=is_strict)
        info = torch.finfo(dtype)
        self._unit, self._tiny = Precision.of(info.eps).unit, info.tiny
        self._scatter, self._own = scatter, torch.zeros_like(self.expected)

    def admit(self, own: Tensor) -> None:
        """Take in what the reference itself gives in the candidate's dtypes."""
        self._own = (wide(own) - self._shown[1]).nan_to_num_(0.0, 0.0, 0.0)
        self._forget()

    def simulate(self, above: Tensor, below: Tensor) -> None:
        super().simulate(above, below)
        self._forget()

    @property
    def noise(self) -> float:
        """The root mean square of the errors that rounding explains."""
        return max(float(self._variance.mean()) ** 0.5, rms(self._own))

    @cached_property
    def deviations(self) -> Tensor:
        """Each element's typical error. A small one may be what is left of large terms."""
        variance = self._variance.maximum(self._own.square())
        return (variance + _usual(variance[self._smooth])).sqrt()

    @property
    def allowed(self) -> Tensor:
        return self.slack + ELEMENT * self.deviations

    @cached_property
    def excess(self) -> float:
        if (self.error <= self.slack + self._unit * self.expected.abs() / 2).all():
            return 0.0
        if not self.error.isfinite().all():
            return math.inf
        factor, limit = self.fit()
        return max(abs(factor - 1) / limit, *self._excesses(self.actual))

    def accepts(self, values: Tensor) -> bool:
        return all(excess <= 1 for excess in self._excesses(values))

    def fit(self) -> tuple[float, float]:
        if (weights := self._weights(self._smooth & ~self.kinks)) is None:
            return 1.0, math.inf
        factor = float(weights @ self.actual)
        scatter = float((weights * (self.actual - factor * self.expected)).square().sum())
        spread = max(scatter, float(weights.square() @ self._base))
        if self._trials:  # These also show errors that whole rows share.
            spread = max(spread, float((self._smooth_trials() @ weights).square().mean()))
        bias = _BIAS * max(self._unit, abs(float(weights @ self._own)))
        given = self._scatter + float(weights.abs() @ self.slack)
        return factor, bias + given + _DEVIATIONS * spread**0.5

    @property
    def sensitivity(self) -> float:
        """It is 0 for a tensor of mere rounding."""
        return super().sensitivity if rms(self.expected) > self.noise + rms(self.slack) else 0.0

    def _forget(self) -> None:
        for name in ("deviations", "excess", "_variance", "_smooth"):
            vars(self).pop(name, None)

    def _least(self) -> Tensor:
        return self.slack + _DEVIATIONS * (self._base + _usual(self._base)).sqrt()

    @cached_property
    def _base(self) -> Tensor:
        last = self._unit * (self.expected.abs() + self._tiny * (self.expected != 0))
        return last.square() / 3 + (self._scatter * self.expected).square() + _NOTHING

    @cached_property
    def _variance(self) -> Tensor:
        return self._base + (self._smooth_trials().square().mean(0) if self._trials else 0)

    @cached_property
    def _smooth(self) -> Tensor:
        """Marks the elements that rounding only nudges. The others would drown the rest."""
        reach = _ROUGH * self._unit * (self.expected.abs() + rms(self.expected)) + self._base.sqrt()
        is_smooth = (self._variance.sqrt() <= reach) & (self._own.abs() <= reach)
        return is_smooth | (is_smooth.double().mean() < _MOST)

    def _excesses(self, values: Tensor) -> Iterator[float]:
        """Judge each element, the whole tensor, and each slice along each axis."""
        beyond = ((values - self.expected).abs() - self.slack).clamp_(min=0)
        beyond.masked_fill_(self.kinks, 0.0)
        yield float((beyond / self.deviations).max()) / ELEMENT
        stack = torch.stack([beyond.square(), self._variance, self._own.square()]) * self._smooth
        stack /= float(stack[1:].max())
        shared = max(_usual(stack[1]), _usual(stack[2]))
        stack = torch.cat([stack, stack[1:2].square()]).view(4, *self.real_shape)
        for axis in range(stack.ndim):
            groups = stack.movedim(axis, 1) if axis else stack[:, None]
            groups = groups.reshape(*groups.shape[:2], -1)
            errors, variance, own, fourth = groups.mean(-1)
            # Where a few elements have most of the error, their sum is as uncertain as theirs.
            chance = (fourth / variance.square() / groups.shape[-1]).nan_to_num(1.0).sqrt()
            expected = variance.maximum(own) + (shared if axis else 0)
            limit, luck = _SLICE if axis else _WHOLE
            yield float(((errors / expected).sqrt() / (limit + luck * chance)).max())


def judge(
    name: str,
    actual: Tensor,
    expected: Tensor,
    dtype: torch.dtype,
    rtol: float = 0.0,
    atol: Tensor | float = 0.0,
    *,
    is_strict: bool = False,
    scatter: float = 0.0,
) -> Difference:
    """Integers are not rounded, so only a kink can excuse one."""
    if not is_continuous(expected):
        return Difference(name, actual, expected)
    return Accuracy(name, actual, expected, dtype, rtol, atol, is_strict=is_strict, scatter=scatter)


def _usual(variances: Tensor) -> float:
    """Return their mean, but for a few outliers, such as a cross-entropy's target classes."""
    sample = variances[:: len(variances) >> 13 | 1]
    return float(sample.clamp(max=sample.quantile(0.99)).mean())
