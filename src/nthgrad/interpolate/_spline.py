"""A cubic spline's slopes at its knots.

With widths h and secants d, the second derivative is continuous at knot i if

    h[i] k[i−1] + 2 (h[i−1] + h[i]) k[i] + h[i−1] k[i+1] = 3 (h[i] d[i−1] + h[i−1] d[i]).

Each end adds one row, which is the other end's when the arrays are reversed.
"""

from collections.abc import Sequence
from numbers import Complex

import torch
from torch import Tensor

from nthgrad._core.arrays import require
from nthgrad._solvers.linear.tridiagonal import solve_tridiagonal
from nthgrad.interpolate._samples import check_batch

End = str | tuple[int, complex | Tensor]
Boundary = str | Sequence[End]
Row = tuple[Tensor, Tensor, Tensor]  # The factors of the end's slope and the next, and their sum.

_NAMED: dict[str, End] = {"not-a-knot": "not-a-knot", "natural": (2, 0.0), "clamped": (1, 0.0)}
_PERIODIC_SLACK = 1e-5


def read_boundary(
    caller: str, method: str, bc_type: Boundary | None, default: str
) -> Boundary | None:
    """Return "periodic", a pair of ends that are "not-a-knot" or (order, value), or None."""
    if method != "cspline":
        if bc_type is not None:
            raise ValueError(f"{caller}: bc_type needs method 'cspline', got {method!r}.")
        return None
    bc_type = default if bc_type is None else bc_type
    if bc_type == "periodic":
        return bc_type
    pair = (bc_type, bc_type) if isinstance(bc_type, str) else bc_type
    if isinstance(pair, (tuple, list)) and len(pair) == 2 and all(map(_is_end, pair)):
        return [_NAMED[end] if isinstance(end, str) else end for end in pair]
    raise ValueError(
        f"{caller}: bc_type must be 'not-a-knot', 'natural', 'clamped', 'periodic', or a pair of "
        f"ends, each one of the first three or (1 or 2, that derivative's value), got {bc_type!r}."
    )


def _is_end(end: object) -> bool:
    if isinstance(end, (tuple, list)) and len(end) == 2:
        return (
            isinstance(end[0], int) and end[0] in (1, 2) and isinstance(end[1], (Complex, Tensor))
        )
    return isinstance(end, str) and end in _NAMED


def check_periodic(caller: str, y: Tensor) -> None:
    gap, size = (y[..., 0] - y[..., -1]).abs(), y.abs().amax(-1)
    require(
        ~(gap > _PERIODIC_SLACK * size + 1e-8),
        f"{caller}: a periodic y must end on its first value, got ends that differ by more "
        f"than {_PERIODIC_SLACK} of its size.",
    )


def slopes(caller: str, x: Tensor, y: Tensor, boundary: Boundary) -> Tensor:
    """Return the first derivative at each position. `boundary` is from `read_boundary`."""
    h = x[..., 1:] - x[..., :-1]
    d = (y[..., 1:] - y[..., :-1]) / h
    if isinstance(boundary, str):
        check_periodic(caller, y)
        return _periodic_slopes(h, d)
    start, stop = boundary
    if h.shape[-1] == 2 and start == stop == "not-a-knot":
        # Both rows would say the same. The parabola is the spline of lowest degree.
        one = torch.ones_like(h[..., :1])
        return _solve(h, d, (one, one, 2 * d[..., :1]), (one, one, 2 * d[..., 1:]))
    first = _end_row(caller, start, h[..., :2], d[..., :2], -1)
    last = _end_row(caller, stop, h[..., -2:].flip(-1), d[..., -2:].flip(-1), 1)
    return _solve(h, d, first, last)


def _end_row(caller: str, end: End, h: Tensor, d: Tensor, outwards: int) -> Row:
    """`h` and `d` start at this end."""
    h0, h1, d0, d1 = h[..., :1], h[..., 1:], d[..., :1], d[..., 1:]
    one, zero = torch.ones_like(h0), torch.zeros_like(h0)
    if isinstance(end, str):
        if h.shape[-1] == 1:
            return one, zero, d0
        share = h0 / (h0 + h1)
        return h1, h0 + h1, (2 + share) * h1 * d0 + share * h0 * d1
    order, value = end
    if isinstance(value, Tensor):
        check_batch(caller, "bc_type's value", value.shape, "the samples", d.shape[:-1])
        value = value[..., None].to(
            d.device, d.dtype.to_complex() if value.is_complex() else d.dtype
        )
    if order == 1:
        return one, zero, torch.zeros_like(d0) + value
    return 2 * one, one, 3 * d0 + outwards / 2 * h0 * value


def _solve(h: Tensor, d: Tensor, first: Row, last: Row) -> Tensor:
    before, after, zero = h[..., :-1], h[..., 1:], torch.zeros_like(h[..., :1])
    sums = (first[2], 3 * (after * d[..., :-1] + before * d[..., 1:]), last[2])
    batch = torch.broadcast_tensors(d[..., 0], first[2][..., 0], last[2][..., 0])[0].shape
    return solve_tridiagonal(
        torch.cat((zero, after, last[1]), -1),
        torch.cat((first[0], 2 * (before + after), last[0]), -1),
        torch.cat((first[1], before, zero), -1),
        torch.cat([part.expand(*batch, part.shape[-1]) for part in sums], -1),
    )


def _periodic_slopes(h: Tensor, d: Tensor) -> Tensor:
    """Add to the clamped spline the shared end slope, times a unit end slope's response."""
    one, zero = torch.ones_like(h[..., :1]), torch.zeros_like(h[..., :1])
    clamped = _solve(h, d, (one, zero, zero), (one, zero, zero))
    response = _solve(h, torch.zeros_like(h), (one, zero, one), (one, zero, one))
    before, after = h[..., -1:], h[..., :1]

    def neighbours(k: Tensor) -> Tensor:
        return after * k[..., -2:-1] + before * k[..., 1:2]

    remainder = 3 * (after * d[..., -1:] + before * d[..., :1]) - neighbours(clamped)
    return clamped + response * (remainder / (2 * (before + after) + neighbours(response)))
