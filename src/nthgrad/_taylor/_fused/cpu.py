"""The CPU kernel for a function of jets.

A task takes one *line* at a time: a run that layer norm or softmax acts along, or else any few
hundred elements. The graph is cut into *passes*, each one loop along the line, over a wide part's
rows, over both or over neither. What a later pass needs waits on the stack.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from nthgrad._graphs import graph
from nthgrad._graphs.graph import Node, Term
from nthgrad._jit import elementary
from nthgrad._jit.llvm import lanes
from nthgrad._jit.llvm.backend import CPU, threads_for
from nthgrad._jit.llvm.builder import Builder, Variable
from nthgrad._jit.llvm.compiler import compiled
from nthgrad._jit.llvm.scripts import ScriptStep
from nthgrad._jit.llvm.target import Target
from nthgrad._jit.llvm.values import Index, Pointer, Value
from nthgrad._jit.numbers import ELEMENTS, F64, Element
from nthgrad._jit.plan import RESULT, Plan, register_plan
from nthgrad._taylor._fused import portable
from nthgrad._taylor._fused.form import Form, Program, Sizes, fused

_LINE, _STACK_BYTES = 512, 1 << 18


class _Pass(NamedTuple):
    stage: int
    is_wide: bool
    is_along: bool


class _Schedule:
    """Each node's pass, and the nodes that are kept. Masks, and what varies both ways, are not."""

    def __init__(self, program: Program) -> None:
        self.nodes = graph.needed_for((t for *_, t in program.stores()), self.is_leaf)
        self.passes: dict[Node, _Pass] = {}
        self.kept = {node for node in self.nodes if node.kind in graph.REDUCTIONS}
        for node in self.nodes:
            runs = node.sources[0] if node.kind in graph.REDUCTIONS else node
            self.passes[node] = self._first_pass(node.sources, runs.is_wide, runs.is_along)
            self._keep(node.sources, self.passes[node])
        self.stores: dict[_Pass, list[tuple[str, int, Term]]] = {}
        for name, part, term in program.stores():
            sources = [term] if isinstance(term, Node) else []
            own = self._first_pass(sources, program.algebra.wide[part], True)
            self.stores.setdefault(own, []).append((name, part, term))
            self._keep(sources, own)

    def is_leaf(self, node: Node) -> bool:
        return node.kind in (graph.LOAD, graph.NUMBER)

    def _first_pass(self, sources: list[Node], *loops: bool) -> _Pass:
        stages = [
            self.passes[n].stage + (n.kind in graph.REDUCTIONS or self.passes[n][1:] != loops)
            for n in sources
            if not self.is_leaf(n)
        ]
        return _Pass(max(stages, default=0), *loops)

    def _keep(self, sources: list[Node], user: _Pass) -> None:
        for node in sources:
            if self.passes.get(node, user) == user or (node.is_wide and node.is_along):
                continue
            if node.kind in graph.COMPARISONS:
                self._keep(node.sources, user)
            else:
                self.kept.add(node)


class _Spec(NamedTuple):
    program: Program
    tensors: tuple[tuple[str, Element], ...]
    real: Element
    lanes: int
    is_whole: bool  # Whether every line is whole vectors.
    room_along: int
    room_wide: int

    def room(self, node: Node) -> int:
        return self.room_along if node.is_along else self.room_wide if node.is_wide else 1


class _Line:
    def __init__(self, builder: Builder, spec: _Spec, start: Value, count: Value) -> None:
        self._builder, self._spec, self._start, self._count = builder, spec, start, count
        self._schedule = _Schedule(spec.program)
        kept = [node for node in self._schedule.nodes if node in self._schedule.kept]
        self._stack = {node: builder.array(spec.real, spec.room(node)) for node in kept}

    def write(self) -> None:
        schedule = self._schedule
        for own in sorted({*schedule.stores, *(schedule.passes[n] for n in self._stack)}):
            kept = [node for node in self._stack if schedule.passes[node] == own]
            for node in (node for node in kept if node.kind == graph.SUM_WIDE):
                self._stack[node].clear(self._spec.room(node))
            with self._loop(own.is_wide, self._builder.integer("width"), 1) as self._row:
                self._write_row(own, kept)

    @contextlib.contextmanager
    def _loop(self, is_needed: bool, stop: Value, step: int) -> Iterator[Index]:
        with self._builder.loop(0, stop, step) if is_needed else contextlib.nullcontext(0) as index:
            yield index

    def _write_row(self, own: _Pass, kept: list[Node]) -> None:
        builder, spec, stores = self._builder, self._spec, self._schedule.stores.get(own, [])
        neutral = {graph.SUM: 0, graph.MAX: -math.inf}
        totals = {
            node: Variable(builder.constant(neutral[node.kind], spec.real, spec.lanes))
            for node in kept
            if node.kind in neutral
        }
        with self._loop(own.is_along, self._count, spec.lanes) as self._at:
            self._values: dict[Node, Value] = {}
            terms = [node.sources[0] if node.kind in graph.REDUCTIONS else node for node in kept]
            for node in graph.needed_for(
                [*terms, *(term for *_, term in stores)], lambda node: self._is_known(node, own)
            ):
                self._values[node] = graph.evaluated(node, self._value, elementary)
            for node, value in zip(kept, map(self._value, terms), strict=True):
                if node in totals:
                    if not spec.is_whole:
                        inside = lanes.first(self._count - self._at, spec.lanes)
                        value = value.where(inside, neutral[node.kind])
                    totals[node].value = _joined(node, totals[node].value, value)
                else:
                    slot, value = self._slot(node), self._spread(value) if own.is_along else value
                    (slot.accumulate if node.kind == graph.SUM_WIDE else slot.store)(value)
            for name, part, term in stores:
                self._store(self._address(RESULT + name, part), term)
        for node, total in totals.items():
            value = total.value
            while (half := value.width // 2) > 0:
                value = _joined(node, *(value.shuffle(range(n, n + half)) for n in (0, half)))
            self._slot(node).store(value[0])

    def _is_known(self, node: Node, own: _Pass) -> bool:
        is_earlier = node.kind in graph.REDUCTIONS or self._schedule.passes.get(node) != own
        return self._schedule.is_leaf(node) or (node in self._stack and is_earlier)

    def _value(self, node: Node) -> Value:
        if node not in self._values:
            self._values[node] = self._load(node)
        return self._values[node]

    def _load(self, node: Node) -> Value:
        spec = self._spec
        if node.kind == graph.NUMBER:
            return self._builder.pointer("numbers", F64)[node.arguments[0]].to(spec.real)
        if node in self._stack:
            return self._slot(node).load(spec.lanes if node.is_along else None)
        address = self._address(*node.arguments)
        if spec.is_whole:
            return address.load(spec.lanes).to(spec.real)
        rest = self._count - self._at
        return lanes.load_first(address, rest, spec.lanes).to(spec.real)

    def _spread(self, term: Value | float) -> Value:
        return self._builder.constant(0, self._spec.real, self._spec.lanes).like(term)

    def _store(self, address: Pointer, term: Term) -> None:
        value = self._spread(self._value(term) if isinstance(term, Node) else term)
        if self._spec.is_whole:
            address.store(value)
        else:
            lanes.store_first(address, value, self._count - self._at)

    def _slot(self, node: Node) -> Pointer:
        return self._stack[node] + (self._at if node.is_along else self._row if node.is_wide else 0)

    def _address(self, name: str, part: int) -> Pointer:
        builder, program = self._builder, self._spec.program
        narrow, wide = program.place(part)
        row = builder.integer("width") * wide + narrow + self._row * program.algebra.wide[part]
        first = builder.pointer(name, dict(self._spec.tensors)[name])
        return first + (row * builder.integer("elements") + self._start) + self._at


def _joined(reduction: Node, a: Value, b: Value) -> Value:
    return a + b if reduction.kind == graph.SUM else a.where(a > b, b)


def write_jet(builder: Builder, spec: _Spec) -> None:
    span = builder.integer("span")
    with builder.tasks() as task, builder.share(task, builder.integer("lines")) as line:
        count = (builder.integer("elements") - line * span).clamp_max(span)
        _Line(builder, spec, line * span, count).write()


def step(
    program: Program,
    form: Form,
    sizes: Sizes,
    tensors: Mapping[str, torch.dtype],
    working: torch.dtype,
    threads: int,
    processor: Target,
) -> ScriptStep | None:
    """Return the kernel for dense tensors with these names, unless it would be too large."""
    (rows, lines, length), real = sizes, ELEMENTS[portable.real_for(program, working)]
    elements, width = lines * length, program.algebra.width(rows)
    is_reduced = any(node.kind in (graph.SUM, graph.MAX) for node in program.nodes)
    span = length if is_reduced else _LINE
    room = 1 << (span - 1).bit_length()
    count = min(processor.lanes(real), max(room, 4))
    is_whole = not (span % count or elements % count)
    room_wide = max(64, 1 << width.bit_length()) if is_reduced else 1
    spec = _Spec(program, (), real, count, is_whole, max(room, count), room_wide)
    needed = sum(map(spec.room, _Schedule(program).kept)) * real.bits // 8
    if portable.is_too_long(program) or needed > _STACK_BYTES:
        return None
    spec = spec._replace(tensors=(*((name, ELEMENTS[dtype]) for name, dtype in tensors.items()),))
    integers = {"span": span, "lines": -(-elements // span), "elements": elements, "width": width}
    integers["tasks"] = threads_for(rows * elements, threads)
    numbers = torch.tensor(form.floats(), dtype=torch.float64, device="cpu")
    return ScriptStep(compiled(write_jet, spec, processor), {**integers, "numbers": numbers})


def _fill(plan: Plan[Form, Sizes], threads: int, processor: Target) -> None:
    program, (form, sizes, *_) = portable.prepared(plan), plan.call
    tensors = {name: layout.dtype for name, layout in (plan.inputs | plan.buffers).items()}
    if found := step(program, form, sizes, tensors, plan.real, threads, processor):
        launch, plan.constants = found.alone()
        plan.launches.append(launch)
    else:
        portable.take_over(plan)


register_plan(fused, CPU, _fill)
