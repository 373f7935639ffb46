"""Solvers follow their tensors to a device, and a block's choices hold on its thread."""

import threading

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nthgrad
from nthgrad import integrate, interpolate, linalg, optimize
from nthgrad._core import backends
from nthgrad.compat import torchdiffeq
from nthgrad.compat.xitorch import integrate as xitorch_integrate
from tests.gpu.devices import needs_gpu

pytestmark = needs_gpu


def _event(a):
    return integrate.solve_event(
        lambda t, y: -a * y, 0, a.new_ones(()), lambda t, y: y - 0.5, t_max=9
    ).t


def _adapted(odeint, **options):
    def run(a):
        times = torch.tensor([0, 0.5], dtype=a.dtype)  # The original moves these to the state.
        return odeint(lambda t, y: -a * y, a.new_ones(()), times, **options)[-1]

    return run


def _adapted_event(a):
    start, state = torch.zeros((), dtype=a.dtype), a.new_ones(())
    return torchdiffeq.odeint_event(
        lambda t, y: -a * y, state, start, event_fn=lambda t, y: y - 0.5
    )[0]


def _root(function, a):
    return optimize.rootfinder(function, a.new_ones(()))


def _eigenvalue(a):
    operator = linalg.LinearOperator.m(torch.stack([a, a + 1, a + 2]).square().diag(), True)
    return linalg.symeig(operator, 1)[0][0]


LOG_2 = torch.tensor(2, dtype=torch.float64).log().item()
# Each captures `a`, and gets what else it can as plain numbers. Beside it is its closed form.
PROBLEMS = {
    "quad": (lambda a: integrate.quad(lambda x: (a * x).cos(), 0, 1), lambda a: a.sin() / a),
    "quad to infinity": (
        lambda a: integrate.quad(lambda x: (-a * x).exp(), 0, torch.inf),
        torch.reciprocal,
    ),
    "quad of a network": (
        lambda a: integrate.quad(
            lambda x: torch.nn.functional.linear(x[None], a.view(1, 1)).exp(), 0, 1
        )[0],
        lambda a: a.expm1() / a,
    ),
    "quad over a jump": (
        lambda a: integrate.quad(lambda x: a * x * (x < a), 0, 2, points=[0.1]),
        lambda a: a**3 / 2,
    ),
    "quad with a limit on the CPU": (
        lambda a: integrate.quad(lambda x: a * x, 0, a.cpu()),
        lambda a: a**3 / 2,
    ),
    "solve_ivp": (
        lambda a: integrate.solve_ivp(lambda t, y: -a * y * (t < a), [0, 1], a.new_ones(()))[-1],
        lambda a: (-a * a).exp(),
    ),
    "a stiff ODE": (
        lambda a: integrate.solve_ivp(
            lambda t, y: -a * y, [0, 0.1], a.new_ones(()), method="stiff"
        )[-1],
        lambda a: (-a / 10).exp(),
    ),
    "solve_event": (_event, lambda a: LOG_2 / a),
    "rootfinder": (lambda a: _root(lambda y: y * y - a, a), torch.sqrt),
    "a root of a root": (
        lambda a: _root(lambda y: _root(lambda z: z**3 - y**6, a) - a, a),
        torch.sqrt,
    ),
    "minimize within bounds": (
        lambda a: optimize.minimize(lambda y: y.exp() - a * y, a.new_zeros(()), bounds=(-3, 3)),
        torch.log,
    ),
    "least_squares": (
        lambda a: optimize.least_squares(lambda y: torch.stack([y - a * a, y]), a.new_ones(())),
        lambda a: a * a / 2,
    ),
    "symeig": (_eigenvalue, torch.square),
    "Interp1D": (
        lambda a: interpolate.Interp1D(
            torch.stack([0 * a, a]), torch.stack([a, 0 * a + 1]), method="linear"
        )(0.5),
        lambda a: a + (1 - a) / (2 * a),
    ),
    "odeint": (_adapted(torchdiffeq.odeint), lambda a: (-a / 2).exp()),
    "odeint_adjoint": (
        lambda a: _adapted(torchdiffeq.odeint_adjoint, adjoint_params=(a,))(a),
        lambda a: (-a / 2).exp(),
    ),
    "odeint on a grid": (
        _adapted(torchdiffeq.odeint, method="rk4", options={"step_size": 0.05}),
        lambda a: (-a / 2).exp(),
    ),
    "odeint with jumps": (
        _adapted(
            torchdiffeq.odeint,
            options={"jump_t": torch.tensor([0.2]), "step_t": torch.tensor([0.3])},
        ),
        lambda a: (-a / 2).exp(),
    ),
    "odeint_event": (_adapted_event, lambda a: LOG_2 / a),
    "xitorch's quad": (
        lambda a: xitorch_integrate.quad(lambda x, a: (a * x).cos(), 0.0, 1.0, params=(a,)),
        lambda a: a.sin() / a,
    ),
}


def to_order_two(function, device):
    a = torch.tensor(0.7, dtype=torch.float64, device=device, requires_grad=True)
    value = function(a).reshape(())
    (slope,) = torch.autograd.grad(value, a, create_graph=True)
    return value, slope, *torch.autograd.grad(slope, a)


@pytest.mark.filterwarnings("ignore:odeint. t is moved")
@pytest.mark.parametrize("name", PROBLEMS)
def test_a_solver_follows_its_tensors(name):
    device = torch.device("cuda", torch.cuda.device_count() - 1)  # Perhaps not the current one.
    got, expected = (to_order_two(function, device) for function in PROBLEMS[name])
    assert_close(got, expected, rtol=1e-5, atol=0)


def _on_gpu(a):
    return torch.ones(2, dtype=a.dtype, device="cuda")


def _fall(a):
    return integrate.solve_event(lambda t, y: -a * y, 0, _on_gpu(a), lambda t, y: y[0] - a, t_max=9)


def _solution(a):
    ones = _on_gpu(a)
    operator = linalg.LinearOperator.from_function(lambda x: a * ones * x, (2, 2), dtype=a.dtype)
    return linalg.solve(operator, ones[:, None])[0]


# PyTorch lets a number on the CPU meet any tensor. Here `a` is one, and the rest is on the GPU.
MIXED = {
    "quad": (
        lambda a: integrate.quad(lambda x: (a * x * _on_gpu(a)).cos() * (x < a), 0, 1)[0],
        lambda a: (a * a).sin() / a,
    ),
    "solve_ivp": (
        lambda a: integrate.solve_ivp(lambda t, y: -a * y * (t < a), [0, 1], _on_gpu(a))[-1, 0],
        lambda a: (-a * a).exp(),
    ),
    "solve_ivp to that time": (
        lambda a: integrate.solve_ivp(lambda t, y: -y, torch.stack([0 * a, a]), _on_gpu(a))[-1, 0],
        lambda a: (-a).exp(),
    ),
    "a stiff ODE": (
        lambda a: integrate.solve_ivp(lambda t, y: -a * y, [0, 0.1], _on_gpu(a), method="stiff")[
            -1, 0
        ],
        lambda a: (-a / 10).exp(),
    ),
    "solve_event": (lambda a: _fall(a).t, lambda a: -a.log() / a),
    "rootfinder": (lambda a: optimize.rootfinder(lambda y: y * y - a, _on_gpu(a))[0], torch.sqrt),
    "a bound": (
        lambda a: optimize.minimize(lambda y: y.square().sum(), _on_gpu(a), bounds=(a * a, 3))[0],
        torch.square,
    ),
    "an operator that declares no device": (_solution, torch.reciprocal),
}


@pytest.mark.parametrize("name", MIXED)
def test_a_captured_number_may_lie_on_the_cpu(name):
    got, expected = (to_order_two(function, "cpu") for function in MIXED[name])
    assert_close(got, expected, rtol=1e-5, atol=0, check_device=False)


def test_an_operator_that_comes_back_to_the_cpu_stays_there():
    scale = torch.tensor([2.0, 4.0], device="cuda")
    operator = linalg.LinearOperator.from_function(lambda x: (scale * x.cuda()).cpu(), (2, 2))
    assert_close(linalg.solve(operator, torch.ones(2, 1))[:, 0], torch.tensor([0.5, 0.25]))


def test_an_integral_on_the_cpu_of_a_network_on_the_gpu():
    def integral(a):
        return integrate.quad(lambda x: (a * x.cuda()).exp().cpu(), 0, 1)

    got, expected = (to_order_two(f, "cuda") for f in (integral, lambda a: a.expm1() / a))
    assert_close(got, expected, check_device=False)


def _checkpointed(is_reentrant):
    return lambda function, a: checkpoint(function, a, use_reentrant=is_reentrant)


@pytest.mark.parametrize(
    "run",
    [
        _checkpointed(False),
        _checkpointed(True),
        lambda function, a: _root(lambda y: function(y) - a, a),
        lambda function, a: integrate.quad(lambda x: function(a * x), 0, 1),
        lambda function, a: integrate.solve_ivp(lambda t, y: function(y), [0, 0.1], a)[-1],
    ],
    ids=["checkpoint", "reentrant checkpoint", "root", "quad", "ODE"],
)
@pytest.mark.parametrize("is_inside", [False, True])
def test_the_back_end_holds_on_autograds_thread(run, is_inside):
    seen, a = set(), torch.ones((), device="cuda", requires_grad=True)

    def function(x):
        seen.add((threading.current_thread() is threading.main_thread(), backends.choice.name))
        return x.sinh()

    with nthgrad.backend("portable"):
        result = run(function, a)
        if is_inside:
            result.backward()
    if not is_inside:
        result.backward()
    assert seen == {(True, "portable"), (False, "portable")}


def test_a_function_needs_no_random_state_while_a_graph_is_captured(monkeypatch):
    from tests.foreign.zoo import sine

    x = torch.ones((), device="cuda", requires_grad=True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.delattr(torch.cuda, "get_rng_state")
    with nthgrad.any_order():
        sine(x).backward()
    assert_close(x.grad, x.cos())
