"""Integrals and ODEs, against their closed forms."""

import math

import pytest
import torch
from torch.testing import assert_close

import nthgrad
from nthgrad.integrate import quad, solve_ivp
from tests.taylor.oracle import assert_trains_alike, nested_laplacian

pytestmark = pytest.mark.usefixtures("one_pass")


def decay(x, k, end=1.0, **options):
    """y′ = −k x₁ y², from x₀."""
    ts = torch.stack([torch.zeros(()), torch.as_tensor(end)])
    return solve_ivp(lambda t, y: -k * x[:, 1] * y * y, ts, x[:, 0], **options)[-1]


def decayed(x, k, end=1.0):
    return x[:, 0] / (1 + k * x[:, 0] * x[:, 1] * end)


def pair(x, k):
    def slope(t, y):
        return y[1] * k, -y[0] * k

    return solve_ivp(slope, [0, 1], (x[:, 0] ** 2, x[:, 1].sin()))[0][-1]


def kink(x, k):
    return quad(lambda t: (t - k * x[:, 0]).abs() * x[:, 1], 0.0, 1.0)


def switched(x, k):
    def slope(t, y):
        return torch.where(t < k * x[:, 1], -y, 0)

    return solve_ivp(slope, [0, 1], x[:, 0])[-1]


CASES = {
    "ode": (decay, decayed),
    "stiff": (lambda x, k: decay(x, k, method="stiff"), decayed),
    "adjoint": (lambda x, k: decay(x, k, adjoint=True), decayed),
    "end time": (lambda x, k: decay(x, 1, k), decayed),
    "two tensors": (pair, lambda x, k: x[:, 0] ** 2 * k.cos() + x[:, 1].sin() * k.sin()),
    "switch": (switched, lambda x, k: x[:, 0] * (-k * x[:, 1]).exp()),
    "integral": (
        lambda x, k: quad(lambda t: (t * x[:, 0]).cos() * x[:, 1], 0.0, k),
        lambda x, k: (k * x[:, 0]).sin() / x[:, 0] * x[:, 1],
    ),
    "unbounded": (
        lambda x, k: quad(lambda t: (-t * k * x.prod(1)).exp(), 0.0, math.inf),
        lambda x, k: 1 / (k * x.prod(1)),
    ),
    "kink": (kink, lambda x, k: ((k * x[:, 0]) ** 2 - k * x[:, 0] + 0.5) * x[:, 1]),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.thinned
def test_a_laplacian_trains(name):
    (solved, exact), x = CASES[name], torch.tensor([[0.5, 0.8], [0.9, 0.4]], requires_grad=True)
    k = torch.tensor(0.7, requires_grad=True)
    got = nthgrad.laplacian(lambda x: solved(x, k), x)
    assert_trains_alike(got, nested_laplacian(lambda x: exact(x, k), x), [k, x], 1e-5)


@pytest.mark.parametrize("name", ["ode", "adjoint", "integral"])
def test_solves_before_and_after_giving_up(name, monkeypatch):
    monkeypatch.undo()
    (solved, exact), x = CASES[name], torch.tensor([[0.5, 0.8], [0.9, 0.4]])
    k = torch.tensor(0.7, requires_grad=True)
    got = nthgrad.laplacian(lambda x: solved(x, k) * bool(x.data_ptr()) * solved(x, k), x)
    assert_trains_alike(got, nested_laplacian(lambda x: exact(x, k) ** 2, x), [k], 1e-5)


@pytest.mark.parametrize("length", [1, 1e-4])
def test_an_ode_past_the_order_of_nested_jvps(length):
    x, direction = torch.tensor([[1.0, 0.0]]), torch.tensor([0.0, length])
    got = nthgrad.taylor(lambda x: decay(x, 1, atol=1e-9), x, direction, 12)[:, 0]
    expected = [math.factorial(n) * (-float(length)) ** n for n in range(13)]
    assert_close(got, torch.tensor(expected), rtol=1e-5, atol=0)


def test_an_integral_past_the_order_of_nested_jvps():
    got = nthgrad.taylor(lambda a: quad(lambda t: (a * t).exp(), 0, 1), *torch.tensor([0, 1.0]), 12)
    assert_close(got, 1 / torch.arange(1.0, 14))
