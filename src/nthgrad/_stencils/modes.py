"""The interpolation modes: each tap's weight, and its derivatives."""

import math
from collections import ChainMap
from collections.abc import Sequence
from typing import NamedTuple

from nthgrad._jit.formulas import T

Orders = tuple[int, ...]  # How often each axis is differentiated, x first.


class Mode(NamedTuple):
    """A point reads a few adjacent pixels along each axis, its *taps*.

    `polynomials` has each tap's weight, as coefficients of 1, t, t² and so on. t runs from 0 to 1
    across the point's *cell*: the range of positions that have the same taps.
    """

    polynomials: tuple[tuple[float, ...], ...]
    rounds_up: bool = False  # Whether a lone tap is the higher pixel at a tie, not the even one.

    @property
    def taps(self) -> int:
        return len(self.polynomials)

    @property
    def degree(self) -> int:
        return len(self.polynomials[0]) - 1

    @property
    def centre(self) -> int:
        """The tap on the pixel that starts a cell. With an odd number, that pixel is mid-cell."""
        return (self.taps - 1) // 2

    @property
    def reach(self) -> int:
        """So many pixels outside the image, a point has no tap inside."""
        return max(4, self.taps)

    def weights(self, fraction: T, order: int) -> list[T | float]:
        """Return the derivative of each tap's weight in t. `order` is at most the degree."""
        results: list[T | float] = []
        for polynomial in self.polynomials:
            derivative = [math.perm(power, order) * term for power, term in enumerate(polynomial)]
            total: T | float = derivative[-1]
            for coefficient in reversed(derivative[order:-1]):
                total = fraction * total + coefficient if coefficient else fraction * total
            results.append(total)
        return results

    def at_pixels(self) -> list[float]:
        """Return the taps' weights for a point that lies on a pixel."""
        t = 0.5 * (self.taps % 2)
        return [sum(c * t**power for power, c in enumerate(each)) for each in self.polynomials]

    def vanishes(self, dims: int, directions: int, axes: Sequence[int]) -> bool:
        """Whether the derivative along any `directions` vectors and along `axes` is always zero."""
        most = max(map(axes.count, axes), default=0)
        return directions + len(axes) > dims * self.degree or most > self.degree

    def expand(
        self, gains: Sequence[T], directions: Sequence[Sequence[T]], axes: Sequence[int]
    ) -> dict[Orders, T | float]:
        """Write the derivative along `directions` and `axes` as a sum of derivatives in each t.

        This multiplies out Π_u (Σ_d u_d g_d ∂_d) · Π_a (g_a ∂_a), less the terms past the degree.
        """
        factors = [{axis: gains[axis]} for axis in axes]
        factors += [{axis: u[axis] * gain for axis, gain in enumerate(gains)} for u in directions]
        terms: dict[Orders, T | float] = {(0,) * len(gains): 1}
        for factor in factors:
            previous, terms = terms, {}
            for orders, coefficient in previous.items():
                for axis, scale in factor.items():
                    if orders[axis] < self.degree:
                        raised = tuple(order + (d == axis) for d, order in enumerate(orders))
                        term = scale * coefficient
                        terms[raised] = term + terms[raised] if raised in terms else term
        return terms


def bspline(degree: int) -> Mode:
    """Tap i has the weight Σ_k (−1)ᵏ C(n + 1, k) (t + n − i − k)ⁿ / n!, over k ≤ n − i."""

    def coefficient(tap: int, power: int) -> float:
        total: int = sum(
            (-1) ** k * math.comb(degree + 1, k) * (degree - tap - k) ** (degree - power)
            for k in range(degree - tap + 1)
        )
        return total * math.comb(degree, power) / math.factorial(degree)

    counted = range(degree + 1)
    return Mode(tuple(tuple(coefficient(tap, power) for power in counted) for tap in counted))


def _cubic_convolution(a: float) -> Mode:
    """Keys' kernel."""
    return Mode(
        ((0, a, -2 * a, a), (1, 0, -a - 3, a + 2), (0, -a, 2 * a + 3, -a - 2), (0, 0, a, -a))
    )


MODES = {
    "nearest": bspline(0),
    "bilinear": bspline(1),
    "bicubic": _cubic_convolution(-0.75),  # PyTorch's.
    **{f"bspline{degree}": bspline(degree) for degree in range(2, 6)},
}
# With those that only other tools' conventions call for.
ALL_MODES = ChainMap(
    MODES, {"half-up": bspline(0)._replace(rounds_up=True), "catmull-rom": _cubic_convolution(-0.5)}
)
