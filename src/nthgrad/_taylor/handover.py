"""The rest of a function's call, once its walk has given up.

The tape is played under autograd. Each hollow tensor then acts as the one that it stood for.
"""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from nthgrad._catalogue import squares
from nthgrad._core.private import entrances, observing, transforms
from nthgrad._core.private.layers import has_tangent
from nthgrad._taylor import calls
from nthgrad._taylor.carried import Carried, found_in, replaced, value_held
from nthgrad._taylor.memory import Place
from nthgrad._taylor.nested import Nesting

if TYPE_CHECKING:
    from nthgrad._taylor.walk import Walk


class Handover(Nesting):
    def __init__(self, walk: "Walk", values: list[Tensor], reason: str) -> None:
        super().__init__(values, walk.is_recording)
        self._walk, self.reason = walk, reason
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}  # For detached aliases, by id.

    def replay(self, buffers: list[Tensor]) -> None:
        self.allow_writes(buffers)
        made = self._walk.tape.play([leaf.clone() for leaf in self.leaves], self.current)
        # Those with no slot were made inside a step or a call that is done again.
        for reference in self._walk.carried:
            if (carried := reference()) is not None and isinstance(carried.held, Place):
                carried.held = made.get(carried.held.slot, carried.held)  # type: ignore[arg-type]
        for alias, slot in self._walk.tape.live_aliases():
            if slot in made and alias.requires_grad:  # It has become a leaf of its own.
                alias.data = made[slot].data
            elif slot in made:
                self._stand_ins[id(alias)] = alias, made[slot]

    def ordinary(self, tensor: Tensor) -> Tensor:
        """Return what a tensor acts as."""
        if transforms.is_wrapped(tensor):
            tensor = entrances.within_batches(self.ordinary, tensor)
        elif isinstance(tensor, Carried):
            if tensor.walk is not self._walk or self._has_inner_tangent(tensor):
                return value_held(tensor) if tensor.walk.is_over else tensor
            tensor = tensor.held  # type: ignore[assignment]
        with observing.without_function_modes():
            return self.current(self._stand_ins.get(id(tensor), (None, tensor))[1])

    def _has_inner_tangent(self, tensor: Tensor) -> bool:
        if not self._walk.surroundings.has_inner_dual_level():
            return False
        with observing.without_function_modes():
            return has_tangent(tensor)

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = replaced((args, kwargs), Tensor, self.ordinary)
        if func in calls.FORMULAS and found_in((args, kwargs), Tensor):
            func = calls.FORMULAS[func]
        if targets := calls.written_by(func, args, kwargs):
            self.allow_writes(targets)
            args, kwargs = replaced((args, kwargs), Tensor, self.current)
        if not any(each.walk is self._walk for each in found_in((args, kwargs), Carried)):
            return squares.as_sign(func, args, kwargs)(*args, **kwargs)
        with observing.without_function_modes():  # PyTorch holds their tangents.
            return func(*args, **kwargs)
