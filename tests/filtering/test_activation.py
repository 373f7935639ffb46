import math
import re
from functools import partial

import mpmath
import pytest
import torch
from torch.testing import assert_close

import nthgrad
from nthgrad._jit.llvm import target
from tests.contract import Contract
from tests.derivatives import assert_matches_float64, assert_same_derivatives, value_and_gradients
from tests.filtering import reference
from tests.filtering.reference import ACTIVATIONS
from tests.memory import behind_guards, channels_last

randn = partial(torch.randn, dtype=torch.float64)


def case(shape=(2, 3, 5, 7), **options):
    functions = (partial(module.bias_act, **options) for module in (nthgrad, reference))
    return *functions, (2 * randn(shape), randn(shape[options.get("dim", 1)]))


class TestContract(Contract):
    @pytest.fixture
    def case(self):
        return case((2, 3, 2, 2), act="swish", clamp=2.5)


@pytest.mark.parametrize("act", ACTIVATIONS)
class TestEachActivation:
    @pytest.mark.parametrize("options", [{}, {"gain": -1.7, "clamp": 0.9}], ids=str)
    def test_value_and_gradients(self, backend, act, options):
        ours, expected, arguments = case(act=act, **options)
        assert_matches_float64(ours, expected, arguments)
        assert_matches_float64(ours, expected, [argument.float() for argument in arguments])

    @pytest.mark.thinned
    def test_order_three(self, backend, act):
        assert_same_derivatives(*case((2, 3), act=act), "rfr")

    def test_zero_and_numbers_that_are_not_finite(self, backend, act):
        ours, expected, _ = case(act=act)
        x = torch.tensor([0.0, 1e30, -1e30, 200, -200])
        assert_close(value_and_gradients(ours, x), value_and_gradients(expected, x))
        x = torch.tensor([math.nan, math.inf, -math.inf])
        assert_close(ours(x), expected(x), equal_nan=True)
        assert_close(ours(x, clamp=0.5), expected(x, clamp=0.5), equal_nan=True)


@pytest.mark.parametrize(
    ("act", "exact"),
    [
        ("tanh", mpmath.tanh),
        ("sigmoid", lambda x: 1 / (1 + mpmath.exp(-x))),
        ("softplus", lambda x: mpmath.log1p(mpmath.exp(x))),
        ("elu", lambda x: x if x > 0 else mpmath.expm1(x)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_tails_and_tiny_arguments_keep_their_digits(backend, act, exact, dtype):
    magnitudes = torch.logspace(-12, 1.5, 60, dtype=dtype)
    x = torch.cat([magnitudes, -magnitudes])
    value, slope = torch.func.jvp(partial(nthgrad.bias_act, act=act), (x,), (torch.ones_like(x),))
    with mpmath.workdps(80):
        expected = [
            [float(mpmath.diff(exact, point, order)) for point in x.tolist()] for order in (0, 1)
        ]
    got = torch.stack([value, slope]).double()
    assert_close(
        got, torch.tensor(expected, dtype=torch.float64), rtol=6 * torch.finfo(dtype).eps, atol=0
    )


@pytest.mark.parametrize(
    ("shape", "dim", "layout"),
    [
        ((5,), 0, torch.clone),
        ((7, 2100), 1, torch.clone),
        ((3, 2, 70, 71), 1, torch.clone),
        ((3, 19, 4, 5), 1, channels_last),
        ((3, 19, 4, 5), -2, channels_last),
        ((3, 2, 4, 5, 6), 0, channels_last),
    ],
)
def test_shapes_and_axes_inside_guard_pages(monkeypatch, backend, shape, dim, layout):
    ours, expected, (x, bias) = case(shape, dim=dim, act="lrelu")
    x, bias = behind_guards(monkeypatch, (layout(x), bias), at_end=True)
    assert_matches_float64(ours, expected, (x, bias))
    assert ours(x, bias).stride() == x.stride()


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3, 0)])
def test_scalars_and_empty_tensors(backend, shape):
    arguments = [torch.ones(shape), *[torch.ones(3)] * bool(shape)]
    assert_close(
        value_and_gradients(nthgrad.bias_act, *arguments),
        value_and_gradients(reference.bias_act, *arguments),
    )


@pytest.mark.parametrize("bits", [128, 256, 512])
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_long_sums_are_accurate_and_repeatable(monkeypatch, set_threads, layout, bits):
    forced = target.host()._replace(vector_bits=bits)
    monkeypatch.setattr(target, "host", lambda: forced)
    x, bias = layout(torch.ones(4, 3, 500, 500)), torch.zeros(3, requires_grad=True)
    set_threads(3)
    first, second = (
        torch.autograd.grad(nthgrad.bias_act(x, bias, gain=0.1).sum(), bias)[0] for _ in range(2)
    )
    assert torch.equal(first, second)
    assert_close(first, torch.full((3,), 1e5), rtol=2e-6, atol=0)


def test_the_layer_uses_its_slope_on_the_cpu():
    layer = nthgrad.nn.FusedBiasLeakyReLU(1, negative_slope=0.1, scale=1)
    assert_close(layer(torch.tensor([[-1.0]])), torch.tensor([[-0.1]]))
    layer.load_state_dict({"bias": torch.tensor([3.0])})
    assert layer(torch.tensor([[-1.0]])).item() == 2


def test_autocast_keeps_the_inputs_dtype():
    ours, expected, (x, bias) = case(act="lrelu")
    x, bias = x.float(), bias.bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(ours(x, bias), expected(x, bias.float()))
        assert ours(x.bfloat16(), bias.float()).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"bias": torch.ones(4)}, ValueError, "bias must have shape (3), got (4,)"),
        ({"bias": torch.ones(3, 1)}, ValueError, "got (3, 1)"),
        ({"bias": torch.ones(3).double()}, TypeError, "bias must have the dtype of input"),
        ({"dim": 2}, ValueError, "dim must be an axis of input, of shape (2, 3), got 2"),
        ({"act": "gelu"}, ValueError, "'swish', got 'gelu'"),
        ({"act": "elu", "alpha": 0.5}, ValueError, "alpha must be None unless act is 'lrelu'"),
        ({"clamp": -1}, ValueError, "clamp must be None or at least 0, got -1"),
        ({"clamp": math.nan}, ValueError, "at least 0, got nan"),
        ({"gain": "2"}, TypeError, "gain must be a number, got str"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    with pytest.raises(error, match=f"^bias_act: .*{re.escape(message)}"):
        nthgrad.bias_act(**{"input": torch.ones(2, 3), "bias": torch.ones(3)} | changes)
