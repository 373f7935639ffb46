"""What a neural ODE needs: cheap gradients, a mean error, and derivatives in any units."""

import math
import warnings
from functools import partial

import pytest
import torch
from torch.func import grad, hessian, jacfwd, jacrev, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from nthgrad.integrate import ConvergenceError, SlowGradientWarning, quad, solve_ivp
from nthgrad.optimize import rootfinder
from tests.integrate.judges import assert_derivatives, double

# The integral of exp(t − 1) cos 200t over (0, 1).
RIPPLE = (math.cos(200) + 200 * math.sin(200) - 1 / math.e) / 40001


@pytest.mark.filterwarnings("ignore::nthgrad.integrate.SlowGradientWarning")
@pytest.mark.parametrize(("unit", "offset"), [(1, 1), (1e6, 1), (1e9, 0), (1e-9, 1)])
@pytest.mark.parametrize(("transform", "size"), [(jacfwd, 1), (jacrev, 1), (jacrev, 50)])
@pytest.mark.thinned
def test_the_units_of_a_parameter_do_not_matter(transform, size, unit, offset):
    def last(a):
        def field(t, y):
            return (a / unit - offset) * torch.cos(200 * t) - y

        return solve_ivp(field, [0, 1], torch.ones(size).double(), rtol=1e-5)[1, 0]

    assert unit * transform(last)(double(unit * offset)).item() == pytest.approx(RIPPLE, 2e-4)


@pytest.mark.parametrize("count", [2, 40])
def test_each_element_has_its_own_units(count):
    units = double([1] * (count - 1) + [1e9])

    def last(a):
        def field(t, y):
            return (a[-1] / 1e9 - 1) * torch.cos(200 * t) - a[0] * y

        return solve_ivp(field, [0, 1], double(1.0), rtol=1e-5)[1]

    assert 1e9 * grad(last)(units)[-1].item() == pytest.approx(RIPPLE, 2e-4)


@pytest.mark.parametrize("transform", [lambda f: grad(grad(f)), lambda f: jacfwd(jacfwd(f))])
def test_a_second_derivative_in_large_units(transform):
    def last(a):
        return solve_ivp(
            lambda t, y: (a / 1e6) ** 2 * torch.cos(60 * t), [0, 1], 1 + 0 * a, rtol=1e-5
        )[1]

    assert 1e12 * transform(last)(double(0.0)).item() == pytest.approx(math.sin(60) / 30, 2e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("transform", "size"), [(jacfwd, 3), (jacrev, 3), (jacrev, 50)])
def test_a_derivative_that_is_only_rounding_stays_cheap(transform, size, dtype):
    y0 = torch.linspace(0, 1, size, dtype=dtype)

    def last(shift):
        return solve_ivp(lambda t, y: (y + shift).softmax(0) * y, [0, 1], y0, maxiter=200)[1, -1]

    assert transform(last)(torch.tensor(0.3, dtype=dtype)).abs() < 10 * torch.finfo(dtype).eps


def counting(function):
    def counted(*given):
        counted.calls += 1
        return function(*given)

    counted.calls = 0
    return counted


def test_the_mean_error_is_that_of_each_tensor():
    def calls(y0, field, **options):
        field = counting(field)
        solve_ivp(field, [0, 20], y0, max_step=2, **options)  # With no look for pulses.
        return field.calls

    one_of_many = (torch.arange(10_000) == 0).double()
    wave = lambda t, y: one_of_many * torch.cos(9 * t)  # noqa: E731
    apart = lambda t, y: (torch.cos(9 * t), 0 * y[1])  # noqa: E731
    strict = calls(one_of_many, wave)
    assert calls(one_of_many, wave, norm="rms") < strict / 2
    assert calls((double(1.0), one_of_many), apart, norm="rms") > strict * 0.8


def test_steps_give_the_derivative_of_the_computed_value():
    def last(k):  # At this tolerance every step is as long as it may be.
        options = {"derivatives": "steps", "method": "rk23", "rtol": 10.0, "max_step": 0.25}
        return solve_ivp(lambda t, y: -k * y, [0, 1], torch.ones_like(k), **options)[1]

    def by_hand(k):
        z = -k / 4
        return (1 + z + z**2 / 2 + z**3 / 6) ** 4

    for modes in ("", "r", "frf"):
        assert_derivatives(last, by_hand, [double(2.0)], modes, 1e-13)


@pytest.mark.parametrize("adjoint", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_steps_inside_other_solvers(adjoint):
    def decayed(k):
        options = {"derivatives": "steps", "adjoint": adjoint}
        return solve_ivp(lambda t, y: -k * y, [0, 1], torch.ones_like(k), **options)[1]

    def half_life(level):
        return rootfinder(lambda k: decayed(k) - level, double(1.0))

    assert hessian(half_life)(double(0.5)).item() == pytest.approx(4, 1e-5)
    area = grad(lambda a: quad(lambda x: decayed(a * x), 0, double(1.0), rtol=1e-6, resolution=1))(
        double(1.0)
    )
    assert area.item() == pytest.approx(2 / math.e - 1, 1e-5)


def test_steps_report_a_failure_in_a_batch():
    def last(ts):
        return solve_ivp(lambda t, y: y * y, ts, double(1.0), derivatives="steps", rtol=1e-3)

    with pytest.raises(ConvergenceError, match="blows up"):
        vmap(last)(double([[0, 2], [0, 0.5]]))


@pytest.mark.on_tensors
def test_a_slow_gradient_warns_once():
    def last(a, **options):
        def field(t, y):
            return a * torch.cos(200 * t) - y

        return solve_ivp(field, [0, 1], torch.ones(50).double(), rtol=1e-6, **options)[1].sum()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        grad(partial(last, derivatives="steps"))(double(0.0))
        assert not caught
        for _ in range(2):
            grad(last)(double(0.0))
    (warning,) = caught
    assert warning.category is SlowGradientWarning
    assert "derivatives='steps' and norm='rms'" in str(warning.message)


@pytest.mark.parametrize("options", [{}, {"method": "stiff"}, {"derivatives": "steps"}])
def test_a_function_that_checkpoints_itself(options):
    layer = torch.nn.Linear(2, 2, bias=False).double()
    y0 = double([1.0, 2.0])

    def field(t, y):
        return checkpoint(layer, y, use_reentrant=False)

    found = solve_ivp(field, [0, 1], y0, **options)[1]
    exact = torch.linalg.matrix_exp(layer.weight) @ y0
    assert_close(
        *(torch.autograd.grad(y.sum(), layer.weight) for y in (found, exact)), rtol=1e-6, atol=0
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"norm": 2}, TypeError, "norm must be 'max' or 'rms', got 2"),
        ({"norm": "rms", "method": "euler"}, TypeError, "no option 'norm'"),
        ({"derivatives": "adjoint"}, ValueError, "derivatives.* must be one of"),
        (
            {"derivatives": "steps", "derivative_options": {"rtol": 1}},
            TypeError,
            "derivative_options",
        ),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=f"solve_ivp: .*{message}"):
        solve_ivp(torch.mul, [0, 1], torch.ones(2), **options)
