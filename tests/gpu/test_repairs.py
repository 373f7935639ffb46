"""The operators that PyTorch picks only on CUDA, inside `any_order`."""

import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

import nthgrad
from tests.gpu.devices import assert_like_the_cpu, derivative, needs_gpu, numbers, operators_of

pytestmark = needs_gpu
aten = torch.ops.aten


@pytest.fixture(autouse=True)
def _full_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def of_vector(module, shape, call=lambda run, x: run(x)):
    """Return a module as a function of its input and all its parameters, and their count."""
    shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
    sizes = [math.prod(each) for each in (shape, *shapes.values())]

    def function(vector):
        x, *parts = vector.split(sizes)
        given = {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)}
        results = call(lambda *a: torch.func.functional_call(module, given, a), x.view(shape))
        return [t for t in torch.utils._pytree.tree_leaves(results) if _is_real(t)]

    return function, sum(sizes)


def _is_real(leaf):
    return isinstance(leaf, torch.Tensor) and leaf.is_floating_point()


def packed(run, x):
    output, state = run(pack_padded_sequence(x, [1, 2], enforce_sorted=False))
    return pad_packed_sequence(output, True, 0.5, total_length=3)[0], state


RECURRENT = {
    "GRU": (lambda: nn.GRU(2, 2), {}),
    "deep GRU": (lambda: nn.GRU(2, 2, 2, bias=False, batch_first=True, bidirectional=True), {}),
    "packed GRU": (lambda: nn.GRU(2, 2, bidirectional=True), {"call": packed}),
    "GRU in evaluation": (lambda: nn.GRU(2, 2, 2, dropout=0.5).eval(), {}),
    "LSTM": (lambda: nn.LSTM(2, 3, proj_size=2), {}),
    "packed LSTM": (lambda: nn.LSTM(2, 2), {"call": packed}),
    "tanh": (lambda: nn.RNN(2, 2, 2), {}),
    "relu": (lambda: nn.RNN(2, 3, nonlinearity="relu"), {}),
}


@pytest.mark.filterwarnings("ignore:RNN module weights")
@pytest.mark.parametrize("has_cudnn", [True, False])
@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_layers(name, has_cudnn, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", has_cudnn)
    make, options = RECURRENT[name]
    function, size = of_vector(make(), (3, 2, 2), **options)
    assert_like_the_cpu(function, size)
    step = partial(derivative, function, "b", torch.randn(size).cuda(), nthgrad.any_order)
    assert ("_cudnn_rnn_backward" in operators_of(step)) == has_cudnn


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_fused_cells(kind, has_bias):
    assert_like_the_cpu(*of_vector(kind(2, 3, has_bias), (2, 2), lambda run, x: run(x, run(x))))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell])
def test_a_linear_layer_and_a_recurrent_one_under_autocast(kind, dtype):
    function, size = of_vector(nn.Sequential(nn.Linear(2, 2), kind(2, 3)), (4, 2))
    assert_like_the_cpu(torch.autocast("cuda", dtype)(function), size, function, dtype)


def assert_orders_agree(function, x):
    """For a random function, each order is compared with differences of the plain gradient."""
    step, along = 1e-5, torch.arange(1, 1 + len(x)).to(x).cos()
    ahead, behind = (
        derivative(function, "b", x + s * along, nthgrad.any_order) for s in (step, -step)
    )
    for chain in ("ba", "da", "fr", "db"):
        got = derivative(function, chain, x, nthgrad.any_order)
        assert_close(
            got, (ahead - behind) / (2 * step), rtol=0, atol=1e-7, msg=f"{chain}: {{}}".format
        )


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_dropout_between_layers_keeps_cudnn_and_its_masks(kind):
    function, size = of_vector(kind(2, 2, 3, batch_first=True, dropout=0.3), (2, 3, 2))
    assert_orders_agree(function, x := torch.randn(size).double().cuda())
    assert "_cudnn_rnn" in operators_of(partial(derivative, function, "b", x, nthgrad.any_order))
    found = []
    for has_graph in False, True:
        torch.manual_seed(0)
        with nthgrad.any_order():
            found.append(function(x.clone().requires_grad_(has_graph)))
    assert_close(*found)


DROPOUTS = {
    "dropout": lambda x: F.dropout(x, 0.4),
    "in the default mode": lambda x: aten.native_dropout(x, 0.4, None)[0],
    "the older operator": lambda x: aten._fused_dropout(x, 0.6)[0],
}


@pytest.mark.parametrize("name", DROPOUTS)
def test_dropout(name):
    torch.manual_seed(0)
    scales = DROPOUTS[name](torch.ones(16, dtype=torch.float64, device="cuda")).cpu()
    assert 0 < scales.count_nonzero() < 16
    assert_like_the_cpu(lambda x: DROPOUTS[name](x.sin()), 16, lambda x: x.sin() * scales)


def test_a_dual_cotangent_through_the_plain_backward_of_dropout():
    x, forward_ad = torch.ones(16, device="cuda", requires_grad=True), torch.autograd.forward_ad
    with nthgrad.any_order():
        y = F.dropout(x)
        with forward_ad.dual_level():
            (gradient,) = torch.autograd.grad(y, x, forward_ad.make_dual(0 * x, 3 * x))
            assert_close(forward_ad.unpack_dual(gradient).tangent, 3 * y)


def _standardised(x, weight, bias):
    centred = x - x.mean((0, 2), True)
    return (
        centred * (centred.square().mean((0, 2), True) + 1e-5).rsqrt() * weight[:, None]
        + bias[:, None]
    )


def _batch_norm_parts(vector):
    return vector[:24].view(4, 2, 3), vector[24:26], vector[26:28]


def test_batch_norm():
    def function(vector):
        x, weight, bias = _batch_norm_parts(vector)
        return F.batch_norm(x, None, None, weight, bias, True, 0.1, 1e-5)

    assert "cudnn_batch_norm" in operators_of(lambda: function(torch.randn(28).cuda()))
    assert_like_the_cpu(function, 28, lambda vector: _standardised(*_batch_norm_parts(vector)))


def test_the_backward_of_batch_norm_as_an_operator():
    def function(vector):
        x, weight, bias = _batch_norm_parts(vector)
        given = (tensor.detach() for tensor in (x, weight, bias))
        _, *saved, reserve = aten.cudnn_batch_norm(*given, None, None, True, 0.1, 1e-5)
        return aten.cudnn_batch_norm_backward(x, x.cos(), weight, None, None, *saved, 1e-5, reserve)

    def plain(vector):
        parts = _batch_norm_parts(vector)
        return torch.autograd.grad(_standardised(*parts), parts, parts[0].cos(), create_graph=True)

    assert_like_the_cpu(function, 28, plain)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("has_weight", [True, False])
def test_rms_norm(dtype, has_weight):
    def function(vector):
        x, weight = vector[:16].view(2, 2, 4).to(dtype), vector[16:].view(2, 4).to(dtype)
        return F.rms_norm(x, (2, 4), weight if has_weight else None, 0.01)

    def plain(vector):
        x, weight = vector[:16].view(2, 2, 4), vector[16:].view(2, 4)
        return x * (x.square().mean((1, 2), True) + 0.01).rsqrt() * (weight if has_weight else 1)

    assert "_fused_rms_norm" in operators_of(lambda: function(torch.randn(24).cuda()))
    assert_like_the_cpu(function, 24, plain, dtype)


def _ctc_by_paths(scores):
    """Two sequences of three frames, whose labels are (1, 2) and (1,). 0 is the blank."""
    paths = ["012 102 120 112 122", "100 010 001 110 011 111"]
    return [
        -sum(
            sum(scores[t, n, int(c)] for t, c in enumerate(path)).exp() for path in each.split()
        ).log()
        for n, each in enumerate(paths)
    ]


LENGTHS = {
    "lists": lambda lengths, _: lengths,
    "tensors": lambda lengths, device: torch.tensor(lengths, dtype=torch.int32, device=device),
}


@pytest.mark.parametrize("make", LENGTHS.values(), ids=LENGTHS)
@pytest.mark.parametrize("is_cudnn", [True, False])
def test_ctc_loss_normalises_only_with_cudnn(make, is_cudnn):
    targets = torch.tensor([1, 2, 1], dtype=torch.int32 if is_cudnn else torch.int64)

    def function(x, reduction="mean"):
        return F.ctc_loss(
            x.view(3, 2, 3),
            targets,
            *(make(n, x.device) for n in ([3, 3], [2, 1])),
            reduction=reduction,
        )

    def plain(x):
        scores = x.view(3, 2, 3)
        first, second = _ctc_by_paths(scores.log_softmax(2) if is_cudnn else scores)
        return (first / 2 + second) / 2

    names = operators_of(lambda: function(torch.randn(18).cuda(), "none"))
    assert ("_cudnn_ctc_loss" in names) == is_cudnn
    assert_like_the_cpu(function, 18, plain, torch.float32)


@pytest.mark.parametrize("function", [F.softmax, F.log_softmax])
def test_a_softmax_that_widens_by_itself(function):
    def widening(x):
        return function(x.view(2, 4).half(), 1, dtype=torch.float32)

    assert_like_the_cpu(widening, 8, lambda x: function(x.view(2, 4), 1), torch.float16)


def test_the_affine_grid_of_cudnn():
    def plain(x):
        return F.affine_grid(x.view(1, 2, 3), [1, 1, 2, 3], align_corners=True)

    assert_like_the_cpu(
        lambda x: aten.cudnn_affine_grid_generator(x.view(1, 2, 3), 1, 1, 2, 3), 6, plain
    )


@pytest.mark.parametrize(
    "sample", [partial(F.grid_sample, align_corners=True), aten.cudnn_grid_sampler]
)
def test_the_sampler_of_cudnn(sample):
    def function(vector):
        return sample(vector[:4].view(1, 1, 2, 2), vector[4:].view(1, 1, 1, 2) / 2)

    def plain(vector):
        x, y = (vector[4:] / 2 + 1) / 2
        return torch.stack([1 - y, y]) @ vector[:4].view(2, 2) @ torch.stack([1 - x, x])

    with nthgrad.backend("portable"):
        assert_like_the_cpu(function, 6, plain)


def test_a_recurrent_kernel_called_by_name_has_only_its_plain_gradient():
    def function(x):
        weights, start = [numbers(2, 2, like=x), numbers(2, 2, like=x)], x.new_zeros(1, 1, 2)
        options = 1, 2, 0, 1, False, 0.0, True, False, [], None
        return aten._cudnn_rnn(x.view(3, 1, 2), weights, 2, None, start, None, *options)[0]

    x = torch.randn(6).cuda()
    assert_close(
        *(derivative(function, "b", x, block) for block in (nthgrad.any_order, nullcontext))
    )
    for chain in ("ba", "f"):
        with pytest.raises(RuntimeError, match="_cudnn_rnn"):
            derivative(function, chain, x, nthgrad.any_order)
