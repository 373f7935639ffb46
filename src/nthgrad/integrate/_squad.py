"""Integrals of samples: the trapezoid rule, plus a correction on each interval."""

import torch
from torch import Tensor

from nthgrad._core.arguments import as_flag, check_choice, check_integer
from nthgrad._core.arrays import require
from nthgrad.interpolate import _samples, _spline

_NAME = "SQuad"


class SQuad:
    """Integrate values sampled at the positions `x`.

    Differentiable to any order in the positions, the values and tensors in `bc_type`. Time and
    memory are linear in the number of samples.

    Args:
        x: Shape `(..., n)`: 2 or more finite positions that rise strictly or fall strictly.
            The trapezoid rule takes them in any order, and repeated.
        method: "cspline" integrates the cubic spline. "simpson" and "trapezoid" (or "trapz")
            give the values of SciPy's rules.
        bc_type: The spline's ends, as in `Interp1D`. The default is "natural", and "not-a-knot"
            is more accurate for most smooth functions.

    >>> from nthgrad.integrate import SQuad
    >>> x = torch.tensor([0.0, 1.0, 3.0])
    >>> SQuad(x, "simpson").cumsum(3 * x**2)
    tensor([ 0.,  1., 27.])
    """

    # Whether Simpson's value in the middle of a pair of intervals uses the sample after it.
    _looks_ahead = True

    def __init__(
        self, x: Tensor, method: str = "cspline", *, bc_type: _spline.Boundary | None = None
    ) -> None:
        _samples.check_positions(_NAME, x)
        check_choice(_NAME, "method", method, ("cspline", "simpson", "trapezoid", "trapz"))
        self._boundary = _spline.read_boundary(_NAME, method, bc_type, "natural")
        self._x, self._method = x, method
        if method in ("cspline", "simpson"):
            rises, falls = x[..., 1:] > x[..., :-1], x[..., 1:] < x[..., :-1]
            require(
                rises.all(-1) | falls.all(-1),
                f"{_NAME}: x must rise strictly or fall strictly for method {method!r}, "
                "got positions that repeat or turn back.",
            )

    def cumsum(self, y: Tensor, dim: int = -1) -> Tensor:
        """Return the integral from the first position to each position, along `dim` of `y`.

        The other axes of `y` broadcast with the batch of `x`.
        """
        areas, dtype, axis = self._areas(y, dim)
        return torch.nn.functional.pad(areas.cumsum(-1), (1, 0)).movedim(-1, axis).to(dtype)

    def integrate(self, y: Tensor, dim: int = -1, keepdim: bool = False) -> Tensor:
        """Return the integral from the first position to the last, along `dim` of `y`."""
        areas, dtype, axis = self._areas(y, dim)
        total = areas.sum(-1).to(dtype)
        return total.unsqueeze(axis) if as_flag(_NAME, "keepdim", keepdim) else total

    def _areas(self, y: Tensor, dim: int) -> tuple[Tensor, torch.dtype, int]:
        """Return each interval's integral, the result's dtype, and `dim` counted from the end."""
        _samples.check_values(_NAME, y, self._x)
        if y.ndim:
            dim = check_integer(_NAME, "dim", dim, -y.ndim, y.ndim - 1) % y.ndim - y.ndim
            y = y.movedim(dim, -1)
        _samples.check_match(_NAME, y, self._x)
        dtype = torch.promote_types(self._x.dtype, y.dtype)
        x, y = _samples.widened(self._x, dtype), _samples.widened(y, dtype)
        h = x[..., 1:] - x[..., :-1]
        areas = h * (y[..., :-1] + y[..., 1:]) / 2
        if self._boundary is not None:
            k = _spline.slopes(_NAME, x, y, self._boundary)
            areas = areas + h * (h * (k[..., :-1] - k[..., 1:])) / 12
        elif self._method == "simpson" and h.shape[-1] > 1:
            areas = areas - _excess_over_parabolas(h, y, self._looks_ahead)
        return areas, dtype.to_complex() if areas.is_complex() else dtype, dim


def _excess_over_parabolas(h: Tensor, y: Tensor, looks_ahead: bool) -> Tensor:
    """A trapezoid exceeds a parabola's area by h³/6 times the second divided difference.

    Intervals share a parabola in pairs. One that is left over uses the last three samples.
    """
    secants = (y[..., 1:] - y[..., :-1]) / h
    bends, spans = secants[..., 1:] - secants[..., :-1], h[..., 1:] + h[..., :-1]
    interval = torch.arange(h.shape[-1], device=h.device)

    def excess(first: Tensor) -> Tensor:
        first = first.clamp(0, h.shape[-1] - 2)
        return h * (h * bends.index_select(-1, first)) * (h / spans.index_select(-1, first)) / 6

    paired = excess(interval - interval % 2)
    if looks_ahead:
        return paired
    # The first interval of a pair takes the parabola before it, and the second makes up for that.
    change = torch.where(interval == 0, 0, excess(interval - 1)) - paired
    change = torch.where(interval % 2 == 0, change, 0)
    return paired + change - torch.nn.functional.pad(change[..., :-1], (1, 0))
