"""What a walk has done to its jets, kept so that it can be done again to ordinary tensors.

The user's function is never called twice, since it may have side effects. The steps have none:
they hold every constant as it was, and a random draw is one of those constants.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._catalogue import squares
from nthgrad._core.private import internals, lowering, proxies
from nthgrad._taylor.carried import Carried, found_in, replaced
from nthgrad._taylor.memory import Buffers, Detached, Place


class TapeSlot(int):
    """Stands for a tensor that a step has made."""


class Constant:
    """An ordinary tensor. It is copied only if something is about to overwrite it."""

    __slots__ = ("tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.version = tensor, internals.version(tensor)

    def copy(self) -> None:
        with torch.enable_grad():
            if self.is_intact():
                self.tensor = self.tensor.clone()
                self.version = internals.version(self.tensor)

    def is_intact(self) -> bool:
        return internals.version(self.tensor) == self.version


Arguments = tuple[Any, Any]
# PyTorch chose these for hollow tensors, which are never lazily conjugated and need no gradient.
_FOR_AUTOGRAD: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.view_as_real.default: lambda z: torch.view_as_real(z.resolve_conj()),
    lowering.bag_without_gradient: torch.embedding_bag,
}


class Tape:
    def __init__(self, buffers: Buffers, detached: Detached) -> None:
        self._buffers, self._detached = buffers, detached
        self._steps: list[tuple[Callable[..., Any], Arguments, bool, list[int | None]]] = []
        self._count = 0
        self._constants: list[Constant] = []
        self._by_memory: dict[Hashable, list[Constant]] = {}
        self._indexed = 0
        self._aliases: dict[int, tuple[weakref.ref[Tensor], int]] = {}  # By their ids.

    def clear(self) -> None:
        for held in self._steps, self._constants, self._by_memory, self._aliases:
            held.clear()

    def __len__(self) -> int:
        return len(self._steps)

    def rewind(self, length: int) -> None:
        del self._steps[length:]

    def _held(self, given: Place | Tensor) -> Place | Tensor:
        """To this tape, an enclosing walk's jet is a constant."""
        return given.held if isinstance(given, Carried) and given.walk.tape is self else given

    def number(self, held: Place | Tensor) -> int | None:
        """Give a slot to a jet, or to a detached alias of one."""
        if isinstance(held := self._held(held), Place):
            if held.slot is not None:
                return held.slot
            held.slot = self._count
        elif self._detached.holds(held):
            self._aliases[id(held)] = weakref.ref(held), self._count
        else:
            return None
        self._count += 1
        return self._count - 1

    def code(self, tensor: Tensor) -> TapeSlot | Constant:
        if isinstance(held := self._held(tensor), Place):
            return TapeSlot(held.slot)  # type: ignore[arg-type]
        self._constants.append(constant := Constant(held))
        # NumPy's writes are not seen, and an alias that is kept alive forbids writes to its jet.
        if proxies.is_lent(held) or self._detached.holds(held):
            constant.copy()
        return constant

    def code_of_alias(self, tensor: Tensor) -> TapeSlot | Constant:
        alias, slot = self._aliases.get(id(tensor), (None, 0))
        return TapeSlot(slot) if alias and alias() is tensor else self.code(tensor)

    def add(
        self,
        function: Callable[..., Any],
        coded: Arguments,
        is_tracked: bool,
        results: Iterable[Place | Tensor],
    ) -> None:
        slots = [*map(self.number, results)]
        if slots.count(None) < len(slots):  # What the others gave is now a constant.
            self._steps.append((function, coded, is_tracked, slots))

    def add_call(
        self, function: Callable[..., Any], source: Place, others: Any, kwargs: Any, result: Place
    ) -> None:
        """Do as `add` does, for a call on one jet. Its other tensors are coded, or are copies."""
        result.slot, self._count = self._count, self._count + 1
        coded = (TapeSlot(source.slot), *others), kwargs  # type: ignore[arg-type]
        self._steps.append((function, coded, True, [result.slot]))

    def sharing(self, tensors: Iterable[Tensor]) -> list[Constant]:
        """Return the constants that lie in these tensors' memory, and then forget where."""
        for constant in self._constants[self._indexed :]:
            self._by_memory.setdefault(lowering.memory_of(constant.tensor), []).append(constant)
        self._indexed = len(self._constants)
        return [c for t in tensors for c in self._by_memory.pop(lowering.memory_of(t), ())]

    def require_intact(self, others: Sequence[Tensor] = ()) -> None:
        """`others` are further ordinary tensors that the result depends on."""
        outside = [c for c in self._constants if not self._buffers.holds(c.tensor)]
        if not all(constant.is_intact() for constant in outside):
            raise lost("overwrites a tensor that it has used")
        if self._buffers.may_have_reached([*others, *(each.tensor for each in outside)]):
            raise lost("may have read a tensor that it wrote into")

    def play(
        self, given: Sequence[Tensor], stand_in: Callable[[Tensor], Tensor]
    ) -> dict[int, Tensor]:
        """Return the tensor in each slot. `stand_in` may replace the constants."""
        made = dict(enumerate(given))

        def decoded(code: TapeSlot | Constant) -> Tensor:
            return made[code] if isinstance(code, TapeSlot) else stand_in(code.tensor)

        for function, coded, is_tracked, slots in self._steps:
            args, kwargs = replaced(coded, (TapeSlot, Constant), decoded)
            with torch.set_grad_enabled(is_tracked):
                function = _FOR_AUTOGRAD.get(function) or squares.as_sign(function, args, kwargs)
                results = found_in(function(*args, **kwargs), Tensor)
            made |= {s: t for s, t in zip(slots, results, strict=True) if s is not None}
        return made

    def value(self, code: TapeSlot | Constant, given: Sequence[Tensor]) -> Tensor:
        """Play the steps, and write into no tensor of the user's."""
        made = self.play(given, stand_in := self._buffers.stand_ins())
        return made[code] if isinstance(code, TapeSlot) else stand_in(code.tensor)

    def live_aliases(self) -> list[tuple[Tensor, int]]:
        found = ((alias(), slot) for alias, slot in self._aliases.values())
        return [(alias, slot) for alias, slot in found if alias is not None]


def lost(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"nthgrad: Taylor mode cannot follow this function, which {what}, out of Python's sight. "
        "Differentiate it with torch.autograd.grad, inside nthgrad.any_order()."
    )
