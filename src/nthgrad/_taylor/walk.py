"""One call of a user's function on a jet.

Each Python call that meets a jet is *lowered*: it runs on hollow tensors, which report ATen's
operators to `Operators`. Calls that are more than their operators are taken whole.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.private import internals, lowering, observing, transforms
from nthgrad._taylor import calls
from nthgrad._taylor.carried import Carried, found_in, replaced
from nthgrad._taylor.chains import layers
from nthgrad._taylor.jet import Jet, Unfollowable, value_of
from nthgrad._taylor.memory import Place
from nthgrad._taylor.operators import Operators


class Walk(lowering.Lowering):
    def __init__(self, count: int) -> None:
        """`count` is the number of points that must stay separate."""
        super().__init__()
        self.operators = Operators(self, count)
        self.surroundings, self.is_recording = lowering.Surroundings(), torch.is_grad_enabled()
        self._chain = layers.Pending(self.is_recording)
        self._hooks = transforms.saving_hooks()
        self._is_over = self._is_lowering = False
        self._failure: Exception | None = None

    def run(self, function: Callable[..., Tensor], *jets: Jet) -> tuple[Tensor, bool]:
        """Return the result's stack, and whether its points are known to have stayed apart."""
        buffers = self.operators.buffers
        try:
            places = [self.operators.fresh(x, x.shape[-1] if x.ndim else 1) for x in jets]
            given = [Carried.of(place, self) for place in places]
            with torch.enable_grad(), self:  # So that the function's own `no_grad` shows.
                try:
                    result = function(*given)
                finally:
                    self._settle()
            if self._failure:  # The function has caught it.
                raise self._failure
            self.operators.detached.require_unchanged()
            found = self.operators.result(result)
            stack, is_apart = jets[0].stack_for(found), self.operators.keeps_points_apart(result)
            if buffers and transforms.in_any_batch(stack.isnan()).any():
                raise Unfollowable("it may have read a buffer unseen")
            buffers.finish()
            return stack, is_apart
        finally:
            self._is_over = True
            buffers.restore()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(func, args, kwargs or {})

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func in calls.METADATA and isinstance(args[0], Carried):
            with observing.without_function_modes():
                return func(*args, **kwargs)
        if self._is_over:
            args, kwargs = replaced((args, kwargs), Carried, _value)
            return func(*args, **kwargs)
        if transforms.saving_hooks() != self._hooks:
            # A checkpoint would run the function again later, when there are no jets.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                return self._call(func, args, kwargs)
        if func in layers.CALLS and self._is_simple(args):
            if layers.leaves_alone(func, kwargs):
                return args[0]
            source, given = args[0].held, (args[1:], kwargs)
            run = self.operators.run_of(source)
            if found := self._chain.extend(func, source, run, given, self._settle):
                return Carried.of(found[0], self, found[1])
        elif func in calls.RESHAPES and not kwargs and self._is_simple(args):
            self._settle()
            if place := args[0].held.reshaped(func, args[1:], self.is_recording):
                return Carried.of(place, self)
        return self._call(func, args, kwargs)

    def _is_simple(self, args: Any) -> bool:
        """Whether the first argument is the only jet, and nothing would change the call."""
        return (
            bool(args)
            and type(args[0]) is Carried
            and args[0].walk is self
            and Carried not in map(type, args[1:])
            and torch.is_grad_enabled()
            and not (self.operators.buffers or transforms.inside_custom_forward())
            and self.surroundings.is_plain
            and not internals.anything_intercepts()
            and not transforms.tangents_flow()
        )

    def _settle(self) -> None:
        """Run the chain, in the surroundings that its calls had."""
        if not self._chain:
            return
        try:
            with self.surroundings.restored(self.is_recording):
                self._chain.run()
        except Exception as failure:
            self._failure = failure
            raise

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        tensors, buffers = found_in((args, kwargs), Tensor), self.operators.buffers
        carried = [each for each in tensors if isinstance(each, Carried)]
        if stale := [each for each in carried if each.walk is not self]:
            if not all(each.walk._is_over for each in stale):
                raise self.fail("it calls Taylor mode itself")
            given = replaced((args, kwargs), Carried, lambda t: t if t.walk is self else _value(t))
            return self._call(func, *given)
        if buffers and not self.surroundings.are_current():
            raise self.fail("it writes into a buffer, and then starts a transform")
        if not (carried or (buffers and any(map(buffers.holds, tensors)))):
            return func(*args, **kwargs)
        self._settle()
        try:
            return self._on_jets(func, args, kwargs, tensors)
        except Exception as failure:
            self._failure = failure
            raise

    def _on_jets(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        is_current = self.surroundings.are_current()
        if transforms.inside_custom_forward():
            raise self.fail("it calls one of PyTorch's own autograd Functions")
        if take := calls.taken_whole(func):
            if not is_current:
                raise self.fail(f"it calls {func} inside a transform")
            return take(self, func, args, kwargs)
        if not is_current:  # The operators arrive from below the function's own transform.
            with observing.without_function_modes():
                return func(*args, **kwargs)
        with self._lowering(True), self.surroundings.set_aside():
            hollow = {id(each): self.operators.hollow(each) for each in tensors}
            given = replaced((args, kwargs), Tensor, lambda tensor: hollow[id(tensor)])
            return replaced(func(*given[0], **given[1]), Carried, _unwrapped)

    def dispatch(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if self._is_over:
            args, kwargs = replaced((args, kwargs), Carried, _value)
            return operator(*args, **kwargs)
        self._settle()
        try:
            if self._is_lowering:
                return self.operators.run(operator, args, kwargs)
            # TorchScript, an extension or the function's own transform has made this call.
            if not self.surroundings.is_plain or self.operators.buffers:
                raise Unfollowable(f"it reaches {operator} unseen, with a transform or a buffer")
            if transforms.inside_custom_forward():
                raise Unfollowable(f"it reaches {operator} inside an autograd Function")
            with self._lowering(True), self.surroundings.outside_inner_transforms():
                result = replaced(self.operators.run(operator, args, kwargs), Carried, _unwrapped)
            if self.operators.buffers:
                raise Unfollowable(f"it writes into a buffer unseen, by {operator}")
            return result
        except Exception as failure:
            self._failure = failure
            raise

    def fail(self, reason: str) -> Unfollowable:
        self._failure = Unfollowable(reason)
        return self._failure

    @contextlib.contextmanager
    def _lowering(self, is_lowering: bool) -> Iterator[None]:
        previous, self._is_lowering = self._is_lowering, is_lowering
        try:
            yield
        finally:
            self._is_lowering = previous

    def on_values(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call code that wants no derivatives, and may reach jets through its variables."""
        self._is_over = True
        try:
            with torch.no_grad():
                args, kwargs = replaced(
                    (args, kwargs), Tensor, lambda t: value_of(self.operators.result(t))
                )
            return function(*args, **kwargs)
        finally:
            self._is_over = False

    def compose(self, formula: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run ordinary code on jets, from inside a call."""
        args, kwargs = replaced((args, kwargs), Carried, _unwrapped)
        with self._lowering(False), self:
            result = formula(*args, **kwargs)
        self._settle()
        return result


def _unwrapped(carried: Carried) -> Tensor:
    return carried if isinstance(carried.held, Place) else carried.held


def _value(carried: Carried) -> Tensor:
    return carried.held.jet.value if isinstance(carried.held, Place) else carried.held
