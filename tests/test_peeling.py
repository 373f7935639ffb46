"""The kernels' own way through `torch.func` treats the modes as PyTorch's operators do."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jvp, vjp, vmap
from torch.testing import assert_close

import nthgrad
from nthgrad._core import batching


def ours(x):
    return nthgrad.bias_act(x, act="tanh")


def quietly(function):
    return torch.no_grad()(function)


def slope(function):
    return grad(lambda x: (function(x) * x).sum())


def tangent(function):
    return lambda x: jvp(function, (x,), (x.cos(),))[1]


def pulled_later(function):
    return lambda x: vjp(lambda x: function(x) * x, x)[1](x.sin())[0]


def of_a_captured_tensor(function):
    return lambda x: slope(lambda y: function(x) + y)(torch.ones_like(x))


WAYS = [quietly, slope, tangent, vmap, pulled_later, of_a_captured_tensor]


@pytest.mark.parametrize("outer", WAYS)
@pytest.mark.parametrize("middle", WAYS)
def test_any_three_transforms_and_the_graph_around_them(outer, middle):
    x = torch.linspace(-1, 2, 16, dtype=torch.float64).view(2, 2, 2, 2).requires_grad_()
    for inner in WAYS:
        got, expected = (outer(middle(inner(function)))(x) for function in (ours, torch.tanh))
        assert_close(got, expected)
        slopes = (torch.autograd.grad((y + x).sum(), x) for y in (got, expected))
        assert_close(*slopes)


def test_an_error_leaves_the_transforms_as_they_were(monkeypatch):
    def after_an_error(x):
        with pytest.raises(ZeroDivisionError):
            ours(x)
        return x.sin()

    monkeypatch.setattr(batching, "run", lambda *_: 1 / 0)
    x = torch.tensor([[0.0], [1.0]])
    assert_close(vmap(slope(after_an_error))(x), x.sin() + x * x.cos())


def test_attention_under_vmap_with_a_row_that_sees_nothing():
    x, seen = torch.randn(3, 1, 2, 5, 4, dtype=torch.float64), torch.ones(5, 5).tril(-1).bool()

    def plain(x):
        return (x @ x.mT / 2).where(seen, -math.inf)[..., 1:, :].softmax(-1) @ x

    for way in vmap, lambda f: vmap(slope(f)), tangent:
        got = way(lambda x: nthgrad.scaled_dot_product_attention(x, x, x, seen))(x)
        assert_close(got, way(lambda x: F.pad(plain(x), (0, 0, 1, 0)))(x))
