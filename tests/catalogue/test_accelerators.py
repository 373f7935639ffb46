"""What the CPU shares with a GPU's repairs. `tests/gpu` has the rest."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

import nthgrad
from nthgrad._catalogue.repairs import accelerators
from tests.foreign.chains import POINT, assert_chains, derivative

CHAINS = ["b", "r", "ba", "da", "bf", "rfr", "vr"]


@pytest.mark.parametrize("has_onednn", [True, False])
def test_a_linear_layer_and_an_lstm_under_autocast(has_onednn):
    model = nn.Sequential(nn.Linear(1, 4), nn.LSTM(4, 1))

    def function(x):
        return model(x[:, None])[0][:, 0].float()

    with nthgrad.any_order(), torch.backends.mkldnn.flags(has_onednn, allow_tf32=None):
        expected = derivative(function, "ba", POINT.float())
        got = derivative(torch.autocast("cpu", torch.bfloat16)(function), "ba", POINT.float())
    assert_close(got, expected, rtol=0.02, atol=0)


def test_an_lstm_with_dropout_has_pytorchs_masks():
    layer, x = nn.LSTM(2, 3, 3, batch_first=True, dropout=0.5), torch.randn(2, 4, 2)
    torch.manual_seed(1)
    expected = layer(x)
    torch.manual_seed(1)
    with nthgrad.any_order():
        assert_close(layer(x), expected)


def test_packing_and_padding():
    def function(x):
        packed = pack_padded_sequence(x.outer(x), [1, 3, 2], True, enforce_sorted=False)
        return pad_packed_sequence(packed._replace(data=packed.data.sin()), False, 2, 4)[0].sum(0)

    def plain(x):
        lengths = torch.tensor([1, 3, 2])
        inside = x.outer(x).sin() * (torch.arange(3) < lengths[:, None])
        return inside.sum(1) + 2 * (4 - lengths)

    assert_chains(function, plain, CHAINS)


@pytest.mark.parametrize("is_causal", [False, True])
def test_the_fused_attention_kernel_called_by_name(is_causal):
    def function(x):
        rows, kernel = (
            x.view(1, 1, 3, 1),
            torch.ops.aten._scaled_dot_product_flash_attention_for_cpu,
        )
        return kernel(rows, rows.sin(), rows.cos(), 0.0, is_causal)[0].flatten()

    def plain(x):
        weights = x.outer(x.sin()).exp()
        weights = weights.tril() if is_causal else weights
        return weights @ x.cos() / weights.sum(1)

    assert_chains(function, plain, CHAINS)


def test_the_pooling_that_replaces_that_of_mps():
    arguments = torch.randn(2, 7, 6), [3, 2], [2, 1], [1, 0], [1, 2], True
    assert_close(accelerators.max_pool2d(None, *arguments), F.max_pool2d(*arguments))
