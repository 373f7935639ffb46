"""Every rule of Taylor mode, against nested autograd."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from nthgrad.copula._series import Series

A = torch.tensor([[0.3, -0.8], [1.1, 0.4]], dtype=torch.float64)
V = torch.tensor([0.7, 1.9], dtype=torch.float64)
NAMES = "exp expm1 log log1p square sqrt rsqrt reciprocal sinh cosh tanh atan erf erfc sigmoid abs"


def accumulated(t):
    total = torch.zeros_like(t)
    total += t.exp()
    total *= t
    return total


FUNCTIONS = {
    **{name: lambda t, name=name: getattr(torch, name)(t * t + t) for name in NAMES.split()},
    "numbers": lambda t: (2 - t) / (3 + t) * 2**t - 1 / t + t**3 + t**-1.5 + (t - 4) ** -2,
    "tensors": lambda t: (V - t) * (V / t) + V**t + t**V + V * t / V + t**t + (V + t),
    "products": lambda t: A @ t.exp() + t @ A + torch.outer(t, t).mv(t) + F.linear(t * t, A, V),
    "shapes": lambda t: (t[:, None].expand(t.numel(), 2) * A).exp().t().sum(dim=1).view(t.size()),
    "broadcasts": lambda t: (t + A).exp().mean(0) + torch.sum(t.unsqueeze(-1) * t, -1),
    "joins": lambda t: torch.stack([t, V, t.exp()], 1).logsumexp(1) * torch.cat([t[1:], V[:1]]),
    "branches": lambda t: (
        torch.where(t > 1, t**4, 2.0) + t.clamp(min=1).exp() + t.log().where(t < V, t)
    ),
    "softplus": lambda t: F.softplus(t - 1) + torch.special.expm1(-t) + abs(1 - t) ** 5,
    "in place": accumulated,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_terms_are_derivatives(name):
    t, direction = torch.tensor([[0.6, 1.3], [0.5, -0.7]], dtype=torch.float64)
    series = FUNCTIONS[name](Series([t, direction], 4))
    s = torch.zeros((), dtype=torch.float64, requires_grad=True)
    derivative = FUNCTIONS[name](t + s * direction) @ V + 0 * s.exp()
    for k in range(5):
        assert_close(series.term(k) @ V * math.factorial(k), derivative, rtol=1e-11, atol=1e-11)
        (derivative,) = torch.autograd.grad(derivative, s, create_graph=True)


@pytest.mark.parametrize(
    "function",
    [
        torch.lgamma,
        lambda t: t.detach(),
        lambda t: torch.add(t, t, alpha=2),
        lambda t: V.clone().mul_(t),
    ],
)
def test_what_has_no_rule_raises(function):
    with pytest.raises((TypeError, AttributeError)):
        function(Series([V, V], 2))
