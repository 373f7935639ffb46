"""A tolerance for derivatives that does not depend on their units.

If a parameter is 1e9, the derivative in it may be 1e-9, and `atol` would let it be anything. Its
size is not known beforehand, so a solve notes how large the derivative and its errors became.
Where `atol` was too loose for that size, the solve is repeated with a smaller one.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from nthgrad._solvers.ode.method import Field
from nthgrad._solvers.ode.tolerance import Tolerance
from nthgrad._solvers.vectors import probe

_Result = TypeVar("_Result")
_SLACK = 4  # An error within this factor of the right tolerance is not worth another solve.
_SOLVES = 4


class DerivativeTolerance(Tolerance):
    def __init__(self, given: Tolerance, groups: Sequence[int], units: Tensor, span: float) -> None:
        """
        Args:
            given: The user's.
            groups: Divides each row into so many elements, whose largest sets the size for all.
            units: For each element of the state, what makes it comparable within its group.
                0 marks the solution itself, where `atol` stays as given.
            span: The length of the solution.
        """
        super().__init__(given.rtol, given.atol, given.parts, given.is_rms)
        self._groups, self._units, self._span = groups, units, span
        self._noisy_step = 0.0  # In a repeated solve, the mean step of the first.
        self._forget()

    def passed(self, error: Tensor, size: Tensor) -> None:
        self._steps += error.numel() // len(self._units)
        error = error.abs()
        if error.ndim > 1:
            error, size = error.amax(0), size.amax(0)
        torch.maximum(self._errors, error, out=self._errors)
        torch.maximum(self._peaks, size, out=self._peaks)

    def failed(self, field: Field, t: float, y: Tensor) -> None:
        """A derivative that is zero may be pure rounding, which no step could resolve."""
        if self._noisy_step:
            nudge, slope = 4 * torch.finfo(y.dtype).eps, field(t, y)
            for sign in (-1, 1):
                nudged = y * (1 + nudge * probe(y.shape, y, 2 + sign))
                other = field(t + sign * nudge * max(abs(t), self._noisy_step), nudged)
                noise = (other - slope).abs().nan_to_num(0, 0) * (0.2 * self._noisy_step)
                self._absolute = noise.clamp(max=self.atol).clamp(min=self._absolute)

    def solve(self, run: Callable[[], _Result]) -> _Result:
        """Call `run`, which steps with this tolerance, until it suits the solution."""
        for _ in range(_SOLVES - 1):
            result = run()
            if not self._tighten():
                return result
        return run()

    def _forget(self) -> None:
        self._peaks, self._errors = torch.zeros_like(self._units), torch.zeros_like(self._units)
        self._steps = 0

    def _tighten(self) -> bool:
        peaks, units = self._peaks, self._units
        rows = (peaks * units).view(-1, sum(self._groups))
        lengths = torch.tensor(self._groups, device=rows.device)
        owners = torch.repeat_interleave(lengths).expand_as(rows)
        largest = rows.new_zeros(len(rows), len(lengths)).scatter_reduce(1, owners, rows, "amax")
        sizes = largest.gather(1, owners).flatten().clamp(max=1) / units
        wanted = max(self.atol, self.rtol / 100) * sizes
        acceptable = _SLACK * (self.atol + self.rtol) * torch.maximum(sizes, peaks)
        is_loose = acceptable < self._errors.clamp(max=self._absolute)
        is_loose &= wanted > torch.finfo(rows.dtype).tiny
        if not is_loose.any():
            return False
        self._absolute = torch.where(is_loose, wanted, self._absolute)
        self._noisy_step = self._noisy_step or self._span / self._steps
        self._forget()
        return True
