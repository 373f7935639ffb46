import math

import mpmath
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import functional_call, grad, hessian, vmap
from torch.testing import assert_close

from nthgrad.copula import Copula, DiracPhi, MixExpPhi, PhiInv
from nthgrad.optimize import minimize
from tests.copula.families import FAMILIES, Clayton, Frank, Gumbel, exact_mixture, points
from tests.derivatives import assert_same_derivatives, sequences

DOUBLE = torch.float64
QUICK = [*sequences(2), "frr"]
SLOW = [pytest.param(modes, marks=pytest.mark.slow) for modes in sequences(4)]


@pytest.fixture
def double_by_default():
    torch.set_default_dtype(DOUBLE)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("modes", [*QUICK, *SLOW])
def test_nested_modes_match_a_closed_form(modes):
    family = FAMILIES[modes.count("f") % 3]
    assert_same_derivatives(
        lambda y, theta: Copula(lambda t: family.phi(t, theta)).log_pdf(y),
        family.log_pdf,
        (points(2, 2), torch.tensor(1.7, dtype=DOUBLE)),
        modes,
    )


@pytest.mark.parametrize("modes", ["rrrr", "ffff"])
def test_the_inverse_to_order_four_in_its_argument_and_parameters(modes):
    start, direction = [0.3, -1.6, -0.2, 2.3, 13.8], [0.1, 0.5, -0.3, 0.7, -0.4]
    inverse = PhiInv(MixExpPhi().double())

    def along(s):
        z = torch.tensor(start, dtype=DOUBLE) + s * torch.tensor(direction, dtype=DOUBLE)
        return functional_call(inverse, {"phi.mix": z[1:3], "phi.slope": z[3:]}, z[0])

    def exact(s):
        y, *logs = (a + s * b for a, b in zip(start, direction, strict=True))
        return exact_mixture(map(mpmath.exp, logs[:2]), map(mpmath.exp, logs[2:]))[1](y)

    for mode in modes:
        along = grad(along) if mode == "r" else tangent_of(along)
    with mpmath.workdps(20):
        expected = float(mpmath.diff(exact, 0, 4))
    assert along(torch.zeros((), dtype=DOUBLE)).item() == pytest.approx(expected, rel=1e-10, abs=0)


def tangent_of(function):
    return lambda s: torch.func.jvp(function, (s,), (torch.ones_like(s),))[1]


@pytest.mark.usefixtures("double_by_default")
def test_pytorchs_checks_with_the_default_rates_and_tiny_steps():
    phi = MixExpPhi()
    y = torch.tensor([[0.1, 0.2, 0.3], [0.2, 0.3, 0.4], [0.99, 0.99, 0.99]], requires_grad=True)
    for check in (gradcheck, gradgradcheck):
        assert check(phi, torch.tensor([0.1, 0.4, 1.0], requires_grad=True), eps=1e-9)
        assert check(
            PhiInv(phi), torch.tensor([0.1, 0.2, 0.25, 0.7], requires_grad=True), eps=1e-10
        )
        assert check(lambda y: Copula(phi)(y, mode="pdf"), y, eps=1e-8, atol=1e-6, rtol=1e-2)


def test_pytorchs_checks_in_a_networks_parameters():
    copula = Copula(DiracPhi(2, [2, 2]).double())
    names, parameters = zip(*copula.named_parameters(), strict=True)

    def call(y, flat):
        parts = flat.split([p.numel() for p in parameters])
        given = {n: t.view_as(p) for n, t, p in zip(names, parts, parameters, strict=True)}
        return functional_call(copula, given, (y, "pdf"))

    flat = torch.cat([p.detach().flatten() for p in parameters])
    leaves = [points(2, 3).requires_grad_(), flat.requires_grad_()]
    options = {"check_batched_grad": True, "fast_mode": True}
    assert gradcheck(call, leaves, check_forward_ad=True, **options)
    assert gradgradcheck(call, leaves, check_fwd_over_rev=True, **options)
    assert all(a is b for a, b in zip(parameters, copula.parameters(), strict=True))


@pytest.mark.parametrize("given", [[], [2, 0]])
def test_pytorchs_checks_of_conditionals(given):
    def call(y, theta):
        return Copula(lambda t: Gumbel.phi(t, theta)).cond_cdf(y, given)

    leaves = [points(2, 3).requires_grad_(), torch.tensor(1.7, dtype=DOUBLE, requires_grad=True)]
    assert gradcheck(call, leaves, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(call, leaves, fast_mode=True)


def test_vmap_and_hessians_over_points_and_parameters():
    def ours(y, theta):
        return functional_call(Copula(Frank(1.0)), {"phi.theta": theta}, (y, "log_pdf"))

    y, theta = points(3, 4), torch.tensor([0.5, 3.0], dtype=DOUBLE)
    for transform in (lambda f: f, lambda f: hessian(f, (0, 1))):
        got, expected = (
            vmap(vmap(transform(f), (0, None)), (None, 0))(y, theta) for f in (ours, Frank.log_pdf)
        )
        assert_close(got, expected)


def test_it_runs_without_gradients_and_inside_a_solver():
    y = Copula(Clayton(2.0)).sample(3, 30)
    fits = [
        minimize(lambda a, f=f: -f(y, a).mean(), torch.tensor(1.5, dtype=DOUBLE))
        for f in (lambda y, a: Copula(lambda t: Clayton.phi(t, a)).log_pdf(y), Clayton.log_pdf)
    ]
    assert_close(*fits)
    phi = Gumbel(2.0)
    for mode in (torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")):
        with mode():
            assert_close(Copula(phi).log_pdf(y), phi.log_pdf(y, phi.theta))
    assert not Copula(lambda t: 1 / (1 + t)).pdf(y).requires_grad


class Decay(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t):
        ctx.save_for_backward(result := (-t).exp())
        return result

    @staticmethod
    def backward(ctx, cotangent):
        return -cotangent * ctx.saved_tensors[0]


def test_a_generator_that_taylor_mode_cannot_follow_is_still_right():
    theta = torch.tensor(2.0, dtype=DOUBLE, requires_grad=True)
    copula, y = Copula(lambda t: Decay.apply(t.log1p() / theta)), points(2, 13).requires_grad_()
    got, expected = copula.log_pdf(y[:, :3]).sum(), Clayton.log_pdf(y[:, :3], theta).sum()
    assert_close(*([total, *torch.autograd.grad(total, (y, theta))] for total in (got, expected)))
    with pytest.warns(UserWarning, match="exponential"):
        assert_close(copula.log_pdf(y[:, :6]), Clayton.log_pdf(y[:, :6], theta))
    with pytest.raises(NotImplementedError, match="log_derivative"):
        copula.log_pdf(y)


def test_a_generators_own_log_derivative_is_used():
    class Direct(Clayton):
        def log_derivative(self, t, order):
            a = 1 / self.theta
            return (a + order).lgamma() - a.lgamma() - (a + order) * t.log1p()

    class Changed(Direct):
        def forward(self, t):
            return Frank.phi(t, self.theta)

    phi, y = Direct(2.0), points(200)
    assert_close(Copula(phi).log_pdf(y), phi.log_pdf(y, phi.theta))
    assert_close(Copula(Changed(2.0)).log_pdf(y[:2]), Frank.log_pdf(y[:2], phi.theta))


def test_a_float32_generator_that_refuses_float64():
    rates, weights = torch.tensor([10, 1e6]), torch.tensor([0.2, 0.8])
    copula, y = Copula(lambda t: (-t[:, None] * rates).exp() @ weights), points(20, 3).float()
    assert_close(copula.log_pdf(y), Copula(MixExpPhi()).log_pdf(y), rtol=1e-4, atol=1e-4)
    assert copula.phi_inv(torch.tensor([1.0, 0.0])).tolist() == [0, math.inf]
