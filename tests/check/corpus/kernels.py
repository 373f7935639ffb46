"""The kernels that `check.kernel` was developed against. Their labels are a model's."""

import math

import torch
import torch.nn.functional as F

from tests.check.corpus.entry import raw_memory
from tests.check.corpus.kernel_entry import Kernel, fused, running_sum, without_tail


def rms_norm(variant):
    def forward(x, weight):
        wide = (raw_memory(x) if variant == "input strides" else x).float()
        total = (wide.half() if variant == "half squares" else wide).square().sum(-1, True)
        scale = (total.float() / x.shape[-1] + 1e-6).rsqrt()
        unit = (wide * scale).to(x.dtype) if variant == "rounded unit" else wide * scale
        return unit * weight.float(), x, weight, scale

    def backward(g, x, weight, scale):
        g = (raw_memory(g) if variant == "cotangent strides" else g).float()
        unit, weighted = x.float() * scale, g * weight.float()
        if variant == "rounded unit":
            unit, weighted = unit.to(x.dtype).float(), weighted.to(x.dtype).float()
        count = x.shape[-1] - 8 * (variant == "wrong count")
        along = (weighted * unit).sum(-1, True) / count
        dx = scale * (weighted - unit * along * (variant != "no projection"))
        terms = without_tail(g * unit, 16) if variant == "last rows" else g * unit
        dw = running_sum(terms, torch.bfloat16 if variant == "bfloat16 sum" else torch.float32)
        return dx * (1.01 if variant == "1% in dx" else 1), dw * (
            0.99 if variant == "1% in dw" else 1
        )

    return fused(forward, backward)


def attention(variant):
    def scores(q, k):
        scale = q.shape[-1] ** -0.5
        if variant == "scaled queries":
            return (q * scale).float() @ k.float().mT
        return q.float() @ k.float().mT * scale

    def hidden(count):
        return torch.ones(count, count, dtype=torch.bool).triu(1)

    def forward(q, k, v):
        s = scores(q, k).masked_fill(hidden(q.shape[-2]), -math.inf)
        top = torch.full((*s.shape[:-1], 1), 0 if variant == "no maximum" else -1e30)
        total, output = torch.zeros_like(top), torch.zeros(q.shape)
        for tile, values in zip(s.split(16, -1), v.split(16, -2), strict=True):
            new = top if variant == "no maximum" else top.maximum(tile.amax(-1, True))
            p, fade = (tile - new).exp(), (top - new).exp()
            output = output * (1 if variant == "no rescaling" else fade)
            output, top = output + p.to(v.dtype).float() @ values.float(), new
            total = total * fade + p.sum(-1, True)
        output = (output / total).to(q.dtype)
        return output, q, k, v, output.clone(), top + total.log()

    def backward(g, q, k, v, output, log_total):
        g, mask = (
            (raw_memory(g) if variant == "cotangent strides" else g).float(),
            hidden(q.shape[-2]),
        )
        p = (scores(q, k) - log_total).exp().masked_fill(mask, 0)
        delta = (g * output.float()).sum(-1, True) * (variant != "no delta")
        dp = g @ v.float().mT - delta
        ds = for_dq = (p * dp * q.shape[-1] ** -0.5).to(q.dtype).float()
        if variant == "mask of the last tile":
            whole = q.shape[-2] // 16 * 16
            for_dq = ds.clone()
            for_dq[..., whole:, whole:] = ds[..., whole:, whole:].tril(-1)
        dq, dk, dv = for_dq @ k.float(), ds.mT @ q.float(), p.to(q.dtype).float().mT @ g
        dk = without_tail(dk, 16, -2) if variant == "last keys" else dk
        return dq * (1.01 if variant == "1% in dq" else 1), dk, dv

    if variant == "PyTorch's":
        return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True)
    return fused(forward, backward)


def plain_attention(q, k, v):
    hidden = torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool).triu(1)
    return (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(hidden, -math.inf).softmax(-1) @ v


def cross_entropy(variant):
    def forward(logits, target):
        x, counts = logits.float(), target != -100
        seen = x[:, : x.shape[1] // 32 * 32] if variant == "last columns" else x
        total = seen.exp().sum(1).log() if variant == "no maximum" else seen.logsumexp(1)
        losses = (total - x.gather(1, target.clamp(min=0)[:, None])[:, 0]) * counts
        losses = losses.to(logits.dtype).float() if variant == "rounded losses" else losses
        return losses.sum() / counts.sum(), logits, target, total

    def backward(g, logits, target, total):
        x = (raw_memory(logits) if variant == "input strides" else logits).float()
        counts = target != -100
        slope = (x - total[:, None]).exp() - F.one_hot(target.clamp(min=0), x.shape[1])
        slope = slope if variant == "ignored rows" else slope * counts[:, None]
        slope = slope / (len(x) if variant == "mean over all" else counts.sum())
        slope = slope.to(logits.dtype).float() if variant == "rounded losses" else slope
        return [slope * {"no cotangent": 1, "1%": 1.01 * g.float()}.get(variant, g.float())]

    return fused(forward, backward)


def rope(variant):
    def turn(x, cos, sin):
        if variant != "in its dtype":
            x, cos, sin = x.float(), cos.float(), sin.float()
        first, second = x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def backward(g, cos, sin):
        g = raw_memory(g) if variant == "cotangent strides" else g
        cos = raw_memory(cos) if variant == "table strides" else cos
        dx = turn(g, cos, sin if variant == "not transposed" else -sin)
        return [without_tail(dx, 2, 1) if variant == "last head" else dx]

    return fused(lambda x, cos, sin: (turn(x, cos, sin), cos, sin), backward)


def plain_rope(x, cos, sin):
    halves = torch.complex(*x.to(torch.promote_types(x.dtype, torch.float32)).chunk(2, -1))
    turned = halves * (cos + 1j * sin.to(halves.real.dtype))
    return torch.cat([turned.real, turned.imag], -1).to(x.dtype)


def scan(variant):
    def run(gates, terms, restart=0):
        state, states = torch.zeros_like(terms[0]), []
        for step, (gate, term) in enumerate(zip(gates, terms, strict=True)):
            state = state * gate * (step != restart) + term
            states.append(state)
        return torch.stack(states)

    def forward(x, gates):
        states = run(gates.float(), x.float())
        return states, gates, states.to(x.dtype).clone()

    def backward(g, gates, states):
        later = gates if variant == "gate of the same step" else gates.roll(-1, 0)
        dx = run(later.float().flip(0), g.float().flip(0), 32 * (variant == "lost carry")).flip(0)
        earlier = F.pad(states, (0, 0, 1, -1)) if variant != "first state" else states.roll(1, 0)
        return dx, dx * earlier.float() * (1.01 if variant == "1% in gates" else 1)

    return fused(forward, backward)


def plain_scan(x, gates):
    states = [x[0]]
    for gate, term in zip(gates[1:], x[1:], strict=True):
        states.append(states[-1] * gate + term)
    return torch.stack(states)


def swiglu(variant):
    def gate(a):
        a = a.float()
        return a.exp() / (1 + a.exp()) if variant == "naive sigmoid" else a.sigmoid()

    def forward(a, b):
        silu = a.float() * gate(a)
        return (silu.to(a.dtype) if variant == "rounded gate" else silu) * b.float(), a, b

    def backward(g, a, b):
        s, x, g = gate(a), a.float(), g.float()
        da = g * b.float() * s * (1 + x * (1 - s) * (0.9 if variant == "scaled term" else 1))
        db = g * x * s
        if variant == "last element":
            db = db.contiguous()
            db.view(-1)[-1] = 0
        return da, db

    return fused(forward, backward)


def randn(dtype, *shapes, scale=1):
    return tuple((scale * torch.randn(shape)).to(dtype) for shape in shapes)


def _logits(dtype):
    target = torch.randint(100, (40,))
    return *randn(dtype, (40, 100), scale=2), target.where(torch.arange(40) % 9 > 0, -100)


def _rotations(dtype):
    angles = torch.arange(21.0)[:, None] * 0.7 ** torch.arange(8)
    return (
        randn(dtype, (2, 3, 21, 16))[0].requires_grad_(),
        angles.cos().to(dtype),
        angles.sin().to(dtype),
    )


KERNELS = {
    "RMSNorm": Kernel(
        rms_norm,
        lambda x, w: (x * (x.square().mean(-1, True) + 1e-6).rsqrt() * w).to(x.dtype),
        lambda dtype: (*randn(dtype, (100, 72)), 1 + torch.randn(72) / 4),
        ["plain", "rounded unit"],
        [
            "1% in dx",
            "1% in dw",
            "bfloat16 sum",
            "last rows",
            "no projection",
            "wrong count",
            "cotangent strides",
            "input strides",
            "half squares",
        ],
    ),
    "attention": Kernel(
        attention,
        plain_attention,
        lambda dtype: randn(dtype, *[(1, 2, 50, 24)] * 3),
        ["plain", "scaled queries", "PyTorch's"],
        [
            "1% in dq",
            "mask of the last tile",
            "last keys",
            "no delta",
            "no rescaling",
            "no maximum",
            "cotangent strides",
        ],
    ),
    "attention with large logits": Kernel(
        attention,
        plain_attention,
        lambda dtype: randn(dtype, *[(1, 2, 200, 64)] * 3, scale=3),
        ["plain", "PyTorch's"],
        ["last keys"],
    ),
    "cross-entropy": Kernel(
        cross_entropy,
        F.cross_entropy,
        _logits,
        ["plain", "rounded losses"],
        [
            "1%",
            "no cotangent",
            "ignored rows",
            "mean over all",
            "last columns",
            "no maximum",
            "input strides",
        ],
    ),
    "RoPE": Kernel(
        rope,
        plain_rope,
        _rotations,
        ["plain", "in its dtype"],
        ["not transposed", "last head", "cotangent strides", "table strides"],
    ),
    "scan": Kernel(
        scan,
        plain_scan,
        lambda dtype: (*randn(dtype, (70, 12)), (1 - torch.rand(70, 12) / 10).to(dtype)),
        ["plain"],
        ["gate of the same step", "lost carry", "first state", "1% in gates"],
    ),
    "SwiGLU": Kernel(
        swiglu,
        lambda a, b: F.silu(a) * b,
        lambda dtype: randn(dtype, (9, 130), (9, 130)),
        ["plain", "rounded gate"],
        ["naive sigmoid", "scaled term", "last element"],
    ),
}
