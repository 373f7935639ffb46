"""A record of one call of a user's function, against which a later call is checked.

Between a solve and its backward pass, a loop may have moved on. If the function's variables now
name other tensors, the record says which of the old ones each stands for. Any other change raises.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nthgrad._core.private import internals, transforms
from nthgrad._implicit.calculus import is_continuous
from nthgrad._implicit.function import Function
from nthgrad._implicit.trace import Trace, difference, exceeds_rounding
from nthgrad._implicit.watch import Hooks, Use
from nthgrad._solvers.vectors import probe

_NUDGE = 1e-3

Locate = Callable[[Use], int | None]  # Gives a tensor's place among the function's, if it has one.


class Changed(Exception):
    """The function does not do what it did. Says how it differs."""


class Point(NamedTuple):
    """Where the function was called, in plain tensors."""

    arguments: Sequence[Tensor]
    tensors: Sequence[Tensor]


class _Slot(NamedTuple):
    """A use of an outside tensor, without the tensor."""

    operation: str
    shape: torch.Size  # Not the dtype: `functional_call` may have lent another.
    place: int | None


class Record:
    """The steps and the result of `function` at `point`. Use it below every transform."""

    def __init__(
        self, function: Function, point: Point, locate: Locate, with_decisions: bool, trace: Trace
    ) -> None:
        self._function, self._point, self._with_decisions = function, point, with_decisions
        uses, result = self._call(point, locate, trace)
        self._slots = [_Slot(use.operation, use.tensor.shape, place) for use, place in uses]
        self._steps = trace.behind(result, with_decisions)
        leaves = transforms.flatten(result)[0]
        # The stand-ins are plain, so a derivative can only have come by a way around them.
        with internals.nested_forward_mode():
            self.has_hidden_tensor = any(map(_carries_derivative, leaves))
        self._results = [] if self.has_hidden_tensor else [*map(_as_plain, leaves)]

    def replay(self, by_identity: Locate, trace: Trace) -> list[tuple[Tensor, int]]:
        """Call again and compare. Returns each captured tensor in use now, with its place."""
        locate = functools.partial(self._by_position, by_identity)
        uses = None
        with contextlib.suppress(_Misplaced):
            uses, result = self._call(self._point, locate, trace)
        # Other steps are harmless if the result is the same, as with logging.
        if uses is None or len(uses) != len(self._slots):
            locate = functools.partial(by_identity)
            uses, result = self._call(self._point, locate, trace)
        if found := difference(self._steps, trace.behind(result, self._with_decisions)):
            raise Changed(found)
        self._require_results(result, locate)
        return [(use.tensor, place) for use, place in uses if place is not None]

    def _by_position(self, by_identity: Locate, use: Use) -> int | None:
        slots = self._slots[use.position : use.position + 1]
        if not slots or slots[0][:2] != (use.operation, use.tensor.shape):
            raise _Misplaced
        # A Function's `backward` would get the tensor itself, and not the stand-in.
        if transforms.inside_custom_forward() and slots[0].place != by_identity(use):
            raise Changed("an autograd.Function in it gets other tensors")
        return slots[0].place

    def _require_results(self, result: Any, locate: Locate) -> None:
        """Catch what the steps do not show, such as random numbers or an extension's work."""
        new = [*map(_as_plain, transforms.flatten(result)[0])]
        if [t.shape for t in new] != [t.shape for t in self._results]:
            raise Changed("its result has another shape")
        pairs = zip(self._results, new, strict=True)
        if all(torch.equal(*pair) or not exceeds_rounding(*pair).any() for pair in pairs):
            return
        # At a root the result is all rounding error, so a step away from it gives the scale.
        nudged = [
            x + _NUDGE * (1 + x.abs()) * probe(x.shape, x) if is_continuous(x) else x
            for x in self._point.arguments
        ]
        try:
            away = transforms.flatten(self._call(Point(nudged, self._point.tensors), locate)[1])[0]
        except _Misplaced:
            away = new
        for old, now, far in zip(self._results, new, map(_as_plain, away), strict=True):
            slack = 0.0
            if is_continuous(old):
                scale = (far - now).abs().nan_to_num(0, 0).amax() / _NUDGE
                slack = torch.finfo(old.dtype).eps ** 0.5 * scale.item()
            if exceeds_rounding(old, now, slack).any():
                raise Changed("its value is different")

    def _call(
        self, point: Point, locate: Locate, trace: Trace | None = None
    ) -> tuple[list[tuple[Use, int | None]], Any]:
        """Return each use of an outside tensor with its place, and the result."""
        uses: list[tuple[Use, int | None]] = []

        def stand_in(stand_ins: Sequence[Tensor], use: Use) -> Tensor:
            uses.append((use, locate(use)))
            return choose(*uses[-1], stand_ins)

        def prepare(stand_ins: Sequence[Tensor]) -> Hooks:
            uses.clear()
            return Hooks(functools.partial(stand_in, stand_ins), trace)

        with torch.enable_grad(), internals.nested_forward_mode():
            return uses, self._function.watch(*point, prepare)[1]


class _Misplaced(Exception):
    """This call does not use tensors in the order of the recorded one."""


def choose(use: Use, place: int | None, stand_ins: Sequence[Tensor]) -> Tensor:
    """Return the stand-in at `place`, or else the tensor itself in a form that can be used."""
    if place is not None:
        return stand_ins[place]
    return use.tensor if transforms.active() else transforms.without_gradient_wrappers(use.tensor)


def _carries_derivative(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and transforms.carries_derivative(leaf)


def _as_plain(leaf: Any) -> Tensor:
    return transforms.first_entry(leaf).clone() if isinstance(leaf, Tensor) else torch.tensor(leaf)
