"""Switches that the state meets so fast that the rounding of their time matters."""

import contextlib

import pytest
import torch
from torch.func import grad_and_value

from nthgrad.integrate import ConvergenceError, solve_ivp
from tests.compiled.kernels import at_once

PATHS = {"tensors": contextlib.nullcontext, "kernel": at_once}


def level(mark, rate):
    """A tank fills from t = 90 on, and stops at the mark."""

    def inflow(t, y):
        return rate * ((t > 90) & (y < mark)).to(y)

    return solve_ivp(inflow, [0, 100], torch.zeros_like(mark))[1]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("dtype", "rate", "rel"), [(torch.float32, 1e3, 3e-4), (torch.float64, 1e8, 1e-5)]
)
def test_a_quick_filling_stops_at_its_mark(dtype, rate, rel, path):
    with PATHS[path]():
        found = grad_and_value(level)(torch.ones((), dtype=dtype), rate)
    assert [each.item() for each in found] == pytest.approx([1, 1], rel=rel)


@pytest.mark.parametrize("path", PATHS)
def test_one_that_the_time_cannot_resolve_raises(path):
    with PATHS[path](), pytest.raises(ConvergenceError, match="so fast"):
        level(torch.ones((), dtype=torch.float64), 1e12)


@pytest.mark.parametrize("width", [1e-9, 1e-12])
def test_a_narrow_window_in_the_state_has_its_area(width):
    low, high = 0.37, 0.37 + width

    def fcn(t, y):
        return torch.stack([1 + 0 * t, ((low < y[0]) & (y[0] < high)).to(y) / (high - low)])

    end = solve_ivp(fcn, [0, 1], torch.tensor([0, 1], dtype=torch.float64))[1, 1]
    assert end.item() == pytest.approx(2, abs=1e-5 + 2e-16 / width)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_switch_in_t_is_not_taken_for_rounding(dtype):
    def inflow(t, y):
        return 100 * (t > 90) * (1 - y).relu().sqrt()

    end = solve_ivp(inflow, [0, 100], torch.zeros((), dtype=dtype))[1]
    assert end.item() == pytest.approx(1, rel=1e-3)


@pytest.mark.on_tensors
def test_a_dose_that_lasts_a_few_roundings_of_t_raises():
    def dose(t, y):
        return 1e4 * ((t > 90) & (t < 90.0001)).to(y)

    with pytest.raises(ConvergenceError, match="too narrow"):
        solve_ivp(dose, [0, 100], torch.zeros(()))
