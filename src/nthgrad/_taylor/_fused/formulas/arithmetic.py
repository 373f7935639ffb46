"""Arithmetic on jets, each a list of its parts."""

from collections.abc import Iterable, Sequence

from nthgrad._graphs.graph import SUM_WIDE, Node, Term
from nthgrad._graphs.series import Parts
from nthgrad._taylor.algebra import Algebra, Terms


def _dot(terms: Iterable[tuple[Term, Term, float]], is_wide: bool) -> Term:
    """Return Σ w a b. Unless the result is wide, wide products are summed over their rows."""
    sums: dict[tuple[float, bool], Term] = {}
    for a, b, weight in terms:
        product = a * b
        key = weight, isinstance(product, Node) and product.is_wide and not is_wide
        sums[key] = sums.get(key, 0) + product
    return sum((t.call(SUM_WIDE) if is_summed else t) * w for (w, is_summed), t in sums.items())


def part_of(terms: Terms, a: Parts, b: Parts, is_wide: bool) -> Term:
    if a is b:
        terms = (*((i, j, w * (1 + (i < j))) for i, j, w in terms if i <= j),)
    return _dot(((a[i], b[j], w) for i, j, w in terms), is_wide)


def times(algebra: Algebra, a: Parts, b: Parts) -> Parts:
    return [part_of(t, a, b, wide) for t, wide in zip(algebra.table, algebra.wide, strict=True)]


def times_transposed(algebra: Algebra, factor: Parts, cotangent: Parts) -> Parts:
    """Return the gradient of cotangent · (factor · x) in x."""
    terms: list[list[tuple[Term, Term, float]]] = [[] for _ in algebra.table]
    for k, own in enumerate(algebra.table):
        for i, j, weight in own:
            terms[i].append((factor[j], cotangent[k], weight))
    return [*map(_dot, terms, algebra.wide)]


def composed(algebra: Algebra, coefficients: Sequence[Term], x: Parts) -> Parts:
    """Return f(x), from f's Taylor coefficients at x's value, by Horner's rule."""
    change, total = [0, *x[1:]], [0] * len(x)
    for power in range(algebra.order, -1, -1):
        total = [
            part_of(terms, change, total, is_wide) if degree + power <= algebra.order else 0
            for terms, is_wide, degree in zip(
                algebra.table, algebra.wide, algebra.degrees, strict=True
            )
        ]
        total[0] = coefficients[power]
    return total
