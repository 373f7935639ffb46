"""Kernels that were written before `check.kernel`, and first run once it was finished.

Their score estimates the checker's on other people's kernels, as long as nothing is tuned on them.
Their labels are a model's.
"""

import torch
import torch.nn.functional as F

from tests.check.corpus.entry import raw_memory
from tests.check.corpus.kernel_entry import Kernel, fused, running_sum, without_tail
from tests.check.corpus.kernels import randn


def layer_norm(variant):
    def forward(x, weight, bias):
        wide, count = x.float(), x.shape[-1]
        mean = wide.mean(-1, True)
        squares = (wide - mean).square().sum(-1, True)
        if variant == "padded variance":
            squares = squares + mean.square() * (-count % 64)
        scale = (squares / (count - (variant == "unbiased variance")) + 1e-5).rsqrt()
        return (wide - mean) * scale * weight.float() + bias.float(), x, weight, mean, scale

    def backward(g, x, weight, mean, scale):
        weight = raw_memory(weight) if variant == "weight strides" else weight
        g, unit = g.float(), (x.float() - mean) * scale
        unit = unit.to(x.dtype).float() if variant == "saved unit" else unit
        weighted = g * weight.float()
        centred = weighted - weighted.mean(-1, True) * (variant != "no mean")
        dx = scale * (centred - unit * (weighted * unit).mean(-1, True))
        db = running_sum(g, torch.bfloat16 if variant == "bfloat16 sum" else torch.float32)
        dw = (g * unit)[: -1 if variant == "last row" else None].sum(0)
        return dx, dw, db * (1.01 if variant == "1% in db" else 1)

    return fused(forward, backward)


def softmax(variant):
    def forward(x):
        wide = x.float()
        top = wide.amax(-1, True) * (variant != "no maximum")
        terms = (wide - top).exp()
        padding = 3 * (-top).exp() if variant == "padded with zeros" else 0
        output = terms / (terms.sum(-1, True) + padding)
        return output, output.to(x.dtype).clone()

    def backward(g, y):
        g, y = (raw_memory(g) if variant == "cotangent strides" else g).float(), y.float()
        products = without_tail(g * y, 32, -1) if variant == "last columns" else g * y
        return [y * (g - products.sum(-1, True)) * (0.99 if variant == "1%" else 1)]

    return fused(forward, backward)


def bias_gelu(variant):
    def forward(x, bias):
        return F.gelu(x.float() + bias.float(), approximate="tanh"), x, bias

    def backward(g, x, bias):
        u = x.float() + bias.float() * (variant != "no bias")
        u = u.to(x.dtype).float() if variant == "rounded sum" else u
        inner = 0.7978845608 * (u + 0.044715 * u**3)
        t = inner.tanh()
        if variant == "tanh from exp":
            t = ((2 * inner).exp() - 1) / ((2 * inner).exp() + 1)
        rate = 0.7978845608 * (1 + (1 if variant == "no factor 3" else 3) * 0.044715 * u * u)
        dx = g.float() * (0.5 * (1 + t) + 0.5 * u * (1 - t * t) * rate)
        db = running_sum(dx, torch.bfloat16 if variant == "bfloat16 sum" else torch.float32)
        return without_tail(dx, 16, 1) if variant == "last columns" else dx, db

    return fused(forward, backward)


def linear(variant):
    def product(left, right, dtype=torch.float32):
        pairs = zip(left.float().split(4, 1), right.float().split(4), strict=True)
        parts = torch.stack([a @ b for a, b in pairs])
        return running_sum(parts.flip(0) if variant == "backwards" else parts, dtype)

    def backward(g, x, w):
        w = raw_memory(w) if variant == "weight strides" else w
        dx = product(without_tail(g, 16, 1) if variant == "last depth" else g, w)
        dw = product(g.T, x, torch.bfloat16 if variant == "bfloat16 sum" else torch.float32)
        if variant == "one tile twice":
            dw[16:32, :16] *= 2
        return dx, dw * (1.01 if variant == "1% in dw" else 1)

    return fused(lambda x, w: (product(x, w.T), x, w), backward)


def linear_attention(variant):
    def chunked(q, k, v, fault=""):
        state, parts = torch.zeros(*q.shape[:-2], k.shape[-1], v.shape[-1]), []
        for qs, ks, vs in zip(*(t.float().split(16, -2) for t in (q, k, v)), strict=True):
            scores = (qs @ ks.mT).tril(-(fault == "no diagonal")).to(q.dtype).float()
            parts.append(qs @ state.to(q.dtype).float() + scores @ vs)
            state = state * {"forgets": 0, "fades": 0.97}.get(fault, 1) + ks.mT @ vs
        return torch.cat(parts, -2)

    def backwards(*tensors, fault=""):
        return chunked(*(t.flip(-2) for t in tensors), fault).flip(-2)

    def backward(g, q, k, v):
        dq = chunked(g, v, k, "forgets" if variant == "forgets" else "")
        dk = backwards(v, g, q, fault="no diagonal" if variant == "no diagonal" else "")
        dv = backwards(k, q, g, fault="fades" if variant == "fades" else "")
        return dq, dk * (0.99 if variant == "1% in dk" else 1), dv

    return fused(lambda q, k, v: (chunked(q, k, v), q, k, v), backward)


def embedding(variant):
    def backward(g, table, index):
        index = raw_memory(index) if variant == "index strides" else index
        total = torch.zeros(
            table.shape, dtype=torch.bfloat16 if variant == "bfloat16 sum" else None
        )
        for row, term in zip(index.tolist(), g.float(), strict=True):
            total[row % len(table)] = term + total[row % len(table)] * (variant != "overwrites")
        return [total]

    return fused(lambda table, index: (table[index], table, index), backward)


def convolution(variant):
    def shifted(x, steps):
        return F.pad(x.float(), (steps, -steps))

    def forward(x, w):
        return sum(shifted(x, 3 - tap) * w[:, tap, None].float() for tap in range(4)), x, w

    def backward(g, x, w):
        taps = w.flip(1) if variant == "not flipped" else w
        dx = sum(shifted(g, tap - 3) * taps[:, tap, None].float() for tap in range(4))
        if variant == "seam":
            dx[..., 31] -= g[..., 32].float() * w[:, 2].float()
        moved = [x.roll(3 - t, -1) if variant == "wraps" else shifted(x, 3 - t) for t in range(4)]
        return dx, torch.stack([(g.float() * each).sum((0, 2)) for each in moved], 1)

    return fused(forward, backward)


def normalize(variant):
    def forward(x):
        wide = x.half() if variant == "half sum" else x.float()
        norm = wide.square().sum(-1, True).float().sqrt()
        return x.float() / norm, (x.float() / norm).to(x.dtype).clone(), norm

    def backward(g, y, norm):
        dx = (g.float() - y.float() * (g.float() * y.float()).sum(-1, True)) / norm
        if variant == "overwrites its norm":
            norm.data.mul_(2)
        return [dx.clamp(-0.2, 0.2) if variant == "clipped" else dx]

    return fused(forward, backward)


UNSEEN = {
    "LayerNorm": Kernel(
        layer_norm,
        lambda x, w, b: F.layer_norm(x, w.shape, w, b),
        lambda dtype: (randn(dtype, (150, 40))[0] + 0.5, *randn(dtype, 40, 40)),
        ["plain", "saved unit"],
        [
            "padded variance",
            "unbiased variance",
            "weight strides",
            "no mean",
            "bfloat16 sum",
            "last row",
            "1% in db",
        ],
    ),
    "softmax": Kernel(
        softmax,
        lambda x: x.softmax(-1),
        lambda dtype: randn(dtype, (3, 11, 77)),
        ["plain"],
        ["no maximum", "padded with zeros", "cotangent strides", "last columns", "1%"],
    ),
    "bias and GELU": Kernel(
        bias_gelu,
        lambda x, b: F.gelu(x + b, approximate="tanh"),
        lambda dtype: randn(dtype, (128, 50), 50),
        ["plain", "rounded sum"],
        ["no bias", "tanh from exp", "no factor 3", "bfloat16 sum", "last columns"],
    ),
    "linear": Kernel(
        linear,
        F.linear,
        lambda dtype: randn(dtype, (520, 30), (37, 30)),
        ["plain", "backwards"],
        ["weight strides", "last depth", "bfloat16 sum", "one tile twice", "1% in dw"],
    ),
    "linear attention": Kernel(
        linear_attention,
        lambda q, k, v: (q @ k.mT).tril() @ v,
        lambda dtype: randn(dtype, *[(2, 60, 16)] * 3, scale=0.5),
        ["plain"],
        ["forgets", "no diagonal", "fades", "1% in dk"],
    ),
    "embedding": Kernel(
        embedding,
        lambda table, index: table[index],
        lambda dtype: (*randn(dtype, (5, 24)), torch.randint(5, (400,))),
        ["plain"],
        ["index strides", "overwrites", "bfloat16 sum"],
    ),
    "causal convolution": Kernel(
        convolution,
        lambda x, w: F.conv1d(F.pad(x, (3, 0)), w[:, None], groups=len(w)),
        lambda dtype: randn(dtype, (2, 6, 45), (6, 4)),
        ["plain"],
        ["not flipped", "seam", "wraps"],
    ),
    "normalize": Kernel(
        normalize,
        lambda x: x / x.norm(dim=-1, keepdim=True),
        lambda dtype: randn(dtype, (30, 48)),
        ["plain"],
        ["half sum", "overwrites its norm", "clipped"],
    ),
}
