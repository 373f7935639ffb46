"""The public functions of Taylor mode."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nthgrad._core import arguments
from nthgrad._core.memory import require_room
from nthgrad._taylor import algebra, compiled
from nthgrad._taylor.algebra import MOST_ORDER, Monomial, Operator
from nthgrad._taylor.push import Request, push, stretch

_Function = Callable[[Tensor], Tensor]


class Laplacian(NamedTuple):
    """The result of `laplacian`.

    Attributes:
        value: The function's result.
        gradient: That shape, followed by the last axis of `x`.
        laplacian: The shape of `value`.
    """

    value: Tensor
    gradient: Tensor
    laplacian: Tensor


def _traced_laplacian(function: _Function, x: Tensor) -> Laplacian:
    def like(y: Tensor) -> list[Tensor]:
        return [y, y[..., None].expand(*y.shape, x.shape[-1]), y]

    return Laplacian(*compiled.traced(laplacian, function, (x,), (), like))


def _traced_partials(function: _Function, x: Tensor, *operators: object) -> Any:
    return compiled.traced(partials, function, (x,), operators, lambda y: [y] * len(operators))


def _traced_taylor(function: _Function, x: Tensor, direction: Tensor, order: int) -> Any:
    def like(y: Tensor) -> list[Tensor]:
        return [y.expand(order + 1, *y.shape)]

    return compiled.traced(taylor, function, (x, direction), (order,), like)[0]


@compiled.in_graph_by(_traced_laplacian)
def laplacian(function: Callable[[Tensor], Tensor], x: Tensor) -> Laplacian:
    """Return a function's value, gradient and Laplacian at each point, from one forward pass.

    All three are differentiable to any order, in `x` and in the tensors that `function` uses.

    Args:
        function: Takes `x`, and returns a tensor whose leading axes are `x.shape[:-1]`.
        x: Shape `(..., d)`. Each row is a point, on which no other row's result may depend.

    >>> nthgrad.laplacian(lambda x: (x**3).sum(-1), torch.tensor([[1.0, 2.0]]))
    Laplacian(value=tensor([9.]), gradient=tensor([[ 3., 12.]]), laplacian=tensor([18.]))
    """
    count = _dimensions("laplacian", function, x)
    require_room("laplacian", (count + 2, *x.shape), x)
    seeds = torch.eye(count + 1, count, dtype=x.dtype, device=x.device)
    rows: list[dict[Monomial, float]] = [{(): 1}]
    rows += [{(axis,): 1} for axis in range(count)]
    rows += [{(axis, axis): 1 for axis in range(count)}]
    request = Request(
        "laplacian", algebra.LAPLACIAN, rows, seeds.__getitem__, _spread(seeds, x), True
    )
    value, gradient, half = push(function, x, request).split_with_sizes([1, count, 1])
    return Laplacian(value.squeeze(0).clone(), gradient.movedim(0, -1).clone(), half.squeeze(0) * 2)


@compiled.in_graph_by(_traced_partials)
def partials(
    function: Callable[[Tensor], Tensor],
    x: Tensor,
    *operators: Sequence[int] | Mapping[tuple[int, ...], float],
) -> tuple[Tensor, ...]:
    """Return partial derivatives of a function at each point, or sums of them, from one pass.

    The results are differentiable to any order, in `x` and in the tensors that `function` uses.

    Args:
        function: Takes `x`, and returns a tensor whose leading axes are `x.shape[:-1]`.
        x: Shape `(..., d)`. Each row is a point, on which no other row's result may depend.
        *operators: A tuple lists the axes to differentiate along: `()` is the value, and
            `(0, 1, 1)` is ∂³/∂x₀∂x₁². A dictionary of such tuples stands for their weighted sum.

    Returns:
        For each operator, a tensor of the shape that `function` returns.

    >>> x = torch.tensor([[1.0, 2.0]])
    >>> nthgrad.partials(lambda x: x[:, 0] * x[:, 1] ** 3, x, (0, 1, 1), {(): 1, (1,): -1})
    (tensor([12.]), tensor([-4.]))
    """
    count = _dimensions("partials", function, x)
    if not operators:
        raise TypeError("partials: expected at least one operator, such as (0, 0), got none.")
    read = (*(_read(operator, count) for operator in operators),)
    basis = algebra.basis_for(read)
    length = stretch(basis.algebra.order)
    slopes = [[length * float(row.get((a,), 0)) for a in range(count)] for row in basis.rows[1:]]
    seeds = torch.tensor(slopes, dtype=x.dtype, device=x.device).view(len(slopes), count)

    def direction(axis: int) -> Tensor:
        return (torch.arange(count, device=x.device) == axis).to(x.dtype) * length

    rows = [{m: float(weight) for m, weight in row.items()} for row in basis.rows]
    request = Request("partials", basis.algebra, rows, direction, _spread(seeds, x), True)
    found = dict(zip(basis.pivots, push(function, x, request).unbind(), strict=True))

    def applied(operator: Operator) -> Tensor:
        terms = [
            found[m] * (weight * algebra.factorial(m) / length ** len(m))
            for m, weight in operator
            if m in found
        ]
        return sum(terms[1:], terms[0]) if terms else found[()] * 0

    return (*map(applied, read),)


@compiled.in_graph_by(_traced_taylor)
def taylor(
    function: Callable[[Tensor], Tensor], x: Tensor, direction: Tensor, order: int
) -> Tensor:
    """Return the derivatives of `function(x + t * direction)` in t, at t = 0, from one pass.

    They are differentiable to any order, in `x`, `direction` and the tensors that `function` uses.

    Args:
        function: Takes `x`, and returns a tensor.
        x: Any shape. Its elements may all interact.
        direction: Broadcasts to the shape of `x`, and has its dtype.
        order: The last derivative to return, from 0 to 32.

    Returns:
        Shape `(order + 1, *function(x).shape)`. Entry n is the n-th derivative, not divided by n!.

    >>> nthgrad.taylor(lambda x: 1 / x, torch.tensor(1.0), torch.tensor(1.0), order=4)
    tensor([ 1., -1.,  2., -6., 24.])
    """
    arguments.check_callable("taylor", "function", function)
    for name, tensor in ("x", x), ("direction", direction):
        arguments.check_floating("taylor", name, tensor)
    arguments.check_device("taylor", "direction", direction, "x", x)
    if direction.dtype != x.dtype:
        raise TypeError(
            f"taylor: direction must have the dtype of x, {x.dtype}, got {direction.dtype}."
        )
    lengths = zip(direction.shape[::-1], x.shape[::-1], strict=False)
    if direction.ndim > x.ndim or any(own not in (1, other) for own, other in lengths):
        raise ValueError(
            f"taylor: direction must broadcast to the shape of x, {(*x.shape,)}, "
            f"got {(*direction.shape,)}."
        )
    order = arguments.check_integer("taylor", "order", order, 0, MOST_ORDER)
    step = direction.expand_as(x) * (length := stretch(order))
    seeds = torch.stack([step, *[torch.zeros_like(step)] * (order - 1)])[:order]
    rows = [{(0,) * n: 1.0} for n in range(order + 1)]
    request = Request("taylor", algebra.line(order), rows, lambda _: step, seeds, False)
    stack = push(function, x, request)
    scales = [math.factorial(n) / length**n for n in range(order + 1)]
    return stack * stack.new_tensor(scales).view(-1, *[1] * (stack.ndim - 1))


def _dimensions(caller: str, function: _Function, x: Tensor) -> int:
    arguments.check_callable(caller, "function", function)
    arguments.check_floating(caller, "x", x)
    if not x.ndim or not x.shape[-1]:
        raise ValueError(f"{caller}: x must have shape (..., d) with d ≥ 1, got {(*x.shape,)}.")
    return x.shape[-1]


def _spread(seeds: Tensor, x: Tensor) -> Tensor:
    return seeds.view(len(seeds), *[1] * (x.ndim - 1), x.shape[-1])


def _read(operator: object, count: int) -> Operator:
    terms: dict[Monomial, float] = {}
    for axes, weight in operator.items() if isinstance(operator, Mapping) else [(operator, 1)]:
        if not isinstance(axes, (tuple, list)):
            raise TypeError(
                "partials: an operator must be a tuple of axes, such as (0,), or a dictionary "
                f"from such tuples to weights, got {axes!r}."
            )
        if len(axes) > MOST_ORDER:
            raise ValueError(f"partials: an order must be at most {MOST_ORDER}, got {len(axes)}.")
        if isinstance(weight, Tensor):
            raise TypeError(
                "partials: a weight must be a number, got a tensor. Ask for that term on its own, "
                "and multiply the result."
            )
        if not math.isfinite(number := arguments.as_real("partials", "a weight", weight)):
            raise ValueError(f"partials: a weight must be finite, got {number}.")
        checked = (
            arguments.check_integer("partials", "an axis", a, -count, count - 1) for a in axes
        )
        monomial = (*sorted(axis % count for axis in checked),)
        terms[monomial] = terms.get(monomial, 0) + number
    return (*((monomial, weight) for monomial, weight in terms.items() if weight),)
