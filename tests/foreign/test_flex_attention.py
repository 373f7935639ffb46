import math

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.testing import assert_close

import nthgrad
from tests.derivatives import assert_same_derivatives, sequences

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
LENGTH = 5


def tensors():
    shapes = (2, 4, LENGTH, 3), (2, 2, LENGTH, 3), (2, 2, LENGTH, 3), (4,)
    return [torch.randn(shape, dtype=torch.float64) for shape in shapes]


def flexible(query, key, value, slopes, **options):
    def bias(score, entry, head, row, column):
        return score.tanh() + slopes[head] * (column - row)

    # The first row sees nothing.
    mask = create_block_mask(
        lambda b, h, row, column: row > column, None, None, LENGTH, LENGTH, query.device
    )
    return flex_attention(query, key, value, bias, mask, enable_gqa=True, **options)


def by_hand(query, key, value, slopes):
    key, value = key[:, [0, 0, 1, 1]], value[:, [0, 0, 1, 1]]
    gaps = torch.arange(LENGTH) - torch.arange(LENGTH)[:, None]
    scores = (query @ key.mT / math.sqrt(3)).tanh() + slopes[:, None, None] * gaps
    weights = scores.exp() * (gaps < 0)
    return weights @ value / (weights.sum(-1, True) + (torch.arange(LENGTH) == 0)[:, None])


def test_every_order_and_mode():
    with nthgrad.any_order():
        for modes in [*sequences(1), *sequences(2), "rfr"]:
            assert_same_derivatives(flexible, by_hand, tensors(), modes)


def test_values_and_errors_are_pytorchs():
    given, request = tensors(), AuxRequest(lse=True)
    expected = flexible(*given, return_aux=request)
    with nthgrad.any_order():
        assert_close(flexible(*given, return_aux=request), expected)
        with pytest.raises(ValueError, match="same number of heads"):
            flex_attention(*given[:3])


def test_it_still_compiles_to_pytorchs_operator():
    graphs, (query, *_) = [], tensors()
    with nthgrad.any_order():
        compiled = torch.compile(
            flex_attention, backend=lambda g, _: graphs.append(g) or g, fullgraph=True
        )
        compiled(query, query, query)
    assert "higher_order.flex_attention" in graphs[0].code
