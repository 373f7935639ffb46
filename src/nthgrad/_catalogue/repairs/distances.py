"""Lengths and distances. `corners` says what their derivatives are at zero."""

import math
from typing import Any

import torch
from torch import Tensor

from nthgrad._catalogue.repairs.corners import corner
from nthgrad._core.private import dispatcher, transforms
from nthgrad._core.private.dispatcher import may_hold

_MOST_DIRECT_ROWS = 25  # Beyond these, PyTorch too gets Euclidean distances from a product.
_Axes = int | list[int] | None


def power_or_zero(x: Tensor, exponent: float) -> Tensor:
    is_zero = x <= 0
    return x.masked_fill(is_zero, 1).pow(exponent).masked_fill(is_zero, 0)


def square(x: Tensor) -> Tensor:
    return (x * x.conj()).real if x.is_complex() else x * x


def _sum_of_powers(x: Tensor, p: float, axes: _Axes) -> Tensor:
    powers = (
        square(x)
        if p == 2
        else square(x) ** (p / 2)
        if p > 0 and p % 2 == 0
        else power_or_zero(x.abs(), p)
    )
    return powers.sum(axes, True)


def _norm(x: Tensor, p: float, axes: _Axes = -1) -> Tensor:
    """The axes stay, with a length of 1."""
    if p == 0 or not x.numel():
        return ((x != 0) + 0 * x.real).sum(axes, True)
    every = [] if axes is None else axes
    if p == 1:
        return x.abs().sum(axes, True)
    extreme = Tensor.amax if p > 0 else Tensor.amin
    if abs(p) == math.inf:
        return extreme(x.abs(), every, True)
    # In units of the element that counts most, no power overflows.
    unit = extreme(x.detach().abs(), every, True).nan_to_num(1, 1)
    is_zero = unit < torch.finfo(unit.dtype).tiny
    scaled = x / unit.masked_fill(is_zero, 1)
    length = unit * power_or_zero(_sum_of_powers(scaled.where(~is_zero, 1), p, axes), 1 / p)
    return length + corner(x, is_zero).sum(axes, True) if p > 1 and may_hold(is_zero) else length


def modulus(x: Tensor) -> Tensor:
    """At zero it keeps PyTorch's convention, as a real `abs` does."""
    return _norm(x.where(x != 0, 0)[..., None], 2)


def _exponent(p: float | None) -> float:
    return 2 if p is None else p


def vector_norm(x: Tensor, p: float | None = 2, axes: _Axes = None, *_: Any, **__: Any) -> Tensor:
    return _norm(x, _exponent(p), axes or None)


def dist(a: Tensor, b: Tensor, p: float = 2) -> Tensor:
    return _norm(a - b, p, None)


def hypot(a: Tensor, b: Tensor) -> Tensor:
    return _norm(torch.stack(torch.broadcast_tensors(a, b), -1), 2)


def renorm(x: Tensor, p: float, dim: int, most: float) -> Tensor:
    lengths = _norm(x, p, [axis for axis in range(x.ndim) if axis != dim % x.ndim])
    is_long = lengths > most
    return x * (most / (lengths.where(is_long, 1) + 1e-7)).where(is_long, 1)


def std_mean(
    x: Tensor, axes: _Axes = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    mean = x.mean(axes or None, True)
    count = max(x.numel() // max(mean.numel(), 1) - (1 if correction is None else correction), 0)
    return _norm(x - mean, 2, axes or None) / math.sqrt(count), mean


def std(*args: Any, **kwargs: Any) -> Tensor:
    return std_mean(*args, **kwargs)[0]


def cdist(a: Tensor, b: Tensor, p: float = 2.0, mode: int | None = None) -> Tensor:
    is_large = max(a.shape[-2], b.shape[-2]) > _MOST_DIRECT_ROWS
    if p != 2 or mode == 2 or not (mode == 1 or is_large):
        return _norm(a.unsqueeze(-2) - b.unsqueeze(-3), p)
    return euclidean_dist(a, b)


def _squares_and_sizes(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    centre = a.detach().mean(-2, True).nan_to_num(0, 0, 0)
    a, b = a - centre, b - centre
    sizes = (a * a).sum(-1, True) + (b * b).sum(-1).unsqueeze(-2)
    return sizes - 2 * a @ b.mT, sizes


def euclidean_dist(a: Tensor, b: Tensor) -> Tensor:
    squares, sizes = _squares_and_sizes(a, b)
    if not dispatcher.has_values(squares):
        return cdist(a, b, mode=2)
    # Where the product is only rounding, the difference is taken after all.
    is_close = transforms.in_any_batch(squares <= 4 * torch.finfo(a.dtype).eps * sizes)
    if not is_close.any():
        return squares.sqrt()
    *batch, row, column = places = is_close.nonzero(as_tuple=True)
    a, b = (each.expand(*squares.shape[:-2], -1, -1) for each in (a, b))
    close = _norm(a[(*batch, row)] - b[(*batch, column)], 2)[:, 0]
    return squares.masked_fill(is_close, 1).sqrt().index_put(places, close)


def _differences(a: Tensor) -> Tensor:
    first, second = torch.triu_indices(len(a), len(a), 1, device=a.device)
    return a[first] - a[second]


def pdist(a: Tensor, p: float = 2.0) -> Tensor:
    return _norm(_differences(a), p)


def _is_euclidean(place: int) -> Any:
    return lambda *args, **_: len(args) <= place or args[place] in (2, None)


def _norm_squared(x: Tensor, _: Any = 2, axes: _Axes = None, *__: Any, **___: Any) -> Tensor:
    return _sum_of_powers(x, 2, axes or None)


def _distance_squared(a: Tensor, b: Tensor, *_: Any) -> Tensor:
    return _squares_and_sizes(a, b)[0]


# The square of each operator's result, which is smooth at zero, and when it has that formula.
SQUARES: dict[str, tuple[Any, Any]] = {
    "abs": (square, _is_euclidean(1)),
    "sqrt": (Tensor.clone, _is_euclidean(1)),
    "hypot": (lambda a, b: a * a + b * b, _is_euclidean(2)),
    "linalg_vector_norm": (_norm_squared, _is_euclidean(1)),
    "norm": (_norm_squared, _is_euclidean(1)),
    "dist": (lambda a, b, *_: square(a - b).sum(), _is_euclidean(2)),
    "std.correction": (torch.ops.aten.var.correction, _is_euclidean(2)),
    "std_mean.correction": (torch.ops.aten.var.correction, _is_euclidean(2)),
    "_cdist_forward": (_distance_squared, _is_euclidean(2)),
    "_euclidean_dist": (_distance_squared, _is_euclidean(2)),
    "_pdist_forward": (lambda a, *_: square(_differences(a)).sum(-1), _is_euclidean(1)),
}
