"""The elliptic integrals and their partial derivatives in mpmath, and ours by autograd."""

import itertools
import math

import mpmath as mp
import numpy as np
import torch

from nthgrad import special

EPS = 2.0**-52
_MOST_DIGITS = 1000


def _rc(x, y):
    if mp.im(y) == 0 and mp.re(y) < 0:
        return mp.sqrt(x) / mp.sqrt(x - y) * mp.elliprf(x - y, -y, -y)
    return mp.elliprf(x, y, y)


def _rj(x, y, z, p):
    """Real arguments only. The principal value is DLMF 19.20.14, about the middle argument."""
    if p > 0:
        return mp.re(mp.elliprj(x, y, z, p))
    x, y, z = sorted([x, y, z])
    gap = (z - y) * (y - x) / (y - p)
    circular = 3 * mp.sqrt(y) * _rc(x * z, p * (y + gap))
    return (gap * _rj(x, y, z, y + gap) - 3 * mp.elliprf(x, y, z) + circular) / (y - p)


def _periodic(quarter, phi):
    turns = mp.nint(phi / mp.pi)
    rest = phi - turns * mp.pi
    return quarter(mp.sin(rest), mp.cos(rest) ** 2) + (2 * turns * quarter(1, 0) if turns else 0)


def _d(m):
    return lambda s, x: s**3 * mp.elliprd(x, 1 - m * s * s, 1) / 3


def _pi(n, m):
    def quarter(s, x):
        y = 1 - m * s * s
        return s * mp.elliprf(x, y, 1) + n * s**3 * _rj(x, y, 1, 1 - n * s * s) / 3

    return quarter


_DEFINITIONS = {
    "elliprc": (0.5, (0.5, 1)),
    "elliprd": (1.5, (0.5, 0.5, 1.5)),
    "elliprf": (0.5, (0.5, 0.5, 0.5)),
    "elliprj": (1.5, (0.5, 0.5, 0.5, 1)),
}
EXACT = {
    "elliprc": _rc,
    "elliprd": mp.elliprd,
    "elliprf": mp.elliprf,
    "elliprg": mp.elliprg,
    "elliprj": _rj,
    "ellipk": mp.ellipk,
    "ellipe": mp.ellipe,
    "ellipd": lambda m: _d(m)(1, 0),
    "ellippi": lambda n, m: _pi(n, m)(1, 0),
    "ellipkinc": mp.ellipf,
    "ellipeinc": mp.ellipe,
    "ellipdinc": lambda phi, m: _periodic(_d(m), phi),
    "ellippiinc": lambda n, phi, m: _periodic(_pi(n, m), phi),
}


def exact(name, point, index=(), step_digits=32):
    """Return a partial derivative by differences, with digits added until they resolve it."""
    index = index or (0,) * len(point)
    decades = max((abs(math.log10(abs(v))) for v in point if v), default=0)
    spare = step_digits + int(2 * decades)
    digits = 10 + spare + step_digits * sum(index)
    while True:
        with mp.workdps(digits):
            at = [mp.mpmathify(v) for v in point]
            scales = [abs(v) or mp.mpf(10) ** -decades for v in at]
            if name.endswith("inc"):
                scales[-2] = min(scales[-2], mp.mpf(1))
            steps = [-scale / 10**step_digits for scale in scales]
            terms = [
                math.prod(math.comb(k, j) * (-1) ** (k - j) for k, j in zip(index, js, strict=True))
                * EXACT[name](*(v + j * h for v, j, h in zip(at, js, steps, strict=True)))
                for js in itertools.product(*(range(k + 1) for k in index))
            ]
            total = mp.fsum(terms)
            if abs(total) >= max(map(abs, terms)) * mp.mpf(10) ** (
                25 - digits + spare - step_digits
            ):
                return total / mp.fprod(h**k for h, k in zip(steps, index, strict=True))
            if digits > _MOST_DIGITS:
                return mp.mpf(0)
        digits *= 2


def raised_integral(name, point, index):
    """Return a partial of RC, RD, RF or RJ at complex arguments, from its defining integral.

    The trapezoid rule in log t converges if the arguments keep 0.05 rad from the negative axis.
    """
    scale, powers = _DEFINITIONS[name]
    t = np.exp(np.arange(-20000, 20001) / 200)
    terms = t / 200 * scale
    for z, power, count in zip(point, powers, index, strict=True):
        terms = terms * (t + z) ** -(power + count) * float(mp.rf(power, count)) * (-1) ** count
    return terms.sum()


def ours(name, points, index=()):
    """Return one partial at each of `points`, by reverse mode with every argument a variable."""
    is_complex = any(isinstance(v, complex) for point in points for v in point)
    columns = torch.tensor(points, dtype=torch.complex128 if is_complex else torch.float64).T
    leaves = [column.clone().requires_grad_() for column in columns]
    result = getattr(special, name)(*leaves)
    for leaf, count in zip(leaves, index, strict=False):
        for _ in range(count):
            (result,) = torch.autograd.grad(result.real.sum(), leaf, create_graph=True)
            result = result.conj()
    return result.tolist()


def relative_error(name, point, index, got):
    """Return the error and the condition number, which is 1 unless the error is out of bounds.

    A result beyond float64's range has to overflow or underflow.
    """
    expected = exact(name, point, index)
    if got == 0 and abs(exact(name, point, index, 48)) <= abs(expected) * 1e-9:
        return 0.0, 1.0  # All there was is the differences' own error.
    if abs(expected) > 1e307:
        return (0.0 if abs(got) > 1e306 else math.inf), 1.0
    size = max(abs(expected), 1e-290)
    error = float(abs(got - expected) / size)
    if error <= bound(index):
        return error, 1.0
    nudged = [(*point[:k], v * (1 - EPS), *point[k + 1 :]) for k, v in enumerate(point)]
    return error, float(sum(abs(exact(name, p, index) - expected) for p in nudged) / size / EPS)


def bound(index):
    return 1e-10 if any(index) else 1e-14


def indices(count, order):
    return [i for i in itertools.product(range(order + 1), repeat=count) if sum(i) == order]
