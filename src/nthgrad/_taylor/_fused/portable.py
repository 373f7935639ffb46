"""Functions of jets in plain PyTorch."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.backends import PORTABLE
from nthgrad._core.calls import Call, Operands
from nthgrad._core.operands import working_dtype
from nthgrad._graphs import graph
from nthgrad._graphs.graph import Node, Term
from nthgrad._jit.plan import RESULT, Plan
from nthgrad._taylor._fused.form import Form, Program, Sizes, fused, program_for

_MOST_NODES = 12_000  # A kernel with more takes longer to compile than it is likely to save.
_MOST_IN_FLOAT32 = 16  # Past this order, 1 / n! takes over a third of float32's exponents.


def real_for(program: Program, working: torch.dtype) -> torch.dtype:
    return torch.float64 if program.algebra.order > _MOST_IN_FLOAT32 else working


def _values(
    program: Program, call: Call[Form, Sizes], operands: Operands, roots: Sequence[Term]
) -> list[Any]:
    real, sizes = real_for(program, working_dtype(operands)), program.algebra.sizes(call.sizes.rows)
    parts = {name: tensor.split(sizes) for name, tensor in operands.items()}
    nodes, values = graph.needed_for(roots, lambda _: False), dict[Node, Tensor]()
    uses = Counter([*roots, *(source for node in nodes for source in node.sources)])
    for node in nodes:
        first = node.arguments[0]
        if node.kind == graph.LOAD:
            value = parts[first][node.arguments[1]].to(real)
        elif node.kind == graph.NUMBER:
            value = operands["input"].new_full((), call.form.floats()[first], dtype=real)
        elif node.kind in graph.REDUCTIONS:
            reduce = torch.amax if node.kind == graph.MAX else torch.sum
            value = reduce(values[first], 0 if node.kind == graph.SUM_WIDE else 2, True)
        else:
            value = graph.evaluated(node, values.__getitem__, torch)
        values[node] = value
        uses.subtract(node.sources)
        for source in node.sources:
            if not uses[source]:
                values.pop(source, None)
    return [values.get(root, root) for root in roots]


def _fill(call: Call[Form, Sizes], operands: Operands, outputs: Sequence[Tensor]) -> None:
    program = program_for(call.form, (*operands,), call.wanted)
    sizes = program.algebra.sizes(call.sizes.rows)
    values = _values(program, call, operands, [term for *_, term in program.stores()])
    for part, value in zip((p for t in outputs for p in t.split(sizes)), values, strict=True):
        part[...] = value


def run(call: Call[Form, Sizes], operands: Operands) -> list[Tensor]:
    _fill(call, operands, outputs := fused.allocate(call, operands))
    return outputs


def prepared(plan: Plan[Form, Sizes]) -> Program:
    """Return a plan's program, once its operands are sure to be dense and to have its rows."""
    program = program_for(plan.call.form, (*plan.inputs,), plan.call.wanted)
    rows, lines, length = plan.call.sizes
    if sum(sizes := program.algebra.sizes(rows)) != rows or min(sizes) < 1:
        raise ValueError(f"nthgrad: a jet must have the rows of its algebra, got {rows}.")
    plan.real, steps = real_for(program, plan.real), (lines * length, length, 1)
    plan.require(
        lambda _, given: all(
            n == 1 or a == b for n, a, b in zip(given.shape, given.strides, steps, strict=True)
        )
    )
    return program


def is_too_long(program: Program) -> bool:
    return len(program.nodes) > _MOST_NODES


def take_over(plan: Plan[Form, Sizes]) -> None:
    """Fill in a plan that has no kernel."""

    def launch(tensors: Operands) -> None:
        outputs = [tensors[RESULT + name] for name in plan.results]
        _fill(plan.call, {name: tensors[name] for name in plan.inputs}, outputs)

    plan.launches.append(launch)


fused.register(PORTABLE, run)
