"""Functions that are smooth, but written with kinks, at points exactly on those."""

import gc
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nthgrad
from tests.catalogue.lines import ROUTES, derivative

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

POINT = torch.tensor([0, 0, 0, 0.4], dtype=torch.float64)
WAY = torch.tensor([1, -2, 0.7, 0.3], dtype=torch.float64)
ZEROS = torch.zeros_like(POINT)


def softplus(x):
    return x.exp().log1p()


def cross_entropy(x):
    return x.clamp(min=0) - 0.3 * x + softplus(-x.abs())


def huber(x):
    inner = (size := x.abs()).clamp(max=1)
    return inner * inner / 2 + size - inner


# A function with kinks, and the same without. The first kink's slope is that of one side.
ONE_SIDED = {
    "two relus": (lambda x: x.relu() - (-x).relu(), lambda x: x),
    "in place": (lambda x: (-x).relu_() - x.relu(), lambda x: -x),
    "two clamps": (lambda x: x.clamp(0, 1) + x.clamp_max(0), lambda x: x),
    "leaky": (lambda x: F.leaky_relu(x, 0.2) - F.leaky_relu(-x, 0.2), lambda x: 1.2 * x),
    "hardtanh": (lambda x: F.relu6(x) + F.hardtanh(x, -3, 0), lambda x: x),
    "cross-entropy": (cross_entropy, lambda x: softplus(x) - 0.3 * x),
    "reshaped": (lambda x: x.relu() + softplus(-x.view(2, 2).abs()).flatten(), softplus),
    "Binomial": (
        lambda x: torch.distributions.Binomial(5, logits=x).log_prob(ZEROS + 1),
        lambda x: x - 5 * softplus(x) + math.log(5),
    ),
}
SYMMETRIC = {
    "cos": (lambda x: x.abs().cos(), torch.cos),
    "logcosh": (lambda x: x.abs() + softplus(-2 * x.abs()), lambda x: (2 * x.cosh()).log()),
    "Huber": (huber, lambda x: x * x / 2),
    "abs first": (lambda x: softplus(-x.abs()) + x.relu(), softplus),
    "maximum": (lambda x: torch.max(ZEROS, -x) + softplus(-x.abs()), lambda x: softplus(-x)),
}
PAIRS = ONE_SIDED | SYMMETRIC


def line(function):
    return lambda t: (function(POINT + WAY * t + WAY.cos() * t * t) * WAY.exp()).sum().sin()


@pytest.mark.parametrize("name", PAIRS)
def test_kinks_that_cancel(name):
    kinked, smooth = map(line, PAIRS[name])
    t = POINT.new_zeros(())
    expected = nthgrad.taylor(smooth, t, t + 1, 4)
    assert_close(nthgrad.taylor(kinked, t, t + 1, 4), expected)
    assert_close(nthgrad.taylor(kinked, t, t + 1, 1), expected[:2])
    for way, chain in ROUTES:
        if name in ONE_SIDED or way == "func" or len({*chain}) == 1:
            found = derivative(kinked, way, chain)
            assert found == pytest.approx(expected[len(chain)].item()), (way, chain)


def by_autograd(function, **options):
    return lambda x: torch.autograd.functional.hessian(function, x, **options)


HESSIANS = {
    "autograd": by_autograd,
    "vectorized": lambda f: by_autograd(f, vectorize=True),
    "checkpoint": lambda f: by_autograd(lambda x: checkpoint(f, x, use_reentrant=False)),
    "func": torch.func.hessian,
    "vmap outside": lambda f: lambda x: torch.vmap(torch.func.hessian(f))(x.expand(2, 4))[1],
    "vmap inside": lambda f: torch.func.hessian(lambda x: torch.vmap(f)(x).sum()),
    "compiled": lambda f: torch.compile(torch.func.hessian(f), backend="aot_eager", fullgraph=True),
}


@pytest.mark.parametrize("name", HESSIANS)
@pytest.mark.parametrize("function", [cross_entropy, SYMMETRIC["abs first"][0]])
def test_the_hessian_at_logits_of_zero(name, function):
    with nthgrad.any_order():
        found = HESSIANS[name](lambda x: function(x).sum())(POINT)
    assert_close(found, (POINT.sigmoid() * (-POINT).sigmoid()).diag())


def test_a_compiled_training_step():
    x = POINT.clone().requires_grad_()
    with nthgrad.any_order():
        torch.compile(cross_entropy, backend="aot_eager", fullgraph=True)(x).sum().backward()
    assert_close(x.grad, POINT.sigmoid() - 0.3)


def test_a_graph_that_is_recorded_inside_keeps_its_gradient():
    def loss(x):
        return cross_entropy(x).sum() + F.layer_norm(x, (4,), eps=1)[3]

    x, centred = POINT.clone().requires_grad_(), POINT - 0.1
    with nthgrad.any_order():
        make_fx(loss)(x)(x).backward()
    of_norm = (torch.eye(4)[3] - 0.25) / 1.03**0.5 - 0.3 * centred / 4 / 1.03**1.5
    assert_close(x.grad, POINT.sigmoid() - 0.3 + of_norm, rtol=1e-6, atol=0)


def test_training_on_taylor_modes_gradient():
    shift = POINT.new_zeros((), requires_grad=True)
    found = nthgrad.laplacian(lambda x: (x + shift).abs().cos(), POINT[:, None])
    assert_close(torch.autograd.grad(found.gradient.sum(), shift)[0], -POINT.cos().sum())


LONE = {
    "relu": torch.relu,
    "abs": torch.abs,
    "log1p of abs": lambda x: x.abs().log1p(),
    "clamp": lambda x: x.clamp(min=0),
    "maximum": lambda x: x.maximum(ZEROS),
    "different places": lambda x: x.relu() + (-x).clamp(min=-0.4),
    "different elements": lambda x: torch.cat([x[:2].relu(), x[2:].abs()]),
}


@pytest.mark.parametrize("name", LONE)
def test_a_lone_kink_keeps_pytorchs_slope(name):
    function, t = line(LONE[name]), POINT.new_zeros(())
    expected = derivative(function, "autograd", "r", block=torch.enable_grad)
    found = [derivative(function, *route) for route in ROUTES if len(route[1]) == 1]
    found += [nthgrad.taylor(function, t, t + 1, order)[1].item() for order in (1, 2)]
    with nthgrad.any_order():
        found.append(torch.autograd.functional.jacobian(function, t, create_graph=True).item())
        found.append(torch.autograd.functional.jvp(function, t)[1].item())
        found.append(torch.func.jvp(torch.func.grad(function), (t,), (t + 1,))[0].item())
    assert found == pytest.approx([expected] * len(found))


@pytest.mark.parametrize("is_leaf", [True, False])
def test_a_kink_follows_only_those_in_the_same_loss(is_leaf):
    x = ZEROS.clone().requires_grad_()
    x = x if is_leaf else x * 1
    with nthgrad.any_order():
        losses = [f(x).sum() for f in (torch.relu, torch.abs, cross_entropy, torch.abs)]
    found = [torch.autograd.grad(loss, x)[0][0].item() for loss in losses]
    assert found == pytest.approx([0, 0, 0.2, 0])


def test_an_infinite_cotangent_off_the_kink_stays_masked():
    x = torch.tensor([-1.0, 0, 4], requires_grad=True)
    with nthgrad.any_order():
        y = x.abs() + x.relu()
    (found,) = torch.autograd.grad(y, x, torch.tensor([math.inf, 1, 1]))
    assert found.tolist() == [-math.inf, 0.5, 2]


def test_nothing_keeps_a_tensor_alive():
    leaf = ZEROS.clone().requires_grad_()
    gc.disable()
    try:
        with nthgrad.any_order():
            x = leaf * 2
            y = x.relu() + cross_entropy(-x) + cross_entropy(leaf)
        references = [*map(weakref.ref, (x, y))]
        del x, y
        assert [each() for each in references] == [None, None]
    finally:
        gc.enable()
    torch.utils.swap_tensors(leaf, torch.ones(2))
