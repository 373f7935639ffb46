"""Comparing a function on CUDA, inside the block, with one in float64 on the CPU, outside it."""

import pytest
import torch
from torch.autograd import forward_ad

import nthgrad
from nthgrad._core.private.census import Census
from tests.foreign.chains import WAYS, direction

needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
CHAINS = ["b", "d", "r", "f", "ba", "da", "bd", "bf", "ff", "fr", "baa", "rfr", "db"]


def numbers(*shape, like):
    """Return constants that are the same on every device, and exact in every dtype."""
    generator = torch.Generator().manual_seed(sum(shape))
    return (torch.randint(-16, 17, shape, generator=generator) / 16).to(like)


def _dual_through_plain_backward(function, x, block):
    """Only the forward pass is inside the block, and the backward records nothing."""
    x = x.clone().requires_grad_()
    with forward_ad.dual_level():
        with block():
            y = function(forward_ad.make_dual(x, direction(x)))
        return forward_ad.unpack_dual(torch.autograd.grad(y, x, direction(x))[0]).tangent


def _mixed(function):
    """`function` makes all its tensors from one vector. Mix its results into another."""

    def mixed(x):
        results = function(x)
        results = results if isinstance(results, tuple | list) else [results]
        flat = torch.cat([result.flatten().to(x.dtype) for result in results])
        return (x + numbers(len(x), len(flat), like=x) @ flat / len(flat) ** 0.5).tanh()

    return mixed


def derivative(function, chain, x, block):
    current = _mixed(function)
    torch.manual_seed(0)
    if chain == "db":
        return _dual_through_plain_backward(current, x, block)
    for way in reversed(chain):
        current = WAYS[way](current)
    with block():
        return current(x)


def by_autograd_alone(function, chain, x):
    """Forward mode is the transpose of reverse mode, which needs no more of PyTorch."""

    def forward(inner):
        def tangent(x):
            seed = torch.zeros_like(x).requires_grad_()
            x = x if x.requires_grad else x.clone().requires_grad_()
            (pulled,) = torch.autograd.grad(inner(x), x, seed, create_graph=True)
            return torch.autograd.grad(pulled, seed, direction(x), create_graph=True)[0]

        return tangent

    current = _mixed(function)
    torch.manual_seed(0)
    for way in reversed(chain):
        current = forward(current) if way in "df" else WAYS["a"](current)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        return current(x)


def assert_like_the_cpu(function, size, plain=None, dtype=torch.float64, chains=CHAINS):
    """A fault shows in the leading digits, so half of `dtype`'s must agree."""
    x = numbers(size, like=torch.ones((), dtype=torch.float64))
    start = x.to("cuda", torch.promote_types(dtype, torch.float32))
    for chain in chains:
        got = derivative(function, chain, start, nthgrad.any_order)
        expected = by_autograd_alone(plain or function, chain, x)
        assert got.is_cuda
        error = (got.cpu() - expected).norm() / expected.norm()
        assert error < torch.finfo(dtype).eps ** 0.5, f"{chain}: off by {error:.2g}"


def operators_of(run):
    with Census() as census:
        run()
    return {name.partition(".")[0] for name in census.names}
