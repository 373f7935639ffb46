"""Offering a call of `rootfinder` or `least_squares` to the compiler."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nthgrad._compiled import choice, tape
from nthgrad._compiled.choice import Job
from nthgrad._compiled.recording import is_ordinary
from nthgrad._compiled.scalarising import Function
from nthgrad._compiled.scope import Scope
from nthgrad._compiled.tape import Step
from nthgrad._graphs.scalars import Refusal, Scalar, require_small
from nthgrad._graphs.slopes import Partial, jacobian
from nthgrad._implicit.trees import Tree, is_tree
from nthgrad._solvers.control import Control
from nthgrad._solvers.linear.scaling import each_tolerance
from nthgrad.optimize._compiled.marquardt import Marquardt
from nthgrad.optimize._compiled.matrices import dot
from nthgrad.optimize._compiled.newton import Equations
from nthgrad.optimize._fit import NEAR

_MOST_UNKNOWNS = 32
_CLOSE = 0.1  # Newton's method finishes a fit only with a first step below this share of y.


@dataclass(frozen=True, eq=False)
class _Solver:
    """Its one input is y₀."""

    name: str
    price: float
    least_calls: float
    least_share: int

    needs_solution = True

    def check(self, steps: Sequence[Step]) -> None:
        (given,), ((shape, dtype),) = steps[0].layouts, tape.result_layouts(steps)
        if dtype != given[1] or not shape.numel() or (self is _ROOT and shape != given[0]):
            raise Refusal("its result does not have the shape and dtype that it should")

    def sizes(self, steps: Sequence[Step], function: Function) -> Sequence[int]:
        return [len(function.arguments)]

    def write(
        self,
        scope: Scope,
        function: Function,
        own: Sequence[Sequence[Scalar]],
        variables: Sequence[Scalar],
        partials: Sequence[Partial],
    ) -> None:
        frame, unknowns, f = scope.frame, function.arguments, function.results
        if self is _FIT:
            columns = zip(*jacobian(f, unknowns), strict=True)
            f = [sum(map(Scalar.__mul__, f, column), function.graph.zero) for column in columns]
        equations = Equations(scope, unknowns, f, self is _FIT)
        start, y = (equations.vector().fill(scope.each(own[place])) for place in (0, -1))
        if variables:
            y = equations.derivatives(y, start, variables, partials)
        elif self is _ROOT:
            frame.unsure.add(~equations.solve(y, start, frame.mask(True)))
        else:
            _fit(Marquardt(scope, unknowns, function.results), equations, scope, y, start)
        largest = frame.setting("largest")
        frame.unsure.add(~y.all(lambda i: y[i].abs() <= largest))
        frame.deliver(frame.addresses("out"), y)


def _fit(method: Marquardt, equations: Equations, scope: Scope, y: Any, start: Any) -> None:
    """Newton's method finishes. If it cannot, the other goes on for as long as it gains at all."""
    frame, root = scope.frame, equations.vector()
    pending = frame.cell(True)
    with frame.repeat(2) as (turn, leave):
        leave(pending.value)
        is_near = method.approach(y, pending.value, frame.real(NEAR).where(turn.eq(0), 0))
        frame.unsure.add(pending.value & ~is_near)
        longest = dot(y, y).sqrt() * _CLOSE
        is_solved = equations.solve(root.compute(y.__getitem__), start, is_near, longest)
        y.compute(root.__getitem__, is_solved)
        pending.remove(is_solved | frame.unsure.value)
    frame.unsure.add(pending.value)


_ROOT = _Solver("rootfinder", 300, 10, 2048)
_FIT = _Solver("least_squares", 600, 30, 32)


@functools.cache
def _settings(dtype: torch.dtype) -> dict[str, float]:
    rtol = Control("", None).default_tolerance(torch.empty(0, dtype=dtype))
    return {"rtol": rtol, "share": each_tolerance(rtol), "largest": torch.finfo(dtype).max}


def solve(
    is_fit: bool,
    origin: object,
    fcn: Callable[..., Any],
    y0: Any,
    params: Any,
    batch_dims: Any,
    return_status: Any,
    on_tensors: Callable[..., Any],
) -> Any:
    """For a call with default options. `on_tensors` takes the five arguments before it.

    `origin` is the user's own function.
    """

    def describe() -> Job:
        if type(batch_dims) is not int or type(return_status) is not bool or batch_dims < 0:
            raise Refusal("its options are not valid")
        try:
            tree = Tree("", "y0", y0, batch_dims) if is_tree(y0) else None
        except (TypeError, ValueError):
            raise Refusal("y0 is not valid") from None
        start = tree.vector if tree else y0
        if not (is_ordinary(start) and isinstance(params, tuple | list)):
            raise Refusal("y0 is not made of dense tensors on the CPU")
        shape, dtype = start.shape, start.dtype
        if (
            dtype not in (torch.float32, torch.float64)
            or not shape.numel()
            or batch_dims > len(shape)
        ):
            raise Refusal("y0 is not a float32 or float64 tensor with its batch's axes")
        require_small(size := math.prod(shape[batch_dims:]), _MOST_UNKNOWNS)

        def function(y: Tensor) -> Sequence[Tensor]:
            if tree is None:
                return [fcn(y, *params)]
            result = fcn(tree.unpack(y), *params)
            return [result if is_fit else tree.pack_like("", result)]

        def again(function: Any, wants_status: bool, own: Sequence[Tensor]) -> Any:
            found = on_tensors(lambda y: function(y)[0], own[0], (), 0, wants_status)
            y, status = found if wants_status else (found, None)
            return y.reshape(1, size), status

        return Job(
            _FIT if is_fit else _ROOT,
            function,
            ((shape, dtype),),
            lambda: [start.detach()],
            [start.detach()],
            _settings(dtype),
            again,
            lambda out: tree.unpack(out.view(shape)) if tree else out.view(shape),
            (1, size),
            (*shape[:batch_dims],),
        )

    arguments = fcn, y0, params, batch_dims, return_status
    return choice.solve(origin, describe, return_status is True, lambda: on_tensors(*arguments))
