"""A closure that derivatives evaluate all over its domain, not only at one solution.

A function that `vmap` accepts cannot look at its arguments' values, so it runs the same steps
everywhere, and one record describes it. Any other may branch. It is watched at every call of the
solve, and recorded once for each path that it takes.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nthgrad._core import transforms
from nthgrad._implicit.closure import Closure
from nthgrad._implicit.record import Point
from nthgrad._implicit.root import wants_derivatives
from nthgrad._implicit.trace import Step, Trace
from nthgrad._implicit.values import Values, compute

_VARIANTS = 16  # Of a path's numbers, so many are recorded. After that, the 32nd, 64th and so on.


class _Survey:
    """The calls of one solve that differed from those before."""

    def __init__(self, needs_records: bool) -> None:
        self.needs_records = needs_records
        self.points: list[Point] = []
        self._variants: dict[int, set[int]] = collections.defaultdict(set)

    def note(self, trace: Trace, arguments: Sequence[Tensor], tensors: Sequence[Tensor]) -> bool:
        """Keep the call's point if it shows something new. Returns whether its path is new."""
        path, numbers = trace.fingerprints()
        known = self._variants[path]
        if numbers in known:
            return False
        known.add(numbers)
        if self.needs_records and (len(known) <= _VARIANTS or len(known).bit_count() == 1):
            plain = [transforms.first_entry(x).clone() for x in arguments]
            self.points.append(Point(plain, [*map(transforms.first_entry, tensors)]))
        return len(known) == 1


class RoamingClosure(Closure):
    """Call `observe`. Then either `directly`, or `explore` with a task that calls `anywhere`."""

    def __init__(self, caller: str, function: Callable[..., Any], params: Sequence[Any] = ()):
        super().__init__(caller, function, params)
        self.varying_steps: list[Step] = []  # Those seen so far that may depend on the arguments.
        self._may_branch = True
        self._survey: _Survey | None = None  # While exploring.

    def directly(self, *arguments: Tensor) -> Any:
        """Evaluate with its own tensors, for autograd to follow."""
        if self._function.must_be_watched:
            return self.now(arguments, self.tensors)
        return self._function.call(arguments, self._function.tensors)

    def explore(self, task: Callable[[list[Tensor]], Tensor], *observed: Tensor) -> Tensor:
        """Return `task(tensors)`, and record what the function did during it."""
        needs_records = wants_derivatives(observed[0])

        def record_all(points: Sequence[Point]) -> list[Tensor]:
            for point in points:
                self._record(point, with_decisions=True)
            return []

        def attempt() -> Tensor:
            if needs_records:
                self._record_at(observed, with_decisions=True)
            compute(lambda values: self._try_vmap(values, len(observed)), *observed, *self.tensors)
            survey = self._survey = _Survey(needs_records)
            try:
                result = task(self.tensors)
            finally:
                self._survey = None
            if not self._found:
                compute(lambda _: record_all(survey.points), torch.empty(0))
            return result

        return self._until_complete(attempt)

    def anywhere(
        self,
        arguments: Sequence[Tensor],
        tensors: Sequence[Tensor],
        inner: TorchFunctionMode | None = None,
    ) -> Any:
        """Evaluate for the solve or for a derivative. `inner` gets to see each operation."""
        if not (self._may_branch or inner or self._function.must_be_watched) and (
            not self._bindings or self._needs_no_watch(tensors)
        ):
            return self._function.call(arguments, tensors)
        survey = self._survey
        if not (survey and self._may_branch) or transforms.derivatives_are_possible():
            return self.later(arguments, tensors, None, inner)
        result = self.later(arguments, tensors, trace := Trace(), inner)
        if survey.note(trace, arguments, tensors):
            self.varying_steps += trace.steps
        return result

    def _try_vmap(self, values: Values, count: int) -> list[Tensor]:
        """Find out whether the function may branch."""
        if not all(values.sizes):
            return []
        first, trace = values.first(), Trace()

        def call(*arguments: Tensor) -> Tensor:
            self._watch(arguments, first[count:], {}, trace)
            return arguments[0]

        try:
            transforms.map_first_axis(call, *(x.unsqueeze(0) for x in first[:count]))
        except Exception:  # Whatever the reason, watching every call is safe.
            self._may_branch = True
        else:
            self._may_branch = any(_can_hide_a_branch(step.operation) for step in trace.steps)
        self.varying_steps = [trace.steps[index] for index in trace.reached_from(range(count))]
        return []


@functools.cache
def _can_hide_a_branch(operation: str) -> bool:
    """Whether `vmap` accepts an operation that looks at values: a solver, or `bincount`."""
    if operation == compute.__name__:
        return True
    packet = None if operation.startswith("_") else getattr(torch.ops.aten, operation, None)
    overloads = [getattr(packet, name) for name in getattr(packet, "overloads", list)()]
    return any(torch.Tag.dynamic_output_shape in overload.tags for overload in overloads)
