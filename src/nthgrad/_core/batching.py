"""A family's call under `vmap`, as one larger call."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nthgrad._core.calls import Call, Operands
from nthgrad._core.private import internals

if TYPE_CHECKING:
    from nthgrad._core.family import Family


def batch_first(tensor: Tensor, axis: int | None, size: int) -> Tensor:
    return tensor.expand(size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)


def run(
    family: "Family[Any, Any]",
    call: Call[Any, Any],
    operands: Operands,
    axes: Mapping[str, int],
    size: int,
) -> list[tuple[Tensor, int]]:
    """Run `call` for each entry along the `axes` of some operands. Returns outputs and their axes.

    The entries join a size that the outputs and those operands all have. An operand that lacks it
    is shared: if only the points of a warp vary, they become more points, in the same image.
    """
    declared = family.declare(call.form)
    unread = declared.unread((*operands,), call.wanted)
    batched = {n: operands[n].movedim(axis, 0) for n, axis in axes.items() if n not in unread}
    varying = [declared[name].axes for name in (*batched, *call.wanted)]
    stack = next((s for s in declared.stacks if all(s in own for own in varying)), None)
    if stack is None:
        return _one_by_one(family, call, operands, batched, size)

    def place(name: str) -> int:
        count = declared[name].axes.index(stack)
        return count and sum(map(len, declared.lengths(name, call.sizes)[:count]))

    length = getattr(call.sizes, stack)
    is_new_axis = isinstance(length, tuple)
    joined = dict(operands)
    for name, tensor in operands.items():
        if stack in declared[name].axes and name not in unread:
            entries = batched[name] if name in batched else tensor.expand(size, *tensor.shape)
            joined[name] = entries.movedim(0, at := place(name))
            if not is_new_axis:
                shape = joined[name].shape
                joined[name] = joined[name].reshape(*shape[:at], size * length, *shape[at + 2 :])
    sizes = call.sizes._replace(**{stack: (size, *length) if is_new_axis else size * length})
    outputs = zip(family(call._replace(sizes=sizes), joined), map(place, call.wanted), strict=True)
    return [
        (t if is_new_axis else t.view(*t.shape[:at], size, length, *t.shape[at + 1 :]), at)
        for t, at in outputs
    ]


def _one_by_one(
    family: "Family[Any, Any]",
    call: Call[Any, Any],
    operands: Operands,
    batched: Operands,
    size: int,
) -> list[tuple[Tensor, int]]:
    if not size:
        return [(t.expand(0, *t.shape), 0) for t in family.allocate(call, operands)]
    entries = [family(call, operands | {n: t[i] for n, t in batched.items()}) for i in range(size)]
    return [(torch.stack(outputs), 0) for outputs in zip(*entries, strict=True)]


def run_under_older_vmap(
    family: "Family[Any, Any]", call: Call[Any, Any], operands: Operands
) -> Sequence[Tensor]:
    """`is_grads_batched` uses it. Its views need the batch outermost in memory."""
    tensors, axes, size, rebatch = internals.unbatch_legacy([*operands.values()])
    batched = {name: axis for name, axis in zip(operands, axes, strict=True) if axis is not None}
    outputs = run(family, call, dict(zip(operands, tensors, strict=True)), batched, size)
    return [
        rebatch(t.permute(axis, *(other for other in range(t.ndim) if other != axis)).contiguous())
        for t, axis in outputs
    ]
