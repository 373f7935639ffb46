"""Derivatives of a graph of scalars, as more nodes of it, and the size of its rounding errors."""

import itertools
import sys
from collections.abc import Iterable, Mapping, Sequence

from nthgrad._graphs.scalars import PICK, SERIES, SOLUTION, SWITCHES, TABLE, Scalar, behind

Partial = tuple[int, ...]  # The variables of a partial derivative, in rising order.
EPSILON = sys.float_info.epsilon
_SINGLE_EPSILON = 2.0**-23


def _slope(node: Scalar, place: int) -> Scalar | float:
    a, b = node.arguments[0], node.arguments[-1]
    match node.kind:
        case "+" | "single":
            return 1
        case "-":
            return -1 if place else 1
        case "neg":
            return -1
        case "shift":  # The larger argument, in a formula whose value does not depend on it.
            return 0
        case "*":
            return a if place else b
        case "/":
            return -(node * (1 / b)) if place else 1 / b
        case "pow" if place:
            return (node * a.smooth("log")).where(a.ne(0), 0)
        case "pow":
            return b * a.call("pow", b - 1)
        case "atan2":
            return (-a if place else b) / (a * a + b * b)
        case kind if kind == SERIES and not place:
            function, order = node.detail
            return a.smooth(function, *node.arguments[1:], order=order + 1) * int(order + 1)
        case kind if kind == SOLUTION:
            solver, output, partial = node.detail
            return node.graph.node(kind, node.arguments, (solver, output, with_(partial, place)))
    raise NotImplementedError(f"nthgrad: a node of the kind {node.kind!r} has no slope.")


def _push(roots: Sequence[Scalar], rates: dict[Scalar, dict[int, Scalar]]) -> None:
    """Extend `rates`, which has each node's derivatives that are not zero, to the roots."""
    for node in behind(roots, rates):
        own, total = [rates[each] for each in node.arguments], dict[int, Scalar]()
        if node.kind == "where":
            zero, condition = node.graph.zero, node.arguments[0]
            for key in own[1] | own[2]:
                total[key] = own[1].get(key, zero).where(condition, own[2].get(key, zero))
        elif node.kind == TABLE:
            for key in dict.fromkeys(key for moves in own for key in moves):
                total[key] = node.graph.node(
                    TABLE, [each.get(key, node.graph.zero) for each in own]
                )
        elif node.kind == PICK:
            total = {key: table.call(PICK, node.arguments[1]) for key, table in own[0].items()}
        elif node.kind not in SWITCHES:
            for place, moves in enumerate(own):
                slope = _slope(node, place) if moves else 0
                for key, move in moves.items():
                    term = move if slope == 1 else move * slope
                    total[key] = total[key] + term if key in total else term
        rates[node] = total


class Direction:
    """Derivatives along one direction, in which the `seeds` move at the given rates."""

    def __init__(self, seeds: Mapping[Scalar, Scalar | float]) -> None:
        self._rates = {node: {0: node.like(rate)} for node, rate in seeds.items()}

    def __call__(self, roots: Sequence[Scalar]) -> list[Scalar]:
        _push(roots, self._rates)
        return [self._rates[root].get(0, root.graph.zero) for root in roots]


def jacobian(roots: Sequence[Scalar], variables: Sequence[Scalar]) -> list[list[Scalar]]:
    """Return a row for each root."""
    _push(roots, rates := {x: {place: x.graph.one} for place, x in enumerate(variables)})
    return [[rates[root].get(n, root.graph.zero) for n in range(len(variables))] for root in roots]


def noise(roots: Sequence[Scalar], variables: Iterable[Scalar]) -> list[Scalar]:
    """Bound what the rounding of the variables, and of all that follows, does to each root."""
    errors = {x: x.abs() for x in variables}  # In units of EPSILON.
    for node in behind(roots, errors):
        total, own = node.graph.zero, [errors[each] for each in node.arguments]
        if node.kind == "where":
            total = own[1].where(node.arguments[0], own[2])
        elif node.kind == TABLE and any(error is not total for error in own):
            total = node.graph.node(TABLE, own)
        elif node.kind == PICK:
            total = total if own[0] is total else own[0].call(PICK, node.arguments[1])
        elif node.kind == SOLUTION:
            total = node.abs() * (node.detail[0].accuracy / EPSILON)
        elif node.kind not in SWITCHES and any(error is not total for error in own):
            total = node.abs() * (_SINGLE_EPSILON / EPSILON if node.kind == "single" else 1)
            for place, error in enumerate(own):
                if error is not node.graph.zero:
                    total = total + error * node.like(_slope(node, place)).abs()
        errors[node] = total
    return [errors[root] * EPSILON for root in roots]


def with_(partial: Partial, variable: int) -> Partial:
    return (*sorted((*partial, variable)),)


def with_lower(partials: Iterable[Partial]) -> list[Partial]:
    """Return these and all that they need, lowest first. The first is (), the function itself."""
    found = {
        part
        for partial in partials
        for order in range(len(partial) + 1)
        for part in itertools.combinations(partial, order)
    }
    return sorted(found, key=lambda part: (len(part), part))


def jets(
    roots: Sequence[Scalar],
    partials: Sequence[Partial],
    directions: Mapping[int, Direction],
    known: Mapping[Partial, list[Scalar]] | None = None,
) -> dict[Partial, list[Scalar]]:
    """Differentiate along each of `partials`, which come as `with_lower` gives them."""
    found: dict[Partial, list[Scalar]] = {(): [*roots]}
    for partial in partials[1:]:
        found[partial] = (known or {}).get(partial) or directions[partial[-1]](found[partial[:-1]])
    return found


def seeds_of(unknowns: Mapping[Partial, Sequence[Scalar]], variable: int) -> dict[Scalar, Scalar]:
    """Say how symbols for some unknowns' partial derivatives move with one variable."""
    return {
        symbol: rate
        for partial, symbols in unknowns.items()
        for symbol, rate in zip(symbols, unknowns.get(with_(partial, variable), ()), strict=False)
    }
