"""Minima and fits in which chosen bounds hold some unknowns back."""

import math

import torch

from nthgrad.optimize import least_squares, minimize
from tests.fuzz.problems import drawing
from tests.fuzz.problems.verdicts import assert_right


def case(rng):
    size, dtype, hold = (
        rng.choice([1, 2, 3, 7, 30, 101, 257]),
        drawing.dtype(rng),
        drawing.holder(rng),
    )
    units, weight = drawing.units_of_many(rng, dtype, size).to(dtype), drawing.units(dtype).item()
    B = torch.eye(size, dtype=torch.float64) + drawing.coupling(rng, size)
    sides, phases = torch.randint(-1, 2, (size,)), torch.randn(size, dtype=torch.float64)
    # The gradient at the solution pushes against each bound that holds.
    push = torch.linalg.solve(B.T, -sides * (0.1 + torch.rand(size).double())).to(dtype)
    B, gaps = B.to(dtype), rng.choice([0.05, 1, math.inf]) * (1 + torch.rand(2, size).to(dtype))
    scale = rng.choice([torch.ones(size), (sides == 0).float()])  # Bounds are often at zero.
    method = rng.choice(["fit", "fit", None, None, "newton", "lbfgs", "gd"])
    y0 = rng.choice([0, 1, 3]) * units * torch.randn(size).to(dtype)

    def answer(p, q):
        return scale.to(p) * (1 + 0.4 * (p + phases.to(p)).sin() * q.cos())

    def solver(p, q):
        low = units * (answer(p, q) - gaps[0].where(sides >= 0, 0).nan_to_num(0, 0))
        high = units * (answer(p, q) + gaps[1].where(sides <= 0, 0).nan_to_num(0, 0))
        low = low.masked_fill(gaps[0].isinf() & (sides >= 0), -math.inf)
        high = high.masked_fill(gaps[1].isinf() & (sides <= 0), math.inf)

        def function(y, p, q, low, high):
            d = y / units - answer(p, q)
            r = B @ d + push + ((y < low) | (y > high)).to(dtype).neg().sqrt().sum()  # NaN outside.
            if method == "fit":
                return r * math.sqrt(weight)
            return weight * (r @ r / 2 + (1 + d * d).sqrt().sum())

        fcn, params = hold(function, (p, q, low, high))
        if method == "fit":
            return least_squares(fcn, y0, params, bounds=(low, high)) / units
        return minimize(fcn, y0, params, bounds=(low, high), method=method) / units

    arguments = torch.randn(size).to(dtype), torch.randn(()).to(dtype)
    modes = drawing.modes(rng, 3 if size < 50 else 2)
    assert_right(solver, answer, arguments, modes, 2e-3 if dtype == torch.float32 else 2e-5)
