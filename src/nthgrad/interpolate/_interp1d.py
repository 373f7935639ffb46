"""Piecewise linear and cubic interpolation on a line."""

import math
from collections.abc import Callable
from numbers import Complex, Real
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.arguments import as_flag, check_choice, check_device, check_floating
from nthgrad._core.arrays import require
from nthgrad._core.undefined import undefined as undefined_term
from nthgrad.interpolate import _samples, _spline

Extrapolation = str | complex | Tensor | Callable[[Tensor], Tensor]

_NAME = "Interp1D"
_MODES = ("nan", "bound", "mirror", "periodic", "extend")


class Interp1D:
    """Interpolate values `y`, sampled at positions `x`.

    Differentiable to any order in `x`, `y`, the queries, and tensors in `bc_type` and `extrap`.
    At a knot, derivatives come from the piece on its right, or from the last piece. Time and
    memory are linear in the number of samples. The pieces are computed here, so build a new
    interpolant after `x` or `y` changes.

    Args:
        x: Shape `(..., n)`: 2 or more finite, distinct positions.
        y: Shape `(..., n)`, real or complex. If None, each call supplies it.
        method: "cspline" or "linear".
        assume_sorted: Require a rising `x` instead of sorting it.
        bc_type: A spline's ends, as in SciPy: "not-a-knot" (the default), "natural", "clamped",
            "periodic", or a pair, each a name or `(order, value)` for a first or second derivative.
        extrap: Outside the positions: "nan", "bound" (the end's value), "mirror", "periodic",
            "extend" (the end's piece), a constant, or an elementwise function of the queries.
            The default is "mirror" when clamped, "periodic" when periodic, and otherwise "nan".

    >>> from nthgrad.interpolate import Interp1D
    >>> x = torch.tensor([0.0, 1.0, 2.0, 4.0])
    >>> Interp1D(x, x**3)(torch.tensor([0.5, 3.0, 5.0]))
    tensor([ 0.1250, 27.0000,     nan])
    """

    def __init__(
        self,
        x: Tensor,
        y: Tensor | None = None,
        method: str = "cspline",
        *,
        assume_sorted: bool = False,
        bc_type: _spline.Boundary | None = None,
        extrap: Extrapolation | None = None,
    ) -> None:
        _samples.check_positions(_NAME, x)
        check_choice(_NAME, "method", method, ("cspline", "linear"))
        self._boundary = _spline.read_boundary(_NAME, method, bc_type, "not-a-knot")
        self._extrap = _read_extrapolation(extrap, bc_type)
        self._order: Tensor | None = None
        if as_flag(_NAME, "assume_sorted", assume_sorted):
            self._x, expected = x.clone(), "rise strictly, since assume_sorted is set"
        else:
            self._order = x.detach().argsort(-1)
            self._x, expected = x.gather(-1, self._order), "have distinct positions"
        rises = self._x[..., 1:] > self._x[..., :-1]
        require(rises, f"{_NAME}: x must {expected}, got neighbours that do not rise.")
        self._fitted = None if y is None else self._fit(y)

    def __call__(self, xq: Tensor | float, y: Tensor | None = None) -> Tensor:
        """Evaluate at the queries `xq`, of shape `(..., m)`. A NaN query gives NaN.

        The batches of `x`, `y` and `xq` broadcast. A scalar query gives the batch's shape.
        """
        if (y is None) == (self._fitted is None):
            got = "neither" if y is None else "both"
            raise ValueError(f"{_NAME}: y must go to the constructor or to the call, got {got}.")
        coefficients, dtype, *samples = self._fitted or self._fit(y)
        if isinstance(xq, Real):
            xq = torch.tensor(xq, dtype=dtype.to_real(), device=self._x.device)
        xq = check_floating(_NAME, "xq", xq)
        check_device(_NAME, "xq", xq, "x", self._x)
        _samples.check_batch(_NAME, "xq", xq.shape[:-1], "the samples", coefficients[-1].shape[:-1])
        dtype = torch.promote_types(dtype, xq.dtype)
        queries = _samples.widened(xq if xq.ndim else xq[None], dtype)
        values = self._evaluate(_samples.widened(self._x, dtype), coefficients, queries, *samples)
        values = values.to(dtype.to_complex() if values.is_complex() else dtype)
        return values if xq.ndim else values[..., 0]

    def _fit(self, y: Tensor | None) -> tuple[Any, ...]:
        """Return each piece's polynomial in t from 0 to 1, rising in degree, and their dtype.

        If some samples of a linear interpolant may not be finite, all of them follow.
        """
        y = _samples.check_values(_NAME, y, self._x)
        _samples.check_match(_NAME, y, self._x)
        dtype = torch.promote_types(self._x.dtype, y.dtype)
        x, y = _samples.widened(self._x, dtype), _samples.widened(y, dtype)
        y = (
            torch.broadcast_tensors(y, x)[0].clone()
            if self._order is None
            else _take(y, self._order)
        )
        start = y[..., :-1].contiguous()
        rise = y[..., 1:] - start
        if self._boundary is None:
            is_spoiled = _samples.may_hold(~y.isfinite())
            return ([start, rise], dtype, y) if is_spoiled else ([start, rise], dtype)
        h, k = x[..., 1:] - x[..., :-1], _spline.slopes(_NAME, x, y, self._boundary)
        left, right = h * k[..., :-1], h * k[..., 1:]
        return [start, left, 3 * rise - 2 * left - right, left + right - 2 * rise], dtype

    def _evaluate(
        self, x: Tensor, coefficients: list[Tensor], xq: Tensor, y: Tensor | None = None
    ) -> Tensor:
        low, high, extrap = x[..., :1], x[..., -1:], self._extrap
        mode = extrap if isinstance(extrap, str) else None
        # Queries without a value move to a knot, so that no NaN reaches the others' gradients.
        undefined = ~xq.isfinite() if mode in ("mirror", "periodic", "extend") else xq.isnan()
        defined = torch.where(undefined, low, xq)
        below, above = defined < low, defined > high
        outside = below | above
        if mode == "extend":
            inside = defined
        elif mode in ("mirror", "periodic"):
            span = high - low
            offset = torch.remainder(defined - low, span if mode == "periodic" else 2 * span)
            offset = torch.where(offset > span, 2 * span - offset, offset)
            inside = torch.where(outside, low + offset, defined)
        else:
            inside = torch.where(below, low, torch.where(above, high, defined))
        piece = _locate(x[..., 1:-1], inside)
        start = _take(x, piece)
        t = (inside - start) / (_take(x, piece + 1) - start)
        if y is None:
            values = _take(coefficients[-1], piece)
            for coefficient in coefficients[-2::-1]:
                values = values * t + _take(coefficient, piece)
        else:
            values = _between(_take(y, piece), _take(y, piece + 1), t)
        if mode == "nan":
            undefined = undefined | outside
        elif callable(extrap):
            values = _with_function_outside(extrap, defined, outside, values)
        elif not isinstance(extrap, str):
            constant = extrap.reshape(()) if isinstance(extrap, Tensor) else extrap
            values = torch.where(outside, constant, values)
        return torch.where(undefined, math.nan, values)


def _between(start: Tensor, stop: Tensor, t: Tensor) -> Tensor:
    """Interpolate samples that may be infinite or NaN. At a knot, only its own sample counts."""
    is_sound = start.isfinite() & stop.isfinite()
    line = torch.where(is_sound, start, 0) + torch.where(is_sound, stop - start, 0) * t
    # Beside such a sample, the value is constant or jumps: a slope would be 0 · ∞.
    share = t.detach()
    rest = (
        torch.where(share == 1, 0, start) * (1 - share) + torch.where(share == 0, 0, stop) * share
    )
    if not torch.compiler.is_compiling() and not t.is_meta:
        message = f"{_NAME}: a query next to a sample that is not finite has no slope."
        rest = rest + undefined_term(t.expand(is_sound.shape), ~is_sound, 1, message)
    return torch.where(is_sound, line, rest)


def _read_extrapolation(extrap: Extrapolation | None, bc_type: object) -> Extrapolation:
    if extrap is None:
        return "mirror" if bc_type == "clamped" else "periodic" if bc_type == "periodic" else "nan"
    if isinstance(extrap, Tensor):
        is_valid = extrap.numel() == 1
    else:
        is_valid = callable(extrap) or isinstance(extrap, Complex)
        is_valid |= isinstance(extrap, str) and extrap in _MODES
    if not is_valid:
        raise ValueError(
            f"{_NAME}: extrap must be one of {', '.join(map(repr, _MODES))}, a number, a "
            f"one-element tensor or a callable, got {extrap!r}."
        )
    return extrap


def _with_function_outside(
    function: Callable[[Tensor], Tensor], xq: Tensor, outside: Tensor, values: Tensor
) -> Tensor:
    if not _samples.may_hold(outside):
        return values
    # The function may be singular between the knots, so it sees only queries that lie outside.
    first = outside.reshape(-1).to(torch.uint8).argmax(0, keepdim=True)
    return torch.where(
        outside, function(torch.where(outside, xq, xq.reshape(-1).gather(0, first))), values
    )


def _take(table: Tensor, index: Tensor) -> Tensor:
    """Gather along the last axis. Broadcasting `table` first would make its gradient as large."""
    starts = torch.arange(math.prod(table.shape[:-1]), device=index.device) * table.shape[-1]
    flat = index + starts.reshape(*table.shape[:-1], 1)
    return table.reshape(-1).gather(0, flat.reshape(-1)).reshape(flat.shape)


def _locate(knots: Tensor, xq: Tensor) -> Tensor:
    """Count the knots at or before each query. The batch of `xq` covers that of `knots`."""
    if knots.shape[-1] == 0 or xq.numel() == 0:
        return torch.zeros_like(xq, dtype=torch.long)
    # Queries that share their knots become one row.
    axes = [axis for axis in range(-knots.ndim, -1) if knots.shape[axis] != 1]
    front = list(range(len(axes)))
    moved, rows = xq.movedim(axes, front), math.prod(knots.shape[:-1])
    counts = torch.searchsorted(
        knots.reshape(rows, -1).clone(memory_format=torch.contiguous_format),
        moved.reshape(rows, -1).contiguous(),
        right=True,
    )
    return counts.reshape(moved.shape).movedim(front, axes)
