"""A small function as a graph of real numbers, in which equal expressions are one node.

A comparison is a number too, 1 where it holds and 0 elsewhere.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

from nthgrad._jit.numbers import Number

CONSTANT, SYMBOL = "constant", "symbol"
SERIES = "series"  # A Taylor coefficient of a smooth function. Its detail is (name, order).
SOLUTION = "solution"  # A number that a solver finds from the arguments.
TABLE, PICK = "table", "pick"  # A list of numbers, and the one at an index, or else NaN.
SEARCH = "search"  # Counts a rising table's numbers below x. With the detail True, also those at x.
SWITCHES = {"<", "<=", "floor", "isnan", SEARCH}  # All jumps and kinks come from these.
_MOST_NODES = 60_000
_ARGUMENTS = 8  # So many of a table count as one more node.
_FOLDS: dict[str, Callable[..., float]] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "neg": operator.neg},
    **{"<": operator.lt, "<=": operator.le, "abs": abs},
}


class Refusal(Exception):
    """Says why a function cannot be compiled."""


def require_small(size: int, limit: int) -> None:
    if size > limit:
        raise Refusal("it is too large")


class Graph:
    def __init__(self) -> None:
        self._nodes: dict[Hashable, Scalar] = {}
        self._size = 0
        self.zero, self.one = self.constant(0), self.constant(1)

    def symbol(self) -> Scalar:
        return self._made(SYMBOL, (), object())

    def symbols(self, count: int) -> list[Scalar]:
        return [self.symbol() for _ in range(count)]

    def constant(self, number: float) -> Scalar:
        return self._made(CONSTANT, (), math.nan if math.isnan(number) else float(number))

    def node(self, kind: str, arguments: Sequence[Scalar], detail: Any = None) -> Scalar:
        return self._simpler(kind, *arguments) or self._made(kind, (*arguments,), detail)

    def _made(self, kind: str, arguments: tuple[Scalar, ...], detail: Any) -> Scalar:
        if (node := self._nodes.get(key := (kind, arguments, detail))) is None:
            self._size += 1 + len(arguments) // _ARGUMENTS
            require_small(self._size, _MOST_NODES)
            node = self._nodes[key] = Scalar(self, len(self._nodes), kind, arguments, detail)
        return node

    def _simpler(self, kind: str, a: Scalar, *others: Scalar) -> Scalar | None:
        b, zero = others[0] if others else a, self.zero
        if kind in _FOLDS and a.kind == b.kind == CONSTANT:
            return self.constant(_FOLDS[kind](a.detail, *(each.detail for each in others)))
        if kind in ("+", "*") and (b.kind != CONSTANT, b.place) < (a.kind != CONSTANT, a.place):
            return self.node(kind, (b, a))
        if kind == "*" and a.kind == CONSTANT:
            if b.kind == "*" and b.arguments[0].kind == CONSTANT:
                return a * b.arguments[0] * b.arguments[1]
            return {0: zero, 1: b}.get(a.detail) or (-b if a.detail == -1 else None)
        if kind == "where" and (a.kind == CONSTANT or b is others[1]):
            return others[a is zero]
        if a is zero and kind in ("+", "-", "/"):
            return b if kind == "+" else -b if kind == "-" else zero
        if kind == "/" and b.kind == CONSTANT and b is not zero:
            return a * (1 / float(b.detail))
        if kind == "-" and b is zero:
            return a
        return a.arguments[0] if kind == a.kind == "neg" else None


class Scalar(Number):
    def __init__(
        self, graph: Graph, place: int, kind: str, arguments: tuple[Scalar, ...], detail: Any
    ) -> None:
        self.graph, self.place, self.kind = graph, place, kind
        self.arguments, self.detail = arguments, detail

    def __bool__(self) -> bool:
        return True

    def like(self, other: Scalar | float) -> Scalar:
        return other if isinstance(other, Scalar) else self.graph.constant(other)

    def call(self, kind: str, *others: Scalar | float) -> Scalar:
        return self.graph.node(kind, (self, *map(self.like, others)))

    def smooth(self, function: str, *numbers: Scalar | float, order: int = 0) -> Scalar:
        """Apply one of `series.SERIES`. Nothing is differentiated in its `numbers`."""
        return self.graph.node(SERIES, (self, *map(self.like, numbers)), (function, order))

    def _binary(self, symbol: str, other: Scalar | float) -> Scalar:
        return self.call(symbol, other)

    def _compare(self, symbol: str, other: Scalar | float) -> Scalar:
        if symbol in ("==", "!="):
            is_equal = (
                1 - self.call("isnan") if other is self else (self <= other) * (self >= other)
            )
            return is_equal if symbol == "==" else 1 - is_equal
        if symbol.startswith(">"):
            return self.like(other).call(symbol.replace(">", "<"), self)
        return self.call(symbol, other)

    def where(self, condition: Scalar, other: Scalar | float) -> Scalar:
        return condition.call("where", self, other)

    def __neg__(self) -> Scalar:
        return self.call("neg")

    def __rtruediv__(self, other: float) -> Scalar:
        return self.like(other) / self

    def abs(self) -> Scalar:
        """For a size that is never differentiated."""
        return self.call("abs")

    def sqrt(self) -> Scalar:
        return self.call("sqrt")


def margins(switch: Scalar, value: Scalar) -> list[Scalar]:
    """Return what stays positive for as long as a switch keeps this value."""
    a, b = switch.arguments[0], switch.arguments[-1]
    if switch.kind == "floor":
        return [a - value, value + 1 - a]
    if switch.kind == SEARCH:
        above, below = b - a.call(PICK, value - 1), a.call(PICK, value) - b
        return [above.where(value > 0, 1), below.where(value < len(a.arguments), 1)]
    return [] if switch.kind == "isnan" else [(b - a) * (2 * value - 1)]


def behind(roots: Iterable[Scalar], known: Collection[Scalar] = ()) -> list[Scalar]:
    """Return the nodes that these need beyond the `known`, each after its arguments."""
    found: dict[Scalar, None] = {}
    for root in roots:
        pending = [root]
        while pending:
            if (node := pending[-1]) in found or node in known:
                pending.pop()
            elif missing := [a for a in node.arguments if a not in found and a not in known]:
                pending += reversed(missing)
            else:
                found[pending.pop()] = None
    return [*found]


def depending(
    roots: Iterable[Scalar], sources: Iterable[Scalar], not_through: Collection[str] = ()
) -> set[Scalar]:
    """Return the sources, and the nodes behind `roots` that depend on one."""
    found = set(sources)
    for node in behind(roots):
        if node.kind not in not_through and not found.isdisjoint(node.arguments):
            found.add(node)
    return found


def substituted(roots: Sequence[Scalar], replacements: Mapping[Scalar, Scalar]) -> list[Scalar]:
    new = dict(replacements)
    for node in behind(roots, new):
        arguments = [new[each] for each in node.arguments]
        new[node] = node.graph.node(node.kind, arguments, node.detail) if arguments else node
    return [new[root] for root in roots]
