"""Calling a user's function with other tensors in the places of its own."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._catalogue import sparse
from nthgrad._catalogue.foreign import choices
from nthgrad._core.private import transforms
from nthgrad._core.private.eager import uncompiled
from nthgrad._implicit import effort
from nthgrad._implicit.calculus import alias, is_continuous, pullback, restricted
from nthgrad._implicit.watch import CallsAutograd, Hooks, Watch

KEEPS = (
    "the function uses a tensor that it kept from an earlier call. Solvers call it in any order "
    "and under transforms, so keep only numbers, from item() or tolist(), or use progress."
)


class Function:
    """`function(*arguments, *params)`. It gets copies of the arguments, and may overwrite them.

    Its *tensors* are those in `params`, and then the *captured* ones: those that it reaches
    through its variables and attributes. A call takes a stand-in for each.
    """

    def __init__(self, function: Callable[..., Any], params: Sequence[Any]) -> None:
        self._function, self._choices = function, choices.current()
        self._leaves, self._structure = transforms.flatten(tuple(params))
        self._slots = [i for i, leaf in enumerate(self._leaves) if isinstance(leaf, Tensor)]
        self._is_flat = [*map(id, self._leaves)] == [*map(id, params)]
        self.tensors: list[Tensor] = [self._leaves[slot] for slot in self._slots]
        self.param_count = len(self.tensors)
        self.overwritten: set[int] = set()  # The places of the tensors that each call must copy.
        self.exports = False  # Whether a call has taken numbers out of a tensor.
        self.generators: set[torch.Generator] = set()  # Those that watched calls have named.
        self._required_grad = [tensor.requires_grad for tensor in self.tensors]
        self._calls_autograd = self._needs_intervention = False
        for tensor in self.tensors:
            sparse.protect(tensor)

    @property
    def must_be_watched(self) -> bool:
        """Whether even a call with its own tensors needs a `Watch`."""
        return self._calls_autograd or self._needs_intervention or bool(self.overwritten)

    def capture(self, tensor: Tensor) -> int:
        """Count `tensor` among the function's, and return its place."""
        sparse.protect(tensor)
        self.tensors.append(tensor)
        self._required_grad.append(tensor.requires_grad)
        return len(self.tensors) - 1

    def call(self, arguments: Sequence[Tensor], tensors: Sequence[Tensor]) -> Any:
        """Call with no watch, so only `params` get their stand-ins."""
        return self._call([x.clone() for x in arguments], tensors[: self.param_count])

    def watch(
        self,
        arguments: Sequence[Tensor],
        tensors: Sequence[Tensor],
        prepare: Callable[[Sequence[Tensor]], Hooks],
    ) -> tuple[Watch, Any]:
        """Call under a `Watch`. `prepare` gets the stand-ins as the function will see them."""
        try:
            return self._watch(arguments, tensors, prepare)
        except CallsAutograd:
            self._calls_autograd = True
        return self._watch(arguments, tensors, prepare)

    def _call(self, arguments: Sequence[Tensor], params: Sequence[Tensor]) -> Any:
        leaves = list(self._leaves)
        for slot, tensor in zip(self._slots, params, strict=True):
            leaves[slot] = tensor
        rest = leaves if self._is_flat else transforms.unflatten(leaves, self._structure)
        # Its derivatives must be right at every order.
        with effort.SolverCall(), self._choices.again(), uncompiled():
            try:
                return self._function(*arguments, *rest)
            except RuntimeError as error:
                if "tensor may have escaped" not in str(error):  # PyTorch's words.
                    raise
                raise RuntimeError(
                    f"nthgrad: a tensor has escaped from a solver, as {KEEPS}"
                ) from error

    def _watch(
        self,
        arguments: Sequence[Tensor],
        tensors: Sequence[Tensor],
        prepare: Callable[[Sequence[Tensor]], Hooks],
    ) -> tuple[Watch, Any]:
        count, watches = len(arguments), []

        def run(*inputs: Tensor) -> Any:
            # An alias tells a parameter from the same tensor among the captured ones.
            given = [
                tensor.clone() if place < 0 or place in self.overwritten else alias(tensor)
                for place, tensor in enumerate(inputs, -count)
            ]
            hooks = prepare(given[count:])
            watches.append(Watch(given, hooks, self._calls_autograd))
            with hooks.mode or contextlib.nullcontext(), watches[0] as watch:
                result = self._call(given[:count], given[count : count + self.param_count])
            self._needs_intervention |= watch.has_intervened
            self.generators |= watch.generators
            self.exports |= watch.has_exported
            return watch.stand_in(result)

        inputs = [*arguments, *tensors]
        if not self._calls_autograd:
            result = run(*inputs)
            return watches[0], result
        flags = [*map(is_continuous, arguments), *self._required_grad[: len(tensors)]]
        free = [index for index, flag in enumerate(flags) if flag]
        leaves: list[Tensor] = []

        def run_tracked(*tracked: Tensor) -> Any:
            leaves.extend(tracked)
            return restricted(run, inputs, free)(*tracked)

        result, _ = pullback(run_tracked, *(inputs[index] for index in free))
        if not transforms.active() and not _carries_gradient(result, inputs, leaves, watches[0]):
            # The graph leads only to leaves that were made for the function's own use.
            parts, structure = transforms.flatten(result)
            result = transforms.unflatten(map(_without_graph, parts), structure)
        return watches[0], result


def _carries_gradient(
    result: Any, inputs: Sequence[Tensor], leaves: Sequence[Tensor], watch: Watch
) -> bool:
    if not torch.is_grad_enabled():
        return False
    if any(tensor.requires_grad for tensor in inputs):
        return True
    nodes, own = transforms.graph_nodes(transforms.flatten(result)[0]), {*map(id, leaves)}
    reached = (node.variable for node in nodes if hasattr(node, "variable"))
    return any(id(leaf) not in own and not watch.made(leaf) for leaf in reached)


def _without_graph(tensor: Tensor) -> Tensor:
    with torch.no_grad():  # Unlike `detach`, this keeps a tangent.
        return tensor.clone()
