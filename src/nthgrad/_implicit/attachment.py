"""The one `autograd.Function` behind roots, integrals, ODEs and expansions.

It returns a result of `compute` as it is, and asks a rule for the derivatives.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from nthgrad._core.batching import batch_first
from nthgrad._core.private import internals, transforms
from nthgrad._implicit.calculus import alias, recording_if_needed

Seeds = dict[int, Tensor]  # By the position of their input.


class Point(NamedTuple):
    """Where a derivative is taken."""

    output: Tensor
    inputs: Sequence[Tensor]
    kept: Sequence[Tensor] = ()  # Plain tensors that the computation left for `pull`.


class Derivatives(Protocol):
    """Both modes, in differentiable operations."""

    reads_output: ClassVar[bool]  # If not, a backward pass does without its memory.

    def push(self, point: Point, tangents: Seeds) -> Tensor: ...

    def pull(self, point: Point, cotangent: Tensor, free: Sequence[int]) -> Seeds: ...

    def batched(self, axes: tuple[int | None, ...]) -> "Derivatives":
        """Return those of an output with a first axis for a batch, given the inputs' axes."""


class Series(Protocol):
    """Taylor mode's arithmetic. A *stack* has a tensor's value, and then its other rows."""

    rows: int
    order: int

    def of(
        self, function: Callable[..., Tensor], given: Sequence[Tensor], stacked: Collection[int]
    ) -> Tensor:
        """Return the stack of `function(*given)`, where stacks stand at the places `stacked`."""


@runtime_checkable
class Widening(Protocol):
    def widened(self, series: Series, inputs: Sequence[Tensor], rests: Seeds) -> Tensor | None:
        """Return the output's stack from one solve, given some inputs' later rows. Or decline."""


def with_rests(
    tensors: Sequence[Tensor], places: Sequence[int], rests: Sequence[Tensor]
) -> list[Tensor]:
    """Turn the tensors at these places into stacks."""
    stacks = {i: torch.cat([tensors[i][None], rest]) for i, rest in zip(places, rests, strict=True)}
    return [stacks.get(place, tensor) for place, tensor in enumerate(tensors)]


@dataclass(frozen=True)
class _Kept:
    """Hides plain tensors from `torch.func`, which would wrap them."""

    tensors: Sequence[Tensor]


def with_derivatives(rule: Derivatives, *tensors: Tensor, kept: Sequence[Tensor] = ()) -> Tensor:
    """Return the first of `tensors`, as a function of the others."""
    return _attach(rule, _Kept(kept), *tensors)


def _attach(rule: Derivatives, kept: _Kept, *tensors: Tensor) -> Tensor:
    result: Tensor = tensors[0]
    if has_torch_function(tensors):  # An enclosing solver cannot see `Function.apply`.
        result = handle_torch_function(_attach, tensors, rule, kept, *tensors)
    elif transforms.active() or internals.may_be_differentiated(tensors):
        result = transforms.apply(_Attach, rule, kept, *tensors)
    return result


def by_newer_vmap(function: Callable[..., Sequence[Tensor]], *seeds: Tensor) -> Sequence[Tensor]:
    """Call it. The older vmap would drop a Function's graph, so its batch goes to the newer one."""
    if not any(map(transforms.is_legacy_batched, seeds)):
        return function(*seeds)
    peeled, axes, _, rebatch = internals.unbatch_legacy(seeds)
    mapped = torch.func.vmap(functools.partial(by_newer_vmap, function), tuple(axes))
    return [rebatch(result.contiguous()) for result in mapped(*peeled)]


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(rule: Derivatives, kept: _Kept, output: Tensor, *inputs: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def setup_context(ctx: Any, arguments: tuple[Any, ...], output: Tensor) -> None:
        ctx.rule, kept, _, *inputs = arguments
        ctx.count = len(inputs)
        ctx.save_for_backward(
            output if ctx.rule.reads_output else output.new_empty(0), *inputs, *kept.tensors
        )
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
            gradients = ctx.rule.pull(point, cotangent, free)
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
            with recording_if_needed(output, *inputs, *given.values()):
                tangent: Tensor = ctx.rule.push(Point(output, inputs), given)
                return tangent

    @staticmethod
    def vmap(info: Any, axes: Any, rule: Any, kept: _Kept, *tensors: Tensor) -> tuple[Tensor, int]:
        output = batch_first(tensors[0], axes[2], info.batch_size)
        return _attach(rule.batched(tuple(axes[3:])), kept, output, *tensors[1:]), 0
