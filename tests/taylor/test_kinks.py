"""Points at which `abs` meets zero, in functions that are smooth there and in some that are not."""

import mpmath
import pytest
import torch
from torch.func import vmap
from torch.testing import assert_close

import nthgrad

POINT = torch.tensor([0, 0, 0.4], dtype=torch.float64)
WAY = torch.tensor([1, -2, 0.7], dtype=torch.float64)


def softplus(x):
    return x.exp().log1p()


def huber(x):
    inner = (size := x.abs()).clamp(max=1)
    return inner * inner / 2 + size - inner


def smooth_softplus(x):
    return mpmath.log1p(mpmath.exp(x))


# A function with kinks, and the same without.
SMOOTH = {
    "cos": (lambda x: x.abs().cos(), mpmath.cos),
    "Huber": (huber, lambda x: x * x / 2),
    "softplus": (lambda x: x.relu() + softplus(-x.abs()), smooth_softplus),
    "clamp": (lambda x: softplus(-x.abs()) + (-x).clamp(min=0), lambda x: smooth_softplus(-x)),
    "logaddexp": (
        lambda x: torch.maximum(x, -2 * x) + softplus(-(3 * x).abs()),
        lambda x: mpmath.log(mpmath.exp(x) + mpmath.exp(-2 * x)),
    ),
    "mean": (lambda x: torch.maximum(x, -2 * x) - (-3 * x).abs() / 2, lambda x: -x / 2),
    "signed": (lambda x: x.sign() * x.abs().tanh(), mpmath.tanh),
    "in place": (lambda x: x.clone().abs_().cosh(), mpmath.cosh),
}


@pytest.mark.parametrize("name", SMOOTH)
@pytest.mark.parametrize(
    ("order", "centre", "dtype"),
    [(1, 0, torch.float64), (4, 0, torch.float64), (2, 3, torch.float32)],
)
def test_kinks_that_cancel(name, order, centre, dtype):
    kinked, smooth = SMOOTH[name]
    x, way = (POINT + centre).to(dtype), WAY.to(dtype)
    found = nthgrad.taylor(lambda x: (kinked(x - centre) + 0.4).sin(), x, way, order)
    expected = [
        [
            *map(
                float,
                mpmath.diffs(lambda t, x=x, v=v: mpmath.sin(smooth(x + t * v) + 0.4), 0, order),
            )
        ]
        for x, v in zip(POINT.tolist(), WAY.tolist(), strict=True)
    ]
    assert_close(torch.stack([*found]), torch.tensor(expected, dtype=dtype).T)


def test_a_matern_kernel_at_no_distance():
    def kernel(x):
        distance = (x - 0.4).abs()
        return (1 + distance) * (-distance).exp()

    found = vmap(lambda x: nthgrad.laplacian(kernel, x).laplacian)(POINT.view(3, 1, 1))
    distance = (POINT - 0.4).abs()
    assert_close(found.flatten(), (distance - 1) * (-distance).exp())


def test_training_on_such_a_gradient():
    shift = POINT.new_zeros((), requires_grad=True)
    found = nthgrad.laplacian(lambda x: (x + shift).abs().cos(), POINT[:, None])
    assert_close(torch.autograd.grad(found.gradient.sum(), shift)[0], -POINT.cos().sum())


@pytest.mark.parametrize(
    "function",
    [
        torch.abs,
        lambda x: (-x.abs()).exp(),
        lambda x: x * x.abs(),
        lambda x: x.abs() ** 2 + x.relu(),
        lambda x: x * x * x.abs().where(x != 0, 1).log(),
    ],
)
def test_a_true_kink_keeps_pytorchs_convention(function):
    x = POINT.clone().requires_grad_()
    with nthgrad.any_order():
        (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad((slope + 0 * x).sum(), x)
    found = nthgrad.taylor(function, POINT, torch.ones_like(POINT), 2)
    assert_close([found[1], found[2]], [slope, curvature])


def test_the_function_is_still_called_once():
    draws = []

    def function(x):
        draws.append(torch.rand_like(POINT))
        return draws[-1] * x.abs().cos()

    curvature = nthgrad.taylor(function, POINT, torch.ones_like(POINT), 2)[2]
    (draw,) = draws
    assert_close(curvature, -draw * POINT.cos())
