import math
import random

import pytest
import torch
from torch.testing import assert_close

import nthgrad
from nthgrad.deformable._convolution import portable
from tests.contract import Contract
from tests.deformable.convolution_cases import case, reference
from tests.derivatives import assert_matches_float64, assert_same_derivatives, value_and_gradients
from tests.memory import peak_bytes


class TestContract(Contract):
    @pytest.fixture
    def case(self):
        ours, expected, (*tensors, _, mask) = case((3, 2), (2, 2), channels=2)
        unbiased = [lambda x, o, w, m, f=f: f(x, o, w, None, m) for f in (ours, expected)]
        return *unbiased, [*tensors, mask]


@pytest.mark.large
@pytest.mark.parametrize("seed", range(12))
def test_drawn_calls_in_small_tiles(backend, monkeypatch, seed):
    draw, dims = random.Random(seed), 2 + seed % 2
    monkeypatch.setattr(portable, "_CPU_TILE", draw.choice([1, 500, 20_000]))

    def lengths(low, high):
        return [draw.randint(low, high) for _ in range(dims)]

    options = {"stride": lengths(1, 2), "padding": lengths(0, 2), "dilation": lengths(1, 2)}
    groups = {"groups": draw.choice([1, 2, 3, 6]), "shifts": draw.choice([1, 2, 3, 6])}
    sizes = lengths(5, 6), lengths(1, 5 - dims), draw.randint(1, 3), 6, 12
    assert_matches_float64(*case(*sizes, **groups, **options))


@pytest.mark.large
def test_a_volume_has_a_mixed_third_derivative(backend):
    assert_same_derivatives(*case((2, 2, 3), (1, 1, 2), channels=2, shifts=2), "rfr")


def test_zero_offsets_give_a_plain_convolution_and_slopes_from_the_next_cell(backend):
    _, _, (x, offset, weight, bias, _) = case(padding=1)
    got = value_and_gradients(
        lambda *t: nthgrad.deform_conv2d(*t, padding=1), x, 0 * offset, weight, bias
    )
    assert_close(got[0], torch.conv2d(x, weight, bias, padding=1))
    assert_close(
        got, value_and_gradients(lambda *t: reference(*t, padding=1), x, 0 * offset, weight, bias)
    )


@pytest.mark.parametrize(("far", "expected"), [(1e30, 0), (-math.inf, 0), (math.nan, math.nan)])
def test_offsets_that_are_not_ordinary_numbers(backend, far, expected):
    _, _, (x, offset, weight, *_) = case()
    output, slope, *_ = value_and_gradients(nthgrad.deform_conv2d, x, 0 * offset + far, weight)
    assert_close(output, torch.full_like(output, expected), equal_nan=True)
    assert not slope.any()


def test_an_empty_batch():
    ours, _, tensors = case(batch=0)
    output, *slopes = value_and_gradients(ours, *tensors)
    assert output.shape == (0, 2, 2, 3)
    assert not slopes[2].any()


def test_autocast_takes_any_mix_and_keeps_the_inputs_dtype():
    ours, expected, tensors = case()
    x, offset, *others = (t.float() for t in tensors)
    with torch.autocast("cpu"):
        assert_close(ours(x, offset.bfloat16(), *others), expected(*tensors).float())


def test_the_columns_never_exist_whole():
    ours, _, tensors = case((128, 128), (5, 5), 1, 64, 4, padding=2)
    tensors = [t.float() for t in tensors]
    assert peak_bytes(lambda: value_and_gradients(ours, *tensors)) < 25 * tensors[0].nbytes / 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offset": (2, 8, 3, 3)}, r"offset must have shape \(2, 8, 2, 3\), got \(2, 8, 3, 3\)"),
        (
            {"offset": (2, 24, 2, 3)},
            r"offset must have shape \(2, 8 · G, 2, 3\), where G divides 4",
        ),
        ({"mask": (2, 8, 2, 3)}, r"mask must have shape \(2, 4, 2, 3\)"),
        ({"bias": (3,)}, r"bias must have shape \(2\)"),
        ({"weight": (2, 3, 2, 2)}, "weight must have shape .* 4 / groups"),
        ({"weight": (2, 4, 4, 2)}, r"input must be at least \(4, 2\)"),
        ({"input": (4, 3, 4)}, r"input must have shape \(N, C, H, W\)"),
        ({"stride": 0}, "stride must be 1 or 2 integers of at least 1, got 0"),
    ],
)
def test_shapes_that_disagree(change, message):
    given = dict(zip(["input", "offset", "weight", "bias", "mask"], case()[2], strict=True))
    given |= {n: v if n == "stride" else torch.zeros(v).double() for n, v in change.items()}
    with pytest.raises(ValueError, match=message):
        nthgrad.deform_conv2d(**given)


def test_the_layer_starts_as_a_plain_one():
    arguments = 4, 6, (3, 2), 2, 1, 1, 2
    torch.manual_seed(0)
    plain = torch.nn.Conv2d(*arguments)
    torch.manual_seed(0)
    layer, x = nthgrad.nn.DeformConv2d(*arguments), torch.randn(1, 4, 5, 5)
    assert_close(layer.state_dict(), plain.state_dict())
    assert_close(layer(x, torch.zeros(1, 12, 3, 3)), plain(x))
