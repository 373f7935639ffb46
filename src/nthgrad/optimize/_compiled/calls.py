"""Offering a call of `rootfinder` or `least_squares` to the compiler."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._compiled import choice
from nthgrad._compiled.choice import Candidate
from nthgrad._compiled.recording import is_ordinary
from nthgrad._graphs.scalars import Refusal, require_small
from nthgrad._implicit.trees import Tree, is_tree
from nthgrad._solvers.control import Control
from nthgrad._solvers.linear.scaling import each_tolerance
from nthgrad._solvers.options import read_options
from nthgrad.optimize import _bounds
from nthgrad.optimize._compiled.solvers import CompiledFit, Root
from nthgrad.optimize._fit import Loss

_MOST_UNKNOWNS = 32
_OPTIONS = "rtol", "atol", "maxiter", "on_failure"
_ROOT = Root()


@functools.lru_cache(maxsize=64, typed=True)
def _settings(dtype: torch.dtype, **options: Any) -> dict[str, float]:
    """A kernel solves to rounding, so a tolerance only says how much rounding may leave open."""
    get, limits = read_options("", {None: _OPTIONS}, None, options).get, torch.finfo(dtype)
    usual = Control("", None).default_tolerance(torch.empty(0, dtype=dtype))
    if get("atol") is not None and not get("rtol"):
        raise ValueError
    return {
        "rtol": min(usual, get("rtol", usual)),
        "share": min(each_tolerance(usual), get("rtol", 1)),
        "maxiter": get("maxiter", math.inf),
        "epsilon": limits.eps,
        "largest": limits.max,
    }


def solve(
    loss: Loss | None,
    options: Mapping[str, Any] | None,
    origin: object,
    fcn: Callable[..., Any],
    y0: Any,
    params: Any,
    bounds: Any,
    batch_dims: Any,
    return_status: Any,
    on_tensors: Callable[..., Any],
) -> Any:
    """Find a root, or with a `loss` a fit. `on_tensors` takes the six arguments before it.

    `options` is None if kernels do not take the other arguments. `origin` is the user's function.
    """

    def describe() -> Candidate:
        if options is None:
            raise Refusal("its method, bounds or options are only for tensors")
        if type(batch_dims) is not int or type(return_status) is not bool or batch_dims < 0:
            raise Refusal("its options are not valid")
        try:
            tree = Tree("", "y0", y0, batch_dims) if is_tree(y0) else None
            start, limits = (
                _checked(tree.vector if tree else y0, params, batch_dims),
                list[Tensor](),
            )
            if bounds is not None:
                start, limits = _bounds.read(
                    "", _bounds.packed("", bounds, tree) if tree else bounds, start
                )
            settings = _settings(start.dtype, **options)
        except (TypeError, ValueError):
            raise Refusal("kernels do not take its y0, bounds or options") from None
        shape, is_robust = start.shape, bool(loss and loss.slope)
        size = math.prod(shape[batch_dims:])

        def function(y: Tensor) -> Sequence[Tensor]:
            result = fcn(tree.unpack(y) if tree else y, *params)
            if loss and loss.slope:
                square = result * result
                return [torch.stack([result, loss.value(square), loss.slope(square)], -1)]
            return [tree.pack_like("", result) if tree and not loss else result]

        def again(function: choice.Function, wants_status: bool, own: Sequence[Tensor]) -> Any:
            def plain(y: Tensor) -> Tensor:
                return function(y)[0][..., 0] if is_robust else function(y)[0]

            found = on_tensors(plain, own[0], (), (*own[1:],) or None, 0, wants_status)
            y, status = found if wants_status else (found, None)
            return y.reshape(1, size), status

        return Candidate(
            CompiledFit(is_robust, bool(limits)) if loss else _ROOT,
            function,
            ((shape, start.dtype),),
            lambda: [start.detach()],
            [start.detach(), *limits],
            settings,
            again,
            lambda out: tree.unpack(out.view(shape)) if tree else out.view(shape),
            (1, size),
            (*shape[:batch_dims],),
        )

    arguments = fcn, y0, params, bounds, batch_dims, return_status
    return choice.solve(origin, describe, return_status is True, lambda: on_tensors(*arguments))


def _checked(start: Any, params: object, batch_dims: int) -> Tensor:
    if not (is_ordinary(start) and isinstance(params, tuple | list)):
        raise Refusal("y0 is not made of dense tensors on the CPU")
    if (
        start.dtype not in (torch.float32, torch.float64)
        or not start.numel()
        or batch_dims > start.ndim
    ):
        raise Refusal("y0 is not a float32 or float64 tensor with its batch's axes")
    require_small(math.prod(start.shape[batch_dims:]), _MOST_UNKNOWNS)
    checked: Tensor = start
    return checked
