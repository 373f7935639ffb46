"""A function's jet at x: by a walk if it can be, and otherwise by nested autograd."""

import cmath
import contextlib
import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad._catalogue import squares, switch
from nthgrad._catalogue.squares import Zero
from nthgrad._core.private import dispatcher, eager, internals, lowering, observing
from nthgrad._taylor import compiled, lengths, nested, points, sides
from nthgrad._taylor.algebra import Algebra, Monomial, factorial
from nthgrad._taylor.jet import Jet
from nthgrad._taylor.walk import Walk

_log = logging.getLogger("nthgrad")


class Request(NamedTuple):
    caller: str
    algebra: Algebra
    rows: Sequence[Mapping[Monomial, float]]  # Each is a sum of Taylor coefficients.
    direction: Callable[[int], Tensor]  # What an axis of a monomial stands for.
    seeds: Tensor  # The rows of x after its value. They broadcast to its shape.
    has_points: bool  # Whether the rows of x must be separate.


def stretch(order: int) -> int:
    """Return a length for the directions, so that dividing by factorials underflows nothing."""
    return 1 << int(math.log2(math.factorial(order)) / max(order, 1))


def push(function: Callable[[Tensor], Tensor], x: Tensor, request: Request) -> Tensor:
    """Return the function's rows, stacked."""

    def checked(given: Tensor) -> Tensor:
        y = function(given)
        with observing.without_function_modes():
            return _checked(request, x, y)

    x = lowering.admitted("Taylor mode", x, True)
    is_recording = torch.is_grad_enabled()
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(is_recording),
        switch.in_this_thread(),
        eager.uncompiled(),
        squares.collecting() as zeros,
    ):
        is_traced = lowering.are_operators_observed() or dispatcher.is_symbolic(x)
        if isinstance(function, compiled.Captured) or not is_traced:
            return _by_walk(checked, x, request, zeros)
        value = x.clone() if x.is_inference() else x
        with contextlib.closing(nested.Nesting([value], is_recording)) as nesting:
            with torch.enable_grad():
                y = checked(nesting.leaves[0].clone())
            found = _by_nesting(nesting, y, request, zeros, "its operators are being traced")
        return _as_rows(found, request)


def _checked(request: Request, x: Tensor, y: object) -> Tensor:
    if not (isinstance(y, Tensor) and (y.dtype.is_floating_point or y.dtype.is_complex)):
        kind = y.dtype if isinstance(y, Tensor) else type(y).__name__
        raise TypeError(f"{request.caller}: function must return a floating tensor, got {kind}.")
    if request.has_points and y.shape[: x.ndim - 1] != x.shape[:-1]:
        raise ValueError(
            f"{request.caller}: function must return a result for each row of x, whose shape "
            f"starts with {(*x.shape[:-1],)}, got {(*y.shape,)}."
        )
    return y


def _count(request: Request, x: Tensor) -> int:
    return x.shape[:-1].numel() if request.has_points else 1


def _require_separate(request: Request, nesting: nested.Nesting, y: Tensor) -> None:
    if _count(request, x := nesting.leaves[0]) > 1 and y.numel() and not y.is_meta:
        points.require_separate(request.caller, y, x, functools.partial(nesting.pull, y))


def _by_walk(
    function: Callable[[Tensor], Tensor],
    x: Tensor,
    request: Request,
    zeros: list[Zero],
    looks_aside: bool = True,
) -> Tensor:
    seeds = request.seeds.expand(len(request.seeds), *x.shape)
    with dispatcher.without_autocast():
        jet = Jet(
            torch.cat([x[None], seeds]), request.algebra, request.has_points and len(seeds) > 0
        )
    walk, beside = Walk(_count(request, x), looks_aside), None
    try:
        result = walk.run(function, jet)
        if not walk.nesting:
            stack = jet.stack_for(walk.operators.result(result))
            if walk.operators.lengths.is_on_kink and stack.numel():

                def stack_at(point: Tensor) -> Tensor:
                    return _by_walk(walk.again(result), point, request, zeros, False)

                with dispatcher.without_autocast():
                    beside = sides.around(x, stack, stack_at)
            if cause := _doubt(request, stack, walk.operators.lengths.is_squared, beside):
                walk.give_up(cause)
            elif not walk.operators.keeps_points_apart(result):
                _require_separate_steps(request, jet.value, walk.again(result))
        if nesting := walk.nesting:
            found = _by_nesting(nesting, nesting.ordinary(result), request, zeros, nesting.reason)
    finally:
        walk.close()
    stack = _as_rows(found, request) if nesting else stack
    return beside.merged(stack) if beside else stack


def _doubt(request: Request, stack: Tensor, is_squared: bool, beside: sides.Sides | None) -> str:
    """Say why nested autograd may do better than the jets did, if it may."""
    if is_squared and (beside is None or dispatcher.may_hold(~beside.is_smooth)):
        return lengths.SQUARED
    if request.algebra.order <= nested.MOST_ORDER and _has_lost_slopes(stack):
        return "a derivative is NaN, which `any_order` may be able to mend"
    return ""


def _has_lost_slopes(stack: Tensor) -> bool:
    rows = stack.detach()
    is_readable = internals.are_plain([rows]) and dispatcher.has_values(rows)
    if is_readable and not cmath.isnan(rows.sum().item()):
        return False
    return compiled.happens(rows[1:].isnan() & rows[0].isfinite(), "a derivative is NaN")


def _require_separate_steps(request: Request, x: Tensor, steps: Callable[[Tensor], Tensor]) -> None:
    """A row may depend on another only from the second derivative on, as springs at rest do.

    Any such dependence shows in the first derivative at a point nearby.
    """

    def check(point: Tensor) -> None:
        nesting = nested.Nesting([point], False)
        with contextlib.closing(nesting), dispatcher.without_autocast(), torch.enable_grad():
            _require_separate(request, nesting, steps(nesting.leaves[0].clone()))

    check(x := x.detach().clone())
    if request.algebra.order > 1:
        try:
            check(x + (x.abs() + (x == 0)) * points.patternless(x) / 256)
        except (RuntimeError, ValueError) as failure:  # That point may be outside the domain.
            if points.INTERACTION in str(failure):
                raise


def _by_nesting(
    nesting: nested.Nesting, y: Tensor, request: Request, zeros: list[Zero], reason: str
) -> dict[Monomial, Tensor]:
    if request.algebra.order > nested.MOST_ORDER:
        raise NotImplementedError(
            f"{request.caller}: this function needs nested autograd, since {reason}. The "
            f"order must then be at most {nested.MOST_ORDER}, got {request.algebra.order}."
        )
    _log.info("%s: using nested autograd for this function, since %s.", request.caller, reason)
    monomials = [*{monomial: None for row in request.rows for monomial in row}]
    found = nesting.derivatives(y, request.direction, monomials)
    # A row may depend on another only from the second derivative on, as springs at rest do.
    if _count(request, x := nesting.leaves[0]) > 1:
        lower = [(0,) * order for order in range(max(1, request.algebra.order))]
        apart = points.patternless(x)
        with torch.enable_grad(), dispatcher.without_autocast():
            slopes = torch.stack(nesting.derivatives(y, lambda _: apart, lower), -1)
        _require_separate(request, nesting, slopes)
    if request.algebra.order > 1:
        axes = {axis for monomial in monomials for axis in monomial}

        def curvature(square: Tensor) -> Tensor:
            way = functools.reduce(torch.add, (request.direction(a) / (a + math.e) for a in axes))
            return nesting.derivatives(square, lambda _: way, [(0, 0)])[0]

        lengths.require_still(request.caller, request.algebra.order, y, [*zeros], curvature)
    return dict(zip(monomials, map(nesting.outside, found), strict=True))


def _as_rows(found: dict[Monomial, Tensor], request: Request) -> Tensor:
    rows = (
        [found[m] * (float(weight) / factorial(m)) for m, weight in row.items()]
        for row in request.rows
    )
    with dispatcher.without_autocast():
        return torch.stack([sum(others, first) for first, *others in rows])
