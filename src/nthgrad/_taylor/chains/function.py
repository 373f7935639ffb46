"""A chain as one node of the graph. Only a plain backward pass goes by blocks."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._core import backends, fork
from nthgrad._core.arguments import check_usable
from nthgrad._core.memory import dense_strides, empty_cpu
from nthgrad._core.private import internals, transforms
from nthgrad._jit.llvm.backend import CPU
from nthgrad._products import choice
from nthgrad._taylor.algebra import parsed
from nthgrad._taylor.chains import blocks
from nthgrad._taylor.chains.blocks import LINEAR, Chain, Layer, Pass
from nthgrad._taylor.jet import Jet
from nthgrad._taylor.rules import products


def run(
    x: Jet, layers: tuple[Layer, ...], weights: Sequence[Tensor], shown: tuple[int, ...]
) -> Sequence[Tensor]:
    """Return the stacks that come out of so many layers. `weights` has the biases too."""
    chain = Chain(x.algebra.text, x.rows, x.shape[:-1].numel(), x.shape[-1], x.dtype, layers)
    tensors = x.stack, *weights
    if not (_suits_blocks(chain) and choice.serves(tensors)):
        return _one_by_one(chain, shown, tensors)
    keeps = internals.may_be_differentiated(tensors)
    if not (plan := _planned(blocks.FORWARD, chain, shown, keeps)):
        return _one_by_one(chain, shown, tensors)
    if keeps:
        return _record(plan, chain, shown, *tensors)
    return _forward(plan, chain, shown, tensors)[0]


def _suits_blocks(chain: Chain) -> bool:
    widths = chain.width, *(layer.width for layer in chain.layers)
    has_product = any(layer.function == LINEAR for layer in chain.layers)
    return len(widths) > 2 and has_product and chain.points > 0 and choice.suits_blocks(widths)


def _planned(write: Any, chain: Chain, *options: object) -> Pass | None:
    with backends.reporting_failure(CPU.name):
        return blocks.planned(write, chain, options, *CPU.settings())


def _one_by_one(chain: Chain, shown: tuple[int, ...], tensors: Sequence[Tensor]) -> list[Tensor]:
    x, weights, found = Jet(tensors[0], parsed(chain.algebra)), iter(tensors[1:]), []
    for count, layer in enumerate(chain.layers, 1):
        if layer.function == LINEAR:
            x = products.linear(None, x, *itertools.islice(weights, 1 + layer.has_bias))
        else:
            x = x.fused(layer.function, *layer.numbers)
        found += [x.stack] * (count in shown)
    return found


@functools.lru_cache(maxsize=256)
def _shapes(chain: Chain) -> dict[str, tuple[int, ...]]:
    """Name a chain's tensors, in order."""
    width = chain.width
    shapes: dict[str, tuple[int, ...]] = {"value 0": (chain.rows, chain.points, width)}
    for i, layer in enumerate(chain.layers):
        shapes |= {f"weight {i}": (layer.width, width)} if layer.function == LINEAR else {}
        shapes |= {f"bias {i}": (layer.width,)} if layer.has_bias else {}
        width = layer.width
    return shapes


def _readable(name: str, tensor: Tensor, shape: Sequence[int], chain: Chain) -> Tensor:
    """A hook or a write to `.data` may have changed a tensor since the chain was laid out."""
    if tensor.numel() != torch.Size(shape).numel() or tensor.dtype != chain.dtype:
        raise RuntimeError(
            f"nthgrad: a layer's {name} must keep the shape {shape} and the dtype {chain.dtype}, "
            f"got {(*tensor.shape,)} and {tensor.dtype}."
        )
    check_usable("nthgrad", name, tensor)
    return tensor.contiguous()


def _launch(plan: Pass, chain: Chain, tensors: dict[str, Tensor]) -> None:
    for name, shape in plan.made.items():
        tensors[name] = empty_cpu(shape, dense_strides(shape, range(len(shape))), chain.dtype)
    for name, shape in plan.summed.items():
        tensors[name] = torch.zeros(shape, dtype=chain.dtype, device="cpu")
    plan.script(tensors)


def _forward(
    plan: Pass, chain: Chain, shown: tuple[int, ...], given: Sequence[Tensor]
) -> tuple[list[Tensor], dict[str, Tensor]]:
    """Also return what the backward pass needs."""
    tensors = {}
    for (name, shape), tensor in zip(_shapes(chain).items(), given, strict=True):
        if name.startswith("weight"):
            check_usable("nthgrad", name, tensor)
            name, tensor = name.replace("weight", "transposed"), tensor.T
        tensors[name] = _readable(name, tensor, shape, chain)
    _launch(plan, chain, tensors)
    results = [tensors[f"value {i}"] for i in shown]
    kept = {name: tensors[name] for name in plan.made if name.startswith("kept")}
    return [result.resize_(*given[0].shape[:-1], result.shape[-1]) for result in results], kept


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, plan: Pass, chain: Chain, shown: tuple[int, ...], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        results, kept = _forward(plan, chain, shown, tensors)
        ctx.chain, ctx.shown, ctx.kept = chain, shown, {name: plan.made[name] for name in kept}
        ctx.save_for_backward(*tensors, *kept.values())
        ctx.set_materialize_grads(False)
        return (*results,)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        chain, saved, shapes = ctx.chain, ctx.saved_tensors, _shapes(ctx.chain)
        seeds = {i: seed for i, seed in zip(ctx.shown, cotangents, strict=True) if seed is not None}
        names = itertools.compress(shapes, ctx.needs_input_grad[3:])
        needed = frozenset(name for name in names if int(name.split()[1]) < max(seeds, default=0))
        if not needed:
            return (None,) * (3 + len(shapes))
        is_plain = not transforms.derivatives_are_possible() and choice.serves(
            (*saved, *seeds.values())
        )
        if not (plan := is_plain and _planned(blocks.BACKWARD, chain, (*seeds,), needed)):
            free = [place for place, name in enumerate(shapes) if name in needed]
            again = functools.partial(_one_by_one, chain, ctx.shown)
            return None, None, None, *fork.pulled(again, saved[: len(shapes)], free, cotangents)
        pairs = zip((shapes | ctx.kept).items(), saved, strict=True)
        tensors = {name: _readable(name, tensor, shape, chain) for (name, shape), tensor in pairs}
        tensors |= {f"cotangent {i}": seed.contiguous() for i, seed in seeds.items()}
        _launch(plan, chain, tensors)
        found = [
            _gradient(tensors, name, plan).view(tensor.shape) if name in needed else None
            for name, tensor in zip(shapes, saved, strict=False)
        ]
        return None, None, None, *found


def _gradient(tensors: dict[str, Tensor], name: str, plan: Pass) -> Tensor:
    if (own := f"of {name}") in plan.made:
        return tensors[own]
    parts = tensors[own] if own in tensors else tensors[own.replace("weight", "transposed")].mT
    return parts if len(parts) == 1 else parts.sum(0)


_record = internals.recorder(_Chain)
