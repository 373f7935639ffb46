"""The one call of a user's function, on jets.

Each Python call that meets a jet is *lowered*: it runs on hollow tensors, which report ATen's
operators to `Operators`. Calls that are more than their operators are taken whole.

Where a jet cannot follow, the walk *gives up*, and hands over to nested autograd. The function
notices nothing.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.private import entrances, internals, lowering, observing, transforms
from nthgrad._taylor import calls
from nthgrad._taylor.carried import Carried, found_in, replaced, value_held
from nthgrad._taylor.chains import layers
from nthgrad._taylor.handover import Handover
from nthgrad._taylor.jet import GIVEN_UP, Jet, Unfollowable, value_of
from nthgrad._taylor.memory import Place
from nthgrad._taylor.operators import Operators
from nthgrad._taylor.tape import Tape, lost


class Walk(lowering.Lowering):
    def __init__(self, count: int, looks_aside: bool = False) -> None:
        """`count` is the number of points that must stay separate. See also `Lengths`."""
        super().__init__()
        entrances.install()
        self.operators = Operators(self, count, looks_aside)
        self.tape = Tape(self.operators.buffers, self.operators.detached)
        self.surroundings, self.is_recording = lowering.Surroundings(), torch.is_grad_enabled()
        self.carried: list[weakref.ref[Carried]] = []
        self.nesting: Handover | None = None  # Once it has given up.
        self._enclosing, self._chain = lowering.under_way(), layers.Pending(self.is_recording)
        self._marks: list[int] = []  # For each lowered call, the effects before it.
        self._jets: tuple[Jet, ...] = ()
        self._thread = threading.get_ident()
        self.lowered: object = None  # The latest such call's function.
        self.is_over = self._is_lowering = self._is_in_step = False
        self._failure: Exception | None = None  # In case the function catches it.

    def run(self, function: Callable[..., Tensor], *jets: Jet) -> Tensor:
        """Return the function's own result. `close` must follow."""
        self._jets = jets
        places = [self.operators.fresh(x, x.shape[-1] if x.ndim else 1) for x in jets]
        for place in places:
            self.tape.number(place)
        given = [Carried.of(place, self) for place in places]
        with torch.enable_grad(), self:  # So that the function's own `no_grad` shows.
            try:
                result = function(*given)
            finally:
                self._settle()
                self.is_over = True
        if self._failure:
            raise self._failure
        if not self.nesting and not self.operators.detached.are_intact():
            raise lost("writes to a detached tensor")
        if self.operators.buffers:
            self.tape.require_intact([] if isinstance(result, Carried) else [result])
        return result

    def close(self) -> None:
        self.operators.buffers.finish()
        self.tape.clear()
        if self.nesting:
            self.nesting.close()
        self.nesting, self._jets = None, ()

    def again(self, result: Tensor) -> Callable[..., Tensor]:
        """Return the function that has been walked, without its side effects."""
        self.tape.require_intact()
        code = self.tape.code(result)
        return lambda *given: self.tape.value(code, given)

    def give_up(self, cause: str | Exception) -> None:
        if self.nesting:
            return
        if self._is_in_step:  # The whole step will be done again.
            self._failure = Unfollowable(cause) if isinstance(cause, str) else cause
            raise self._failure
        if self._marks and self._marks[-1] == self.operators.effects:  # And so will the call.
            raise Unfollowable(cause) if isinstance(cause, str) else cause
        is_stated = isinstance(cause, (str, Unfollowable))
        reason = f"{cause}" if is_stated else f"it raised {cause!r}"
        with self._fatal():
            if isinstance(cause, torch.OutOfMemoryError):
                raise cause
            if transforms.inside_custom_forward() or not self.surroundings.can_be_regained():
                raise lost("uses its argument inside a transform or an autograd Function")
            for walk in self._enclosing:
                walk.give_up("it calls Taylor mode on a function that needs it")
            with self._unwatched(), self.surroundings.regained():
                self.tape.require_intact()
                buffers = self.operators.buffers.restore()
                self.nesting = Handover(self, [jet.value for jet in self._jets], reason)
                self.surroundings.deepen()
                self.is_recording, self._chain = True, layers.Pending(True)
                self.nesting.replay(buffers)

    @contextlib.contextmanager
    def _fatal(self) -> Iterator[None]:
        try:
            yield
        except Exception as failure:
            self._failure = failure
            raise

    def step(
        self, function: Any, args: Any, kwargs: Any, is_on: bool, follow: Callable[[], Any]
    ) -> Any:
        """Return `follow()`, which does to jets what `function` does to tensors, or `GIVEN_UP`."""
        if self._is_in_step:
            with self._fatal():
                return follow()
        if (results := self._attempt(follow)) is not GIVEN_UP:
            coded = replaced((args, kwargs), Tensor, self.tape.code)
            self.tape.add(function, coded, is_on, found_in(results, (Place, Tensor)))
        return results

    def _attempt(self, follow: Callable[[], Any]) -> Any:
        if self._failure:
            raise self._failure
        self._is_in_step = True
        try:
            results = follow()
        except Exception as failure:  # An error of the function's own will come again.
            self._failure = failure
        finally:
            self._is_in_step = False
        if not self._failure:
            return results
        cause, self._failure = self._failure, None
        self.give_up(cause)
        return GIVEN_UP

    def before_writing(self, targets: list[Tensor]) -> None:
        """These are ordinary tensors, and will stay so."""
        if self.nesting or self._is_in_step or not targets:
            return
        if any(map(self.operators.detached.holds, targets)):
            self.give_up("it writes to a detached alias")
            return
        self.operators.effects += 1
        if constants := self.tape.sharing(targets):
            with self._unwatched(), self.surroundings.regained():
                for constant in constants:
                    constant.copy()

    def admit(self, what: str, given: Any, is_followable: bool) -> Any:
        if self.is_over or self._is_in_step:
            return given
        if not is_followable:
            if any(each.walk is self for each in found_in(given, Carried)):
                self.give_up(f"it calls {what}")
        elif self.operators.buffers or not self.surroundings.is_plain:
            self.give_up(f"it calls {what} under a transform, or after writing into a buffer")
        return replaced(given, Tensor, self.nesting.ordinary) if self.nesting else given

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(func, args, kwargs or {})

    def _refuse_thread(self) -> None:
        """A walk has one state, and only plain autograd works across threads."""
        if not (self.is_over or (self.nesting and self.surroundings.is_plain)):
            with self._fatal():
                raise lost("uses its argument in another thread")

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            self._refuse_thread()
        if self.nesting and not self.is_over:
            return self.nesting.call(func, args, kwargs)
        if func in calls.METADATA and isinstance(args[0], Carried):
            with observing.without_function_modes():
                return func(*args, **kwargs)
        if self.is_over:
            args, kwargs = replaced((args, kwargs), Carried, value_held)
            return func(*args, **kwargs)
        if func in layers.CALLS and self._is_simple(args):
            if layers.leaves_alone(func, kwargs):
                return args[0]
            if place := self._chained(func, args, kwargs):
                return Carried.of(place, self, args[0])
        elif func in calls.RESHAPES and not kwargs and self._is_simple(args):
            self._settle()
            source = args[0].held
            if not self.nesting and (place := source.reshaped(func, args[1:], self.is_recording)):
                if not self._is_in_step:
                    self.tape.add_call(func, source, args[1:], kwargs, place)
                return Carried.of(place, self)
        return (self.nesting.call if self.nesting else self._call)(func, args, kwargs)

    def _chained(self, func: Any, args: Any, kwargs: Any) -> Place | None:
        source = args[0].held
        if not self._chain.ends_in(source):
            self._settle()
        run, given = self.operators.run_of(source), (args[1:], kwargs)
        if self.nesting or not (found := self._chain.extend(func, source, run, given)):
            return None
        place, weights, are_copies = found
        if not self._is_in_step:
            others = weights if are_copies else [*map(self.tape.code, weights)]
            self.tape.add_call(func, source, others or args[1:], kwargs, place)
        if not are_copies:
            self._run_chain(torch.set_grad_enabled(self.is_recording))
        return None if self.nesting else place

    def _is_simple(self, args: Any) -> bool:
        """Whether the first argument is the only jet, and nothing would change the call."""
        return (
            bool(args)
            and type(args[0]) is Carried
            and args[0].walk is self
            and type(args[0].held) is Place
            and Carried not in map(type, args[1:])
            and torch.is_grad_enabled()
            and not (self.operators.buffers or transforms.inside_custom_forward())
            and self.surroundings.is_plain
            and not internals.anything_intercepts()
            and not transforms.tangents_flow()
        )

    def _settle(self) -> None:
        """Run the chain, in the surroundings that its calls had."""
        if self._chain:
            self._run_chain(self.surroundings.restored(self.is_recording))

    def _run_chain(self, block: contextlib.AbstractContextManager[None]) -> None:
        try:
            with block:
                self._chain.run()
        except Exception as failure:
            self.give_up(failure)

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        tensors, buffers = found_in((args, kwargs), Tensor), self.operators.buffers
        carried = [each for each in tensors if isinstance(each, Carried)]
        if stale := [each for each in carried if each.walk is not self]:
            if all(each.walk.is_over for each in stale):
                given = replaced(
                    (args, kwargs), Carried, lambda t: t if t.walk is self else value_held(t)
                )
                return self._call(func, *given)
            self.give_up("it uses a tensor from an enclosing call of Taylor mode")
        if buffers and not self.surroundings.are_current():
            self.give_up("it writes into a buffer, and then starts a transform")
        if carried or (buffers and any(map(buffers.holds, tensors))):
            self._settle()
            result = GIVEN_UP if self.nesting else self._on_jets(func, args, kwargs, tensors)
        elif not self.surroundings.are_current() and calls.hides_jets(func, tensors):
            self.give_up(f"it calls {func} inside its own vmap")
            result = GIVEN_UP
        else:
            result = self._on_constants(func, args, kwargs, tensors)
        return (
            self.nesting.call(func, args, kwargs) if self.nesting and result is GIVEN_UP else result
        )

    def _on_constants(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        self.before_writing(calls.changed_by(func, args, kwargs, tensors))
        if self.nesting:
            return GIVEN_UP
        result, detached = func(*args, **kwargs), self.operators.detached
        if detached and not self._is_in_step and any(map(detached.holds, tensors)):
            views = found_in(result, Tensor)
            if any(detached.follow(view) for view in views if view is not tensors[0]):
                coded = replaced((args, kwargs), Tensor, self.tape.code_of_alias)
                self.tape.add(func, coded, False, views)
        return result

    def _on_jets(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        is_current = self.surroundings.are_current()
        if transforms.inside_custom_forward():
            self.give_up("it calls an autograd Function unseen")
        if take := calls.taken_whole(func):
            if is_current:
                return take(self, func, args, kwargs)
            self.give_up(f"it calls {func} inside a transform")
            return GIVEN_UP
        if not is_current:  # The operators arrive from below the function's own transform.
            with observing.without_function_modes():
                return func(*args, **kwargs)
        return self._lowered(func, args, kwargs, tensors)

    def _lowered(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        """If the call fails before it has any effect, it is undone, to be done again."""
        effects, length = self.operators.effects, len(self.tape)
        self._marks.append(effects)
        self.lowered = func
        try:
            with self._lowering(True), self.surroundings.set_aside():
                hollow = {id(each): self.operators.hollow(each) for each in tensors}
                given = replaced((args, kwargs), Tensor, lambda tensor: hollow[id(tensor)])
                return replaced(func(*given[0], **given[1]), Carried, _unwrapped)
        except Exception as failure:  # Hollow tensors fail in many ways.
            if self._failure or self.operators.effects != effects:
                self._failure = self._failure or failure
                raise
            cause = failure
        finally:
            self._marks.pop()
        self.tape.rewind(length)
        self.give_up(cause)
        return GIVEN_UP

    def before_buffering(self, targets: list[Tensor]) -> None:
        """Inside a lowered call, autograd does not see a plain tensor's views being taken."""
        if self._marks and self._is_lowering and targets:
            self.give_up("one of its operators fills a tensor of its own")
            with self._fatal():
                raise lost("fills a tensor inside an operator, after a random draw")

    def dispatch(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if self.is_over:
            args, kwargs = replaced((args, kwargs), Carried, value_held)
            return operator(*args, **kwargs)
        self._settle()
        if self._is_lowering:
            return self.operators.run(operator, args, kwargs)
        # TorchScript, an extension or the function's own transform has made this call.
        with self._fatal():
            if not self.surroundings.is_plain or transforms.inside_custom_forward():
                raise lost(f"reaches {operator} inside a transform or an autograd Function")
        if self.operators.buffers or lowering.schema_of(operator).written:
            self._before_unseen_write(operator, args, kwargs)
        with self._lowering(True), self.surroundings.outside_inner_transforms():
            result = self.operators.run(operator, args, kwargs)
        # Autograd, which lies above this call, would overwrite the history of an ordinary tensor.
        has_jets = any(isinstance(t.held, Place) for t in found_in((args, kwargs), Carried))
        if not has_jets or calls.makes_buffers(operator):
            return result
        return replaced(result, Carried, _unwrapped)

    def _before_unseen_write(self, operator: Any, args: Any, kwargs: Any) -> None:
        targets = observing.written_by(operator, args, kwargs)
        buffers = [t for t in targets if t.is_floating_point() or t.is_complex()]
        buffers = [t for t in buffers if not isinstance(getattr(t, "held", t), Place)]
        if not torch.is_grad_enabled():
            buffers = []
        if buffers or self.operators.buffers:
            self.give_up(f"it reaches a buffer unseen, by {operator}")
        with self._fatal(), observing.without_function_modes():
            is_tracked = any(t.requires_grad for t in found_in((args, kwargs), Tensor))
            if is_tracked and not all(isinstance(t, Carried) for t in buffers):
                raise lost(f"writes into a buffer by {operator}")

    @contextlib.contextmanager
    def _lowering(self, is_lowering: bool) -> Iterator[None]:
        previous, self._is_lowering = self._is_lowering, is_lowering
        try:
            yield
        finally:
            self._is_lowering = previous

    @contextlib.contextmanager
    def _unwatched(self) -> Iterator[None]:
        previous, self.is_over = self.is_over, True
        try:
            yield
        finally:
            self.is_over = previous

    def on_values(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call code that wants no derivatives, and may reach jets through its variables."""
        with self._unwatched():
            with torch.no_grad():
                args, kwargs = replaced(
                    (args, kwargs), Tensor, lambda t: value_of(self.operators.result(t))
                )
            return function(*args, **kwargs)

    def compose(self, formula: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run ordinary code on jets, from inside a call."""
        args, kwargs = replaced((args, kwargs), Carried, _unwrapped)
        with self._lowering(False), self:
            result = formula(*args, **kwargs)
        self._settle()
        return result


def _unwrapped(carried: Carried) -> Tensor:
    return carried if isinstance(carried.held, Place) else carried.held
