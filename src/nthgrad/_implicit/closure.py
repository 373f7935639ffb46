"""Any callable as a pure function of its arguments and of the tensors that it uses.

Take `rootfinder(lambda y: y * y - a, y0)`. The derivative in `a` needs the function with another
tensor, a *stand-in*, in the place of `a`, and needs it after `rootfinder` has returned. So a solver

1. calls `observe`, which finds `a`;
2. iterates with `evaluate`;
3. calls `remember` at the solution, which keeps a `Record` of what the function did there;
4. in a backward pass, calls `require_unchanged`, which replays the record, and evaluates again.

A *stranger* is a tensor that a later call uses, but `observe` did not find.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, has_torch_function

from nthgrad._core.private import transforms
from nthgrad._core.private.census import Census
from nthgrad._core.randomness import RandomState
from nthgrad._core.undefined import undefined
from nthgrad._implicit import leaks, operations
from nthgrad._implicit.calculus import is_continuous, restricted
from nthgrad._implicit.discovery import discover, hidden_tensor
from nthgrad._implicit.function import KEEPS, Function
from nthgrad._implicit.record import Changed, Locate, Point, Record, choose
from nthgrad._implicit.trace import Trace, difference, exceeds_rounding
from nthgrad._implicit.values import Values, examine, examine_first
from nthgrad._implicit.watch import Hooks, Use
from nthgrad._solvers.arguments import RANDOM
from nthgrad._solvers.vectors import OUTSIDE_DOMAIN

_Result = TypeVar("_Result")
_MOST_RUNS = 4  # The first that ends has met all the tensors on its path, but for rounding.
_NORMAL = "randn", "normal"  # How the names of the operators that draw normal noise start.


class _Binding(NamedTuple):
    """A tensor that the function reaches, and the place of the captured one that it stands for.

    Two variables that have come to name one tensor give it a place for each use, in order.
    """

    tensor: Tensor
    places: Sequence[int]


class _Restart(Exception):
    """A batched tensor has turned up, which cannot be used below its `vmap`."""


class Closure:
    """`function(*arguments, *params)`, with the tensors in `params` and those that it captures."""

    def __init__(self, caller: str, function: Callable[..., Any], params: Sequence[Any] = ()):
        self.caller = caller
        self._function = Function(function, params)
        self._bindings: dict[int, _Binding] = {}  # By the id of their tensor, like the next two.
        # Tensors that the function only writes to, such as counters.
        self._notes: dict[int, Tensor] = {}
        # Tensors that turn up in a new branch. None once the solver has returned, when it is too
        # late to add any.
        self._found: dict[int, Tensor] | None = None
        # The uses (operation, position) at which each call makes a tensor unseen, as `from_numpy`
        # does.
        self._fresh: set[tuple[str, int]] = set()
        self._records: list[Record] = []
        self._may_be_random = False

    @property
    def tensors(self) -> list[Tensor]:
        return [*self._function.tensors]

    @property
    def exports(self) -> bool:
        """Whether the function has taken numbers out of a tensor, and so may leave autograd."""
        return self._function.exports

    def refuse_randomness(self, *arguments: Tensor) -> None:
        """Raise if each call draws new random numbers that can change its result.

        Two calls with light dropout agree by chance. So only normal noise, which shows in every
        call unless it is scaled to nothing, is judged by the values.
        """

        def is_random(*plain: Tensor) -> bool:
            point = plain[: len(arguments)], plain[len(arguments) :]
            first = leaks.joined(self.evaluate(*point))
            state = RandomState([plain, *self._function.generators])
            with Census() as census:
                second = leaks.joined(self.evaluate(*point))
            if state.has_moved() and not all(name.startswith(_NORMAL) for name in census.draws):
                return True
            return bool(exceeds_rounding(first, second).any())

        if self._may_be_random and examine_first(is_random, *arguments, *self.tensors):
            raise ValueError(f"{self.caller}: {RANDOM}")

    def is_analytic(self, arguments: Sequence[Tensor], tensors: Sequence[Tensor]) -> bool:
        """Whether it is smooth and no polynomial, so that only underflow can make it level."""
        result = self._watch(arguments, tensors, {}, trace := Trace(self._notes))
        steps = [step for step in trace.behind(result, True) if step.sources]
        is_smooth = all(operations.is_smooth(step.operation, step.constants) for step in steps)
        return is_smooth and not all(operations.is_linear(step.operation) for step in steps)

    def observe(self, *arguments: Tensor) -> Any:
        """Find the tensors that the function uses at these arguments. Returns its result."""
        state = RandomState(arguments)
        result, notes = discover(self.caller, self._function, arguments)
        self._may_be_random = state.has_moved() or bool(self._function.generators)
        self._notes = {id(tensor): tensor for tensor in notes}
        captured = [*enumerate(self.tensors)][self._function.param_count :]
        self._bindings = {id(tensor): _Binding(tensor, [place]) for place, tensor in captured}
        return result

    def evaluate(self, arguments: Sequence[Tensor], tensors: Sequence[Tensor]) -> Any:
        """Evaluate with stand-ins. A tensor that was not observed stays as it is."""
        if self._needs_no_watch(tensors):
            return self._function.call(arguments, tensors)
        return self._watch(arguments, tensors, {})

    def remember(self, *arguments: Tensor) -> None:
        """Record the function at these arguments. If it takes a new branch, `tensors` grows."""

        def record(*plain: Tensor) -> None:
            self._record(Point(plain[: len(arguments)], plain[len(arguments) :]), False)

        self._until_complete(lambda: examine_first(record, *arguments, *self.tensors))

    def leak_guard(self, *arguments: Tensor, through: Callable[..., Tensor] | None = None) -> Any:
        """Return a zero to add to a result. Its derivative raises in each tensor that leaks here.

        `through(*arguments, *tensors)` is what matters of the function, if not all of it does.
        """
        if not self.exports or has_torch_function(arguments):  # An enclosing solver looks itself.
            return 0.0
        tensors, count = self.tensors, len(arguments)
        free = [i for i, tensor in enumerate(tensors) if leaks.may_matter(tensor)]

        def whole(*given: Tensor) -> Tensor:
            return leaks.joined(self.evaluate(given[:count], given[count:]))

        def look(*given: Tensor) -> list[int]:
            if not self._uses_exports(given[:count], given[count:], free):
                return []
            in_one = functools.partial(restricted, through or whole, given)
            return [i for i in free if leaks.leaks(in_one([count + i]), given[count + i])]

        message = f"{self.caller}: fcn's slope in one of its tensors {leaks.REMEDY}"
        places = free and examine_first(look, *arguments, *tensors)
        return sum((undefined(tensors[i], None, 1, message).sum().real for i in places or ()), 0.0)

    def _uses_exports(
        self, arguments: Sequence[Tensor], tensors: Sequence[Tensor], free: Sequence[int]
    ) -> bool:
        """Whether numbers that left these tensors come back into the result, unlike a log's."""
        moved = [leaks.nudged(tensor) if i in free else tensor for i, tensor in enumerate(tensors)]
        calls = []
        for own in (tensors, moved):
            with contextlib.suppress(*OUTSIDE_DOMAIN):
                result = self._watch(arguments, own, {}, trace := Trace(self._notes))
                calls.append(trace.behind(result, with_decisions=False))
        if len(calls) < 2 or difference(*calls):
            return True
        return any(step.sources and operations.copies_values(step.operation) for step in calls[0])

    def require_unchanged(self) -> None:
        """Replay the records, and learn from them which tensors the variables name by now."""

        def replay(_: Values) -> None:
            try:
                uses = [
                    record.replay(self._locator({}), Trace(self._notes)) for record in self._records
                ]
                self._bindings = _bindings_from(uses)
            except Changed as change:
                raise self._changed(str(change)) from None
            except (RuntimeError, LookupError, NameError, TypeError, ValueError) as error:
                raise self._changed(f"it now raises {type(error).__name__}") from error

        if self._records and self._found is None:  # Nothing changes before the solver returns.
            examine(replay)

    def elsewhere(
        self,
        arguments: Sequence[Tensor],
        tensors: Sequence[Tensor],
        trace: Trace | None = None,
        mode: TorchFunctionMode | None = None,
    ) -> Any:
        """Evaluate away from the recorded points, where a tensor that is not known may turn up."""
        strangers: dict[int, Use] = {}
        try:
            return self._watch(arguments, tensors, strangers, trace, mode)
        # An unknown tensor that `torch.func` has wrapped makes PyTorch raise here, since solvers
        # run outside the transform. It must still be noted, so that the next try gives it a stand-
        # in.
        finally:
            if not self._fresh.issuperset(use[1:] for use in strangers.values()):
                self._meet(strangers, arguments, tensors, mode)

    def _changed(self, what: str) -> RuntimeError:
        return RuntimeError(
            f"{self.caller}: the function has changed since it was solved ({what}), so its "
            "derivative would be wrong. Pass what changes, such as a loop variable, in params or "
            "bind it with functools.partial, and keep the function free of randomness."
        )

    def _needs_no_watch(self, tensors: Sequence[Tensor]) -> bool:
        """Whether it captures nothing, or else only values matter and it has those of `tensors`."""
        if self._function.must_be_watched or not self._bindings:
            return not self._function.must_be_watched
        if torch.is_grad_enabled():
            return False
        if transforms.active() or transforms.tangents_flow() or has_torch_function(tensors):
            return False
        return all(
            own.layout == torch.strided
            and not transforms.is_wrapped(own)
            and len(places) == 1
            and tensors[places[0]].is_set_to(own)
            for own, places in self._bindings.values()
        )

    def _locator(
        self, strangers: dict[int, Use], seen: collections.Counter[int] | None = None
    ) -> Locate:
        """Return a way to find each tensor's place in one call, noting those that have none."""
        seen = collections.Counter() if seen is None else seen
        level = transforms.current_level()

        def locate(use: Use) -> int | None:
            key = id(use.tensor)
            if binding := self._bindings.get(key):
                seen[key] += 1
                return binding.places[(seen[key] - 1) % len(binding.places)]
            is_inner = level < transforms.level_of(use.tensor) <= transforms.current_level()
            if not (is_inner or key in self._notes or key in (self._found or ())):
                strangers.setdefault(key, use)
            return None

        return locate

    def _watch(
        self,
        arguments: Sequence[Tensor],
        tensors: Sequence[Tensor],
        strangers: dict[int, Use],
        trace: Trace | None = None,
        mode: TorchFunctionMode | None = None,
    ) -> Any:
        seen: collections.Counter[int] = collections.Counter()

        def note_write(target: Tensor) -> None:
            if strangers.pop(id(target), None):
                self._notes[id(target)] = target

        def prepare(stand_ins: Sequence[Tensor]) -> Hooks:
            seen.clear()
            locate = self._locator(strangers, seen)
            return Hooks(lambda use: choose(use, locate(use), stand_ins), trace, note_write, mode)

        result = self._function.watch(arguments, tensors, prepare)[1]
        if any(len(self._bindings[key].places) not in (1, count) for key, count in seen.items()):
            raise self._changed("two of its variables now name one tensor")
        return result

    def _meet(
        self,
        strangers: dict[int, Use],
        arguments: Sequence[Tensor],
        tensors: Sequence[Tensor],
        mode: TorchFunctionMode | None = None,
    ) -> None:
        """Call again, to tell captured tensors from those that are new at each call."""
        again: dict[int, Use] = {}
        with contextlib.suppress(RuntimeError):
            self._watch(arguments, tensors, again, None, mode)
        lasting = {key: use.tensor for key, use in strangers.items() if key in again}
        self._fresh |= {use[1:] for key, use in strangers.items() if key not in again}
        if self._found is not None:
            self._found |= lasting
            cores = map(transforms.without_gradient_wrappers, lasting.values())
            if any(map(transforms.is_wrapped, cores)):
                raise _Restart
        elif any(map(is_continuous, lasting.values())):
            raise RuntimeError(
                f"{self.caller}: a derivative reached a branch of the function that uses a tensor "
                "which the value did not use. Pass that tensor in params."
            )

    def _until_complete(self, task: Callable[[], _Result]) -> _Result:
        """Run `task` again for as long as it finds tensors that were not known."""
        finished = 0
        while True:
            found: dict[int, Tensor] = {}
            self._records, self._found = [], found
            try:
                result = task()
                if not found:
                    return result
                finished += 1
            except (RuntimeError, _Restart):
                if not found:
                    raise
            finally:
                self._found = None
            if finished > _MOST_RUNS:
                raise RuntimeError(f"{self.caller}: each solve finds new tensors, as if {KEEPS}")
            for key, tensor in found.items():
                self._bindings[key] = _Binding(tensor, [self._function.capture(tensor)])

    def _record(self, point: Point, with_decisions: bool) -> Trace:
        """For use below every transform."""
        strangers: dict[int, Use] = {}
        trace = Trace(self._notes)
        try:
            record = Record(self._function, point, self._locator(strangers), with_decisions, trace)
        except RuntimeError as error:
            # PyTorch's words for a transform's tensor that is used below the transform.
            if not any(word in str(error) for word in ("escaped", "INTERNAL ASSERT")):
                raise
            raise hidden_tensor(self.caller) from error
        finally:
            if strangers:
                self._meet(strangers, *point)
        if record.has_hidden_tensor:
            raise hidden_tensor(self.caller)
        self._records.append(record)
        return trace


def _bindings_from(replays: Iterable[Sequence[tuple[Tensor, int]]]) -> dict[int, _Binding]:
    bindings: dict[int, _Binding] = {}
    for uses in replays:
        tensors, places = {id(tensor): tensor for tensor, _ in uses}, collections.defaultdict(list)
        for tensor, place in uses:
            places[id(tensor)].append(place)
        for key, order in places.items():
            order = order if len(set(order)) > 1 else order[:1]
            if bindings.setdefault(key, _Binding(tensors[key], order)).places != order:
                raise Changed("two of its variables now name one tensor")
    return bindings
