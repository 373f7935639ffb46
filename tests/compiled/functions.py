"""Functions of a vector of three numbers in (−1, 1), with every operator that kernels know."""

import torch
import torch.nn.functional as F

from nthgrad.interpolate import Interp1D

_MATRIX = torch.tensor([[0.3, -1, 2], [1.5, 0.2, -0.4], [0, 0.7, 1]], dtype=torch.float64)
_KNOTS = torch.tensor([-0.4, 0.3])
_SPLINE = Interp1D(torch.linspace(-1, 2, 6), torch.linspace(0, 5, 6).sin(), extrap="mirror")
_ORDER = torch.tensor([2, 0, 0])


def _written(x):
    out = x.new_zeros(3)
    out[0], out[1:] = x[2] * x[1], x[:2]
    out[1] -= 3 * x[0]
    out.view(3, 1)[2].mul_(x[2])
    out[2:].exp_()
    return out


def _filled(x):
    out = torch.empty_like(x).fill_(2.5)
    out[_ORDER[:2]] = x[:2] ** 2
    return out.index_add_(0, _ORDER, x, alpha=2)


def _names(module, words):
    return {name: getattr(module, name) for name in words.split()}


SMOOTH = {
    **_names(torch, "exp expm1 exp2 log1p sin cos tan sinh cosh tanh asin acos atan asinh atanh"),
    **_names(torch, "erf erfc sigmoid neg square deg2rad rad2deg"),
    **_names(F, "softplus gelu silu mish tanhshrink"),
    **{
        name: lambda x, f=f: f(x + 2.5)
        for name, f in _names(torch, "log log2 log10 sqrt rsqrt reciprocal acosh").items()
    },
    "numbers": lambda x: (2 - x) / 3 + 1.5 / (x + 2) - torch.add(x, x.flip(0), alpha=0.5),
    "powers": lambda x: x**3 + (x + 2) ** -2 + (x + 2) ** 1.5 + (x + 2) ** 0.3 + 2**x + x**0,
    "tensor powers": lambda x: (x + 2) ** x.roll(1) + (x + 2) ** 0.5,
    "fused": lambda x: torch.addcmul(x, x, x.flip(0), value=2).addcdiv(x, x + 2).lerp(x, 0.3),
    "tanh gelu": lambda x: F.gelu(x, approximate="tanh") + F.softplus(x, 2, 30),
    "matrices": lambda x: _MATRIX.to(x) @ x + x @ x + (x[:, None] @ x[None]).diagonal(),
    "linear": lambda x: F.linear(x[None], x.outer(x), x)[0] + torch.addmv(x, x.diag(), x, beta=2),
    "einsum": lambda x: torch.einsum("i,ij,j->j", x, _MATRIX.to(x), x),
    "cross": lambda x: torch.linalg.cross(x, x.roll(1) ** 2),
    "sums": lambda x: (
        x.cumsum(0) * x.mean() + x.sum(-1, keepdim=True) + x.prod() + x.outer(x).trace()
    ),
    "norm": lambda x: x / (x + 2).norm() + torch.hypot(x, x.flip(0) + 2),
    "softmax": lambda x: x.softmax(0) + x.log_softmax(-1) + x.logsumexp(0) + x.logaddexp(-x),
    "masked softmax": lambda x: torch.cat([x[:1] - 1e9, x]).softmax(0)[1:],
    "indices": lambda x: (
        x[_ORDER] * x[[1, 2, 0]] + x.gather(0, _ORDER) + x[torch.tensor([False, True, False])]
    ),
    "padding": lambda x: (
        F.pad(x, (1, 1), value=2.0).diff()[1:] + x.repeat(2)[::2] + x.outer(x).tril().sum(0)
    ),
    "pieces": lambda x: torch.hstack([*reversed(x.unbind())]) + torch.cat(x.split(2)[::-1]),
    "writes": _written,
    "fills": _filled,
    "makers": lambda x: (
        x * torch.ones_like(x) + x.new_full((3,), 2.0) * torch.arange(3) + x.new_zeros(())
    ),
}
PIECEWISE = {
    **{
        name: lambda x, f=f: f(3 * x) * x
        for name, f in (
            _names(torch, "abs sign sgn floor ceil trunc round frac relu")
            | _names(F, "elu selu celu leaky_relu hardtanh hardshrink softshrink")
            | _names(F, "hardswish hardsigmoid relu6 softsign")
        ).items()
    },
    "clamps": lambda x: x.clamp(-0.3, 0.4) + x.clamp(min=x.flip(0) / 2) + x.clamp_max(0.1),
    "extremes": lambda x: x.maximum(x * x) + torch.min(x, -x) + x.amax() * x.min(),
    "remainders": lambda x: (
        x % 0.7
        + x.fmod(0.6)
        + x.div(0.4, rounding_mode="floor")
        + x.div(0.3, rounding_mode="trunc")
    ),
    "integers": lambda x: (3 * x).long() * 2 + x,
    "masks": lambda x: x * ((x > 0.1) & ~(x >= 0.6) | (x < -0.5)) + x.masked_fill(x <= 0, 2),
    "sum of masks": lambda x: x * ((x > 0) + (x > -0.5)) + (x > 0).sum() + (x != 0.25),
    "where": lambda x: torch.where(x > 0, x.abs().sqrt(), 0.3) + torch.where(x < 0.2, 1, 2),
    "single": lambda x: x + (x > 0).float() * 0.1,
    "threshold": lambda x: F.threshold(x, 0.2, -0.3),
    "tables": lambda x: _MATRIX.to(x)[(x + 1.5).long() - 2, ...].sum(0) + x[(x[0] + 1).long()] * x,
    "search": lambda x: (
        x.gather(0, torch.searchsorted(_KNOTS.to(x), x))
        * torch.bucketize(x, _KNOTS.to(x), right=True)
    ),
    "spline": lambda x: _SPLINE(3 * x) + x.isfinite(),
    "atan2": lambda x: torch.atan2(x, x.roll(1)),
    "norm 1": lambda x: x * x.norm(1) + F.normalize(x, dim=0),
}
