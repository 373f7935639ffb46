"""A closure that derivatives evaluate all over its domain, not only at one solution.

A function that `vmap` accepts cannot look at its arguments' values, so it runs the same steps
everywhere, and one record describes it. Any other may branch. It is watched at every call of the
solve, and recorded once for each path that it takes.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor
from torch.overrides import TorchFunctionMode

from nthgrad._core.private import transforms
from nthgrad._implicit import operations
from nthgrad._implicit.closure import Closure
from nthgrad._implicit.record import Point
from nthgrad._implicit.root import wants_derivatives
from nthgrad._implicit.trace import TENSORS, Trace, TraceStep
from nthgrad._implicit.values import compute, examine, examine_first

# If the Python numbers in a branch differ from call to call, this many calls are recorded, and then
# the 32nd, the 64th and so on.
_VARIANTS = 16
_Result = TypeVar("_Result")


class _Survey:
    """The calls of one solve that differed from those before."""

    def __init__(self, needs_records: bool) -> None:
        self.needs_records = needs_records
        self.points: list[Point] = []
        self._variants: dict[int, set[int]] = collections.defaultdict(set)

    def is_new(self, trace: Trace) -> bool:
        """Count a call, and say whether it is worth a record."""
        path, numbers = trace.fingerprints()
        known = self._variants[path]
        if numbers in known:
            return False
        known.add(numbers)
        return len(known) <= _VARIANTS or len(known).bit_count() == 1


class RoamingClosure(Closure):
    """Call `observe`. Then either `directly`, or `explore` with a task that calls `anywhere`."""

    def __init__(self, caller: str, function: Callable[..., Any], params: Sequence[Any] = ()):
        super().__init__(caller, function, params)
        # The operations seen so far that may depend on the arguments.
        self.varying_steps: list[TraceStep] = []
        self.dependence: set[tuple[str, tuple[Any, ...], int]] = set()  # See `Trace.dependence`.
        self.may_branch = True  # Whether another call may run other operations.
        self._survey: _Survey | None = None  # Set only while `explore` runs.

    @property
    def may_have_pulses(self) -> bool:
        """Whether it may be more than a polynomial in its arguments."""
        steps = (name for name, _, flags in self.dependence if flags != TENSORS)
        return self.may_branch or not all(map(operations.is_linear, steps))

    def directly(self, *arguments: Tensor) -> Any:
        """Evaluate with its own tensors, for autograd to follow."""
        if self._function.must_be_watched:
            return self.evaluate(arguments, self.tensors)
        return self._function.call(arguments, self._function.tensors)

    def outline(self, *arguments: Tensor) -> None:
        """Fill in `dependence` from one call, for a caller who does not `explore`."""

        def look(*plain: Tensor) -> None:
            self._watch(plain[:count], plain[count:], {}, trace := Trace(self._notes))
            self.dependence |= trace.dependence(count)

        count = len(arguments)
        examine_first(look, *arguments, *self.tensors)

    def explore(self, task: Callable[[list[Tensor]], _Result], *observed: Tensor) -> _Result:
        """Return `task(tensors)`, and record what the function did during it."""
        needs_records, count = wants_derivatives(observed[0]), len(observed)

        def begin(survey: _Survey, *plain: Tensor) -> None:
            point = Point(plain[:count], plain[count:])
            if needs_records:
                trace = self._record(point, with_decisions=True)
            else:
                self._watch(*point, {}, trace := Trace(self._notes))
            survey.is_new(trace)
            hides = any(_can_hide_a_branch(step.operation) for step in trace.steps)
            self.may_branch = hides or not self._takes_a_batch(point)
            # Through a Python number, any step can depend on the arguments.
            self.varying_steps = [*(trace.steps if self.may_branch else trace.varying(count))]
            self.dependence |= trace.dependence(count)

        def attempt() -> _Result:
            survey = _Survey(needs_records)
            examine_first(functools.partial(begin, survey), *observed, *self.tensors)
            self._survey = survey
            try:
                result = task(self.tensors)
            finally:
                self._survey = None
            if not self._found:
                examine(lambda _: [self._record(point, True) for point in survey.points])
            return result

        return self._until_complete(attempt)

    def anywhere(
        self,
        arguments: Sequence[Tensor],
        tensors: Sequence[Tensor],
        mode: TorchFunctionMode | None = None,
    ) -> Any:
        """Evaluate for the solve or for a derivative. `mode` gets to see each operation."""
        if not (self.may_branch or mode) and self._needs_no_watch(tensors):
            return self._function.call(arguments, tensors)
        survey = self._survey
        if not (survey and self.may_branch) or transforms.derivatives_are_possible():
            return self.elsewhere(arguments, tensors, None, mode)
        result = self.elsewhere(arguments, tensors, trace := Trace(self._notes), mode)
        if survey.is_new(trace):
            self.varying_steps += trace.steps
            self.dependence |= trace.dependence(len(arguments))
            if survey.needs_records:
                plain = [transforms.first_entry(x).clone() for x in arguments]
                survey.points.append(Point(plain, [*map(transforms.first_entry, tensors)]))
        return result

    def _takes_a_batch(self, point: Point) -> bool:
        def call(*arguments: Tensor) -> Tensor:
            self.evaluate(arguments, point.tensors)
            return arguments[0]

        try:
            transforms.map_first_axis(call, *(x.unsqueeze(0) for x in point.arguments))
        except Exception:  # Whatever the reason, watching every call is safe.
            return False
        return True


def _can_hide_a_branch(operation: str) -> bool:
    """Whether `vmap` accepts an operation that looks at values: a solver, or `bincount`."""
    return operation == compute.__name__ or operations.has_tag(operation, "dynamic_output_shape")
