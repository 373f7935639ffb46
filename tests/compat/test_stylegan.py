from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from nthgrad.compat import mmcv1, mmcv2, stylegan
from nthgrad.compat.stylegan import (
    bias_act,
    conv2d_gradfix,
    filtered_lrelu,
    grid_sample_gradfix,
    upfirdn2d,
)
from tests.filtering import reference

randn = partial(torch.randn, dtype=torch.float64)


def test_the_two_meanings_of_a_pair():
    x, f = randn(1, 2, 5, 6), randn(3, 4)
    assert_close(
        mmcv1.upfirdn2d(x, kernel=f, up=2, pad=(2, 1)),
        reference.upfirdn2d(x, f, (2, 2), padding=(2, 1, 2, 1)),
    )
    assert_close(
        mmcv1.upfirdn2d(x, f, pad=(2, 1, 0, 3)), reference.upfirdn2d(x, f, padding=(2, 1, 0, 3))
    )
    expected = reference.upfirdn2d(x, f, (2, 2), padding=(2, 2, 1, 1))
    assert_close(upfirdn2d(x=x, f=f, up=2, padding=(2, 1)), expected)
    assert_close(mmcv2.upfirdn2d(input=x, filter=f, up=2, padding=(2, 1)), expected)


@pytest.mark.parametrize("custom", [True, False])
@pytest.mark.parametrize(
    ("name", "factor", "expected"),
    [
        ("upfirdn2d", [2, 3], {"up": (2, 2), "down": (3, 3), "padding": (1, 1, 1, 1), "gain": 2}),
        ("filter2d", [], {"padding": (3, 2, 2, 2), "gain": 2}),
        ("upsample2d", [2], {"up": (2, 2), "padding": (3, 2, 3, 1), "gain": 8}),
        ("downsample2d", [2], {"down": (2, 2), "padding": (2, 2, 2, 1), "gain": 2}),
    ],
)
def test_resamplers_take_their_arguments_in_order(name, factor, expected, custom):
    x, f = randn(1, 2, 5, 6), randn(3, 4)
    expected = reference.upfirdn2d(x, f, flip_filter=True, **expected)
    assert_close(
        getattr(upfirdn2d, name)(x, f, *factor, 1, True, 2, "cuda" if custom else "ref"), expected
    )
    assert_close(getattr(mmcv2, name)(x, f, *factor, 1, True, 2, custom), expected)


def test_activations():
    x, b = randn(2, 3, 4, 5), randn(3)
    leaky = F.leaky_relu(x + b[:, None, None], 0.3) * 2
    assert_close(bias_act.bias_act(x=x, b=b, act="lrelu", alpha=0.3, gain=2), leaky)
    assert_close(mmcv2.bias_act(x, b, 1, "lrelu", 0.3, 2, 1), leaky.clamp(-1, 1))
    assert_close(
        bias_act(x, act="tanh", alpha=bias_act.activation_funcs["tanh"].def_alpha), x.tanh()
    )
    assert_close(filtered_lrelu.filtered_lrelu(x=x, b=b, gain=2, slope=0.3), leaky)
    assert_close(
        mmcv2.filtered_lrelu(x, None, None, b, 1, 2, 0, 2, 0.3, 1),
        leaky.clamp(-1, 1)[..., ::2, ::2],
    )
    for mmcv in (mmcv1, mmcv2):
        assert_close(mmcv.fused_bias_leakyrelu(x, b, 0.3, 2), leaky)
    assert stylegan.activation_funcs["lrelu"].def_gain == 2**0.5
    with pytest.raises(ValueError, match="bias_act: impl must be one of 'cuda', 'ref', got 'fast'"):
        bias_act(x, impl="fast")


@pytest.mark.parametrize("impl", ["cuda", "ref"])
def test_the_adapters_compile(impl):
    x, f = randn(1, 2, 5, 6), randn(3, 4)
    compiled = torch.compile(
        lambda x: bias_act.bias_act(upfirdn2d.upfirdn2d(x, f, impl=impl), act="relu", gain=1),
        fullgraph=True,
        backend="aot_eager",
    )
    assert_close(compiled(x), reference.upfirdn2d(x, f).relu())


def test_setup_filter():
    taps = torch.tensor([1.0, 2.0, 5.0])
    assert_close(upfirdn2d.setup_filter([1, 2, 5]), taps.outer(taps) / 64)
    assert_close(
        stylegan.setup_filter(taps, flip_filter=True, gain=4, separable=True), taps.flip(0) / 4
    )
    assert_close(stylegan.setup_filter([2] * 8, normalize=False), torch.full((8,), 2.0))
    assert_close(stylegan.setup_filter(None, gain=4), torch.tensor([[4.0]]))
    assert taps.tolist() == [1, 2, 5]
    with pytest.raises(ValueError, match=r"one axis and at least one tap, got \(1, 2\)"):
        stylegan.setup_filter([[1, 2]], separable=True)


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
class TestConvolutions:
    @pytest.fixture
    def leaves(self):
        return [randn(shape).requires_grad_() for shape in [(2, 3, 6, 6), (3, 3, 3, 3), (3,)]]

    def test_the_switch_is_read_during_backward(self, name, leaves):
        output = getattr(conv2d_gradfix, name)(*leaves, 2, 1)
        expected = torch.autograd.grad(getattr(F, name)(*leaves, 2, 1).square().sum(), leaves)
        with conv2d_gradfix.no_weight_gradients(), conv2d_gradfix.no_weight_gradients(False):
            output.square().sum().backward(retain_graph=True)
        assert leaves[1].grad is None
        assert_close([leaves[0].grad, leaves[2].grad], expected[::2])
        assert_close(torch.autograd.grad(output.square().sum(), leaves), expected)

    def test_an_r1_penalty_still_trains_the_weights(self, name, leaves):
        def penalty_gradients(convolve):
            score = convolve(*leaves).tanh().sum()
            with conv2d_gradfix.no_weight_gradients():
                (slope,) = torch.autograd.grad(score, leaves[0], create_graph=True)
            return torch.autograd.grad(slope.square().sum(), leaves)

        assert_close(penalty_gradients(getattr(mmcv2, name)), penalty_gradients(getattr(F, name)))

    @pytest.mark.parametrize("frozen", [False, True])
    def test_a_style_keeps_its_gradient_through_the_weight(self, name, leaves, frozen):
        x, weight, latent = leaves[0], nn.Parameter(leaves[1].detach(), not frozen), randn(1, 81)
        affine = nn.Linear(81, 3).double().requires_grad_(not frozen)

        def slope(convolve):
            image = convolve(x, weight * affine(latent.requires_grad_())[..., None, None])
            with conv2d_gradfix.no_weight_gradients():
                return torch.autograd.grad(image.sin().sum(), latent)

        assert_close(slope(getattr(stylegan, name)), slope(getattr(F, name)))

    def test_a_rescaled_weight_still_gets_none(self, name, leaves):
        weight, gain = nn.Parameter(leaves[1].detach()), nn.Parameter(randn(3, 1, 1, 1))
        output = getattr(stylegan, name)(leaves[0], weight / weight.norm() * gain)
        with conv2d_gradfix.no_weight_gradients():
            output.sum().backward()
        assert (weight.grad, gain.grad) == (None, None)

    def test_function_transforms(self, name, leaves):
        def hessian(convolve):
            return torch.func.hessian(lambda w: convolve(leaves[0], w).sin().sum())(leaves[1])

        assert_close(hessian(getattr(stylegan, name)), hessian(getattr(F, name)))


def test_grid_sample_gradfix():
    image, grid = randn(1, 2, 4, 5), randn(1, 3, 3, 2)
    assert_close(
        grid_sample_gradfix.grid_sample(image, grid),
        F.grid_sample(image, grid, align_corners=False),
    )


@pytest.mark.parametrize(("up", "down"), [(1, 1), (2, 1), (1, 2), (3, 2)])
@pytest.mark.parametrize("kernel", [(1, 1), (3, 2)])
@pytest.mark.parametrize("padding", [(1, 1, 2, 2), (2, -1, 0, 3)])
def test_conv2d_resample_is_its_three_steps(up, down, kernel, padding):
    x, w, f, flip = randn(2, 4, 7, 8), randn(6, 2, *kernel), randn(4, 5), padding[0] == 1
    sides = [*padding]
    for side, taps in enumerate([5, 5, 4, 4]):  # What centres the filter, in each resampling.
        sides[side] += (up > 1) * ((taps - up) // 2 if side % 2 else (taps + up - 1) // 2)
        sides[side] += (down > 1) * ((taps - down + 1 - side % 2) // 2)
    first = f if up > 1 else torch.ones(1, 1).double()
    expected = reference.upfirdn2d(x, first, (up, up), (1, 1), sides, flip, up**2)
    expected = F.conv2d(expected, w if flip else w.flip(2, 3), groups=2)
    if down > 1:
        expected = reference.upfirdn2d(expected, f, (1, 1), (down, down), (0,) * 4, flip)
    assert_close(stylegan.conv2d_resample(x, w, f, up, down, padding, 2, flip, flip), expected)


def test_the_submodules_have_paths():
    from nthgrad.compat.stylegan.fma import fma
    from nthgrad.compat.stylegan.upfirdn2d import _get_filter_size, _parse_padding

    assert (_parse_padding([1, 2]), _get_filter_size(torch.ones(3, 4))) == ((1, 1, 2, 2), (4, 3))
    assert fma(*torch.tensor([2.0, 3.0, 4.0])) == 10
