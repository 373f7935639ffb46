"""A chain as one node of the graph. Only a plain backward pass goes by blocks."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from nthgrad._core import backends, fork, shortcuts
from nthgrad._core.arguments import check_usable
from nthgrad._core.memory import empty_cpu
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
    keeps = internals.may_be_differentiated(tensors := (x.stack, *weights))
    subject = x.algebra, x.is_uniform, layers, shown, keeps, backends.choice.name
    key, plan = shortcuts.find(subject, tensors)
    if not plan or has_torch_function(tensors):
        *batch, width = x.shape
        chain = Chain(x.algebra.text, x.rows, (*batch,), width, x.dtype, layers, x.is_uniform)
        is_fit = _suits_blocks(chain) and choice.serves(tensors)
        if not (found := is_fit and _planned(blocks.FORWARD, chain, shown, keeps)):
            return _one_by_one(chain, shown, tensors)
        plan = _Plan(chain, shown, found, _shapes(chain), tensors)
        if key:
            shortcuts.keep(key, tensors, plan)
    return _record(plan, *tensors) if keeps else plan.results(plan.run(tensors))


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


def _shapes(chain: Chain) -> dict[str, tuple[int, ...]]:
    """Name a chain's tensors, in order."""
    width = chain.width
    shapes: dict[str, tuple[int, ...]] = {"value 0": (chain.rows, *chain.batch, width)}
    for i, layer in enumerate(chain.layers):
        shapes |= {f"weight {i}": (layer.width, width)} if layer.function == LINEAR else {}
        shapes |= {f"bias {i}": (layer.width,)} if layer.has_bias else {}
        width = layer.width
    return shapes


class _Plan:
    """A pass, for tensors like these. A hook could have changed those that were saved."""

    def __init__(
        self,
        chain: Chain,
        shown: tuple[int, ...],
        steps: Pass,
        shapes: dict[str, tuple[int, ...]],
        tensors: Sequence[Tensor],
    ) -> None:
        self.chain, self.shown, self._steps, self.shapes = chain, shown, steps, shapes
        self.kept = {name: own.shape for name, own in steps.made.items() if "kept" in name}
        for (name, shape), tensor in zip(shapes.items(), tensors, strict=True):
            check_usable("nthgrad", name, tensor)
            if (tensor.shape, tensor.dtype) != (shape, chain.dtype):
                raise RuntimeError(
                    f"nthgrad: a network's {name} must keep the shape {shape} and the dtype "
                    f"{chain.dtype}, got {(*tensor.shape,)} and {tensor.dtype}."
                )
        self._copied = [n for n, t in zip(shapes, tensors, strict=True) if not t.is_contiguous()]

    def run(self, given: Sequence[Tensor]) -> dict[str, Tensor]:
        script, threads, made, summed = self._steps
        tensors = dict(zip(self.shapes, given, strict=True))
        for name in self._copied:
            tensors[name] = tensors[name].contiguous()
        for name, layout in made.items():
            tensors[name] = empty_cpu(*layout)
        for name, (shape, strides, dtype) in summed.items():
            if threads > 1:
                shape, strides = (threads, *shape), (math.prod(shape), *strides)
            tensors[name] = empty_cpu(shape, strides, dtype).zero_()
        script(tensors)
        for name in summed:  # Users flatten gradients with `view`.
            tensors[name] = (tensors[name].sum(0) if threads > 1 else tensors[name]).contiguous()
        return tensors

    def results(self, tensors: dict[str, Tensor]) -> tuple[Tensor, ...]:
        return (*(tensors[f"value {i}"] for i in self.shown),)


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, *given: Tensor) -> tuple[Tensor, ...]:
        ctx.plan, tensors = plan, plan.run(given)
        ctx.save_for_backward(*given, *map(tensors.__getitem__, plan.kept))
        ctx.set_materialize_grads(False)
        return plan.results(tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        forward, saved, needs = ctx.plan, ctx.saved_tensors, ctx.needs_input_grad[1:]
        pairs = zip(forward.shown, cotangents, strict=True)
        seeds = {i: seed for i, seed in pairs if seed is not None}
        tensors = *saved, *seeds.values()
        is_plain = not (transforms.derivatives_are_possible() or has_torch_function(tensors))
        key, plan = shortcuts.find((forward, needs, is_plain, *seeds), tensors)
        if not plan:
            chain, names = forward.chain, itertools.compress(forward.shapes, needs)
            needed = frozenset(n for n in names if int(n.split()[1]) < max(seeds, default=0))
            is_fit = is_plain and needed and choice.serves(tensors)
            if not (found := is_fit and _planned(blocks.BACKWARD, chain, (*seeds,), needed)):
                free = [place for place, name in enumerate(forward.shapes) if name in needed]
                again = functools.partial(_one_by_one, chain, forward.shown)
                return None, *fork.pulled(again, saved[: len(needs)], free, cotangents)
            shapes = {
                f"cotangent {i}": (chain.rows, *chain.batch, chain.layers[i - 1].width)
                for i in seeds
            }
            plan = _Plan(chain, (), found, forward.shapes | forward.kept | shapes, tensors)
            if key:
                shortcuts.keep(key, tensors, plan)
        gradients = plan.run(tensors)
        return None, *[gradients.get(f"of {name}") for name in forward.shapes]


_record = internals.recorder(_Chain)
