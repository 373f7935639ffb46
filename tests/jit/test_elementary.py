"""The kernels' elementary functions against mpmath, and at special values against C's."""

import functools
import math
from typing import NamedTuple

import mpmath as mp
import numpy as np
import pytest
import scipy.special
import torch
from llvmlite import binding

from nthgrad._core.operands import Layout
from nthgrad._jit import elementary
from nthgrad._jit.llvm import compiler, launch, target
from nthgrad._jit.llvm.builder import Builder
from nthgrad._jit.numbers import F32, F64
from nthgrad._jit.triton.launch import Launch

NAMES, BINARY = elementary.__all__, ("pow", "atan2")
MOST_ULPS = {"erfc": 6, "tan": 5}  # The others have 4.
DTYPES = {F32: np.float32, F64: np.float64}
COUNT = 1024


def _each(x, y):
    return [getattr(elementary, n)(*(x, y)[: 1 + (n in BINARY)]) for n in NAMES]


class Spec(NamedTuple):
    real: object
    lanes: object


def write_all(builder, spec):
    with builder.loop(0, builder.integer("count"), spec.lanes or 1) as at:
        x, y, out = (builder.pointer(name, spec.real) + at for name in ("x", "y", "out"))
        for row, result in enumerate(_each(x.load(spec.lanes), y.load(spec.lanes))):
            (out + builder.integer("count") * row).store(result)


def write_tiles(kernel, _):
    at, count = kernel.lanes([COUNT], 0), kernel.integer("count")
    for row, result in enumerate(_each(kernel.load("x", at), kernel.load("y", at))):
        kernel.store("out", at + count * row, result)


def run(where, real, x, y):
    """Return a row of results for each function."""
    out = np.empty((len(NAMES), len(x)), x.dtype)
    tensors = dict(zip(("x", "y", "out"), map(torch.from_numpy, (x, y, out)), strict=True))
    if where == "triton":
        layouts = {name: Layout(t.shape, t.stride(), t.dtype) for name, t in tensors.items()}
        Launch(write_tiles, None, layouts, {"count": len(x)}, 1).by_place([*tensors])(
            [*tensors.values()]
        )
        return out
    host = target.host()
    if where == "plain" and "x86" in binding.get_process_triple():  # No FMA, and no rounding.
        host = target.Target("x86-64", "", 128, False)
    spec = Spec(real, None if where == "scalar" else host.lanes(real))
    kernel = compiler.compiled(write_all, spec, host)
    numbers = {name: tensor.data_ptr() for name, tensor in tensors.items()} | {"count": len(x)}
    launch.start(kernel, launch.packed(kernel, numbers), 1)
    return out


def drawn(dtype, count, seed=0):
    """Return points of every size, and near where functions cancel, vanish or overflow."""
    draw, info, n = np.random.default_rng(seed), np.finfo(dtype), count // 8
    low, high = math.log(info.smallest_subnormal), math.log(info.max)
    sign = functools.partial(draw.choice, [-1, 1], n)
    quarters = np.round(2 ** draw.uniform(0, 26, n))
    parts = [
        np.exp(draw.uniform(low, high, n)) * sign(),
        np.exp(draw.uniform(-20, 20, n)) * sign(),
        draw.uniform(-1.5, 1.5, n),
        draw.uniform(-4, 30, n) * sign(),
        draw.uniform(low - 1, high + 1, n),
        draw.choice([low, high, -high, math.log(info.tiny)], n) + draw.uniform(-1.5, 1.5, n),
        (1 + np.exp(draw.uniform(math.log(info.eps), 0, n)) * sign()) * sign(),
        quarters * (math.pi / 2),
    ]
    x = np.concatenate(parts).astype(dtype)
    # The floats that lie closest to multiples of π / 2.
    hard = [math.ldexp(6381956970095103, 797), 45.553093477052, 321307.9594422229]
    x[:3] = hard if dtype == np.float64 else [math.ldexp(16367173, 72), 252.8982, 4.712389]
    with np.errstate(all="ignore"):
        filling = draw.uniform(low - 1, high + 1, count) / np.log(np.abs(x).astype(float))
    filling = np.where(x < 0, np.round(filling), filling)  # Powers that fill the whole range.
    y = np.where((draw.random(count) < 0.6) & np.isfinite(filling), filling, draw.permutation(x))
    return x, y.astype(dtype)


def _exact(name, x, y):
    if name == "pow" and x and abs(size := y * math.log(abs(x))) > 800:
        sign = math.nan if x < 0 and y % 1 else -1 if x < 0 and y % 2 else 1
        return mp.exp(math.copysign(800, size)) * sign
    if name in ("exp", "expm1", "sinh", "cosh", "erfc"):
        x = min(max(x, -800), 800)  # mpmath takes long to say that it is out of range.
    value = getattr(mp, "power" if name == "pow" else name)(*(x, y)[: 1 + (name in BINARY)])
    return mp.nan if isinstance(value, mp.mpc) else value


@functools.cache
def expected(real):
    """Return the points, and the values as a rounded part and a rest in its last place."""
    x, y = drawn(DTYPES[real], COUNT)
    with mp.workprec(100), np.errstate(all="ignore"):
        exact = np.array([[*map(_exact, [n] * COUNT, x.tolist(), y.tolist())] for n in NAMES])
        rounded = exact.astype(float).astype(x.dtype)
        units = np.nan_to_num(np.spacing(abs(rounded)), nan=1)
        return x, y, rounded, ((exact - rounded.astype(float)) / units.astype(float)).astype(float)


@pytest.fixture(params=["vector", "scalar", "plain", "triton"])
def where(request):
    if request.param == "triton":
        request.getfixturevalue("interpreter")
    return request.param


@pytest.mark.parametrize("real", DTYPES, ids=["float32", "float64"])
def test_whole_range_against_mpmath(where, real):
    x, y, rounded, rest = expected(real)
    got = run(where, real, x, y)
    with np.errstate(all="ignore"):
        errors = abs((got - rounded) / np.spacing(abs(rounded)) - rest)
    if where == "triton":  # The interpreter's sine is NumPy's, which the hardest angle defeats.
        errors[:, 0] = 0
    is_same = (got == rounded) | (np.isnan(got) & np.isnan(rounded))
    worst = dict(zip(NAMES, np.where(is_same, 0, errors).max(1), strict=True))
    assert {n: e for n, e in worst.items() if not e <= MOST_ULPS.get(n, 4)} == {}


@pytest.mark.parametrize("real", DTYPES, ids=["float32", "float64"])
def test_special_values_are_cs(where, real):
    info = np.finfo(DTYPES[real])
    sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 1.5, 2, 3, 1000, 1001, info.max]
    sizes += [1 / info.eps - 0.5, 1 / info.eps + 1, 2 / info.eps + 2, math.inf, math.nan]
    values = np.array(sizes, DTYPES[real])
    x, y = (each.flatten() for each in np.meshgrid(*[np.concatenate([values, -values])] * 2))
    for name, got in zip(NAMES, run(where, real, x, y), strict=True):
        function = getattr(scipy.special if "erf" in name else np, name)
        with np.errstate(all="ignore"):
            right = function(*np.array([x, y], float)[: 1 + (name in BINARY)]).astype(x.dtype)
        np.testing.assert_allclose(got, right, 5 * info.eps, info.smallest_subnormal, err_msg=name)
        assert (np.signbit(got) == np.signbit(right))[~np.isnan(right)].all(), name


def test_a_lane_does_not_depend_on_its_neighbours():
    x, y = drawn(np.float64, COUNT)
    order = np.random.default_rng(0).permutation(COUNT)
    mixed = run("vector", F64, x[order], y[order])
    np.testing.assert_array_equal(mixed, run("vector", F64, x, y)[:, order])


def test_sin_and_cos_share_their_reduction(tmp_path):
    builder = Builder(target.host())
    x = builder.pointer("x", F64)
    angle = x.load(4)
    first, between = elementary.sin(angle), elementary.exp(angle)
    x.store(first * between * elementary.cos(angle))
    compiler._compile(builder.source(), builder.target, tmp_path / "kernel")
    lines = (tmp_path / "kernel.ll").read_text().splitlines()
    assert sum("call" in line and "_by_lane" in line for line in lines) == 1
