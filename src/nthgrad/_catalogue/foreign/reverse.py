"""A Function under plain autograd. It runs as ever, until its gradient is to be differentiated."""

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._catalogue.foreign import choices, definition, enclosed, refusal, tape
from nthgrad._catalogue.foreign.definition import Definition, as_tuple
from nthgrad._catalogue.foreign.rehearsal import Rehearsal
from nthgrad._catalogue.foreign.setting import Setting
from nthgrad._catalogue.foreign.tape import Unfollowable, Value
from nthgrad._core.private import layers, nodes, transforms
from nthgrad._core.randomness import RandomState

_LOST = "an input that it needs has been overwritten"


def call(apply: Callable[..., Any], function: Any, args: Sequence[Any]) -> Any:
    """`apply` is PyTorch's own, which leaves the Function's usual node in the graph."""
    own, is_in_place = _traits(function)
    backward = Backward(own, args, is_in_place)
    result = apply(function, *args)
    for output in as_tuple(result):
        if isinstance(output, Tensor) and (node := nodes.node_of(function, output)):
            nodes.replace_backward(node, backward)
            break
    return result


@functools.lru_cache(256)
def _traits(function: Any) -> tuple[Definition, bool]:
    """Return its definition, and whether it may overwrite an input."""
    methods = map(inspect.unwrap, (function.forward, function.setup_context))
    names = (name for m in methods if hasattr(m, "__code__") for name in m.__code__.co_names)
    return definition.of_function(function), "mark_dirty" in names


class Backward:
    """Takes the place of a node's backward. Create it before the forward runs."""

    def __init__(self, own: Definition, args: Sequence[Any], is_in_place: bool = False) -> None:
        self._own, self._setting, self._choices = own, Setting(args), choices.current()
        self._kept = [
            nodes.Kept(each.clone() if is_in_place and each.requires_grad else each)
            if isinstance(each, Tensor)
            else each
            for each in args
        ]

    def __call__(self, node: Any, *cotangents: Any) -> Any:
        kept, real = self._kept, _traits(nodes.function_of(node))[0].backward
        if not nodes.pass_keeps_graph():
            self._kept = []
        if not enclosed.is_recorded(cotangents):
            return real(node, *cotangents)
        context = nodes.Unpacked(node)
        args = [each.get() if isinstance(each, nodes.Kept) else each for each in kept]
        lost = [n for n, k in enumerate(kept) if isinstance(k, nodes.Kept) and k.has_changed()]
        moving = [isinstance(each, Tensor) and each.requires_grad for each in args]
        with self._choices.again():
            rerun = Rerun(self._own, args, moving, self._setting, cotangents)
            with torch.no_grad(), transforms.without_tangents():
                found = [*as_tuple(real(context, *rerun.spared(cotangents)))]
            if not self._own.is_operator:
                saved = context.saved_tensors
                outputs = {t.output_nr: t for t in saved if nodes.is_output(t, node)}
                return (*rerun.with_derivatives(found, outputs, lost, context),)
            # An operator's definition has only its tensors for arguments, and its node has all.
            places = [place for place, moves in enumerate(node.needs_input_grad) if moves]
            own = iter(found[place] for place in places)
            results = rerun.with_derivatives([next(own) if m else None for m in moving], {}, lost)
        for place, gradient in zip(places, itertools.compress(results, moving), strict=True):
            found[place] = gradient
        return (*found,)


class Rerun:
    """A second run of a forward and its backward, which leaves no trace.

    Create it before the real backward runs, which may overwrite what the forward has saved.
    """

    def __init__(
        self,
        own: Definition,
        args: Sequence[Any],
        moving: Sequence[bool],
        setting: Setting,
        cotangents: Sequence[Any],
    ) -> None:
        self._name, self._args, self._cotangents = own.name, args, cotangents
        self._failure: Exception | None = None
        try:
            with layers.outside():
                with setting.again():
                    self._rehearsal = Rehearsal(own, args, moving, is_real=False)
                self._seeds = self._rehearsal.with_zeros(cotangents)
                with RandomState(args).again():
                    self._pass = self._rehearsal.record(self._seeds, is_real=False)
        except Exception as failure:  # The first derivative must not depend on it.
            self._failure = failure

    @staticmethod
    def spared(cotangents: Sequence[Any]) -> Any:
        """Return copies, as a backward may overwrite its cotangents."""
        return tape.replaced(Tensor, Tensor.clone, cotangents)

    def with_derivatives(
        self,
        gradients: Sequence[Any],
        outputs: Mapping[int, Tensor],
        lost: Sequence[int] = (),
        context: Any = None,
    ) -> list[Any]:
        """Return the real backward's gradients, now differentiable. `context` is the real one."""
        if not self._failure:
            rehearsal = self._rehearsal
            args = [_LOST if n in lost else each for n, each in enumerate(self._args)]
            try:
                known = rehearsal.known(self._pass, args, outputs) | self._constants(context)
                replayed = rehearsal.replay(self._pass, known, self._seeds)
                rehearsal.require_same(replayed, gradients)
                return replayed
            except (Unfollowable, RuntimeError) as failure:
                self._failure = failure
        sources = [*self._args, *self._cotangents]
        return refusal.as_last_derivative(
            gradients, sources, refusal.because_of(self._name, self._failure)
        )

    def _constants(self, real: Any) -> dict[Value, Tensor | str]:
        """Take masks and draws from the first run, in case the second could not repeat them."""
        if real is None:
            return {}
        again = self._rehearsal.context
        pairs = [*zip(again.to_save, real.saved_tensors, strict=False)]
        pairs += [(value, getattr(real, name, None)) for name, value in vars(again).items()]
        return {
            value: first
            for second, first in pairs
            if isinstance(second, Tensor) and isinstance(first, Tensor)
            if first.shape == second.shape
            if not (value := self._rehearsal.value_of(second)).moves
        }
