"""The operators that are repaired."""

import functools
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from nthgrad._catalogue import routing, sparse
from nthgrad._catalogue.repairs import distances, losses, matrices, norms, reductions, sequences
from nthgrad._catalogue.routing import Replacement
from nthgrad._core.private import dispatcher, transforms
from nthgrad._core.private.dispatcher import Operator
from nthgrad.attention._function import scaled_dot_product_attention
from nthgrad.sampling._as_pytorch import sample_by_code


def _or_pytorchs_error(ours: Operator) -> Replacement:
    """What nthgrad's operator refuses goes to PyTorch's, which takes it or words the error."""

    def formula(operator: Operator, *args: Any, **kwargs: Any) -> Any:
        with suppress(TypeError, ValueError):
            return ours(*args, **kwargs)
        return operator(*args, **kwargs)

    return Replacement(formula, is_whole=True)


def _may_be_fused(query: Tensor, *others: Any, **_: object) -> bool:
    """With dropout on the CPU, PyTorch composes attention by itself."""
    return not (query.is_cpu and any(others[3:4]))


def _has_tangents(*_: object, **__: object) -> bool:
    """For an operator that is right at every order of reverse mode alone."""
    return transforms.tangents_flow()


def _in_place(name: str) -> Replacement:
    def formula(_: Operator, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return x.copy_(routing.call(name, x.clone(), *args, **kwargs))

    return Replacement(formula, is_whole=True)


def _sparse(operator: Operator, *args: Any, **kwargs: Any) -> Tensor:
    result: Tensor = operator(*args, **kwargs)
    sparse.protect(result)
    return result


routing.TABLE |= {
    "scaled_dot_product_attention": _or_pytorchs_error(scaled_dot_product_attention)._replace(
        applies=_may_be_fused
    ),
    "grid_sampler": _or_pytorchs_error(sample_by_code),
    "layer_norm": Replacement(norms.layer_norm),
    "batch_norm": Replacement(norms.batch_norm, norms.uses_own_statistics),
    "instance_norm": Replacement(norms.instance_norm, norms.uses_own_statistics),
    "group_norm": Replacement(norms.group_norm, is_unsafe=norms.may_crash),
    "_weight_norm": Replacement(norms.weight_norm),
    "linalg_det": Replacement(matrices.det),
    "linalg_slogdet": Replacement(matrices.slogdet),
    "linalg_solve_ex": Replacement(matrices.solve),
    "linalg_householder_product": Replacement(matrices.householder_product),
    "linalg_lstsq": Replacement(matrices.lstsq, is_whole=True),
    "linalg_vector_norm": Replacement(distances.vector_norm, distances.is_smooth_norm),
    "norm.ScalarOpt_dim": Replacement(distances.vector_norm, distances.is_smooth_norm),
    "cosine_embedding_loss": Replacement(losses.cosine_embedding, _has_tangents),
    "cdist": Replacement(distances.cdist),
    "pdist": Replacement(distances.pdist),
    "mse_loss": Replacement(losses.mse),
    "huber_loss": Replacement(losses.huber),
    "soft_margin_loss": Replacement(losses.soft_margin),
    "multi_margin_loss": Replacement(losses.multi_margin),
    "multilabel_margin_loss": Replacement(losses.multilabel_margin),
    "hardsigmoid": Replacement(losses.hardsigmoid),
    "hardsigmoid_": _in_place("hardsigmoid"),
    "glu": Replacement(losses.glu),
    "ctc_loss.IntList": Replacement(sequences.ctc_loss, is_whole=True),
    "ctc_loss.Tensor": Replacement(sequences.ctc_loss, is_whole=True),
    "lstm.input": Replacement(sequences.lstm, is_whole=True),
    "lstm.data": Replacement(sequences.lstm, is_whole=True),
    "embedding_bag": Replacement(reductions.embedding_bag),
    "embedding_bag.padding_idx": Replacement(reductions.embedding_bag),
    "logsumexp": Replacement(reductions.logsumexp, _has_tangents),
    "_softmax": Replacement(reductions.softmax, _has_tangents),
    "_safe_softmax": Replacement(reductions.softmax_or_zeros, _has_tangents),
    "_log_softmax": Replacement(reductions.log_softmax, _has_tangents),
    "max_unpool2d": Replacement(reductions.max_unpool, is_whole=True),
    "max_unpool3d": Replacement(reductions.max_unpool, is_whole=True),
    "segment_reduce": Replacement(reductions.segment_reduce),
    "index_reduce": Replacement(reductions.index_reduce),
    "index_reduce_": _in_place("index_reduce"),
    "scatter_reduce.two": Replacement(reductions.scatter_reduce, reductions.is_product),
    "sparse_coo_tensor.indices": Replacement(_sparse, is_whole=True),
    "sparse_coo_tensor.indices_size": Replacement(_sparse, is_whole=True),
}
if hasattr(torch.nn.functional, "linear_cross_entropy"):  # It has no second derivative in chunks.
    for _name in (
        "_linear_cross_entropy_batch_chunked",
        "_linear_cross_entropy_batch_chunked_no_reduction",
    ):
        routing.TABLE[f"torch_nn::{_name}"] = Replacement(losses.linear_cross_entropy)


def install() -> None:
    for name, entry in routing.TABLE.items():
        dispatcher.intercept(name, functools.partial(routing._handle, entry))
