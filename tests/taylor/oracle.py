"""Derivatives by nested `autograd.grad`, one element of the result at a time."""

import functools

import torch
from torch.testing import assert_close

import nthgrad


def nested(function, x, *monomials):
    x = x if x.requires_grad else x.clone().requires_grad_()

    @functools.cache
    def gradients(monomial):
        y = derivative(monomial)
        columns = y.reshape(*x.shape[:-1], -1).unbind(-1)
        found = [_gradient(column.sum(), x) for column in columns]
        return torch.stack(found, -2).reshape(*y.shape, x.shape[-1])

    @functools.cache
    def derivative(monomial):
        return gradients(monomial[:-1])[..., monomial[-1]] if monomial else function(x.clone())

    with nthgrad.any_order():
        return [derivative(monomial) for monomial in monomials]


def _gradient(total, x):
    if not total.requires_grad:
        return torch.zeros_like(x)
    return torch.autograd.grad(total, x, create_graph=True, materialize_grads=True)[0]


def nested_laplacian(function, x):
    axes = range(x.shape[-1])
    value, *rest = nested(function, x, (), *((a,) for a in axes), *((a, a) for a in axes))
    return value, torch.stack(rest[: len(axes)], -1), sum(rest[len(axes) :])


def assert_trains_alike(got, expected, weights, rtol=1e-9):
    """Compare results, and the weights' gradients of a loss on them."""

    def with_gradients(results):
        loss = sum(result.sin().sum() for result in results)
        if not (weights and loss.requires_grad):
            return [*results, *map(torch.zeros_like, weights)]
        return [*results, *torch.autograd.grad(loss, weights, materialize_grads=True)]

    for ours, theirs in zip(with_gradients(got), with_gradients(expected), strict=True):
        scale = max(theirs.abs().max().item(), 1) if theirs.numel() else 1
        assert_close(ours, theirs, rtol=rtol, atol=rtol * scale)


def assert_right(function, x, weights=(), order=3, rtol=1e-9):
    """Check the Laplacian, whose algebra has a wide part, and mixed partials up to `order`."""
    weights, monomials = [*weights], [(0, *[x.shape[-1] - 1] * (order - 1)), (0,)]
    for ours, theirs in (
        (nthgrad.laplacian, nested_laplacian),
        (lambda *given: nthgrad.partials(*given, *monomials), lambda *g: nested(*g, *monomials)),
    ):
        torch.manual_seed(1)
        got = ours(function, x)
        torch.manual_seed(1)
        assert_trains_alike(got, theirs(function, x), weights, rtol)
