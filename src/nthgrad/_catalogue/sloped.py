"""Elementwise operators, differentiated through formulas for their slopes.

A direction that does not move an element contributes zero, even where the slope is infinite.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nthgrad._catalogue.routing import OperatorCall, is_dense, repaired
from nthgrad._core.private import dispatcher, internals, motion, transforms


@dataclass(frozen=True)
class Slopes:
    """Each function takes the operator's arguments, all as tensors of the result's dtype.

    Attributes:
        formulas: The slope in each argument, or None where that is refused.
        edges: For each argument, marks the elements at which some derivative is not finite.
        inside: A value for every argument that is off the edge.
        is_sound: Whether PyTorch's own derivatives are right off the edge.
    """

    formulas: tuple[Callable[..., Tensor] | None, ...]
    edges: tuple[Callable[..., Tensor] | None, ...] = (None, None)
    inside: float = 0.5
    is_sound: bool = False

    def __call__(self, call: OperatorCall) -> Any:
        if not all(map(is_dense, call.tensors)) or (self.is_sound and not self._meets_edge(call)):
            return call.proceed()
        return transforms.apply(_Sloped, _Held(call.operator, self), *call.args)

    def _meets_edge(self, call: OperatorCall) -> bool:
        edge = self.edges[0]
        assert edge
        if not dispatcher.has_values(call.tensors[0]):
            return transforms.tangents_flow()
        return bool(transforms.in_any_batch(edge(*call.args)).any())


class _Held:
    """`torch.func` would take a tuple apart."""

    def __init__(self, operator: dispatcher.Operator, slopes: Slopes) -> None:
        self.operator, self.slopes = operator, slopes


def _term(held: _Held, place: int, arguments: Sequence[Tensor], is_still: Tensor | None) -> Tensor:
    if (formula := held.slopes.formulas[place]) is None:
        raise NotImplementedError(
            f"nthgrad: {held.operator} has no derivative in argument {place}. Detach that "
            "argument if it is meant to be constant."
        )
    if is_still is None:
        return formula(*arguments)
    inside = [each.where(~is_still, held.slopes.inside) for each in arguments]
    return formula(*inside).where(~is_still, 0)


def _edge(held: _Held, place: int, arguments: Sequence[Tensor]) -> Tensor | None:
    """Return the marks, unless there are known to be none."""
    if (find := held.slopes.edges[place]) is None:
        return None
    edge = find(*arguments)
    return edge if dispatcher.may_hold(edge) else None


def _arguments(ctx: Any, tensors: Sequence[Tensor]) -> list[Tensor]:
    remaining, (_, dtype, device) = iter(tensors), ctx.result
    return [
        next(remaining).to(device, dtype)
        if number is None
        else torch.full((), number, dtype=dtype, device=device)
        for number in ctx.numbers
    ]


class _Sloped(torch.autograd.Function):
    is_pure = True

    @staticmethod
    def forward(held: _Held, *arguments: Any) -> Any:
        return held.operator(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        held, *arguments = inputs
        tensors = (*(each for each in arguments if isinstance(each, Tensor)),)
        ctx.held, ctx.result = held, (output.shape, output.dtype, output.device)
        ctx.numbers = [None if isinstance(each, Tensor) else each for each in arguments]
        ctx.set_materialize_grads(False)
        internals.save(ctx, tensors, tensors)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients: list[Tensor | None] = [None] * len(ctx.numbers)
        if cotangent is None:
            return None, *gradients
        places = [place for place, number in enumerate(ctx.numbers) if number is None]
        with repaired():
            arguments = _arguments(ctx, tensors := ctx.saved_tensors)
            for place, x, link in zip(places, tensors, ctx.next_functions, strict=True):
                if link[0] is None or not internals.gradient_is_used(link[0]):
                    continue
                edge = _edge(ctx.held, place, arguments)
                if edge is not None and motion.moves(link, edge.expand(ctx.result[0])):
                    edge = None
                # What comes back from an infinite value need not be finite.
                seed = cotangent if edge is None else cotangent.where(~edge, 0)
                found = seed * _term(ctx.held, place, arguments, edge).conj()
                gradients[place] = found if x.is_complex() else found.real
        return None, *gradients

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Tensor:
        shape, dtype, device = ctx.result
        with internals.nested_forward_mode(), repaired():
            arguments = _arguments(ctx, [*map(internals.primal, ctx.saved_tensors)])
            total = torch.zeros(shape, dtype=dtype, device=device)
            for place, tangent in enumerate(tangents):
                if tangent is not None:
                    edge = _edge(ctx.held, place, arguments)
                    is_still = None if edge is None else edge & (tangent == 0)
                    total = total + tangent * _term(ctx.held, place, arguments, is_still)
            return total.to(dtype)

    @staticmethod
    def vmap(_: Any, axes: tuple[Any, ...], held: _Held, *arguments: Any) -> tuple[Tensor, int]:
        pairs = [*zip(arguments, axes[1:], strict=True)]
        rank = max(x.ndim - (axis is not None) for x, axis in pairs if isinstance(x, Tensor))
        aligned = [
            x if axis is None else x.movedim(axis, 0)[(slice(None), *[None] * (rank + 1 - x.ndim))]
            for x, axis in pairs
        ]
        return transforms.apply(_Sloped, held, *aligned), 0
