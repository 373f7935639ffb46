import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import nthgrad
from nthgrad import check
from nthgrad._core.private import inspection
from nthgrad.attention import _tiles
from tests.contract import Contract
from tests.derivatives import assert_matches_float64, assert_same_derivatives, nested, sequences
from tests.sampling.cases import randn

attention = nthgrad.scaled_dot_product_attention


def composed(*tensors, **options):
    """PyTorch's own, whose higher derivatives are NaN in a row that sees nothing."""
    sees = 1
    if (mask := options.get("attn_mask")) is not None:
        sees = (mask if mask.dtype == torch.bool else mask > -math.inf).any(-1, True)
        options["attn_mask"] = mask.masked_fill(~sees, 1)
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*tensors, **options) * sees


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(_tiles, "_CPU_TILE", (3, 2, 13))


class TestContract(Contract):
    @pytest.fixture
    def backend(self):
        """One implementation serves them all."""

    @pytest.fixture(params=[False, True])
    def case(self, request):
        mask = (randn(2, 1, 1, 4),) * request.param
        return attention, composed, (randn(2, 2, 3, 2), randn(2, 2, 4, 2), randn(2, 2, 4, 2), *mask)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
    def test_dtypes(self, case, dtype):
        """With three axes, PyTorch's fused kernel and its coarser rounding stay out of it."""
        assert_matches_float64(attention, composed, [tensor[0].to(dtype) for tensor in case[2]])

    def test_meta_tensors_get_the_real_layouts(self, case):
        assert attention(*(tensor.to("meta") for tensor in case[2])).shape == (2, 2, 3, 2)


def blind_row(dtype):
    sees = torch.rand(5, 7).index_fill(0, torch.tensor(2), 0) > 0.3
    return sees if dtype == torch.bool else torch.zeros(5, 7).double().masked_fill(~sees, dtype)


FOUR = (2, 3, 5, 4), (2, 3, 7, 4), (2, 3, 7, 4)
CALLS = {
    "causal, more keys": (FOUR, lambda: {"is_causal": True}),
    "causal, more queries": ([(1, 7, 2), (1, 4, 2), (1, 4, 3)], lambda: {"is_causal": True}),
    "boolean mask": (FOUR, lambda: {"attn_mask": blind_row(torch.bool), "scale": -0.3}),
    "mask of -inf": (FOUR, lambda: {"attn_mask": blind_row(-math.inf)}),
    "mask of the lowest number": (FOUR, lambda: {"attn_mask": blind_row(-1.7e308)}),
    "mask for each head": ([*FOUR, (3, 5, 7)], dict),
    "mask for each query": ([*FOUR, (2, 1, 5, 1)], dict),
    "groups": ([(2, 6, 5, 4), (2, 2, 7, 4), (2, 2, 7, 4)], lambda: {"enable_gqa": True}),
    "unequal groups": ([(6, 5, 4), (2, 7, 4), (3, 7, 1)], lambda: {"enable_gqa": True}),
    "broadcasting": ([(2, 1, 3, 5, 4), (2, 1, 7, 4), (7, 3), (2, 1, 1, 1, 7)], dict),
    "no batch": ([(5, 4), (7, 4), (7, 2)], dict),
}


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("name", CALLS)
def test_options_to_order_three(name):
    shapes, options = CALLS[name][0], CALLS[name][1]()
    pair, tensors = (
        [partial(f, **options) for f in (attention, composed)],
        [randn(*s) for s in shapes],
    )
    assert_close(pair[0](*tensors), pair[1](*tensors))
    for modes in ("r", "frf", "rfr"):
        assert_same_derivatives(*pair, tensors, modes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shift", [-1e5, -1e9, 1e9, "lowest"])
def test_plain_backward_of_rows_that_a_mask_shifts_far(dtype, shift):
    query, key, value = (torch.randn(1, 1, 8, 8, dtype=dtype, requires_grad=True) for _ in "qkv")
    mask = torch.zeros(8, 8, dtype=dtype)
    mask[:2] = torch.finfo(dtype).min if shift == "lowest" else shift
    with nthgrad.any_order():
        F.scaled_dot_product_attention(query, key, value, mask).sum().backward()
    # Each of the 8 rows' weights sum to 1, in each of the 8 channels.
    assert value.grad.sum().item() == pytest.approx(64, rel=16 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("modes", sequences(2))
def test_full_size_tiles(modes):
    pair = (partial(function, is_causal=modes[0] == "f") for function in (attention, composed))
    assert_same_derivatives(*pair, [randn(2, 530, 3) for _ in range(3)], modes)


@pytest.mark.parametrize(
    "shapes", [[(0, 3, 2), (0, 4, 2)], [(1, 0, 2), (1, 4, 2)], [(1, 3, 2), (1, 0, 2)]]
)
def test_empty_axes(shapes):
    tensors = [randn(*shapes[0]), randn(*shapes[1]), randn(*shapes[1])]
    assert_close(nested(attention, tensors, "fr"), nested(composed, tensors, "fr"))


class TestDropout:
    def test_every_order_drops_the_same_weights(self, small_tiles):
        tensors = randn(2, 4, 2), randn(2, 3, 2), randn(2, 3, 2)
        dropping = partial(attention, dropout_p=0.4, is_causal=True)
        check.assert_derivatives(dropping, tensors, 2, require="all")

    @pytest.mark.parametrize("share", [0.1, 0.5, 1.0])
    def test_weights_are_dropped_independently_and_the_rest_scaled(self, share):
        zeros = torch.zeros(2, 400, 1)
        weights = 400 * attention(zeros, zeros, torch.eye(400), dropout_p=share)
        dropped = (weights == 0).double()
        assert_close(weights * (1 - share), (1 - dropped).float())
        assert abs(dropped.mean() - share) < 0.004
        noise = (dropped - share).flatten(0, 1)
        for lines in (noise, noise.T):  # No two rows, and no two columns, go together.
            assert (lines @ lines.T / lines.shape[1]).triu(1).abs().max() <= 0.3 * share * (
                1 - share
            )

    def test_vmap_has_its_say(self):
        stack = torch.randn(9, 4).expand(2, 9, 4)
        for randomness in ("same", "different"):
            run = torch.func.vmap(lambda x: attention(x, x, x, None, 0.5), randomness=randomness)
            assert torch.equal(*run(stack)) == (randomness == "same")


@pytest.mark.parametrize("modes", ["rr", "fr", "rf"])
def test_no_derivative_holds_the_whole_matrix(modes):
    sizes = []

    def note(_name, run, arguments):
        result = run(*arguments)
        sizes.append(result.untyped_storage().nbytes() if torch.is_tensor(result) else 0)
        return result

    with inspection.watching_operations(note):
        nested(partial(attention, dropout_p=0.1), torch.randn(3, 1, 1, 2048, 2), modes)
    assert 0 < max(sizes) <= 2048**2 * 4 / 8


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"key": torch.ones(2, 4, 5)}, ValueError, "key must have shape"),
        ({"value": torch.ones(2, 5, 3)}, ValueError, "value must have shape"),
        ({"value": torch.ones(3, 4, 3)}, ValueError, "must broadcast"),
        ({"value": torch.ones(2, 4, 3).half()}, TypeError, "value must have the dtype"),
        ({"query": torch.ones(3)}, ValueError, "query must have at least 2 axes"),
        ({"attn_mask": torch.ones(3, 4)}, ValueError, r"attn_mask must broadcast to \(2, 4, 4\)"),
        ({"attn_mask": torch.ones(4, 4).long()}, TypeError, "attn_mask must have dtype"),
        ({"attn_mask": torch.ones(4, 4), "is_causal": True}, ValueError, "attn_mask must be None"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p"),
        ({"query": torch.ones(3, 4, 3), "enable_gqa": True}, ValueError, "must divide"),
    ],
)
def test_bad_input_is_named(change, error, words):
    with pytest.raises(error, match=words):
        attention(**dict.fromkeys(("query", "key", "value"), torch.ones(2, 4, 3)) | change)
