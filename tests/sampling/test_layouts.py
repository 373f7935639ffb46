"""Dtypes, strides and sizes."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import nthgrad
from nthgrad._jit.llvm import target
from nthgrad._stencils import tensors
from nthgrad.sampling._sample import portable
from tests.derivatives import assert_matches_float64, value_and_gradients
from tests.memory import channels_last, expanded, reversed_axes, spaced
from tests.sampling.cases import OPERATORS, case, image_and_grid
from tests.sampling.reference import MODES, PADDINGS, grid_sample

HALVES = [torch.float16, torch.bfloat16]


@pytest.mark.parametrize("operator", ["grid_sample", "grid_splat", "warp_affine"])
@pytest.mark.parametrize(
    ("dtype", "coordinates"),
    [
        (torch.float32,) * 2,
        (torch.float16,) * 2,
        (torch.bfloat16, torch.float32),
    ],
)
@pytest.mark.parametrize(
    ("channels", "layout"),
    [(11, channels_last), pytest.param(21, torch.clone, marks=pytest.mark.large)],
)
@pytest.mark.pairwise
def test_dtypes_with_many_channels(backend, operator, dtype, coordinates, channels, layout):
    ours, reference, (data, position) = case(operator, 2, ("bspline2",), channels)
    assert_matches_float64(ours, reference, (layout(data.to(dtype)), position.to(coordinates)))


@pytest.mark.parametrize("dtype", HALVES)
def test_half_precision_keeps_its_place_in_a_wide_image(backend, dtype):
    stripes = (torch.arange(100) % 2).to(dtype).view(1, 1, 1, 100)
    point = torch.tensor([[[[0.7578125, 0]]]], dtype=dtype)
    assert nthgrad.grid_sample(stripes, point).item() == 0.609375
    point = torch.tensor([[[[0, 0.03125]]]], dtype=dtype)
    assert nthgrad.grid_sample(torch.ones(1, 1, 256, 256, dtype=dtype), point).item() == 1


@pytest.mark.parametrize("dtype", HALVES)
def test_half_precision_sums_in_float32(backend, dtype):
    ones = torch.ones(1, 1, 8192, dtype=dtype)
    assert nthgrad.grid_splat(ones, torch.zeros(1, 8192, 1), (1,)).item() == 8192


def test_the_portable_back_end_needs_no_float64(monkeypatch):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **(keywords or {}))
            dtypes.add(getattr(result, "dtype", None))
            return result

    def recorded(call, operands):
        with Recorder():
            return portable.run(call, operands)

    dtypes = set()
    monkeypatch.setitem(nthgrad.sampling._sample.form.sample._backends, "portable", recorded)
    for operator in OPERATORS:
        ours, _, arguments = case(operator, 3, ("bspline2", "reflection"))
        with nthgrad.backend("portable"):
            value_and_gradients(ours, *(argument.float() for argument in arguments))
    assert torch.float32 in dtypes
    assert torch.float64 not in dtypes


@pytest.mark.parametrize("operator", OPERATORS)
def test_the_portable_back_end_in_pieces(monkeypatch, operator):
    monkeypatch.setattr(tensors, "_PIECE_ELEMENTS", 500)
    with nthgrad.backend("portable"):
        assert_matches_float64(*case(operator))


@pytest.mark.parametrize("operator", ["grid_sample", "grid_splat", "warp_affine", "warp_flow"])
@pytest.mark.parametrize("layout", [channels_last, reversed_axes, spaced, expanded])
@pytest.mark.pairwise
def test_strides_with_many_channels(backend, operator, layout):
    ours, reference, arguments = case(operator, channels=9)
    assert_matches_float64(ours, reference, [layout(argument) for argument in arguments])


@pytest.mark.parametrize("layout", [channels_last, reversed_axes, spaced, expanded])
@pytest.mark.parametrize("channels", [3, 9])
def test_strided_cotangents_and_a_planar_grid(backend, layout, channels):
    image, grid = image_and_grid(channels=channels)
    leaves = (
        image.requires_grad_(),
        grid.movedim(-1, 1).contiguous().movedim(1, -1).requires_grad_(),
    )
    expected = grid_sample(*leaves)
    cotangent = layout(torch.randn(expected.shape, dtype=torch.float64))
    assert_close(
        torch.autograd.grad(nthgrad.grid_sample(*leaves), leaves, cotangent),
        torch.autograd.grad(expected, leaves, cotangent),
    )


@pytest.mark.parametrize(("dims", "form"), [(2, torch.channels_last), (3, torch.channels_last_3d)])
@pytest.mark.parametrize("operator", ["grid_sample", "grid_splat", "warp_flow"])
def test_the_output_follows_the_memory_format(backend, operator, dims, form):
    ours, _, (data, position) = case(operator, dims)
    assert ours(data, position).is_contiguous()
    assert ours(channels_last(data), position).is_contiguous(memory_format=form)


def test_channels_last_input_is_not_copied():
    image, grid = image_and_grid(size=(300, 300))
    image = channels_last(image)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        output = nthgrad.grid_sample(image, grid)
    assert max(event.cpu_memory_usage for event in profile.function_events) == output.nbytes


@pytest.mark.parametrize(
    ("image", "grid"),
    [
        ((0, 3, 4, 5), (0, 2, 2, 2)),
        ((2, 0, 4, 5), (2, 2, 2, 2)),
        ((2, 9, 4, 5), (2, 0, 2, 2)),
        ((2, 9, 0, 5), (2, 3, 0, 2)),
    ],
)
def test_empty_tensors(backend, image, grid):
    output, *gradients = value_and_gradients(
        nthgrad.grid_sample, torch.ones(image), torch.ones(grid)
    )
    assert output.shape == (*image[:2], *grid[1:3])
    assert_close(gradients, [torch.zeros(image), torch.zeros(grid)])
    warp = lambda data, theta: nthgrad.warp_affine(data, theta, grid[1:3])  # noqa: E731
    theta = torch.ones(image[0], 2, 3)
    assert_close(value_and_gradients(warp, torch.ones(image), theta)[2], torch.zeros_like(theta))


@settings(max_examples=40)
@given(
    operator=st.sampled_from(["grid_sample", "warp_affine", "warp_flow"]),
    dims=st.integers(1, 3),
    options=st.tuples(st.sampled_from(MODES), st.sampled_from(PADDINGS), st.booleans()),
    channels=st.sampled_from([1, 2, 7, 8, 13, 33, 70]),
    size=st.tuples(st.integers(1, 5), st.integers(1, 9), st.integers(1, 40)),
    points=st.tuples(st.integers(2, 4), st.integers(2, 9), st.integers(2, 70)),
    layout=st.sampled_from([torch.clone, channels_last]),
)
def test_random_shapes(operator, dims, options, channels, size, points, layout):
    ours, reference, (data, position) = case(operator, dims, options, channels, size, points)
    assert_matches_float64(ours, reference, (layout(data), position))


@pytest.mark.parametrize("bits", [128, 256, 512])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("channels", "layout"), [(2, torch.clone), (70, channels_last), (19, torch.clone)]
)
@pytest.mark.pairwise
def test_other_vector_widths(monkeypatch, bits, dtype, channels, layout):
    forced = target.host()._replace(vector_bits=bits)
    monkeypatch.setattr(target, "host", lambda: forced)
    for operator, dims, mode in [("grid_sample", 3, "bilinear"), ("warp_affine", 2, "bspline2")]:
        ours, reference, (data, position) = case(operator, dims, (mode,), channels)
        assert_matches_float64(ours, reference, (layout(data.to(dtype)), position.to(dtype)))


@pytest.mark.parametrize("far_axis", range(4))
def test_offsets_past_2_to_the_31(backend, far_axis):
    # Only the pages that the view touches are ever backed by memory.
    image, grid = image_and_grid(channels=2, size=(2, 2))
    image, grid = image.half(), grid.float()
    strides = [2**31 + 8 if axis == far_axis else 8 >> axis for axis in range(4)]
    wide = torch.empty_strided(image.shape, strides, dtype=image.dtype).copy_(image)
    assert_close(nthgrad.grid_sample(wide, grid), grid_sample(image.double(), grid.double()).half())


@pytest.mark.slow
def test_an_image_past_2_to_the_31_elements():
    side = 46_400
    grid = torch.tensor([[[[1.0, 1.0], [-1.0, 1.0]]]])
    image = nthgrad.grid_splat(
        torch.tensor([[[[3.0, 5.0]]]]), grid, (side, side), align_corners=True
    )
    assert (image[0, 0, -1, -1], image[0, 0, -1, 0], image.sum()) == (3, 5, 8)
    assert nthgrad.grid_sample(image, grid, align_corners=True).flatten().tolist() == [3, 5]


@pytest.mark.slow
def test_an_output_past_2_to_the_31_elements():
    corners = torch.tensor([[[[1.0, 2.0], [3.0, 4.0]]]], dtype=torch.bfloat16)
    output = nthgrad.warp_affine(corners, torch.eye(2, 3)[None], (46_400, 46_400), "nearest")
    assert output[0, 0, ::46_399, ::46_399].tolist() == [[1, 2], [3, 4]]
    assert (output[0, 0, -100:, -100:] == 4).all()
