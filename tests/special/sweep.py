"""Random arguments from 1e-100 to 1e100, against mpmath. Run it to print the worst errors."""

import math
import random
import sys

from nthgrad.special._elliptic.form import PARAMETERS
from tests.special.reference import EPS, bound, indices, ours, relative_error

TRIALS = 300, 25  # For values, and for each order of derivative.


def _size(rng):
    return 10 ** (rng.choice([1, 4, 20, 100]) * rng.uniform(-1, 1))


def _parameter(rng):
    """Return an n or an m."""
    near_one = 1 - 10 ** rng.uniform(-16, 0)
    return rng.choice([0.0, rng.random(), near_one, 2 - near_one, _size(rng), *[-_size(rng)] * 2])


def _carlson(rng, name, index):
    point = [_size(rng) for _ in index]
    first, second = rng.sample(range(len(point)), 2)
    if rng.random() < 0.3:
        point[first] = point[second] * rng.choice([1, 1 + 1e-9, rng.uniform(0.5, 2)])
    if name in ("elliprc", "elliprj") and rng.random() < 0.5:
        point[-1] *= -1
    if rng.random() < 0.2 and not index[0]:
        point[0] = 0.0
    return point


def _legendre(rng, name):
    turns = rng.randint(-4, 4) * math.pi / 2
    phi = rng.choice([rng.uniform(-1.6, 1.6), _size(rng), turns, turns - 10 ** rng.uniform(-15, 0)])
    given = {"n": _parameter(rng), "phi": phi if name.endswith("inc") else math.pi / 2}
    while True:
        m = given["n"] if rng.random() < 0.15 else _parameter(rng)
        if m < 1 or (abs(given["phi"]) < 1.5 and m * math.sin(given["phi"]) ** 2 < 0.999):
            return [(given | {"m": m})[parameter] for parameter in PARAMETERS[name]]


def worst_error(name, order, trials):
    """Return the worst error among well-conditioned points, and how many were not."""
    rng, worst, ill = random.Random(f"{name} {order}"), 0.0, 0
    for _ in range(trials):
        index = rng.choice(indices(len(PARAMETERS[name]), order))
        point = _carlson(rng, name, index) if name.startswith("ellipr") else _legendre(rng, name)
        if name == "ellippi" and point[0] == 1:
            continue
        (got,) = ours(name, [point], index)
        error, condition = relative_error(name, point, index, got)
        if error <= bound(index):
            worst = max(worst, error)
        else:
            assert error <= 4 * EPS * condition, (name, point, index, got, error, condition)
            ill += 1
    return worst, ill


if __name__ == "__main__":
    for name in sys.argv[1:] or PARAMETERS:
        results = [worst_error(name, order, TRIALS[order > 0]) for order in range(5)]
        print(name, *(f"{worst:.1e} ({ill})" for worst, ill in results), flush=True)
