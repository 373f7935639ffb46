"""A function in a kernel means what it means in PyTorch, or is not compiled."""

import random
from unittest import mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from nthgrad._compiled import choice
from nthgrad.integrate import solve_ivp
from nthgrad.optimize import least_squares, rootfinder
from tests.compiled.functions import PIECEWISE, SMOOTH
from tests.compiled.kernels import compiling, in_kernel, only_kernels  # noqa: F401

FUNCTIONS = SMOOTH | PIECEWISE
GROUPS = [[*FUNCTIONS][start : start + 5] for start in range(0, len(FUNCTIONS), 5)]


@pytest.mark.parametrize("names", GROUPS, ids=", ".join)
@pytest.mark.thinned
def test_values_and_slopes_are_pytorchs(names):
    """The root of (x − p, z − f(x)) has z = f(p)."""
    points, count = (2 * torch.rand(40, 3) - 1).requires_grad_(), len(names)

    def function(x):
        return torch.stack([FUNCTIONS[name](x).double() for name in names])

    def one(p):
        start = torch.cat([p[None], torch.zeros(count, 3) + 99]).detach()
        equations = lambda y: y - torch.cat([p[None], function(y[0]) + 99])  # noqa: E731
        return rootfinder(equations, start, return_status=True)

    found = in_kernel(torch.func.vmap(one)(points))[:, 1:] - 99
    expected = torch.stack([function(p) for p in points])
    assert_close(found, expected, rtol=1e-12, atol=1e-12)
    weights = torch.randn_like(found)
    with only_kernels():
        slopes = [torch.autograd.grad(each, points, weights) for each in (found, expected)]
    # PyTorch rounds the slope of `hardsigmoid` to float32.
    assert_close(*slopes, rtol=0, atol=1e-6 if "hardsigmoid" in names else 1e-11)


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def _without_gradient(y):
    with torch.no_grad():
        return y * 1


def _forgiving(y):
    try:
        return y * float(y)
    except BaseException:
        return y


def _by_autograd(y):
    return torch.func.grad(lambda x: x**3)(y)


def _into_a_buffer(y, buffer=torch.zeros(1, dtype=torch.float64)):  # noqa: B008
    buffer[0] = y
    return buffer[0] * 1


UNSEEN = {
    "item": lambda y: y.new_tensor(y.item()),
    "tolist": lambda y: y.new_tensor(y.tolist()),
    "numpy": lambda y: torch.as_tensor(np.sin(y.detach().numpy())),
    "list": lambda y: torch.tensor([y])[0],
    "branch": lambda y: y if y > 0.5 else 2 * y,
    "detach": lambda y: y.detach(),
    "data": lambda y: y.data,
    "no_grad": _without_gradient,
    "Function": _Reversed.apply,
    "except": _forgiving,
    "transform": _by_autograd,
    "buffer": _into_a_buffer,
    "not linear": lambda y: y[None].scatter(0, torch.tensor([0]), y[None], reduce="multiply")[0],
    "unknown": torch.lgamma,
    "solver": lambda y: rootfinder(lambda z: z - y, torch.ones(())),
    "random": lambda y: y + 0 * torch.rand(()),
    "Python's random": lambda y: y + 1e-30 * random.random(),
    "half": lambda y: y + 0 * y.half(),
}


@pytest.mark.parametrize("name", UNSEEN)
def test_what_a_kernel_cannot_see_goes_to_tensors(name, tmp_path, monkeypatch):
    monkeypatch.setenv("NTHGRAD_DUMP", str(tmp_path))
    function, y0, unfinished = UNSEEN[name], torch.tensor(0.8), []

    def field(t, y):
        unfinished.append(None)
        slope = function(y)
        unfinished.pop()
        return slope

    options = {"method": "euler", "return_status": True}
    states, status = solve_ivp(field, [0, 1], y0, **options)
    assert not status.compiled
    assert not unfinished or name in ("buffer", "transform")  # The tensor path restarts these.
    assert_close(states[1], y0 + function(y0))
    assert "test_what_a_kernel_cannot_see" in (tmp_path / "not-compiled.txt").read_text()


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has dropped it")
@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_torchscript_is_noticed():
    traced = torch.jit.trace(torch.sin, torch.tensor(1.0))
    y, status = rootfinder(lambda y: traced(y) + y - 1, torch.tensor(1.0), return_status=True)
    assert not status.compiled
    assert (y.sin() + y).item() == pytest.approx(1)


def test_a_log_gets_real_tensors():
    log = []

    def field(t, y):
        log.append((t, slope := -2 * y))
        return slope

    for start in (1.0, 3.0):
        log.clear()
        _, status = solve_ivp(field, [0, 1], torch.tensor(start), method="rk4", return_status=True)
        assert not status.compiled
        assert [float(each) for each in log[0]] == [0, -2 * start]
        assert torch.stack([t for t, _ in log]).max() == 1


def test_changed_numbers_and_tensors_need_no_new_kernel():
    def solve(number, whole, tensor):
        def equation(y):
            return whole * y**number - tensor.exp()

        return in_kernel(rootfinder(equation, torch.tensor(1.0), return_status=True)).item()

    assert solve(1.3, 2, torch.tensor(1.0)) == pytest.approx((np.e / 2) ** (1 / 1.3))
    with mock.patch.object(choice, "PATIENCE", np.inf):
        assert solve(2.7, 5, torch.tensor(2.0)) == pytest.approx((np.e**2 / 5) ** (1 / 2.7))


def test_a_derivative_is_that_of_the_function_that_was_solved():
    a, roots = torch.tensor(4.0, requires_grad=True), []
    for scale in (1.0, 4.0):
        roots.append(rootfinder(lambda y: scale * y * y - a, torch.tensor(1.0)))  # noqa: B023
    assert torch.autograd.grad(roots[0], a)[0].item() == pytest.approx(0.25)


def test_a_module_trains():
    network = torch.nn.Sequential(torch.nn.Linear(2, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2))
    y0, weights = torch.ones(2), [*network.parameters()]
    found = in_kernel(
        solve_ivp(lambda t, y: network(y), [0, 1], y0, method="euler", return_status=True)
    )
    with only_kernels():
        gradients = torch.autograd.grad(found[1].square().sum(), weights)
    assert_close(gradients, torch.autograd.grad((y0 + network(y0)).square().sum(), weights))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    a = torch.tensor(4.0, requires_grad=True)
    with mode():
        y = in_kernel(rootfinder(lambda y: y * y - a * 1, torch.tensor(1.0), return_status=True))
    assert y.item() == 2
    assert not y.requires_grad
    y = rootfinder(lambda y: y * y - a * 1, torch.tensor(1.0))
    assert torch.autograd.grad(y, a)[0].item() == 0.25


def test_an_array_that_changes_before_the_derivative():
    array, y0 = np.ones(()), torch.tensor(1.0, requires_grad=True)
    y = solve_ivp(lambda t, y: torch.from_numpy(array) * y, [0, 1], y0)[1]
    array += 1
    assert torch.autograd.grad(y, y0)[0].item() == pytest.approx(np.e)


def test_a_fit_whose_ode_cannot_be_compiled():
    def residual(rate):
        field = lambda t, y: -rate + 0 * y.lgamma()  # noqa: E731
        return solve_ivp(field, [0, 1], torch.tensor(3.0), method="euler")[1] - 1

    rate, status = least_squares(residual, torch.tensor(1.0), return_status=True)
    assert not status.compiled
    assert rate.item() == pytest.approx(2)


def test_a_write_after_a_refusal_changes_nothing_outside():
    outside = torch.ones(2)
    with pytest.raises(RuntimeError, match="overwrites a tensor"):
        rootfinder(lambda y: y.lgamma() - outside.mul_(2), torch.ones(2))
    assert outside.tolist() == [1, 1]
