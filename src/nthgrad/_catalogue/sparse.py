"""Keeping higher derivatives alive on their way through sparse tensors.

The backward pass of `torch.sparse_coo_tensor` returns a gradient without its graph, and so do
others, with no error. A second derivative then silently lacks terms. Hooks on the nodes behind a
sparse tensor put that graph back for the constructor, and make its loss an error elsewhere.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.private import transforms
from nthgrad._core.undefined import undefined

_CONSTRUCTOR = "SparseCooTensorWithDimsAndTensors"
_KEEP_GRAPH = "ToSparse Coalesce Add Sub Mul Neg TBackward Transpose ToCopy Clone"
_LOST = (
    "nthgrad: PyTorch has no second derivative through {}, which made a sparse tensor that a "
    "solver uses. Work on the dense values, and call torch.sparse_coo_tensor on them last."
)


def protect(tensor: Tensor) -> None:
    """Hook the operations that made a sparse tensor, at each level of differentiation."""
    if tensor.layout != torch.strided:
        for layer in transforms.layers(tensor):
            _hook(layer.grad_fn, None)


def entries(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return a sparse matrix's indices and values. The values are differentiable to any order."""
    protect(matrix)
    coalesced = matrix.to_sparse_coo().coalesce()
    indices = coalesced.indices()
    return indices, transforms.apply(_Gather, coalesced, indices)


def _hook(node: Any, lost: tuple[str, Tensor] | None) -> None:
    """`lost` names a node, later in the forward pass, that dropped the graph of a gradient."""
    if node is None or not node.next_functions:
        return
    if "nthgrad" not in node.metadata:
        name = node.name()
        indices = transforms.constructor_indices(node) if name.startswith(_CONSTRUCTOR) else None
        # A hook that held its own node would keep the graph alive.
        after = functools.partial(_after, name, indices, node.metadata, node.next_functions)
        node.register_hook(after)
    node.metadata["nthgrad"] = node.metadata.get("nthgrad") or lost


def _after(
    name: str,
    indices: Tensor | None,
    metadata: dict[str, Any],
    edges: Any,
    gradients: tuple[Tensor | None, ...],
    given: tuple[Tensor | None, ...],
) -> tuple[Tensor | None, ...] | None:
    lost, metadata["nthgrad"] = metadata["nthgrad"], None
    if not torch.is_grad_enabled() or given[0] is None:
        return None
    if lost is None and indices is None and not name.startswith(tuple(_KEEP_GRAPH.split())):
        coalesced = given[0].to_sparse_coo().coalesce()
        lost = name, transforms.apply(_Gather, coalesced, coalesced.indices()).sum()
    results = []
    for gradient, (following, _) in zip(gradients, edges, strict=True):
        if gradient is not None and gradient.layout != torch.strided:
            _hook(following, lost)
        elif gradient is not None and lost:
            source = (gradient + lost[1]).real
            mask = torch.ones_like(source, dtype=torch.bool)
            gradient = gradient + undefined(source, mask, 1, _LOST.format(lost[0]))
        elif gradient is not None and indices is not None:
            gradient = transforms.apply(_Gather, given[0], indices)
        results.append(gradient)
    return tuple(results)


class _Gather(torch.autograd.Function):
    """Reads a matrix at `indices`. With `_Assemble`, its adjoint, it has every derivative."""

    @staticmethod
    def forward(matrix: Tensor, indices: Tensor) -> Tensor:
        if matrix.layout == torch.strided:
            return matrix[tuple(indices)]
        matrix = matrix.to_sparse_coo().coalesce()
        if torch.equal(own := matrix.indices(), indices):
            return matrix.values().clone()
        places, wanted = (_flat(i, matrix.shape) for i in (own, indices))
        found, values = torch.searchsorted(places, wanted), matrix.values()
        is_there = torch.cat([places, places.new_full((1,), -1)])[found] == wanted
        padded = torch.cat([values, values.new_zeros(1, *values.shape[1:])])
        return padded[found.where(is_there, len(places))]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.shape = inputs[0].shape
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        return transforms.apply(_Assemble, cotangent, *ctx.saved_tensors, ctx.shape), None


def already_dense(_: Any, x: Tensor, dtype: torch.dtype | None = None, **__: object) -> Tensor:
    """In PyTorch 2.16, `to_dense` of a dense tensor loses its tangent under `torch.func`."""
    return x if dtype is None else x.to(dtype)


def has_constant_matrix(start: Tensor, matrix: Tensor, x: Tensor, **_: object) -> bool:
    """Whether forward mode may meet a product with a fixed sparse matrix."""
    is_fixed = not any(layer.requires_grad for layer in transforms.layers(matrix))
    are_dense = start.layout == x.layout == torch.strided
    return transforms.tangents_flow() and is_fixed and are_dense and x.ndim == 2


def addmm(_: Any, *factors: Tensor, **scales: Any) -> Tensor:
    """`torch.addmm` has a forward rule. The two differ only in the matrix's own gradient."""
    return torch.addmm(*factors, **scales)


def _flat(indices: Tensor, shape: torch.Size) -> Tensor:
    flat = indices[0]
    for index, length in zip(indices[1:], shape[1:], strict=False):
        flat = flat * length + index
    return flat.contiguous()


class _Assemble(torch.autograd.Function):
    @staticmethod
    def forward(values: Tensor, indices: Tensor, shape: torch.Size) -> Tensor:
        return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False).coalesce()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        return transforms.apply(_Gather, cotangent, *ctx.saved_tensors), None, None
