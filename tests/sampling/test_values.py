"""Values and first gradients, against PyTorch, SciPy and closed forms."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch.testing import assert_close

import nthgrad
from tests.derivatives import value_and_gradients
from tests.sampling import reference
from tests.sampling.cases import OPERATORS, case, image_and_grid, randn
from tests.sampling.reference import MODES, PADDINGS

assert_same = partial(assert_close, rtol=1e-12, atol=1e-12)
_MORE_SIZES = [(1, 1, 1), (4, 4, 1), (3, 5, 2), (2, 8, 9)]
PYTORCH_MODES = [(2, "nearest"), (2, "bilinear"), (2, "bicubic"), (3, "nearest"), (3, "bilinear")]
if torch.__version__ >= "2.16":
    PYTORCH_MODES.append((3, "bicubic"))


def assert_like_pytorch(image, grid, **options):
    assert_same(
        value_and_gradients(partial(nthgrad.grid_sample, **options), image, grid),
        value_and_gradients(partial(F.grid_sample, **options), image, grid),
    )


@pytest.mark.parametrize(("dims", "mode"), PYTORCH_MODES)
@pytest.mark.parametrize("padding", PADDINGS[:3])
@pytest.mark.parametrize("aligned", [False, True])
class TestAgainstPyTorch:
    @pytest.mark.thinned
    def test_random_points(self, backend, dims, mode, padding, aligned):
        options = {"mode": mode, "padding_mode": padding, "align_corners": aligned}
        image, grid = image_and_grid(dims)
        assert_like_pytorch(image, grid, **options)
        assert_same(
            reference.grid_sample(image, grid, **options), F.grid_sample(image, grid, **options)
        )

    @pytest.mark.parametrize(
        "size", [(2, 1, 4), *(pytest.param(s, marks=pytest.mark.large) for s in _MORE_SIZES)]
    )
    @pytest.mark.pairwise
    def test_ties_borders_and_unit_axes(self, backend, dims, mode, padding, aligned, size):
        grid = torch.randint(-56, 57, (1, *(4, 20, 21)[-dims:], dims)).double() / 8
        grid[:, ::2] /= 4
        image = randn(1, 2, *size[-dims:])
        assert_like_pytorch(image, grid, mode=mode, padding_mode=padding, align_corners=aligned)


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("degree", [0, 1, 2, 3])
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.pairwise
def test_splines_match_scipy(backend, dims, degree, padding):
    mode = ["nearest", "bilinear", "bspline2", "bspline3"][degree]
    for aligned, size in [
        (False, (6, 7, 9)),
        (True, (6, 7, 9)),
        (False, (1, 2, 3)),
        (True, (3, 1, 2)),
    ]:
        image, grid = image_and_grid(dims, channels=1, size=size)
        boundary = {
            "zeros": "grid-constant",
            "border": "nearest",
            "reflection": "mirror" if aligned else "reflect",
            "circular": "grid-wrap",
        }[padding]
        pixels = torch.stack(reference.to_pixels(grid, image.shape[2:], aligned), 1)
        expected = [
            ndimage.map_coordinates(plane, at, order=degree, mode=boundary, prefilter=False)
            for plane, at in zip(image[:, 0].numpy(), pixels.numpy(), strict=True)
        ]
        for sample in (nthgrad.grid_sample, reference.grid_sample):
            got = sample(image, grid, mode, padding, aligned)
            assert_same(got[:, 0], torch.tensor(np.stack(expected)))


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize(
    ("dims", "options"),
    [
        (1, ("bilinear", "circular", False)),
        (2, ("bilinear", "border", True)),
        (2, ("nearest", "circular", True)),
        (2, ("bspline2", "reflection", False)),
        (3, ("bilinear", "reflection", False)),
        pytest.param(3, ("bicubic", "zeros", False), marks=pytest.mark.large),
    ],
)
@pytest.mark.pairwise
@pytest.mark.thinned
def test_each_operator_and_its_gradients(backend, operator, dims, options):
    ours, expected, arguments = case(operator, dims, options, channels=2)
    assert_close(
        value_and_gradients(ours, *arguments),
        value_and_gradients(expected, *arguments),
        rtol=1e-10,
        atol=1e-10,
    )


@pytest.mark.parametrize("order", [0, 1])
def test_a_jet_stops_at_its_order(backend, order):
    image, grid = image_and_grid()
    assert_same(
        nthgrad.grid_sample_jet(image, grid, order), reference.grid_sample_jet(image, grid, order)
    )


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
@pytest.mark.parametrize("size", [(2, 3, 5, 7), (2, 1, 1, 4), (2, 1, 3, 4, 5), (2, 1, 2, 3, 1)])
@pytest.mark.parametrize("aligned", [False, True])
def test_affine_operators_match_pytorch(backend, size, aligned):
    dims = len(size) - 2
    theta, image = randn(2, dims, dims + 1), image_and_grid(dims)[0]
    assert_same(
        value_and_gradients(lambda t: nthgrad.affine_grid(t, size, aligned), theta),
        value_and_gradients(lambda t: F.affine_grid(t, size, aligned), theta),
    )
    assert_same(
        nthgrad.warp_affine(image, theta, size, align_corners=aligned),
        F.grid_sample(image, F.affine_grid(theta, size, aligned), align_corners=aligned),
    )


@pytest.mark.large
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("padding", PADDINGS)
def test_zero_flow_returns_the_input_exactly(backend, mode, padding):
    image = torch.randn(2, 2, 37, 1001)
    for aligned in (False, True):
        warped = nthgrad.warp_flow(image, torch.zeros_like(image), mode, padding, aligned)
        assert torch.equal(warped, image)


def test_zero_flow_is_exact_past_the_integers_of_float32():
    signal = torch.randn(1, 1, 2**24 + 5)
    assert torch.equal(nthgrad.warp_flow(signal, torch.zeros_like(signal)), signal)


def test_flow_is_in_pixels_with_x_first(backend):
    image = randn(1, 1, 5, 6)
    flow = torch.tensor([2.0, -1.0], dtype=torch.float64).view(1, 2, 1, 1).expand(1, 2, 5, 6)
    assert_same(
        nthgrad.warp_flow(image, flow, padding_mode="circular"), image.roll((1, -2), (2, 3))
    )


@pytest.mark.parametrize("padding", PADDINGS)
def test_back_ends_and_the_fused_warp_pick_the_same_cells(padding):
    # Halving an image puts every point on a tie, up to rounding.
    image, theta = torch.randn(1, 1, 362, 458), torch.eye(2, 3)[None] * 3
    size, results = (3 * 181, 3 * 229), []
    for name in ("cpu", "portable"):
        with nthgrad.backend(name):
            grid = nthgrad.affine_grid(theta, size)
            results.append(nthgrad.grid_sample(image, grid, "nearest", padding))
            results.append(nthgrad.warp_affine(image, theta, size, "nearest", padding))
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("mode", MODES)
def test_splatting_without_loss_at_the_edges_keeps_the_total(backend, mode):
    values, grid = randn(2, 3, 5, 7), image_and_grid()[1]
    image = nthgrad.grid_splat(values, grid, (2, 3, 4, 6), mode, "circular")
    assert_same(image.sum((2, 3)), values.sum((2, 3)))
