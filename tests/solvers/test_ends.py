"""A span that ends exactly where a periodic input switches on again."""

import math

import pytest
import torch

from nthgrad.integrate import solve_ivp


def test_a_week_of_infusions_with_a_depot_that_empties_each_day():
    y0 = torch.zeros((), dtype=torch.float64)
    left = solve_ivp(lambda t, y: (t % 24 < 1) * 100.0 - 1.5 * y, [0, 145, 168], y0)
    assert left[1].item() == pytest.approx(100 * -math.expm1(-1.5) / 1.5, 1e-6)
    assert abs(left[2]) < 1e-7
