"""Formulas as graphs, which each back end evaluates in an order that suits it.

A node may vary over a wide part's rows, along the last axis, over both or over neither.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from nthgrad._jit import elementary
from nthgrad._jit.numbers import Number

Term = Any  # A node, or a Python number. Products with 0 and 1 are left out.

LOAD, NUMBER = "load", "number"
SUM_WIDE, SUM, MAX = REDUCTIONS = "sum over rows", "sum", "max"
COMPARISONS = {"<", "<=", ">", ">=", "==", "!="}
_SIGNS: dict[str, Callable[..., Any]] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv},
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    **{"neg": operator.neg},
}


class Graph:
    def __init__(self) -> None:
        self._nodes: dict[tuple[object, ...], Node] = {}

    def node(self, kind: str, arguments: Sequence[Term], is_wide: bool, is_along: bool) -> Node:
        key = kind, *arguments
        if key not in self._nodes:
            self._nodes[key] = Node(self, len(self._nodes), kind, arguments, is_wide, is_along)
        return self._nodes[key]

    def load(self, name: str, part: int, is_wide: bool) -> Node:
        return self.node(LOAD, (name, part), is_wide, True)

    def number(self, place: int) -> Node:
        """Return one of the numbers that come with a call."""
        return self.node(NUMBER, (place,), False, False)


class Node(Number):
    def __init__(
        self,
        graph: Graph,
        place: int,
        kind: str,
        arguments: Sequence[Term],
        is_wide: bool,
        is_along: bool,
    ) -> None:
        self.graph, self.place, self.kind, self.arguments = graph, place, kind, arguments
        self.is_wide, self.is_along = is_wide, is_along
        self.sources = [each for each in arguments if isinstance(each, Node)]

    def call(self, kind: str, *others: Term) -> Node:
        nodes = [self, *(each for each in others if isinstance(each, Node))]
        is_wide = any(each.is_wide for each in nodes) and kind != SUM_WIDE
        is_along = any(each.is_along for each in nodes) and kind not in (SUM, MAX)
        return self.graph.node(kind, (self, *others), is_wide, is_along)

    def like(self, other: Term) -> Term:
        return other if isinstance(other, Node) else self.call("like", other)

    def _binary(self, symbol: str, other: Term) -> Term:
        if not isinstance(other, Node):
            if symbol == "/":
                return self * (1 / other)
            if other == (1 if symbol == "*" else 0):
                return self
            if symbol == "*" and other == 0:
                return 0
        elif symbol in "+*" and other.place < self.place:
            return other.call(symbol, self)
        return self.call(symbol, other)

    def _compare(self, symbol: str, other: Term) -> Node:
        return self.call(symbol, other)

    def where(self, condition: Node, other: Term) -> Node:
        return self.call("where", condition, other)

    def __neg__(self) -> Node:
        return self.call("neg")

    def __rsub__(self, other: float) -> Node:
        return -self + other

    def __rtruediv__(self, other: float) -> Term:
        return self.like(other) / self

    def abs(self) -> Node:
        return self.call("abs")

    def sqrt(self) -> Node:
        return self.call("sqrt")


def needed_for(roots: Iterable[Term], is_known: Callable[[Node], bool]) -> list[Node]:
    """Return the nodes that remain to be evaluated for these, in an order that works."""
    found: set[Node] = set()
    pending = [root for root in roots if isinstance(root, Node)]
    while pending:
        if (node := pending.pop()) not in found and not is_known(node):
            found.add(node)
            pending += node.sources
    return sorted(found, key=lambda node: node.place)


def evaluated(node: Node, value_of: Callable[[Node], Any], library: Any) -> Any:
    """Evaluate a node that is no load, number or reduction. `library` is torch or `elementary`."""
    first, *others = (value_of(a) if isinstance(a, Node) else a for a in node.arguments)
    if node.kind in _SIGNS:
        return _SIGNS[node.kind](first, *others)
    if node.kind in elementary.__all__:
        return getattr(library, node.kind)(first, *others)
    if node.kind == "like":
        return first.like(*others) if isinstance(first, Number) else first.new_full((), *others)
    return getattr(first, {"==": "eq", "!=": "ne"}.get(node.kind, node.kind))(*others)
