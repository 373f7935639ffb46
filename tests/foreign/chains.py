"""Derivatives of a function from a vector to a vector, by each of PyTorch's ways to take them."""

import itertools

import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import nthgrad

POINT = torch.tensor([0.7, -0.4, 1.3], dtype=torch.float64)


def direction(x):
    return torch.arange(1, 1 + len(x), dtype=x.dtype, device=x.device).cos()


def by_autograd(function):
    def derivative(x):
        x = x if x.requires_grad else x.clone().requires_grad_()
        return torch.autograd.grad(function(x), x, direction(x), create_graph=True)[0]

    return derivative


def by_backward(function):
    def derivative(x):
        function(x := x.clone().requires_grad_()).backward(direction(x))
        return x.grad

    return derivative


def by_duals(function):
    def derivative(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, direction(x)))).tangent

    return derivative


WAYS = {
    "r": lambda f: lambda x: torch.func.vjp(f, x)[1](direction(x))[0],
    "f": lambda f: lambda x: torch.func.jvp(f, (x,), (direction(x),))[1],
    "v": lambda f: lambda x: torch.func.vmap(f)(torch.stack([x, 2 * x])).sum(0),
    "j": lambda f: lambda x: torch.func.jacrev(f)(x).square().sum(0),
    "J": lambda f: lambda x: torch.func.jacfwd(f)(x).square().sum(0),
    "a": by_autograd,
    "b": by_backward,
    "d": by_duals,
}
# Outermost first.
FUNCTIONAL = ["".join(c) for n in (1, 2, 3) for c in itertools.product("rf", repeat=n)]
PLAIN = ["b", "d", "ba", "baa", "bd", "da", "bf", "br", "bda"]
BATCHED = ["v", "vr", "rv", "vf", "fv", "bv", "Jj", "jJ", "bvr"]


def derivative(function, chain, x=POINT):
    """The function sits beside a skip connection, which hides a lost term from autograd."""
    current = lambda x: (x + function(x)) ** 3  # noqa: E731
    for way in reversed(chain):
        current = WAYS[way](current)
    return current(x)


def assert_chains(function, plain, chains, **options):
    """Compare `function` inside the block with `plain` outside it."""
    for chain in chains:
        with nthgrad.any_order(**options):
            got = derivative(function, chain)
        message = f"{chain}: {{}}".format
        assert_close(got, derivative(plain, chain), rtol=1e-11, atol=1e-11, msg=message)
