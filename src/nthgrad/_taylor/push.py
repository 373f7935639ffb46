"""A function's jet at x: by a walk if it can be, and otherwise by nested autograd."""

import cmath
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad._catalogue import switch
from nthgrad._core.private import dispatcher, eager, internals, lowering, transforms
from nthgrad._implicit.calculus import pullback
from nthgrad._taylor import nested, points
from nthgrad._taylor.algebra import Algebra, Monomial, factorial
from nthgrad._taylor.jet import Jet, Unfollowable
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
        return _checked(request, x, function(given))

    is_recording = torch.is_grad_enabled()
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(is_recording),
        switch.in_this_thread(),
        eager.uncompiled(),
    ):
        try:
            stack, is_apart = _by_walk(checked, x, request)
        except torch.OutOfMemoryError:
            raise
        # Hollow tensors fail in many ways. An error of the function's own comes again below.
        except Exception as failure:
            reason = f"{failure}" if isinstance(failure, Unfollowable) else f"it raised {failure!r}"
            if request.algebra.order > nested.MOST_ORDER:
                checked(x.clone())
                raise NotImplementedError(
                    f"{request.caller}: this function needs nested autograd, since {reason}. The "
                    f"order must then be at most {nested.MOST_ORDER}, got {request.algebra.order}."
                ) from failure
        else:
            if not is_apart:
                y, pull = pullback(lambda given: checked(given.clone()), x.detach().clone())
                with torch.no_grad():
                    _require_separate(request, x, y, lambda cotangent: pull(cotangent)[0])
            return stack
        _log.info("%s: using nested autograd for this function, since %s.", request.caller, reason)
        return _by_nesting(checked, x.clone() if x.is_inference() else x, request)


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


def _require_separate(request: Request, x: Tensor, y: Tensor, pull: nested.Pull) -> None:
    if _count(request, x) > 1 and y.numel() and dispatcher.has_values(y):
        points.require_separate(request.caller, y, x, pull)


def _by_walk(
    function: Callable[[Tensor], Tensor], x: Tensor, request: Request
) -> tuple[Tensor, bool]:
    """Also return whether the rows of x are known to be separate."""
    if lowering.are_operators_observed() or dispatcher.is_symbolic(x):
        raise Unfollowable("its operators are being traced")
    seeds = request.seeds.expand(len(request.seeds), *x.shape)
    with dispatcher.without_autocast():
        jet = Jet(
            torch.cat([x[None], seeds]), request.algebra, request.has_points and len(seeds) > 0
        )
    stack, is_apart = Walk(_count(request, x)).run(function, jet)
    if request.algebra.order <= nested.MOST_ORDER and dispatcher.has_values(x):
        rows = stack.detach()
        is_suspect = not internals.are_plain([rows]) or cmath.isnan(rows.sum().item())
        if is_suspect and transforms.in_any_batch(rows[1:].isnan() & rows[0].isfinite()).any():
            raise Unfollowable("a derivative is NaN, which `any_order` may be able to mend")
    return stack, is_apart


def _by_nesting(function: Callable[[Tensor], Tensor], x: Tensor, request: Request) -> Tensor:
    monomials = [*{monomial: None for row in request.rows for monomial in row}]

    def check(y: Tensor, pull: nested.Pull) -> None:
        _require_separate(request, x, y, pull)

    found = nested.derivatives(function, x, request.direction, monomials, check)
    by_monomial = dict(zip(monomials, found, strict=True))
    rows = (
        [by_monomial[m] * (float(weight) / factorial(m)) for m, weight in row.items()]
        for row in request.rows
    )
    with dispatcher.without_autocast():
        return torch.stack([sum(others, first) for first, *others in rows])
