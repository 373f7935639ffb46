"""Kernels that write to their arguments, or whose faults need unusual inputs.

The search over ranges of inputs was developed against them. Their labels are a model's.
"""

import math

import torch
import torch.nn.functional as F

from tests.check.corpus.entry import raw_memory
from tests.check.corpus.kernel_entry import Kernel, fused, without_tail
from tests.check.corpus.kernels import randn


def lion(variant):
    @torch.no_grad()
    def step(p, g, m):
        later = 0.95 * m.float() + 0.05 * g.float()
        blend = 0.8 * (later if variant == "momentum first" else m.float()) + 0.2 * g.float()
        sign = torch.where(blend > 0, 1, -1) if variant == "sign of zero" else blend.sign()
        p.copy_(p.float() - 0.05 * sign)
        m.copy_(later.where(without_tail(later, 64) != 0, m) if variant == "last tile" else later)

    return step


@torch.no_grad()
def plain_lion(p, g, m):
    p.sub_(m.lerp(g, 0.2).sign(), alpha=0.05)
    m.lerp_(g, 0.05)


def batch_norm(variant):
    def forward(x, running_mean, running_var):
        wide, count = x.float(), len(x)
        mean, variance = wide.mean(0), wide.var(0, correction=0)
        if variant == "one pass":
            variance = (wide.square().mean(0) - mean.square()).clamp(min=0)
        share = 0.9 if variant == "momentum reversed" else 0.1
        running_mean.lerp_(mean, share)
        running_var.lerp_(variance * (1 if variant == "biased" else count / (count - 1)), share)
        scale = (variance + 1e-5).rsqrt()
        return (wide - mean) * scale, x, mean, scale

    def backward(g, x, mean, scale):
        g, unit = g.float(), (x.float() - mean) * scale
        return [scale * (g - g.mean(0) - unit * (g * unit).mean(0))]

    return fused(forward, backward)


def variance(variant):
    def forward(x):
        wide, count = x.float(), x.shape[-1]
        mean = wide.mean(-1, True)
        if variant == "one pass":
            return (wide.square().mean(-1) - mean[..., 0].square()), x, mean
        if variant == "shifted":
            moved = wide - wide[..., :1]
            return moved.square().mean(-1) - moved.mean(-1).square(), x, mean
        total = (wide - mean).square().sum(-1)
        return total / (count - (variant == "n - 1")), x, mean

    def backward(g, x, mean):
        return [2 * g.float()[..., None] * (x.float() - mean) / x.shape[-1]]

    return fused(forward, backward)


def binary_cross_entropy(variant):
    def forward(logits, target):
        x, y = logits.float(), target.float()
        if variant == "from probabilities":
            p = x.sigmoid()
            return -(y * p.log() + (1 - y) * (1 - p).log()), logits, target
        tail = (-x.abs()).exp()
        soft = (1 + tail).log() if variant == "no log1p" else tail.log1p()
        return x.clamp(min=0) - x * y + soft, logits, target

    def backward(g, logits, target):
        x = logits.float()
        p = x.sigmoid()
        if variant == "slopes of the pieces":
            p = (x > 0).float() - x.sign() * (-x.abs()).sigmoid()
        return [g.float() * (p - target.float())]

    return fused(forward, backward)


def max_pool(variant):
    def windows(x):
        fill = 0 if variant == "padded with zeros" else -math.inf
        return F.pad(x.float(), (0, -x.shape[-1] % 8), value=fill).unflatten(-1, (-1, 8))

    def backward(g, x):
        each = windows(x)
        hits = (each == each.amax(-1, True)).float()
        if variant == "shared":
            hits = hits / hits.sum(-1, True)
        elif variant == "last":
            hits = hits * (hits.cumsum(-1) == hits.sum(-1, True))
        elif variant != "ties counted twice":
            hits = hits * (hits.cumsum(-1) == 1)
        return [(g.float()[..., None] * hits).flatten(-2)[..., : x.shape[-1]]]

    return fused(lambda x: (windows(x).amax(-1), x), backward)


def masked_mean(variant):
    def count(mask):
        total = mask.sum(1, True).float()
        return total if variant == "empty rows" else total.clamp(min=1)

    def forward(x, mask):
        return (x.float() * mask[..., None]).sum(1) / count(mask), mask

    def backward(g, mask):
        total = mask.sum(1, True) if variant == "empty rows in the backward" else count(mask)
        weights = (raw_memory(mask) if variant == "mask strides" else mask) / total
        return [g.float()[:, None] * weights[..., None]]

    return fused(forward, backward)


def distances(variant):
    def forward(a, b):
        x, y = a.float(), b.float()
        if variant == "by a product":
            squares = (x.square().sum(1, True) + y.square().sum(1) - 2 * x @ y.T).clamp(min=0)
        else:
            squares = (x[:, None] - y).square().sum(-1)
        return squares.sqrt(), a, b, squares.sqrt()

    def backward(g, a, b, apart):
        weights = g.float() / apart
        weights = weights if variant == "equal points" else weights.where(apart > 0, 0)
        terms = weights[..., None] * (a.float()[:, None] - b.float())
        return terms.sum(1), -terms.sum(0)

    return fused(forward, backward)


def soft_cap(variant):
    def tanh(x):
        u = x.float() / 30
        if variant == "from exp":
            return ((2 * u).exp() - 1) / ((2 * u).exp() + 1)
        if variant == "cubic":
            return u - u**3 / 3 + 2 * u**5 / 15
        return 2 * (2 * u).sigmoid() - 1 if variant == "from a sigmoid" else u.tanh()

    def backward(g, x):
        return [g.float() * (1 if variant == "straight through" else 1 - tanh(x).square())]

    return fused(lambda x: (30 * tanh(x), x), backward)


def transmittance(variant):
    def forward(passed):
        x = passed.float()
        return (x.log().cumsum(-1).exp() if variant == "in logs" else x.cumprod(-1)), passed

    def backward(g, passed):
        x, g = passed.float(), g.float()
        if variant == "divides":
            return [(g * x.cumprod(-1)).flip(-1).cumsum(-1).flip(-1) / x]
        later = g.clone()
        for step in reversed(range(x.shape[-1] - 1)):
            later[:, step] += later[:, step + 1] * x[:, step + (variant != "own factor")]
        return [later * F.pad(x.cumprod(-1), (1, -1), value=1)]

    return fused(forward, backward)


def quantise(variant):
    def forward(x):
        wide = x.float()
        top = wide.amax(-1, True) if variant == "signed maximum" else wide.abs().amax(-1, True)
        step = {"rows of zeros": top, "large epsilon": top + 1e-3}.get(
            variant, top.clamp(min=1e-30)
        ) / 7
        levels = (wide / step).trunc() if variant == "truncates" else (wide / step).round()
        return (levels.clamp(-7, 7) * step,)

    return fused(forward, lambda g: [g.clone()])


def plain_quantise(x):
    wide = x.detach().to(torch.promote_types(x.dtype, torch.float32))
    step = wide.abs().amax(-1, True).clamp(min=1e-30) / 7
    return ((wide / step).round() * step).to(x.dtype) + (x - x.detach())


EDGE_KERNELS = {
    "Lion": Kernel(
        lion,
        plain_lion,
        lambda dtype: randn(dtype, 700, 700, 700),
        ["plain"],
        ["momentum first", "sign of zero", "last tile"],
        order=0,
        writes=True,
    ),
    "batch norm": Kernel(
        batch_norm,
        lambda x, mean, var: F.batch_norm(x, mean, var, training=True),
        lambda dtype: (
            randn(dtype, (16, 40))[0].requires_grad_(),
            torch.randn(40),
            1 + torch.rand(40),
        ),
        ["plain"],
        ["one pass", "momentum reversed", "biased"],
        writes=True,
    ),
    "variance": Kernel(
        variance,
        lambda x: x.var(-1, correction=0),
        lambda dtype: randn(dtype, (30, 48)),
        ["plain", "shifted"],
        ["one pass", "n - 1"],
    ),
    "binary cross-entropy": Kernel(
        binary_cross_entropy,
        lambda x, y: F.binary_cross_entropy_with_logits(x, y, reduction="none"),
        lambda dtype: (randn(dtype, (20, 30))[0].requires_grad_(), torch.rand(20, 30).to(dtype)),
        ["plain", "no log1p"],
        ["from probabilities", "slopes of the pieces"],
    ),
    "max pool": Kernel(
        max_pool,
        lambda x: F.max_pool1d(x, 8, ceil_mode=True),
        lambda dtype: randn(dtype, (6, 63)),
        ["plain", "shared", "last"],
        ["ties counted twice", "padded with zeros"],
    ),
    "masked mean": Kernel(
        masked_mean,
        lambda x, mask: x.where(mask[..., None], 0).sum(1) / mask.sum(1, True).clamp(min=1),
        lambda dtype: (*randn(dtype, (6, 30, 16)), torch.rand(6, 30) < 0.7),
        ["plain"],
        ["empty rows", "empty rows in the backward", "mask strides"],
    ),
    "distances": Kernel(
        distances,
        lambda a, b: (a[:, None] - b).norm(dim=-1),
        lambda dtype: randn(dtype, (20, 8), (25, 8)),
        ["plain"],
        ["by a product", "equal points"],
    ),
    "soft cap": Kernel(
        soft_cap,
        lambda x: 30 * (x / 30).tanh(),
        lambda dtype: randn(dtype, (16, 60), scale=10),
        ["plain", "from a sigmoid"],
        ["from exp", "cubic", "straight through"],
    ),
    "transmittance": Kernel(
        transmittance,
        lambda x: x.cumprod(-1),
        lambda dtype: ((1 - torch.rand(20, 24) / 4).to(dtype),),
        ["plain", "in logs"],
        ["divides", "own factor"],
    ),
    "fake quantisation": Kernel(
        quantise,
        plain_quantise,
        lambda dtype: randn(dtype, (20, 32)),
        ["plain"],
        ["signed maximum", "rows of zeros", "large epsilon", "truncates"],
    ),
}
