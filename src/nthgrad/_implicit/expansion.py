"""A function that is known through stand-ins, each exact to some order at the current point.

`expand(order)` returns a function in ordinary operations whose value and derivatives are right:
up to `order` in the first tensor, and at every order in the others. A derivative is such a
function again, from a stand-in of one order more, so no order runs out.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from nthgrad._implicit.attachment import Point, Seeds, by_newer_vmap, with_derivatives
from nthgrad._implicit.calculus import pull_through, push_through
from nthgrad._implicit.packing import Packing, widest_real
from nthgrad._implicit.values import compute

StandIn = Callable[..., Tensor]
Expand = Callable[[int], StandIn]


def expansion(expand: Expand, *tensors: Tensor) -> Tensor:
    (value,) = compute(lambda values: [values.evaluate(expand(0)).detach()], *tensors)
    return with_derivatives(_Expansion(expand), value, *tensors)


@dataclass(frozen=True)
class _Expansion:
    expand: Expand
    reads_output: ClassVar[bool] = False

    def push(self, point: Point, tangents: Seeds) -> Tensor:
        def tangent(function: StandIn, inputs: Sequence[Tensor], *seeds: Tensor) -> Tensor:
            return push_through(function, inputs, dict(zip(tangents, seeds, strict=True)))

        return self._derived(tangent, point.inputs, [*tangents], *tangents.values())

    def pull(self, point: Point, cotangent: Tensor, free: Sequence[int]) -> Seeds:
        like = [point.inputs[place] for place in free]
        packing = Packing(like, widest_real(like), cotangent.device)

        def gradient(function: StandIn, inputs: Sequence[Tensor], seed: Tensor) -> Tensor:
            return packing.pack([*pull_through(function, inputs, seed, free).values()])

        row = self._derived(gradient, point.inputs, free, cotangent)
        return dict(zip(free, packing.unpack(row), strict=True))

    def batched(self, axes: tuple[int | None, ...]) -> "_Expansion":
        return _Expansion(lambda order: torch.func.vmap(self.expand(order), axes))

    def _derived(
        self, derivative: StandIn, tensors: Sequence[Tensor], free: Sequence[int], *seeds: Tensor
    ) -> Tensor:
        def expand(order: int) -> StandIn:
            function, count = self.expand(order + (0 in free)), len(tensors)
            return lambda *given: derivative(function, given[:count], *given[count:])

        return by_newer_vmap(lambda *own: [expansion(expand, *tensors, *own)], *seeds)[0]
