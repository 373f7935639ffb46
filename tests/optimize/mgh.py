"""Test problems of Moré, Garbow and Hillstrom (ACM TOMS 7, 1981), from their formulas."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, stack


class Problem(NamedTuple):
    residuals: Callable[[Tensor], Tensor]
    start: list[float]
    minima: tuple[float, ...] = (0.0,)  # The published local minima of the sum of squares.

    def x0(self, factor: float = 1) -> Tensor:
        return factor * torch.tensor(self.start, dtype=torch.float64)

    def squares(self, x: Tensor) -> Tensor:
        return self.residuals(x).square().sum()


def _count(n: int, first: int = 1) -> Tensor:
    return torch.arange(first, first + n, dtype=torch.float64)


def _rosenbrock(x):
    return torch.cat([10 * (x[1::2] - x[::2] ** 2), 1 - x[::2]])


def _freudenstein_roth(x):
    a, b = x
    return stack([a - 13 + ((5 - b) * b - 2) * b, a - 29 + ((b + 1) * b - 14) * b])


def _powell_badly_scaled(x):
    return stack([1e4 * x[0] * x[1] - 1, (-x).exp().sum() - 1.0001])


def _helical_valley(x):
    turns = torch.atan(x[1] / x[0]) / (2 * math.pi) + 0.5 * (x[0] < 0)
    return stack([10 * (x[2] - 10 * turns), 10 * (x[0].hypot(x[1]) - 1), x[2]])


def _powell_singular(x):
    a, b, c, d = x.reshape(-1, 4).T
    return torch.cat([a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2])


def _trigonometric(x):
    return len(x) - x.cos().sum() + _count(len(x)) * (1 - x.cos()) - x.sin()


def _brown_almost_linear(x):
    return torch.cat([x[:-1] + x.sum() - (len(x) + 1), x.prod()[None] - 1])


def _boundary_value(x):
    h, padded = 1 / (len(x) + 1), F.pad(x, (1, 1))
    return 2 * x - padded[:-2] - padded[2:] + h**2 * (x + h * _count(len(x)) + 1) ** 3 / 2


def _integral_equation(x):
    t = _count(len(x)) / (len(x) + 1)
    kernel = torch.minimum(t[:, None], t) * (1 - torch.maximum(t[:, None], t))
    return x + kernel @ (x + t + 1) ** 3 / (2 * (len(x) + 1))


def _broyden_tridiagonal(x):
    padded = F.pad(x, (1, 1))
    return (3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1


def _broyden_banded(x):
    offset = _count(len(x)) - _count(len(x))[:, None]
    band = (offset >= -5) & (offset <= 1) & (offset != 0)
    return x * (2 + 5 * x**2) + 1 - band.to(x) @ (x * (1 + x))


def _chebyquad(x):
    rows, z = [torch.ones_like(x), 2 * x - 1], 2 * x - 1
    while len(rows) <= len(x):
        rows.append(2 * z * rows[-1] - rows[-2])
    integrals = [0 if i % 2 else -1 / (i * i - 1) for i in range(1, len(x) + 1)]
    return stack(rows[1:]).mean(1) - torch.tensor(integrals, dtype=x.dtype)


def _brown_badly_scaled(x):
    return stack([x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2])


def _beale(x):
    powers = stack([x[1], x[1] ** 2, x[1] ** 3])
    return torch.tensor([1.5, 2.25, 2.625], dtype=x.dtype) - x[0] * (1 - powers)


def _jennrich_sampson(x):
    i = _count(10)
    return 2 + 2 * i - (i * x[0]).exp() - (i * x[1]).exp()


def _box(x):
    t = 0.1 * _count(10)
    return (-t * x[0]).exp() - (-t * x[1]).exp() - x[2] * ((-t).exp() - (-10 * t).exp())


def _wood(x):
    a, b, c, d = x
    valleys = [10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c]
    return stack([*valleys, 10**0.5 * (b + d - 2), (b - d) / 10**0.5])


def _brown_dennis(x):
    t = _count(20) / 5
    return (x[0] + t * x[1] - t.exp()) ** 2 + (x[2] + x[3] * t.sin() - t.cos()) ** 2


def _watson(x):
    powers = (_count(29) / 29)[:, None] ** _count(len(x), 0)
    fits = powers[:, :-1] @ (_count(len(x) - 1) * x[1:]) - (powers @ x) ** 2 - 1
    return torch.cat([fits, stack([x[0], x[1] - x[0] ** 2 - 1])])


def _penalty(x):
    return torch.cat([1e-5**0.5 * (x - 1), x.square().sum()[None] - 0.25])


def _variably_dimensioned(x):
    total = (_count(len(x)) * (x - 1)).sum()
    return torch.cat([x - 1, stack([total, total**2])])


_PARABOLA = [t / 11 * (t / 11 - 1) for t in range(1, 11)]
# As many equations as unknowns, and a root.
SYSTEMS = {
    "Rosenbrock": Problem(_rosenbrock, [-1.2, 1]),
    "Freudenstein–Roth": Problem(_freudenstein_roth, [0.5, -2], (0, 48.9842)),
    "Powell badly scaled": Problem(_powell_badly_scaled, [0, 1]),
    "helical valley": Problem(_helical_valley, [-1, 0, 0]),
    "Powell singular": Problem(_powell_singular, [3, -1, 0, 1]),
    "extended Rosenbrock": Problem(_rosenbrock, [-1.2, 1] * 5),
    "extended Powell": Problem(_powell_singular, [3, -1, 0, 1] * 3),
    "trigonometric": Problem(_trigonometric, [0.1] * 10, (0, 2.79506e-5)),
    "Brown almost-linear": Problem(_brown_almost_linear, [0.5] * 10, (0, 1)),
    "boundary value": Problem(_boundary_value, _PARABOLA),
    "integral equation": Problem(_integral_equation, _PARABOLA),
    "Broyden tridiagonal": Problem(_broyden_tridiagonal, [-1] * 10),
    "Broyden banded": Problem(_broyden_banded, [-1] * 10),
    "Chebyquad": Problem(_chebyquad, [j / 8 for j in range(1, 8)]),
}
SUMS_OF_SQUARES = SYSTEMS | {
    "Brown badly scaled": Problem(_brown_badly_scaled, [1, 1]),
    "Beale": Problem(_beale, [1, 1]),
    "Jennrich–Sampson": Problem(_jennrich_sampson, [0.3, 0.4], (124.362,)),
    "Box three-dimensional": Problem(_box, [0, 10, 20]),
    "Wood": Problem(_wood, [-3, -1, -3, -1]),
    "Brown–Dennis": Problem(_brown_dennis, [25, 5, -5, -1], (85822.2,)),
    "Watson": Problem(_watson, [0] * 6, (2.28767e-3,)),
    "penalty I": Problem(_penalty, list(range(1, 11)), (7.08765e-5,)),
    "variably dimensioned": Problem(_variably_dimensioned, [1 - j / 10 for j in range(1, 11)]),
}
