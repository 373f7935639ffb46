"""Fits and minima in which two unknowns count only together. There is a best, but no derivative."""

import pytest
import torch

from nthgrad.optimize import ConvergenceError, SingularError, least_squares, minimize
from tests.fuzz.problems import drawing
from tests.fuzz.problems.solutions import bend
from tests.fuzz.problems.verdicts import well_posed

TOGETHER = [torch.add, torch.mul, torch.div, torch.hypot, lambda a, b: a * b.exp()]


def case(rng):
    size, dtype = rng.choice([1, 2, 3, 7, 30, 101, 257]), drawing.dtype(rng)
    units, weight = (
        drawing.units_of_many(rng, dtype, size + 1).to(dtype),
        drawing.units(dtype).item(),
    )
    B = (torch.eye(size) + drawing.coupling(rng, size)).to(dtype)
    together, misfit, is_fit = rng.choice(TOGETHER), rng.choice([0, 0.1, 1]), rng.random() < 0.5
    best, y0 = 1 + torch.rand(size, dtype=dtype), units * (0.5 + torch.rand(size + 1, dtype=dtype))

    def what_counts(y):
        z = y / units
        return torch.cat([together(z[:1], z[1:2]), z[2:]])

    def residuals(y, best):
        r = B @ bend(what_counts(y) - best)
        return weight**0.5 * torch.cat([r + misfit, r - misfit])

    def solution(best):
        if is_fit:
            return least_squares(residuals, y0, (best,))
        return minimize(lambda y, best: residuals(y, best).square().sum(), y0, (best,))

    with well_posed():
        y = solution(best.requires_grad_())
    tolerance = 2e-3 if dtype == torch.float32 else 2e-5
    torch.testing.assert_close(what_counts(y), best, rtol=0, atol=tolerance)
    with pytest.raises((SingularError, ConvergenceError)):
        (y[0] / units[0]).backward()
