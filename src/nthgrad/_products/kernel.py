"""The CPU kernel for sums of matrix products, with any strides.

A *panel* of the right factor is copied to the stack, where it stays in the first cache. The left
factor's rows then pass it a few at a time, with their sums in registers.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad._core.operands import Layout
from nthgrad._jit.llvm import lanes
from nthgrad._jit.llvm.backend import threads_for
from nthgrad._jit.llvm.builder import Builder, Variable
from nthgrad._jit.llvm.compiler import compiled
from nthgrad._jit.llvm.scripts import ScriptStep
from nthgrad._jit.llvm.target import Target
from nthgrad._jit.llvm.transposes import load_columns
from nthgrad._jit.llvm.values import Pointer, Value
from nthgrad._jit.numbers import ELEMENTS, F64, I64, Element

Term = tuple[int, int, int, float]  # The places of a result and its two factors, and a weight.
ONE: tuple[Term, ...] = ((0, 0, 0, 1.0),)

_DEPTH, BLOCK_ROWS = 128, 480  # Of a panel, and of the left rows that stay in the second cache.
_TURNED = 4  # Rows of a panel that are transposed at once.


class _Spec(NamedTuple):
    real: Element
    lanes: int
    rows: int
    vectors: int
    is_whole: bool  # Whether the columns are whole panels.
    is_strided: bool  # Whether the right factor's columns are not adjacent.
    is_transposed: bool  # Whether its rows are, instead.
    fetches_left: bool
    fetches_right: bool


def _pack(
    builder: Builder, spec: _Spec, b: Pointer, depth: Value, rest: Value, weight: Value
) -> Pointer:
    panel = builder.array(spec.real, _DEPTH * spec.vectors * spec.lanes)
    step = builder.integer("b.4") if spec.is_strided else 1
    if spec.is_transposed:
        done = depth // _TURNED * _TURNED
        with builder.loop(0, spec.vectors * spec.lanes, spec.lanes) as first:
            columns = [b + (first + n).clamp_max(rest - 1) * step for n in range(spec.lanes)]
            for low, high, count in (0, done, _TURNED), (done, depth, 1):
                with builder.loop(low, high, count) as k:
                    for n, vector in enumerate(load_columns([at + k for at in columns], count)):
                        line = panel + (k + n) * (spec.vectors * spec.lanes)
                        (line + first).store(vector * weight)
        return panel
    with builder.loop(0, depth) as k:
        for start in range(0, spec.vectors * spec.lanes, spec.lanes):
            source = b + (k * builder.integer("b.3") + step * start)
            if spec.is_whole and not spec.is_strided:
                vector = source.load(spec.lanes)
            else:
                vector = lanes.load_first(source, rest - start, spec.lanes, step)
            (panel + (k * (spec.vectors * spec.lanes) + start)).store(vector * weight)
    return panel


def _sums(
    builder: Builder, spec: _Spec, rows: list[Pointer], panel: Pointer, depth: Value, ahead: Pointer
) -> list[list[Value]]:
    """`ahead` is a part of the right factor that comes later."""
    zero = builder.constant(0, spec.real, spec.lanes)
    sums = [[Variable(zero) for _ in range(spec.vectors)] for _ in rows]
    with builder.loop(0, depth) as k:
        if spec.fetches_left:
            step = builder.integer("a ahead") + k * builder.integer("a step")
            (rows[0] + step).prefetch(near=False)
        if spec.fetches_right:
            (ahead + k * builder.integer("b.3")).prefetch(near=False)
        line = panel + k * (spec.vectors * spec.lanes)
        vectors = [(line + n * spec.lanes).load(spec.lanes) for n in range(spec.vectors)]
        for row, own in zip(rows, sums, strict=True):
            factor = row[k * builder.integer("a.4")].broadcast(spec.lanes)
            for total, vector in zip(own, vectors, strict=True):
                total.value = total.value.addcmul(factor, vector)
    return [[total.value for total in own] for own in sums]


def _store(spec: _Spec, row: Pointer, sums: list[Value], rest: Value, is_added: bool) -> None:
    for n, total in enumerate(sums):
        place, count = row + n * spec.lanes, rest - n * spec.lanes
        if spec.is_whole:
            (place.accumulate if is_added else place.store)(total)
        else:
            before = lanes.load_first(place, count, spec.lanes) if is_added else None
            lanes.store_first(place, total if before is None else total + before, count)


def write_products(builder: Builder, spec: _Spec) -> None:
    size = builder.integer
    with builder.tasks() as task, builder.share(task, size("items")) as item:
        entry, first = item // size("blocks"), item % size("blocks") * size("block rows")
        stop = (first + size("block rows")).clamp_max(size("rows"))
        with builder.loop(0, size("terms")) as term:
            table = builder.pointer("table", I64) + term * 4
            out, a, b = (
                builder.pointer(name, spec.real)
                + table[place] * size(f"{name}.0")
                + entry // size("inner") * size(f"{name}.1")
                + entry % size("inner") * size(f"{name}.2")
                for place, name in enumerate(("out", "a", "b"))
            )
            weight = builder.pointer("weights", F64)[term].to(spec.real)
            with (
                builder.loop(0, size("depth"), _DEPTH) as k,
                builder.loop(0, size("columns"), spec.vectors * spec.lanes) as column,
            ):
                depth, rest = (size("depth") - k).clamp_max(_DEPTH), size("columns") - column
                corner = b + (k * size("b.3") + column * size("b.4"))
                panel = _pack(builder, spec, corner, depth, rest, weight)
                with builder.loop(first, stop, spec.rows) as top:
                    rows = [(top + n).clamp_max(stop - 1) for n in range(spec.rows)]
                    starts = [a + (row * size("a.3") + k * size("a.4")) for row in rows]
                    for row in rows:  # The sums take long enough for their places to arrive.
                        (out + (row * size("out.3") + column)).prefetch_range(
                            spec.vectors * spec.lanes
                        )
                    ahead = (top - first) // spec.rows % spec.vectors * spec.lanes
                    sums = _sums(
                        builder, spec, starts, panel, depth, corner + (size("b ahead") + ahead)
                    )
                    for is_added in builder.either((table[3] + k) > 0):
                        for n, own in enumerate(sums):
                            with builder.when(top + n < stop):
                                _store(
                                    spec,
                                    out + (rows[n] * size("out.3") + column),
                                    own,
                                    rest,
                                    is_added,
                                )


def step(
    terms: Sequence[Term], layouts: Sequence[Layout], adds: bool, threads: int, processor: Target
) -> ScriptStep:
    """The tensors are the result and the factors. Each has the terms' axis, and two for a batch.

    The result's columns are adjacent, no length is zero, and every one of its places has a term.
    """
    out, a, b = layouts
    (_, outer, inner, rows, columns), depth, real = out.shape, a.shape[4], ELEMENTS[out.dtype]
    count = min(processor.lanes(real), max(4, 1 << (columns - 1).bit_length()))
    needed, (most, registers) = -(-columns // count), (4, 24) if processor.has_masks else (2, 12)
    vectors = -(-needed // -(-needed // most))
    height = min(registers // vectors, 8, rows)
    is_strided = b.strides[4] != 1 and columns > 1
    # A prefetch takes a turn from the sums, and pays only where a factor is used just a few times.
    is_tall, is_deep = rows > BLOCK_ROWS and needed == vectors, depth > 8 * _DEPTH
    is_whole = columns % (vectors * count) == 0
    is_transposed = is_strided and b.strides[3] == 1
    reading = is_whole, is_strided, is_transposed, is_tall or is_deep, is_deep
    spec = _Spec(real, count, height, vectors, *reading)

    threads = threads_for(len(terms) * outer * inner * rows * columns * depth // 32, threads)
    blocks = max(-(-rows // BLOCK_ROWS), -(-threads // (outer * inner)))
    block_rows = -(-rows // (blocks * height)) * height
    blocks = -(-rows // block_rows)
    integers = {"rows": rows, "columns": columns, "depth": depth, "inner": inner, "tasks": threads}
    integers |= {"blocks": blocks, "block rows": block_rows, "terms": len(terms)}
    integers["b ahead"] = _DEPTH * b.strides[3]
    if a.strides[4] == 1:
        integers |= {"a ahead": height * a.strides[3], "a step": height}
    else:
        integers |= {"a ahead": _DEPTH * a.strides[4], "a step": a.strides[4]}
    integers["items"] = outer * inner * blocks
    for name, layout in zip(("out", "a", "b"), layouts, strict=True):
        integers |= {f"{name}.{axis}": stride for axis, stride in enumerate(layout.strides)}
    firsts = {k: place for place, (k, *_) in reversed([*enumerate(terms)])}
    places = [[k, i, j, adds or firsts[k] != n] for n, (k, i, j, _) in enumerate(terms)]
    table = torch.tensor(places, dtype=torch.int64, device="cpu")
    weights = torch.tensor([term[3] for term in terms], dtype=torch.float64, device="cpu")
    constants = {"table": table, "weights": weights}
    return ScriptStep(compiled(write_products, spec, processor), {**integers, **constants})


@functools.lru_cache(maxsize=512)
def planned(
    terms: Sequence[Term], layouts: tuple[Layout, ...], adds: bool, threads: int, processor: Target
) -> Callable[[Tensor, Tensor, Tensor], None]:
    launch, constants = step(terms, layouts, adds, threads, processor).alone()
    run = launch.by_place(["out", "a", "b", *constants])
    return lambda *tensors: run([*tensors, *constants.values()])
