"""Giving a result of `compute` derivatives that are each a computation of their own.

A rule is linear in its seeds, and gets them scaled to a largest entry of 1. An absolute tolerance
then means the same whatever the size of the loss.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from nthgrad._core.batching import batch_first
from nthgrad._core.private import internals, transforms
from nthgrad._implicit.calculus import alias, pullback, recording_if_needed, restricted
from nthgrad._implicit.packing import Packing

Seeds = dict[int, Tensor]  # By the position of their input.


class Point(NamedTuple):
    """Where a derivative is taken."""

    output: Tensor
    inputs: Sequence[Tensor]
    kept: Sequence[Tensor] = ()  # Plain tensors that the computation left for `pull`.


class Rule(Protocol):
    """Derivatives in differentiable operations."""

    def push(self, inputs: Sequence[Tensor], tangents: Seeds) -> Tensor: ...

    def pull(self, point: Point, cotangent: Tensor, free: Sequence[int]) -> Seeds: ...


def attach(
    rule: Rule, output: Tensor, inputs: Sequence[Tensor], kept: Sequence[Tensor] = ()
) -> Tensor:
    return _attach(rule, _Kept(kept), output, *inputs)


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
class _Kept:
    """Hides plain tensors from `torch.func`, which would wrap them."""

    tensors: Sequence[Tensor]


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


def _attach(rule: Rule, kept: _Kept, *tensors: Tensor) -> Tensor:
    result: Tensor = tensors[0]
    if has_torch_function(tensors):
        result = handle_torch_function(_attach, tensors, rule, kept, *tensors)
    elif transforms.active() or internals.may_be_differentiated(tensors):
        result = transforms.apply(_Attach, rule, kept, *tensors)
    return result


def _at_unit_size(linear: Callable[[Seeds], Seeds], seeds: Seeds) -> Seeds:
    if any(map(transforms.is_legacy_batched, seeds.values())):
        # The older vmap would drop a Function's graph, so hand its batch to the newer one.
        peeled, axes, _, rebatch = internals.unbatch_legacy([*seeds.values()])
        mapped = torch.func.vmap(
            lambda *given: _at_unit_size(linear, dict(zip(seeds, given, strict=True))), tuple(axes)
        )
        return {place: rebatch(result.contiguous()) for place, result in mapped(*peeled).items()}
    sizes = [seed.detach().abs().amax() for seed in seeds.values() if seed.numel()]
    if not sizes:
        return linear(seeds)
    size = torch.stack(sizes).amax()
    divisor = torch.where(size > 0, size, 1)
    # As in any other operator, a NaN or an infinity spreads: loss scaling looks for it.
    factor, is_finite = divisor + 0 * size, size.isfinite()
    unit = {i: (torch.where(is_finite, t, 0) / divisor).to(t.dtype) for i, t in seeds.items()}
    return {place: (t * factor).to(t.dtype) for place, t in linear(unit).items()}


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(rule: Rule, kept: _Kept, output: Tensor, *inputs: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def setup_context(ctx: Any, arguments: tuple[Any, ...], output: Tensor) -> None:
        ctx.rule, kept, _, *inputs = arguments
        ctx.count = len(inputs)
        ctx.save_for_backward(output, *inputs, *kept.tensors)
        ctx.save_for_forward(output, *inputs, *kept.tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    @transforms.isolated
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
        free = [
            place
            for place, (node, _) in enumerate(ctx.next_functions[1:])
            if ctx.needs_input_grad[3 + place] and internals.gradient_is_used(node)
        ]
        gradients = {}
        if cotangent is not None and free:
            saved = ctx.saved_tensors
            # Drops the wrappers of `torch.func` transforms that have ended.
            output, *inputs = map(alias, saved[: 1 + ctx.count])
            point = Point(output, inputs, saved[1 + ctx.count :])
            gradients = _at_unit_size(lambda g: ctx.rule.pull(point, g[0], free), {0: cotangent})
        return None, None, None, *map(gradients.get, range(ctx.count))

    @staticmethod
    @transforms.isolated
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        given = {i: tangent for i, tangent in enumerate(tangents[3:]) if tangent is not None}
        with internals.nested_forward_mode():
            output, *inputs = map(internals.primal, ctx.saved_tensors[: 1 + ctx.count])
            if not given:
                return torch.zeros_like(output)
            # PyTorch gives a float32 scalar a float64 tangent once it has met a Python number.
            given = {place: tangent.to(inputs[place].dtype) for place, tangent in given.items()}
            with recording_if_needed(*inputs, *given.values()):
                return _at_unit_size(lambda v: {0: ctx.rule.push(inputs, v)}, given)[0]

    @staticmethod
    def vmap(
        info: Any, axes: tuple[Any, ...], rule: Rule, kept: _Kept, output: Tensor, *inputs: Tensor
    ) -> tuple[Tensor, int]:
        output = batch_first(output, axes[2], info.batch_size)
        return _attach(_Batched(rule, tuple(axes[3:])), kept, output, *inputs), 0
