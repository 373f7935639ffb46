"""Problems that invite a wrong answer with no sign of it. Each is solved, or raises."""

import contextlib
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap
from torch.testing import assert_close

from nthgrad import linalg
from nthgrad._compiled import choice
from nthgrad.integrate import mcquad, quad, solve_event, solve_ivp
from nthgrad.optimize import (
    ConvergenceError,
    SingularError,
    equilibrium,
    least_squares,
    minimize,
    rootfinder,
)
from tests.integrate.judges import derivative, double

pytestmark = pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")


def barrier(t, y):
    """It is twice as high as a particle with a speed of 1 can climb."""
    x = (y[0] - 5) / 0.05
    return torch.stack([y[1], 40 * x * torch.exp(-x * x)])


@pytest.mark.parametrize("options", [{}, {"method": "stiff"}, {"adjoint": True}])
def test_a_particle_bounces_off_a_thin_barrier(options):
    def last(speed):
        return solve_ivp(barrier, [0, 10], torch.stack([0 * speed, speed]), **options)[1, 1]

    assert (last(double(1.0)), derivative(last, 1.0)) == pytest.approx((-1, -1), 1e-4)


def test_a_thin_barrier_backwards_in_a_batch_and_before_an_event():
    speeds = double([1, 0.9])
    last = vmap(lambda v: solve_ivp(barrier, [0, -10], torch.stack([0 * v, -v]))[1, 1])(speeds)
    assert_close(last, speeds, rtol=1e-5, atol=0)
    event = solve_event(barrier, 0, double([0, 1]), lambda t, y: (y[0] - 9) * (y[0] + 1), t_max=99)
    assert event.y[0].item() == pytest.approx(-1)


def test_an_event_with_a_narrow_dip():
    def event(t, y):
        return (0.5 - torch.exp(-(((y - 40) / 0.05) ** 2))) * (90 - y)

    found = solve_event(lambda t, y: torch.ones_like(y), 0, double(0.0), event, t_max=100)
    assert found.t.item() == pytest.approx(40 - 0.05 * math.sqrt(math.log(2)))


@pytest.mark.parametrize("by_clock", [False, True])
def test_no_step_crosses_a_pole(by_clock):
    def field(t, y):
        return torch.stack([torch.ones_like(t), 1 / ((y[0] if by_clock else t) - 0.37)])

    with pytest.raises(ConvergenceError, match="blows up"):
        solve_ivp(field, [0, 1], double([0, 0]))


@pytest.mark.parametrize(
    ("f", "a", "b", "area"),
    [
        (lambda x: torch.exp(-x), 0, 1e10, 1),
        (lambda x: x * x * torch.exp(x), 0, -1e8, -2),
        (lambda x: torch.exp(-x * x), -1e12, 2e12, math.sqrt(math.pi)),
        (lambda x: 1 + 1e6 * torch.exp((x - 1) * 1e6), 0, 1, 2),
        (lambda x: torch.exp(-math.pi * ((x - 1.6e-27) / 1e-28) ** 2), 0, math.inf, 1e-28),
        (lambda x: torch.exp(-math.pi * ((x + 2e30) / 1e29) ** 2), -math.inf, math.inf, 1e29),
    ],
)
def test_a_bulk_on_quite_another_scale_than_the_range(f, a, b, area):
    assert quad(f, double(float(a)), b).item() == pytest.approx(area, 1e-9, 0)


def test_each_entry_has_its_own_hidden_bulk():
    widths = double([1e-9, 1e-5, 0.01])
    areas = vmap(lambda width: quad(lambda x: torch.exp(-x / width), 0, 1))(widths)
    assert_close(areas, widths, rtol=1e-9, atol=0)


@pytest.mark.parametrize("a", [0.0, -math.inf])
def test_an_overflow_gives_a_tail_no_integral(a):
    with pytest.raises(ConvergenceError, match="may diverge"):
        quad(lambda x: x / (1 + x * x), double(a), math.inf)


def scaled(factor, size=100):
    return linalg.LinearOperator.from_function(factor, (size, size), dtype=torch.float64)


# Each takes a function of no arguments that computes a number from a tensor.
USERS = {
    "root": lambda k: rootfinder(lambda y: y - k(), double(0.0)),
    "minimum": lambda k: minimize(lambda y: (y - k()) ** 2, double(0.0)),
    "integral": lambda k: quad(lambda x: 2 * x * k(), double(0.0), 1),
    "ode": lambda k: solve_ivp(lambda t, y: k() + 0 * y, [0, 1], double(0.0))[1],
    "grid": lambda k: solve_ivp(lambda t, y: k() + 0 * y, [0, 1], double(0.0), method="rk4")[1],
    "mean": lambda k: mcquad(lambda x: k() + 0 * x, lambda x: -x * x, double(0.0), samples=64),
    "system": lambda k: linalg.solve(scaled(lambda x: x / k()), torch.ones(100).double())[0],
    "small system": lambda k: linalg.solve(scaled(lambda x: x / k(), 3), double([1, 1, 1]))[0],
    "eigenvalue": lambda k: linalg.symeig(scaled(lambda x: x * k(), 1)).eigenvalues[0],
    "singular value": lambda k: linalg.svd(scaled(lambda x: x * k(), 1)).S[0],
    "operator": lambda k: linalg.matrix_function(scaled(lambda x: x * k(), 2), lambda x: x)[0, 0],
    "matrix": lambda k: linalg.matrix_function(torch.eye(2).double(), lambda x: x * k())[0, 0],
}


@pytest.mark.parametrize("user", USERS.values(), ids=USERS)
def test_a_parameter_that_goes_around_autograd(user):
    for leak in (math.exp, lambda a: torch.tensor([a, 1], dtype=a.dtype)[0]):
        with pytest.raises(RuntimeError, match="around autograd"):
            derivative(lambda a, leak=leak: user(lambda: a + leak(a)), 1.0)

    def logged(a):
        log.append(a.item())
        return a + a.detach()

    log = []
    assert derivative(lambda a: user(lambda: logged(a)), 1.0) == pytest.approx(1)


def test_a_leak_spares_other_parameters_and_constant_terms():
    a, b = double(1.0).requires_grad_(), double(2.0).requires_grad_()
    y = rootfinder(lambda y: y - b * math.exp(a), double(0.0))
    assert torch.autograd.grad(y, b)[0].item() == pytest.approx(math.e)
    assert derivative(lambda a: minimize(lambda y: (y - a) ** 2 + math.log(a), 0 * a), 1.0) == 1


def test_a_random_function_has_no_solution():
    def noisy(y):
        return F.dropout(y / 2, 0.3) + 1

    for call in (
        lambda: equilibrium(noisy, torch.zeros(9)),
        lambda: minimize(lambda y: (y - 1 + torch.randn_like(y) / 10) ** 2, double(0.0)),
        lambda: quad(lambda x: x + torch.randn_like(x), 0, 1),
        lambda: solve_ivp(lambda t, y: torch.randn_like(y) - y, [0, 1], double(0.0)),
    ):
        with pytest.raises((ValueError, ConvergenceError), match="random numbers"):
            call()
    assert_close(
        equilibrium(lambda y: F.dropout(y / 2, training=False) + 1, double(0.0)), double(2.0)
    )


@pytest.mark.parametrize("name", ["root", "minimum", "integral", "ode"])
def test_randomness_that_seldom_shows(name):
    user, one, own = USERS[name], double(1.0), torch.Generator()
    for rare in (
        lambda: F.dropout(one, 1e-6),
        lambda: one * (torch.rand((), generator=own) > 1e-6),
        lambda: one if torch.rand(()) > 1e-6 else 0 * one,
    ):
        with pytest.raises(ValueError, match="random numbers"):
            user(rare)
    for steady in (
        lambda: F.dropout(one, 0.0),
        lambda: one + 0 * torch.randn(()),
        lambda: one * (torch.rand((), generator=own.manual_seed(0)) > 1e-6),
    ):
        assert user(steady).item() == pytest.approx(1)


@pytest.mark.parametrize(("offset", "dtype"), [(1e8, torch.float64), (2000, torch.float32)])
def test_a_near_miss_far_from_zero_is_no_root(offset, dtype):
    with pytest.raises(ConvergenceError):
        rootfinder(lambda y: (y - offset) ** 2 + 1e-3, torch.tensor(offset + 3, dtype=dtype))


@pytest.mark.parametrize(("wall", "dtype"), [(1e16, torch.float64), (1e8, torch.float32)])
def test_a_level_beside_a_high_wall(wall, dtype):
    def lowest(levels):
        A = linalg.LinearOperator.from_function(
            lambda x: levels * x, (200, 200), is_hermitian=True, dtype=dtype, vectorized=True
        )
        return linalg.symeig(A, k=1).eigenvalues.item()

    levels = torch.arange(200, dtype=dtype)
    assert lowest(levels) == pytest.approx(0, abs=1e-4)
    with contextlib.suppress(ConvergenceError):
        assert lowest(torch.where(levels > 0, levels, wall)) == pytest.approx(1, rel=0.01)


def test_an_array_that_changes_after_a_compiled_solve(monkeypatch):
    monkeypatch.setattr(choice, "PATIENCE", 0)
    rates, a = np.ones(1), double(1.0).requires_grad_()
    y = solve_ivp(lambda t, y: -a * torch.from_numpy(rates) * y, [0, 1], double([1.0]))[1]
    rates[0] = 3
    assert torch.autograd.grad(y, a)[0].item() == pytest.approx(-1 / math.e)


def test_an_unknown_in_small_units_gets_as_many_digits():
    units, wanted = double([1, 1e-14]), 1 + torch.linspace(0.01, 1, 200, dtype=torch.float64)
    wanted = torch.stack([torch.full_like(wanted, 1.001), wanted], -1)
    start = units.expand(200, 2)
    y = rootfinder(lambda y: ((y / units) ** 2 - wanted) * units.flip(0), start, batch_dims=1)
    assert_close(y / units, wanted.sqrt(), rtol=1e-10, atol=0)


@pytest.mark.parametrize("size", [2, 120])
def test_a_curved_valley_between_twins_has_no_derivative(size):
    def first(best):
        def cost(y):
            return (y[0] * y[1] - best) ** 2 + (y[2:] - 2).cosh().sum()

        return minimize(cost, torch.ones(size, dtype=torch.float64))[0]

    with pytest.raises(SingularError):
        derivative(first, 1.6)


def test_a_jacobian_that_goes_around_autograd():
    for operator in (linalg.jac, linalg.hess):
        with pytest.raises(RuntimeError, match="around autograd"):
            operator(lambda x: x * math.exp(x), [double(1.0)], 0)
        ours = operator(lambda x: x.exp() + 0 * x.item(), [double(1.0)], 0)
        assert ours.fullmatrix().item() == pytest.approx(math.e)


def test_problems_that_are_not_separate():
    def total(a):
        return rootfinder(lambda y: y + y.mean(0).tanh() - a, torch.zeros_like(a), batch_dims=1)[0]

    with pytest.raises(ValueError, match="mixes"):
        grad(total)(double([1, 2, 3]))


def test_a_function_that_has_underflowed_at_the_start():
    seen = torch.linspace(4, 6, 2000).double()
    with pytest.raises(ConvergenceError, match="underflowed"):
        minimize(lambda mean: -torch.exp(-((seen - mean) ** 2)).prod(), double(0.0))
    with pytest.raises(ConvergenceError, match="underflowed"):
        rootfinder(lambda y: torch.exp(-y * y) * (y - 1), double(40.0))


def test_a_flat_start_among_many_unknowns():
    t = torch.linspace(0, 1, 30).double()

    def residuals(y):
        return torch.cat(
            [y[1:] - 1, (-1e3 * (t - y[0]) ** 2).exp() - (-1e3 * (t - 0.5) ** 2).exp()]
        )

    with pytest.raises(ConvergenceError, match="do not change"):
        least_squares(residuals, torch.full((300,), 5.0).double())


def test_a_diode_from_no_voltage():
    voltage = rootfinder(lambda v: 1e-14 * torch.expm1(v / 0.025) - 1e-3, double(0.0))
    assert voltage.item() == pytest.approx(0.025 * math.log1p(1e11))


@pytest.mark.parametrize("product", [lambda x: 3 * x + 1, lambda x: 3 * x + x * x])
def test_an_operator_that_is_not_linear(product):
    with pytest.raises(ValueError, match="must be linear"):
        linalg.solve(scaled(product, 10), torch.ones(10).double())


def test_a_jacobian_that_is_no_complex_matrix():
    with pytest.raises(ValueError, match="holomorphic"):
        linalg.jac(lambda z: z.conj() * z, [torch.tensor([1 + 1j])], 0)


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: F.max_pool1d(x.view(1, 1, 4), 2)[0, 0, 1],
        lambda x: F.max_pool1d(x.view(1, 4), 3, 2, 1, ceil_mode=True)[0, 1],
        lambda x: torch.nn.MaxPool2d((1, 2))(x.view(1, 2, 2))[0, 1, 0],
    ],
)
def test_the_kink_of_max_pooling_is_followed(pool):
    def distance(x):
        return pool(torch.stack([0 * x - 5, 0 * x - 6, x, -x]))

    def area(a):
        return quad(lambda x: distance(x - a), 0, 1)

    def last(a):
        return solve_ivp(lambda t, y: distance(t - a), [0, 1], double(0.0))[1]

    assert [derivative(f, 0.3, 2) for f in (area, last)] == pytest.approx([2, 2], 1e-5)


def test_a_kink_among_too_many_rivals_is_refused():
    def last(a):
        def field(t, y):
            return torch.cat([torch.stack([t - a, a - t]), -torch.ones(40)]).amax()

        return solve_ivp(field, [0, 1], double(0.0))[1]

    with pytest.raises(ConvergenceError, match="jump or kink"):
        derivative(last, 0.3, 2)


def bell(x, middle, width):
    return torch.exp(-math.pi * ((x - middle) / width) ** 2) / width


@pytest.mark.filterwarnings("ignore:.*a gradient took")
def test_what_has_no_height_still_has_a_derivative_in_it():
    def last(a):
        def field(t, y):
            return torch.stack([torch.ones_like(t), a * bell(y[0], 43, 0.12)])

        return solve_ivp(field, [0, 100], double([0, 1]))[1, 1]

    def area(a):
        return quad(lambda x: a * torch.exp(-x), double(0.0), 1e10)

    assert [derivative(f, 0.0) for f in (last, area)] == pytest.approx([1, 1], 1e-5)


def test_a_brief_pulse_just_after_the_start():
    last = solve_ivp(lambda t, y: bell(t, 1e-3, 2.5e-4), [0, 100], double(1.0))[1]
    assert last.item() == pytest.approx(2, 1e-5)


def test_short_windows_whose_period_fits_the_span():
    last = solve_ivp(lambda t, y: (torch.sin(2 * math.pi * t) > 0.9999).to(y), [0, 64], double(0.0))
    assert last[1].item() == pytest.approx(64 * math.acos(0.9999) / math.pi)


def test_a_leak_in_an_event():
    def time(a):
        def event(t, y):
            return y - a - math.exp(a)

        return solve_event(lambda t, y: torch.ones_like(y), 0, double(0.0), event, t_max=9).t

    with pytest.raises(RuntimeError, match="around autograd"):
        derivative(time, 1.0)


@pytest.mark.parametrize(("dtype", "rate"), [(torch.float64, 1e-12), (torch.float32, 1e-5)])
def test_a_fixed_point_with_an_unknown_that_creeps(dtype, rate):
    rates = torch.tensor([0.8, rate], dtype=dtype)
    y, status = equilibrium(
        lambda y: y + rates * (5 - y), torch.ones_like(rates), return_status=True
    )
    assert not status.converged or y[1].item() == pytest.approx(5, 0.1)


def test_a_log_density_that_is_all_rounding():
    with pytest.raises(ConvergenceError, match="rounding"):
        mcquad(lambda x: x * x, lambda x: -1e9 - x * x / 2, torch.tensor(0.0))


@pytest.mark.filterwarnings("ignore:.*a gradient took")
@pytest.mark.parametrize(("height", "unit"), [(0.0, 1e-8), (1e-8, 1.0)])
def test_a_pulse_below_the_rounding_of_the_other_terms(height, unit):
    def last(a):
        return solve_ivp(lambda t, y: unit * a * bell(t, 0.74, 0.004) - y, [0, 1], torch.ones(()))[
            1
        ]

    for transform in (grad, torch.func.jacfwd):
        slope = transform(last)(torch.tensor(height)).item()
        assert slope == pytest.approx(unit * math.exp(-0.26), 1e-3, 0)


def test_a_tank_that_has_run_dry_stays_so():
    def last(rate):
        return solve_ivp(lambda t, y: -rate * y.clamp(min=0).sqrt(), [0, 3], double(1.0))[1]

    assert abs(derivative(last, 1.0)) < 1e-3
