"""Integrals and ODEs. All the rows are one larger problem, whose function acts on jets."""

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nthgrad._catalogue import switch
from nthgrad._core.private import internals
from nthgrad._implicit.attachment import Widening
from nthgrad._taylor.algebra import Algebra
from nthgrad._taylor.jet import Jet, jet_among, value_of
from nthgrad._taylor.rules import fallback

if TYPE_CHECKING:
    from nthgrad._taylor.walk import Walk


class _Series:
    """An `attachment.Series`. A backward pass uses it long after the first walk has ended."""

    def __init__(self, algebra: Algebra, rows: int, walk: type["Walk"]) -> None:
        self._algebra, self.rows, self.order, self._walk = algebra, rows, algebra.order, walk

    def of(
        self, function: Callable[..., Tensor], given: Sequence[Tensor], stacked: Collection[int]
    ) -> Tensor:
        def call(*moving: Tensor) -> Tensor:
            own = dict(zip(stacked, moving, strict=True))
            return function(*(own.get(place, each) for place, each in enumerate(given)))

        jets = [Jet(given[place], self._algebra) for place in stacked]
        # A solve turns forward mode off, which a walk takes for the inside of a Function.
        with switch.in_this_thread(), internals.nested_forward_mode():
            with contextlib.closing(self._walk(1)) as walk:
                result = walk.run(call, *jets)
                if not walk.nesting:
                    return jets[0].stack_for(walk.operators.result(result))
            return jets[0].stack_for(fallback.by_jvps(call, *jets))


def attached(walk: "Walk", attach: Any, args: Any, _: Any) -> Any:
    rule, _kept, _output, *inputs = args
    if isinstance(rule, Widening) and any(isinstance(each, Jet) for each in inputs):
        like = jet_among(*inputs)
        stacks = {place: each.stack for place, each in enumerate(inputs) if isinstance(each, Jet)}
        scales = _scales(like, stacks.values())
        rests = {place: stack[1:] / _column(scales[1:], stack) for place, stack in stacks.items()}
        series = _Series(like.algebra, like.rows, type(walk))
        if (found := rule.widened(series, [*map(value_of, inputs)], rests)) is not None:
            return like.of(found * _column(scales, found))
    return fallback.by_jvps(attach, *args)


def _scales(like: Jet, stacks: Collection[Tensor]) -> Tensor:
    """Return the rows' sizes, as powers of one length. An absolute tolerance needs them near 1."""
    degrees = like.stack.new_tensor(like.algebra.row_degrees(like.rows))
    each = [s.detach().reshape(like.rows, -1).abs().amax(1) for s in stacks if s.numel()]
    sizes = functools.reduce(torch.maximum, each, torch.zeros_like(degrees))
    scales: Tensor = (sizes ** (1 / degrees)).where(degrees > 0, 0).amax() ** degrees
    return scales.where(((scales > 0) & scales.isfinite()).all(), 1)


def _column(scales: Tensor, stack: Tensor) -> Tensor:
    return scales.to(stack).view(-1, *[1] * (stack.ndim - 1))
