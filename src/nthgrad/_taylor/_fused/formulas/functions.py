"""Each function of jets, and its gradients.

Such a function's Jacobian has jets for entries. So its gradient is the usual formula, with each
product transposed.
"""

from collections.abc import Callable

from nthgrad._graphs import series
from nthgrad._graphs.graph import MAX, SUM, SUM_WIDE, Node, Term
from nthgrad._graphs.series import Parts
from nthgrad._taylor._fused.formulas import recurrences
from nthgrad._taylor._fused.formulas.arithmetic import composed, times, times_transposed
from nthgrad._taylor.algebra import Algebra

# The result, and a function from its cotangent to each input's gradient.
Formula = tuple[Parts, Callable[[Parts], list[Parts]]]


def _minus(a: Parts, b: Parts) -> Parts:
    return [x - y for x, y in zip(a, b, strict=True)]


def _sum(x: Parts, scale: Term = 1) -> Parts:
    return [part.call(SUM) * scale if isinstance(part, Node) else 0 for part in x]


def elementwise(function: str, algebra: Algebra, x: Parts, numbers: Parts, own: int) -> Formula:
    """Parts from `own` on belong to directions."""
    is_long = algebra.order > 2 and not function.isdigit()  # Otherwise Horner's rule is shorter.
    if is_long and (solved := recurrences.with_slope(function, algebra, x)):
        y, slope = solved
    else:
        found = series.coefficients(function, x[0], algebra.order + 1, numbers)
        if function in series.STEEP_AT_ZERO:
            # What stays at zero has no derivatives, as in `any_order`.
            size: Term = sum(p.abs().call(SUM_WIDE) if p.is_wide else p.abs() for p in x[:own])
            found = [found[0], *(c.where(size.ne(0), 0) for c in found[1:])]
        slope = composed(algebra, [c * k for k, c in enumerate(found[1:], 1)], x)
        y = (
            recurrences.integral(algebra, x, found[0], slope)
            if is_long
            else composed(algebra, found, x)
        )
    return y, lambda seed: [times_transposed(algebra, slope, seed)]


def product(algebra: Algebra, a: Parts, b: Parts, _: Parts) -> Formula:
    return times(algebra, a, b), lambda seed: [times_transposed(algebra, x, seed) for x in (b, a)]


def scale(_: Algebra, x: Parts, numbers: Parts) -> Formula:
    return [part * numbers[0] for part in x], lambda seed: [[part * numbers[0] for part in seed]]


def standardise(algebra: Algebra, x: Parts, numbers: Parts) -> Formula:
    """Layer norm, with no weight or bias. The numbers are its ε and 1 / length."""
    eps, share = numbers
    centred = _minus(x, _sum(x, share))
    variance = _sum(times(algebra, centred, centred), share)
    scale = composed(algebra, series.rsqrt(variance[0] + eps, algebra.order), variance)

    def gradients(seed: Parts) -> list[Parts]:
        overlap = _sum(times_transposed(algebra, centred, seed), share)
        overlap = times_transposed(algebra, times(algebra, scale, scale), overlap)
        rest = _minus(_minus(seed, _sum(seed, share)), times_transposed(algebra, centred, overlap))
        return [times_transposed(algebra, scale, rest)]

    return times(algebra, centred, scale), gradients


def softmax(algebra: Algebra, x: Parts, numbers: Parts) -> Formula:
    """A row of −∞ gives zeros if the one number is 1, and NaN if it is 0."""
    top = x[0].call(MAX)
    height = (x[0] - top.where(top > -float("inf"), 0)).call("exp")
    weights = composed(algebra, series.cycle(algebra.order, height), x)
    total = _sum(weights)
    inverse = series.reciprocal(total[0].where(total[0].ne(0), numbers[0]), algebra.order)
    y = times(algebra, weights, composed(algebra, inverse, total))

    def gradients(seed: Parts) -> list[Parts]:
        overlap = _sum(times_transposed(algebra, y, seed))
        return [times_transposed(algebra, y, _minus(seed, overlap))]

    return y, gradients


OTHERS: dict[str, Callable[..., Formula]] = {
    "product": product,
    "scale": scale,
    "standardise": standardise,
    "softmax": softmax,
}
