"""The three fused kernels of transformers/cuda/attention.cu and attention_backward.cu.

The layouts are those that `torch/_meta_registrations.py` gives. Each dropout mask depends on a seed
and on the shape alone, and differs from kernel to kernel.
"""

import math

import torch
from torch.backends import cuda
from torch.nn.attention import SDPBackend

from tests.gpu.standin.kernels import gradients, kernel, on_host


@kernel("_fused_sdp_choice")
def _choose(query, key, value, mask=None, dropout=0.0, is_causal=False, **options):
    """The main conditions of transformers/cuda/sdp_utils.cpp, in an H100's order of preference."""
    tensors = query, key, value
    is_dense = all(t.ndim == 4 and len(t) == len(query) and t.stride(-1) == 1 for t in tensors)
    if is_dense:
        is_half = query.dtype in (torch.float16, torch.bfloat16)
        has_all_heads = all(t.shape[1] == query.shape[1] for t in tensors)
        has_heads = has_all_heads or options.get("enable_gqa", False)
        is_aligned = all(t.shape[-1] % (16 // t.element_size()) == 0 for t in tensors)
        is_square = query.shape[2] == key.shape[2]
        is_learnt = mask is not None and mask.requires_grad
        if cuda.cudnn_sdp_enabled() and is_half and has_heads and is_aligned and not is_learnt:
            return SDPBackend.CUDNN_ATTENTION.value
        is_plain = mask is None and value.shape[-1] == query.shape[-1] and has_heads
        if cuda.flash_sdp_enabled() and is_half and is_plain and (is_square or not is_causal):
            return SDPBackend.FLASH_ATTENTION.value
        is_narrow = query.dtype != torch.float64
        if cuda.mem_efficient_sdp_enabled() and is_narrow and has_all_heads and is_aligned:
            return SDPBackend.EFFICIENT_ATTENTION.value
    if not cuda.math_sdp_enabled():
        raise RuntimeError("No available kernel. Aborting execution.")
    return SDPBackend.MATH.value


def _attend(query, key, value, bias, seed, dropout, is_causal, scale):
    key, value = (
        t.float().repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value)
    )
    scores = query.float() @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if bias is None else scores + bias
    if is_causal:
        scores = scores.where(torch.ones(scores.shape[2:], dtype=torch.bool).tril(), -math.inf)
    kept = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed))) >= dropout
    return ((torch._safe_softmax(scores, -1) * kept / (1 - dropout)) @ value).to(query.dtype)


@on_host
def _gradients(cotangent, query, key, value, bias, *options):
    tensors = [query, key, value] + ([] if bias is None else [bias])
    return gradients(lambda *t: [_attend(*(*t, None)[:4], *options)], tensors, [cotangent])


def _forward(salt, order, query, key, value, bias, dropout, is_causal, scale):
    """Return the output with its axes in this order in memory, and the seed."""
    seed = salt + (torch.randint(1 << 30, (), device=query.device).cpu() if dropout else 0)
    seed = torch.as_tensor(seed)
    output = on_host(_attend)(query, key, value, bias, seed, dropout, is_causal, scale)
    options = {"dtype": query.dtype, "device": query.device}
    return torch.empty_permuted(output.shape, order, **options).copy_(output), seed


def _order_of(query):
    return sorted(range(4), key=lambda axis: -query.stride(axis))


def _sums(query):
    """The stand-ins compute each row's log-sum-exp again, and never read it."""
    return query.new_zeros(query.shape[:3], dtype=torch.float32)


@kernel("_scaled_dot_product_flash_attention")
def _flash(query, key, value, dropout=0.0, is_causal=False, _debug=False, *, scale=None):
    output, seed = _forward(0, _order_of(query), query, key, value, None, dropout, is_causal, scale)
    lengths = query.shape[2], key.shape[2]
    return output, _sums(query), None, None, *lengths, seed, seed.clone(), query.new_empty(0)


@kernel("_scaled_dot_product_flash_attention_backward")
def _flash_backward(cotangent, query, key, value, *rest, scale=None):
    if cotangent is None:
        return None, None, None
    dropout, is_causal, seed, _ = rest[-4:]
    return _gradients(cotangent, query, key, value, None, seed, dropout, is_causal, scale)


@kernel("_scaled_dot_product_efficient_attention")
def _efficient(query, key, value, bias, _saves, dropout=0.0, is_causal=False, *, scale=None):
    output, seed = _forward(1, (0, 2, 1, 3), query, key, value, bias, dropout, is_causal, scale)
    return output, _sums(query), seed, seed.clone()


@kernel("_scaled_dot_product_efficient_attention_backward")
def _efficient_backward(cotangent, query, key, value, bias, *rest, scale=None):
    if cotangent is None:
        return None, None, None, None
    _, _, seed, _, dropout, wanted, is_causal = (*rest, False)[:7]
    found = _gradients(cotangent, query, key, value, bias, seed, dropout, is_causal, scale)
    return *found[:3], found[3] if wanted[3] else None


@kernel("_scaled_dot_product_cudnn_attention")
def _cudnn(query, key, value, bias, _saves, dropout=0.0, is_causal=False, *_, scale=None):
    output, seed = _forward(2, _order_of(query), query, key, value, bias, dropout, is_causal, scale)
    lengths = query.shape[2], key.shape[2]
    return output, _sums(query), None, None, *lengths, seed, seed.clone(), None


@kernel("_scaled_dot_product_cudnn_attention_backward")
def _cudnn_backward(cotangent, query, key, value, _output, _sums, seed, _, bias, *rest, scale=None):
    """Unlike the other two, it does not check for an undefined cotangent before it allocates."""
    if cotangent is None:
        return (*(torch.full_like(tensor, math.nan) for tensor in (query, key, value)),)
    return _gradients(cotangent, query, key, value, bias, seed, *rest[-2:], scale)[:3]
