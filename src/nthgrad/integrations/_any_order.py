"""Making other people's PyTorch code differentiable to any order."""

import functools
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ParamSpec, Self, TypeVar

import torch
from torch import Tensor

from nthgrad._core import replacements
from nthgrad._core.arguments import check_callable
from nthgrad._core.private import dispatcher, transforms
from nthgrad._core.private.dispatcher import Operator
from nthgrad._core.replacements import Replacement
from nthgrad._implicit import sparse
from nthgrad.attention._function import scaled_dot_product_attention
from nthgrad.integrations import _torch
from nthgrad.integrations._formulas import distances, losses, matrices, norms, reductions, sequences

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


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
        return x.copy_(replacements.call(name, x.clone(), *args, **kwargs))

    return Replacement(formula, is_whole=True)


def _sparse(operator: Operator, *args: Any, **kwargs: Any) -> Tensor:
    result: Tensor = operator(*args, **kwargs)
    sparse.protect(result)
    return result


replacements.TABLE |= {
    "scaled_dot_product_attention": _or_pytorchs_error(scaled_dot_product_attention)._replace(
        applies=_may_be_fused
    ),
    "grid_sampler": _or_pytorchs_error(_torch.sample_by_code),
    "layer_norm": Replacement(norms.layer_norm),
    "batch_norm": Replacement(norms.batch_norm, norms.uses_own_statistics),
    "instance_norm": Replacement(norms.instance_norm, norms.uses_own_statistics),
    "group_norm": Replacement(norms.group_norm, is_unsafe=norms.may_crash),
    "_weight_norm": Replacement(norms.weight_norm),
    "linalg_det": Replacement(matrices.det),
    "linalg_slogdet": Replacement(matrices.slogdet),
    "linalg_solve_ex": Replacement(matrices.solve),
    "linalg_eigh": Replacement(matrices.eigh, _has_tangents, is_whole=True),
    "linalg_eigvalsh": Replacement(matrices.eigh, _has_tangents, is_whole=True),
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
        replacements.TABLE[f"torch_nn::{_name}"] = Replacement(losses.linear_cross_entropy)
replacements.OTHER_NAMES |= {"linear_cross_entropy", "max_unpool1d", "orgqr"}
replacements.OTHER_NAMES |= {"pairwise_distance", "triplet_margin_loss"}
replacements.OTHER_NAMES |= {"multi_head_attention_forward", "grid_sample", "det", "slogdet"}
replacements.OTHER_NAMES |= {"logdet", "linalg_solve", "linalg_tensorsolve"}

_lock = threading.Lock()
_has_fast_path = torch.backends.mha.get_fastpath_enabled


class AnyOrder:
    """`any_order` in force. PyTorch is as before when every one has been undone."""

    def __init__(self) -> None:
        self._patch = _torch.Patch()

    def __enter__(self) -> Self:
        replacements.install()
        self._patch.__enter__()
        with _lock:
            replacements.holders.add(self)
            torch.backends.mha.get_fastpath_enabled = dispatcher.may_take_fast_path
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __call__(self, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        """As a decorator, hold during each call of `function` and not otherwise."""
        self.undo()
        check_callable("any_order", "function", function)

        @functools.wraps(function)
        def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            with AnyOrder():
                return function(*args, **kwargs)

        return call

    def undo(self) -> None:
        """End this one. A second call does nothing."""
        with _lock:
            replacements.holders.discard(self)
            if not replacements.holders:
                torch.backends.mha.get_fastpath_enabled = _has_fast_path
        self._patch.undo()


def any_order() -> AnyOrder:
    """Give PyTorch's own operators right derivatives of every order, in both modes.

    Use it as a `with` block, as the decorator `@any_order()`, or as a plain call whose result has
    `undo()`. It holds for the whole process, and includes `patch`. What was computed under it
    can be differentiated afterwards too.

    >>> x, layer = torch.randn(1, 5, 8), torch.nn.TransformerEncoderLayer(8, 2, dropout=0.0)
    >>> with nthgrad.any_order():
    ...     output, tangent = torch.func.jvp(layer, (x,), (torch.randn_like(x),))
    >>> tangent.square().sum().backward()
    """
    return AnyOrder().__enter__()
