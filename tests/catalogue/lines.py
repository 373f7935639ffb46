"""A function along one line through its inputs, and its derivatives there from values alone."""

import itertools
import math
from contextlib import nullcontext

import numpy
import torch
from torch.autograd import forward_ad
from torch.utils import _pytree

import nthgrad

ORDER = 3
# Outermost first: "rf" is the gradient of a JVP. Dual tensors have one level of forward mode.
CHAINS = ["".join(c) for n in range(1, ORDER + 1) for c in itertools.product("rf", repeat=n)]
ROUTES = [
    (way, c) for c in CHAINS for way in ("func", "autograd") if way == "func" or c.count("f") < 2
]

_NODES = numpy.cos(numpy.pi * (numpy.arange(17) + 0.5) / 17)
_FIT = numpy.linalg.pinv(numpy.polynomial.polynomial.polyvander(_NODES, 10))
_STEPS = 0.1, 0.01, 0.001
_EPSILON = numpy.finfo(float).eps


def real_parts(results):
    parts = [t for t in _pytree.tree_leaves(results) if isinstance(t, torch.Tensor) and t.numel()]
    parts = [t if t.layout == torch.strided else t.to_dense() for t in parts]
    parts = [torch.view_as_real(t.resolve_conj().clone()) if t.is_complex() else t for t in parts]
    return [t for t in parts if t.is_floating_point()]


class Line:
    """t ↦ a cubic polynomial in function(point + t · direction), with drawn weights.

    `held` has a mask, or None, for each tensor: those elements do not move.
    """

    def __init__(self, function, point, held=None, seed=0):
        self.function, self.point, self.held = function, point, held or [None] * len(point)
        self._generator = torch.Generator().manual_seed(seed)
        self.directions, self._others = ([*map(self._draw, point)] for _ in range(2))
        self.centres = [t.detach().clone() for t in real_parts(function(*map(torch.clone, point)))]
        self._terms = [self._polynomial(centre) for centre in self.centres]

    def _draw(self, like):
        return torch.randn(like.shape, dtype=like.dtype, generator=self._generator)

    def _polynomial(self, centre):
        counts, centre = centre.isfinite(), centre.double().nan_to_num(0, 0, 0)
        weights = [self._draw(centre) / centre.abs().clamp(min=1) ** k for k in (1, 2, 3)]
        return None if counts.all() else counts, centre, *weights

    def __call__(self, t, directions=None):
        moved, total = [], None
        for x, u, held in zip(self.point, directions or self.directions, self.held, strict=True):
            if t.dtype == torch.float32:
                x, u = x.float(), u.float()
            moved.append(x + t * u if held is None else x.where(held, x + t * u))
        results = real_parts(self.function(*moved))
        for y, (counts, centre, a, b, c) in zip(results, self._terms, strict=True):
            z = (y if counts is None else y.where(counts, 0)) - centre
            part = (z * (a + z * (b + z * c))).sum()
            total = part if total is None else total + part
        return total

    def is_finite(self):
        return all(centre.isfinite().all() for centre in self.centres)

    def is_straight(self):
        """Whether the function is linear, but for a constant. Then no point is awkward."""
        tries = [[size * u for u in self._others] for size in (-40, 0.5, 41)]
        try:
            low, middle, high = (real_parts(self.function(*point)) for point in tries)
        except (RuntimeError, ValueError):
            return False
        triples = zip(low, middle, high, strict=True)
        return all(
            a.shape == b.shape == c.shape and torch.allclose(a + c, 2 * b) for a, b, c in triples
        )

    def measured(self):
        """Return each derivative at 0 with a bound on its error, or None where it is not smooth.

        They come from a polynomial through values, so autograd has no part in them.
        """
        rounding = 4 * _EPSILON * math.sqrt(sum(t.numel() for t in self.centres))
        for step in _STEPS:
            values = numpy.array([self._value(step * node) for node in _NODES])
            if not numpy.isfinite(values).all():
                continue
            terms = _FIT @ values
            misfit = abs(numpy.polynomial.polynomial.polyval(_NODES, terms) - values).max()
            misfit = max(misfit, abs(terms[0] - self._value(0)), rounding)
            if misfit <= 1e-11 * abs(values).max() + 30 * rounding:
                scales = [math.factorial(k) / step**k for k in range(1, ORDER + 1)]
                found = [
                    (terms[k] * scale, 30 * misfit * abs(_FIT[k]).sum() * scale)
                    for k, scale in enumerate(scales, 1)
                ]
                return found if self._is_additive(found[0][0], step / 100) else None
        return None

    def _value(self, t, directions=None):
        try:
            return self(torch.tensor(t, dtype=torch.float64), directions).item()
        except (RuntimeError, ValueError):  # Outside the domain.
            return math.nan

    def _is_additive(self, slope, step):
        """The median of tied numbers is straight along every line, and yet has no derivative."""
        sums = [u + v for u, v in zip(self.directions, self._others, strict=True)]
        other, both = (
            (self._value(step, each) - self._value(-step, each)) / (2 * step)
            for each in (self._others, sums)
        )
        return abs(slope + other - both) <= 1e-3 * (abs(slope) + abs(other)) + 1e-9


def derivative(line, way, chain, dtype=torch.float64, block=nthgrad.any_order):
    """By way of "autograd", only the forward pass is inside the block."""
    t = torch.zeros((), dtype=dtype)
    if way == "func":
        for mode in reversed(chain):
            line = torch.func.grad(line) if mode == "r" else _forward(line)
        with block():
            return line(t).item()
    with forward_ad.dual_level() if "f" in chain else nullcontext():
        t.requires_grad_("r" in chain)
        with block():
            y = line(forward_ad.make_dual(t, torch.ones_like(t)) if "f" in chain else t)
        for place in reversed(range(len(chain))):
            if chain[place] == "f":
                y = forward_ad.unpack_dual(y).tangent
            elif y.requires_grad:
                (y,) = torch.autograd.grad(
                    y, t, create_graph="r" in chain[:place], allow_unused=True
                )
            else:
                y = None
            if y is None:
                return 0.0
        return y.item()


def _forward(function):
    return lambda t: torch.func.jvp(function, (t,), (torch.ones_like(t),))[1]


def faults(line, routes=ROUTES, dtype=torch.float64, block=nthgrad.any_order):
    """Return {route: what went wrong} for the lowest order that fails. None if nothing is known."""
    if not line.centres or (measured := line.measured()) is None:
        return None
    found, sizes = {}, numpy.maximum.accumulate([abs(value) for value, _ in measured])
    for way, chain in routes:
        if any(len(chain) > len(failed) for _, failed in found):
            break
        (expected, error), size = measured[len(chain) - 1], sizes[len(chain) - 1]
        slack = 1e-7 * size if dtype == torch.float64 else 1e-2 * max(size, 1)
        try:
            got = derivative(line, way, chain, dtype, block)
        except Exception as failure:
            found[way, chain] = f"raises {str(failure).splitlines()[0][:110]}"
        else:
            if not abs(got - expected) <= error + slack:
                found[way, chain] = f"gives {got:.6g} for {expected:.6g}"
    return found
