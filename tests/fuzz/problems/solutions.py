"""Roots, fixed points and minima: the solution comes first, and an equation is built around it."""

import torch

from nthgrad.optimize import equilibrium, minimize, rootfinder
from tests.fuzz.problems import drawing
from tests.fuzz.problems.verdicts import assert_right

# Both sides of 100 unknowns, where `minimize` changes its method, and of 256, where Newton's does.
SIZES = [1, 1, 2, 2, 3, 3, 7, 7, 30, 100, 101, 256, 257]
SECANT = ["broyden1", "broyden2", "anderson", "linearmixing"]


def bend(z):
    """Rises with a slope from 1 to 1.3."""
    return z + 0.3 * z.tanh()


def _root(rng, size, y_units, dtype):
    C, f_units = (
        drawing.coupling(rng, size).to(dtype),
        drawing.units_of_many(rng, dtype, size).to(dtype),
    )

    def function(y, solution):
        z = y / y_units
        return f_units * (bend(z) - bend(solution) + C @ (z - solution) * solution[0].cos())

    return rootfinder, function, [None, None, None, *SECANT]


def _fixed_point(rng, size, y_units, dtype):
    C, rate = drawing.coupling(rng, size).to(dtype), rng.choice([0.0, 0.3, 0.45])

    def function(y, solution):
        z = y / y_units
        return y_units * (solution + rate * (z - solution) + C @ (z.tanh() - solution.tanh()))

    return equilibrium, function, [None, None, None, "newton", *SECANT]


def _minimum(rng, size, y_units, dtype):
    weights, C = drawing.units_of_many(rng, dtype, size), drawing.coupling(rng, size)
    # A light unknown that a heavy one pulled harder would be lost in that one's rounding.
    C = (C / C.abs().sum(-1).max().clamp(min=1) / 4 * weights.minimum(weights[:, None])).to(dtype)
    weights, offset = weights.to(dtype), rng.choice([0, 1]) * weights.max().item()

    def function(y, solution):
        d = y / y_units - solution
        return offset + weights @ (d * d / 2 + (1 + d * d).sqrt() - 1) + d @ C @ d / 4

    return minimize, function, [None, None, None, "newton", "lbfgs", "lbfgs", "gd", "broyden1"]


def _wells(rng, size, y_units, dtype):
    """From zeros, this starts on a maximum."""
    weights = drawing.units_of_many(rng, dtype, size).to(dtype)

    def function(y, solution):
        return weights @ ((y / y_units) ** 2 - solution**2) ** 2

    return minimize, function, [None, None, "newton", "lbfgs"]


def case(rng):
    size, dtype, hold = rng.choice(SIZES), drawing.dtype(rng), drawing.holder(rng)
    y_units = drawing.units_of_many(rng, dtype, size).to(dtype)
    p_units, phases = drawing.units(dtype, 2).to(dtype), torch.randn(size, dtype=torch.float64)
    build = rng.choice([_root, _root, _fixed_point, _minimum, _minimum, _wells])
    solve, function, methods = build(rng, size, y_units, dtype)
    options = {"method": rng.choice(methods)}
    if rng.random() < 0.3:
        linear = ["dense", "gmres", "bicgstab", *["cg"] * (solve is minimize)]
        options["derivative_options"] = {"method": rng.choice(linear)}
    y0 = rng.choice([0 * y_units, y_units * (0.5 + torch.rand(size).to(dtype))])

    def answer(p, q):
        return 1 + 0.4 * (p + phases.to(p)).sin() * q.cos()

    def solver(p, q):
        tensors = p * p_units[0], q * p_units[1]
        fcn, params = hold(
            lambda y, p, q: function(y, answer(p / p_units[0], q / p_units[1])), tensors
        )
        z = solve(fcn, y0, params, **options) / y_units
        return z.abs() if build is _wells else z

    arguments = torch.randn(size).to(dtype), torch.randn(()).to(dtype)
    modes = drawing.modes(rng, 3 if size < 50 else 2)
    assert_right(solver, answer, arguments, modes, 2e-3 if dtype == torch.float32 else 2e-5)
