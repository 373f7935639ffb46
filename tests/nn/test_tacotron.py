import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from nthgrad.nn import Tacotron2Loss
from tests.derivatives import assert_same_derivatives, sequences, value_and_gradients

DOUBLE = torch.float64


def inputs(dtype=DOUBLE):
    mel, postnet, target = torch.randn(3, 3, 2, 4, dtype=DOUBLE)
    gate, stop = torch.randn(3, 4, dtype=DOUBLE), torch.rand(3, 4, dtype=DOUBLE)
    gate[0, 0] = 0
    return [tensor.to(dtype) for tensor in (mel, postnet, gate, target, stop)]


def ours(*tensors, lengths=None):
    return Tacotron2Loss()(tensors[:3], tensors[3:], lengths)


def pytorchs(mel, postnet, gate, target, stop):
    cross_entropy = F.binary_cross_entropy_with_logits(gate, stop)
    return F.mse_loss(mel, target), F.mse_loss(postnet, target), cross_entropy


@pytest.mark.parametrize("scale", [1, 1000])
def test_it_matches_pytorch(scale):
    tensors = inputs()
    tensors[2] *= scale
    assert_close(value_and_gradients(ours, *tensors), value_and_gradients(pytorchs, *tensors))


@pytest.mark.parametrize("padding", [math.nan, math.inf])
def test_padding_counts_for_nothing(padding):
    def joined(*tensors):
        return pytorchs(*(torch.cat([t[0], t[1, ..., :1]], -1) for t in tensors))

    tensors = inputs()
    for tensor in tensors:
        tensor[1, ..., 1:] = tensor[2] = padding
    got = value_and_gradients(lambda *t: ours(*t, lengths=[4, 1, 0]), *tensors)
    assert_close(got, value_and_gradients(joined, *tensors))
    assert [loss.item() for loss in ours(*tensors, lengths=[0, 0, 0])] == [0, 0, 0]


@pytest.mark.parametrize("lengths", [None, torch.tensor([4, 1, 2])])
def test_pytorchs_checks(lengths):
    def loss(*tensors):
        return ours(*tensors, lengths=lengths)

    leaves = [tensor.requires_grad_() for tensor in inputs()]
    assert torch.autograd.gradcheck(loss, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(loss, leaves, fast_mode=True)


@pytest.mark.parametrize("modes", [*sequences(2), "fff", "ffff", "rrrr", "frrf", "rffr"])
def test_nested_modes_at_a_logit_of_zero(modes):
    mel = torch.zeros(1, 1, 3, dtype=DOUBLE)
    gate, stop = torch.tensor([[[0.0, -0.7, 2.0]], [[1.0, 0.0, 0.3]]], dtype=DOUBLE)
    assert_same_derivatives(
        lambda x, y: ours(mel, mel, x, mel, y)[2],
        lambda x, y: ((1 + x.exp()).log() - x * y).mean(),
        (gate, stop),
        modes,
    )


def test_vmap_over_lengths_and_compile():
    tensors, lengths = inputs(), torch.tensor([[4, 1, 2], [2, 0, 3]])

    def loss(lengths):
        return torch.stack(ours(*tensors, lengths=lengths))

    expected = torch.stack([loss(row) for row in lengths])
    assert_close(torch.vmap(loss)(lengths), expected)
    assert_close(torch.compile(loss, fullgraph=True, backend="eager")(lengths[0]), expected[0])


def test_half_precision_gives_float32():
    tensors = [300 * tensor for tensor in inputs(torch.float16)]
    assert_close(ours(*tensors), pytorchs(*(tensor.float() for tensor in tensors)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: Tacotron2Loss()(t[:2], t[3:]), "model_outputs must be .* got 2 items"),
        (lambda t: ours(*t[:3], t[3][:1], t[4]), "mel_target must have shape"),
        (lambda t: ours(*t[:4], t[4].T), "gate_target must have shape"),
        (lambda t: ours(*t[:4], t[4].long()), "gate_target must have dtype"),
        (lambda t: ours(*t, lengths=[1, 2]), "lengths must have shape"),
        (lambda t: ours(*t, lengths=[1.0, 2.0, 3.0]), "integers"),
        (lambda t: ours(*t, lengths=[1, 2, 5]), "from 0 to 4"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=f"Tacotron2Loss: .*{message}"):
        call(inputs())
