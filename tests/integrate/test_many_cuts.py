"""Integrands with hundreds of jumps or kinks, or more than `quad` cuts at."""

import math

import pytest
import torch

from nthgrad._switches import crossings
from nthgrad.integrate import ConvergenceError, quad
from nthgrad.interpolate import Interp1D
from tests.integrate.judges import double, repeated_gradients

ZERO = double(0.0)


def test_too_many_cuts_raise_at_the_order_that_needs_them(monkeypatch):
    monkeypatch.setattr(crossings, "_MOST_CROSSINGS", 50)
    places = torch.linspace(0.1, 0.9, 100, dtype=torch.float64)

    def area(a):
        return quad(lambda x: (x - a - places).abs().mean(), 0, 1, rtol=1e-3, atol=1e-3)

    assert repeated_gradients(area, 0.05, 1)[1].item() == pytest.approx(0.1, abs=1e-3)
    with pytest.raises(ConvergenceError, match="too many to follow"):
        repeated_gradients(area, 0.05, 2)


@pytest.mark.parametrize("count", [27, 51, 70, 216, 300, 690])
@pytest.mark.parametrize("angle", [1e-3, 3e-2])
def test_every_window_of_a_long_train_is_cut_out(count, angle):
    def duty(level):
        return quad(lambda x: (x.sin() > level).to(x), double(0.4), 2 * math.pi * count + 0.4)

    value, slope = repeated_gradients(duty, math.cos(angle), 1)
    assert value.item() == pytest.approx(2 * count * angle, rel=1e-7)
    assert slope.item() == pytest.approx(-2 * count / math.sin(angle), rel=1e-7)


@pytest.mark.parametrize(
    "window",
    [lambda x: (x + 0.5) % 1 < 1e-5, lambda x: (2 * math.pi * x).sin() > 1 - 1e-8],
    ids=["remainder", "crest"],
)
def test_windows_that_are_too_many_to_cut_out_raise(window):
    with pytest.raises(ConvergenceError):
        quad(lambda x: 1 + 1e3 * window(x).to(x), double(0.0), 1e5, rtol=1e-4)


def test_a_smooth_table_may_have_too_many_knots_to_cut_at():
    knots = torch.linspace(0, 1, 20_000, dtype=torch.float64)
    area = quad(Interp1D(knots, knots.sin(), "linear"), knots[0], 1, rtol=1e-7)
    assert area.item() == pytest.approx(1 - math.cos(1), rel=1e-7)
