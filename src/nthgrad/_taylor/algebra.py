"""Which derivatives to carry, and how they multiply.

A *jet* is a stack of rows: a value and some sums of its Taylor coefficients. For f_xx + f_yy they
are f, f_x, f_y and (f_xx + f_yy) / 2. Each row of a product is a sum of products of these rows, so
no other derivative is ever needed. That holds for any operator, if the rows span all that remains
of it when axes are struck out.
"""

import ast
import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

MOST_ROWS, MOST_ORDER = 256, 32

Monomial = tuple[int, ...]  # The axes of a partial derivative, sorted.
Operator = tuple[tuple[Monomial, float], ...]
Terms = tuple[tuple[int, int, float], ...]
RowTerm = tuple[int, int, int, float]  # A product's row, its factors' rows, and a weight.
_Row = dict[Monomial, Fraction]  # The weight of each Taylor coefficient.


class Algebra:
    """Part k of a · b is the sum of w · a[i] · b[j] over the (i, j, w) in `table[k]`.

    A *part* is one row, unless it is *wide*: then it has a row for each axis of a Laplacian. A
    product of two wide parts is summed over those rows. Part 0 is the value, and no part is made
    from later ones.
    """

    def __init__(self, degrees: Sequence[int], wide: Sequence[bool], table: Sequence[Terms]):
        self.degrees, self.wide, self.table = (*degrees,), (*wide,), (*table,)
        self.order = max(degrees)

    @functools.cached_property
    def text(self) -> str:
        return repr((self.degrees, self.wide, self.table))

    def width(self, rows: int) -> int:
        """Return the rows of each wide part, in a jet with this many in all."""
        return (rows - self.wide.count(False)) // max(1, self.wide.count(True))

    def sizes(self, rows: int) -> list[int]:
        return [self.width(rows) if is_wide else 1 for is_wide in self.wide]

    def row_degrees(self, rows: int) -> list[int]:
        return [
            d for d, size in zip(self.degrees, self.sizes(rows), strict=True) for _ in range(size)
        ]


@functools.lru_cache(maxsize=256)
def parsed(text: str) -> Algebra:
    return Algebra(*ast.literal_eval(text))


@functools.lru_cache(maxsize=256)
def row_terms(algebra: Algebra, rows: int) -> tuple[RowTerm, ...]:
    """Return the table for single rows."""
    sizes = algebra.sizes(rows)
    starts = [0, *itertools.accumulate(sizes)]

    def row(part: int, axis: int) -> int:
        return starts[part] + axis * algebra.wide[part]

    return tuple(
        (row(k, axis), row(i, axis), row(j, axis), weight)
        for k, terms in enumerate(algebra.table)
        for i, j, weight in terms
        for axis in range(max(sizes[i], sizes[j]))
    )


LAPLACIAN = Algebra(
    (0, 1, 2),
    (False, True, False),
    (((0, 0, 1),), ((0, 1, 1), (1, 0, 1)), ((0, 2, 1), (2, 0, 1), (1, 1, 1))),
)


@functools.cache
def line(order: int) -> Algebra:
    """Return the algebra of power series in one variable."""
    degrees = range(order + 1)
    table = [(*((i, k - i, 1) for i in range(k + 1)),) for k in degrees]
    return Algebra(degrees, [False] * (order + 1), table)


def with_direction(algebra: Algebra) -> Algebra:
    """Return the algebra of a jet, followed by its derivative along one more direction."""
    count = len(algebra.table)
    moved = [
        (*((i + count * side, j + count * (1 - side), w) for i, j, w in terms for side in (0, 1)),)
        for terms in algebra.table
    ]
    degrees = [*algebra.degrees, *(degree + 1 for degree in algebra.degrees)]
    return Algebra(degrees, algebra.wide * 2, [*algebra.table, *moved])


def factorial(monomial: Monomial) -> int:
    """Return a partial derivative's ratio to its Taylor coefficient."""
    return math.prod(map(math.factorial, Counter(monomial).values()))


class Basis(NamedTuple):
    """Row k holds the coefficient of `pivots[k]`, and of no other pivot."""

    algebra: Algebra
    pivots: tuple[Monomial, ...]
    rows: tuple[_Row, ...]


@functools.lru_cache(maxsize=256)
def basis_for(operators: tuple[Operator, ...]) -> Basis:
    rows: dict[Monomial, _Row] = {(): {(): Fraction(1)}}
    queue = [
        {m: Fraction(c) * factorial(m) for m, c in terms}
        for operator in operators
        for _, terms in itertools.groupby(sorted(operator, key=_degree), _degree)
    ]
    while queue:
        row = queue.pop()
        for pivot in [m for m in row if m in rows]:
            row = _minus(row, row[pivot], rows[pivot])
        if row:
            pivot = max(row, key=lambda m: (abs(row[m]), m))  # So that no weight grows large.
            row = {m: c / row[pivot] for m, c in row.items()}
            rows = {p: _minus(r, r[pivot], row) if pivot in r else r for p, r in rows.items()}
            rows[pivot] = row
            if len(rows) > MOST_ROWS:
                raise ValueError(
                    f"partials: the operators must need at most {MOST_ROWS} derivatives to be "
                    "carried, got more. Ask for fewer in one call, or use nthgrad.laplacian."
                )
            queue += _with_an_axis_struck_out(row)
    pivots = sorted(rows, key=lambda m: (len(m), m))
    factors: dict[Monomial, list[tuple[int, int]]] = {}
    for (i, p), (j, q) in itertools.product(enumerate(pivots), repeat=2):
        factors.setdefault((*sorted(p + q),), []).append((i, j))
    table = [
        (*((i, j, float(w)) for m, w in rows[p].items() for i, j in factors.get(m, ())),)
        for p in pivots
    ]
    algebra = Algebra([*map(len, pivots)], [False] * len(pivots), table)
    return Basis(algebra, (*pivots,), (*(rows[p] for p in pivots),))


def _degree(term: tuple[Monomial, float]) -> int:
    return len(term[0])


def _minus(row: _Row, scale: Fraction, other: _Row) -> _Row:
    return {m: c for m in row | other if (c := row.get(m, 0) - scale * other.get(m, 0))}


def _with_an_axis_struck_out(row: _Row) -> Iterator[_Row]:
    struck: dict[int, _Row] = {}
    for monomial, weight in row.items():
        for place, axis in enumerate(monomial):
            struck.setdefault(axis, {})[monomial[:place] + monomial[place + 1 :]] = weight
    yield from struck.values()
