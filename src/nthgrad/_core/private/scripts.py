"""Running TorchScript without its optimiser, whose fused graphs drop tangents in silence."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch

_C: Any = torch._C
TYPES = _C.ScriptFunction, _C.ScriptMethod
_call_function = _C.ScriptFunction.__call__  # PyTorch's own, from before any diversion.

_twins = weakref.WeakKeyDictionary[Any, tuple[Any, list[str]]]()


def plain_twin(script: Any) -> tuple[Any, list[str]]:
    """Return a function that runs the same operators one by one, and those operators' names.

    A script keeps the first plan that its optimiser made, so the twin has a graph of its own.
    """
    if script not in _twins:
        graph = script.inlined_graph.copy()
        _twins[script] = _C._create_function_from_graph("twin", graph), [*_operators(graph)]
    return _twins[script]


def run_unoptimised(twin: Any, args: list[Any]) -> Any:
    with torch.jit._fuser.optimized_execution(False):
        return _call_function(twin, *args)


def _operators(block: Any) -> Iterator[str]:
    for node in block.nodes():
        yield node.kind()
        for inner in node.blocks():
            yield from _operators(inner)


def arguments_of_twin(script: Any, args: Any, kwargs: dict[str, Any]) -> list[Any] | None:
    """Return them in order, with the module and the defaults. None means that they do not fit."""
    given = [script.owner, *args] if isinstance(script, _C.ScriptMethod) else [*args]
    rest = script.schema.arguments[len(given) :]
    if not all(each.name in kwargs or each.has_default_value() for each in rest):
        return None
    if not {*kwargs} <= {each.name for each in rest}:
        return None
    return given + [kwargs.get(each.name, each.default_value) for each in rest]


def owned_tensors(script: Any) -> list[torch.Tensor]:
    """Return the parameters and buffers that a method reaches through its module."""
    if not isinstance(script, _C.ScriptMethod):
        return []
    found, pending = [], [script.owner]
    while pending:
        module = pending.pop()
        for kind in (_C.ParameterDict, _C.BufferDict):
            found += [tensor for _, tensor in kind(module).items()]
        pending += [child for _, child in _C.ModuleDict(module).items()]
    return found
