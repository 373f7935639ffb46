"""Operators for which PyTorch holds something constant, in one mode or in both."""

import torch
from torch import Tensor

from nthgrad._catalogue import routing
from nthgrad._catalogue.routing import OperatorCall
from nthgrad._core.private import dispatcher


def keeps_numbers(x: Tensor, dtype: torch.dtype) -> bool:
    """Whether a view with this dtype shows the same real numbers, and not just their bits."""
    return routing.is_inexact(x) and x.dtype.to_real() == dtype.to_real()


def view_as_dtype(call: OperatorCall) -> Tensor:
    view: Tensor = call.proceed()  # It words the errors.
    x, dtype = call.args
    if not keeps_numbers(x, dtype):
        return view
    if x.dtype == dtype:
        return x.view_as(x)  # type: ignore[no-any-return]
    if x.is_complex():
        return torch.view_as_real(x).flatten(-2)
    return torch.view_as_complex(x.unflatten(-1, (-1, 2)))


def has_own_gradient(
    _: Tensor, __: Tensor, padding: int = -1, is_scaled: bool = False, *___: object
) -> bool:
    return is_scaled or (padding >= 0 and routing.has_tangents())


def embedding(
    table: Tensor, indices: Tensor, padding: int = -1, is_scaled: bool = False, *_: object
) -> Tensor:
    """The gradient skips the padding row, and may divide each row by its uses. So do all others."""
    rows, shares = table[indices], (indices != padding).to(table.dtype)
    if is_scaled:
        uses = table.new_zeros(len(table)).index_put((indices,), torch.ones_like(shares), True)
        shares = shares / uses.detach()[indices]
    return rows * shares[..., None]


def cosine_similarity(a: Tensor, b: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """PyTorch gives a length its floor behind the back of reverse mode."""
    a, b = (x / _length(x, dim).clamp(min=eps) for x in torch.broadcast_tensors(a, b))
    return (a * b).sum(dim)


def has_short_vector(a: Tensor, b: Tensor, dim: int = 1, eps: float = 1e-8) -> bool:
    if not (a.is_floating_point() and b.is_floating_point() and dispatcher.has_values(a)):
        return False
    lengths = (_length(x.detach(), dim) for x in torch.broadcast_tensors(a, b))
    return any(dispatcher.may_hold((length > 0) & (length < eps)) for length in lengths)


def _length(x: Tensor, dim: int) -> Tensor:
    return torch.linalg.vector_norm(x, 2, dim, True)  # type: ignore[no-any-return]
