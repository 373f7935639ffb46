"""Asking, during a backward pass, whether what it differentiates by moves some elements at all."""

from typing import Any

import torch
from torch import Tensor

from nthgrad._core.private import dispatcher, internals, transforms


def moves(edge: tuple[Any, int], marked: Tensor) -> bool:
    """Whether the marked elements of the tensor behind an edge of the graph may have a slope.

    A cotangent on them goes back through the graph's nodes, which fires no hook, until it has
    vanished or reached a leaf. At a padded row or a zero difference it vanishes in a few steps.
    """
    if not dispatcher.has_values(marked):
        return True
    pending: dict[Any, list[Tensor | None]] = {}

    def send(edge: tuple[Any, int], cotangent: Tensor | None) -> None:
        node, place = edge
        if node is not None and cotangent is not None and internals.gradient_is_used(node):
            slots = pending.setdefault(node, [None] * len(node._input_metadata))
            like, earlier = node._input_metadata[place], slots[place]
            cotangent = cotangent if like.dtype.is_complex else cotangent.real
            cotangent = cotangent.sum_to_size(like.shape).to(like.dtype)
            slots[place] = cotangent if earlier is None else earlier + cotangent

    with torch.no_grad(), transforms.without_tangents():
        # Unrelated weights, so that the slopes of two elements cannot cancel.
        weights = torch.arange(marked.numel(), device=marked.device).view(marked.shape).sin() + 2
        is_complex = edge[0] is not None and edge[0]._input_metadata[edge[1]].dtype.is_complex
        send(edge, marked * (weights + 1j / weights if is_complex else weights))
        while pending:
            cotangents = pending.pop(node := max(pending, key=lambda n: n._sequence_nr()))
            if any(c is not None and c.layout != torch.strided for c in cotangents):
                return True
            if any(c is not None and transforms.in_any_batch(c != 0).any() for c in cotangents):
                if not _may_be_called(node):
                    return True
                found = getattr(node, "apply", node)(*cotangents)
                found = found if isinstance(found, tuple) else (found,)
                if hasattr(node, "apply"):  # It answers for its other arguments too.
                    found = _of_tensors(node, found)
                for following, cotangent in zip(node.next_functions, found, strict=True):
                    send(following, cotangent)
    return False


def _may_be_called(node: Any) -> bool:
    """A leaf would keep the cotangent, a checkpoint gives up a tensor only once, and other
    people's Functions may do anything.
    """
    if hasattr(node, "apply") and not getattr(node._forward_cls, "is_pure", False):
        return False
    saved = [getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_")]
    tensors, _ = transforms.flatten(saved)
    return bool(node.next_functions) and not any(t and t.unpack_hook for t in tensors)


def _of_tensors(node: Any, gradients: tuple[Tensor | None, ...]) -> list[Tensor | None]:
    needed = (g for g, is_needed in zip(gradients, node.needs_input_grad, strict=True) if is_needed)
    return [None if following is None else next(needed) for following, _ in node.next_functions]
