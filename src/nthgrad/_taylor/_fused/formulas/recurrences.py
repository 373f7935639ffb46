"""An elementwise function of a jet and its slope, each part from the earlier ones.

Multiplying each part by its degree obeys the chain rule, so y′ = f′(x) x′ gives y's next part from
the slope's earlier ones. Where the slope is a simple function of y, a jet of order n then costs two
products, and not the n of Horner's rule.
"""

from nthgrad._graphs import series
from nthgrad._graphs.graph import Term
from nthgrad._graphs.series import Parts, Riccati
from nthgrad._taylor._fused.formulas.arithmetic import part_of
from nthgrad._taylor.algebra import Algebra


def _next_part(algebra: Algebra, k: int, x: Parts, slope: Parts) -> Term:
    rates = [part * degree for part, degree in zip(x, algebra.degrees, strict=True)]
    terms = (*(term for term in algebra.table[k] if term[0]),)
    return part_of(terms, rates, slope, algebra.wide[k]) / algebra.degrees[k]


def integral(algebra: Algebra, x: Parts, value: Term, slope: Parts) -> Parts:
    return [value, *(_next_part(algebra, k, x, slope) for k in range(1, len(x)))]


def _riccati(algebra: Algebra, x: Parts, equation: Riccati) -> tuple[Parts, Parts]:
    change, slope = [0], [equation.slope]
    for k in range(1, len(x)):
        change.append(_next_part(algebra, k, x, slope))
        square = part_of(algebra.table[k], change, change, algebra.wide[k])
        slope.append(change[k] * equation.linear + square * equation.square)
    return [equation.value, *change[1:]], slope


def _wave(algebra: Algebra, x: Parts, value: Term, first: Term) -> tuple[Parts, Parts]:
    """Solve y″ = −y."""
    y, slope = [value], [first]
    for k in range(1, len(x)):
        y.append(_next_part(algebra, k, x, slope))
        slope.append(-_next_part(algebra, k, x, y))
    return y, slope


def with_slope(function: str, algebra: Algebra, x: Parts) -> tuple[Parts, Parts] | None:
    """Return nothing for a function that has no such equation."""
    if function in series.RICCATI:
        return _riccati(algebra, x, series.RICCATI[function](x[0]))
    if function in ("sin", "cos"):
        return _wave(algebra, x, *series.coefficients(function, x[0], 1, []))
    return None
