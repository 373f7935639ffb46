"""Least squares with a chosen solution, at which the residuals are not zero."""

import torch

from nthgrad.optimize import least_squares
from tests.fuzz.problems import drawing
from tests.fuzz.problems.solutions import bend
from tests.fuzz.problems.verdicts import assert_right


def case(rng):
    size, dtype, hold = rng.choice([1, 2, 3, 7, 30, 257]), drawing.dtype(rng), drawing.holder(rng)
    y_units, r_unit = drawing.units_of_many(rng, dtype, size).to(dtype), drawing.units(dtype).item()
    C, phases = drawing.coupling(rng, size).to(dtype), torch.randn(size, dtype=torch.float64)
    misfit = rng.choice([0, 0.01, 0.3]) * torch.rand(size).to(dtype)
    loss = rng.choice(["linear", "linear", "soft_l1", "huber", "cauchy"])
    options = {"loss": loss, "f_scale": 2 * r_unit}
    if rng.random() < 0.3:
        options["linear_solver"] = "krylov"
    if rng.random() < 0.3:
        options["bounds"] = -y_units / 8, rng.choice([None, 2 * y_units])
    y0 = rng.choice([0 * y_units, y_units * (0.5 + torch.rand(size).to(dtype))])

    def answer(p, q):
        return 1 + 0.4 * (p + phases.to(p)).sin() * q.cos()

    def residuals(y, p, q):
        """Each is measured twice, as far above the solution's as below."""
        z, solution = y / y_units, answer(p, q)
        d = bend(z) - bend(solution) + C @ (z - solution)
        spread = misfit * (1 + (z - solution) ** 2 / 4)
        return r_unit * torch.stack([d + spread, d - spread])

    def solver(p, q):
        fcn, params = hold(residuals, (p, q))
        return least_squares(fcn, y0, params, **options) / y_units

    arguments = torch.randn(size).to(dtype), torch.randn(()).to(dtype)
    modes = drawing.modes(rng, 3 if size < 50 else 2)
    assert_right(solver, answer, arguments, modes, 2e-3 if dtype == torch.float32 else 2e-5)
