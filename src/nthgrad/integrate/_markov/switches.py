"""Refusing the derivatives that a mean over fixed samples would get wrong.

The mean of z > K falls as K rises, but no sample's value has a slope in K. The same goes for a
density whose support moves, and for the second derivative across a kink. Such places are sought
in the values, along lines between samples.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nthgrad._core.private import transforms
from nthgrad._core.undefined import undefined
from nthgrad._implicit import operations
from nthgrad._implicit.calculus import for_each, is_continuous, push_through
from nthgrad._implicit.roaming import RoamingClosure
from nthgrad._implicit.trace import TENSORS
from nthgrad._implicit.values import Values, examine
from nthgrad._solvers.vectors import epsilon, probe
from nthgrad._switches import jumps

_LINES = 64
_ROUNDS = 4, 12  # These narrow a line to less than the gap between samples, and to rounding.
_ORDERS = 3  # A jump is sought in the function, and in its derivatives below this order.

Function = Callable[..., Tensor]  # (the largest value at a sample, x, *tensors) ↦ a real vector


def refusal(
    name: str, closure: RoamingClosure, function: Function, x: Tensor, values: Tensor, reach: float
) -> Tensor | float:
    """Return a zero whose derivatives raise where `function`'s would miss a term.

    `values` are its own at the samples `x`. Each line goes `reach` times as far as a sample.
    """
    tensors = closure.tensors
    free = [
        i for i, t in enumerate(tensors) if is_continuous(t) and transforms.carries_derivative(t)
    ]
    if not (free and is_continuous(x) and values.numel() and transforms.derivatives_are_possible()):
        return 0.0
    closure.outline(x[0])
    steps = [(name, options) for name, options, flags in closure.dependence if flags & TENSORS]
    if all(operations.is_linear(name) for name, _ in steps):
        return 0.0
    # What is neither searched nor smooth is refused.
    is_smooth = all(operations.is_smooth(*step) for step in steps)
    orders = {} if is_smooth else dict.fromkeys(free, _ORDERS + 1)

    def search(given: Values) -> None:
        for samples, found, *theta in given.singles():
            own = functools.partial(function, found.amax(0))
            for place, order in _first_wrong(
                own, _lines(samples, found, reach), theta, free
            ).items():
                orders[place] = min(order, orders.get(place, order))

    examine(search, x, values, *tensors)
    message = (
        f"mcquad: {name} has a jump, kink or steep front that may move with a tensor, and this "
        "derivative would miss its term. Smooth it, as sigmoid((z − K) / width) does z > K, "
        "substitute a variable in which it stays in place, or use quad."
    )
    return sum(
        undefined(tensors[i], None, order, message).sum().real for i, order in orders.items()
    )


def _lines(x: Tensor, values: Tensor, reach: float) -> tuple[Tensor, Tensor]:
    """Return starts and changes. The samples with the most extreme values show a rare jump."""
    chosen = ((probe((2, _LINES), values) + 1) / 2 * (len(x) - 1)).long()
    extremes = torch.cat([values.argmax(0), values.argmin(0)]).unique()[: _LINES // 2]
    chosen[1, : len(extremes)] = extremes
    return x[chosen[0]], reach * (x[chosen[1]] - x[chosen[0]])


def _first_wrong(
    function: Function, lines: tuple[Tensor, Tensor], theta: Sequence[Tensor], free: Sequence[int]
) -> dict[int, int]:
    """Return the lowest order that is wrong, for each place in θ that has one."""
    starts, changes = lines
    seeds = {i: jumps.nudge(theta[i], i) for i in free}
    ends = torch.arange(2, dtype=starts.real.dtype, device=starts.device).view(2, 1, 1)
    ends, orders = ends.expand(2, _LINES, 1), dict[int, int]()

    def derivative(inner: Function, x: Tensor, *tensors: Tensor) -> Tensor:
        return push_through(functools.partial(inner, x), tensors, seeds)

    def along(
        inner: Function,
        tensors: Sequence[Tensor],
        least: Tensor | float,
        rows: Tensor,
        shares: Tensor,
    ) -> Tensor:
        x = starts[rows] + shares.view(*shares.shape[:2], *[1] * (starts.ndim - 1)) * changes[rows]
        found = for_each(lambda x: inner(x, *tensors), x.flatten(0, 1)).detach()
        return torch.unflatten(found, 0, shares.shape) / least

    every = torch.arange(_LINES, device=starts.device)
    for order in range(1, _ORDERS + 1):
        sizes = along(function, theta, 1, every, ends).abs().nan_to_num(0, 0).amax((0, 1))
        least = (epsilon(sizes) ** 0.4 * sizes).clamp(min=torch.finfo(sizes.dtype).tiny ** 0.5)
        search = functools.partial(
            jumps.find, functools.partial(along, function, theta, least), ends
        )
        for found, nudge in jumps.fronts_and_jumps(search, _ROUNDS, epsilon(starts) ** 0.25):
            for place in [place for place in free if place not in orders]:
                moved = (
                    [t + step * seeds[i] if i == place else t for i, t in enumerate(theta)]
                    for step in (-nudge, nudge)
                )
                nudged = [functools.partial(along, function, t, least) for t in moved]
                if jumps.moving(found, nudged).any():
                    orders[place] = order
        if len(orders) == len(free):
            break
        function = functools.partial(derivative, function)
    return orders
