"""`torch.utils.checkpoint` in forward mode and under `torch.func`.

PyTorch's runs a function again to get back what autograd would have saved. By then the transforms
have ended. A `jvp` or a `vmap` can be started again for that run. A `grad` cannot, so there the
function is one node, whose derivatives are again such nodes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._catalogue.foreign import choices, flat
from nthgrad._catalogue.foreign.captures import FirstRun, LaterRun
from nthgrad._catalogue.foreign.flat import Flat
from nthgrad._catalogue.foreign.recorder import Recorder
from nthgrad._catalogue.foreign.setting import Setting
from nthgrad._core.private import dispatcher, internals, layers, observing, transforms
from nthgrad._core.private.checkpoints import Checkpoint

Pure = Callable[..., tuple[Tensor, ...]]


def handle(call: Checkpoint) -> Any:
    tensors = flat.tensors_of((call.args, call.kwargs))
    if any(map(dispatcher.is_symbolic, tensors)):
        return call.proceed()
    # A solver or an outer checkpoint hands the function stand-ins, which a second run would lack.
    is_watched = observing.own_function_mode() or isinstance(observing.operation_mode(), Recorder)
    if is_watched or not torch.is_grad_enabled():
        return call.function(*call.args, **call.kwargs)
    if not (transforms.active() or transforms.tangents_flow()):
        # The reentrant kind has no second derivative, and none through `autograd.grad`.
        return call.within(choices.current().again)._replace(is_reentrant=False).proceed()
    region = _Region(Flat(call.function, call.args, call.kwargs))
    if layers.ForwardScope.is_possible():
        restarting = _Restarting(region)
        return Checkpoint(call.original, restarting, tensors, {}, False, call.options).proceed()
    return _as_one_node(region, tensors)


class _Region:
    """A checkpointed function of its tensors: first the given ones, and then the captured ones."""

    def __init__(self, function: Flat) -> None:
        self.function, self._choices = function, choices.current()

    def run_first(self, given: Sequence[Tensor]) -> tuple[Tensor, ...]:
        with FirstRun(given) as self._first:
            results = self.function(*given)
        self._first.use(results)
        self.tensors, self.overwritten = self._first.tensors, self._first.overwritten()
        self.moving = {place for place, t in enumerate(self.tensors) if layers.moves(t)}
        return results

    def run_again(self, *tensors: Tensor) -> Any:
        stand_ins = [t.clone() if n in self.overwritten else t for n, t in enumerate(tensors)]
        with self._choices.again(), LaterRun(self._first, stand_ins) as later:
            results = self.function(*stand_ins[: self._first.given_count])
        results = later.use(results)
        if later.has_met_others or not self.moving <= later.used:
            raise RuntimeError(
                "nthgrad: a checkpointed function used other tensors when it ran again, so a "
                "derivative would be lost. If it caches a result, compute that outside it."
            )
        return results


class _Restarting:
    """Is what PyTorch's `checkpoint` runs. The later calls start the transforms again."""

    def __init__(self, region: _Region) -> None:
        self._region, self._scope = region, layers.ForwardScope()
        self._parts: list[Any] | None = None

    def __call__(self, *given: Tensor) -> Any:
        if self._parts is not None:
            with self._scope.restarted(self._parts) as tensors:
                return self._region.run_again(*tensors)
        results = self._region.run_first(given)
        self._parts = [*map(layers.take_apart, self._region.tensors)]
        if self._region.moving.intersection(self._region.overwritten):
            raise RuntimeError(
                "nthgrad: a checkpointed function overwrites a tensor from outside it, which its "
                "second run needs. Have it work on a clone."
            )
        return self._region.function.results.filled(results)


def _as_one_node(region: _Region, given: Sequence[Tensor]) -> Any:
    setting = Setting(given)
    results = [*region.run_first(given)]
    structure, places = (
        region.function.results,
        [n for n, t in enumerate(results) if layers.moves(t)],
    )

    def run(*tensors: Tensor) -> tuple[Tensor, ...]:
        with setting.again():
            found = region.run_again(*tensors)
        return (*(found[place] for place in places),)

    # The first run's graph goes, unless the function has overwritten what a second would need.
    if places and region.moving.isdisjoint(region.overwritten):
        values = [results[place] for place in places]
        for place, result in zip(places, _attach(run, values, region.tensors), strict=True):
            results[place] = result
    return structure.filled(results)


def _attach(function: Pure, values: Sequence[Tensor], tensors: Sequence[Tensor]) -> Any:
    moving = [place for place, tensor in enumerate(tensors) if layers.moves(tensor)]
    node = _Node(function, len(values), moving)
    return transforms.apply(_Recomputed, node, *map(Tensor.detach, values), *tensors)


def _recomputed(function: Pure, tensors: Sequence[Tensor]) -> Any:
    """Return `function(*tensors)`, and save nothing but those tensors."""
    with torch.no_grad(), transforms.without_tangents(), layers.without_saving_hooks():
        values = function(*tensors)
    return _attach(function, values, tensors) if transforms.derivatives_are_possible() else values


class _Node:
    def __init__(self, function: Pure, count: int, moving: Sequence[int]) -> None:
        self.function, self.count, self.moving = function, count, moving

    def of_some(self, places: Sequence[int], tensors: Sequence[Tensor], *free: Tensor) -> Any:
        return self.function(
            *(dict(enumerate(tensors)) | dict(zip(places, free, strict=True))).values()
        )

    def pull(self, places: Sequence[int], *given: Tensor) -> Any:
        tensors, cotangents = given[: -self.count], given[-self.count :]
        function = functools.partial(self.of_some, places, tensors)
        return torch.func.vjp(function, *(tensors[place] for place in places))[1](cotangents)

    def push(self, places: Sequence[int], *given: Tensor) -> Any:
        tensors, tangents = given[: -len(places)], given[-len(places) :]
        function = functools.partial(self.of_some, places, tensors)
        return layers.jvp(function, [tensors[place] for place in places], tangents)


class _Recomputed(torch.autograd.Function):
    """Takes a function's values and then its tensors, and returns the values."""

    generate_vmap_rule = True

    @staticmethod
    def forward(node: _Node, *tensors: Tensor) -> tuple[Tensor, ...]:
        return (*map(Tensor.detach, tensors[: node.count]),)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.node = inputs[0]
        ctx.save_for_backward(*inputs[1 + len(output) :])
        ctx.save_for_forward(*inputs[1 + len(output) :])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        node, tensors = ctx.node, [*map(layers.alive, ctx.saved_tensors)]
        found = _recomputed(functools.partial(node.pull, node.moving), [*tensors, *cotangents])
        gradients = dict(zip(node.moving, found, strict=True))
        return *[None] * (1 + node.count), *map(gradients.get, range(len(tensors)))

    @staticmethod
    def jvp(ctx: Any, _: None, *given: Tensor) -> tuple[Tensor, ...]:
        node = ctx.node
        with internals.nested_forward_mode():
            tensors = [*map(layers.primal, ctx.saved_tensors)]
            tangents = [given[node.count + place] for place in node.moving]
            return (*_recomputed(functools.partial(node.push, node.moving), [*tensors, *tangents]),)
