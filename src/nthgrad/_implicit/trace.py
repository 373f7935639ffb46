"""What one call of a user's function did, step by step, and how two such calls differ.

`lambda y: y - 3 * a` leaves four steps: the inputs y and a, `mul` of the second with the constant
3, and `sub` of the first and third. A loop that changes the 3 changes the third step, even at
a = 0, where the value stays the same.
"""

import cmath
import math
import numbers
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nthgrad._core.private import transforms
from nthgrad._implicit import operations

_INPUT, _PART, _UNSEEN = "an input", "a part", "a tensor from elsewhere"
FIRST, OTHERS, TENSORS = 1, 2, 4  # The first argument, the other ones, and the function's tensors.
_PLAIN = (numbers.Number, np.bool_, str, type(None), type(...), torch.dtype, torch.device)


class TraceStep(NamedTuple):
    operation: str
    sources: tuple[int, ...]  # The steps that made its tensors.
    constants: tuple[Any, ...]  # Its other arguments.

    @property
    def is_opaque(self) -> bool:
        """Whether it may depend on more than its sources: an extension's result, or a solver's."""
        return self.operation == _UNSEEN or any(map(callable, self.constants))


class Trace:
    """The steps of a call. Its first steps stand for the tensors `given` to the function."""

    def __init__(self, unsteady: Container[int] = ()) -> None:
        """The tensors with the ids `unsteady` may change, so their values are not kept."""
        self._unsteady = unsteady
        self.steps: list[TraceStep] = []
        self._answers: dict[int, int] = {}  # The truths and integers that steps gave to Python.
        self._makers: dict[int, tuple[int, Tensor]] = {}  # Holding a tensor keeps its id unique.
        self._inputs = 0

    def begin(self, given: Sequence[Tensor]) -> None:
        self.steps = [TraceStep(_INPUT, (), (place,)) for place in range(len(given))]
        self._makers = {id(tensor): (place, tensor) for place, tensor in enumerate(given)}
        self._answers, self._inputs = {}, len(given)

    def add(self, operation: str, arguments: Any, result: Any, written: Sequence[Tensor]) -> None:
        sources: list[int] = []
        constants: list[Any] = []
        self._sort(arguments, sources, constants)
        if operation == "type_as" and not (result.is_floating_point() or result.is_complex()):
            constants.append(result.dtype)  # As if it were `to`.
        index = len(self.steps)
        self.steps.append(TraceStep(operation, tuple(sources), tuple(constants)))
        for tensor in (*written, *map(transforms.base_of, written)):
            self._makers[id(tensor)] = index, tensor
        if isinstance(result, Tensor):
            self._makers[id(result)] = index, result
        elif isinstance(result, int):
            self._answers[index] = result
        elif isinstance(result, (tuple, list)):
            for place, part in enumerate(result):
                if isinstance(part, Tensor):
                    self._makers[id(part)] = len(self.steps), part
                    self.steps.append(TraceStep(_PART, (index,), (place,)))

    def fingerprints(self) -> tuple[int, int]:
        """Hash the path that the call took through the code, and the numbers that it used."""
        truths = [answer for answer in self._answers.values() if isinstance(answer, bool)]
        path = *(step[:2] for step in self.steps), *truths
        constants = (_hashable(c) for step in self.steps[self._inputs :] for c in step.constants)
        return hash(path), hash((*constants, *self._answers.values()))

    def reached_from(self, starts: Iterable[int]) -> set[int]:
        """Return these steps, and all that depend on them."""
        reached = set(starts)
        for index, step in enumerate(self.steps):
            if not reached.isdisjoint(step.sources):
                reached.add(index)
        return reached

    def varying(self, count: int) -> list[TraceStep]:
        """Return the steps that may depend on the first `count` inputs."""
        starts = [*range(count), *self._unseen()]
        return [self.steps[index] for index in self.reached_from(starts)]

    def dependence(self, count: int) -> set[tuple[str, tuple[Any, ...], int]]:
        """Return each operation, its named options, and the flags of the values that reach it.

        The first `count` inputs are the arguments.
        """
        flags = [FIRST, *[OTHERS] * (count - 1), *[TENSORS] * (self._inputs - count)]
        found = set()
        for operation, sources, constants in self.steps[self._inputs :]:
            own = FIRST | OTHERS if operation == _UNSEEN else 0
            for source in () if operations.ignores_values(operation) else sources:
                own |= flags[source]
            flags.append(own)
            if own and operation != _PART:
                options = tuple(c for c in constants if isinstance(c, str | torch.dtype))
                found.add((operation, options, own))
        return found

    def behind(self, result: Any, with_decisions: bool) -> list[TraceStep]:
        """Return the steps that led to `result`. Logging and counting are not among them.

        Decisions are the steps that told Python something about the inputs, as `x < a` does.
        """
        ends: list[int] = []
        self._sort(result, ends, [])
        varying, needed = self.reached_from(range(self._inputs)), set(ends)
        if with_decisions and self._answers:
            needed |= (self._answers.keys() & varying) - self.reached_from(self._unseen())
        is_past_opaque = False
        for index in reversed(range(self._inputs, len(self.steps))):
            if index in needed or (is_past_opaque and index in varying):
                needed |= {index, *self.steps[index].sources}
                is_past_opaque |= self.steps[index].is_opaque
        kept = {old: new for new, old in enumerate(sorted(needed))}
        return [
            TraceStep(operation, tuple(kept[i] for i in sources), tuple(map(_frozen, constants)))
            for operation, sources, constants in (self.steps[index] for index in kept)
        ]

    def feeds(self, tensor: Tensor, result: Any) -> bool:
        """Whether `result` was computed from `tensor`, as last written."""
        ends: list[int] = []
        self._sort(result, ends, [])
        return id(tensor) in self._makers and not self.reached_from(
            [self._makers[id(tensor)][0]]
        ).isdisjoint(ends)

    def _unseen(self) -> list[int]:
        return [index for index, step in enumerate(self.steps) if step.operation == _UNSEEN]

    def _sort(self, value: Any, sources: list[int], constants: list[Any]) -> None:
        if isinstance(value, Tensor):
            if id(value) not in self._makers:
                self._makers[id(value)] = len(self.steps), value
                self.steps.append(
                    TraceStep(_UNSEEN, (), () if id(value) in self._unsteady else (value,))
                )
            sources.append(self._makers[id(value)][0])
        elif isinstance(value, (tuple, list)):
            for item in value:
                self._sort(item, sources, constants)
        elif isinstance(value, dict):
            self._sort([*value.items()], sources, constants)
        elif isinstance(value, slice):
            self._sort((value.start, value.stop, value.step), sources, constants)
        else:
            constants.append(value)


def _hashable(constant: Any) -> Any:
    if isinstance(constant, np.ndarray):
        return constant.tobytes()
    if isinstance(constant, Tensor):
        is_readable = constant.layout == torch.strided and not transforms.is_wrapped(constant)
        return constant.sum().item() if is_readable else None
    return constant if isinstance(constant, _PLAIN) else type(constant)


def _frozen(constant: Any) -> Any:
    """Return a copy that later changes cannot reach, or just the type of an unknown object."""
    if isinstance(constant, np.ndarray) and constant.dtype.kind in "biufc":
        return torch.from_numpy(constant.copy())
    if isinstance(constant, Tensor):
        core = transforms.unwrapped_to(constant, 0).detach()
        return core.clone() if core.layout == torch.strided else type(core)
    return constant if isinstance(constant, _PLAIN) else type(constant)


def difference(old: Sequence[TraceStep], new: Sequence[TraceStep]) -> str | None:
    """Say how the steps behind two results differ, if they do by more than rounding."""
    for before, after in zip(old, new, strict=False):
        if before.operation != after.operation:
            return f"it has {after.operation} in place of {before.operation}"
        if before.sources != after.sources or len(before.constants) != len(after.constants):
            return f"{after.operation} has other arguments"
        for was, now in zip(before.constants, after.constants, strict=True):
            if _are_same(was, now):
                continue
            if before.operation == _INPUT:
                return "it uses other tensors"
            if isinstance(was, Tensor) or isinstance(now, Tensor):
                return "an array in it has other values"
            return f"an argument of {after.operation} went from {was!r} to {now!r}"
    return None if len(old) == len(new) else "it runs other operations"


def _are_same(old: Any, new: Any) -> bool:
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        return old.shape == new.shape and not exceeds_rounding(old, new).any()
    if isinstance(old, numbers.Complex) and isinstance(new, numbers.Complex):
        was, now = complex(old), complex(new)
        return cmath.isclose(was, now, rel_tol=1e-12) or (cmath.isnan(was) and cmath.isnan(now))
    return type(old) is type(new) and bool(old == new)


def exceeds_rounding(old: Tensor, new: Tensor, slack: Tensor | float = 0.0) -> Tensor:
    """Mark the elements that differ by more than `slack`, and than another order of sums could."""
    differs = (old != new) & ~(old.isnan() & new.isnan())
    if not (old.is_floating_point() or old.is_complex()) or not differs.any():
        return differs
    epsilon, size = torch.finfo(old.dtype).eps, old.abs().nan_to_num(0, 0)
    slack = slack + math.sqrt(epsilon) * size + 100 * epsilon * size.amax()
    return differs & ~((new - old).abs() <= slack)
