"""Attention on CUDA keeps PyTorch's kernel, its strides and its dropout."""

import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nthgrad
from nthgrad._core.private import inspection
from nthgrad.attention import _dropout, _tiles
from tests.gpu.devices import assert_like_the_cpu, derivative, needs_gpu, numbers, operators_of

pytestmark = needs_gpu
aten = torch.ops.aten
KERNELS = {
    "cudnn": (SDPBackend.CUDNN_ATTENTION, torch.bfloat16),
    "flash": (SDPBackend.FLASH_ATTENTION, torch.float16),
    "efficient": (SDPBackend.EFFICIENT_ATTENTION, torch.float32),
}
LENGTH, WIDTH = 40, 8  # So the mask is read in two calls.
SIZE = 3 * 2 * LENGTH * WIDTH
SEEN = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()


@pytest.fixture(params=KERNELS)
def kernel(request, monkeypatch):
    monkeypatch.setattr(_tiles, "_GPU_TILE", (32, 14, 1000))
    return request.param


def tensors(x, dtype=None):
    return x.view(3, 1, 2, LENGTH, WIDTH).to(dtype or x.dtype).unbind()


def fused(kernel, *arguments, **options):
    with sdpa_kernel(KERNELS[kernel][0]):
        return F.scaled_dot_product_attention(*arguments, **options)


def of_vector(kernel, **options):
    return lambda x: fused(kernel, *tensors(x, KERNELS[kernel][1]), **options)


def written_out(x, bias=0, kept=1):
    query, key, value = tensors(x)
    return ((query @ key.mT / WIDTH**0.5 + bias).softmax(-1) * kept) @ value


def dropped_by(kernel, share, **options):
    """Read the mask outside the block, a few columns at a time, with an identity for the values."""
    zeros, columns = tensors(torch.zeros(SIZE).cuda(), KERNELS[kernel][1])[0], []
    for value in torch.eye(LENGTH).to(zeros).split(WIDTH, 1):
        torch.manual_seed(0)
        value = value.expand_as(zeros).contiguous()
        columns.append(fused(kernel, zeros, zeros, value, dropout_p=share, **options))
    return (torch.cat(columns, -1) > 0).cpu() / (1 - share)


@pytest.mark.parametrize("share", [0.0, 0.3])
@pytest.mark.parametrize("is_causal", [False, True])
def test_every_order_has_the_kernels_mask(kernel, is_causal, share):
    bias, kept = SEEN.log() if is_causal else 0, dropped_by(kernel, share, is_causal=is_causal)
    function = of_vector(kernel, is_causal=is_causal, dropout_p=share)
    assert_like_the_cpu(
        function, SIZE, partial(written_out, bias=bias, kept=kept), KERNELS[kernel][1]
    )


@pytest.mark.parametrize("kernel", ["cudnn", "efficient"], indirect=True)
def test_a_boolean_mask_with_dropout(kernel):
    mask = SEEN.T.contiguous()
    plain = partial(
        written_out, bias=mask.log(), kept=dropped_by(kernel, 0.3, attn_mask=mask.cuda())
    )
    function = of_vector(kernel, attn_mask=mask.cuda(), dropout_p=0.3)
    assert_like_the_cpu(function, SIZE, plain, KERNELS[kernel][1], ["b", "ba", "bf"])


def test_a_learnt_mask():
    def bias(x):
        return x[: LENGTH * LENGTH].view(LENGTH, LENGTH)

    def function(x):
        return fused("efficient", *tensors(x), bias(x))

    assert_like_the_cpu(function, SIZE, lambda x: written_out(x, bias(x)), torch.float32)


@pytest.mark.parametrize("share", [0.0, 0.3])
def test_a_plain_step_is_pytorchs(kernel, share):
    function, x = of_vector(kernel, dropout_p=share), torch.randn(SIZE).cuda()
    steps = [partial(derivative, function, "b", x, b) for b in (nthgrad.any_order, nullcontext)]
    assert_close(steps[0](), steps[1]())
    inside, outside = map(operators_of, steps)
    assert f"_scaled_dot_product_{kernel}_attention_backward" in inside
    assert inside - outside <= {"detach"}


@pytest.mark.parametrize("share", [0.0, 0.3])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)])
def test_values_and_strides_are_the_kernels(kernel, order, share):
    x = torch.empty_permuted((2, 2, LENGTH, WIDTH), order).normal_().to("cuda", KERNELS[kernel][1])

    def function(x):
        torch.manual_seed(0)
        return fused(kernel, x, x, x, dropout_p=share)

    expected = function(x)
    with nthgrad.any_order():
        results = function(x.clone().requires_grad_()), torch.func.jvp(function, (x,), (x,))[0]
        batched = torch.func.vmap(
            torch.func.grad(lambda x: _with_strides(function(x), expected)), randomness="same"
        )
        batched(torch.stack([x.permute(order)] * 2).permute(0, *(1 + axis for axis in order)))
    for got in results:
        assert_close(got, expected, rtol=0, atol=0, check_stride=True)


def _with_strides(got, expected):
    assert got.stride() == expected.stride()
    return got.sum()


def test_the_function_needs_no_block_and_may_be_checkpointed(kernel):
    def attend(x):
        with sdpa_kernel(KERNELS[kernel][0]):
            return nthgrad.scaled_dot_product_attention(*tensors(x, KERNELS[kernel][1]), None, 0.3)

    x, plain = numbers(SIZE, like=torch.ones(()).cuda()), of_vector(kernel, dropout_p=0.3)
    got = derivative(partial(checkpoint, attend, use_reentrant=False), "ba", x, nullcontext)
    assert_close(got, derivative(plain, "ba", x, nthgrad.any_order))


def test_batched_gradients_of_a_gradient(kernel):
    function, x = of_vector(kernel, dropout_p=0.3), torch.randn(SIZE).cuda().requires_grad_()
    with nthgrad.any_order():
        y = function(x)
    seeds = torch.randn(2, *y.shape).to(y)
    (got,) = torch.autograd.grad(y, x, seeds, create_graph=True, is_grads_batched=True)
    expected = torch.stack([torch.autograd.grad(y, x, s, retain_graph=True)[0] for s in seeds])
    assert (got - expected).norm() < torch.finfo(y.dtype).eps ** 0.5 * expected.norm()


def test_a_kernel_that_does_not_repeat_its_mask_is_refused(kernel, monkeypatch):
    monkeypatch.setattr(_dropout.RandomState, "again", lambda _: nullcontext())
    with pytest.raises(NotImplementedError, match="did not repeat"):
        derivative(
            of_vector(kernel, dropout_p=0.1), "ba", torch.randn(SIZE).cuda(), nthgrad.any_order
        )


@pytest.mark.parametrize("share", [0.0, 0.3])
def test_a_kernel_called_by_name(kernel, share):
    def function(x):
        operator = getattr(aten, f"_scaled_dot_product_{kernel}_attention")
        others = () if kernel == "flash" else (None, True)
        return operator(*tensors(x, KERNELS[kernel][1]), *others, share, True)[0]

    plain = partial(written_out, bias=SEEN.log(), kept=dropped_by(kernel, share, is_causal=True))
    assert_like_the_cpu(function, SIZE, plain, KERNELS[kernel][1])


def test_rows_that_a_mask_shifts_far():
    query, key, value = (t.requires_grad_() for t in tensors(torch.randn(SIZE).cuda()))
    mask = torch.zeros(LENGTH, LENGTH).cuda().index_fill(0, torch.tensor(1).cuda(), -1e9)
    with nthgrad.any_order():
        fused("efficient", query, key, value, mask).sum().backward()
    assert value.grad.sum().item() == pytest.approx(value.numel(), rel=1e-5)


def test_float64_stores_no_scores(monkeypatch):
    monkeypatch.setattr(_tiles, "_GPU_TILE", (64, 64, 4096))
    x, sizes = torch.randn(1, 1, 256, 2).double().cuda().requires_grad_(), []

    def note(_name, run, arguments):
        result = run(*arguments)
        sizes.append(result.numel() if torch.is_tensor(result) else 0)
        return result

    with nthgrad.any_order(), inspection.watching_operations(note):
        output = F.scaled_dot_product_attention(x, x, x, dropout_p=0.1)
        output.sum().backward()
    assert output.is_contiguous()
    assert max(sizes) == 64 * 64
    assert math.isfinite(x.grad.sum())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_the_tiles_mask_is_the_same_without_a_graph(dtype):
    query, key, value = tensors(torch.randn(SIZE).cuda(), dtype)
    mask, found = torch.zeros(LENGTH, 1).index_fill(0, torch.tensor(1), -1e9).to(query), []
    for has_graph in False, True:
        torch.manual_seed(0)
        with nthgrad.any_order(), torch.set_grad_enabled(has_graph):
            given = query.clone().requires_grad_(), key, value, mask.expand(-1, LENGTH).contiguous()
            found.append(F.scaled_dot_product_attention(*given, dropout_p=0.3))
    assert_close(*found)
