"""From a tape to a graph of scalars, for one entry of the batch.

The steps are played on tensors of ones, and each tensor's memory gets a *shadow* of scalars. So
PyTorch itself splits its functions into ATen's operators, and lays out views and writes.
"""

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nthgrad._compiled import operators, tape
from nthgrad._compiled.tape import GIVEN, NUMBER, Layout, Player, TapeStep
from nthgrad._core.private import proxies, transforms
from nthgrad._core.private.census import Interceptor
from nthgrad._core.private.lowering import memory_of
from nthgrad._graphs.scalars import Graph, Refusal, Scalar, behind, require_small, substituted

_MOST_ELEMENTS = 4096  # Of a tensor.


class Function(NamedTuple):
    """A function of symbols, with each tensor's elements in a row."""

    graph: Graph
    arguments: list[Scalar]
    results: list[Scalar]
    inputs: list[list[Scalar]]
    numbers: list[Scalar]


class Batch(NamedTuple):
    """Leading axes that index separate problems. A tape is played with shorter ones."""

    shape: tuple[int, ...]
    short: tuple[int, ...]

    @classmethod
    def of(cls, shape: Sequence[int], steps: Sequence[TapeStep]) -> "Batch":
        """The short length occurs nowhere in the tape, so that nothing can be mistaken for it."""
        taken = {length for step in steps for shape, _ in step.layouts for length in shape}
        found = (leaf for step in steps for code in step.codes for leaf in tape.leaves(code))
        taken |= {abs(leaf[1]) for leaf in found if type(leaf) is not int and leaf[0] is int}
        short = next(length for length in itertools.count(2) if length not in taken)
        return cls((*shape,), tuple(min(length, short) for length in shape))

    @property
    def lengths(self) -> dict[int, int]:
        return dict(zip(self.shape, self.short, strict=True))

    def varies(self, shape: Sequence[int]) -> bool:
        """Whether a tensor of this shape has a part for each entry."""
        own = shape[: len(self.shape)]
        fits = len(own) == len(self.shape) and all(map(lambda a, b: a in (1, b), own, self.shape))
        return fits and math.prod(own) > 1

    def shortened(self, shape: Sequence[int]) -> tuple[int, ...]:
        if not self.varies(shape):
            return (*shape,)
        return *map(min, shape, self.short), *shape[len(self.shape) :]


class _Shadows:
    def __init__(self, graph: Graph, is_double: bool) -> None:
        self._graph, self._is_double = graph, is_double
        self._memory: dict[Hashable, tuple[Tensor, Any]] = {}
        self.frozen: set[Hashable] = set()  # Memory that the function must not write to.

    def has(self, value: object) -> bool:
        return isinstance(value, Tensor) and memory_of(value) in self._memory

    def freeze(self) -> None:
        self.frozen = {*self._memory}

    def of(self, tensor: Tensor) -> Any:
        """Return a view of the shadow. Memory that has none yet holds constants."""
        if (key := memory_of(tensor)) not in self._memory:
            length = tensor.untyped_storage().nbytes() // tensor.element_size()
            require_small(length, _MOST_ELEMENTS)
            numbers = tensor.as_strided([length], [1], 0).tolist()
            self._memory[key] = tensor, np.array([*map(self._graph.constant, numbers)], object)
        flat = self._memory[key][1][tensor.storage_offset() :]
        strides = [flat.itemsize * stride for stride in tensor.stride()]
        return np.lib.stride_tricks.as_strided(flat, tensor.shape, strides)

    def made(self, shape: Sequence[int], dtype: torch.dtype, nodes: Any) -> Tensor:
        tensor = torch.ones(shape, dtype=dtype, device="cpu")
        self.write(tensor, nodes)
        return tensor

    def write(self, tensor: Tensor, nodes: Any) -> None:
        if memory_of(tensor) in self.frozen:
            raise Refusal("it overwrites a tensor from outside")
        self.of(tensor)[...] = np.asarray(nodes, object).reshape(tensor.shape)

    def handle(self, aten: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, given = operators.base_name(aten), transforms.flatten((args, kwargs))[0]
        if name in operators.MAKERS or not any(map(self.has, given)):
            result = aten(*args, **kwargs)
            is_unset = "empty" in name and result.is_floating_point()
            return result.fill_(math.nan) if is_unset else result
        if aten.is_view:
            return aten(*args, **kwargs)
        # A write changes the real values, which constants are read from.
        nodes = self._apply(name, aten, args, kwargs)
        result = aten(*_harmless(name, args), **kwargs)
        results = [result] if isinstance(result, Tensor) else result
        flat = np.asarray(nodes, object)
        flat = (np.broadcast_to(flat, result.shape) if name in ("copy", "fill") else flat).ravel()
        source = args[name == "copy"].dtype if name in ("copy", "_to_copy") else torch.int64
        for tensor in results:
            own, flat = flat[: tensor.numel()], flat[tensor.numel() :]
            self.write(tensor, [self._stored(node, source, tensor.dtype) for node in own])
        return result

    def _stored(self, node: Scalar, source: torch.dtype, dtype: torch.dtype) -> Scalar:
        node = operators.converted(node, source, dtype)
        is_rounded = self._is_double and dtype == torch.float32 and node.kind != "single"
        return node.call("single") if is_rounded and not operators.is_flag(node) else node

    def _apply(self, name: str, aten: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in operators.BITWISE and all(each.dtype == torch.bool for each in args):
            name = operators.BITWISE[name]
        if name in ("_to_copy", "clone", "copy", "fill"):
            return self._array(args[name in ("copy", "fill")])
        if name in operators.EACH:
            formula = operators.EACH[name]
            each = np.frompyfunc(lambda *x: formula(*x, **kwargs), len(args), 1)
            return each(*map(self._array, args))
        found, structure = transforms.flatten(args)
        is_lookup = name in operators.LOOKUPS and any(map(self.has, found[1:]))
        if is_lookup and any(getattr(each, "dtype", None) == torch.bool for each in found[1:]):
            raise Refusal("it indexes with a mask that depends on its arguments")
        if is_lookup or name in operators.WHOLE:
            arrays = (self.of(each) if isinstance(each, Tensor) else each for each in found)
            formula = (operators.LOOKUPS if is_lookup else operators.WHOLE)[name]
            return formula(*transforms.unflatten(arrays, structure), **kwargs)
        if operators.is_linear(name):
            return self._linear(name, aten, args, kwargs)
        raise Refusal(f"it calls {name}, which has no formula for kernels")

    def _array(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.of(value)
        return np.array(value if value is None else self._graph.constant(value), object)

    def _linear(self, name: str, aten: Any, args: Any, kwargs: dict[str, Any]) -> list[Scalar]:
        """Find its matrix by giving it one element at a time, in float64."""
        found, structure = transforms.flatten((args, kwargs))
        first = args[0] if isinstance(args[0], (tuple, list)) else args[:1]
        sources: list[tuple[Any, Any]] = []
        for place, each in enumerate(found):
            if isinstance(each, torch.dtype) and not each.is_floating_point:
                raise Refusal(f"it calls {name} for integers")
            if not isinstance(each, Tensor):
                found[place] = torch.float64 if isinstance(each, torch.dtype) else each
            elif each.is_floating_point() or any(each is tensor for tensor in first):
                found[place] = torch.zeros(each.shape, dtype=torch.float64, device="cpu")
                sources.append((found[place].view(-1).numpy(), self.of(each).ravel()))
            elif self.has(each):
                raise Refusal(f"it calls {name} with indices that depend on its arguments")
        args, kwargs = transforms.unflatten(found, structure)

        def call() -> Any:
            given = (args[0].clone(), *args[1:]) if proxies.writes(aten) else args
            result = aten(*given, **kwargs)
            parts = [result] if isinstance(result, Tensor) else result
            return np.concatenate([part.numpy().ravel() for part in parts])

        offset, elements = call(), [(v, n, x) for v, own in sources for n, x in enumerate(own)]
        totals, foretold = [*map(self._graph.constant, offset.tolist())], offset.copy()
        point = np.cos(np.arange(len(elements)))
        for (values, place, node), number in zip(elements, point, strict=True):
            values[place] = 1
            column, values[place] = call(), 0
            for row in ((column != offset) & (column == column)).nonzero()[0].tolist():
                weight = float(column[row] - offset[row])
                totals[row], foretold[row] = (
                    totals[row] + node * weight,
                    foretold[row] + number * weight,
                )
        for (values, place, _), number in zip(elements, point, strict=True):
            values[place] = number
        if not np.allclose(call(), foretold, 1e-12, 1e-12, equal_nan=True):
            raise Refusal(f"it calls {name} with options that are not linear")
        return totals


def require_few(steps: Sequence[TapeStep], inputs: Sequence[Layout], batch: Batch) -> None:
    """Refuse a large function before any work is spent on it."""
    lengths, layouts = batch.lengths, [*inputs, *(each for step in steps for each in step.layouts)]
    sizes = [math.prod(lengths.get(length, length) for length in shape) for shape, _ in layouts]
    require_small(max(sizes), _MOST_ELEMENTS)
    require_small(sum(sizes[: len(inputs)]), _MOST_ELEMENTS)


def scalarised(
    steps: Sequence[TapeStep], inputs: Sequence[Layout], numbers: int, batch: Batch
) -> Function:
    graph, dtype = Graph(), steps[0].layouts[-1][1]
    shadows = _Shadows(graph, dtype == torch.float64)

    def fresh(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        symbols = graph.symbols(math.prod(shape := batch.shortened(shape)))
        is_mask = dtype == torch.bool
        return shadows.made(shape, dtype, [each > 0 for each in symbols] if is_mask else symbols)

    with proxies.Isolated():
        symbols = graph.symbols(numbers)
        player = Player([fresh(*layout) for layout in inputs], [None] * numbers, batch.lengths, [])
        shadows.freeze()
        starts: list[tuple[list[Scalar], set[Hashable]]] = []

        def nodes(step: TapeStep, code: Any) -> list[Any]:
            return [shadows.of(each).copy() for each in player.decode(step, code)]

        for step in steps[:-1]:
            if step.function == GIVEN:
                frozen = shadows.frozen
                shadows.freeze()
                given = player.keep(step, [fresh(*layout) for layout in step.layouts])
                starts.append(([x for each in given for x in shadows.of(each).flat], frozen))
            elif tape.is_inner(step):
                (arguments, shadows.frozen), found = starts.pop(), nodes(step, step.codes[0])
                others = (nodes(step, code) for code in step.codes[1:])
                solved = step.function.on_scalars(arguments, _flat(found), *others)
                pairs = zip(step.layouts, solved, strict=True)
                player.keep(step, [shadows.made(*layout, each) for layout, each in pairs])
            else:
                _play(step, player, shadows, symbols, dtype)
        results = nodes(steps[-1], steps[-1].codes[0])
        arrays = [np.frompyfunc(_symbol, 1, 1)(shadows.of(each)) for each in player.inputs]
    whole = Function(graph, starts[0][0], _flat(results), [_flat([a]) for a in arrays], symbols)
    if math.prod(batch.shape) == 1:
        return whole
    if results[0].shape[: len(batch.short)] != batch.short:
        raise Refusal("its result does not start with the batch's axes")
    return _one_entry(whole, batch, [shape for shape, _ in inputs])


def _harmless(name: str, args: Any) -> Any:
    """An index that was computed from ones may lie outside its tensor."""
    if name not in operators.LOOKUPS:
        return args
    found, structure = transforms.flatten(args)
    zeros = (0 * each if getattr(each, "dtype", None) == torch.int64 else each for each in found)
    return transforms.unflatten(zeros, structure)


def _symbol(node: Scalar) -> Scalar:
    return node.arguments[1] if node.arguments else node


def _flat(arrays: Sequence[Any]) -> list[Scalar]:
    return [node for array in arrays for node in np.asarray(array, object).flat]


def _play(
    step: TapeStep, player: Player, shadows: _Shadows, numbers: Sequence[Scalar], dtype: torch.dtype
) -> None:
    """A number becomes a tensor, of a dtype that leaves the result's as it was."""
    dtype = next((own for _, own in step.layouts if own.is_floating_point), dtype)
    is_whole = bool(step.layouts) and step.layouts[0][1] in (torch.int64, torch.int32)
    for leaf in (leaf for code in step.codes for leaf in tape.leaves(code)):
        if type(leaf) is not int and leaf[0] == NUMBER:
            own = torch.int64 if leaf[2] and is_whole else dtype
            player.numbers[leaf[1]] = shadows.made((), own, numbers[leaf[1]])
    with Interceptor(shadows.handle):
        results = player.call(step)
    for result, (shape, _) in zip(results, step.layouts, strict=True):
        pairs = zip(shape, result.shape, strict=True)
        if not all(new in (old, player.lengths.get(old)) for old, new in pairs):
            raise Refusal("it mixes the batch's axes with others")


def _one_entry(whole: Function, batch: Batch, shapes: Sequence[Sequence[int]]) -> Function:
    """Require that each entry's results are the same function of its own numbers alone."""
    count = math.prod(batch.short)

    def rows(nodes: Sequence[Scalar], shape: Sequence[int] = ()) -> Any:
        own = batch.shortened(shape)[: len(batch.short)] if shape else batch.short
        array = np.array(nodes, object).reshape(*own, -1)
        return np.broadcast_to(array, (*batch.short, array.shape[-1])).reshape(count, -1)

    graph, results = whole.graph, rows(whole.results)
    varying = {n: rows(whole.inputs[n], s) for n, s in enumerate(shapes) if batch.varies(s)}
    parts = [rows(whole.arguments), *varying.values()]
    own = [graph.symbols(part.shape[1]) for part in parts]
    renamings = (dict(zip(row, _flat(own), strict=True)) for row in np.concatenate(parts, 1))
    forms = {(*substituted([*row], new),) for row, new in zip(results, renamings, strict=True)}
    found = [*next(iter(forms))]
    if len(forms) > 1 or not set(_flat(parts)).isdisjoint(behind(found)):
        raise Refusal("the entries of its batch differ, or affect each other")
    replaced = dict(zip(varying, own[1:], strict=True))
    inputs = [replaced.get(place, symbols) for place, symbols in enumerate(whole.inputs)]
    return whole._replace(arguments=own[0], results=found, inputs=inputs)
