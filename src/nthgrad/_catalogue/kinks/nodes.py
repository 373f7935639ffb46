"""The nodes that change a kink's slope.

A *bend* follows the kink, and each of its derivatives is a *slope*. A backward pass that runs both
is differentiating a gradient. Any other takes a first derivative, and leaves a lone kink as it is.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from nthgrad._catalogue.kinks import sides
from nthgrad._catalogue.kinks.sides import Hit, Kind, Source
from nthgrad._core.batching import batch_first
from nthgrad._core.fork import handed_on
from nthgrad._core.private import internals, transforms


def bent(result: Tensor, x: Tensor, first: Tensor, higher: Tensor, source: Source) -> Tensor:
    """Return `result`, whose slope in x gains `first` or `higher`. A tangent gains the latter."""
    return transforms.apply(_Linear, result, x, first, higher, source, True)  # type: ignore[no-any-return]


@contextlib.contextmanager
def sided(y: Tensor) -> Iterator[set[Source]]:
    """Within this block, all derivatives of y count as higher ones. Yield its bends' sources."""
    sources = {n.source for n in transforms.graph_nodes([y]) if getattr(n, "is_bend", False)}
    try:
        for source in sources:
            source.is_sided = True
        yield sources
    finally:
        for source in sources:
            source.is_sided = False


def as_gradient(tensor: Tensor, sources: set[Source]) -> Tensor:
    """Have a backward pass through this tensor count as a higher derivative."""
    zero = torch.zeros_like(tensor)
    for source in sources:
        tensor = transforms.apply(_Linear, tensor, tensor, zero, zero, source, False)
    return tensor


def _is_higher(source: Source) -> bool:
    groups = source.slopes, source.bends
    return source.is_sided or all(any(map(internals.gradient_is_used, each)) for each in groups)


def _times(seed: Tensor, slope: Tensor, higher: Tensor, source: Source) -> Tensor:
    """Off the kink the seed may be infinite, as behind a root."""
    if not transforms.derivatives_are_possible() or transforms.is_legacy_batched(seed):
        return seed.where(slope != 0, 0) * slope
    value = seed.detach().where(slope != 0, 0) * slope
    return transforms.apply(_Linear, value, seed, slope, higher, source, False)  # type: ignore[no-any-return]


class _Linear(torch.autograd.Function):
    """It saves nothing in autograd's way, since a checkpoint's second run may meet other kinks."""

    is_pure = True

    @staticmethod
    def forward(value: Tensor, *_: Any) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.first, ctx.higher, ctx.source, ctx.is_bend = inputs[2:]
        (ctx.source.bends if ctx.is_bend else ctx.source.slopes).add(ctx)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        slope = ctx.higher if _is_higher(ctx.source) else ctx.first
        return cotangent, _times(cotangent, slope, ctx.higher, ctx.source), None, None, None, None

    @staticmethod
    def jvp(ctx: Any, own: Tensor, tangent: Tensor, *_: Any) -> Tensor:
        with internals.nested_forward_mode():
            return own + _times(tangent, ctx.higher, ctx.higher, ctx.source)

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[Tensor, int]:
        pairs = zip(arguments[:4], axes, strict=False)
        tensors = [batch_first(tensor, axis, info.batch_size) for tensor, axis in pairs]
        return transforms.apply(_Linear, *tensors, *arguments[4:]), 0


class _Mark(torch.autograd.Function):
    """A bend for plain autograd, where a tensor may outlive the function that is differentiated.

    So a kink follows only those that the backward pass runs too, which their marks tell.
    """

    is_pure = True

    @staticmethod
    def forward(
        ctx: Any, result: Tensor, x: Tensor, source: Source, hits: list[Hit], kinds: list[Kind]
    ) -> Tensor:
        ctx.source, ctx.hits, ctx.number, ctx.leaders = source, hits, next(sides.numbers), None
        ctx.set_materialize_grads(False)
        for kind in kinds:
            kind.nodes[ctx.number] = ctx
        if hits:
            ctx.is_bend = True
            source.bends.add(ctx)
        return handed_on(result)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
        if cotangent is None or not ctx.hits:
            return cotangent, None, None, None, None
        is_higher, goes_on = _is_higher(ctx.source), transforms.derivatives_are_possible()
        # A gradient need not lead back to a leader, so its derivative keeps the earlier choice.
        leaders = ctx.leaders if is_higher and ctx.leaders is not None else _leaders(ctx)
        if not (leaders or is_higher or goes_on):
            return cotangent, None, None, None, None
        ctx.leaders = leaders if goes_on else ctx.leaders
        first, higher = sides.changes(ctx.hits, leaders, cotangent.dtype)
        gain = _times(cotangent, higher if is_higher else first, higher, ctx.source)
        return cotangent, gain, None, None, None


def _leaders(ctx: Any) -> list[Kind]:
    """Return the earlier kinks that this pass runs, the first one first."""
    found = {}
    for kind in {kind for hit in ctx.hits for kind, _ in hit.rivals}:
        used = (n for n, node in kind.nodes.items() if internals.gradient_is_used(node))
        if (number := next(used, ctx.number)) < ctx.number:
            found[kind] = number
    return sorted(found, key=found.__getitem__)


marked: Any = internals.recorder(_Mark)
