"""The derivatives of attention, as gradients of the sums in `_sums.py`.

With scores S, each row's L = log Σ exp(S), and weights P = exp(S − L), attention is O = P V.
Take L as an operand of its own. Then the scalar

    T = Σ_ij P_ij · (g_i · v_j + c_i)

has attention's backward pass as its gradients in q, k, v and the mask, where g is O's cotangent
and c is L's, less g · O. Perturbed, its gradients in g and c give the tangents of O and L.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.private import dispatcher, internals, peeling, transforms
from nthgrad.attention import _tiles
from nthgrad.attention._sums import Sum


def attend(
    operands: Sequence[Tensor],
    draws: Sequence[Tensor],
    scale: float,
    is_causal: bool,
    dropout: float,
) -> Tensor:
    """Take q, k and v, and perhaps a mask. `draws` has the operands of dropout's term."""
    count = len(operands)
    scores = ((0, 1), *[(3,)] * (count == 4))
    factors = (scores, ((*range(count, count + len(draws)),),)) if dropout else (scores,)
    sum = Sum(factors, (), is_causal, dropout)
    output: Tensor = peeling.apply(_Attention, sum, scale, *operands, *draws)[0]
    return output


def _is_fused(operands: Sequence[Tensor]) -> bool:
    """Whether PyTorch's kernels for the CPU give the value and the first gradient."""
    query, _, value, *others = operands
    if others and (len(others) > 1 or others[0].dtype != torch.bool):
        return False
    is_plain = query.is_cpu and query.shape[3] == value.shape[3]
    return is_plain and all(operand.stride(3) == 1 for operand in operands[:3])


def _as_fused(operands: Sequence[Tensor], scale: float) -> dict[str, Any]:
    """Return those kernels' options. They take a mask as numbers."""
    if len(operands) == 3:
        return {"scale": scale}
    return {"scale": scale, "attn_mask": operands[0].new_zeros(()).where(operands[3], -math.inf)}


def _with_cotangents(sum: Sum, count: int) -> Sum:
    """Return T, whose further operands are −(a part of L), −(the rest of L), g and c.

    With a mask, that part is the largest score: −10³⁸ would round the rest away. Otherwise it is 0.
    """
    scores, *dropout = sum.factors
    scores = (*scores, *[(count,)] * (len(scores) > 1), (count + 1,))
    products, rows = (count + 2, 2), (count + 3,)
    if not dropout:
        return sum._replace(factors=(scores, (products, rows)), monomials=((1,),))
    return sum._replace(factors=(scores, *dropout, (products,), (rows,)), monomials=((1, 2), (3,)))


def _differentiate(
    sum: Sum, operands: Sequence[Tensor], deltas: dict[int, Tensor], wanted: Sequence[int]
) -> Sequence[Tensor]:
    """Return the gradients of T's derivative along `deltas`."""
    return _gradients(sum.along(deltas, len(operands)), wanted, [*operands, *deltas.values()])


def _gradients(sum: Sum, wanted: Sequence[int], operands: Sequence[Tensor]) -> Sequence[Tensor]:
    if any(map(transforms.is_legacy_batched, operands)):  # As under `is_grads_batched`.
        tensors, axes, size, rebatch = internals.unbatch_legacy(operands)
        return [*map(rebatch, _batched(sum, (*wanted,), tensors, axes, size))]
    found: Sequence[Tensor] = peeling.apply(_Sum, sum, (*wanted,), *operands)
    return found


def _present(places: Sequence[int], tensors: Sequence[Tensor | None]) -> dict[int, Tensor]:
    return {n: tensor for n, tensor in zip(places, tensors, strict=True) if tensor is not None}


def _wanted(ctx: Any) -> list[int]:
    """Return the places of the tensors whose gradients the running backward pass uses."""
    edges = enumerate(ctx.next_functions)
    return [n for n, (edge, _) in edges if edge is not None and internals.gradient_is_used(edge)]


def _scaled(operands: Sequence[Tensor], scale: float) -> list[Tensor]:
    return [operands[0] * scale, *operands[1:]]


class _Attention(torch.autograd.Function):
    """Returns O, and the two parts of L."""

    @staticmethod
    def forward(sum: Sum, scale: float, *operands: Tensor) -> tuple[Tensor, ...]:
        if _is_fused(operands):
            options = _as_fused(operands, scale)
            output, whole = dispatcher.fused_attention(*operands[:3], 0.0, sum.is_causal, **options)
            return output, torch.zeros_like(whole[..., None]), whole[..., None].clone()
        output, largest, rest = _tiles.softmax_sums(sum, _scaled(operands, scale))
        is_masked = len(sum.factors[0]) > 1
        return (output, largest, rest) if is_masked else (output, 0 * largest, largest + rest)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.sum, ctx.scale = _with_cotangents(inputs[0], len(inputs) - 2), inputs[1]
        ctx.mark_non_differentiable(output[1])
        internals.save(ctx, (*inputs[2:], *output), (*inputs[2:], *output))
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, g: Tensor | None, _: None, c: Tensor | None) -> tuple[Any, ...]:
        *operands, output, part, rest = ctx.saved_tensors
        g = torch.zeros_like(output) if g is None else g
        is_last = c is None and not transforms.derivatives_are_possible()
        if is_last and internals.are_plain([g, output]) and _is_fused(operands):
            given = g, *operands[:3], output, rest[..., 0], 0.0, ctx.sum.is_causal
            found = dispatcher.fused_attention_backward(*given, **_as_fused(operands, ctx.scale))
            return None, None, *found, *[None] * (len(operands) - 3)
        wanted, c = _wanted(ctx), (0 if c is None else c) - (g * output).sum(-1, True)
        found = _gradients(ctx.sum, wanted, [*_scaled(operands, ctx.scale), -part, -rest, g, c])
        results = {n: t if n else t * ctx.scale for n, t in zip(wanted, found, strict=True)}
        return None, None, *map(results.get, range(len(operands)))

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        with internals.nested_forward_mode():
            *operands, output, part, rest = map(internals.primal, ctx.saved_tensors)
            count, unread = len(operands), [output.detach(), part]  # T is linear in g and c.
            deltas = {
                n: t if n else t * ctx.scale for n, t in _present(range(count), tangents).items()
            }
            given = [*_scaled(operands, ctx.scale), -part, -rest, *unread]
            moved, growth = _differentiate(ctx.sum, given, deltas, (count + 2, count + 3))
            return moved.addcmul(growth, output, value=-1), None, growth

    @staticmethod
    def vmap(
        info: Any, axes: Sequence[int | None], sum: Sum, scale: float, *operands: Tensor
    ) -> tuple[Any, int]:
        joined = _joined(operands, axes[2:], info.batch_size, ())
        results = peeling.apply(_Attention, sum, scale, *joined)
        return (*(result.unflatten(0, (info.batch_size, -1)) for result in results),), 0


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(sum: Sum, wanted: tuple[int, ...], *operands: Tensor) -> tuple[Tensor, ...]:
        return (*_tiles.gradients(sum, wanted, operands),)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.sum, ctx.wanted = inputs[:2]
        internals.save(ctx, inputs[2:], inputs[2:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        operands, wanted, deltas = ctx.saved_tensors, _wanted(ctx), _present(ctx.wanted, cotangents)
        found = _differentiate(ctx.sum, operands, deltas, wanted) if deltas else ()
        return None, None, *map(dict(zip(wanted, found, strict=False)).get, range(len(operands)))

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        with internals.nested_forward_mode():
            operands = [*map(internals.primal, ctx.saved_tensors)]
            deltas = _present(range(len(operands)), tangents)
            return (*_differentiate(ctx.sum, operands, deltas, ctx.wanted),)

    @staticmethod
    def vmap(
        info: Any, axes: Sequence[Any], sum: Sum, wanted: tuple[int, ...], *operands: Tensor
    ) -> tuple[Any, int]:
        return (*_batched(sum, wanted, operands, axes[2:], info.batch_size),), 0


def _joined(
    operands: Sequence[Tensor], axes: Sequence[int | None], size: int, wanted: Sequence[int]
) -> list[Tensor]:
    """Merge the entries of a `vmap` into the batch. A mask that all of them share stays."""
    stacks = [
        tensor[None] if axis is None else tensor.movedim(axis, 0)
        for tensor, axis in zip(operands, axes, strict=True)
    ]
    batch = stacks[0].shape[1]
    return [
        stack[0]
        if stack.shape[:2] == (1, 1) and batch > 1 and place not in wanted
        else stack.expand(size, batch, *stack.shape[2:]).flatten(0, 1)
        for place, stack in enumerate(stacks)
    ]


def _batched(
    sum: Sum,
    wanted: tuple[int, ...],
    operands: Sequence[Tensor],
    axes: Sequence[int | None],
    size: int,
) -> list[Tensor]:
    results = _gradients(sum, wanted, _joined(operands, axes, size, wanted))
    shapes = [[n for a, n in enumerate(operands[w].shape) if a != axes[w]] for w in wanted]
    return [
        result.unflatten(0, (size, -1)).sum_to_size(size, *shape)
        for result, shape in zip(results, shapes, strict=True)
    ]
