"""The derivatives of a family's call, which are calls to the same family.

A call returns some gradients of a scalar T. Perturbing its operands by δ gives T′ = ∇T · δ, a sum
of members of the family, and second derivatives are symmetric. So:

- forward mode is the same gradients of T′, with δ the operands' tangents;
- reverse mode is the operands' gradients of T′, with δ the outputs' cotangents.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nthgrad._core import batching, shortcuts
from nthgrad._core.calls import Call, Kernels, Operands
from nthgrad._core.private import internals

if TYPE_CHECKING:
    from nthgrad._core.family import Family

_WORTH_DROPPING = 128  # Fewer elements take less memory than an empty tensor's node in the graph.


class Node:
    """A call as the autograd graph holds it. `kernels` are known where its layouts are."""

    def __init__(
        self,
        family: "Family[Any, Any]",
        call: Call[Any, Any],
        names: tuple[str, ...],
        kernels: Kernels | None = None,
        is_small: bool = False,
    ) -> None:
        self.family, self.call, self.names = family, call, names
        self.kernels, self.is_small = kernels, is_small
        self.declared = declared = family.declare(call.form)
        summaries = declared.with_role(call.wanted, "summary")  # They come last.
        self.outputs = call.wanted[: len(call.wanted) - len(summaries)]
        self.saved = (*names, *summaries)
        self.summarised = declared.summarised(names)

    def named(self, tensors: Sequence[Tensor]) -> Operands:
        return dict(zip(self.names, tensors, strict=False))

    def computed(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """Leave out the points that an earlier call summarised: their gradient here is zero."""
        return tuple(n for n in names if n not in self.summarised) if self.summarised else names

    def run(self, *tensors: Tensor) -> Sequence[Tensor]:
        if internals.may_be_differentiated(tensors):
            return record(self, *tensors)
        assert self.kernels
        return self.kernels(*tensors)

    def differentiate(
        self, tensors: Sequence[Tensor], deltas: Operands, wanted: tuple[str, ...]
    ) -> Operands:
        """Return the gradients of ∇T · deltas in `wanted`, less those that vanish identically."""
        given, key, terms = (*tensors, *deltas.values()), None, None
        if self.kernels and not torch.compiler.is_compiling():
            key, terms = shortcuts.find((self, wanted, *deltas), given)
        if terms is None:
            terms = [*self._terms(given, deltas, wanted)]
            if key and shortcuts.may_keep(given):
                shortcuts.keep(key, given, terms)
        totals: Operands = {}
        for run, places, names in terms:
            for number, term in enumerate(run(*map(given.__getitem__, places))):
                name = names[number]
                totals[name] = totals[name] + term if name in totals else term
        return totals

    def _terms(
        self, given: Sequence[Tensor], deltas: Operands, wanted: Sequence[str]
    ) -> Iterator[tuple[Kernels, list[int], tuple[str, ...]]]:
        """Yield each term's call, its operands' places in `given`, and the names of its results."""
        own = {name: place for place, name in enumerate(self.saved)}
        others = {name: place for place, name in enumerate(deltas, len(own))}
        for places, names in self.declared.along(own, others, wanted):
            operands = {name: given[place] for name, place in places.items()}
            call = self.call._replace(wanted=names)
            yield self.family.bound(call, operands), [*places.values()], names


def _present(names: Sequence[str], items: Sequence[Any]) -> dict[str, Any]:
    return {names[number]: item for number, item in enumerate(items) if item is not None}


def _hollowed(tensors: tuple[Tensor, ...], places: Sequence[int], least: int) -> tuple[Tensor, ...]:
    """Swap some tensors, of at least so many elements, for empty ones in their place in the graph.

    Dropping them would cut a gradient off from its operand, and a second `backward` could raise.
    """
    swapped = [*tensors]
    for place in places:
        if type(count := tensors[place].numel()) is not int or count >= least:
            swapped[place] = internals.empty_slice_of(tensors[place])
    return (*swapped,)


class Gradients(torch.autograd.Function):
    @staticmethod
    def forward(node: Node, *tensors: Tensor) -> tuple[Tensor, ...]:
        if node.kernels:
            return tuple(node.kernels(*tensors))
        return tuple(node.family.unrecorded(node.call, node.named(tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        node = ctx.node = inputs[0]
        tensors = inputs[1:]
        if summaries := output[len(node.outputs) :]:
            points = [*map(node.saved.index, node.declared.summarised(node.saved))]
            tensors = _hollowed(tensors, points, 0) + summaries
        needed = (*itertools.compress(node.names, ctx.needs_input_grad[1:]),)
        unsaved = needed and node.declared.unsaved(node.saved, node.outputs, node.computed(needed))
        internals.save(
            ctx, _hollowed(tensors, unsaved, _WORTH_DROPPING) if unsaved else tensors, tensors
        )
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        node: Node = ctx.node
        needed, tensors = ctx.needs_input_grad[1:], ctx.saved_tensors
        if not node.is_small:  # Asking can take 20 microseconds, more than a small gradient does.
            edges = zip(needed, ctx.next_functions, strict=True)
            needed = [
                is_needed and internals.gradient_is_used(edge) for is_needed, (edge, _) in edges
            ]
        wanted = node.computed((*itertools.compress(node.names, needed),))
        gradients = node.differentiate(tensors, _present(node.outputs, cotangents), wanted)
        for name in node.summarised:  # It is empty, and so serves as its own gradient of zero.
            gradients[name] = tensors[node.names.index(name)]
        return None, *map(gradients.get, node.names)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        node: Node = ctx.node
        deltas = {
            n: t for n, t in _present(node.names, tangents).items() if n not in node.summarised
        }
        with internals.nested_forward_mode():
            tensors = [internals.primal(tensor) for tensor in ctx.saved_tensors]
            results = node.differentiate(tensors, deltas, node.outputs)
            if len(results) < len(node.outputs):
                layouts = node.family.layouts(node.call, node.named(tensors))
                for name, (shape, _strides, dtype) in zip(node.outputs, layouts, strict=False):
                    if name not in results:
                        results[name] = tensors[0].new_zeros(shape, dtype=dtype)
        return (*map(results.get, node.call.wanted),)

    @staticmethod
    def vmap(
        info: Any, axes: tuple[int | None, ...], node: Node, *tensors: Tensor
    ) -> tuple[tuple[Any, ...], ...]:
        given = node.named(tensors), _present(node.names, axes[1:]), info.batch_size
        return tuple(zip(*batching.run(node.family, node.call, *given), strict=True))


record = internals.recorder(Gradients)
