"""One call of a Function on plain tensors, recorded so that its derivative can be differentiated.

The first derivative is whatever `backward` says. On the tape, that is an ordinary function of the
inputs and the cotangents, with derivatives of its own.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nthgrad._catalogue.foreign import recorder, tape
from nthgrad._catalogue.foreign.definition import Context, Definition, as_tuple
from nthgrad._catalogue.foreign.memory import Memory
from nthgrad._catalogue.foreign.recorder import Recorder
from nthgrad._catalogue.foreign.tape import Unfollowable, Value
from nthgrad._core.private import layers, observing, transforms

Known = Mapping[Value, Tensor | str]
_CHANGED = "it gives another result when it runs again"
_IGNORED = "its backward reads an output whose own derivative it leaves out"


class RehearsalSlot(NamedTuple):
    """An input of the tape, and the strides that it had there."""

    value: Value
    strides: tuple[int, ...] | None

    def fit(self, tensor: Tensor) -> Tensor:
        if self.strides in (None, tensor.stride()) or tensor.numel() < 2:
            return tensor
        return tape.blank(tensor.shape, self.strides, tensor, [tensor]).copy_(tensor)


class Pass(NamedTuple):
    """A recorded `backward` or `jvp`. Its *seeds* are the cotangents or the tangents."""

    seeds: list[RehearsalSlot | None]
    results: list[Any]  # As they came out.
    values: list[Value | None]
    decisions: list[Value]
    obstacle: str


class Rehearsal:
    """Runs the forward. Create it and record its passes outside all transforms.

    Attributes:
        inputs: A slot for each argument that moves or is batched. The others are constants.
        outputs: The value of each tensor that the forward returned.
        dirty: For each output that is an overwritten input, that input's place.
        obstacle: Why the forward cannot be followed, if it cannot.
    """

    def __init__(
        self, definition: Definition, args: Sequence[Any], moving: Sequence[bool], is_real: bool
    ) -> None:
        """`args` may belong to transforms. Unless `is_real`, what is overwritten is put back."""
        self.definition, self.context, self._memory = definition, Context(moving), Memory()
        watch = Recorder(self._memory)
        self.inputs: list[RehearsalSlot | None] = []
        given = []
        for argument, moves in zip(args, moving, strict=True):
            is_input = isinstance(argument, Tensor) and (moves or layers.is_batched(argument))
            given.append(self._private(argument, moves) if is_input else _plain(argument))
            self.inputs.append(_slot(watch, given[-1], moves) if is_input else None)
        for tensor in tape.leaves(Tensor, given):
            if not transforms.is_wrapped(tensor):
                watch.trust(tensor)
        try:
            with torch.no_grad(), watch.recording():
                self.result = definition.forward(self.context, *given)
        finally:
            if not is_real:
                watch.undo_writes(outside_too=True, on_tape_too=False)
        results = as_tuple(self.result)
        self.dirty = {
            place: next(n for n, argument in enumerate(given) if argument is result)
            for place, result in enumerate(results)
            if any(result is tensor for tensor in self.context.dirty_tensors)
        }
        self.obstacle, self.draws, self.decisions = watch.obstacle, watch.draws, watch.decisions
        self.writes_outside = watch.has_overwritten(outside=True)
        if self.obstacle:
            _forget_how_made(watch)
        self._keeps_numbers = watch.reads_numbers and _holds_numbers(self.context, args)
        self.outputs = [watch.value_of(t) if isinstance(t, Tensor) else None for t in results]
        self.is_differentiable = [
            isinstance(result, Tensor)
            and tape.is_inexact(result)
            and not any(result is tensor for tensor in self.context.non_differentiable)
            for result in results
        ]
        self._zeros, self._input_zeros = [*map(_zeros_for, results)], [*map(_zeros_for, given)]
        self.precision = tape.precision_of([*watch.made.values(), *tape.leaves(Tensor, given)])

    def _private(self, argument: Tensor, moves: bool) -> Tensor:
        """Return a copy that the forward may overwrite."""
        tensor = layers.innermost_values(argument)
        if isinstance(tensor, torch.nn.Parameter) and not self._memory.on_storage_of(tensor):
            return tensor  # The Function may reach it through its module as well.
        return tensor.detach().clone().requires_grad_(moves)

    def value_of(self, tensor: Tensor) -> Value:
        return Recorder(self._memory).value_of(tensor)

    def with_zeros(self, cotangents: Sequence[Any]) -> list[Any]:
        """Fill in the missing cotangents, as far as the backward expects them."""
        is_all = self.context.materialize_grads
        return [
            make() if seed is None and make and (is_all or is_used) else seed
            for seed, make, is_used in zip(
                cotangents, self._zeros, self.is_differentiable, strict=True
            )
        ]

    def with_zeros_for_inputs(self, tangents: Sequence[Any]) -> list[Any]:
        is_all = self.context.materialize_grads
        pairs = zip(tangents, self._input_zeros, strict=True)
        return [make() if seed is None and make and is_all else seed for seed, make in pairs]

    def run(self, seeds: Sequence[Any], is_forward: bool = False) -> list[Any]:
        """Call `jvp` or `backward` as PyTorch would."""
        rule = self.definition.jvp if is_forward else self.definition.backward
        assert rule is not None
        return [*as_tuple(rule(self.context.for_rule(is_forward), *seeds))]

    def record(self, seeds: Sequence[Any], is_real: bool, is_forward: bool = False) -> Pass:
        watch = Recorder(self._memory, doubt=self.obstacle)
        given = [s if s is None else layers.innermost_values(s).detach().clone() for s in seeds]
        slots = [None if seed is None else _slot(watch, seed, moves=True) for seed in given]
        try:
            with torch.set_grad_enabled(not is_forward), watch.recording():
                results = self.run(given, is_forward)
            values = [watch.value_of(t) if isinstance(t, Tensor) else None for t in results]
            change = Tensor.clone if watch.has_overwritten(outside=False) else _same
            results = tape.replaced(Tensor, lambda t: change(t.detach()), results)
        finally:
            watch.undo_writes(outside_too=not is_real, on_tape_too=True)
        obstacle = watch.obstacle or (recorder.NUMBERS if self._keeps_numbers else "")
        return Pass(slots, results, values, watch.decisions, obstacle)

    def known(
        self, recorded: Pass, args: Sequence[Any], outputs: Mapping[int, Tensor]
    ) -> dict[Value, Tensor | str]:
        """Match the tape's values with the call's tensors. A string stands for a lost argument.

        An output that the backward reads gets its derivative from that same backward. But some
        Functions return their intermediates only to save them, and ignore those cotangents.
        """
        known = given_to(self.inputs, args)
        read = tape.ancestors(filter(None, recorded.values), {})
        for place, value in enumerate(self.outputs):
            if value is None or value in known or not value.moves:
                continue
            seed = recorded.seeds[place] if len(recorded.seeds) == len(self.outputs) else None
            is_alone = sum(self.is_differentiable) == 1
            if self.is_differentiable[place] and (is_alone or (seed and seed.value in read)):
                known |= {value: outputs[place]} if place in outputs else {}
            elif self.definition.is_operator:
                known[value] = _IGNORED
        return known

    def replay(self, recorded: Pass, known: Known, seeds: Sequence[Any]) -> list[Tensor | None]:
        """Compute a pass again, from tensors that autograd and the transforms follow."""
        if recorded.obstacle:
            raise Unfollowable(recorded.obstacle)
        known = {**known, **given_to(recorded.seeds, seeds)}
        if any(layers.is_batched(t) for t in known.values() if isinstance(t, Tensor)):
            require_unbatched(recorded.decisions, known)
        found = iter(tape.evaluate([*filter(None, recorded.values)], known))
        return [next(found) if value else None for value in recorded.values]

    def require_same(
        self, replayed: Sequence[Any], results: Sequence[Any], obstacle: str = _CHANGED
    ) -> None:
        with layers.outside(), torch.no_grad():
            for one, other in zip(replayed, results, strict=False):
                if isinstance(one, Tensor) and isinstance(other, Tensor):
                    one, other = map(layers.innermost_values, (one, other))
                    if not tape.agree(one, other, max(self.precision, tape.precision_of([one]))):
                        raise Unfollowable(obstacle)


def given_to(
    slots: Sequence[RehearsalSlot | None], tensors: Sequence[Any]
) -> dict[Value, Tensor | str]:
    return {
        slot.value: tensor if isinstance(tensor, str) else slot.fit(tensor)
        for slot, tensor in zip(slots, tensors, strict=True)
        if slot
    }


def require_unbatched(decisions: Sequence[Value], known: Known) -> None:
    """The tape holds the branches of a batch's first entry alone."""
    sources = (known.get(value) for value in tape.ancestors(decisions, known))
    if any(isinstance(source, Tensor) and layers.is_batched(source) for source in sources):
        raise Unfollowable("it branches on values that differ within a vmap")


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _zeros_for(value: object) -> Callable[[], Tensor] | None:
    if not isinstance(value, Tensor):
        return None
    if not observing.has_own_memory(value):
        return functools.partial(torch.zeros_like, value)
    return functools.partial(torch.zeros, value.shape, dtype=value.dtype, device=value.device)


def _plain(argument: Any) -> Any:
    return layers.innermost_values(argument) if isinstance(argument, Tensor) else argument


def _slot(watch: Recorder, tensor: Tensor, moves: bool) -> RehearsalSlot:
    strides = tensor.stride() if observing.has_own_memory(tensor) else None
    return RehearsalSlot(watch.give(tensor, moves), strides)


def _forget_how_made(watch: Recorder) -> None:
    """A kernel may have written to anything that the pass made. Integers have no derivative."""
    for root, tensor in watch.made.items():
        root.value = Value(moves=True) if root.is_inexact else Value.of(root.whole(tensor))
        root.value.obstacle = watch.obstacle if root.is_inexact else ""
    for value in watch.strangers:
        value.obstacle, value.moves = watch.obstacle, True


def _holds_numbers(context: Context, args: Sequence[Any]) -> bool:
    """Whether the context has an attribute that could carry values out of the forward."""
    harmless = Tensor | int | str | torch.dtype | torch.device | slice | None

    def is_harmless(value: object) -> bool:
        if isinstance(value, harmless) or any(value is argument for argument in args):
            return True
        return isinstance(value, list | tuple) and all(map(is_harmless, value))

    return not all(map(is_harmless, vars(context).values()))
