"""Elementwise functions."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._catalogue.repairs import magnitudes
from nthgrad._catalogue.repairs.elementwise import has_no_square
from nthgrad._core.private import dispatcher
from nthgrad._taylor.algebra import Monomial, factorial
from nthgrad._taylor.carried import found_in, replaced
from nthgrad._taylor.jet import Jet, Operand, product, rank
from nthgrad._taylor.rules import fallback
from nthgrad._taylor.rules.linear import promoted

PIECEWISE_LINEAR = """abs maximum minimum fmax fmin clamp clamp_min clamp_max leaky_relu hardtanh
    hardsigmoid softshrink hardshrink threshold frac copysign nan_to_num"""


def polynomial(
    value: Tensor, partial: Callable[[Monomial], Tensor], variables: Sequence[Jet], order: int
) -> Jet:
    """Return a function of some jets, from its partial derivatives in them, up to `order`."""
    first, ndim = variables[0], rank(value, *variables)
    counts = [*map(first.algebra.row_degrees(first.rows).count, range(first.algebra.order + 1))]
    changes = [jet.change() if order > 1 else jet for jet in variables]
    powers: dict[Monomial, Jet] = {(place,): jet for place, jet in enumerate(changes)}
    totals: list[Tensor] = []  # The rows of each degree. A power has none below its own.
    for degree in range(1, order + 1):
        for monomial in itertools.combinations_with_replacement(range(len(variables)), degree):
            if degree > 1:
                powers[monomial] = product(powers[monomial[:-1]], changes[monomial[-1]])
            slope, repeats = partial(monomial), factorial(monomial)
            slope = slope if repeats == 1 else slope / repeats
            groups = powers[monomial].spread(ndim).split_with_sizes(counts)[degree:]
            if not totals:
                totals = [group * slope for group in groups]
                continue
            for place, group in enumerate(groups, degree - 1):
                totals[place] = totals[place].addcmul(group, slope)
    rows = [total.expand(len(total), *value.shape).to(value.dtype) for total in totals]
    return first.of(torch.cat([value[None], *rows]))


def sign(operator: Any, x: Jet) -> Jet:
    """As a constant it would stay 0 on both sides of a kink, where the tape is played again."""
    return x.of(torch.cat([operator(x.value)[None], torch.zeros_like(x.stack[1:])]))


def by_slopes(most: int | None, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The operator's derivatives are taken once, for all rows, and up to the order `most`."""
    jets: list[Jet] = [*{id(jet): jet for jet in found_in((args, kwargs), Jet)}.values()]
    places = {id(jet): place for place, jet in enumerate(jets)}

    def call(*values: Tensor) -> Any:
        given, named = replaced((args, kwargs), Jet, lambda jet: values[places[id(jet)]])
        return operator(*given, **named)

    point = (*(jet.value.contiguous() for jet in jets),)
    if most is None and magnitudes.needs_double(point):
        fixed = replaced(
            (args, kwargs), Tensor, lambda t: t.double() if t.is_floating_point() else t
        )
        given, named = replaced(fixed, Jet, lambda jet: jet.of(jet.stack.double()))
        wide, own = by_slopes(most, operator, *given, **named), call(*point)
        if isinstance(wide, Jet):
            return wide.of(torch.cat([own[None], wide.stack[1:].to(own.dtype)]))
    value = call(*point)
    if not isinstance(value, Tensor) or any(t.is_complex() for t in (value, *point)):
        return fallback.by_jvps(operator, *args, **kwargs)
    if not value.is_floating_point():
        return value

    def partial(monomial: Monomial) -> Tensor:
        units = [[torch.full_like(t, n == axis) for n, t in enumerate(point)] for axis in monomial]
        slope: Tensor = fallback.along(call, point, *units)
        return slope

    return polynomial(value, partial, jets, fallback.depth(operator, jets[0].algebra, most))


def fused(function: str) -> Callable[..., Any]:
    def rule(operator: Any, x: Jet, *numbers: float) -> Any:
        if x.dtype.is_complex:
            return fallback.by_jvps(operator, x, *numbers)
        return x.fused(function, *numbers)

    return rule


def logarithm(base: int, operator: Any, x: Jet) -> Jet:
    """The operator keeps its own value, which is exact at the powers of its base."""
    slopes = fused("log")(torch.log, x).stack[1:] / math.log(base)
    return x.of(torch.cat([operator(x.value)[None], slopes]))


def with_square(function: str) -> Callable[..., Any]:
    """The function's series starts from x², which may overflow where its slope does not."""

    def rule(operator: Any, x: Jet) -> Any:
        overflows = dispatcher.has_values(x.stack) and dispatcher.may_hold(has_no_square(x.value))
        return by_slopes(None, operator, x) if overflows else fused(function)(operator, x)

    return rule


def multiply(_: Any, a: Operand, b: Operand) -> Jet:
    return product(*promoted(a, b))


def divide(operator: Any, a: Operand, b: Operand) -> Any:
    a, b = promoted(a, b)
    if not isinstance(b, Jet):
        assert isinstance(a, Jet)
        return a.of(a.spread(rank(b)) / b)
    if b.dtype.is_complex:
        return fallback.by_jvps(operator, a, b)
    return product(a, b.fused("reciprocal"))


def power(operator: Any, x: Jet, exponent: Any) -> Any:
    if x.dtype.is_complex or isinstance(exponent, complex) or not math.isfinite(exponent):
        return fallback.by_jvps(operator, x, exponent)
    if exponent >= 0 and exponent == int(exponent) and exponent <= _MOST_NATURAL:
        return x.fused(str(int(exponent)))
    name = {0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}.get(exponent)
    return x.fused(name) if name else x.fused("pow", exponent)


_MOST_NATURAL = 64  # Above every order, so that a larger power has no coefficient of zero.


def relu(_: Any, x: Jet) -> Jet:
    return x.of(x.stack.masked_fill(x.value <= 0, 0))


def gelu(_: Any, x: Jet, *, approximate: str = "none") -> Jet:
    return x.fused({"none": "gelu", "tanh": "tanh gelu"}[approximate])


def softplus(_: Any, x: Jet, beta: float = 1, threshold: float = 20) -> Jet:
    return x.fused("softplus", beta, threshold)


def elu(_: Any, x: Jet, alpha: float = 1, scale: float = 1, inner: float = 1) -> Jet:
    return x.fused("elu", alpha, scale, inner)


def celu(_: Any, x: Jet, alpha: float = 1) -> Jet:
    return x.fused("elu", alpha, 1, 1 / alpha)
