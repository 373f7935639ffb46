"""Keeping DDP's and `fully_shard`'s hooks in the way of every derivative.

Both hook into the graph of a module's outputs, and know nothing of tangents. So they get to see
each output as its plain parts: the value, and the tangents.

`fully_shard` frees a layer's gathered parameters once the backward pass has left that layer.
A gradient that is differentiated again needs them later, at no point that a hook would mark.
So after such a pass the layer is *pinned*: its parameters stay until they are next updated.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.private import diversion, layers, observing, transforms

Condition = Callable[[], bool]


def install(applies: Condition) -> None:
    if torch.distributed.is_available():
        diversion.once_imported("torch.nn.parallel.distributed", functools.partial(_ddp, applies))
        name = "torch.distributed.fsdp._fully_shard._fsdp_state"
        diversion.once_imported(name, functools.partial(_fully_shard, applies))


def _on_parts(hook: Callable[[Any], Any], tree: Any) -> Any:
    """Do as `hook(tree)` does, for a hook that passes tensors through."""
    if layers.any_is_reverse() or not (transforms.active() or transforms.tangents_flow()):
        return hook(tree)
    return layers.on_plain_parts(hook, tree)


def _ddp(applies: Condition, module: Any) -> None:
    def before(original: Any, self: Any, /, *args: Any, **kwargs: Any) -> Any:
        def hook(parts: list[Tensor]) -> Any:
            return original(self, *parts)[0]

        if not transforms.active():
            return original(self, *args, **kwargs)
        if layers.any_is_reverse():  # The hook only moves and casts the arguments.
            with layers.outside():
                original(self)
            return args, kwargs
        return layers.on_plain_parts(hook, (args, kwargs))

    def after(original: Any, self: Any, output: Any) -> Any:
        return _on_parts(functools.partial(original, self), output)

    for name, handle in (("_pre_forward", before), ("_post_forward", after)):
        diversion.divert_method(module.DistributedDataParallel, name, handle, lambda _: applies())


class _Pin:
    """Holds while no parameter of its group has been updated."""

    def __init__(self, group: Any) -> None:
        self._versions = _versions(group)

    def holds_for(self, group: Any) -> bool:
        return self._versions == _versions(group)


def _versions(group: Any) -> list[int]:
    shards = (each.sharded_param for each in group.fsdp_params)
    with observing.without_function_modes():
        return [shard._version + shard._local_tensor._version for shard in shards]


# Groups of parameters, and single ones, as `fully_shard` has them.
_followed = weakref.WeakSet[Any]()  # Those whose latest forward pass ran in a block.
_pins = weakref.WeakKeyDictionary[Any, _Pin]()
_hooked = weakref.WeakKeyDictionary[Any, Tensor]()  # The gathered tensor that has our hook.
_is_finishing = weakref.WeakSet[Any]()  # The root modules whose backward pass is ending.


def _pin(group: Any) -> None:
    _pins.update(dict.fromkeys([group, *group.fsdp_params], _Pin(group)))


def _fully_shard(applies: Condition, module: Any) -> None:
    groups = module.FSDPParamGroup
    parameters = sys.modules["torch.distributed.fsdp._fully_shard._fsdp_param"].FSDPParam

    def pre_forward(original: Any, group: Any, layer: Any, args: Any, kwargs: Any) -> Any:
        if (pin := _pins.get(group)) and not pin.holds_for(group):
            for each in (group, *group.fsdp_params):
                del _pins[each]
        if not applies():
            return original(group, layer, args, kwargs)
        _followed.add(group)
        with observing.without_function_modes():
            if not layers.any_is_reverse():
                return _on_parts(lambda parts: original(group, layer, parts, {})[0], (args, kwargs))
            _pin(group)  # No hook sees the backward pass of a transform.
            with layers.outside():
                original(group, layer, (), {})
        return args, kwargs

    def apart(original: Any, *args: Any, **kwargs: Any) -> Any:
        with observing.without_function_modes(), layers.outside():
            return original(*args, **kwargs)

    def hook_outputs(original: Any, state: Any, output: Any) -> Any:
        with observing.without_function_modes():
            for group in _groups(state):
                _finish_after_any_pass(state, group)
            if layers.any_is_reverse():
                return output
            return _on_parts(functools.partial(original, state), output)

    def post_backward(original: Any, group: Any, *unused: Any) -> None:
        if torch.is_grad_enabled():
            _pin(group)
        elif group in _pins and not _is_finishing:
            return  # More gradients may come, and the end of the pass reduces them all.
        apart(original, group)

    def finish(original: Any, state: Any) -> None:
        _is_finishing.add(state)
        try:
            original(state)
        finally:
            _is_finishing.discard(state)

    def in_block(_: object) -> bool:
        return applies()

    divert, states = diversion.divert_method, module.FSDPState
    divert(groups, "pre_forward", pre_forward, lambda group: applies() or group in _pins)
    for name in ("unshard", "wait_for_unshard", "reshard"):
        divert(groups, name, apart, in_block)
    divert(groups, "post_backward", post_backward, _followed.__contains__)
    divert(states, "_register_pre_backward_hook", hook_outputs, in_block)
    divert(states, "_root_post_backward_final_callback", finish, lambda _: bool(_pins))
    divert(parameters, "free_unsharded_param", lambda *_: None, _pins.__contains__)


def _groups(state: Any) -> list[Any]:
    found = getattr(state, "_fsdp_param_groups", None)
    return [*filter(None, [state._fsdp_param_group] if found is None else found)]


def _finish_after_any_pass(state: Any, group: Any) -> None:
    """A pass may reach the parameters, and none of the outputs that have `fully_shard`'s hooks."""
    owner = weakref.ref(state)

    def queue(_: Tensor) -> None:
        if current := owner():
            current._register_root_post_backward_final_callback()

    for each in group.fsdp_params:
        gathered = getattr(each, "_unsharded_param", None)
        if gathered is not None and gathered.requires_grad and _hooked.get(each) is not gathered:
            _hooked[each] = gathered
            gathered.register_post_accumulate_grad_hook(queue)
