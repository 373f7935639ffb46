"""Standing in for other projects' modules, which small packages of our own imitate here."""

import importlib
import importlib.util
import sys

import pytest
import torch
from torch.testing import assert_close

from nthgrad.compat import groundingdino, mmcv2, stylegan
from tests.deformable import attention_cases, convolution_cases
from tests.derivatives import value_and_gradients
from tests.filtering import reference

PACKAGES = "torch_utils", "mmcv", "groundingdino"
LEVELS = torch.tensor([[3, 4], [2, 2]]), torch.tensor([0, 12])


@pytest.fixture(autouse=True)
def _packages(tmp_path, monkeypatch):
    for package in (*PACKAGES, "torch_utils/ops"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").touch()
    (tmp_path / "torch_utils/ops/bias_act.py").write_text("bias_act = 'compiles'")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in PACKAGES]:
        del sys.modules[name]


@pytest.fixture
def extension():
    mmcv2.install()
    return importlib.import_module("mmcv._ext")


@pytest.mark.parametrize("is_late", [False, True])
def test_stylegans_imports(is_late):
    early = importlib.import_module("torch_utils.ops.bias_act") if is_late else None
    stylegan.install()
    from torch_utils.ops import bias_act, conv2d_gradfix, conv2d_resample, fma, grid_sample_gradfix

    assert (early or bias_act).bias_act is stylegan.bias_act
    assert (conv2d_resample.conv2d_resample, fma.fma) == (stylegan.conv2d_resample, stylegan.fma)
    assert conv2d_gradfix.no_weight_gradients is stylegan.no_weight_gradients
    assert grid_sample_gradfix.grid_sample is stylegan.grid_sample_gradfix.grid_sample


def test_a_missing_operator_raises_when_it_is_called(extension):
    assert importlib.util.find_spec("mmcv._ext").loader
    nms = extension.nms
    with pytest.raises(NotImplementedError, match=r"mmcv\._ext\.nms"):
        nms(torch.ones(1, 4))


def test_attention_in_both_extensions(extension):
    groundingdino.install()
    from groundingdino import _C

    value, *others = (
        torch.rand(s).double() for s in [(1, 16, 2, 3), (1, 5, 2, 2, 3, 2), (1, 5, 2, 2, 3)]
    )
    expected, pull = torch.func.vjp(
        lambda v, *t: attention_cases.compose(v, LEVELS[0].tolist(), *t), value, *others
    )
    given, slopes = (value, *LEVELS, *others), pull(expected.cos())
    assert_close(_C.ms_deform_attn_forward(*given, 64), expected)
    assert_close(_C.ms_deform_attn_backward(*given, expected.cos(), 64), slopes)
    assert_close(extension.ms_deform_attn_forward(*given, im2col_step=64), expected)
    buffers = [*map(torch.zeros_like, slopes)]
    extension.ms_deform_attn_backward(*given, expected.cos(), *buffers, im2col_step=64)
    assert_close(buffers, slopes)


def test_the_modulated_convolution(extension):
    _, function, tensors = convolution_cases.case(stride=(2, 1), padding=(0, 1), shifts=2)
    (x, offset, weight, bias, mask), (expected, pull) = tensors, torch.func.vjp(function, *tensors)
    options = {"stride_h": 2, "stride_w": 1, "pad_h": 0, "pad_w": 1, "with_bias": True}
    options |= {"dilation_h": 1, "dilation_w": 1, "group": 1, "deformable_group": 2}
    given, output = (x, weight, bias, None, offset, mask), torch.empty_like(expected)
    extension.modulated_deform_conv_forward(*given, output, None, **options)
    dx, do, dw, db, dm = buffers = [*map(torch.zeros_like, tensors)]
    extension.modulated_deform_conv_backward(*given, None, dx, dw, db, do, dm, output, **options)
    assert_close([output, *buffers], [expected, *pull(expected)])


def test_the_plain_convolution(extension):
    x, offset, weight = tensors = convolution_cases.case(dilation=(1, 2))[2][:3]
    expected, pull = torch.func.vjp(
        lambda *t: convolution_cases.reference(*t, dilation=(1, 2)), *tensors
    )
    options = {"dW": 1, "dH": 1, "padW": 0, "padH": 0, "dilationW": 2, "dilationH": 1}
    output, dx, do, dw = found = [*map(torch.zeros_like, [expected, *tensors])]
    extension.deform_conv_forward(x, weight, offset, output, None, None, **options)
    extension.deform_conv_backward_input(x, offset, output, dx, do, weight, None, **options)
    extension.deform_conv_backward_parameters(x, offset, output, dw, None, None, scale=1, **options)
    assert_close(found, [expected, *pull(expected)])


def test_the_filters(extension):
    x, taps, bias, empty = (
        torch.randn(1, 2, 5, 6),
        torch.randn(2, 3),
        torch.randn(2),
        torch.empty(0),
    )
    expected = reference.upfirdn2d(x, taps, (2, 1), (1, 3), (1, 0, 2, 3), True, 4)
    assert_close(extension.upfirdn2d(x, taps, 2, 1, 1, 3, 1, 0, 2, 3, True, 4), expected)
    expected, pull = torch.func.vjp(
        lambda x: 2 * torch.nn.functional.leaky_relu(x + bias[:, None, None], 0.3), x
    )
    options = {"act": 3, "alpha": 0.3, "scale": 2}
    assert_close(extension.fused_bias_leakyrelu(x, bias, empty, grad=0, **options), expected)
    assert_close(extension.fused_bias_leakyrelu(x, empty, expected, grad=1, **options), pull(x)[0])


@pytest.mark.parametrize("name", ["DeformConv2dPack", "ModulatedDeformConv2dPack"])
def test_mmcvs_convolution_layers(name):
    layer, x = (
        getattr(mmcv2, name)(4, 2, 2, 2, 1, deformable_groups=2).double(),
        torch.randn(1, 4, 5, 5).double(),
    )
    is_modulated = name.startswith("Modulated")
    assert_close(layer(x), torch.conv2d(x, layer.weight, None, 2, 1) / (1 + is_modulated))

    state = {key: torch.randn_like(t) for key, t in layer.state_dict().items()}
    assert len(state) == 3 + is_modulated
    layer.load_state_dict(state)

    def by_hand(x):
        predicted = torch.conv2d(x, state["conv_offset.weight"], state["conv_offset.bias"], 2, 1)
        mask, weights = (
            predicted[:, 16:].sigmoid() if is_modulated else None,
            (state["weight"], state.get("bias")),
        )
        return convolution_cases.reference(x, predicted[:, :16], *weights, 2, 1, 1, mask)

    assert_close(value_and_gradients(layer, x), value_and_gradients(by_hand, x))


def test_mmcvs_attention_layer():
    layer = mmcv2.MultiScaleDeformableAttention(
        8, 2, 2, 3, dropout=0, value_proj_ratio=0.5
    ).double()
    names = "sampling_offsets", "attention_weights", "value_proj", "output_proj"
    assert [*layer.state_dict()] == [
        f"{name}.{part}" for name in names for part in ("weight", "bias")
    ]
    layer.load_state_dict({key: torch.randn_like(t) for key, t in layer.state_dict().items()})
    query, position, value = (torch.randn(n, 1, 8).double() for n in (5, 5, 16))
    centres, asked = torch.rand(1, 5, 2, 2).double(), (query + position)[:, 0]
    offsets = layer.sampling_offsets(asked).view(1, 5, 2, 2, 3, 2) / LEVELS[0].flip(1)[:, None]
    weights = layer.attention_weights(asked).view(5, 2, 6).softmax(2).view(1, 5, 2, 2, 3)
    pixels, places = (
        layer.value_proj(value).view(1, 16, 2, 2),
        centres[:, :, None, :, None] + offsets,
    )
    found = attention_cases.compose(pixels, LEVELS[0].tolist(), places, weights)
    got = layer(
        query, None, value, query_pos=position, reference_points=centres, spatial_shapes=LEVELS[0]
    )
    assert_close(got, query + layer.output_proj(found).transpose(0, 1))
