"""Images and scans as people have them: their dtypes, layouts, headers and edges."""

import math
from functools import partial

import numpy as np
import pytest
import scipy.ndimage
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import nthgrad
from nthgrad import check, flow, ndimage
from nthgrad._core import kept
from tests.derivatives import value_and_gradients
from tests.memory import channels_last, peak_bytes, reversed_axes
from tests.sampling.cases import randn
from tests.sampling.test_resizing import oblique

_EYE = np.eye(4)


@pytest.mark.parametrize(("slices", "spacing", "count"), [(155, 2, 78), (1, 3, 1), (7, 0.3, 23)])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bspline3"])
def test_a_new_spacing_has_no_dark_edge(backend, slices, spacing, count, mode):
    volume = nthgrad.resample(np.ones((slices, 2, 2)), _EYE, spacing=(spacing, 1, 1), mode=mode)[0]
    np.testing.assert_allclose(volume, np.ones((count, 2, 2)), 1e-14)


def test_a_headers_rounding_decides_no_size():
    for _ in range(20):
        affine = oblique([3, 1, 1])
        for matrix in affine, affine.float():
            assert len(nthgrad.resample(torch.ones(15, 1, 1), matrix, spacing=2).volume) == 23


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint32, torch.int64])
def test_nearest_keeps_large_labels(backend, dtype):
    label = torch.iinfo(dtype).max - 2
    volume = torch.full((1, 1, 4, 5, 3), label, dtype=dtype)
    turned = _EYE + np.eye(4, k=1) * [0, 0.01, 0.01, 0]
    for got in (
        nthgrad.resample(volume, _EYE, spacing=0.7, mode="nearest").volume,
        nthgrad.resample(volume, _EYE, turned, mode="nearest").volume,
        nthgrad.resize(volume, 6, "nearest"),
        ndimage.rotate(volume[0, 0], 30, order=0, mode="nearest"),
    ):
        assert got.dtype == dtype
        assert {*got.flatten().tolist()} == {label}


@pytest.mark.parametrize("mode", ["bilinear", "bspline3"])
def test_a_scan_on_its_own_grid_is_unchanged(mode):
    volume, affine = randn(5, 6, 7), oblique([1, 0.7, 2])
    volume[2, 3, 4] = math.nan
    got = nthgrad.resample(volume, affine, affine, mode=mode).volume
    assert_close(got, volume, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("where", ["cpu", "portable"])
def test_halved_labels_tie_towards_the_smallest(where):
    labels, affine = torch.randint(3, (8, 6, 10)), oblique([1, 1, 1]).float()
    blocks = F.one_hot(labels).view(4, 2, 3, 2, 5, 2, 3).sum((1, 3, 5))
    with nthgrad.backend(where):
        halved, target = nthgrad.resample(labels, affine, spacing=2, labels=True)
        again = nthgrad.resample(labels, affine, target, (4, 3, 5), labels=True).volume
    assert_close((halved, again), (blocks.argmax(-1),) * 2)


def test_a_prefiltered_resize_repeats_the_outermost_pixels(backend):
    image = randn(9, 40)
    expected = scipy.ndimage.zoom(image, (2, 1.5), mode="nearest", grid_mode=True)
    got = nthgrad.resize(image[None, None], (18, 60), "bspline3", prefilter=True)
    np.testing.assert_allclose(got[0, 0], expected, 0, 1e-12)


def test_rounding_spoils_no_flat_region(backend):
    for sigma in 0.7, 1, 2, 3.3:
        assert (ndimage.gaussian_filter(np.full((9, 9), 255, np.uint8), sigma) == 255).all()
    square = np.pad(np.ones((30, 30), bool), 3)
    assert np.array_equal(ndimage.rotate(square, 90), square)
    assert ndimage.zoom(np.ones(26), 12 / 26, order=1)[-1] == 1
    slope = ndimage.gaussian_filter(np.full((6, 6), 5.0), 1, (1, 0), mode="constant", cval=5)
    assert abs(slope).max() < 1e-15


def test_vmap_refuses_angles_with_unlike_shapes():
    image, angles = randn(4, 9), torch.tensor([10.0, 60.0])
    with pytest.raises(ValueError, match="one shape for all entries"):
        torch.vmap(partial(ndimage.rotate, image))(angles)
    turn = partial(ndimage.rotate, image, reshape=False)
    assert_close(torch.vmap(turn)(angles), torch.stack([turn(10), turn(60)]))


def test_arguments_as_numpy_gives_them():
    volume = np.asfortranarray(np.arange(24, dtype=">u2").reshape(1, 4, 6))[::-1]
    spacing, plain = np.array([2.0, 2.0, 1.0])[::-1], volume.astype(float)
    options = {"fill": np.float32(0), "mode": "nearest"}
    got, affine = nthgrad.resample(volume, _EYE.astype(">f4"), spacing=spacing, **options)
    np.testing.assert_array_equal(got, plain[:, 1::2, 1::2])
    np.testing.assert_array_equal(np.diag(affine), [1, 2, 2, 1])
    plain.flags.writeable = False
    blurred = ndimage.gaussian_filter(plain, np.float32(1), axes=np.int64(1))
    np.testing.assert_allclose(blurred, scipy.ndimage.gaussian_filter1d(plain, 1, 1))
    for dtype in np.uint16, np.uint32:
        labels = np.array([[[7, 60000]]], dtype)
        assert nthgrad.resize(labels, np.int64(4), labels=True).tolist() == [[[7, 7, 60000, 60000]]]


@pytest.mark.parametrize("where", ["cpu", "portable"])
def test_a_quarter_turn_has_an_inverse(where):
    y, x = torch.meshgrid(*[torch.arange(12.0) - 5.5] * 2, indexing="ij")
    with nthgrad.backend(where):
        inverse, status = flow.invert(torch.stack([-y - x, x - y])[None], return_status=True)
        assert_close(flow.invert(torch.stack([-y - x, x - y])[None]), inverse)
    assert_close(inverse, torch.stack([y - x, -x - y])[None])
    assert status.converged.all()


@pytest.mark.parametrize("aligned", [False, True])
def test_a_resized_flow_moves_as_far(aligned):
    field = torch.tensor([1.0, -3.0]).view(1, 2, 1, 1).expand(1, 2, 5, 9)
    got = flow.resize(field, (9, 25) if aligned else (10, 27), align_corners=aligned)
    assert_close(got[0, :, 3, 4], torch.tensor([3.0, -6.0]))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "area", "nearest-exact"])
@pytest.mark.parametrize("factors", [(1.7, 0.45), (1.05, 2)])
def test_scale_factor_equals_interpolate(backend, mode, factors):
    options, image = {"scale_factor": factors, "mode": mode}, randn(1, 2, 7, 12)
    functions = (partial(f, **options) for f in (nthgrad.resize, F.interpolate))
    assert_close(*(value_and_gradients(function, image) for function in functions))


def test_a_long_average_keeps_its_digits():
    signal = torch.rand(1, 1, 500_000)
    assert_close(nthgrad.resize(signal, 1, "area"), signal.double().mean(-1, True).float())


def test_resize_rounds_into_integers(backend):
    image = torch.randint(256, (1, 3, 9, 7), dtype=torch.uint8)
    exact = F.interpolate(image.double(), (13, 11), mode="bicubic").clamp(0, 255)
    got = nthgrad.resize(channels_last(image), (13, 11), "bicubic", dtype=torch.uint8)
    assert got.dtype == torch.uint8
    assert (got - exact).abs().max() < 0.501


def test_argmax_never_holds_all_classes():
    logits = randn(1, 40, 12, 12, 12)
    expected = F.interpolate(logits, 50, mode="trilinear")
    job = partial(nthgrad.resize, logits, 50, argmax=True)
    assert_close(job(), expected.argmax(1, keepdim=True))
    assert peak_bytes(job) < expected.nbytes / 2


@pytest.mark.parametrize("tilt", [0, 0.02])
@pytest.mark.parametrize("where", ["cpu", "portable"])
def test_a_mode_for_each_axis(where, tilt):
    volume, target = randn(4, 9, 9), np.diag([0.4, 0.8, 0.8, 1])
    target[1, 2] = tilt
    with nthgrad.backend(where):
        modes = "nearest", "bspline3", "bspline3"
        got = nthgrad.resample(volume, _EYE, target, (8, 9, 9), mode=modes).volume
    planes = [scipy.ndimage.affine_transform(x, target[1:3, 1:3], mode="mirror") for x in volume]
    np.testing.assert_allclose(got, [planes[round(0.4 * n)] for n in range(8)], 0, 1e-10)


def test_antialias_blurs_the_axes_that_shrink():
    volume = randn(12, 5, 6).numpy()
    got = nthgrad.resample(volume, _EYE, spacing=(3, 1, 1), antialias=True).volume
    expected = scipy.ndimage.gaussian_filter1d(volume, 1, 0, mode="nearest")[1::3]
    np.testing.assert_allclose(got, expected, 0, 1e-13)


def test_a_name_of_scipys_says_where_it_is():
    with pytest.raises(ImportError, match=r"import scipy\.ndimage"):
        from nthgrad.ndimage import label  # noqa: F401
    with pytest.raises(AttributeError, match=r"import scipy\.ndimage"):
        ndimage.median_filter  # noqa: B018


_TURN = (_EYE + np.eye(4, k=1) * 0.1)[1:, 1:].tolist()
_CALLS = {
    "nearest": lambda x: nthgrad.resize(x, (5, 9), "nearest"),
    "labels": lambda x: nthgrad.resize((3 * x).short(), (5, 9), labels=True) + 0 * x.sum(),
    "prefilter": lambda x: nthgrad.resize(x, (5, 9), "bspline3", prefilter=True),
    "resample": lambda x: nthgrad.resample(x, _EYE[1:, 1:], _TURN, fill=2.0).volume,
    "gaussian": lambda x: ndimage.gaussian_filter(x, (0, 0, 1, 2), mode="constant", cval=1),
    "zoom": lambda x: ndimage.zoom(x, (1, 1, 1.5, 0.7)),
    "shift": lambda x: ndimage.shift(x, (0, 0, 1.5, -2), order=1, cval=3),
    "rotate": lambda x: ndimage.rotate(x, 20, (2, 3), order=1),
}


@pytest.mark.parametrize("name", _CALLS)
@pytest.mark.thinned
def test_compiled_and_meta_calls_keep_values_and_layout(name):
    torch.compiler.reset()
    call, image = _CALLS[name], channels_last(randn(2, 3, 6, 7))
    compiled, expected = torch.compile(call, fullgraph=True, backend="aot_eager"), call(image)
    assert_close(value_and_gradients(compiled, image), value_and_gradients(call, image))
    assert_close(compiled(image), expected)
    assert expected.is_contiguous(memory_format=torch.channels_last)
    assert call(image.to("meta")).stride() == expected.stride()


@pytest.mark.parametrize("options", [{}, {"mode": ("nearest", "bicubic")}, {"labels": True}])
def test_a_compiled_resample_reads_its_size_from_the_matrix(options):
    def call(image, affine):
        return nthgrad.resample(image, affine, spacing=1.0, **options).volume

    torch.compiler.reset()
    compiled, image = torch.compile(call, fullgraph=True, backend="aot_eager"), randn(1, 2, 5, 6)
    image = (3 * image).long() if "labels" in options else image
    for step, rows in (2.0, 10), (0.6, 3):
        affine = torch.tensor([step, 1, 1]).diag()
        assert compiled(image, affine).shape == (1, 2, rows, 6)
        assert_close(compiled(image, affine), call(image, affine))


def test_compiled_calls_check_their_matrices():
    def call(affine):
        return nthgrad.resample(torch.ones(3, 3), affine, torch.eye(3)).volume

    torch.compiler.reset()
    compiled = torch.compile(torch.vmap(call), fullgraph=True, backend="aot_eager")
    assert compiled(torch.eye(3).repeat(2, 1, 1)).eq(1).all()
    for diagonal, problem in (
        ([1, math.nan, 1], "be finite"),
        ([1, 1, 2.0], "end with the row"),
        ([1, 0.0, 1], "not be singular"),
    ):
        with pytest.raises(RuntimeError, match=f"affine must {problem}"):
            compiled(torch.stack([torch.eye(3), torch.tensor(diagonal).diag()]))


@pytest.mark.parametrize(("mode", "period"), [("grid-wrap", 7), ("reflect", 14), ("mirror", 12)])
def test_a_far_shift_of_a_periodic_image_is_right_or_refused(mode, period):
    signal, far = torch.arange(7.0) ** 2, 2**40 * period + 1.25
    expected = torch.tensor(scipy.ndimage.shift(signal.numpy(), 1.25, order=1, mode=mode))
    moving = torch.tensor(far, dtype=torch.float64, requires_grad=True)
    for shift in far, moving:
        assert_close(ndimage.shift(signal, shift, order=1, mode=mode), expected)
        with pytest.raises(ValueError, match=r"shift must stay within 2\*\*47 pixels"):
            ndimage.shift(signal, 1024 * shift, mode=mode)
    assert_close(
        ndimage.map_coordinates(signal, torch.arange(7)[None] - moving, order=1, mode=mode),
        expected,
    )
    with pytest.raises(ValueError, match="matrix and offset must stay within"):
        ndimage.affine_transform(signal, [2.0**46], mode=mode)


def test_resize_compiles_once_for_all_sizes():
    torch.compiler.reset()
    graphs = []

    def counting(graph, _):
        graphs.append(graph)
        return graph

    def doubled(x):
        return nthgrad.resize(x, (2 * x.shape[2], 11))

    compiled = torch.compile(doubled, fullgraph=True, dynamic=True, backend=counting)
    for image in randn(2, 3, 5, 7), randn(2, 3, 8, 11), randn(4, 3, 6, 9):
        assert_close(
            compiled(image), F.interpolate(image, (2 * image.shape[2], 11), mode="bilinear")
        )
    assert len(graphs) == 1


def test_memory_follows_the_job():
    signal = torch.randn(200_000, requires_grad=True)
    assert (
        peak_bytes(lambda: ndimage.gaussian_filter(signal, 10).sum().backward()) < 5 * signal.nbytes
    )
    volume, points = reversed_axes(torch.ones(80, 80, 80, dtype=torch.int16)), torch.rand(3, 100)
    assert peak_bytes(lambda: ndimage.map_coordinates(volume, points, order=1)) < 2000
    assert ndimage.zoom(volume, 0.5, order=1).stride() == (1, 40, 1600)


def test_a_prefilters_margin_is_held_only_as_far_as_it_is_read():
    volume = torch.rand(24, 24, 24, dtype=torch.float64)
    for mode in "nearest", "grid-constant":
        zoomed = partial(ndimage.zoom, volume, 1.1, mode=mode, cval=2.0)
        assert peak_bytes(zoomed) < 2 * (volume.nbytes + zoomed().nbytes)
        for order, shift in (3, 0.3), (5, (-4.9, 7.2, 0)), (4, 11.5), (5, -40):
            expected = scipy.ndimage.shift(volume.numpy(), shift, None, order, mode, 2.0)
            found = ndimage.shift(volume, shift, None, order, mode, 2.0)
            assert_close(found.numpy(), expected, rtol=0, atol=1e-13)


def test_kept_tables_are_bounded(monkeypatch):
    monkeypatch.setattr(kept, "MOST_BYTES", 1 << 20)
    signal = torch.randn(1, 1, 20_000, requires_grad=True)
    for size in range(9000, 9010):
        nthgrad.resize(signal, size).sum().backward()
    assert 0 < sum(size for _, size in kept._entries.values()) <= 1 << 20


@pytest.mark.parametrize(
    "function",
    [
        lambda x: nthgrad.resize(x, (2, 5), "area"),
        lambda x: flow.resize(x, scale_factor=1.5),
        lambda x: ndimage.gaussian_filter1d(x, 1, order=1, mode="mirror"),
        lambda x: nthgrad.resample(x, np.eye(3), _TURN, mode=("nearest", "bspline2")).volume,
    ],
)
def test_derivatives(function):
    check.assert_derivatives(lambda x: function(x).sin(), randn(1, 2, 3, 4), require="all")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "got neither"),
        ({"scale_factor": (1, -2)}, "positive numbers"),
        ({"size": 2, "dtype": torch.complex64}, "dtype must be"),
        ({"size": 2, "argmax": True, "dtype": torch.bool}, "1 to 2 channels"),
        ({"size": 2, "mode": "area", "align_corners": True}, "align_corners must be False"),
    ],
)
def test_bad_options_of_resize_are_named(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        nthgrad.resize(torch.ones(1, 3, 4, 4), **options)


def test_labels_under_transforms():
    labels, theta = torch.randint(3, (4, 1, 1, 6, 5)), randn(4, 1, 2, 3)
    warp = partial(nthgrad.warp_affine, labels=True)
    expected = warp(labels[:, 0], theta[:, 0])[:, None]
    assert_close(torch.vmap(warp)(labels, theta), expected)

    def weighted(top):
        return (warp(labels[0], top) * top.sum()).sum()

    for transform in (
        torch.func.grad,
        torch.func.jacfwd,
        lambda f: torch.func.functionalize(torch.func.grad(f)),
    ):
        assert (transform(weighted)(theta[0]) == expected[0].sum()).all()
