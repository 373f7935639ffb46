"""A tolerance for derivatives that does not depend on their units.

If a parameter is 1e9, the derivative in it may be 1e-9, and `atol` would let it be anything. Its
size is not known beforehand, so a solve notes how large the derivative and its errors became.
Where `atol` was too loose for that size, the solve is repeated with a smaller one.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from nthgrad.integrate._ode.stepping.tolerance import Tolerance

_Result = TypeVar("_Result")
_SLACK = 4  # An error within this factor of the right tolerance is not worth another solve.
_SOLVES = 4
_PATIENCE = 200  # Steps before a rejection is worth a look at rounding.
_FADING = 0.98  # With each step, of the allowance for rounding.
# A repeated solve that needs so many times the first one's steps, and so many more, chases noise.
_STEP_FACTOR, _SPARE_STEPS = 10, 3000


class DerivativeTolerance(Tolerance):
    _noise: Tensor | None  # What rounding has been seen to need.
    _wanted: float | Tensor
    _next_look: int

    def __init__(self, given: Tolerance, groups: Sequence[int], units: Tensor) -> None:
        """
        Args:
            given: The user's.
            groups: Divides each row into so many elements, whose largest sets the size for all.
            units: For each element of the state, what makes it comparable within its group.
                0 marks the solution itself, where `atol` stays as given.
        """
        super().__init__(given.rtol, given.atol, given.parts, given.is_rms)
        self._groups, self._units, self._budget = groups, units, math.inf
        self._begin(given.atol, _PATIENCE)

    def passed(self, error: Tensor, size: Tensor) -> None:
        count = error.numel() // len(self._units)
        self._steps += count
        error = error.abs()
        if error.ndim > 1:
            error, size = error.amax(0), size.amax(0)
        torch.maximum(self._errors, error, out=self._errors)
        torch.maximum(self._peaks, size, out=self._peaks)
        if self._noise is not None:
            self._set_noise(self._noise * _FADING**count)

    def excuse(self, error: Tensor, size: Tensor, rounding: Callable[[], Tensor]) -> bool:
        """A derivative may be a difference of large terms, whose rounding no step resolves."""
        if self._steps > self._budget:
            self._loosen(error.abs() > self.allowed(size) / 4)
        if self._steps < self._next_look:
            return False
        error = error.abs()
        is_noise = (error > self.allowed(size) / 4) & (error <= rounding()) & (self._units > 0)
        if not is_noise.any():
            self._next_look = self._steps + _PATIENCE // 10
            return False
        noise = torch.where(is_noise, 30 * error, 0)
        self._set_noise(noise if self._noise is None else noise.maximum(self._noise))
        return True

    def solve(self, run: Callable[[], _Result]) -> _Result:
        """Call `run`, which steps with this tolerance, until it suits the solution."""
        result = run()
        budget = _STEP_FACTOR * self._steps + _SPARE_STEPS
        for _ in range(_SOLVES - 1):
            if self._steps > budget or not self._tighten():
                break
            self._budget = budget
            result, self._budget = run(), math.inf
        return result

    def _loosen(self, is_failing: Tensor) -> None:
        """Go back towards `atol`. A derivative that is really 0 has no size to be resolved."""
        factors = torch.ones_like(self._units).masked_fill(is_failing, 4)
        self._wanted = (factors * self._wanted).clamp(max=self.atol)
        self._set_noise(torch.zeros_like(factors) if self._noise is None else self._noise)

    def _set_noise(self, noise: Tensor) -> None:
        self._noise, self._absolute = noise, noise.clamp(min=self._wanted)

    def _begin(self, wanted: float | Tensor, patience: int) -> None:
        self._wanted = self._absolute = wanted
        self._noise = None
        self._peaks, self._errors = torch.zeros_like(self._units), torch.zeros_like(self._units)
        self._steps, self._next_look = 0, patience

    def _tighten(self) -> bool:
        peaks, units = self._peaks, self._units
        rows = (peaks * units).view(-1, sum(self._groups))
        lengths = torch.tensor(self._groups, device=rows.device)
        owners = torch.repeat_interleave(lengths).expand_as(rows)
        largest = rows.new_zeros(len(rows), len(lengths)).scatter_reduce(1, owners, rows, "amax")
        sizes = largest.gather(1, owners).flatten().clamp(max=1) / units
        wanted = max(self.atol, self.rtol / 100) * sizes
        acceptable = _SLACK * (self.atol + self.rtol) * torch.maximum(sizes, peaks)
        is_loose = acceptable < self._errors.clamp(max=self._wanted)
        is_loose &= wanted > torch.finfo(rows.dtype).tiny
        if not is_loose.any():
            return False
        self._begin(torch.where(is_loose, wanted, self._wanted), 0)
        return True
