"""Divisors that pass or touch zero between the points that a method looks at."""

import contextlib
import math

import pytest
import torch
from scipy.special import sici
from torch.func import grad, vmap

from nthgrad.compat.torchdiffeq import odeint
from nthgrad.integrate import ConvergenceError, quad, solve_ivp
from tests.compiled.kernels import at_once, in_kernel
from tests.integrate.judges import double

PATHS = {"tensors": contextlib.nullcontext, "kernel": at_once}
POLES = {
    "simple": lambda x: 1e-9 / x,
    "double": lambda x: 1e-18 / (x * x),
    "steep": lambda x: (1e-7 / x) ** 12,
    "power": lambda x: 1e-18 * x**-2,
    "tan": lambda x: 1e-9 * torch.tan(x + math.pi / 2),
    "beside a zero": lambda x: (x + 1e-9) / x,
}


@pytest.mark.parametrize("name", POLES)
def test_an_integral_across_a_pole_raises(name):
    with pytest.raises(ConvergenceError):
        quad(lambda x: 1 + POLES[name](x - 0.53), double(0.0), 1)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", POLES)
def test_no_solution_passes_a_pole(name, path):
    def fcn(t, y):
        return torch.stack([1 + 0 * t, 1 + POLES[name](y[0] - 0.53)])

    with PATHS[path](), pytest.raises(ConvergenceError):
        solve_ivp(fcn, [0, 1], double([0, 0]), maxiter=2000)


@pytest.mark.parametrize(
    ("dtype", "reach"), [(torch.float64, 1e-11), (torch.float64, 1e-14), (torch.float32, 1e-5)]
)
@pytest.mark.parametrize("place", [0.123, 0.5, 0.87])
def test_nor_one_that_reaches_only_some_roundings_far(place, dtype, reach):
    start = torch.zeros((), dtype=dtype)
    with pytest.raises(ConvergenceError):
        solve_ivp(lambda t, y: 1 - (reach / (y - place)) ** 2, [0, 1], start, maxiter=300)


def hard_core(t, y):
    """A particle at −1 with the speed 1 comes back from the wall, at t = 1 to five digits."""
    return torch.stack([y[1], (1e-6 / y[0]) ** 13 / 1e-6])


@pytest.mark.parametrize("path", PATHS)
def test_a_particle_bounces_off_a_small_core(path):
    with PATHS[path]():
        end = solve_ivp(hard_core, [0, 2], double([-1, 1]))[1]
    assert end.tolist() == pytest.approx([-1, -1], abs=1e-4)


def test_the_adapter_finds_the_core_in_a_large_state():
    start = double([[-1, *[-3] * 19], [1] * 20])
    speeds = odeint(hard_core, start, double([0, 2]))[1, 1]
    assert speeds.tolist() == pytest.approx([-1, *[1] * 19], abs=1e-4)


def test_one_entry_of_a_batch_meets_the_core():
    ends = vmap(lambda y: solve_ivp(hard_core, [0, 2], y)[1, 1])(double([[-3, 1], [-1, 1]]))
    assert ends.tolist() == pytest.approx([1, -1], abs=1e-4)


def sinc_integral(rate):
    return sici(0.47 * rate)[0] + sici(0.53 * rate)[0]


@pytest.mark.parametrize("path", PATHS)
def test_a_zero_that_the_numerator_shares_is_no_pole(path):
    def end(rate, **options):
        def fcn(t, y):
            return torch.stack([1 + 0 * t, torch.sin(rate * y[0]) / y[0]])

        return solve_ivp(fcn, [0, 1], double([-0.53, 0]), **options)

    with PATHS[path]():
        found = end(double(3.0), return_status=True)
        slope = grad(lambda rate: end(rate)[1, 1])(double(3.0))
    states = in_kernel(found) if path == "kernel" else found[0]
    assert states[1, 1].item() == pytest.approx(sinc_integral(3))
    assert slope.item() == pytest.approx((math.sin(1.41) + math.sin(1.59)) / 3)


def test_a_slow_state_that_lands_on_the_zero_meets_no_pole():
    def fcn(t, y):
        return torch.stack([1e-4 + 0 * t, torch.sin(math.pi * y[0]) / (y[0] - 1)])

    assert solve_ivp(fcn, [0, 1], double([1 - 5e-5, 0]))[1, 1].item() == pytest.approx(-math.pi)


def test_rounding_over_a_square_is_no_pole():
    def fcn(t, y):
        return torch.stack([1 + 0 * t, (y[0].exp() - 1 - y[0]) / y[0] ** 2])

    for start in (-0.53, -0.31, -0.77, -0.6):
        terms = (((start + 1) ** k - start**k) / k / math.factorial(k + 1) for k in range(1, 12))
        assert solve_ivp(fcn, [0, 1], double([start, 0]))[1, 1].item() == pytest.approx(sum(terms))


@pytest.mark.parametrize("rate", [3, 40])
def test_an_integrand_whose_numerator_is_only_rounding_at_the_zero(rate):
    def integrand(x):
        return (torch.sin(rate * x) * math.cos(rate * 0.53) - torch.cos(rate * x) * sine) / (
            x - 0.53
        )

    sine = math.sin(rate * 0.53)
    assert quad(integrand, double(0.0), 1).item() == pytest.approx(sinc_integral(rate), rel=1e-9)


def test_one_element_of_many_has_a_pole():
    places = torch.linspace(0.1, 0.9, 300, dtype=torch.float64)
    strengths = 1e-7 * (torch.arange(300) == 200).double()
    with pytest.raises(ConvergenceError):
        quad(lambda x: 1 + (strengths / (x - places)) ** 6, double(0.0), 1)
    with pytest.raises(ConvergenceError):
        solve_ivp(lambda t, y: 1 - (strengths / (y - places)) ** 2, [0, 1], 0 * places, maxiter=200)


@pytest.mark.parametrize(("radius", "place"), [(1e-7, 0.87), (3e-9, 0.5)])
def test_no_error_carries_the_state_past_a_core_within_its_tolerance(radius, place):
    with pytest.raises(ConvergenceError):  # It comes to rest there, which is stiff.
        solve_ivp(lambda t, y: 1 - radius**2 / (y - place) ** 2, [0, 1], double(0.0), maxiter=300)
