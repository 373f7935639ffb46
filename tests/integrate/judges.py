"""Comparing derivatives that are right only to a tolerance."""

import torch
from torch.testing import assert_close

from tests.derivatives import nested


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def assert_derivatives(function, reference, arguments, modes, tolerance):
    pairs = zip(
        nested(function, arguments, modes), nested(reference, arguments, modes), strict=True
    )
    for got, expected in pairs:
        assert_close(got, expected, rtol=0, atol=tolerance * max(1, expected.abs().max().item()))


def repeated_gradients(function, at, order):
    """Return the value and its derivatives by plain autograd, for one real argument."""
    x = double(at).requires_grad_()
    results = [function(x)]
    for _ in range(order):
        results += torch.autograd.grad(results[-1], x, create_graph=True)
    return results


def derivative(function, at, order=1):
    x = double(at).requires_grad_()
    y = function(x)
    for _ in range(order):
        (y,) = torch.autograd.grad(y, x, create_graph=True)
    return y.item()


def pytorch_agrees(function, *arguments):
    leaves = [argument.clone().requires_grad_() for argument in arguments]
    options = {"check_batched_grad": True, "fast_mode": True}
    forward = {"check_forward_ad": True, "check_batched_forward_grad": True}
    assert torch.autograd.gradcheck(function, leaves, **options, **forward)
    assert torch.autograd.gradgradcheck(function, leaves, check_fwd_over_rev=True, **options)
