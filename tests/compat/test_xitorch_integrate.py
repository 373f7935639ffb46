import inspect
import math

import pytest
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from xitorch import integrate as original

from nthgrad.compat.xitorch import EditableModule, integrate
from tests.integrate.judges import double


def parameter(*values):
    return nn.Parameter(double(values))


class Held(EditableModule):
    """`formula(*arguments, *tensors)`, with the tensors as attributes."""

    def __init__(self, formula, *tensors):
        self.formula, self.tensors = formula, tensors

    def forward(self, *arguments):
        return self.formula(*arguments, *self.tensors)

    def getparamnames(self, methodname, prefix=""):
        return [f"{prefix}tensors[{index}]" for index in range(len(self.tensors))]


class Registered(nn.Module):
    def __init__(self, formula, first, second=None):
        super().__init__()
        self.formula, self.first, self.second = formula, first, second

    def forward(self, *arguments):
        return self.formula(*arguments, self.first, *([] if self.second is None else [self.second]))


def assert_two_orders(function, *arguments):
    assert gradcheck(function, arguments)
    assert gradgradcheck(function, arguments)


@pytest.mark.parametrize("holder", [Held, Registered])
def test_quad_between_one_element_limits(holder):
    def area(rate, shift, gain, low, high):
        module = holder(
            lambda x, gain, rate, shift: torch.cos(rate * x + shift * gain), rate, shift
        )
        return integrate.quad(module.forward, low, high, params=(gain,), method="leggauss", n=100)

    rate, shift = parameter(0.3, 0.9), parameter(-1.2, 0.4)
    gain, low, high = (double(v).requires_grad_() for v in ([0.5, 1.5], [0.0], [0.5]))
    phase = shift * gain
    expected = ((rate * high + phase).sin() - (rate * low + phase).sin()) / rate
    assert_close(area(rate, shift, gain, low, high), expected)
    assert_two_orders(area, rate, shift, gain, low, high)
    assert gradcheck(area, (rate, shift.detach(), gain, low, high))


@pytest.mark.parametrize("infinity", [math.inf, double(math.inf)])
def test_quad_over_the_real_line(infinity):
    def area(width):
        module = Registered(lambda x, width: torch.exp(-((x / width) ** 2) / 2), width)
        return integrate.quad(
            module.forward, -infinity, infinity, params=[], method="leggauss", n=100
        )

    width = parameter(0.15, 0.4, 1.0, 2.3)
    assert_close(area(width), width * math.sqrt(2 * math.pi))
    assert_two_orders(area, width)


@pytest.mark.parametrize("holder", [Held, Registered])
def test_solve_ivp_in_every_tensor(holder):
    def path(ramp, rate, extra, ts, y0):
        module = holder(lambda t, y, extra, ramp, rate: -(ramp * t + rate + extra) * y, ramp, rate)
        return integrate.solve_ivp(module.forward, ts, y0, params=(extra,), method="rk4")

    ramp, rate = parameter(0.2, 0.7), parameter(-0.6, 1.1)
    extra, y0 = (double(v).requires_grad_() for v in ([0.3, -0.5], [0.9, 0.4]))
    ts = torch.linspace(0, 0.2, 5, dtype=torch.float64, requires_grad=True)
    t = ts[:, None]
    expected = y0 * torch.exp(-(ramp * t / 2 + rate + extra) * t)
    assert_close(path(ramp, rate, extra, ts, y0), expected)
    assert_two_orders(path, ramp, rate, extra, ts, y0)


@pytest.mark.parametrize("name", ["quad", "solve_ivp", "mcquad"])
def test_signatures_are_xitorchs(name):
    ours, theirs = (inspect.signature(getattr(module, name)) for module in (integrate, original))
    assert list(ours.parameters) == list(theirs.parameters)


@pytest.mark.parametrize("limits", [(0, 2), (1, math.inf), (math.inf, -math.inf)])
def test_a_coarse_rule_has_xitorchs_values(limits):
    def f(x):
        return [1 / (2 + x**4), torch.exp(-x * x).expand(2)]

    limits = [double(limit) for limit in limits]
    expected = original.quad(f, *limits, n=5)
    assert_close(integrate.quad(f, *limits, fwd_options={"method": "leggauss", "n": 5}), expected)


@pytest.mark.parametrize("method", [None, "rk23", "rk4", "rk38", "euler"])
def test_methods_have_xitorchs_values(method):
    arguments = lambda t, y: [y[1], -t * y[0]], double([0, 0.5, 1]), [double([1.0]), double([0.0])]
    ours = integrate.solve_ivp(*arguments, fwd_options={"method": method, "atol": 1e-9})
    tolerance = 1e-4 if method in (None, "rk23") else 1e-14
    assert isinstance(ours, tuple)
    assert_close(ours, original.solve_ivp(*arguments, method=method), rtol=0, atol=tolerance)


def test_bck_options_govern_the_derivative():
    def error(**bck_options):
        p = double(0.0).requires_grad_()
        y = integrate.solve_ivp(
            lambda t, y: p * torch.cos(20 * t), double([0, 2]), 0 * p, (), bck_options, rtol=0.1
        )
        return abs(torch.autograd.grad(y[1], p)[0] - math.sin(40) / 20)

    assert error(method="rk45", rtol=1e-10, atol=1e-12) < 1e-10 < error()


@pytest.mark.parametrize(
    "options",
    [
        {"step_size": 2.0},
        {"method": "mhcustom", "custom_step": lambda x, mu: mu + torch.randn_like(x)},
    ],
)
def test_mcquad(options):
    mu, gain = (double(value).requires_grad_() for value in (0.5, 2.0))
    options = {"nsamples": 2000, "nburnout": 20, **options}
    functions = lambda x, gain: gain * x, lambda x, mu: -((x - mu) ** 2) / 2
    mean = integrate.mcquad(*functions, double([0.0]), [gain], [mu], fwd_options=options)
    found = mean[0], *torch.autograd.grad(mean, (mu, gain))
    assert_close(torch.stack(found), double([1.0, 2.0, 0.5]), rtol=0.25, atol=0)


def test_errors_are_xitorchs():
    with pytest.raises(RuntimeError, match="one element"):
        integrate.quad(torch.sin, torch.zeros(2), 1)
    with pytest.raises(RuntimeError, match="method must be one of"):
        integrate.solve_ivp(torch.mul, torch.ones(2), torch.ones(1), method="rk99")
    with pytest.raises(RuntimeError, match="custom_step"):
        integrate.mcquad(torch.sin, torch.cos, torch.ones(1), method="mhcustom")
    with pytest.raises(TypeError, match="no option 'nodes'"):
        integrate.quad(torch.sin, 0, 1, nodes=3)


class TestACallableMethod:
    @staticmethod
    def midpoint(fcn, xl, xu, params, cells):
        width = (xu - xl) / cells
        return width * sum(fcn(xl + (i + 0.5) * width, *params) for i in range(cells))

    def test_gives_quads_value(self):
        a = parameter(3.0)
        pair = integrate.quad(
            lambda x: (a * x**2, x), 0, double(2.0), method=self.midpoint, cells=1
        )
        assert_close(pair, (double([6.0]), double(2.0)))
        assert_close(torch.autograd.grad(pair[0], a)[0], double([8 / 3]))

    def test_gets_a_finite_range(self):
        a = parameter(3.0)
        options = {"method": self.midpoint, "cells": 2}
        result = integrate.quad(lambda x: a / (1 + x * x), 0, math.inf, fwd_options=options)
        assert_close(result, a * math.pi / 2)

    def test_gives_solve_ivps_value(self):
        def one_step(fcn, ts, y0, params):
            return torch.stack([y0, y0 + (ts[1] - ts[0]) * fcn(ts[0], y0, *params)])

        a, start = parameter(0.5), (double([1.0]), double([2.0]))
        _, y = integrate.solve_ivp(
            lambda t, s: (-s[0], a * s[1]), double([0.0, 1.0]), start, method=one_step
        )
        assert_close(y, double([[2.0], [3.0]]))
        assert_close(torch.autograd.grad(y[1], a)[0], 2 * a.exp(), rtol=1e-6, atol=0)

    def test_gives_mcquads_samples(self):
        def lattice(log_p, x0, params):
            x = torch.linspace(-9, 9, 61, dtype=x0.dtype)
            return x, log_p(x, *params).softmax(0)

        def mean_square(mu):
            functions = torch.square, lambda x, mu: -((x - mu) ** 2) / 2
            return integrate.mcquad(*functions, double(0.0), [], [mu], method=lattice)

        mu = double(0.7).requires_grad_()
        assert_close(mean_square(mu), mu**2 + 1)
        assert gradgradcheck(mean_square, mu)
