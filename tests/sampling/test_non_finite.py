"""NaN, infinite and huge numbers, in coordinates and in pixels."""

import math
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import nthgrad
from tests.derivatives import as_tuple, nested, value_and_gradients
from tests.memory import HOSTILE, behind_guards, channels_last
from tests.sampling.cases import case, image_and_grid
from tests.sampling.reference import MODES, PADDINGS


def at_x(x, dims=2):
    return torch.tensor([x, 0, 0][:dims]).view(1, *[1] * dims, dims)


@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize("x", [3e38, math.inf, -math.inf])
def test_far_outside_is_zero(backend, dims, x):
    results = value_and_gradients(nthgrad.grid_sample, torch.ones(1, 1, *[4] * dims), at_x(x, dims))
    assert not any(result.any() for result in results)


@pytest.mark.parametrize(
    "mode", [*MODES[:2], *(pytest.param(m, marks=pytest.mark.large) for m in MODES[2:])]
)
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.pairwise
def test_a_point_without_a_position(backend, mode, padding):
    image, grid = image_and_grid()
    sample = partial(nthgrad.grid_sample, mode=mode, padding_mode=padding)
    expected = sample(image, grid)
    expected[1, :, 2, 3] = math.nan
    for x in [math.nan, math.inf] if padding in ("reflection", "circular") else [math.nan]:
        grid[1, 2, 3, 0] = x
        output, pull = torch.func.vjp(sample, image, grid)
        assert_close(output, expected, equal_nan=True)
        image_gradient, grid_gradient = pull(output.isnan().double())
        assert not image_gradient.any()
        assert grid_gradient.isnan().nonzero().tolist() == [[1, 2, 3, 0], [1, 2, 3, 1]]


@pytest.mark.parametrize("mode", MODES)
def test_infinity_under_border_padding_reads_the_edge(backend, mode):
    image = torch.arange(1.0, 6.0).expand(1, 1, 4, 5)
    edges = [nthgrad.grid_sample(image, at_x(x), mode, "border") for x in (-math.inf, math.inf)]
    assert_close(torch.cat(edges).flatten(), torch.tensor([1.0, 5.0]))


@pytest.mark.parametrize("modes", ["", "f", "r", "rr", "fr", "rrr"])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.pairwise
def test_an_infinite_pixel_does_not_leak_outside(backend, mode, modes):
    image = torch.ones(1, 1, 4, 4)
    image[0, 0, 0, 0] = math.inf
    arguments = image, torch.full((1, 1, 1, 2), -3.0)
    results = nested(partial(nthgrad.grid_sample, mode=mode), arguments, modes)
    assert not any(result.any() for result in results)


@pytest.mark.parametrize(
    ("channels", "layout"), [(1, torch.clone), (3, channels_last), (9, torch.clone)]
)
def test_an_infinite_pixel_does_not_leak_through_a_padded_tap(backend, channels, layout):
    image = torch.ones(1, channels, 4, 4)
    image[..., 0, 0] = image[..., 2, 0] = math.inf
    output = nthgrad.grid_sample(layout(image), at_x(1.0).expand(1, 5, 5, 2))
    assert (output == 0.5).all()


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize(
    ("operator", "dims", "mode", "channels", "layout"),
    [
        ("grid_sample", 2, "bilinear", 3, torch.clone),
        ("grid_sample", 3, "bspline2", 5, channels_last),
        ("warp_flow", 2, "bicubic", 19, torch.clone),
        ("warp_affine", 1, "nearest", 1, torch.clone),
    ],
)
def test_hostile_coordinates_stay_inside_guard_pages(
    monkeypatch, padding, operator, dims, mode, channels, layout
):
    ours, _, (data, position) = case(operator, dims, (mode, padding), channels)
    data, position = layout(data.float()), position.float()
    hostile = torch.tensor(HOSTILE)[torch.randint(len(HOSTILE), position.shape)]
    position = position.where(torch.rand_like(position) < 0.7, hostile)
    with nthgrad.backend("portable"):
        expected = value_and_gradients(ours, data, position)
    for at_end in (False, True):
        arguments = behind_guards(monkeypatch, (data, position), at_end=at_end)
        got = as_tuple(value_and_gradients(ours, *arguments))
        assert_close(got, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
