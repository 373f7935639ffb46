"""Views and writes in place, for jets.

No stack is ever overwritten. Tensors that would share memory share a `Memory`, and a write gives
that a new stack, from which the views are taken again when they are next used.
"""

import functools
import math
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.memory import dense_strides
from nthgrad._core.private import dispatcher, internals, lowering, transforms
from nthgrad._core.private.lowering import Geometry
from nthgrad._taylor.jet import Jet, Unfollowable
from nthgrad._taylor.points import NO_POINT, Shape


class Memory:
    """`layout` is dense, with the strides that PyTorch would give. A chain sets `jet` later."""

    def __init__(self, jet: Jet | None, layout: Geometry, run: int | None) -> None:
        if jet:
            self.jet = jet
        self.layout, self.version = layout, 0
        self.run = run  # As in `points`, counted in the order of memory.
        self.aliases: list[weakref.ref[object]] = []  # They would not see a write.

    def _order(self) -> list[int]:
        return [0, *(1 + axis for axis in _nesting(self.layout.strides))]

    def _addresses(self, view: Geometry) -> Tensor:
        every = torch.arange(self.jet.shape.numel(), device=self.jet.stack.device)
        return every.as_strided(*view).flatten()

    def read(self, view: Geometry) -> Jet:
        if view == self.layout:
            return self.jet
        flat = self.jet.stack.permute(self._order()).reshape(self.jet.rows, -1)
        return self.jet.of(flat.index_select(1, self._addresses(view)).view(len(flat), *view.shape))

    def write(self, view: Geometry, jet: Jet) -> None:
        if any(alias() is not None for alias in self.aliases):
            raise Unfollowable("it writes to a tensor that has a detached or retyped alias")
        if any(n > 1 and not stride for n, stride in zip(view.shape, view.strides, strict=True)):
            raise Unfollowable("it writes to an expanded tensor")
        if view != self.layout:
            stored = self.jet.stack.permute(order := self._order())
            rows = stored.reshape(jet.rows, -1), jet.stack.reshape(jet.rows, -1)
            stored = rows[0].index_copy(1, self._addresses(view), rows[1]).view(stored.shape)
            jet = jet.of(stored.permute([*map(order.index, range(len(order)))]))
        self.jet, self.version = jet, self.version + 1


class Place:
    """Where one tensor lies in a memory."""

    __slots__ = ("_jet", "_version", "memory", "slot", "view")

    def __init__(self, memory: Memory, view: Geometry, jet: Jet | None = None) -> None:
        self.memory, self.view = memory, view
        self._jet, self._version = jet, memory.version
        self.slot: int | None = None  # On the tape.

    @property
    def jet(self) -> Jet:
        if self._jet is None or self._version != self.memory.version:
            self._jet, self._version = self.memory.read(self.view), self.memory.version
        return self._jet

    def reshaped(self, func: Any, lengths: tuple[Any, ...], is_recording: bool) -> "Place | None":
        """Take a short way through a call that only gives a contiguous tensor another shape."""
        if self.view != dense(self.view.shape) or any(type(n) is not int for n in lengths):
            return None
        view = lowering.geometry_after(func, self.memory.layout, self.view, lengths, {})
        if view.shape == self.view.shape:  # The call may return the tensor itself.
            return None
        with torch.set_grad_enabled(is_recording):
            jet = self.jet
            return Place(self.memory, view, jet.of(jet.stack.reshape(jet.rows, *view.shape)))

    def write(self, jet: Jet) -> None:
        self.memory.write(self.view, jet)
        self._jet, self._version = jet, self.memory.version


class Detached:
    """Copies that stand for detached aliases of jets. A write to one would not reach its jet."""

    def __init__(self) -> None:
        self._copies: dict[Hashable, tuple[Tensor, int, list[weakref.ref[object]]]] = {}

    def __bool__(self) -> bool:
        return bool(self._copies)

    def note(self, copy: Tensor, source: Place) -> None:
        *_, plain = transforms.layers(copy)
        witness, aliases = plain.detach(), source.memory.aliases
        self._copies[lowering.memory_of(copy)] = witness, internals.version(witness), aliases
        self.follow(copy)

    def holds(self, tensor: Tensor) -> bool:
        return bool(self._copies) and lowering.memory_of(tensor) in self._copies

    def follow(self, view: Tensor) -> bool:
        """Count a tensor among its jet's aliases, if it lies in one of the copies."""
        if found := self._copies.get(lowering.memory_of(view)):
            found[2].append(weakref.ref(view))
        return bool(found)

    def are_intact(self) -> bool:
        return all(internals.version(copy) == then for copy, then, _ in self._copies.values())


class Buffers:
    """Ordinary tensors that jets were written into.

    They hold NaN meanwhile, which shows any code that reads them unseen.
    """

    def __init__(self) -> None:
        self._held: dict[Hashable, tuple[Tensor, Tensor, Memory]] = {}

    def __bool__(self) -> bool:
        return bool(self._held)

    def holds(self, tensor: Tensor) -> bool:
        return lowering.memory_of(tensor) in self._held

    def place(self, tensor: Tensor) -> Place:
        base, _, memory = self._held[lowering.memory_of(tensor)]
        if transforms.base_of(tensor) is not base or tensor.dtype != base.dtype:
            raise Unfollowable("it uses a detached alias of a tensor that it wrote into")
        offset = tensor.storage_offset() - base.storage_offset()
        return Place(memory, Geometry((*tensor.shape,), tensor.stride(), int(offset)))

    def take(self, tensor: Tensor, like: Jet) -> Place:
        base = transforms.base_of(tensor)
        layout = dense(base.shape, base.stride())
        steps = zip(base.shape, base.stride(), layout.strides, strict=True)
        if any(n > 1 and a != b for n, a, b in steps) or (base.is_leaf and base.requires_grad):
            raise Unfollowable("it writes into a parameter, or a tensor that is not dense")
        memory = Memory(like.of(like.stack_for(base)), layout, NO_POINT)
        self._held[lowering.memory_of(base)] = base, memory.jet.value.detach(), memory
        base.detach().fill_(math.nan)
        return self.place(tensor)

    def may_have_reached(self, tensors: list[Tensor]) -> bool:
        others = (t for t in tensors if t.layout == torch.strided and not self.holds(t))
        others = (t for t in others if dispatcher.has_values(t))  # A captured graph hides nothing.
        return bool(self) and any(transforms.in_any_batch(t.isnan()).any() for t in others)

    def stand_ins(self) -> Callable[[Tensor], Tensor]:
        """Return a function that takes a buffer's view to that of a copy of what it first held."""
        copies = {}
        for key, (base, before, memory) in self._held.items():
            order = _nesting(memory.layout.strides)
            copies[key] = base, before.permute(order).flatten().clone()

        def stand_in(tensor: Tensor) -> Tensor:
            if not self.holds(tensor):
                return tensor
            base, copy = copies[lowering.memory_of(tensor)]
            offset = tensor.storage_offset() - base.storage_offset()
            return copy.as_strided(tensor.shape, tensor.stride(), offset)

        return stand_in

    def restore(self) -> list[Tensor]:
        """Let go of the buffers, as they were at first, and return them."""
        held, self._held = self._held.values(), {}
        for base, before, _ in held:
            base.detach().copy_(before)
        return [base for base, _, _ in held]

    def finish(self) -> None:
        for base, _, memory in self._held.values():
            base.copy_(memory.jet.value)
        self._held.clear()


def nested_as(tensor: Tensor, strides: Shape) -> Tensor:
    """Return the same values, dense, with axes that nest as these strides say."""
    order = _nesting(strides)
    if order == sorted(order):
        return tensor.contiguous()
    return tensor.permute(order).contiguous().permute([*map(order.index, range(len(order)))])


def _nesting(strides: Shape) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


@functools.lru_cache(maxsize=1024)
def dense(shape: Shape, strides: Shape = ()) -> Geometry:
    """Return a layout whose axes nest as these strides say, or else in order."""
    return Geometry((*shape,), dense_strides(shape, _nesting(strides) or range(len(shape))), 0)
