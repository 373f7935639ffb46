"""Three families: each generator as a user would write it, and its closed forms."""

import math

import mpmath
import torch
from torch import nn


class Family(nn.Module):
    def __init__(self, theta, dtype=torch.float64):
        super().__init__()
        self.theta = nn.Parameter(torch.tensor(theta, dtype=dtype))

    def forward(self, t):
        return self.phi(t, self.theta)


class Clayton(Family):
    @staticmethod
    def phi(t, theta):
        return (1 + t) ** (-1 / theta)

    @staticmethod
    def cdf(y, theta):
        return ((y**-theta - 1).sum(-1) + 1) ** (-1 / theta)

    @staticmethod
    def log_pdf(y, theta):
        d = y.shape[-1]
        logs = (1 + theta * torch.arange(d, dtype=y.dtype)).log().sum()
        total = (y**-theta - 1).sum(-1) + 1
        return logs - (1 + theta) * y.log().sum(-1) - (d + 1 / theta) * total.log()


class Frank(Family):
    @staticmethod
    def phi(t, theta):
        return -torch.log1p(torch.exp(-t) * torch.expm1(-theta)) / theta

    @staticmethod
    def cdf(y, theta):
        product = (-theta * y).expm1().prod(-1) / (-theta).expm1() ** (y.shape[-1] - 1)
        return -product.log1p() / theta

    @staticmethod
    def log_pdf(y, theta):
        """The polylogarithm of order 1 − d, by Eulerian numbers."""
        n = y.shape[-1] - 1
        factors = -(-theta * y).expm1()
        z = factors.log().sum(-1).exp() / (-(-theta).expm1()) ** n
        eulerian = [
            sum((-1) ** j * math.comb(n + 1, j) * (k + 1 - j) ** n for j in range(k + 1))
            for k in range(n)
        ]
        polylog = sum(a * z ** (k + 1) for k, a in enumerate(eulerian)) / (1 - z) ** (n + 1)
        return (polylog / theta).log() + (theta.log() - theta * y - factors.log()).sum(-1)


class Gumbel(Family):
    @staticmethod
    def phi(t, theta):
        return torch.exp(-(t ** (1 / theta)))

    @staticmethod
    def cdf(y, theta):
        return torch.exp(-(((-y.log()) ** theta).sum(-1) ** (1 / theta)))

    @staticmethod
    def log_pdf(y, theta):
        """(−1)ᵈ φ⁽ᵈ⁾(t) = φ(t) t⁻ᵈ Σ aₖ xᵏ with x = t^(1/θ), and a recurrence gives the aₖ."""
        d, depths = y.shape[-1], -y.log()
        total = (depths**theta).sum(-1)
        x, a = total ** (1 / theta), [1]
        for n in range(d):
            a = [(n - k / theta) * p + q / theta for k, (p, q) in enumerate(zip([*a, 0], [0, *a]))]  # noqa: B905
        joint = sum(c * x**k for k, c in enumerate(a)).log() - x - d * total.log()
        return joint + (theta.log() + (theta - 1) * depths.log() + depths).sum(-1)


FAMILIES = [Clayton, Frank, Gumbel]


def points(*shape):
    return 0.02 + 0.96 * torch.rand(shape, dtype=torch.float64)


def exact_mixture(weights, rates):
    """Return (−1)ᵏ φ⁽ᵏ⁾ and φ⁻¹ in mpmath."""
    pairs = [(mpmath.mpf(w), mpmath.mpf(r)) for w, r in zip(weights, rates, strict=True)]

    def moment(t, order=0):
        return sum(w * r**order * mpmath.exp(-r * t) for w, r in pairs) / sum(w for w, _ in pairs)

    def inverse(y):
        t = mpmath.mpf(0)
        for _ in range(60):  # Newton's method on the convex log φ rises to the root.
            t += mpmath.log(moment(t) / y) * moment(t) / moment(t, 1)
        return t

    return moment, inverse
