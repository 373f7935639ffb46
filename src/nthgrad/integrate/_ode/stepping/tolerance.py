"""How large a step's error may be, whatever the units of each element.

An element may be off by `rtol` times its size, plus a *floor* for when it passes zero or dies
away. The floor is a share of the largest size that it has had, its *peak*. Three things can make
that too loose, and they show only afterwards, so `settle` then solves again:

- An element that starts at zero has no size yet, and gets a *guess*. It may stay far below that.
- An element that has sunk below its floor may grow again, and its error with it.
- A state that has all but stopped may speed up again, which also enlarges its error.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from nthgrad._core.private import transforms
from nthgrad.integrate._ode.stepping import rules
from nthgrad.integrate._ode.stepping.lulls import Lulls
from nthgrad.integrate._ode.stepping.method import Stalled

_Result = TypeVar("_Result")

_FEW = 32  # In a tensor with more elements, those that start at zero share one size.
_SOLVES = 8  # Enough to lower a floor to the least number.
_AT_ONCE = 8  # Steps to take note of together.
_PATIENCE = 200  # Steps before a single rejection is worth a look at rounding.
_FADING = 0.98  # With each step, of the allowance for rounding.
# A repeated solve that needs so many times the first one's steps, and so many more, chases noise.
_STEP_FACTOR, _SPARE_STEPS = 10, 3000
_LINGERS = (
    "the solution all but stops and then speeds up, which enlarges its errors so much that no "
    "repeat with a smaller tolerance settled the result. Use float64, measure y from the point at "
    "which it lingers, or pass an rtol of your own to accept such errors."
)


class Tolerance:
    """For a vector of rows, each made of tensors of the sizes `parts`.

    The first `own` elements of a row are the user's state, for which `atol` replaces the floor.
    The others are derivatives. With `is_rms`, only the root mean square over each tensor must
    pass, and its elements share one size.
    """

    _guesses: Tensor
    _extent: Tensor
    _noted: list[Tensor]  # The sizes that the peaks were last made from.
    _is_corrected: Tensor
    _is_eased: Tensor  # Derivatives that have turned out to be noise.

    def __init__(
        self,
        rtol: float,
        share: float,
        atol: Tensor | float | None,
        parts: Sequence[int],
        own: int,
        is_rms: bool,
        minds_lulls: bool = False,
    ) -> None:
        self.rtol, self.is_rms = rtol, is_rms
        self.lulls: Lulls | None = None  # They hear of each step, while `settle` runs.
        self._minds_lulls, self._given_rtol, self._tightness = minds_lulls, rtol, 1.0
        self.accuracy = max(rtol, share)  # Relative to an element's peak.
        self.depth: Tensor | float = 1.0  # By which repeats have lowered the floors.
        self.variables: Tensor | None = None  # For a gradient, the sizes of what it is taken in.
        self._share, self._atol, self._own = share, atol, own
        self._parts, self._width = [size for size in parts if size], sum(parts)
        self._is_plain = atol is not None and own == self._width  # Then no floor ever changes.
        self._has_begun = self._has_guessed = False
        self._budget = math.inf

    def begin(self, y: Tensor, change: Tensor | None = None) -> None:
        """Start a solve at y, unless one is under way. `change` is about that of its first step."""
        if self._has_begun:
            return
        size = y.abs()
        if not self._has_guessed:
            self._guess(size, torch.zeros_like(size) if change is None else change.abs())
        self._peaks, self._pending = size, list[tuple[Tensor, Tensor]]()
        self._errors = self._worst = self._noise = self._loudest = torch.zeros_like(size)
        self._doubts = self._errors > 0
        self._steps, self._next_look = 0, _PATIENCE if self._budget == math.inf else 0
        self._has_begun = True
        self._set_floor()

    def rewind(self) -> None:
        """Forget the sizes so far, since the next steps come before those."""
        self._has_begun = False

    def allowed(self, size: Tensor) -> Tensor:
        return torch.add(self._floor, size, alpha=self.rtol)

    def ratios(self, error: Tensor, size: Tensor) -> Tensor:
        """Return the error over the tolerance, for each state along the last axis."""
        ratios: Tensor = rules.error_ratio(error, size, self.rtol, self._floor)
        if not self.is_rms:
            return ratios.amax(-1)
        rows: Tensor = ratios.pow_(2).unflatten(-1, (-1, self._width))
        if len(self._parts) == 1:
            return rows.mean(-1).amax(-1).sqrt_()
        means: Tensor = torch.cat([part.mean(-1) for part in rows.split(self._parts, -1)], -1)
        return means.amax(-1).sqrt_()

    def ratio(self, error: Tensor, size: Tensor) -> float:
        return largest(self.ratios(error, size))

    def pace(self, velocity: Tensor, y: Tensor) -> float:
        """Return by how many tolerances the user's state moves in unit time, at its peak sizes."""
        guesses = self._guesses.minimum(self._first_guesses)
        sizes = torch.stack([y.abs(), self._peaks, guesses, *(size for _, size in self._pending)])
        allowed = self._given + self.accuracy * sizes.amax(0)
        return largest((velocity.abs() / allowed).nan_to_num(0, 0).where(~self._is_derivative, 0))

    def passed(self, error: Tensor, size: Tensor) -> None:
        """Hear of an accepted step, or of several along a first axis."""
        if not self._is_plain:
            self._pending += zip(error, size, strict=True) if error.ndim > 1 else [(error, size)]
            if len(self._pending) >= _AT_ONCE:
                self._take_note()

    def retract(self) -> None:
        """Forget the latest step. Held past a switch, it may reach sizes that y never has."""
        if self.lulls:
            self.lulls.retract()
        if self._pending:
            self._pending.pop()
        elif not self._is_plain:
            self._peaks = torch.stack(self._noted[:-1]).amax(0)
            self._set_floor()

    def excuse(
        self, error: Tensor, size: Tensor, rounding: Callable[[Tensor], Tensor], is_again: bool
    ) -> bool:
        """Hear of a rejected step, and say whether the tolerance may have grown because of it.

        `rounding` measures how much of the error could be only that, as where large terms cancel.
        `is_again` says that shorter steps have not helped.
        """
        if self._is_plain:
            return False
        self._take_note()
        error = error.abs()
        fails = (error > self.allowed(size) / 4) & self._is_free
        # The first step of t⁶ has the same relative error however short it is.
        if not _anywhere(fails & (self._peaks > 0)):
            born = size.nan_to_num(0, 0) * (fails & ~self._is_corrected)
            self._guesses = self._guesses.maximum(born)
        if self._steps > self._budget:  # A derivative that is really 0 has no size to be resolved.
            eased = (4 * self._guesses).minimum(self._first_guesses)
            is_eased = fails & self._is_derivative & (eased > self._guesses)
            self._guesses = torch.where(is_eased, eased, self._guesses)
            self._is_eased = self._is_eased | is_eased
        if is_again or self._steps >= self._next_look:
            noise = torch.where(fails & (error <= rounding(size)), error, 0)
            # One that has no digit at all may be the rounding of others that are still to grow.
            if _anywhere(is_blank := fails & (1e4 * error > self._peaks.maximum(size))):
                level = rounding(self._extent.maximum(size))
                noise = torch.where(is_blank & (error <= level), level, noise)
            # What dwarfs the whole state is a singularity, such as the slope of sqrt(y) at 0.
            noise = noise.masked_fill((noise > self._peaks.amax()) & (self._peaks > 0), 0)
            self._noise = self._noise.maximum(30 * noise)
            self._loudest = self._loudest.maximum(self._noise)
            self._next_look = self._steps + (0 if _anywhere(noise > 0) else _PATIENCE // 10)
        self._set_floor()
        return True

    def outgrown(self, before: Tensor, after: Tensor) -> None:
        """Hear of a jump in the state. Unlike growth, it leaves the errors as they were."""
        self._take_note()
        self._worst = self._worst * (before / after).abs().nan_to_num(1, 1).clamp(max=1)

    def distrust(self, y: Tensor) -> None:
        """Ask for a repeat, if some elements of this state have sunk to their floors."""
        self._doubts = self._doubts | (self._is_free & (self._floor > self.rtol * y.abs()))

    def agree(self, old: Tensor, new: Tensor) -> bool:
        """Whether two solves found the same states, which lie along the last axis."""
        bound = rules.agreement(new.abs(), self._peaks, self._given_rtol, self._share)
        return not _anywhere(~((new - old).abs() <= bound + self._loudest))

    def settle(
        self, solve: Callable[[], _Result], agree: Callable[[_Result, _Result], bool]
    ) -> _Result:
        """Call `solve`, which steps with this tolerance, until that suits the solution."""
        self.lulls = lulls = Lulls(self._width, self._own) if self._minds_lulls else None
        try:
            result = self._settle_floors(solve, agree)
        finally:
            self.lulls = None
        # Results that still differ at that tightness do so for another reason, such as chaos.
        enough = -largest(-lulls.tightness()) if lulls else 1.0
        while self._tightness > enough:
            if not self.tighten():
                raise Stalled(math.nan, self._steps, math.inf, _LINGERS)
            previous, result = result, self._settle_floors(solve, agree)
            self._minds_lulls, enough = False, 1.0 if agree(previous, result) else enough
        return result

    def tighten(self) -> bool:
        """Lower the whole tolerance, and say whether rounding has left room for that."""
        if self.rtol <= 2 * (epsilon := torch.finfo(self._peaks.dtype).eps):
            return False
        self.rtol = max(self.rtol * rules.TIGHTER, epsilon)
        self._tightness = self.rtol / self._given_rtol
        return True

    def _settle_floors(
        self, solve: Callable[[], _Result], agree: Callable[[_Result, _Result], bool]
    ) -> _Result:
        self.rewind()
        try:
            result = solve()
        except Stalled as stall:  # A wild guess may have let the steps go astray.
            if self._is_plain or not stall.is_wild:
                raise
            self._take_note()
            if not self._correct_guesses():
                raise
            self.rewind()
            result = solve()
        if self._is_plain or not self._has_begun:
            return result
        self._take_note()
        budget, is_confirmed = _STEP_FACTOR * self._steps + _SPARE_STEPS, False
        for _ in range(_SOLVES):
            is_loose = self._correct_guesses()
            if not is_loose and (is_confirmed or not _anywhere(self._doubts)):
                return result
            deeper = rules.DEEPER * self.depth * self.depth
            self.depth = torch.where(
                self._doubts, torch.ones_like(self._peaks) * deeper, self.depth
            )
            self._budget, self._has_begun = budget, False
            previous, result = result, solve()
            self._take_note()
            self._budget, is_confirmed = math.inf, not is_loose and agree(previous, result)
        reason = (
            "part of the solution sinks so far below its earlier size that no repeat with a "
            "smaller absolute tolerance settled the result."
        )
        raise Stalled(math.nan, self._steps, math.inf, reason)

    def _guess(self, size: Tensor, change: Tensor) -> None:
        """An element at rest at zero borrows the size of the largest in its row."""
        column = torch.arange(len(size), device=size.device) % self._width
        self._is_derivative = column >= self._own
        self._is_free = self._is_derivative | (self._atol is None)
        self._given = torch.zeros(len(size), dtype=size.dtype, device=size.device)
        if isinstance(self._atol, Tensor) and self._own:
            self._given = self._atol.to(size.device, size.dtype)[column.clamp(max=self._own - 1)]
        elif isinstance(self._atol, float):
            self._given = self._given + self._atol
        rows = size.view(-1, self._width)
        top = rows.amax(-1, keepdim=True)
        top = torch.where(top > 0, top, 1).expand_as(rows).flatten()
        # One that sets out at once needs no loan: its first step has a size.
        sets_out = (change > torch.finfo(size.dtype).eps ** 2 * top) & ~self._is_derivative
        guesses = torch.where(size > 0, 0, torch.where(sets_out, change.minimum(top) / 1000, top))
        if self.is_rms:
            guesses = torch.where((pooled := self._pooled(size)) > 0, pooled, top)
        self._guesses = self._first_guesses = guesses
        self._extent = (100 * change).minimum(top)  # Roughly how large each element will become.
        self._is_eased = self._is_corrected = guesses < 0
        self._has_guessed = True

    def _set_floor(self) -> None:
        floor = self._peaks.maximum(self._guesses) * (self._share * self._tightness * self.depth)
        if self._atol is not None:
            floor = torch.where(self._is_free, floor, self._given)
        self._floor = floor.maximum(self._noise).clamp(min=1024 * torch.finfo(floor.dtype).tiny)

    def _take_note(self) -> None:
        if not self._pending:
            return
        self._noted = [self._peaks, *(size for _, size in self._pending)]
        errors, sizes = (torch.stack(rows) for rows in zip(*self._pending, strict=True))
        errors, self._pending = errors.abs(), []
        self._steps += len(errors)
        self._errors = self._errors.maximum(errors.amax(0))
        if not self.is_rms:
            # Growth keeps an error's share of its element. Before the peak, a floor is no larger.
            has_sunk = self._is_free & (sizes < self._peaks) & (self._guesses <= self._peaks)
            shares = torch.where(has_sunk & (errors > self._noise), errors / sizes, 0)
            worst = shares.nan_to_num(0, 0).cummax(0).values.maximum(self._worst)
            self._doubts = self._doubts | rules.is_amplified(worst, sizes, self.allowed(sizes)).any(
                0
            )
            self._worst = worst[-1]
        self._peaks = self._peaks.maximum(sizes.amax(0))
        self._noise = self._noise * _FADING ** len(errors)
        self._set_floor()

    def _correct_guesses(self) -> bool:
        """Lower those that let through errors too large for the sizes that were reached."""
        peaks = self._extent = self._peaks
        shared = self._pooled(peaks * (self._first_guesses > 0))
        if self.variables is not None:  # A gradient times its variable has the units of the loss.
            shared = shared.fmin(self._pooled(peaks * self.variables) / self.variables)
        sizes = peaks.maximum(shared)
        errors = self._errors.minimum(self._share * self._guesses)
        is_loose = rules.is_loose(errors, sizes, self.accuracy) & (errors > self._loudest)
        is_loose = is_loose & self._is_free & ~self._is_eased
        self._guesses = torch.where(is_loose, sizes, self._guesses)
        self._is_corrected = self._is_corrected | is_loose
        return _anywhere(is_loose)

    def _pooled(self, sizes: Tensor) -> Tensor:
        """Give the elements of each tensor that shares one size the largest."""
        parts = [
            part.amax(-1, keepdim=True).expand_as(part)
            if self.is_rms or part.shape[-1] > _FEW
            else part
            for part in sizes.view(-1, self._width).split(self._parts, -1)
        ]
        return torch.cat(parts, -1).flatten()

    def at_rest(self, change: Tensor, size: Tensor) -> Tensor:
        """Mark the elements that change too little for their errors to limit a step."""
        return self._pooled(change) <= min(math.sqrt(self.accuracy), 1e-3) * self._pooled(size)


def largest(tensor: Tensor) -> float:
    """Return the largest element. Under `vmap` that is of all entries, so they share steps."""
    if transforms.is_wrapped(tensor):
        *_, tensor = transforms.layers(tensor)
    return (tensor.max() if tensor.ndim else tensor).item()


def _anywhere(mask: Tensor) -> bool:
    return bool(largest(mask))
