import math
import re
from functools import partial

import numpy as np
import pytest
import scipy.integrate
import torch
from torch.func import grad, hessian, jacfwd, jacrev, vmap
from torch.testing import assert_close

from nthgrad.integrate import ConvergenceError, ConvergenceWarning, solve_ivp
from tests.integrate.judges import assert_derivatives, double, pytorch_agrees, repeated_gradients
from tests.memory import peak_bytes

SETTINGS = {
    "rk45": {},
    "rk45, adjoint": {"adjoint": True},
    "rk23": {"method": "rk23"},
    "tsit5, rms": {"method": "tsit5", "norm": "rms"},
    "stiff": {"method": "stiff"},
    "steps": {"derivatives": "steps", "max_step": 0.021},
    "steps, adjoint": {"derivatives": "steps", "adjoint": True, "max_step": 0.021},
    "rk4": {"method": "rk4", "max_step": 0.021},
    "rk38, adjoint": {"method": "rk38", "max_step": 0.021, "adjoint": True},
}


def decay(ts, y0, k, **options):
    return solve_ivp(lambda t, y: -k * t * y * y, ts, y0, **options)


def decay_exactly(ts, y0, k):
    return y0 / (1 + y0 * k * (ts**2 - ts[0] ** 2)[:, None] / 2)


def decay_arguments():
    return double([0.3, 0.5, 0.75]), double([1.0, 0.6]), double(0.8)


@pytest.mark.parametrize(
    ("name", "modes"),
    [
        *(("rk45", modes) for modes in ("", "ff", "fr", "rf", "rr")),
        *((name, modes) for name in list(SETTINGS)[1:] for modes in ("r", "fr")),
        ("rk45", "frrf"),
        ("rk45, adjoint", "rrrr"),
        ("rk38, adjoint", "rfr"),
        *(
            pytest.param(name, modes, marks=pytest.mark.slow)
            for name in SETTINGS
            for modes in ("ffff", "rffr", "rrfr")
        ),
    ],
)
@pytest.mark.thinned
def test_nested_modes(name, modes):
    ours = partial(decay, **SETTINGS[name])
    ts, *others = decay_arguments()
    if name.startswith("steps") and len(modes) > 3:  # An inner output lies on a quartic in time.
        ts = ts[::2]
    assert_derivatives(ours, decay_exactly, (ts, *others), modes, 1e-5)


def test_an_inner_time_has_a_fifth_derivative_under_auto():
    def middle(t):
        ts = torch.stack([0 * t, t, 1 + 0 * t])
        return solve_ivp(lambda _, y: -y, ts, double([1.0]), derivatives="auto")[1, 0]

    for _ in range(5):
        middle = torch.func.grad(middle)
    assert middle(double(0.4)).item() == pytest.approx(-math.exp(-0.4), 1e-5)


@pytest.mark.parametrize("options", [{}, {"method": "euler"}, {"method": "rk4", "adjoint": True}])
def test_pytorchs_checks(options):
    pytorch_agrees(partial(decay, **options), *decay_arguments())


@pytest.mark.parametrize("name", ["rk45", "steps", "steps, adjoint", "rk38, adjoint"])
def test_transforms(name):
    ts, y0, k = decay_arguments()
    starts, rates = double([[1.0, 0.2, 0.3], [0.5, 0.6, 0.9]]), double([0.1, 1.0, 0.5])
    grids, everything = torch.stack([ts, ts.flip(0)]), (0, 1, 2)
    for transform, arguments in [
        (lambda f: vmap(f, (None, 1, 0)), (ts, starts, rates)),
        (lambda f: vmap(jacrev(f, everything), (None, 1, None)), (ts, starts, k)),
        (lambda f: jacrev(vmap(f, (None, 1, None)), everything), (ts, starts, k)),
        (lambda f: jacrev(vmap(f, (0, None, None)), everything), (grids, y0, k)),
        (lambda f: jacfwd(vmap(f, (None, None, 0)), everything), (ts, y0, rates)),
        (lambda f: hessian(lambda *given: f(*given).sum(), everything), (ts, y0, k)),
    ]:
        ours = transform(partial(decay, **SETTINGS[name]))(*arguments)
        assert_close(ours, transform(decay_exactly)(*arguments), rtol=0, atol=1e-6)


@pytest.mark.parametrize("adjoint", [False, True])
def test_second_derivative_of_fast_growth(adjoint):
    def growth(a):
        return solve_ivp(lambda t, y: a * 3 * y, [0, 1], double(4.0), adjoint=adjoint, rtol=1e-10)[
            1
        ]

    _, slope, curvature = (t.item() for t in repeated_gradients(growth, 2.0, 2))
    assert (slope, curvature) == pytest.approx((12 * math.exp(6), 36 * math.exp(6)), 1e-9)


# A state of 50 numbers takes the adjoint's steps one at a time; a small one, many at once.
ROUTES = [(jacfwd, 1, False), (jacrev, 1, False), (jacrev, 1, True), (jacrev, 50, True)]


@pytest.mark.parametrize("method", ["rk45", "rk23"])
@pytest.mark.parametrize(("transform", "size", "adjoint"), ROUTES)
def test_a_state_at_rest_has_moving_derivatives(method, transform, size, adjoint):
    options = {"method": method, "adjoint": adjoint, "rtol": 1e-4, "atol": 1e-6}

    def last(y0):
        return solve_ivp(lambda t, y: -y, [0, 50], y0.expand(size), **options)[1, 0]

    assert transform(last)(double(0.0)).abs() < 3e-6


@pytest.mark.parametrize(("transform", "size", "adjoint"), ROUTES)
@pytest.mark.parametrize("scale", [1, 1e-20])
def test_derivatives_faster_than_the_value(transform, size, adjoint, scale):
    def last(p):
        def f(t, y):
            return -y + scale * p * torch.sin(40 * t)

        y0 = torch.zeros(size, dtype=torch.float64)
        return solve_ivp(f, [0, 1], y0, adjoint=adjoint, rtol=1e-6, atol=1e-9 * scale)[1, 0]

    expected = scale * (math.sin(40) - 40 * math.cos(40) + 40 / math.e) / 1601
    assert transform(last)(double(0.0)).item() == pytest.approx(expected, 1e-5, 0)


@pytest.mark.parametrize("modes", ["ff", "fr", "rf", "rr"])
def test_only_the_second_derivative_is_fast(modes):
    def last(p):
        return solve_ivp(lambda t, y: p + p * p * torch.cos(30 * t), [0, 1], 0 * p, rtol=1e-6)[1]

    assert_derivatives(last, lambda p: p + p * p * math.sin(30) / 30, [double(0.0)], modes, 1e-6)


def test_the_size_of_the_loss_does_not_matter():
    def last(p):
        return 1e-30 * solve_ivp(lambda t, y: p * torch.cos(30 * t), [0, 2], 0 * p)[1]

    assert grad(last)(double(0.0)).item() == pytest.approx(1e-30 * math.sin(60) / 30, 1e-5, 0)


@pytest.mark.parametrize("adjoint", [False, True])
@pytest.mark.parametrize("size", [10, 50])
def test_the_heat_equation_is_never_run_backwards(adjoint, size):
    band = torch.ones(size - 1, dtype=torch.float64)
    matrix = 121 * (band.diag(1) + band.diag(-1) - 2 * torch.eye(size))
    y0, rate = torch.rand(size, dtype=torch.float64).requires_grad_(), double(1.0).requires_grad_()
    ours = solve_ivp(lambda t, y: rate * (matrix @ y), [0, 0.3], y0, adjoint=adjoint)[1]
    exact = torch.linalg.matrix_exp(0.3 * rate * matrix) @ y0
    weights = torch.randn_like(y0)
    gradients = (torch.autograd.grad(y, (y0, rate), weights) for y in (ours, exact))
    assert_close(*gradients, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("method", ["rk45", "rk23", "tsit5", "stiff"])
@pytest.mark.parametrize("direction", [1, -1])
def test_dense_output_against_scipy(method, direction):
    def pendulum(m, t, y):
        return [y[1], -m.sin(y[0]) + 0.3 * m.cos(t)]

    ts = direction * torch.linspace(1, 5, 301, dtype=torch.float64)
    options = {"method": "DOP853", "rtol": 1e-12, "atol": 1e-12, "t_eval": ts.numpy()}
    exact = scipy.integrate.solve_ivp(partial(pendulum, np), ts[[0, -1]], [1.0, 0.0], **options)
    ours = solve_ivp(partial(pendulum, torch), ts, [double(1.0), double(0.0)], method=method)
    assert_close(torch.stack(ours), torch.from_numpy(exact.y), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("method", "order"),
    [("euler", 1), ("midpoint", 2), ("heun2", 2), ("heun3", 3), ("rk4", 4), ("rk38", 4)],
)
def test_fixed_methods_have_their_order(method, order):
    arguments = double([0.0, 1.0]), double([1.0]), double(2.0)
    coarse, fine = (
        (decay(*arguments, method=method, max_step=step) - decay_exactly(*arguments)).abs().max()
        for step in (1 / 40, 1 / 80)
    )
    assert math.log2(coarse / fine) == pytest.approx(order, abs=0.15)


@pytest.mark.parametrize("method", ["rk45", "tsit5", "stiff"])
def test_adaptive_methods_have_order_five(method):
    def error(step):  # This tolerance accepts any step, and one iteration solves a linear one.
        ts = double([0, 4])
        found = solve_ivp(
            lambda t, y: t.cos() - y, ts, double(0.5), method=method, max_step=step, atol=1e6
        )
        return (found[1] - (ts[1].cos() + ts[1].sin()) / 2).abs()

    assert math.log2(error(1 / 8) / error(1 / 16)) > 4.7


@pytest.mark.parametrize("name", ["rk45", "stiff", "steps", "rk38, adjoint"])
def test_a_complex_tuple_running_backwards(name):
    def ours(ts, z, x):
        def f(t, y):
            return 1j * x * y[0], y[0].abs().square().expand(2, 1)

        return solve_ivp(f, ts, (z, x.expand(2, 1)), **SETTINGS[name])

    def exactly(ts, z, x):
        elapsed = ts - ts[0]
        return z * torch.exp(1j * x * elapsed), (x + z.abs() ** 2 * elapsed).view(3, 1, 1).expand(
            3, 2, 1
        )

    arguments = double([0.5, 0.3, 0.2]), torch.tensor(1 + 0.5j, dtype=torch.complex128), double(0.7)
    for modes in ("", "f", "rr"):
        assert_derivatives(ours, exactly, arguments, modes, 1e-6)


@pytest.mark.parametrize("name", SETTINGS)
def test_single_precision(name):
    arguments = [tensor.float() for tensor in decay_arguments()]
    assert_derivatives(partial(decay, **SETTINGS[name]), decay_exactly, arguments, "rr", 1e-4)


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("ts", [[0.4], [0.4, 0.4], [0.4, 0.4, 0.5, 0.5]])
def test_few_and_repeated_times(name, ts):
    arguments = double(ts), *decay_arguments()[1:]
    for modes in ("r", "f"):
        assert_derivatives(partial(decay, **SETTINGS[name]), decay_exactly, arguments, modes, 1e-6)


@pytest.mark.parametrize("method", ["rk45", "euler"])
def test_checkpoints_grow_as_the_square_root_of_the_steps(method):
    y0 = torch.ones(2000, dtype=torch.float64, requires_grad=True)

    def solve(steps, adjoint):
        options = {"method": method, "max_step": 1 / steps, "adjoint": adjoint}
        return solve_ivp(lambda t, y: y.sin(), [0, 1], y0, **options)[1].sum()

    def saved_states(steps, adjoint):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: sizes.append(tensor.nbytes) or tensor, lambda tensor: tensor
        ):
            solve(steps, adjoint)
        return sum(sizes) / y0.nbytes

    assert saved_states(400, False) >= 400
    assert saved_states(400, True) <= 2 * math.sqrt(400)
    few, many = (peak_bytes(lambda n=n: solve(n, True).backward()) for n in (9, 81))
    assert many <= math.sqrt(81 / 9) * few
    assert many < peak_bytes(lambda: solve(81, False).backward()) / 2


def time_reached(raised):
    return float(re.search(r"stopped at t = (\S+)", str(raised.value))[1])


@pytest.mark.parametrize("name", SETTINGS)
def test_a_blow_up_raises_with_its_time(name):
    options = SETTINGS[name] | ({"rtol": 1e-3} if name == "rk23" else {})
    with pytest.raises(ConvergenceError, match="blows up") as raised:
        solve_ivp(lambda t, y: y * y, torch.arange(4) * 0.99, double(1.0), **options)
    assert time_reached(raised) == pytest.approx(1, abs=0.011)


def test_an_overflow_raises():
    with pytest.raises(ConvergenceError, match="infinity") as raised:
        solve_ivp(lambda t, y: 100 * y, [0, 2], torch.tensor(1e30), maxiter=200)
    assert 0.1 < time_reached(raised) < math.log(3.4e8) / 100


def test_a_stiff_problem_raises_early():
    with pytest.raises(ConvergenceError, match=r"needs .* more steps.*stiff") as raised:
        solve_ivp(lambda t, y: 1e7 * (t.cos() - y), [0, 10], double(1.0), method="rk23", rtol=1e-3)
    assert 0 < time_reached(raised) < 0.01


@pytest.mark.parametrize("transform", [jacfwd, jacrev])
def test_a_derivative_that_is_too_stiff_raises(transform):
    with pytest.raises(ConvergenceError, match=r"in a derivative.*maxiter"):
        transform(lambda y0: solve_ivp(lambda t, y: -1e6 * y, [0, 1], y0, maxiter=30)[1])(
            double(0.0)
        )


def test_a_warning_leaves_the_times_reached_usable():
    y0 = double(1.0).requires_grad_()
    with pytest.warns(ConvergenceWarning, match="stopped at t = 1"):
        ys = solve_ivp(lambda t, y: y * y, [0, 0.5, 2], y0, on_failure="warn")
    assert ys[2].isnan()
    assert_close(
        torch.autograd.grad(ys[1], y0, retain_graph=True)[0], double(4.0), rtol=1e-6, atol=0
    )
    with pytest.warns(ConvergenceWarning, match="in a derivative"):
        assert torch.autograd.grad(ys[2], y0)[0].isnan()


def test_a_failure_spoils_only_its_own_entry_of_a_batch():
    def last(y0):
        return solve_ivp(lambda t, y: y * y, [0, 2], y0, rtol=1e-3, on_failure="warn")[1]

    with pytest.warns(ConvergenceWarning):
        ys = vmap(last)(double([0.25, 1.0]))
    assert_close(ys, double([0.5, math.nan]), equal_nan=True, rtol=1e-4, atol=0)


def test_an_empty_state():
    assert solve_ivp(lambda t, y: y, [0, 1, 2], torch.ones(0, 2)).shape == (3, 0, 2)


ONE = torch.ones(1)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((None, [0, 1], ONE), {}, TypeError, "fcn must be callable"),
        ((torch.mul, 3.0, ONE), {}, TypeError, "ts must be a tensor"),
        ((torch.mul, torch.ones(2, 2), ONE), {}, ValueError, r"ts must have shape.*\(2, 2\)"),
        ((torch.mul, [0, 2, 1], ONE), {}, ValueError, "increasing or decreasing"),
        ((torch.mul, [0, math.inf], ONE), {"method": "rk4"}, ValueError, "ts must be finite"),
        ((torch.mul, [0, 1], 1.0), {}, TypeError, "y0 must be a tensor or a tuple"),
        ((torch.mul, [0, 1], ONE.long()), {}, TypeError, "y0 must have dtype"),
        ((torch.mul, [0, 1], ONE * math.nan), {}, ValueError, "y0 must be finite"),
        ((lambda t, y: t, [0, 1], ONE), {}, ValueError, r"shape of y0, \(1,\), got \(\)"),
        ((lambda t, y: 1j * y, [0, 1], ONE), {}, TypeError, "dtype of y0"),
        ((lambda t, y: y[0], [0, 1], (ONE, ONE)), {}, TypeError, "form of y0"),
        ((torch.mul, [0, 1], ONE), {"method": "bdf"}, ValueError, "method must be one of"),
        ((torch.mul, [0, 1], ONE), {"method": "rk4", "rtol": 0.1}, TypeError, "no option 'rtol'"),
        ((torch.mul, [0, 1], ONE), {"rtol": 1e-12}, ValueError, "rounding error"),
        ((torch.mul, [0, 1], ONE), {"max_step": 0}, ValueError, "max_step must be a positive"),
        ((torch.mul, [0, 1], ONE), {"method": "rk4", "max_step": 1e-30}, ValueError, "maxiter"),
    ],
)
def test_bad_arguments(arguments, options, error, message):
    with pytest.raises(error, match=f"solve_ivp: .*{message}"):
        solve_ivp(*arguments, **options)
