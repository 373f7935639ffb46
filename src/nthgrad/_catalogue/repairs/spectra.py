"""Eigenvalues and singular values, whose derivatives divide by the gaps between them.

The k-th derivative of the vectors, and the next one of the values, has a rounding error of about
eps / gapᵏ. Where that empties the result, it is refused.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from nthgrad._catalogue.routing import OperatorCall, repaired, tangent_of
from nthgrad._core.fork import with_values_of
from nthgrad._core.private import dispatcher, internals, transforms
from nthgrad._core.undefined import undefined

_ORDERS = 1, 2, 3, 4
_REPEATED = (
    "nthgrad: this derivative of {} divides by the gap between {} that are equal, or so close that "
    "rounding would decide the result. Write the loss without a decomposition, as with "
    "torch.logdet, a trace or nthgrad.linalg.matrix_function."
)


class _Thread(threading.local):
    drops_vectors = is_guarded = False


_thread = _Thread()


@contextmanager
def _setting(flag: str) -> Iterator[None]:
    previous = getattr(_thread, flag)
    setattr(_thread, flag, True)
    try:
        yield
    finally:
        setattr(_thread, flag, previous)


def values_alone(call: OperatorCall) -> Any:
    """Below `eigvalsh` and its like, PyTorch asks for the vectors as well."""
    with _setting("drops_vectors"):
        return call.proceed()


def _gaps(values: Tensor) -> Tensor:
    """Return each value's distance to the nearest other one. Real values are in order."""
    if values.is_complex():
        distances = (values[..., None] - values[..., None, :]).abs()
        is_own = torch.eye(values.shape[-1], dtype=torch.bool, device=values.device)
        return distances.masked_fill(is_own, torch.inf).amin(-1)
    steps = torch.nn.functional.pad(values.diff().abs(), (1, 1), value=torch.inf)
    return steps[..., 1:].minimum(steps[..., :-1])


def _guarded(message: str, values: Tensor, gaps: Tensor, *vectors: Tensor) -> tuple[Tensor, ...]:
    """Each matrix of `vectors` has a column for each value."""
    parts = [values, *(() if _thread.drops_vectors else vectors)]
    size = values.detach().abs().amax(-1, True)
    least = torch.finfo(size.dtype).eps ** 0.75
    # At an exact tie, a zero tangent or cotangent proves nothing: it is divided by zero.
    masks: list[tuple[int, Tensor | None]] = [(1, None)]
    if not transforms.in_any_batch(gaps == 0).any():
        close = [(order, gaps < size * least ** (1 / order)) for order in _ORDERS]
        masks = [(order, mask) for order, mask in close if transforms.in_any_batch(mask).any()]
    for order, mask in masks:
        for place, part in enumerate(parts):
            marked = mask[..., None, :].expand_as(part) if place and mask is not None else mask
            parts[place] = part - undefined(part, marked, order + (place == 0), message)
    return *parts, *vectors[len(parts) - 1 :]


def _needs_guards(values: Tensor) -> bool:
    """The innermost level's guards serve every level."""
    return not _thread.is_guarded and dispatcher.has_values(values) and values.numel() > 0


def eig(call: OperatorCall) -> Any:
    """For Hermitian matrices and others."""
    with _setting("is_guarded"):
        # PyTorch's complex backward cannot be differentiated under `torch.func`.
        if tangent_of(a := call.args[0]) is None and not (a.is_complex() and transforms.active()):
            values, vectors = call.proceed()
        else:
            values, vectors = transforms.apply(_Eigen, call.operator, *call.args)
    if not _needs_guards(values):
        return values, vectors
    message = _REPEATED.format("eig" if values.is_complex() else "eigh", "eigenvalues")
    return _guarded(message, values, _gaps(values.detach()), vectors)


class _Eigen(torch.autograd.Function):
    """PyTorch's JVP divides by the zero gap from each value to itself, which spoils its gradient.

    With K = V⁻¹ dA V, the values change by K's diagonal, and V by V (Kᵢⱼ / (λⱼ − λᵢ)), less what
    would change a vector's length. A Hermitian matrix stays so.
    """

    @staticmethod
    def forward(operator: dispatcher.Operator, a: Tensor, *options: Any) -> Any:
        return operator(a, *options[:1])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.is_real, ctx.options = not inputs[1].is_complex(), len(inputs) - 2
        ctx.set_materialize_grads(False)
        internals.save(ctx, output, output)

    @staticmethod
    def jvp(ctx: Any, _: None, change: Tensor, *__: None) -> tuple[Tensor, Tensor]:
        with internals.nested_forward_mode(), repaired():
            values, v = map(internals.primal, ctx.saved_tensors)
            if not values.is_complex():
                k = v.mH @ (change + change.mH) @ v / 2
                return k.diagonal(0, -2, -1).real, v @ _over_gaps(k, values)
            k = torch.linalg.inv_ex(v).inverse @ change.to(v.dtype) @ v
            return k.diagonal(0, -2, -1), _across(v, v @ _over_gaps(k, values))

    @staticmethod
    def backward(ctx: Any, of_values: Tensor | None, of_vectors: Tensor | None) -> Any:
        values, v = ctx.saved_tensors
        with repaired():
            k = torch.zeros_like(v) if of_values is None else of_values.diag_embed().to(v.dtype)
            if of_vectors is not None:
                k = k + _over_gaps(v.mH @ _across(v, of_vectors), values.conj())
            if values.is_complex():
                found = torch.linalg.inv_ex(v).inverse.mH @ k @ v.mH
            else:
                found = v @ (k + k.mH) @ v.mH / 2
        return None, found.real if ctx.is_real else found, *[None] * ctx.options

    @staticmethod
    def vmap(_: Any, axes: tuple[Any, ...], operator: Any, a: Tensor, *options: Any) -> Any:
        return transforms.apply(_Eigen, operator, a.movedim(axes[1], 0), *options), (0, 0)


def _over_gaps(k: Tensor, values: Tensor) -> Tensor:
    gaps = values[..., None, :] - values[..., None]
    return (k / gaps.where(gaps != 0, 1)).where(gaps != 0, 0)  # Ties have their guards.


def _across(v: Tensor, change: Tensor) -> Tensor:
    return change - v * (v.conj() * change).real.sum(-2, True)


def svd(call: OperatorCall) -> Any:
    with _setting("is_guarded"):
        u, values, vh = call.proceed()
    a, count = call.args[0], values.shape[-1]
    if u.ndim < 2 or not count or _thread.is_guarded:
        return u, values, vh
    thin = [u[..., :count], vh.mH[..., :count]]
    if _needs_guards(values):
        gaps = _gaps(values.detach())
        if a.is_complex() or a.shape[-2] != a.shape[-1]:  # Then it divides by the values too.
            gaps = gaps.minimum(values.detach())
        values, *thin = _guarded(_REPEATED.format("svd", "singular values"), values, gaps, *thin)
    if _thread.drops_vectors:
        return u, values, vh
    with repaired():
        left, right = _completed(thin[0], u.detach()), _completed(thin[1], vh.detach().mH)
    u, vh = with_values_of((u.detach(), vh.detach()), (left, right.mH))
    return u, values, vh


def _completed(thin: Tensor, whole: Tensor) -> Tensor:
    """PyTorch holds the further columns of `full_matrices` still. Turn them as the first ones turn.

    The least rotation from V₀ to V takes N to N − (V + V₀)(I + VᴴV₀)⁻¹ VᴴN.
    """
    if (count := thin.shape[-1]) == whole.shape[-1]:
        return thin
    start, rest = whole[..., :count], whole[..., count:]
    identity = torch.eye(count, dtype=thin.dtype, device=thin.device)
    inverse = torch.linalg.inv_ex(identity + thin.mH @ start).inverse
    return torch.cat([thin, rest - (thin + start) @ inverse @ (thin.mH @ rest)], -1)
