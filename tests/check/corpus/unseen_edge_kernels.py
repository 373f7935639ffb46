"""The half that a coin set aside from `edge_kernels`, before ranges of inputs were searched.

Only their first score, which the manual gives, says something about other kernels: two ranges were
widened for their misses. Their labels are a model's.
"""

import math

import torch
import torch.nn.functional as F

from tests.check.corpus.entry import raw_memory
from tests.check.corpus.kernel_entry import Kernel, fused
from tests.check.corpus.kernels import randn


def adamw(variant):
    @torch.no_grad()
    def step(p, g, m, v):
        g = (raw_memory(g) if variant == "gradient strides" else g).float()
        first = (0.81 if variant == "momentum 10% off" else 0.9) * m.float() + 0.1 * g
        second = 0.99 * v.float() + 0.01 * g * g
        root = (second + 1e-8).sqrt() if variant == "epsilon in the root" else second.sqrt() + 1e-8
        p.copy_(p.float() * 0.99 - 0.1 * first / root)
        m.copy_(first)
        if variant != "variance not stored":
            v.copy_(second)

    return step


@torch.no_grad()
def plain_adamw(p, g, m, v):
    m.lerp_(g, 0.1)
    v.mul_(0.99).addcmul_(g, g, value=0.01)
    p.mul_(0.99).addcdiv_(m, v.sqrt() + 1e-8, value=-0.1)


def codebook(variant):
    @torch.no_grad()
    def update(x, chosen, sums, counts):
        picks = F.one_hot(chosen, len(sums)).float()
        added = picks.T @ x.float()
        if variant == "assigns":
            added = torch.zeros_like(added).index_put_((chosen,), x.float())
        decay = (1 - 0.2 * picks.amax(0)) if variant == "unused codes stay" else 0.8
        counts.copy_(decay * counts.float() + 0.2 * picks.sum(0))
        sums.copy_(0.8 * sums.float() + 0.2 * added)
        return (sums.float() / (counts.float()[:, None] + 1e-3)).to(x.dtype)

    return update


@torch.no_grad()
def plain_codebook(x, chosen, sums, counts):
    sums.mul_(0.8).index_add_(0, chosen, x, alpha=0.2)
    counts.mul_(0.8).add_(chosen.bincount(minlength=len(counts)), alpha=0.2)
    return sums / (counts[:, None] + 1e-3)


def group_norm(variant):
    def forward(x):
        groups = x.float().unflatten(1, (3, -1)).flatten(2)
        mean, spread = groups.mean(-1, True), groups.var(-1, correction=0, keepdim=True)
        if variant == "one pass":
            spread = groups.square().mean(-1, True) - mean.square()
        epsilon = {"other epsilon": 1e-6, "no epsilon": 0}.get(variant, 1e-5)
        scale = (spread + epsilon).rsqrt()
        unit = groups * scale - mean * scale if variant == "folded" else (groups - mean) * scale
        return unit.reshape(x.shape), unit.clone(), scale

    def backward(g, unit, scale):
        pulled = g.float().reshape(unit.shape)
        centred = pulled - pulled.mean(-1, True) - unit * (pulled * unit).mean(-1, True)
        return [(scale * centred).reshape(g.shape)]

    return fused(forward, backward)


def divergence(variant):
    def forward(logits, target):
        x, p = logits.float(), target.float()
        log_q = x.softmax(-1).log() if variant == "log of softmax" else x.log_softmax(-1)
        entropy = p * p.log() if variant == "zero times log" else torch.xlogy(p, p)
        return (entropy - p * log_q).sum(-1), log_q, target

    def backward(g, log_q, target):
        p = target.float()
        mass = 1 if variant == "takes the mass for 1" else p.sum(-1, True)
        return [g.float()[:, None] * (log_q.exp() * mass - p)]

    return fused(forward, backward)


def router(variant):
    def forward(logits):
        x = logits.float()
        first = x.argmax(-1, True)
        taken = (
            x == x.gather(-1, first)
            if variant == "drops equals"
            else F.one_hot(first[:, 0], x.shape[1]) > 0
        )
        second = x.masked_fill(taken, 0 if variant == "masks with zero" else -math.inf).argmax(
            -1, True
        )
        chosen = torch.cat([first, second], -1)
        top = x.gather(-1, chosen)
        weights = (
            top.exp() / top.exp().sum(-1, True) if variant == "no maximum" else top.softmax(-1)
        )
        return weights, weights.clone(), chosen, logits

    def backward(g, weights, chosen, logits):
        pulled = weights * (g.float() - (g.float() * weights).sum(-1, True))
        return [torch.zeros(logits.shape).scatter_add_(-1, chosen, pulled)]

    return fused(forward, backward)


def masked_maximum(variant):
    def forward(x, mask):
        fill = {"small sentinel": -100.0}.get(variant, -math.inf)
        hidden = x.float() * mask if variant == "multiplies" else x.float().where(mask, fill)
        top, place = hidden.max(-1, True)
        is_seen = mask.any(-1, True) | (variant == "empty rows")
        return top.where(is_seen, 0)[:, 0], place, is_seen, mask

    def backward(g, place, is_seen, mask):
        pulled = g.float()[:, None] * (is_seen | (variant == "empty rows in the backward"))
        return [torch.zeros(mask.shape).scatter_(-1, place, pulled)]

    return fused(forward, backward)


def cosine(variant):
    def length(x):
        squares = x.float().square().sum(-1, True)
        if variant == "epsilon under the root":
            return (squares + 1e-6).sqrt()
        return squares.sqrt().clamp(min=0 if variant == "no epsilon" else 1e-6)

    def forward(a, b):
        return (a.float() / length(a) * b.float() / length(b)).sum(-1), a, b

    def backward(g, a, b):
        u, v, g = a.float() / length(a), b.float() / length(b), g.float()[:, None]
        c = (u * v).sum(-1, True)
        da, db = (v - c * u * (length(a) > 1e-6)), (u - c * v * (length(b) > 1e-6))
        return g * da / length(a), g * db / length(a if variant == "wrong length" else b)

    return fused(forward, backward)


def huber(variant):
    def forward(a, b):
        x, y = a.float(), b.float()
        gap = (x - y).abs()
        squares = x * x - 2 * x * y + y * y if variant == "expanded square" else gap * gap
        return torch.where(gap < 1, squares / 2, gap - 0.5), a, b

    def backward(g, a, b):
        gap = a.float() - b.float()
        slope = gap.clamp(-1, 1)
        if variant == "divides by the gap":
            slope = gap / gap.abs() * gap.abs().clamp(max=1)
        if variant == "open at the joint":
            slope = gap * (gap.abs() < 1) + gap.sign() * (gap.abs() > 1)
        return g.float() * slope, -g.float() * slope

    return fused(forward, backward)


def merge(variant):
    def forward(a, b, log_a, log_b):
        x, y = log_a.float(), log_b.float()
        top = {"no maximum": 0, "maximum from zero": x.maximum(y).clamp(min=0)}.get(
            variant, x.maximum(y)
        )
        share = (x - top).exp() / ((x - top).exp() + (y - top).exp())
        share = ((x - y).sigmoid() if variant == "by a sigmoid" else share)[:, None]
        return share * a.float() + (1 - share) * b.float(), a, b, share

    def backward(g, a, b, share):
        g = g.float()
        pulled = (g * (a.float() - b.float()) * share * (1 - share)).sum(-1)
        return g * share, g * (1 - share), pulled, pulled if variant == "sign" else -pulled

    return fused(forward, backward)


def plain_merge(a, b, log_a, log_b):
    shares = torch.stack([log_a, log_b]).softmax(0)
    return (shares[..., None] * torch.stack([a, b])).sum(0)


def lstm_cell(variant):
    def opened(gates):
        i, f, u, o = gates.float().chunk(4, -1)
        tanh = (
            (u.exp() - (-u).exp()) / (u.exp() + (-u).exp())
            if variant == "tanh from exp"
            else u.tanh()
        )
        return i.sigmoid(), f.sigmoid(), tanh, o.sigmoid()

    def forward(gates, cell):
        i, f, u, o = opened(gates)
        state = f * cell.float() + i * u
        state = state.to(cell.dtype).float() if variant == "rounded state" else state
        return o * state.tanh(), gates, cell, state

    def backward(g, gates, cell, state):
        (i, f, u, o), g, t = opened(gates), g.float(), state.tanh()
        pulled = g * o * (1 - t * t)
        old = (state - i * u) / f if variant == "recovers the cell" else cell.float()
        old = state if variant == "new cell" else old
        parts = (
            pulled * u * i * (1 - i),
            pulled * old * f * (1 - f),
            pulled * i * (1 - u * u),
            g * t * o * (1 - o),
        )
        return torch.cat(parts, -1), pulled * f

    return fused(forward, backward)


def plain_lstm_cell(gates, cell):
    i, f, u, o = gates.chunk(4, -1)
    return o.sigmoid() * (f.sigmoid() * cell + i.sigmoid() * u.tanh()).tanh()


UNSEEN_EDGE_KERNELS = {
    "AdamW": Kernel(
        adamw,
        plain_adamw,
        lambda dtype: (*randn(dtype, *[(12, 50)] * 3), (0.1 + 2 * torch.rand(12, 50)).to(dtype)),
        ["plain"],
        ["momentum 10% off", "epsilon in the root", "variance not stored", "gradient strides"],
        order=0,
        writes=True,
    ),
    "codebook": Kernel(
        codebook,
        plain_codebook,
        lambda dtype: (
            *randn(dtype, (40, 12)),
            torch.randint(20, (40,)),
            *randn(dtype, (24, 12)),
            (1 + torch.rand(24)).to(dtype),
        ),
        ["plain"],
        ["assigns", "unused codes stay"],
        order=0,
        writes=True,
    ),
    "group norm": Kernel(
        group_norm,
        lambda x: F.group_norm(x, 3),
        lambda dtype: randn(dtype, (4, 6, 25)),
        ["plain", "folded"],
        ["one pass", "other epsilon", "no epsilon"],
    ),
    "KL divergence": Kernel(
        divergence,
        lambda x, p: F.kl_div(x.log_softmax(-1), p, reduction="none").sum(-1),
        lambda dtype: (
            randn(dtype, (24, 40))[0].requires_grad_(),
            torch.randn(24, 40).softmax(-1).to(dtype),
        ),
        ["plain", "takes the mass for 1"],
        ["log of softmax", "zero times log"],
    ),
    "top-2 router": Kernel(
        router,
        lambda x: x.topk(2).values.softmax(-1),
        lambda dtype: randn(dtype, (40, 32)),
        ["plain"],
        ["drops equals", "masks with zero", "no maximum"],
    ),
    "masked maximum": Kernel(
        masked_maximum,
        lambda x, mask: x.where(mask, -math.inf).amax(-1).where(mask.any(-1), 0),
        lambda dtype: (*randn(dtype, (20, 40)), torch.rand(20, 40) < 0.7),
        ["plain"],
        ["small sentinel", "multiplies", "empty rows", "empty rows in the backward"],
    ),
    "cosine similarity": Kernel(
        cosine,
        lambda a, b: (F.normalize(a, eps=1e-6) * F.normalize(b, eps=1e-6)).sum(-1),
        lambda dtype: randn(dtype, (30, 24), (30, 24)),
        ["plain"],
        ["epsilon under the root", "no epsilon", "wrong length"],
    ),
    "Huber loss": Kernel(
        huber,
        lambda a, b: F.huber_loss(a, b, reduction="none"),
        lambda dtype: randn(dtype, (15, 40), (15, 40)),
        ["plain"],
        ["divides by the gap", "open at the joint"],
    ),
    "merge of partial softmaxes": Kernel(
        merge,
        plain_merge,
        lambda dtype: randn(dtype, (40, 16), (40, 16), 40, 40),
        ["plain", "by a sigmoid"],
        ["no maximum", "maximum from zero", "sign"],
    ),
    "LSTM cell": Kernel(
        lstm_cell,
        plain_lstm_cell,
        lambda dtype: randn(dtype, (12, 80), (12, 20)),
        ["plain", "rounded state"],
        ["tanh from exp", "recovers the cell", "new cell"],
    ),
}
