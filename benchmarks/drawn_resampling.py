"""Drawn calls of every function that resamples, each with a new size, width or angle.

A call is timed once for each of a few such numbers, as augmentation would make it.
"""

import math
import random
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np
import scipy.ndimage
import SimpleITK as sitk
import torch
import torch.nn.functional as F
from torch import Tensor

import nthgrad
from benchmarks.measure import Job, clock, milliseconds, print_table, ratio
from nthgrad import flow, ndimage
from tests.memory import channels_last, peak_bytes, reversed_axes

CALLS, _VARIANTS, _SHORTEST = 240, 5, 1e-4
_DTYPES = torch.uint8, torch.int16, torch.float32, torch.float32, torch.float64
_BOUNDARIES = "constant", "grid-constant", "nearest", "mirror", "reflect", "grid-wrap", "wrap"
_BORDERS = {"nearest": cv2.BORDER_REPLICATE, "mirror": cv2.BORDER_REFLECT_101}
_BORDERS |= {"reflect": cv2.BORDER_REFLECT, "grid-constant": cv2.BORDER_CONSTANT}
_MOST_DIFFERING = 0.02  # Of the pixels: ties, and those at an edge, which peers treat otherwise.
_FARTHEST = 4096
_FLAGS = cv2.INTER_NEAREST, cv2.INTER_LINEAR


class Drawn(NamedTuple):
    label: str
    input_bytes: int
    # Of a number near 1: our call, the one that it replaces, and OpenCV's if it has one.
    jobs: Callable[[float], tuple[Job, Job, Job | None]]


def _size(rng: random.Random, dims: int, channels: int = 1) -> list[int]:
    side = (10 ** rng.uniform(3.7, 6.3) / channels) ** (1 / dims)
    return [max(4, round(side * rng.uniform(0.7, 1.4))) for _ in range(dims)]


def _image(rng: random.Random, shape: list[int], dtype: torch.dtype, *layouts: str) -> Tensor:
    image, layout = (torch.rand(shape) * 200).to(dtype), rng.choice(["", *layouts])
    return {"last": channels_last, "Fortran": reversed_axes}.get(layout, Tensor.contiguous)(image)


def _labels(shape: list[int], count: int) -> Tensor:
    """They have background all around, where the peers do not count the outside as a label."""
    coarse, inner = torch.rand(*shape[:2], *[5] * len(shape[2:])), [n - 2 for n in shape[2:]]
    return F.pad((nthgrad.resize(coarse, inner) * count).byte(), [1, 1] * len(inner))


def _describe(image: Tensor) -> str:
    order = (
        "" if image.is_contiguous() else " Fortran" if image.stride(0) == 1 else " channels-last"
    )
    return f"{str(image.dtype)[6:]}{order} {'×'.join(map(str, image.shape))}"


def _turn(dims: int, size: Any, angle: float) -> Any:
    """Return a matrix in pixels that turns about the centre."""
    matrix, cos, sin = np.eye(dims + 1), math.cos(angle), math.sin(angle)
    for axis in range(dims - 1):
        plane = np.eye(dims + 1)
        plane[axis : axis + 2, axis : axis + 2] = [[cos, -sin], [sin, cos]]
        matrix = plane @ matrix
    matrix[0, :-1] *= 1 + angle / 9
    matrix[:-1, -1] = (np.eye(dims) - matrix[:-1, :-1]) @ np.array(size) / 2
    return matrix


def _resize(rng: random.Random) -> Drawn:
    dims, channels = rng.choice([1, 2, 2, 2, 3]), rng.choice([1, 3, 3, 4, 32])
    dtype, size = rng.choice([*_DTYPES, torch.bfloat16]), _size(rng, dims, channels)
    image = _image(rng, [1, channels, *size], dtype, "last")
    linear = ["linear", "bilinear", "trilinear"][dims - 1]
    mode = rng.choice([linear, linear, "nearest-exact", "area", *["bicubic"] * (dims == 2)])
    antialias = dims == 2 and mode.startswith("bi") and rng.random() < 0.4
    factor = 2 ** (rng.uniform(-4.5, 3) / max(dims, 2))
    has_dtype = dtype.is_floating_point and not (antialias and dtype == torch.bfloat16)
    has_dtype = has_dtype or (dtype == torch.uint8 and dims == 2 and mode != "area")
    flags = {"bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}
    flags["nearest-exact"] = cv2.INTER_NEAREST_EXACT
    is_interleaved = image.movedim(1, -1).is_contiguous() and dtype != torch.bfloat16

    def jobs(change: float) -> tuple[Job, Job, Job | None]:
        new = [max(2, round(n * factor * change)) for n in size]
        theirs = partial(F.interpolate, size=new, mode=mode, antialias=antialias)
        opencv = None
        if dims == 2 and is_interleaved and mode in flags and not antialias:
            array = image[0].movedim(0, -1).numpy()
            opencv = partial(cv2.resize, array, new[::-1], interpolation=flags[mode])
        return (
            partial(nthgrad.resize, image, new, mode, antialias=antialias, dtype=dtype),
            lambda: theirs(image) if has_dtype else theirs(image.float()).to(dtype),
            opencv,
        )

    label = f"resize {mode}{' antialias' * antialias} ×{factor:.2f}, {_describe(image)}"
    return Drawn(label, image.nbytes, jobs)


def _of_ndimage(rng: random.Random) -> Drawn:
    name = rng.choice([*ndimage.__all__, "gaussian_filter", "zoom"])
    dims = rng.randint(1 + (name == "rotate"), 3)
    has_colours = dims == 2 and name in ("gaussian_filter", "zoom", "rotate") and rng.random() < 0.4
    size, rest = _size(rng, dims, 4), [3] * has_colours
    image = _image(rng, size + rest, rng.choice(_DTYPES), *["Fortran"] * (dims > 1))
    array, order, mode = (
        image.numpy(),
        rng.choice([0, 1, 1, 1, 2, 3, 3, 4, 5]),
        rng.choice(_BOUNDARIES),
    )
    if has_colours and order > 1 and mode == "reflect":
        mode = "mirror"  # SciPy's prefilter for the former is inexact on an axis of 3.
    given, amount, count = rng.choice([image, array]), rng.random(), round(10 ** rng.uniform(2, 5))
    is_for_opencv = dims == 2 and image.is_contiguous() and mode in _BORDERS

    def jobs(change: float) -> tuple[Job, Job, Job | None]:
        options: dict[str, Any] = {"order": order, "mode": mode, "cval": 1.0}
        opencv: Job | None = None
        arguments: list[Any] = []
        if name.startswith("gaussian"):
            sigma, options["order"] = 20**amount * change / 2, 0
            arguments = [sigma if name.endswith("1d") else [sigma] * dims + [0] * has_colours]
            if is_for_opencv and name == "gaussian_filter":
                width = 2 * int(4 * sigma + 0.5) + 1
                blur = partial(cv2.GaussianBlur, array, (width, width), sigma)
                opencv = partial(blur, borderType=_BORDERS[mode])
        elif name.startswith("spline"):
            options = {"order": max(order, 2), "mode": mode}
        elif name == "zoom":
            factor = 2 ** ((amount * 4 - 2) / dims) * change
            arguments = [[factor] * dims + [1] * has_colours]
            if dims == 2 and image.is_contiguous() and order < 2:
                new = [round(n * factor) for n in size[::-1]]
                opencv = partial(cv2.resize, array, new, interpolation=_FLAGS[order])
        elif name == "shift":
            arguments = [20 * (amount - 0.5) * change]
        elif name == "map_coordinates":
            arguments = [np.random.default_rng(0).random((dims, count)) * np.c_[size] * change]
        else:
            matrix = _turn(dims, size, amount * change)
            arguments = [matrix] if name != "rotate" else [57 * amount * change, (0, 1), False]
            if is_for_opencv and order < 2:
                flags = _FLAGS[order] | cv2.WARP_INVERSE_MAP
                warp = partial(cv2.warpAffine, array, matrix[[1, 0]][:, [1, 0, 2]], size[::-1])
                opencv = partial(warp, flags=flags, borderMode=_BORDERS[mode])
        return (
            partial(getattr(ndimage, name), given, *arguments, **options),
            partial(getattr(scipy.ndimage, name), array, *arguments, **options),
            opencv,
        )

    detail = f"σ {20**amount / 2:.1f}" if name.startswith("gaussian") else f"order {order}"
    points = 8 * dims * count * (name == "map_coordinates")
    return Drawn(f"{name} {detail} {mode}, {_describe(image)}", image.nbytes + points, jobs)


def _resample(rng: random.Random) -> Drawn:
    dims, mode = rng.choice([2, 3, 3]), rng.choice(["nearest", "bilinear", "bspline3", "labels"])
    size, is_oblique, step = _size(rng, dims, 2), rng.random() < 0.5, rng.uniform(0.7, 2)
    image = _image(rng, size, rng.choice(_DTYPES), "Fortran")
    image = _labels([1, 1, *size], 12)[0, 0] if mode == "labels" else image
    ways = {"nearest": sitk.sitkNearestNeighbor, "bilinear": sitk.sitkLinear}
    ways |= {"bspline3": sitk.sitkBSpline, "labels": sitk.sitkLabelLinear}
    array, scan = image.numpy(), sitk.GetImageFromArray(image.numpy().T)
    options: dict[str, Any] = {"labels": True} if mode == "labels" else {"mode": mode}

    def jobs(change: float) -> tuple[Job, Job, Job | None]:
        target = _turn(dims, size, 0.3 * change * is_oblique) @ np.diag(
            [step * change] * dims + [1]
        )
        new, moved = [max(1, round(n / step / change)) for n in size], sitk.AffineTransform(dims)
        moved.SetMatrix(target[:-1, :-1].flatten().tolist())
        moved.SetTranslation(target[:-1, -1].tolist())
        if not is_oblique:
            theirs = partial(sitk.Resample, scan, new, sitk.Transform(dims, 0), ways[mode])
            theirs = partial(theirs, [0.0] * dims, [step * change] * dims)
        else:
            theirs = partial(sitk.Resample, scan, new, moved, ways[mode])
        return (
            partial(nthgrad.resample, array, np.eye(dims + 1), target, new, **options),
            theirs,
            None,
        )

    return Drawn(
        f"resample {mode}{' oblique' * is_oblique}, {_describe(image)}", image.nbytes, jobs
    )


def _with_extras(rng: random.Random) -> Drawn:
    dims, labels = rng.choice([2, 3]), rng.random() < 0.5
    channels = 1 if labels else rng.choice([1, 3, 8])
    size = _size(rng, dims, channels + 3 * labels)
    image = _image(rng, [1, channels, *size], rng.choice(_DTYPES[:4]), "last")
    image = _labels([1, 1, *size], count := rng.choice([2, 8])) if labels else image
    name = rng.choice(["warp_affine", "grid_sample", *["resize"] * labels])

    def by_pytorch(move: Callable[[Tensor], Tensor]) -> Tensor:
        if not labels:
            return move(image.float() - 9) + 9
        if count == 2:
            return move(image.float()) > 0.5
        return move(F.one_hot(image[:, 0].long(), count).movedim(-1, 1).float()).argmax(1)

    def jobs(change: float) -> tuple[Job, Job, Job | None]:
        extras: dict[str, Any] = {"labels": True} if labels else {"fill": 9.0}
        if name == "resize":
            new, mode = [round(1.3 * change * n) for n in size], ["bilinear", "trilinear"][dims - 2]
            theirs = partial(by_pytorch, partial(F.interpolate, size=new, mode=mode))
            return partial(nthgrad.resize, image, new, **extras), theirs, None
        theta = torch.tensor(_turn(dims, [0] * dims, 0.3 * change)[None, :-1]).float()
        make = partial(F.affine_grid, theta, [*image.shape], False)
        if name == "warp_affine":
            theirs = partial(by_pytorch, lambda x: F.grid_sample(x, make(), align_corners=False))
            return partial(nthgrad.warp_affine, image, theta, **extras), theirs, None
        sample = partial(F.grid_sample, grid=(grid := make()), align_corners=False)
        return (
            partial(nthgrad.grid_sample, image, grid, **extras),
            partial(by_pytorch, sample),
            None,
        )

    grid_bytes = 4 * dims * math.prod(size) * (name == "grid_sample")
    label = f"{name} with {'labels' if labels else 'fill'}, {_describe(image)}"
    return Drawn(label, image.nbytes + grid_bytes, jobs)


def draw(seed: int) -> Drawn:
    rng = random.Random(seed)
    return rng.choice([_resize] * 3 + [_of_ndimage] * 5 + [_resample, _with_extras])(rng)


def _seconds(job: Job | None) -> float:
    start = (now := clock())()
    return math.nan if job is None or job() is None else now() - start


class Row(NamedTuple):
    label: str
    seconds: float
    speed: float  # As a multiple of that of the function that we replace.
    beside_opencv: float
    memory: float


def _as_tensor(result: Any) -> Tensor:
    if isinstance(result, sitk.Image):
        result = sitk.GetArrayFromImage(result).T
    return torch.as_tensor(result[0] if isinstance(result, tuple) else result)


def disagreement(ours: Tensor, theirs: Tensor, is_picked: bool) -> float:
    """Return the share of the pixels that differ by more than rounding. They run from 0 to 200."""
    # SciPy may round an axis's last position out of the image, and PyTorch rounds far ones to
    # float32.
    part = (*(slice(min(length - (length > 4), _FARTHEST)) for length in ours.shape),)
    gaps = (ours[part].double() - theirs.reshape(ours.shape)[part].double()).abs()
    is_coarse = not theirs.is_floating_point() or theirs.dtype == torch.bfloat16
    slack = 0 if is_picked else 3 if is_coarse else 0.02 + max(gaps.shape) / _FARTHEST
    return (~(gaps <= slack)).double().mean().item()


def measure(drawn: Drawn) -> Row:
    variants = [drawn.jobs(1 + 0.013 * (n - 2)) for n in range(_VARIANTS + 1)]
    result = _as_tensor(variants[0][0]())  # It compiles what is new.
    _seconds(variants[0][2])
    start, expected = time.perf_counter(), variants[0][1]()
    is_slow = time.perf_counter() - start > 0.2
    share = disagreement(result, _as_tensor(expected), "labels" in drawn.label)
    if share > _MOST_DIFFERING:
        raise AssertionError(f"{drawn.label}: {share:.1%} of the pixels differ from the peer's")
    times = [
        [_seconds(jobs[place]) for jobs in variants[1 : 2 if place == 1 and is_slow else None]]
        for place in range(3)
    ]
    ours, theirs, opencv = map(statistics.median, times)
    size = drawn.input_bytes + result.nbytes
    return Row(drawn.label, ours, theirs / ours, opencv / ours, peak_bytes(variants[0][0]) / size)


def report(rows: list[Row]) -> None:
    rows = [row for row in rows if row.seconds * row.speed >= _SHORTEST]
    beside = [row for row in rows if not math.isnan(row.beside_opencv)]
    for title, own, field in (
        ("the function that it replaces", rows, "speed"),
        ("OpenCV", beside, "beside_opencv"),
    ):
        ranked = sorted(own, key=lambda row, field=field: getattr(row, field))  # type: ignore[misc]
        lines = [
            [row.label, milliseconds(row.seconds), ratio(getattr(row, field))] for row in ranked
        ]
        mean = statistics.geometric_mean(getattr(row, field) for row in own)
        lines = [[f"geometric mean of {len(own)} calls", "", ratio(mean)], *lines[:5], lines[-1]]
        print_table(
            f"Beside {title}: the worst five and the best", ["call", "ms", "× faster"], lines
        )
    ranked = sorted(rows, key=lambda row: -row.memory)
    lines = [[f"{sum(row.memory > 2 for row in rows)} of {len(rows)} calls", "over 2"]]
    lines += [[row.label, ratio(row.memory)] for row in ranked[:5]]
    print_table("Peak memory", ["call", "÷ (input + result)"], lines)


def _inverses() -> None:
    rows = []
    for size, strength in ((256, 256), 6.0), ((64, 64, 64), 1.0), ((96, 128, 112), 4.0):
        controls = strength * torch.randn(1, len(size), *[7] * len(size))
        field = flow.exponential(flow.from_control_points(controls, size))
        inverse, warp = (
            min(_seconds(job) for _ in range(4))
            for job in (partial(flow.invert, field), partial(nthgrad.warp_flow, field, field))
        )
        rows.append(["×".join(map(str, size)), milliseconds(inverse), ratio(inverse / warp)])
    print_table("flow.invert", ["size", "ms", "in warps of the flow"], rows)


def run(wanted: Callable[[str], bool], seed: int) -> None:
    if wanted("drawn resampling"):
        sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(torch.get_num_threads())
        cv2.setNumThreads(torch.get_num_threads())
        with warnings.catch_warnings(action="ignore"):
            report([measure(draw(seed * CALLS + number)) for number in range(CALLS)])
        _inverses()
