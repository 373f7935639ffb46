"""Writing the nodes of a graph into a kernel."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from nthgrad._compiled.frame import Array, Frame
from nthgrad._graphs import series
from nthgrad._graphs.scalars import (
    CONSTANT,
    PICK,
    SEARCH,
    SERIES,
    SOLUTION,
    TABLE,
    Scalar,
    behind,
    depending,
    require_small,
)
from nthgrad._graphs.slopes import Partial
from nthgrad._jit import elementary
from nthgrad._jit.llvm.values import Value
from nthgrad._jit.numbers import F32, F64

_MOST_OPERATIONS = 16_000  # In a kernel. Compiling takes more than twice as long for twice as many.
_PRIMITIVES: dict[str, Callable[..., Value]] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv},
    **{name: getattr(Value, name) for name in ("abs", "sqrt", "floor")},
    **{name: getattr(elementary, name) for name in elementary.__all__},
    "neg": operator.neg,
    "isnan": lambda x: x.like(1).where(x.ne(x), 0),
    PICK: Array.pick,
    "shift": Value.clamp_min,
    "<": lambda a, b: a.like(1).where(a < b, 0),
    "<=": lambda a, b: a.like(1).where(a <= b, 0),
    "where": lambda condition, a, b: a.where(condition.ne(0), b),
    "single": lambda x: x.to(F32).to(F64),
}
Values = Array | Sequence[Value]


class Solver(Protocol):
    """What stands behind a node of the kind SOLUTION."""

    accuracy: float

    def write(
        self, scope: Scope, arguments: Sequence[Value], partials: Sequence[Partial]
    ) -> Callable[[int, Partial], Value]:
        """Solve, and return a way to read each partial derivative of each output."""


class Scope:
    """The nodes whose values a place in the kernel knows. Each is read only where it is used."""

    def __init__(self, frame: Frame, known: dict[Scalar, tuple[Values, int]] | None = None) -> None:
        self.frame, self._known = frame, known or {}

    def given(self, symbols: Sequence[Scalar], values: Values) -> Scope:
        added = {symbol: (values, place) for place, symbol in enumerate(symbols)}
        return Scope(self.frame, self._known | added)

    def hoisted(self, roots: Sequence[Scalar], varying: Sequence[Scalar]) -> Scope:
        """Work out here, before a loop, what in `roots` does not depend on its variables."""
        changing = depending(roots, varying)
        used = [*roots, *(a for node in behind(roots) if node in changing for a in node.arguments)]
        fixed = [*{node: None for node in used if node not in changing and node.arguments}]
        return self.given(fixed, self(fixed))

    def __call__(self, roots: Sequence[Scalar]) -> list[Value]:
        return [*self.each(roots)]

    def one(self, root: Scalar) -> Value:
        return self([root])[0]

    def _table(self, node: Scalar, value: Callable[[Scalar], Value]) -> Array:
        """A run of an input's numbers is read where it lies."""
        count, (source, first) = len(node.arguments), self._known.get(node.arguments[0], ((), 0))
        places = enumerate(node.arguments, first)
        if isinstance(source, Array) and all(self._known.get(x) == (source, n) for n, x in places):
            return source.part(first, count)
        self.frame.size += count
        return self.frame.array(count).fill(map(value, node.arguments))

    def each(self, roots: Sequence[Scalar]) -> Iterator[Value]:
        """Write each root only when it is asked for, so that few values are alive at once."""
        frame, values, calls = self.frame, dict[Scalar, Value](), dict[str, str]()
        partials: dict[Any, dict[Partial, None]] = defaultdict(dict)
        for node in behind(roots, self._known):
            if node.kind == SOLUTION:
                partials[node.detail[0], node.arguments][node.detail[2]] = None
        readers: dict[Any, Callable[[int, Partial], Value]] = {}

        def value(node: Scalar) -> Any:
            if node in self._known:
                source, place = self._known[node]
                return source[place]
            return values[node]

        def written(node: Scalar) -> Any:
            if node.kind == CONSTANT:
                return frame.real(node.detail)
            if node.kind == TABLE:
                return self._table(node, value)
            if node.kind == SEARCH:
                table, x = map(value, node.arguments)
                return table.search(x, node.detail)
            if node.kind == SERIES:
                (name, order), (x, *numbers) = node.detail, node.arguments
                return find(x.like(series.coefficients(name, x, order, numbers)[order]))
            if node.kind != SOLUTION:
                frame.builder.calls = calls  # So that a sine and a cosine share their work.
                return _PRIMITIVES[node.kind](*map(value, node.arguments))
            solver, output, partial = node.detail
            if (key := (solver, node.arguments)) not in readers:
                readers[key] = solver.write(self, [*map(value, node.arguments)], [*partials[key]])
            return readers[key](output, partial)

        def find(root: Scalar) -> Any:
            for node in behind([root], done):
                values[node] = written(node)
                done.add(node)
                frame.size += 1
            require_small(frame.size, _MOST_OPERATIONS)
            return value(root)

        done = {*self._known}
        return map(find, roots)
