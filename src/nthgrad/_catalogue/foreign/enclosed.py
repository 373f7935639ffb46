"""A kernel with its own graph inside one node, which only a plain backward pass enters."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._catalogue.foreign import choices, tape
from nthgrad._core.private import layers, nodes, transforms

Kernel = Callable[..., tuple[Tensor, ...]]
Gradients = Sequence[Tensor | None]
# Gets the inputs, the cotangents and the kernel's own backward. Returns differentiable gradients.
Recorded = Callable[[Sequence[Any], Gradients, Callable[[Gradients], Gradients]], Gradients]


def call(name: str, kernel: Kernel, recorded: Recorded, tensors: Sequence[Tensor]) -> Any:
    """Return `kernel(*tensors)`. A backward that may be differentiated goes to `recorded`."""
    inner = _Inner(name, kernel, recorded, [*map(nodes.Kept, tensors)])
    return transforms.apply(_Enclosed, inner, *tensors)


class _Inner:
    def __init__(self, name: str, kernel: Kernel, recorded: Recorded, kept: Any) -> None:
        self.name, self.kernel, self.recorded, self.kept = name, kernel, recorded, kept
        self.choices = choices.current()
        self.has_recorded = False
        self.saved: list[Tensor] = []

    def forward(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The node outside saves for the graph inside, so a checkpoint runs again only once."""
        saved = self.saved

        def pack(tensor: Tensor) -> int:
            saved.append(tensor.detach())
            return len(saved) - 1

        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(pack, saved.__getitem__):
            starts = [nodes.new_start(tensor) for tensor in tensors]
            self._starts = [nodes.edge_of(tensor) for tensor in starts]
            outputs = self.kernel(*starts)
            self.ends = [nodes.edge_of(tensor) for tensor in outputs]
        require_no_captures(self.name, outputs)
        return (*(output.detach() for output in outputs),)

    def backward(self, saved: Sequence[Tensor], cotangents: Gradients) -> Gradients:
        pairs = [
            (end, c) for end, c in zip(self.ends, cotangents, strict=True) if end and c is not None
        ]
        starts = [*filter(None, self._starts)]
        if not pairs:
            return [None] * len(self._starts)
        ends, seeds = zip(*pairs, strict=True)
        self.saved[:] = saved
        try:
            with transforms.without_tangents():
                found = iter(torch.autograd.grad(ends, starts, seeds, True, allow_unused=True))
        finally:
            self.saved.clear()
        return [start and next(found) for start in self._starts]


class _Enclosed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inner: _Inner, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs, ctx.inner = inner.forward(tensors), inner
        ctx.save_for_backward(*inner.saved)
        inner.saved.clear()
        ctx.set_materialize_grads(False)
        pairs = zip(outputs, inner.ends, strict=True)
        ctx.mark_non_differentiable(*(output for output, end in pairs if not end))
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, inner = ctx.saved_tensors, ctx.inner
        if not nodes.pass_keeps_graph():
            ctx.inner = None
        if not is_recorded(cotangents):
            # A kernel may overwrite what it saved, which a recorded pass may have saved too.
            saved = [tensor.clone() for tensor in saved] if inner.has_recorded else saved
            return None, *inner.backward(saved, cotangents)
        inner.has_recorded = True

        def own(seeds: Gradients) -> Any:
            return inner.backward([tensor.detach().clone() for tensor in saved], seeds)

        with inner.choices.again():
            return None, *inner.recorded(inner.kept, cotangents, own)


def is_recorded(cotangents: Sequence[Any]) -> bool:
    """Whether the gradients of the running backward pass may be differentiated."""
    return torch.is_grad_enabled() or (
        transforms.tangents_flow() and any(map(layers.has_tangent, tape.leaves(Tensor, cotangents)))
    )


def require_no_captures(name: str, outputs: Sequence[Tensor]) -> None:
    if nodes.reaches_other_leaves(outputs):
        raise ValueError(
            f"nthgrad: {name} or its reference uses a tensor that requires a gradient and is not "
            "among its arguments. Pass that tensor to both."
        )
