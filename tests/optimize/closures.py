"""What the tests of solvers' functions share."""

import torch
from torch.func import grad, vmap
from torch.testing import assert_close

from tests.derivatives import assert_same_derivatives, sequences

DOUBLE = torch.float64

ONES = torch.ones(2, dtype=DOUBLE)

A = torch.tensor([2.0, 3.0], dtype=DOUBLE)


def plain_derivatives(function, order=3):
    a = A.clone().requires_grad_()
    results = [function(a)]
    for _ in range(order):
        results += torch.autograd.grad(results[-1].square().sum(), a, create_graph=True)
    return results


def assert_is(function, reference):
    assert_close(plain_derivatives(function), plain_derivatives(reference))
    for modes in sequences(2):
        assert_same_derivatives(function, reference, [A], modes)
    batch = torch.stack([A, A + 1])
    assert_close(*(vmap(grad(lambda a, f=f: f(a).sum()))(batch) for f in (function, reference)))


class OldProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        ctx.save_for_forward(x, y)
        return x * y

    @staticmethod
    def backward(ctx, cotangent):
        x, y = ctx.saved_tensors
        return cotangent * y, cotangent * x

    @staticmethod
    def jvp(ctx, dx, dy):
        x, y = ctx.saved_tensors
        return dx * y + dy * x


class OnceProduct(OldProduct):
    backward = staticmethod(torch.autograd.function.once_differentiable(OldProduct.backward))
