"""A call that resembles an earlier one must still get its own checks, plan and result."""

import gc
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import nthgrad
from nthgrad._core import arguments, shortcuts
from tests.derivatives import value_and_gradients
from tests.memory import channels_last, expanded, reversed_axes, spaced


def theirs(image, grid):
    return F.grid_sample(image, grid, align_corners=False)


@pytest.fixture
def warm():
    """An image and a grid that have been sampled and differentiated."""
    image, grid = torch.randn(2, 3, 5, 6), torch.rand(2, 4, 7, 2) * 2 - 1
    nthgrad.grid_sample(image, grid)
    value_and_gradients(nthgrad.grid_sample, image, grid)
    return image, grid


CALLS = {
    "grid_sample": lambda x: nthgrad.grid_sample(x, x[:, :2].movedim(1, -1)),
    "warp_affine": lambda x: nthgrad.warp_affine(x, x[:, 0, :2, :3], [3, 4]),
    "upfirdn2d": lambda x: nthgrad.upfirdn2d(x, x[0, 0, 0, :3], up=(2, 1)),
    "upfirdn2d without a filter": lambda x: nthgrad.upfirdn2d(x, None, down=2),
    "bias_act": lambda x: nthgrad.bias_act(x, x[0, :, 0, 0], act="lrelu"),
    "bias_act without a bias": lambda x: nthgrad.bias_act(x, act="tanh"),
    "ms_deform_attn": lambda x: nthgrad.ms_deform_attn(
        x, [(1, 3)], x.view(2, 3, 5, 1, 3, 2).sigmoid(), x.view(2, 3, 5, 1, 3, 2)[..., 0]
    ),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_second_call_skips_the_checks_and_uses_its_own_tensors(monkeypatch, call):
    first, second = torch.randn(2, 2, 3, 5, 6)
    with nthgrad.backend("portable"):
        expected = value_and_gradients(call, second)
    value_and_gradients(call, first)
    monkeypatch.delattr(arguments, "check_floating")
    assert_close(value_and_gradients(call, second), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_no_tensor_is_kept_alive(call):
    x = torch.randn(2, 3, 5, 6, requires_grad=True)
    call(x).sum().backward()
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    "change",
    [
        channels_last,
        reversed_axes,
        spaced,
        expanded,
        torch.Tensor.double,
        torch.nn.Parameter,
        torch._neg_view,
        lambda tensor: torch._efficientzerotensor(tensor.shape),
    ],
)
def test_the_same_shapes_held_in_another_way(warm, change):
    changed = [change(tensor) for tensor in warm]
    assert_close(
        nthgrad.grid_sample(*changed), theirs(*(t + torch.zeros(t.shape) for t in changed))
    )


def test_a_cotangent_or_a_saved_tensor_in_another_layout(warm):
    leaves = [tensor.requires_grad_() for tensor in warm]
    cotangent = torch.randn(2, 3, 4, 7)
    expected = torch.autograd.grad(theirs(*leaves), leaves, cotangent)
    for given, pack in [(spaced(cotangent), torch.detach), (cotangent, reversed_axes)]:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            output = nthgrad.grid_sample(*leaves)
        assert_close(torch.autograd.grad(output, leaves, given), expected)


def test_one_tensor_in_two_roles_and_then_two_tensors():
    first, second = torch.rand(2, 1, 2, 2, 2)
    for image, grid in [(first, first), (first, second), (second, second)]:
        assert_close(
            value_and_gradients(nthgrad.grid_sample, image, grid),
            value_and_gradients(theirs, image, grid),
        )
        assert_close(nthgrad.grid_sample(image, grid), theirs(image, grid))


def test_the_mode_of_autograd_is_read_at_every_call(warm):
    image, grid = warm[0].requires_grad_(), warm[1]
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            assert nthgrad.grid_sample(image, grid).requires_grad == (mode is torch.enable_grad)


def test_autocast_is_read_at_every_call(warm):
    halves = [tensor.bfloat16() for tensor in warm]
    for enabled in (False, True, False):
        with torch.autocast("cpu", enabled=enabled):
            assert nthgrad.grid_sample(*halves).dtype == [torch.bfloat16, torch.float32][enabled]


def test_transforms_after_a_plain_call(warm):
    expected = torch.autograd.functional.jacobian(theirs, warm)[1]
    for transform in (torch.func.jacfwd, torch.func.jacrev):
        assert_close(transform(nthgrad.grid_sample, 1)(*warm), expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (torch.Tensor.cfloat, TypeError, "dtype"),
        (torch.Tensor.double, TypeError, "dtype"),
        (torch.Tensor.to_sparse, TypeError, "dense"),
        (torch.Tensor.numpy, TypeError, "must be a tensor"),
        (lambda _: None, TypeError, "must be a tensor"),
        (lambda tensor: tensor.to("meta"), ValueError, "device"),
    ],
)
@pytest.mark.parametrize("place", [0, 1])
def test_bad_tensors_of_a_known_shape_are_refused(warm, place, change, error, message):
    tensors = [change(tensor) if n == place else tensor for n, tensor in enumerate(warm)]
    for _ in range(2):
        with pytest.raises(error, match=message):
            nthgrad.grid_sample(*tensors)


def test_options_that_are_equal_but_of_another_type_are_checked(warm):
    nthgrad.grid_sample_jet(*warm, 1)
    with pytest.raises(ValueError, match="order"):
        nthgrad.grid_sample_jet(*warm, 1.0)
    nthgrad.upfirdn2d(warm[0], None, up=(2, 2))
    with pytest.raises(TypeError, match="up"):
        nthgrad.upfirdn2d(warm[0], None, up=(2.0, 2))


@pytest.mark.parametrize("container", [list, np.array, torch.tensor])
def test_an_option_changed_in_place_is_read_again(warm, container):
    size, theta = container([3, 4]), torch.eye(2, 3).expand(2, 2, 3)
    for height in (3, 5):
        size[0] = height
        assert nthgrad.warp_affine(warm[0], theta, size).shape == (2, 3, height, 4)


def test_what_is_kept_is_bounded(monkeypatch):
    monkeypatch.setattr(shortcuts, "_MOST_KEYS", 10)
    for length in range(1, 30):
        assert nthgrad.bias_act(torch.ones(length)).sum() == length
        assert len(shortcuts._kept) <= 10
