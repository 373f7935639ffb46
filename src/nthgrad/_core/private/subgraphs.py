"""Having Dynamo capture a user's function as a graph, which our own code then calls."""

import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import GraphModule

from nthgrad._core.private import internals


@internals.constant_when_compiled
def forbids_breaks() -> bool:
    """Whether the running compilation must give one graph."""
    importlib.import_module("torch._higher_order_ops.wrap")
    tracing = importlib.import_module("torch._dynamo.symbolic_convert")
    return bool(tracing.InstructionTranslator.current_tx().one_graph)


def captured(wrap: Callable[[GraphModule], Any], body: Callable[[], Any]) -> Any:
    """Put `wrap(graph)(*inputs)` in the compiled graph, in the place of `body()`.

    The inputs are what `body` uses, in the order of first use. Dynamo does not look into `wrap`,
    and takes the results to be like the body's.
    """
    return torch.ops.higher_order.dynamo_bypassing_wrapper(wrap, body)


def callees(graph: GraphModule) -> Iterator[tuple[str, Any]]:
    """Yield each function that a graph calls, after its module or its operator's namespace."""
    for node in graph.graph.nodes:
        if node.op == "call_module":
            yield "", node.target
        elif node.op == "call_function":
            operator = getattr(node.target, "_qualified_op_name", "").partition(":")[0]
            space = operator or getattr(node.target, "namespace", "")
            yield space or getattr(node.target, "__module__", None) or "torch", node.target
