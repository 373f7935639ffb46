import random

import numpy as np
import pytest
import scipy.ndimage
import torch
from torch.testing import assert_close

import nthgrad
from nthgrad import check, ndimage
from tests.ndimage.calls import MODES, by_scipy, drawn_call
from tests.sampling.cases import randn


@pytest.mark.filterwarnings("ignore:It is recommended", "ignore:zoom")
@pytest.mark.parametrize("name", ndimage.__all__)
@pytest.mark.parametrize("where", ["auto", "portable"])
@pytest.mark.parametrize("count", [25, pytest.param(400, marks=pytest.mark.slow)])
@pytest.mark.thinned
def test_drawn_calls_match_scipy(name, where, count):
    for seed in range(count):
        rng, numbers = random.Random(f"{name} {where} {seed}"), np.random.default_rng(seed)
        shape, arguments, options = drawn_call(name, rng, numbers)
        image = numbers.normal(0, 1, shape)
        expected = by_scipy(name, image, arguments, options)
        with nthgrad.backend(where):
            got = getattr(ndimage, name)(image, *arguments, **options)
        assert isinstance(got, np.ndarray)
        np.testing.assert_allclose(got, expected, 0, 1e-9, err_msg=f"{shape} {arguments} {options}")


@pytest.mark.parametrize(
    "dtype", ["uint8", "int16", "uint32", "float32", ">f8", "complex64", "bool"]
)
@pytest.mark.parametrize(
    ("name", "argument"), [("zoom", 1.37), ("rotate", 17), ("gaussian_filter", 1)]
)
def test_dtypes_and_rounding(dtype, name, argument):
    image = np.random.default_rng(0).uniform(0, 255, (20, 23)) * (1 if dtype != "bool" else 0)
    image = image.astype(dtype)[::-1]
    expected = getattr(scipy.ndimage, name)(image, argument)
    got = getattr(ndimage, name)(image, argument)
    assert got.dtype == expected.dtype
    np.testing.assert_allclose(got, expected, 0, 2e-3)


def test_further_axes_ride_along():
    image, matrix = np.random.default_rng(0).normal(size=(2, 4, 3, 5, 6)), np.eye(5)
    matrix[np.ix_([1, 3, 4], [1, 3, 4])] += np.arange(9).reshape(3, 3) / 19
    expected = scipy.ndimage.affine_transform(image, matrix, mode="mirror")
    np.testing.assert_allclose(
        ndimage.affine_transform(image, matrix, mode="mirror"), expected, 0, 1e-12
    )


def test_output_is_filled():
    output = np.empty((3, 3), np.int16)
    assert ndimage.shift(np.full((3, 3), 2.5), 0, output, order=1) is output
    assert (output == 3).all()


@pytest.mark.parametrize("mode", ["constant", "grid-constant"])
def test_a_nan_outside_stays_outside(mode):
    got = ndimage.shift(torch.ones(5), 1.5, order=1, mode=mode, cval=np.nan)
    assert_close(got, torch.tensor([np.nan, np.nan, 1, 1, 1]), equal_nan=True)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, p, c: ndimage.map_coordinates(x, 2 * p, cval=c), [(3, 4), (2, 5), ()]),
        (lambda x, m: ndimage.affine_transform(x, m, order=2, mode="wrap"), [(3, 4), (2, 3)]),
        (lambda x, s, c: ndimage.shift(x, s, mode="grid-constant", cval=c), [(4,), (1,), ()]),
        (lambda x, a: ndimage.rotate(x, 30 * a, reshape=False, order=1), [(3, 4), ()]),
        (lambda x, c: ndimage.gaussian_filter(x, 1, 1, mode="constant", cval=c), [(3, 4), ()]),
        (lambda x: ndimage.zoom(x, 1.5).sin(), [(3, 4)]),
    ],
)
@pytest.mark.thinned
def test_derivatives(function, shapes):
    check.assert_derivatives(
        function, [randn(*shape) if shape else randn(1)[0] for shape in shapes], require="all"
    )


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: ndimage.zoom(x, 2, order=6), "order must be from 0 to 5"),
        (lambda x: ndimage.zoom(x, 2, mode="edge"), "mode must be one of"),
        (lambda x: ndimage.zoom(x, (1, 2, 3)), "zoom must have 1 or 2 entries"),
        (lambda x: ndimage.zoom(x, 1e7), "must fit in this machine's"),
        (lambda x: ndimage.zoom(x, 2, x), "output must have shape"),
        (lambda x: ndimage.shift(x, np.nan), "shift must be finite"),
        (lambda x: ndimage.rotate(x, 1, (0, -2)), "two different axes"),
        (lambda x: ndimage.affine_transform(x, np.ones((3, 3))), "must end with the row"),
        (lambda x: ndimage.map_coordinates(x[None, None], np.ones((4, 1))), "1 to 3 axes"),
        (lambda x: ndimage.gaussian_filter(x, 1e30), "the radius"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises(ValueError, match=words):
        call(np.ones((2, 3)))


def test_a_matrix_with_fewer_columns_cuts_a_slice():
    volume, matrix = np.random.default_rng(0).random((5, 6, 7)), [[1, 0.2], [0.3, 0], [0, 1.1]]
    given = volume, matrix, (0.1, 2, 0.3), (4, 5)
    assert_close(ndimage.affine_transform(*given), scipy.ndimage.affine_transform(*given))


def test_zoom_warns_of_a_mode_that_ends_too_soon():
    with pytest.warns(UserWarning, match="grid-constant"):
        ndimage.zoom(np.ones(3), 2, grid_mode=True)


@pytest.mark.parametrize("mode", MODES)
def test_ties_outside_fall_as_in_scipy(mode):
    line, halves = np.arange(4.0), np.arange(-20, 20, 0.5)
    for name, given in [
        ("map_coordinates", [[halves]]),
        ("affine_transform", [[[0.5]], -20, (80,)]),
    ]:
        expected = getattr(scipy.ndimage, name)(line, *given, order=0, mode=mode)
        assert_close(getattr(ndimage, name)(line, *given, order=0, mode=mode), expected)
