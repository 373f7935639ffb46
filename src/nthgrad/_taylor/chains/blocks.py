"""A chain's two passes, as scripts of the usual kernels.

Value i is what goes into layer i. A *block* holds all the rows of a few points, as one matrix.
The forward pass keeps the linear layers' results, block by block. The backward pass computes the
activations again.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from nthgrad._core.memory import dense_strides
from nthgrad._core.operands import Layout
from nthgrad._jit.llvm import lanes
from nthgrad._jit.llvm.backend import threads_for
from nthgrad._jit.llvm.builder import Builder
from nthgrad._jit.llvm.compiler import compiled
from nthgrad._jit.llvm.scripts import Address, Script, ScriptStep
from nthgrad._jit.llvm.target import Target
from nthgrad._jit.llvm.values import LINE_BYTES
from nthgrad._jit.numbers import ELEMENTS, Element
from nthgrad._jit.plan import RESULT
from nthgrad._products import kernel
from nthgrad._taylor._fused import cpu
from nthgrad._taylor._fused.form import Form, Sizes, program_for

LINEAR = "linear"
_BLOCK_BYTES, _LEAST_ROWS = 1 << 17, 192  # A few blocks fit the second cache, and repay a panel.
_NARROW = 16  # From so few inputs, computing a layer again is quicker than reading it from memory.


class Layer(NamedTuple):
    function: str  # `LINEAR`, or a fused function.
    width: int  # Of its result.
    numbers: tuple[float, ...] = ()
    has_bias: bool = False


class Chain(NamedTuple):
    algebra: str
    rows: int
    batch: tuple[int, ...]
    width: int
    dtype: torch.dtype
    layers: tuple[Layer, ...]
    is_uniform: bool  # Whether all points have the same rows after the first, going in.

    @property
    def points(self) -> int:
        return math.prod(self.batch)


class Pass(NamedTuple):
    script: Script
    threads: int
    made: dict[str, Layout]  # The tensors that it fills.
    summed: dict[str, Layout]  # Those that it adds to. Each thread has its own.


class _NoKernel(Exception):
    """An activation's kernel would be too long."""


def write_copy(builder: Builder, spec: tuple[Element, bool]) -> None:
    (real, adds), size = spec, builder.integer
    count = builder.target.lanes(real)
    with builder.loop(0, size("rows")) as row, builder.loop(0, size("length"), count) as at:
        source, target = (builder.pointer(n, real) + (row * size(f"{n}.0") + at) for n in "ab")
        for is_whole in builder.either((rest := size("length") - at) >= count):
            if is_whole:
                (target.accumulate if adds else target.store)(source.load(count))
            else:
                value = lanes.load_first(source, rest, count)
                value = value + lanes.load_first(target, rest, count) if adds else value
                lanes.store_first(target, value, rest)


class _Matrix(NamedTuple):
    address: Address
    shape: tuple[int, int]
    strides: tuple[int, int]

    @property
    def T(self) -> "_Matrix":
        return _Matrix(self.address, self.shape[::-1], self.strides[::-1])

    def first(self, rows: int) -> "_Matrix":
        return self._replace(shape=(rows, self.shape[1]))


class _Writer:
    """The steps for a block of `count` points, where the usual one has `usual`."""

    def __init__(self, chain: Chain, usual: int, count: int, threads: int, host: Target) -> None:
        self._chain, self._usual, self._count = chain, usual, count
        self._threads, self._host, self._size = threads, host, chain.dtype.itemsize
        self._widths = [chain.width, *(layer.width for layer in chain.layers)]
        self._room = -(-chain.rows * usual * max(self._widths) // LINE_BYTES) * LINE_BYTES
        self._reach = 0
        self._ones = torch.ones(count, dtype=chain.dtype, device="cpu")
        self.made: dict[str, Layout] = {}
        self.summed: dict[str, Layout] = {}

    def _block(self, address: Address, i: int) -> _Matrix:
        width = self._widths[i]
        return _Matrix(address, (self._chain.rows * self._count, width), (width, 1))

    def _scratch(self, i: int, *busy: _Matrix) -> _Matrix:
        size = self._room * self._size
        places = (Address("scratch", n * size * self._threads, 0, size) for n in itertools.count())
        address = next(own for own in places if all(own != each.address for each in busy))
        self._reach = max(self._reach, address.offset // self._size + self._threads * self._room)
        self._make("scratch", self._reach)
        return self._block(address, i)

    def _kept(self, i: int) -> _Matrix:
        step = self._chain.rows * self._usual * self._widths[i] * self._size
        return self._block(Address(f"kept {i}", per_block=step), i)

    def _make(self, name: str, *shape: int) -> str:
        self.made[name] = Layout(shape, dense_strides(shape, range(len(shape))), self._chain.dtype)
        return name

    def _stack(self, name: str, i: int) -> str:
        return self._make(name, self._chain.rows, *self._chain.batch, self._widths[i])

    def _copy(self, source: str | _Matrix, target: str | _Matrix, adds: bool = False) -> ScriptStep:
        """Copy between a block, and a whole stack with this name."""
        chain, arguments = self._chain, dict[str, int | Address]()
        width = next(each.shape[1] for each in (source, target) if isinstance(each, _Matrix))
        for name, each in zip("ab", (source, target), strict=True):
            if isinstance(each, str):
                arguments[name] = Address(each, per_block=self._usual * width * self._size)
            else:
                arguments[name] = each.address
            arguments[f"{name}.0"] = width * (
                chain.points if isinstance(each, str) else self._count
            )
        arguments |= {"rows": chain.rows, "length": self._count * width}
        return ScriptStep(
            compiled(write_copy, (ELEMENTS[chain.dtype], adds), self._host), arguments
        )

    def _of_first_point(self, block: _Matrix) -> _Matrix:
        """Return its rows after the value."""
        width, step = block.shape[1], self._count * block.shape[1]
        return _Matrix(
            block.address.moved(step * self._size), (self._chain.rows - 1, width), (step, 1)
        )

    def _repeat(self, first: _Matrix) -> ScriptStep:
        """Copy each point's rows from the point before, which must be at least a vector away."""
        (rows, width), step = first.shape, first.strides[0]
        places = {"a": first.address, "b": first.address.moved(width * self._size)}
        lengths = {"a.0": step, "b.0": step, "rows": rows, "length": step - width}
        code = compiled(write_copy, (ELEMENTS[self._chain.dtype], False), self._host)
        return ScriptStep(code, {**places, **lengths})

    def _product(
        self, out: _Matrix, a: _Matrix | None, b: _Matrix, adds: bool = False
    ) -> ScriptStep:
        """Without `a`, take a matrix of ones."""
        left = a or _Matrix(b.address, (out.shape[0], b.shape[0]), (0, 0))
        dtype, given = self._chain.dtype, (out, left, b)
        layouts = [Layout((1, 1, 1, *m.shape), (0, 0, 0, *m.strides), dtype) for m in given]
        code, arguments = kernel.step(kernel.ONE, layouts, adds, 1, self._host)
        places = {"out": out.address, "a": a.address if a else self._ones, "b": b.address}
        return ScriptStep(code, {**arguments, **places})

    def _activation(
        self, i: int, given: dict[str, _Matrix], wanted: dict[str, _Matrix]
    ) -> ScriptStep:
        chain, layer = self._chain, self._chain.layers[i]
        form = Form.of(layer.function, chain.algebra, layer.numbers)
        blocks = given | {RESULT + name: block for name, block in wanted.items()}
        program, dtypes = (
            program_for(form, (*given,), (*wanted,)),
            dict.fromkeys(blocks, chain.dtype),
        )
        sizes = Sizes(chain.rows, self._count * layer.width, 1)
        if not (found := cpu.step(program, form, sizes, dtypes, chain.dtype, 1, self._host)):
            raise _NoKernel
        return ScriptStep(
            found.kernel, {**found.arguments, **{n: b.address for n, b in blocks.items()}}
        )

    def _dense(self, name: str, rows: int, columns: int) -> _Matrix:
        return _Matrix(Address(name), (rows, columns), (columns, 1))

    def _sum(self, name: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> _Matrix:
        """A vector is a matrix with one row."""
        self.summed[name] = Layout(shape, strides, self._chain.dtype)
        address = Address(name, per_thread=math.prod(shape) * self._size)
        return _Matrix(address, (math.prod(shape[:-1]), shape[-1]), (strides[0], strides[-1]))

    def _is_kept(self, i: int) -> bool:
        layers, is_cheap = self._chain.layers, i == 1 and self._chain.width <= _NARROW
        return 0 < i < len(layers) and layers[i - 1].function == LINEAR and not is_cheap

    def _layer(self, i: int, x: _Matrix, y: _Matrix) -> Iterator[ScriptStep]:
        if (layer := self._chain.layers[i]).function != LINEAR:
            yield self._activation(i, {"input": x}, {"value": y})
            return
        weight = self._dense(f"weight {i}", layer.width, x.shape[1])
        if not i and self._chain.is_uniform and min(x.shape[1], layer.width) > _NARROW:
            yield self._product(y.first(self._count), x.first(self._count), weight.T)
            yield self._product(self._of_first_point(y), self._of_first_point(x), weight.T)
            yield self._repeat(self._of_first_point(y))
        elif layer.width == 1:  # One output would fill one lane, so the lanes run over the points.
            yield self._product(y.T, weight, x.T)
        else:
            yield self._product(y, x, weight.T)
        if layer.has_bias:
            bias = self._dense(f"bias {i}", 1, layer.width)
            yield self._product(y.first(self._count), None, bias, True)

    def forward(self, shown: tuple[int, ...], keeps: bool) -> Iterator[ScriptStep]:
        yield self._copy("value 0", x := self._scratch(0))
        for i in range(len(self._chain.layers)):
            if keeps and self._is_kept(i + 1):
                self._stack((y := self._kept(i + 1)).address.tensor, i + 1)
            else:
                y = self._scratch(i + 1, x)
            yield from self._layer(i, x, y)
            if i + 1 in shown:
                yield self._copy(y, self._stack(f"value {i + 1}", i + 1))
            x = y

    def backward(self, seeded: tuple[int, ...], needed: frozenset[str]) -> Iterator[ScriptStep]:
        """`seeded` are the values that have cotangents."""
        layers, top = self._chain.layers, max(seeded)
        bottom = min(int(name.split()[1]) for name in needed) - ("value 0" in needed)
        values: dict[int, _Matrix] = {}  # Those of the layers that are next to be passed.
        above: _Matrix | None = None  # A linear layer's cotangent, waiting for the layer's input.
        yield self._copy(f"cotangent {top}", seed := self._scratch(top))

        def busy() -> list[_Matrix]:
            return [seed, *values.values(), *([above] if above else [])]

        def recall(i: int) -> Iterator[ScriptStep]:
            if i in values:
                return
            if self._is_kept(i):
                values[i] = self._kept(i)
            elif i:
                yield from recall(i - 1)
                values[i] = self._scratch(i, *busy())
                yield from self._layer(i - 1, values[i - 1], values[i])
            else:
                values[0] = self._scratch(0, *busy())
                yield self._copy("value 0", values[0])

        for i in reversed(range(max(bottom, 0), top)):
            values.pop(i + 1, None)
            if layers[i].function == LINEAR:
                below = self._scratch(i, *busy())
                if f"bias {i}" in needed:
                    total = self._sum(f"of bias {i}", (layers[i].width,), (1,))
                    yield self._product(total, None, seed.first(self._count), True)
                if i > bottom:
                    weight = self._dense(f"weight {i}", layers[i].width, self._widths[i])
                    yield self._product(below, seed, weight)
                above, seed = seed if f"weight {i}" in needed else None, below
                if above and not (i > max(bottom, 0) and layers[i - 1].function != LINEAR):
                    yield from recall(i)
                    yield self._weights_gradient(i, above, values[i])
                    above = None
            else:  # One kernel gives the gradient, and the input of the layer above.
                yield from recall(i)
                wanted = {"input": self._scratch(i, *busy())}
                if above:
                    wanted["value"] = self._scratch(i + 1, *busy(), wanted["input"])
                yield self._activation(i, {"input": values[i], "value": seed}, wanted)
                if above:
                    yield self._weights_gradient(i + 1, above, wanted["value"])
                above, seed = None, wanted["input"]
            if i in seeded and i > bottom:
                yield self._copy(f"cotangent {i}", seed, True)
        if "value 0" in needed:
            yield self._copy(seed, self._stack("of value 0", 0))

    def _weights_gradient(self, i: int, seed: _Matrix, x: _Matrix) -> ScriptStep:
        """The kernel's lanes run along its result's rows, which should fill them."""
        _, inputs = shape = seed.shape[1], x.shape[1]
        if inputs < min(shape[0], self._host.lanes(ELEMENTS[self._chain.dtype])):
            return self._product(
                self._sum(f"of weight {i}", shape, (1, shape[0])).T, x.T, seed, True
            )
        return self._product(self._sum(f"of weight {i}", shape, (inputs, 1)), seed.T, x, True)


def _block_points(chain: Chain) -> int:
    """An odd number keeps a block's rows in different sets of the cache. Threads play no part."""
    widest = max(chain.width, *(layer.width for layer in chain.layers))
    rows = max(_LEAST_ROWS, min(kernel.BLOCK_ROWS, _BLOCK_BYTES // widest // chain.dtype.itemsize))
    return rows // chain.rows | 1


@functools.lru_cache(maxsize=256)
def planned(
    write: Callable[..., Iterator[ScriptStep]],
    chain: Chain,
    options: tuple[object, ...],
    threads: int,
    host: Target,
) -> Pass | None:
    """`write` is `FORWARD` or `BACKWARD`. Return nothing if a kernel is lacking."""
    usual = min(_block_points(chain), chain.points)
    blocks = -(-chain.points // usual)
    elements = chain.rows * chain.points * sum(layer.width for layer in chain.layers)
    threads = min(blocks, threads_for(elements, threads))
    counts = usual, chain.points - (blocks - 1) * usual
    writers = [_Writer(chain, usual, count, threads, host) for count in counts]
    try:
        first, last = ([*write(writer, *options)] for writer in writers)
    except _NoKernel:
        return None
    return Pass(
        Script(first, last, blocks, threads, host), threads, writers[0].made, writers[0].summed
    )


FORWARD, BACKWARD = _Writer.forward, _Writer.backward
