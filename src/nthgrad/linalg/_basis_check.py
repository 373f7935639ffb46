"""Refusing losses that depend on the arbitrary basis inside a repeated eigenvalue."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from nthgrad._core.batching import batch_first
from nthgrad._core.private import internals, transforms
from nthgrad._solvers.vectors import epsilon


class BasisWarning(UserWarning, RuntimeError):
    """Raised if a loss tells apart the members of a cluster, so it has no derivative there."""


class ClusterWarning(UserWarning, RuntimeError):
    """Raised at repeated values, in a mode that cannot see whether the loss has a derivative."""


@dataclass(slots=True)
class _State:
    caller: str
    expects_clusters: bool  # The caller asked for blocks, and needs no `ClusterWarning`.
    is_of_cotangents: bool = False  # Only a loss that is not linear in the values gets here.
    # Once a derivative's own graph uses the vectors, their cotangent is only part of the whole.
    checks_vectors: bool = True


def watch_basis(
    caller: str, same: Tensor, values: Tensor, vectors: Tensor, expects_clusters: bool
) -> tuple[Tensor, Tensor]:
    """Pass `values` and `vectors` through. `same[i, j]` says that i and j share a cluster."""
    return _watch(_State(caller, expects_clusters), same, values, vectors)


def _watch(state: _State, *tensors: Tensor) -> tuple[Tensor, Tensor]:
    results: tuple[Tensor, Tensor]
    if has_torch_function(tensors):
        results = handle_torch_function(_watch, tensors, state, *tensors)
    else:
        results = transforms.apply(_Watch, state, *tensors)
    return results


def _plain(cotangent: Tensor) -> Tensor:
    """Give each level of the older vmap a leading axis."""
    while transforms.is_legacy_batched(cotangent):
        cotangent = internals.unbatch_legacy([cotangent])[0][0]
    return cotangent


def _stands_out(same: Tensor, difference: Tensor, size: Tensor) -> bool:
    others = same & ~torch.eye(same.shape[-1], dtype=torch.bool, device=same.device)
    return bool(
        transforms.in_any_batch(others & (difference.abs() > epsilon(size) ** 0.5 * size)).any()
    )


def _refuse_cluster(state: _State, same: Tensor) -> None:
    if not state.expects_clusters and transforms.in_any_batch(same.sum(-1) > 1).any():
        message = (
            f"{state.caller}: some values are repeated. This derivative is right only for a loss "
            "of their sum and their vectors' projector, and that cannot be checked here. Pass "
            "return_blocks=True, which also serves other losses, or use matrix_function."
        )
        raise ClusterWarning(message)


class _Watch(torch.autograd.Function):
    @staticmethod
    def forward(state: _State, same: Tensor, values: Tensor, vectors: Tensor) -> tuple[Tensor, ...]:
        return values.clone(), vectors.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.state, same, _, vectors = inputs
        ctx.save_for_backward(same, vectors)
        ctx.save_for_forward(same, vectors)

    @staticmethod
    def backward(ctx: Any, of_values: Tensor, of_vectors: Tensor) -> tuple[Tensor | None, ...]:
        same, vectors = (tensor.detach() for tensor in ctx.saved_tensors)
        if ctx.state.is_of_cotangents:
            _refuse_cluster(ctx.state, same)
            return None, None, of_values, of_vectors
        weights = _plain(of_values).detach().unsqueeze(-1)
        depends = _stands_out(same, weights - weights.mT, weights.abs().amax(-2, keepdim=True))
        if ctx.state.checks_vectors:
            # Under Q → Q exp(K), with K skew, the loss changes by Re tr(Kᴴ Qᴴ Q̄).
            cotangent = _plain(of_vectors).detach()
            turn = vectors.mH @ cotangent
            size = (vectors.abs().mT @ cotangent.abs()).amax((-1, -2), keepdim=True)
            depends |= _stands_out(same, turn - turn.mH, size)
            ctx.state.checks_vectors = not torch.is_grad_enabled()
        if depends:
            message = (
                f"{ctx.state.caller}: the loss depends on the basis inside a cluster of repeated "
                "values, where it has no derivative. Use the cluster's projector and sum, "
                "return_blocks=True or matrix_function; or lower cluster_tol if they are distinct."
            )
            raise BasisWarning(message)
        if torch.is_grad_enabled() and not transforms.is_legacy_batched(of_values):
            # Σλ² has equal cotangents and a right gradient, but its second derivative needs blocks.
            of_values, _ = _watch(
                replace(ctx.state, is_of_cotangents=True), same, of_values, vectors
            )
        return None, None, of_values, of_vectors

    @staticmethod
    def jvp(ctx: Any, _state: None, _same: Any, *tangents: Tensor) -> tuple[Tensor, ...]:
        ctx.state.checks_vectors = False
        _refuse_cluster(ctx.state, ctx.saved_tensors[0])
        with internals.nested_forward_mode():
            return tuple(tangent.clone() for tangent in tangents)

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], state: _State, *tensors: Tensor) -> Any:
        pairs = zip(tensors, axes[1:], strict=True)
        return _watch(state, *(batch_first(*pair, info.batch_size) for pair in pairs)), 0
