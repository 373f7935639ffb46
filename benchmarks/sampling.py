"""Grid sampling on the CPU, beside PyTorch, ONNX Runtime and OpenCV."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import nthgrad
from benchmarks import measure
from benchmarks.measure import Operator, Passes, milliseconds, print_table, ratio
from benchmarks.sampling_points import (
    affine,
    clustered,
    lookup_windows,
    near_identity,
    turned,
    uniform,
)
from tests.memory import peak_bytes


@dataclass
class Workload:
    name: str
    shape: tuple[int, ...]
    position: Callable[[Tensor], Tensor] = affine
    mode: str = "bilinear"
    padding: str = "zeros"
    memory_format: torch.memory_format = torch.contiguous_format
    has_second: bool = False  # Whether the second order is timed too.

    def inputs(self) -> tuple[Tensor, Tensor]:
        torch.manual_seed(0)
        image = torch.randn(self.shape).contiguous(memory_format=self.memory_format)
        return image, self.position(image)

    def operators(self) -> tuple[Operator, Operator]:
        """Return ours and PyTorch's."""
        options = {"mode": self.mode, "padding_mode": self.padding, "align_corners": False}
        sample = partial(F.grid_sample, **options)
        if self.position is not near_identity:
            return partial(nthgrad.grid_sample, **options), sample
        return nthgrad.warp_affine, lambda x, theta: sample(x, F.affine_grid(theta, x.shape, False))


_IMAGE, _BRAIN = (8, 3, 345, 456), (1, 1, 160, 192, 160)
_FEATURES, _TRIPLANE = (4, 64, 128, 128), (3, 32, 256, 256)
_LAST = torch.channels_last
_uniform_points = partial(uniform, size=(512, 256))
WORKLOADS = [
    Workload("volume", (1, 3, 128, 128, 128), clustered, has_second=True),
    Workload("registration", _BRAIN, has_second=True),
    Workload("image", _IMAGE, has_second=True),
    Workload("image, bicubic", _IMAGE, mode="bicubic", has_second=True),
    Workload("features", _FEATURES, has_second=True),
    Workload("triplane", _TRIPLANE, _uniform_points, has_second=True),
    Workload("warp_affine, image", _IMAGE, near_identity),
    Workload("warp_affine, registration", _BRAIN, near_identity),
    Workload("odd registration", (1, 1, 149, 181, 157)),
    Workload("odd image", (7, 3, 333, 471)),
    Workload("odd features", (3, 61, 131, 127)),
    Workload("channels-last image", _IMAGE, memory_format=_LAST),
    Workload("channels-last features", _FEATURES, memory_format=_LAST),
    Workload("channels-last triplane", _TRIPLANE, _uniform_points, memory_format=_LAST),
]
_PHOTOS = (32, 3, 224, 224)
EVERYDAY = [
    Workload("tiny", (1, 3, 15, 16), partial(uniform, size=(10, 10))),
    Workload("digits", (64, 1, 28, 28), turned),
    Workload("thumbnails", (128, 3, 32, 32), turned),
    Workload("crops", (4, 3, 96, 96), turned),
    Workload("augmentation", _PHOTOS, turned),
    Workload("augmentation, reflection", _PHOTOS, turned, padding="reflection"),
    Workload("augmentation, nearest", _PHOTOS, turned, mode="nearest"),
    Workload("RAFT's lookup, fine", (7040, 1, 55, 128), lookup_windows),
    Workload("RAFT's lookup, coarse", (7040, 1, 6, 16), lookup_windows),
    Workload("mask points", (100, 1, 256, 256), partial(uniform, size=(12544, 1))),
    Workload("keypoints", (1, 256, 60, 80), partial(uniform, size=(1, 500))),
    Workload("coarse flow", (4, 196, 7, 16)),
]


def _forward_peers(workload: Workload, image: Tensor, position: Tensor) -> dict[str, measure.Job]:
    from benchmarks import sampling_peers  # The GPU benchmark does without these libraries.

    peers = {}
    if workload.position is not near_identity:
        if image.is_contiguous():
            peers["ONNX Runtime"] = sampling_peers.onnx_runtime(image, position, workload.mode)
        if image.ndim == 4:
            peers["OpenCV"] = sampling_peers.opencv(image, position, workload.mode)
    return peers


def _measure(workload: Workload) -> tuple[list[str], list[str], list[str]]:
    """Return the workload's row of each table."""
    inputs, (ours, theirs) = workload.inputs(), workload.operators()
    passes = Passes(inputs, ours(*inputs))
    speed, others, memory = [workload.name], [workload.name], [workload.name]
    for name in ("forward", "step", "second")[: 3 if workload.has_second else 2]:
        run = getattr(passes, name)
        jobs = {"nthgrad": partial(run, ours), "PyTorch": partial(run, theirs)}
        measure.require_agreement(run(ours), run(theirs))
        given = measure.total_bytes(passes.given(name))
        touched = given + measure.total_bytes(run(ours))
        if name == "forward":
            jobs |= {"copy": measure.copy_job(touched), **_forward_peers(workload, *inputs)}
        else:
            peaks = [given + peak_bytes(job) for job in jobs.values()]
            memory.append(" / ".join(f"{peak / touched:.2f}" for peak in peaks))
        times = measure.best_times(jobs)
        mine = times["nthgrad"]
        speed += [milliseconds(mine), ratio(times["PyTorch"] / mine)]
        if name == "forward":
            for peer in ("ONNX Runtime", "OpenCV"):
                others.append(ratio(times[peer] / mine) if peer in times else "")
            others.append(ratio(mine / times["copy"]))
    return speed, others, memory


def _measure_everyday(workload: Workload) -> list[str]:
    inputs, (ours, theirs) = workload.inputs(), workload.operators()
    output = ours(*inputs)
    passes, copy = Passes(inputs, output), measure.copy_job(measure.total_bytes([*inputs, output]))
    mine, floor = measure.best_times({"ours": partial(passes.forward, ours), "copy": copy}).values()
    row = [workload.name, ratio(mine / floor)]
    for run in (passes.forward, passes.step):
        row += measure.race(run, ours, theirs)
    return row


def _first_calls() -> list[list[str]]:
    calls = {
        "2D nearest": (2, "nthgrad.grid_sample(x, grid, 'nearest')"),
        "2D bilinear": (2, "nthgrad.grid_sample(x, grid)"),
        "3D bicubic": (3, "nthgrad.grid_sample(x, grid, 'bicubic')"),
        "3D bspline3 with its Hessian": (3, "nthgrad.grid_sample_jet(x, grid, 2, 'bspline3')"),
    }
    setup = "x, grid = torch.ones(1, 3, *[8] * {0}), torch.zeros(1, *[8] * {0}, {0})"
    return [
        [name, *map(milliseconds, measure.first_call_seconds(setup.format(dims), call))]
        for name, (dims, call) in calls.items()
    ]


def run(selected: Callable[[str], bool]) -> None:
    rows = [_measure(workload) for workload in WORKLOADS if selected(workload.name)]
    print_table(
        "Grid sampling: our milliseconds, and times faster than PyTorch",
        ["Workload", "forward", "×", "step", "×", "second", "×"],
        [row[0] for row in rows],
    )
    print_table(
        "Forward: times faster than other samplers, and multiple of a copy's time",
        ["Workload", "ONNX Runtime", "OpenCV", "copy"],
        [row[1] for row in rows],
    )
    print_table(
        "Peak memory over the size of inputs and outputs: ours / PyTorch's",
        ["Workload", "step", "second"],
        [row[2] for row in rows],
    )
    print_table(
        "Everyday shapes: our milliseconds, and times faster than PyTorch",
        ["Workload", "forward over a copy", "forward", "×", "step", "×"],
        [_measure_everyday(each) for each in EVERYDAY if selected(f"everyday, {each.name}")],
    )
    if selected("first call"):
        header = ["Kernel", "compiled, ms", "from the cache on disk, ms"]
        print_table("The first call in a new process", header, _first_calls())
