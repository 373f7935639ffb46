"""Calls as other projects' test suites make them, judged by PyTorch's finite differences."""

import pytest
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck

import nthgrad
from nthgrad import check
from nthgrad.compat import mmcv1, mmcv2, xitorch
from tests.check.test_subjects import Wrapper
from tests.compat.test_xitorch import check_twice, leaf

COARSE = {"eps": 1e-4, "atol": 1e-3}


@pytest.mark.parametrize("upfirdn2d", [mmcv1.upfirdn2d, nthgrad.upfirdn2d])
def test_upsampling_with_positional_arguments(upfirdn2d):
    taps = torch.tensor([1.0, 3.0, 3.0, 1.0], dtype=torch.float64)
    arguments = (leaf(1, 2, 3, 3), taps.outer(taps) / 16, 2, 1, (2, 1))
    assert gradcheck(upfirdn2d, arguments, **COARSE)
    assert gradgradcheck(upfirdn2d, arguments, **COARSE)


@pytest.mark.parametrize("mmcv", [mmcv1, mmcv2])
def test_the_fused_activation_layer(mmcv):
    layer, x = mmcv.FusedBiasLeakyReLU(2).double(), leaf(2, 2, 2, 2, plus=-0.5)
    assert gradcheck(layer, x, **COARSE)
    assert gradgradcheck(layer, x, **COARSE)


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_convolutions(name):
    convolve, x, weight = getattr(mmcv1, name), leaf(1, 3, 4, 4), leaf(3, 3, 3, 3)
    assert convolve(x, weight, None, 1, 1).shape == x.shape
    check_twice(lambda x, w: convolve(x, weight=w, padding=1, stride=1), x, weight, fast_mode=True)


def test_jacobians_of_a_torch_module():
    def products(u, weight, x, y):
        layer = nn.Bilinear(3, 3, 3, bias=False)
        del layer.weight
        layer.weight = weight
        return [p(u) for J in xitorch.grad.jac(layer.forward, (x, y)) for p in (J.mv, J.rmv)]

    check_twice(
        lambda *a: tuple(products(*a)), leaf(3), leaf(3, 3, 3), leaf(3), leaf(3), fast_mode=True
    )


@pytest.mark.parametrize("judge", [torch.autograd, check])
@pytest.mark.parametrize("is_right", [True, False])
def test_a_function_that_returns_one_tensor_twice(judge, is_right):
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return (3 * x,) * 2

        @staticmethod
        def backward(ctx, first, second):
            return (3 if is_right else 2) * (first + second)

    def total(x):
        return sum(Twice.apply(x)).sin()

    assert judge.gradcheck(total, [leaf(3, 2)], eps=1e-6, raise_exception=False) == is_right
    assert not is_right or judge.gradgradcheck(total, [leaf(3, 2)])


@pytest.mark.parametrize("name", ["gradcheck", "gradgradcheck"])
def test_our_gradcheck_takes_tensor_likes(name):
    assert getattr(check, name)(torch.mul, (Wrapper(leaf()), Wrapper(leaf())))
