"""The samplers' keyword options, integer input, lists of points and shared batches."""

import math
from functools import partial

import numpy as np
import pytest
import scipy.ndimage
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import nthgrad
from nthgrad.sampling._extras import INTEGERS
from tests.contract import Contract
from tests.derivatives import assert_same_derivatives
from tests.memory import channels_last
from tests.sampling import reference
from tests.sampling.cases import randn


def at_pixels(image, points, *options):
    points = points.expand(len(image), -1, -1) if len(points) == 1 else points
    return reference.at_pixels(image, points.flip(-1).unbind(-1), *options)


def filled(image, points, fill, mode):
    return at_pixels(image - fill[:, None, None], points, mode) + fill[:, None]


class TestContract(Contract):
    @pytest.fixture
    def case(self):
        def ours(image, points, fill):
            return nthgrad.grid_sample(image, points, units="pixels", fill=fill)

        return (
            ours,
            partial(filled, mode="bilinear"),
            (randn(2, 2, 3, 4), 1 + 2 * randn(1, 5, 2), randn(2)),
        )

    def test_each_gradient_alone(self, backend, case):
        """The fill is left out: its gradient is a constant, and so has no graph."""
        *functions, (image, points, fill) = case
        bound = (lambda *given, f=function: f(*given, fill) for function in functions)
        super().test_each_gradient_alone(backend, (*bound, (image, points)))


def test_whole_pixels_are_exact_and_a_nan_fill_stays_outside(backend):
    image, points = (
        torch.randn(1, 1, 3, 1000),
        torch.tensor([[[0, 0], [999, 2], [637, 1], [-0.1, 1]]]),
    )
    got = nthgrad.grid_sample(image, points, units="pixels", fill=math.nan)[0, 0]
    assert torch.equal(got[:3], image[0, 0, [0, 2, 1], [0, 999, 637]])
    assert got[3].isnan()


def test_a_matrix_in_pixels(backend):
    image, theta = randn(1, 2, 4, 5), randn(3, 2, 3)
    lattice = (
        torch.cartesian_prod(torch.ones(1), torch.arange(3.0), torch.arange(6.0)).flip(1).double()
    )
    assert_same_derivatives(
        lambda x, t: nthgrad.warp_affine(x, t, (3, 6), units="pixels").flatten(2),
        lambda x, t: at_pixels(x.expand(3, -1, -1, -1), lattice @ t.mT),
        (image, theta),
        "rr",
    )


def test_splatting_a_list_of_points_is_the_adjoint():
    values, points, image = randn(2, 3, 7), 2 * randn(1, 7, 3), randn(2, 3, 2, 3, 4)
    splat = nthgrad.grid_splat(values, points, (2, 3, 4), units="pixels")
    assert_close((splat * image).sum(), (values * at_pixels(image, points)).sum())


@pytest.mark.parametrize("prefilter", [False, True])
def test_a_jets_fill(prefilter):
    image, points, options = (
        randn(1, 2, 4, 5),
        2 * randn(1, 6, 2),
        {"fill": randn(2), "prefilter": prefilter},
    )
    sample = partial(nthgrad.grid_sample, image, mode="bspline2", units="pixels", **options)
    value, slopes = nthgrad.grid_sample_jet(image, points, 1, "bspline2", units="pixels", **options)
    step = torch.tensor([1e-6, 0], dtype=torch.float64)
    assert_close(value, sample(points))
    assert_close(slopes[..., 0], (sample(points + step) - sample(points - step)) / 2e-6)


@pytest.mark.parametrize("degree", [2, 3, 4, 5])
@pytest.mark.parametrize("length", [1, 2, 7, 90, 300])
@pytest.mark.parametrize(
    ("padding", "aligned"), [*((p, False) for p in reference.PADDINGS), ("reflection", True)]
)
@pytest.mark.pairwise
def test_a_prefiltered_spline_passes_through_the_pixels(degree, length, padding, aligned):
    image, fill = randn(1, 2, length), {"fill": 5.0} if padding == "zeros" else {}
    options = f"bspline{degree}", padding, aligned
    got = nthgrad.warp_flow(image, 0 * image[:, :1], *options, prefilter=True, **fill)
    assert_close(got, image, rtol=0, atol=1e-12)


def test_spline_coefficients_are_scipys(backend):
    image = torch.randn(1, 1, 40, 9, 70)
    expected = scipy.ndimage.spline_filter(image[0, 0].numpy(), output=np.float32)
    got = nthgrad.spline_coefficients(image, "bspline3", "reflection", True)
    assert_close(got[0, 0], torch.tensor(expected), rtol=0, atol=3e-5)


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_integers_are_read_as_they_are(backend, dtype, layout):
    image, points = (
        layout(torch.randint(-(2**15), 2**15, (1, 3, 4, 5)).to(dtype)),
        2 + randn(1, 19, 2),
    )
    assert_same_derivatives(
        partial(nthgrad.grid_sample, image, units="pixels"),
        partial(at_pixels, image.double()),
        [points],
        "r",
    )


def most_likely(sample, labels, count):
    return sample(F.one_hot(labels.long()[:, 0], count).movedim(-1, 1).double()).argmax(1, True)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic", "bspline2"])
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (nthgrad.grid_sample, (2, 30, 3)),
        (nthgrad.warp_affine, (1, 3, 4)),
        (nthgrad.warp_flow, (2, 3, 4, 5, 6)),
    ],
)
def test_the_label_with_the_largest_indicator_wins(monkeypatch, mode, function, shape):
    monkeypatch.setattr(nthgrad.sampling._lookup.portable, "_PIECE", 2000)
    labels, position = torch.randint(5, (2, 1, 4, 5, 6), dtype=torch.uint8), randn(*shape)
    outside = F.one_hot(torch.tensor(3), 5).double()
    expected = most_likely(lambda x: function(x, position, mode=mode, fill=outside), labels, 5)
    assert_close(function(labels, position, mode=mode, fill=3, labels=True), expected.byte())


def test_labels_keep_all_their_bits_under_vmap():
    labels, flows = torch.tensor([[[2**62 + 1, -7]]]), torch.tensor([0.4, 0.6]).view(2, 1, 1, 1)
    warp = torch.func.vmap(
        lambda flow: nthgrad.warp_flow(labels, flow.expand(1, 1, 2), labels=True)
    )
    assert warp(flows).flatten().tolist() == [2**62 + 1, -7, -7, 0]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"units": "mm"}, ValueError, "units must be"),
        ({"mode": "half-up"}, ValueError, "mode must be"),
        ({"fill": 1.0, "padding_mode": "border"}, ValueError, "must be 'zeros' with a fill"),
        ({"fill": torch.ones(3)}, ValueError, "fill must have shape"),
        ({"fill": 256, "labels": True}, ValueError, "fill must be a label of torch.uint8"),
        ({"prefilter": True, "labels": True}, ValueError, "prefilter must be False"),
        ({"input": torch.ones(1, 2, 4), "labels": True}, TypeError, "input must be integer"),
    ],
)
def test_bad_options_are_named(options, error, words):
    given = {"input": torch.ones(1, 2, 4, dtype=torch.uint8), "grid": torch.zeros(1, 1, 1)}
    with pytest.raises(error, match=words):
        nthgrad.grid_sample(**given | options)
