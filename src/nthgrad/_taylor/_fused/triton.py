"""The Triton kernel for a function of jets. A tile holds whole lines, and wide parts are loops."""

import math
from typing import NamedTuple

from nthgrad._graphs import graph
from nthgrad._graphs.graph import Node, Term
from nthgrad._jit import elementary
from nthgrad._jit.numbers import ELEMENTS, Element
from nthgrad._jit.plan import RESULT, Plan, register_plan
from nthgrad._jit.triton import source
from nthgrad._jit.triton.backend import TRITON
from nthgrad._jit.triton.launch import Launch
from nthgrad._jit.triton.source import Tile, Total
from nthgrad._taylor._fused import portable
from nthgrad._taylor._fused.form import Form, Program, Sizes, fused

_TILE, _LONGEST_LINE = 256, 4096


class _Spec(NamedTuple):
    program: Program
    real: Element
    shape: tuple[int, int]


def write_jet(kernel: source.Program, spec: _Spec) -> None:
    program = spec.program
    width, length = kernel.integer("width"), kernel.integer("length")
    line = kernel.number() * spec.shape[0] + kernel.lanes(spec.shape, 0)
    column = kernel.lanes(spec.shape, 1)
    exists = (line < kernel.integer("lines")) & (column < length)

    def offset(part: int, row: Tile | int) -> Tile:
        narrow, wide = program.place(part)
        first = width * wide + narrow + (row if program.algebra.wide[part] else 0)
        return (first * kernel.integer("lines") + line) * length + column

    def evaluate(terms: list[Term], values: dict[Node, Tile], row: Tile | int) -> None:
        for node in graph.needed_for(terms, lambda node: node in values):
            first = node.arguments[0]
            if node.kind == graph.LOAD:
                value = kernel.load(first, offset(node.arguments[1], row), exists).to(spec.real)
            elif node.kind == graph.NUMBER:
                value = kernel.real(f"number {first}", spec.real)
            elif node.kind == graph.SUM:
                value = values[first].where(exists, 0).sum(1)
            elif node.kind == graph.MAX:
                value = values[first].where(exists, -math.inf).max(1)
            else:
                value = graph.evaluated(node, values.__getitem__, elementary)
            values[node] = value

    def store(is_wide: bool, values: dict[Node, Tile], row: Tile | int) -> None:
        for name, part, term in program.stores():
            if program.algebra.wide[part] == is_wide:
                evaluate([term], values, row)
                value = values[term] if isinstance(term, Node) else kernel.constant(term, spec.real)
                kernel.store(RESULT + name, offset(part, row), value, exists)

    narrow: dict[Node, Tile] = {}
    for node in program.nodes:
        if node.kind == graph.SUM_WIDE:
            total = Total(kernel, spec.real, spec.shape if node.is_along else (spec.shape[0], 1))
            with kernel.loop(width) as row:
                evaluate(node.sources, inside := dict(narrow), row)
                total.add(inside[node.sources[0]])
            narrow[node] = total.value
        elif not node.is_wide:
            evaluate([node], narrow, 0)
    store(False, narrow, 0)
    if any(program.algebra.wide):
        with kernel.loop(width) as row:
            store(True, dict(narrow), row)


def _fill(plan: Plan[Form, Sizes], deterministic: bool) -> None:
    program, (rows, lines, length) = portable.prepared(plan), plan.call.sizes
    if portable.is_too_long(program) or length > _LONGEST_LINE:
        portable.take_over(plan)
        return
    columns = 1 << (length - 1).bit_length()
    spec = _Spec(program, ELEMENTS[plan.real], (max(1, _TILE // columns), columns))
    integers = {"lines": lines, "length": length, "width": program.algebra.width(rows)}
    numbers = {f"number {n}": number for n, number in enumerate(plan.call.form.floats())}
    tensors, programs = plan.inputs | plan.buffers, -(-lines // spec.shape[0])
    plan.launches.append(Launch(write_jet, spec, tensors, integers, programs, numbers))


register_plan(fused, TRITON, _fill)
