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
_SLOPES_IN_A_SQUARE = {"atan": "reciprocal", "asinh": "rsqrt", "acosh": "rsqrt"}  # Of x² ± 1.


def _minus(a: Parts, b: Parts) -> Parts:
    return [x - y for x, y in zip(a, b, strict=True)]


def _sum(x: Parts, scale: Term = 1) -> Parts:
    return [part.call(SUM) * scale if isinstance(part, Node) else 0 for part in x]


def _in_own_units(function: str, x: Parts, order: int, numbers: Parts) -> tuple[Parts, Parts, Term]:
    """Return the series of a power or a logarithm in x / unit, that jet, and 1 / unit.

    In x itself the coefficients of a large value underflow, long before their terms do.
    """
    size = x[0].abs()
    unit = size.where(size > 1, 1).where(size < float("inf"), 1)
    inverse = 1 / unit
    scaled = [part * inverse for part in x]
    gain = 1 if function == "log" else series.coefficients(function, unit, 0, numbers)[0]
    found = [c * gain for c in series.coefficients(function, scaled[0], order, numbers)]
    return [series.coefficients(function, x[0], 0, numbers)[0], *found[1:]], scaled, inverse


def _power(function: str, algebra: Algebra, x: Parts) -> Parts:
    found, scaled, _ = _in_own_units(function, x, algebra.order, [])
    return composed(algebra, found, scaled)


def elementwise(function: str, algebra: Algebra, x: Parts, numbers: Parts, own: int) -> Formula:
    """Parts from `own` on belong to directions."""
    if function == "log1p":
        y, gradients = elementwise("log", algebra, [x[0] + 1, *x[1:]], numbers, own)
        return [x[0].call(function), *y[1:]], gradients
    is_long = algebra.order > 2 and not function.isdigit()  # Otherwise Horner's rule is shorter.
    inverse: Term = 1
    if is_long and (solved := recurrences.with_slope(function, algebra, x)):
        y, slope = solved
    elif function in _SLOPES_IN_A_SQUARE:
        base = x[0] * x[0] + 1 if function != "acosh" else (x[0] - 1) * (x[0] + 1)
        slope = _power(_SLOPES_IN_A_SQUARE[function], algebra, [base, *times(algebra, x, x)[1:]])
        y = recurrences.integral(algebra, x, x[0].call(function), slope)
    else:
        if function in series.STEEP_AT_ZERO:
            # What stays at zero has no derivatives, as in `any_order`.
            size: Term = sum(p.abs().call(SUM_WIDE) if p.is_wide else p.abs() for p in x[:own])
            found, x, inverse = _in_own_units(function, x, algebra.order + 1, numbers)
            found = [found[0], *(c.where(size.ne(0), 0) for c in found[1:])]
        else:
            found = series.coefficients(function, x[0], algebra.order + 1, numbers)
        slope = composed(algebra, [c * k for k, c in enumerate(found[1:], 1)], x)
        y = (
            recurrences.integral(algebra, x, found[0], slope)
            if is_long
            else composed(algebra, found, x)
        )
    return y, lambda seed: [[part * inverse for part in times_transposed(algebra, slope, seed)]]


def product(algebra: Algebra, a: Parts, b: Parts, _: Parts) -> Formula:
    return times(algebra, a, b), lambda seed: [times_transposed(algebra, x, seed) for x in (b, a)]


def scale(_: Algebra, x: Parts, numbers: Parts) -> Formula:
    return [part * numbers[0] for part in x], lambda seed: [[part * numbers[0] for part in seed]]


def standardise(algebra: Algebra, x: Parts, numbers: Parts) -> Formula:
    """Layer norm, with no weight or bias. The numbers are its ε and 1 / length."""
    eps, share = numbers
    centred = _minus(x, _sum(x, share))
    variance = _sum(times(algebra, centred, centred), share)
    scale = _power("rsqrt", algebra, [variance[0] + eps, *variance[1:]])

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
