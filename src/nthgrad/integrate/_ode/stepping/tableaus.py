"""The coefficients of the explicit Runge–Kutta methods."""

import functools
import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Tableau:
    """Each row of `a` gives a stage's state from the earlier slopes. The last gives the result.

    An adaptive method ends with the slope at the result, which starts the next step.
    """

    a: tuple[tuple[float, ...], ...]
    error: tuple[float, ...] = ()
    error_power: int = 0  # The error estimate goes as this power of the step.
    bulge: tuple[float, ...] = ()  # Weights of θ²(1 − θ)², beyond Hermite's interpolant.

    @functools.cached_property
    def c(self) -> tuple[float, ...]:
        return tuple(1.0 if math.isclose(sum(row), 1) else math.fsum(row) for row in self.a)

    @functools.cached_property
    def interpolant(self) -> list[list[float]]:
        """The weights of h · slopes in the coefficients of θ⁰ to θ⁴."""
        columns = []
        for stage, (b, d) in enumerate(zip((*self.a[-1], 0), self.bulge, strict=True)):
            first, last = stage == 0, stage == len(self.a)
            columns.append([0, first, 3 * b - 2 * first - last + d, first + last - 2 * (b + d), d])
        return [[float(weight) for weight in row] for row in zip(*columns, strict=True)]


FIXED = {
    "rk4": Tableau(((1 / 2,), (0, 1 / 2), (0, 0, 1), (1 / 6, 1 / 3, 1 / 3, 1 / 6))),
    "rk38": Tableau(((1 / 3,), (-1 / 3, 1), (1, -1, 1), (1 / 8, 3 / 8, 3 / 8, 1 / 8))),
    "euler": Tableau(((1,),)),
    "midpoint": Tableau(((1 / 2,), (0, 1))),
    "heun2": Tableau(((1,), (1 / 2, 1 / 2))),
    "heun3": Tableau(((1 / 3,), (0, 2 / 3), (1 / 4, 0, 3 / 4))),
}
ADAPTIVE = {
    "rk45": Tableau(  # Dormand and Prince.
        (
            (1 / 5,),
            (3 / 40, 9 / 40),
            (44 / 45, -56 / 15, 32 / 9),
            (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
            (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
            (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
        ),
        (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40),
        5,
        (
            *(-12715105075 / 11282082432, 0, 87487479700 / 32700410799),
            *(-10690763975 / 1880347072, 701980252875 / 199316789632),
            *(-1453857185 / 822651844, 69997945 / 29380423),
        ),
    ),
    "rk23": Tableau(  # Bogacki and Shampine.
        ((1 / 2,), (0, 3 / 4), (2 / 9, 1 / 3, 4 / 9)), (-5 / 72, 1 / 12, 1 / 9, -1 / 8), 3, (0,) * 4
    ),
    "tsit5": Tableau(  # Tsitouras, Computers & Mathematics with Applications 62 (2011).
        (
            (0.161,),
            (-0.008480655492356989, 0.335480655492357),
            (2.8971530571054935, -6.359448489975075, 4.3622954328695815),
            (5.325864828439257, -11.748883564062828, 7.4955393428898365, -0.09249506636175525),
            (
                *(5.86145544294642, -12.92096931784711, 8.159367898576159),
                *(-0.071584973281401, -0.028269050394068383),
            ),
            (
                *(0.09646076681806523, 0.01, 0.4798896504144996),
                *(1.379008574103742, -3.290069515436081, 2.324710524099774),
            ),
        ),
        (
            *(0.00178001105222577714, 0.0008164344596567469, -0.007880878010261995),
            *(0.1447110071732629, -0.5823571654525552, 0.45808210592918697, -1 / 66),
        ),
        5,
        (
            *(-1.0530884977290216, 0.1017, 2.490627285651252793, -16.54810288924490272),
            *(47.37952196281928122, -34.87065786149660974, 2.5),
        ),
    ),
}
