"""Giving a result of `compute` derivatives that are each a computation of their own.

A rule is linear in its seeds, and gets them scaled to a largest entry of 1. An absolute tolerance
then means the same whatever the size of the loss.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from nthgrad._implicit.attachment import (
    Point,
    Seeds,
    Series,
    Widening,
    by_newer_vmap,
    with_derivatives,
)
from nthgrad._implicit.calculus import pullback, restricted
from nthgrad._implicit.packing import Packing


class Rule(Protocol):
    """Derivatives in differentiable operations."""

    def push(self, inputs: Sequence[Tensor], tangents: Seeds) -> Tensor: ...

    def pull(self, point: Point, cotangent: Tensor, free: Sequence[int]) -> Seeds: ...


def attach(
    rule: Rule, output: Tensor, inputs: Sequence[Tensor], kept: Sequence[Tensor] = ()
) -> Tensor:
    return with_derivatives(_Scaled(rule), output, *inputs, kept=kept)


@dataclass(frozen=True)
class Transposed:
    """The rule of a gradient ∂⟨g, F(x)⟩/∂x, whose inputs are g and then x.

    Second derivatives are symmetric, so both modes are gradients of F's tangent.
    """

    rule: Rule  # The rule of the function that this is the gradient of.
    free: Sequence[int]  # The positions in x that the gradient covers.
    packing: Packing  # Joins those inputs into one vector.
    gradient: Callable[..., Tensor]  # (g, *x) ↦ the packed gradient

    def push(self, inputs: Sequence[Tensor], tangents: Seeds) -> Tensor:
        g, *x = inputs
        terms = [self.gradient(tangents[0], *x)] if 0 in tangents else []
        if along := {place - 1: tangent for place, tangent in tangents.items() if place}:
            terms.append(self.packing.pack(self._curvature(g, x, along, self.free)[1]))
        return sum(terms[1:], terms[0])

    def pull(self, point: Point, cotangent: Tensor, free: Sequence[int]) -> Seeds:
        g, *x = point.inputs
        along = dict(zip(self.free, self.packing.unpack(cotangent), strict=True))
        wanted = [place - 1 for place in free if place]
        if not wanted:
            return {0: self.rule.push(x, along)}
        tangent, gradients = self._curvature(g, x, along, wanted)
        found = {0: tangent} | {i + 1: t for i, t in zip(wanted, gradients, strict=True)}
        return {place: found[place] for place in free}

    def _curvature(
        self, g: Tensor, x: Sequence[Tensor], along: Seeds, wanted: Sequence[int]
    ) -> tuple[Tensor, Sequence[Tensor]]:
        function = restricted(lambda *x: self.rule.push(x, along), x, wanted)
        tangent, pull = pullback(function, *(x[place] for place in wanted))
        return tangent, pull(g)


@dataclass(frozen=True)
class _Batched:
    rule: Rule
    axes: tuple[int | None, ...]

    def push(self, inputs: Sequence[Tensor], tangents: Seeds) -> Tensor:
        axes = self.axes, {place: self.axes[place] for place in tangents}
        result: Tensor = torch.func.vmap(self.rule.push, axes)(tuple(inputs), tangents)
        return result

    def pull(self, point: Point, cotangent: Tensor, free: Sequence[int]) -> Seeds:
        def pull(output: Tensor, inputs: Sequence[Tensor], cotangent: Tensor) -> Seeds:
            return self.rule.pull(Point(output, inputs, point.kept), cotangent, free)

        found = torch.func.vmap(pull, (0, self.axes, 0))(
            point.output, tuple(point.inputs), cotangent
        )
        return {
            place: gradient.sum(0)
            if (axis := self.axes[place]) is None
            else gradient.movedim(0, axis)
            for place, gradient in found.items()
        }


@dataclass(frozen=True)
class _Scaled:
    rule: Rule
    reads_output: ClassVar[bool] = True

    def push(self, point: Point, tangents: Seeds) -> Tensor:
        def linear(*seeds: Tensor) -> list[Tensor]:
            return [self.rule.push(point.inputs, dict(zip(tangents, seeds, strict=True)))]

        return by_newer_vmap(partial(_at_unit_size, linear), *tangents.values())[0]

    def pull(self, point: Point, cotangent: Tensor, free: Sequence[int]) -> Seeds:
        def linear(seed: Tensor) -> list[Tensor]:
            found = self.rule.pull(point, seed, free)
            return [found[place] for place in free]

        return dict(
            zip(free, by_newer_vmap(partial(_at_unit_size, linear), cotangent), strict=True)
        )

    def widened(self, series: Series, inputs: Sequence[Tensor], rests: Seeds) -> Tensor | None:
        return self.rule.widened(series, inputs, rests) if isinstance(self.rule, Widening) else None

    def batched(self, axes: tuple[int | None, ...]) -> "_Scaled":
        return _Scaled(_Batched(self.rule, axes))


def _at_unit_size(linear: Callable[..., list[Tensor]], *seeds: Tensor) -> list[Tensor]:
    sizes = [seed.detach().abs().amax() for seed in seeds if seed.numel()]
    if not sizes:
        return linear(*seeds)
    size = torch.stack(sizes).amax()
    divisor = torch.where(size > 0, size, 1)
    # As in any other operator, a NaN or an infinity spreads: loss scaling looks for it.
    factor, is_finite = divisor + 0 * size, size.isfinite()
    units = ((torch.where(is_finite, seed, 0) / divisor).to(seed.dtype) for seed in seeds)
    return [(result * factor).to(result.dtype) for result in linear(*units)]
