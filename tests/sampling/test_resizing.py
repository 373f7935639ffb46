import math
import random
from functools import partial

import numpy as np
import pytest
import SimpleITK as sitk
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import nthgrad
from nthgrad import check
from tests.contract import Contract
from tests.derivatives import value_and_gradients
from tests.sampling import reference
from tests.sampling.cases import randn
from tests.sampling.test_options import most_likely


class TestContract(Contract):
    @pytest.fixture
    def case(self):
        def sampled(image):
            grid = F.affine_grid(torch.eye(2, 3).double()[None], (1, 1, 2, 7), False)
            return reference.grid_sample(image, grid, "bspline2", "border").sin()

        return lambda x: nthgrad.resize(x, (2, 7), "bspline2").sin(), sampled, (randn(1, 2, 3, 4),)

    def test_dtypes(self):
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            image = randn(1, 2, 5, 6).to(dtype)
            expected = F.interpolate(image.double(), (9, 4), mode="bicubic").to(dtype)
            assert_close(nthgrad.resize(image, (9, 4), "bicubic"), expected)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.thinned
def test_resize_equals_interpolate(backend, seed):
    rng = random.Random(seed)
    mode, dims = rng.choice([("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)])
    old, new = (
        [rng.choice([1, 2, 5, 16, 33, 600 // dims**3]) for _ in range(dims)] for _ in range(2)
    )
    options = {"mode": mode, "align_corners": rng.random() < 0.4}
    options["antialias"] = dims == 2 and min(new) > 1 and rng.random() < 0.6
    image = randn(2, 1, *old)
    assert_close(
        *(
            value_and_gradients(partial(f, size=new, **options), image)
            for f in (nthgrad.resize, F.interpolate)
        )
    )


def test_nearest_breaks_every_tie_upwards():
    line = torch.arange(100)[None, None]
    assert torch.equal(nthgrad.resize(line, 50, "nearest"), line[..., 1::2])
    image = randn(1, 2, 7, 9)
    assert torch.equal(
        nthgrad.resize(image, (13, 5), "nearest"),
        F.interpolate(image, (13, 5), mode="nearest-exact"),
    )


def test_an_infinite_pixel_reaches_only_its_neighbours(backend):
    image = (
        torch.zeros(1, 1, 20, 20)
        .index_fill(2, torch.tensor(9), 1)
        .index_fill(3, torch.tensor(9), 1)
    )
    image[0, 0, 9, 9] = math.inf
    assert (~nthgrad.resize(image, 40).isfinite()).sum() == 16


@pytest.mark.parametrize("antialias", [False, True])
def test_resized_labels(antialias):
    labels = torch.randint(4, (2, 1, 13, 7))
    expected = most_likely(
        lambda x: F.interpolate(x, (5, 11), mode="bicubic", antialias=antialias), labels, 4
    )
    assert_close(
        nthgrad.resize(labels, (5, 11), "bicubic", antialias=antialias, labels=True), expected
    )


def oblique(spacing):
    """Return a matrix whose axes are turned, and may be flipped."""
    matrix = torch.eye(4, dtype=torch.float64)
    matrix[:3, :3] = torch.linalg.qr(randn(3, 3)).Q * torch.tensor(spacing)
    matrix[:3, 3] = randn(3) - matrix[:3, :3].sum(1) * 4
    return matrix


def as_itk(volume, matrix):
    image, spacing = sitk.GetImageFromArray(volume[0, 0].numpy().T), matrix[:3, :3].norm(dim=0)
    image.SetSpacing(spacing.tolist())
    image.SetOrigin(matrix[:3, 3].tolist())
    image.SetDirection((matrix[:3, :3] / spacing).flatten().tolist())
    return image


@pytest.mark.parametrize(
    ("options", "theirs"),
    [
        ({"mode": "nearest"}, sitk.sitkNearestNeighbor),
        ({}, sitk.sitkLinear),
        ({"mode": "bspline3"}, sitk.sitkBSpline),
        ({"labels": True}, sitk.sitkLabelLinear),
    ],
)
@pytest.mark.parametrize("to_spacing", [False, True])
def test_resample_agrees_with_simpleitk(options, theirs, to_spacing):
    volume, affine = randn(1, 1, 9, 10, 11), oblique([1, 0.7, 2])
    volume = (3 * volume.abs()).short() if "labels" in options else volume
    where = (
        {"spacing": (0.83, 1.1, 0.77)}
        if to_spacing
        else {"target": oblique([0.9] * 3), "size": (8, 12, 7)}
    )
    got, target = nthgrad.resample(volume, affine.numpy(), fill=7, **where, **options)
    expected = sitk.Resample(
        as_itk(volume, affine), as_itk(got, target), sitk.Transform(), theirs, 7
    )
    np.testing.assert_allclose(got[0, 0], sitk.GetArrayFromImage(expected).T, 0, 1e-7)
    assert (got != 7).double().mean() > 0.2


def test_a_new_spacing_keeps_the_corner_and_the_extent():
    affine, corner = oblique([1, 2, 3]), torch.tensor([-0.5, -0.5, -0.5, 1], dtype=torch.float64)
    volume, target = nthgrad.resample(torch.ones(1, 1, 4, 6, 8), affine, spacing=2)
    assert_close(volume, torch.ones(1, 1, 2, 6, 12))
    assert_close(
        (target @ corner, target[:3, :3].norm(dim=0)), (affine @ corner, 2 * corner[3].expand(3))
    )


@pytest.mark.slow
def test_resample_is_differentiable_in_the_geometry():
    def resample(volume, top, spacing, fill):
        affine = torch.cat([top, top.new_tensor([[0, 1]])])
        return nthgrad.resample(
            volume, affine, size=(5,), spacing=spacing, fill=fill, mode="bspline3"
        )

    inputs = (
        randn(1, 1, 4),
        torch.tensor([[1.1, 0.3]]).double(),
        torch.tensor([1.23]).double(),
        randn(1),
    )
    check.assert_derivatives(resample, inputs, require="all")


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        (
            {"affine": [[1, 2, 0], [2, 4, 0], [0, 0, 1]], "spacing": 1},
            ValueError,
            "affine must not be singular",
        ),
        ({"target": torch.full((3, 3), math.nan)}, ValueError, "target must be finite"),
        ({"target": torch.eye(4)}, ValueError, "target must have shape"),
        ({"spacing": (1, 0)}, ValueError, "positive numbers"),
        ({"spacing": 1e-7}, ValueError, "must fit in this machine's"),
        ({}, TypeError, "got neither"),
    ],
)
def test_bad_geometry_is_named(options, error, words):
    with pytest.raises(error, match=words):
        nthgrad.resample(torch.ones(1, 1, 4, 4), **{"affine": torch.eye(3)} | options)
