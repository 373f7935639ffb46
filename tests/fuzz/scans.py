"""Random calls of `resize`, `resample`, `ndimage`, `flow.invert`, and the samplers' extras."""

import warnings
from functools import partial

import numpy as np
import scipy.ndimage
import torch
import torch.nn.functional as F

import nthgrad
from nthgrad import flow, ndimage
from tests.fuzz import draws
from tests.ndimage.calls import by_scipy, drawn_call
from tests.sampling import reference

_INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32]
_INTEGERS += [torch.int64]
_MODES = ["nearest", "bilinear", "bicubic", "bspline2", "bspline3", "bspline5"]


def _image(rng, shape, dtype):
    """Return an image in a drawn layout, and its values."""
    values = torch.randn(shape, dtype=torch.float64)
    values = values if dtype.is_floating_point else (values * 20 + 60).clamp(0, 120)
    image = draws.place(rng, values.to(dtype))
    return image, image.double().contiguous()


def _shape(rng, dims, most):
    return [draws.length(rng, int(most ** (1 / dims))) for _ in range(dims)]


def _assert_stored(got, expected, steps=0):
    """An integer is the nearest to the real value, or has been cut off in so many `steps`."""
    if got.is_floating_point():
        size = max(1, expected.abs().max()) if expected.numel() else 1
        slack = size * max(4 * torch.finfo(got.dtype).eps, 2e-9 if got.itemsize == 8 else 2e-5)
    else:
        expected = expected.clamp(torch.iinfo(got.dtype).min, float(torch.iinfo(got.dtype).max))
        slack = max(0.5, steps) + 1e-3
    draws.assert_within(got.double(), expected, float(slack))


def _of_ndimage(rng):
    name = rng.choice(ndimage.__all__)
    numbers = np.random.default_rng(rng.getrandbits(32))
    shape, arguments, options = drawn_call(name, rng, numbers, rng.choice([0, 3000, 40000]))
    dtype = rng.choice(draws.DTYPES + _INTEGERS)
    if name.startswith("gaussian") and not dtype.is_floating_point:
        options |= {"order": 0, "cval": 7}
    image, values = _image(rng, shape, dtype)
    with warnings.catch_warnings(action="ignore"):
        expected = torch.from_numpy(by_scipy(name, values.numpy(), arguments, options).copy())
        call = partial(getattr(ndimage, name), **options)
        steps = len(shape) * name.startswith("gaussian")
        _assert_stored(call(image, *arguments), expected, steps)
        if dtype == torch.float64 and expected.numel():
            _assert_adjoint(rng, lambda x: call(x, *arguments), image, expected)


def _assert_adjoint(rng, function, image, expected):
    """⟨g, f(x) − f(0)⟩ = ⟨f′ᵀ g, x⟩, since each of these functions is linear but for a constant."""
    result, pull = torch.func.vjp(function, image)
    _assert_stored(result, expected)
    cotangent = draws.place(rng, torch.randn(result.shape, dtype=result.dtype))
    moved = result - function(torch.zeros_like(image))
    slack = 1e-11 * (1 + (cotangent * result).abs().sum().item())
    draws.assert_within((pull(cotangent)[0] * image).sum(), (cotangent * moved).sum(), slack)


def _of_resize(rng):
    dims = rng.randint(1, 3)
    channels = rng.choice([1, 1, 2, 3, 4, 5, 16, 70])
    old, new = (_shape(rng, dims, 1e5 / channels) for _ in range(2))
    dtype = rng.choice(draws.DTYPES + _INTEGERS)
    image, values = _image(rng, (rng.randint(1, 2), channels, *old), dtype)
    linear = ["linear", "bilinear", "trilinear"][dims - 1]
    options = {"mode": rng.choice([linear, "area", "nearest-exact", *["bicubic"] * (dims == 2)])}
    if options["mode"] in (linear, "bicubic"):
        options["align_corners"] = rng.random() < 0.3
        options["antialias"] = dims == 2 and min(new) > 1 and rng.random() < 0.5
    if options["mode"] == "nearest-exact":  # PyTorch's own rounds its positions to float32.
        expected = values
        for axis, (m, n) in enumerate(zip(old, new, strict=True), 2):
            expected = expected.index_select(axis, (2 * torch.arange(n) + 1) * m // (2 * n))
    elif options["mode"] == "linear":  # So does its choice of a cell, which shows on long axes.
        (m,), (n,) = old, new
        at = (
            np.linspace(0, m - 1, n)
            if options["align_corners"]
            else (np.arange(n) + 0.5) * m / n - 0.5
        )
        expected = torch.tensor(np.apply_along_axis(partial(np.interp, at, range(m)), 2, values))
    else:
        expected = F.interpolate(values, new, **options)
    call = partial(nthgrad.resize, size=new, **options)
    _assert_stored(call(image, dtype=rng.choice([None, dtype])), expected)
    if dtype == torch.float64:
        _assert_adjoint(rng, call, image, expected)


def _of_samplers(rng):
    dims, labels, channels = (
        rng.randint(1, 3),
        rng.random() < 0.5,
        rng.choice([1, 1, 2, 3, 4, 6, 7]),
    )
    dtype = rng.choice(_INTEGERS + [torch.float64] * 7 * (not labels))
    size, mode = _shape(rng, dims, 3000), rng.choice(_MODES[: 6 - dims])
    image, values = _image(rng, (rng.randint(1, 2), channels, *size), dtype)
    if labels:
        image = draws.place(rng, (values // 30).to(dtype))
        values = image.double().contiguous()
    padding = rng.choice(["zeros", "border", "reflection", "circular"]) if labels else "zeros"
    options = mode, padding, rng.random() < 0.5
    theta = (
        torch.eye(dims, dims + 1).double() + 0.3 * torch.randn(len(image), dims, dims + 1).double()
    )
    points = _shape(rng, dims, 1500)
    grid, fill = nthgrad.affine_grid(theta, points, options[2]), 2 if padding == "zeros" else None
    extras = {"fill": fill, "labels": labels}
    if rng.random() < 0.5:
        got = nthgrad.warp_affine(
            image, draws.place(rng, theta, overlapping=False), points, *options, **extras
        )
    else:
        grid = draws.place(rng, grid)
        got = nthgrad.grid_sample(image, grid, *options, **extras)
    if labels:
        marks = [(values == n).double() - float(n == fill) for n in range(5)]
        shares = torch.stack(
            [reference.grid_sample(m, grid, *options) + (n == fill) for n, m in enumerate(marks)]
        )
        assert (shares.gather(0, got.long()[None])[0] >= shares.amax(0) - 1e-5).all()
    else:
        _assert_stored(got, reference.grid_sample(values - fill, grid, *options) + fill)
    nthgrad.grid_sample(image, draws.with_hostile(rng, grid), *options, **extras)
    nthgrad.warp_affine(image, draws.with_hostile(rng, theta), points, *options, **extras)


def _of_resample(rng):
    """Against SciPy at the same positions, one axis's mode at a time."""
    dims, dtype = rng.randint(1, 3), rng.choice([torch.float32, torch.float64, torch.int16])
    old, new = (_shape(rng, dims, 20000) for _ in range(2))
    image, values = _image(rng, old, dtype)
    matrix = np.diag([*(m / n * rng.uniform(0.8, 1.2) for m, n in zip(old, new, strict=True)), 1])
    matrix[:-1] += rng.choice([0, 0.1]) * torch.randn(dims, dims + 1).numpy()
    matrix[:-1, -1] += torch.randn(dims).numpy() + 0.001
    order = rng.choice([0, 1, 3])
    thick = [rng.random() < 0.3 for _ in old]
    modes = ["nearest" if t else {0: "nearest", 1: "bilinear", 3: "bspline3"}[order] for t in thick]
    at = np.tensordot(matrix[:-1], [*np.indices(new), np.ones(new)], 1)
    inside = np.all([(x >= -0.5) & (x <= n - 0.5) for x, n in zip(at, old, strict=True)], 0)
    margin = np.min([abs(abs(x - (n - 1) / 2) - n / 2) for x, n in zip(at, old, strict=True)], 0)
    at = [
        np.floor(x + 0.5).clip(0, n - 1) if t else x for x, t, n in zip(at, thick, old, strict=True)
    ]
    boundary = "mirror" if order == 3 else "nearest"
    expected = scipy.ndimage.map_coordinates(values.numpy(), at, order=order, mode=boundary)
    got = nthgrad.resample(image, np.eye(dims + 1), matrix, new, mode=modes, fill=-5).volume
    if "nearest" not in modes:  # Or the matrix is only known as a header knows it.
        is_clear = torch.from_numpy(margin > 0.02)
    else:
        is_clear = torch.from_numpy(margin > 0.02) & (max(*old, *new) < 30)
    _assert_stored(got[is_clear], torch.from_numpy(np.where(inside, expected, -5))[is_clear])


def _of_invert(rng):
    dims, dtype = rng.randint(1, 3), rng.choice([torch.float32, torch.float64])
    size = [n + 1 for n in _shape(rng, dims, 5000)]
    coarse = torch.randn(rng.randint(1, 2), dims, *[2] * dims, dtype=dtype).clamp(-1, 1)
    field = draws.place(rng, nthgrad.resize(coarse, size) * min(size) / 14, overlapping=False)
    miss = flow.compose(field, flow.invert(field))
    draws.assert_within(miss, 0 * miss, 20 * torch.finfo(dtype).eps * max(size))


def case(rng):
    rng.choice(
        [_of_ndimage] * 4 + [_of_resize] * 3 + [_of_samplers, _of_resample] * 2 + [_of_invert]
    )(rng)
