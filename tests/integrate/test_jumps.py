"""Jumps, kinks and steep steps inside an integral, whose place may depend on a tensor."""

import math

import pytest
import torch
from torch.func import grad, jacfwd, vmap
from torch.testing import assert_close

from nthgrad.integrate import ConvergenceError, quad
from tests.integrate.judges import double


def ramp_up_to(a):
    return quad(lambda x: torch.where(x < a, 1 + x, 0 * x), a.new_tensor(-1), 1)


def distance_from(a):
    return quad(lambda x: (x - a).abs(), -1, 1)


@pytest.mark.parametrize("derivative", [grad, jacfwd])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("place", [0.3, 0.0, -0.5, 0.875])  # The last three lie on cuts.
class TestMoving:
    def test_a_jump_raises(self, place, dtype, derivative):
        a = torch.tensor(place, dtype=dtype)
        assert_close(ramp_up_to(a), (1 + a) ** 2 / 2, rtol=1e-4, atol=0)
        with pytest.raises(ConvergenceError, match="moves with a tensor"):
            derivative(ramp_up_to)(a)

    def test_a_kink_raises_from_the_second_order(self, place, dtype, derivative):
        a = torch.tensor(place, dtype=dtype)
        assert_close(derivative(distance_from)(a), 2 * a, rtol=0, atol=1e-4)
        with pytest.raises(ConvergenceError, match="moves with a tensor"):
            derivative(grad(distance_from))(a)


def test_one_entry_of_a_batch_is_enough():
    assert not vmap(grad(ramp_up_to))(double([2.0, 3.0])).any()
    with pytest.raises(ConvergenceError, match=r"x = 0\.3,"):
        vmap(grad(ramp_up_to))(double([2.0, 0.3]))


def test_a_branch_in_python_on_an_infinite_range():
    def tail(a):
        return quad(lambda x: (-x).exp() if x > a else 0 * x, 0, math.inf)

    a = double(1.7).requires_grad_()
    with pytest.raises(ConvergenceError, match="moves with a tensor"):
        tail(a).backward()


@pytest.mark.parametrize("height", [0.0, 1e-9, 2.0])
def test_a_jump_that_stays_has_every_derivative(height):
    def area(k, a):
        return quad(lambda x: torch.where(x < a, k**3 * x, k * x), 0, 1)

    k, a = double(height), double(0.3)
    assert_close(grad(area)(k, a), (3 * k**2 * a**2 + 1 - a**2) / 2)
    assert_close(jacfwd(grad(area))(k, a), 3 * k * a**2)


def test_splitting_gives_the_missing_term():
    def split(a):
        return quad(lambda x: (x - a).abs(), -1, a) + quad(lambda x: (x - a).abs(), a, 1)

    assert_close(grad(grad(split))(double(0.3)), double(2.0))


@pytest.mark.parametrize("derivative", [grad, jacfwd])
def test_a_steep_smooth_step_keeps_its_term(derivative):
    def area(a):
        return quad(lambda x: a * x + torch.sigmoid((x - a) * 1e6), 0, 1, rtol=1e-8)

    assert_close(derivative(area)(double(0.3)), double(0.5 - 1))
