"""Small problems, written once for PyTorch and JAX. `xp` is `torch` or `jax.numpy`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Workload(NamedTuple):
    """`function(xp, t, y, p)` is an ODE's slope. `function(xp, y, p)` is any other's residual.

    Where `y0` or `p` has two axes, the first is a batch. Derivatives are taken in `p`.
    """

    kind: str
    function: Callable[..., Any]
    y0: Any
    p: Any
    ts: Any = None
    method: str = "rk45"
    jumps: Any = None  # The times of its switches, which Diffrax must be told.


def lotka_volterra(xp, t, y, p):
    return xp.stack([p[0] * y[0] - p[1] * y[0] * y[1], p[2] * y[0] * y[1] - p[3] * y[1]])


def lorenz(xp, t, y, p):
    return xp.stack([p[0] * (y[1] - y[0]), y[0] * (p[1] - y[2]) - y[1], y[0] * y[1] - p[2] * y[2]])


def absorption(xp, t, y, p):
    return xp.stack([-p[0] * y[0], p[0] * y[0] - p[1] * y[1] / (p[2] + y[1])])


def infusion(xp, t, y, p):
    return xp.stack([(t % 24 < 1) * p[3] - p[0] * y[0], p[0] * y[0] - p[1] * y[1] / (p[2] + y[1])])


def hires(xp, t, y, p):
    a, b, c, d, e, r, s = p
    bound = r * y[5] * y[7]
    return xp.stack(
        [
            -a * y[0] + b * y[1] + c * y[2] + 0.0007,
            a * y[0] - 8.75 * y[1],
            -10.03 * y[2] + b * y[3] + e * y[4],
            c * y[1] + a * y[2] - 1.12 * y[3],
            -1.745 * y[4] + b * y[5] + b * y[6],
            -bound + d * y[3] + a * y[4] - b * y[5] + d * y[6],
            bound - s * y[6],
            -bound + s * y[6],
        ]
    )


def ball(xp, t, y, p):
    return xp.stack([y[1], -p[0]])


def epidemic(xp, t, y, p):
    caught = p[0] * (1 + p[1] * xp.cos(t * (2 * np.pi / 365))) * y[0] * y[2]
    return xp.stack([p[4] * (1 - y[0]) - caught, caught - p[2] * y[1], p[2] * y[1] - p[3] * y[2]])


def double_pendulum(xp, t, y, p):
    a, b, u, v = y
    cos, sin = xp.cos(a - b), xp.sin(a - b)
    first, second = -p[1] * v * v * sin - p[0] * xp.sin(a), u * u * sin - p[0] * xp.sin(b)
    inertia = 1 - p[1] * cos * cos
    return xp.stack(
        [u, v, (first - p[1] * cos * second) / inertia, (second - cos * first) / inertia]
    )


def ring(xp, t, y, p):
    return (xp.roll(y, -1) - xp.roll(y, 2)) * xp.roll(y, 1) - p[1] * y + p[0]


def van_der_pol(xp, t, y, p):
    return xp.stack([y[1], p[0] * ((1 - y[0] * y[0]) * y[1] - y[0])])


def kepler(xp, y, p):
    return y - p[..., :1] * xp.sin(y) - p[..., 1:]


def binding(xp, y, p):
    """Three species compete, in the logarithms of their free amounts."""
    free = xp.exp(y)
    return free + free * xp.roll(free, 1, -1) * 2 + free * xp.roll(free, -1, -1) * 2 - p


TIMES = np.linspace(0, 5, 50)


def decay(xp, y, p):
    return y[..., :1] * xp.exp(-y[..., 1:2] * times(xp)) + y[..., 2:] - p


def peak(xp, y, p):
    return y[..., :1] * xp.exp(-(((times(xp) - y[..., 1:2]) / y[..., 2:3]) ** 2)) + y[..., 3:] - p


def times(xp):
    return xp.asarray(TIMES)


def workloads() -> dict[str, Workload]:
    rng, week = np.random.default_rng(0), np.linspace(0, 168, 29)

    def around(centre, count, spread=0.2):
        return np.array(centre) * np.exp(spread * rng.standard_normal((count, len(centre))))

    def data(model, y):
        return model(np, y, 0.02 * rng.standard_normal((*y.shape[:-1], len(TIMES))))

    rates = Workload("ode", lotka_volterra, [1.0, 1], [1.5, 1, 1, 3], np.linspace(0, 10, 21))
    orbits = rng.random((1_000_000, 2)) * [0.8, 6]
    chemistry = [1, 0, 0, 0, 0, 0, 0, 0.0057], [1.71, 0.43, 8.32, 0.69, 0.035, 280, 1.81]
    decays, peaks = around([2, 0.7, 0.3], 10_000), around([2, 2.5, 0.6, 0.3], 1000, 0.1)
    switches = np.sort([*np.arange(24.0, 169, 24), *np.arange(1.0, 168, 24)])
    return {
        "Lotka–Volterra": rates,
        "its Hessian": rates._replace(kind="hessian"),
        "a fit of its rates": rates._replace(kind="ode fit"),
        "200 subjects, 7 doses": Workload(
            "doses", absorption, [0.0, 0], around([1, 8, 20], 200), np.linspace(0, 24, 5)
        ),
        "200 subjects, 7 infusions": Workload(
            "ode", infusion, [0.0, 0], around([1, 8, 20, 100], 200), week, jumps=switches
        ),
        "10,000 Lorenz systems": Workload(
            "ode", lorenz, 5 * rng.standard_normal((10_000, 3)), [10, 28, 8 / 3], [0.0, 1]
        ),
        "a million roots": Workload("root", kepler, orbits[:, 1:], orbits),
        "10,000 fits": Workload("fit", decay, np.ones((10_000, 3)), data(decay, decays)),
        "HIRES, stiff": Workload("ode", hires, *chemistry, [0, 321.8122], "stiff"),
        "five bounces": Workload("bounces", ball, [10.0, 0], [9.81, 0.8]),
        "one root": Workload("root", kepler, [1.2], [0.5, 1.2]),
        "one fit": Workload("fit", decay, np.ones(3), data(decay, decays[0])),
        # Nothing was tuned on these.
        "a seasonal epidemic": Workload(
            "ode",
            epidemic,
            [0.3, 1e-3, 1e-3],
            [0.6, 0.2, 0.2, 0.15, 2e-3],
            np.linspace(0, 730, 105),
        ),
        "1,000 double pendulums": Workload(
            "ode",
            double_pendulum,
            0.5 * rng.standard_normal((1000, 4)),
            [9.8, 0.5],
            np.linspace(0, 5, 11),
        ),
        "a ring of 20 states": Workload(
            "ode", ring, 4 + rng.standard_normal(20), [8.0, 1], np.linspace(0, 2, 11)
        ),
        "100 stiff oscillators": Workload(
            "ode", van_der_pol, [2.0, 0], around([1000], 100), np.linspace(0, 2, 5), "stiff"
        ),
        "100,000 roots of 3 unknowns": Workload(
            "root", binding, np.zeros((100_000, 3)), around([1, 2, 3], 100_000)
        ),
        "1,000 fits of a peak": Workload(
            "fit", peak, np.tile([1, 2.4, 0.8, 0], (1000, 1)), data(peak, peaks)
        ),
    }
