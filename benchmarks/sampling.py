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


def _near_identity(image: Tensor) -> Tensor:
    dims = image.ndim - 2
    return torch.eye(dims, dims + 1) + 0.05 * torch.randn(len(image), dims, dims + 1)


def _affine_points(image: Tensor) -> Tensor:
    return F.affine_grid(_near_identity(image), list(image.shape), align_corners=False)


def _clustered_points(image: Tensor) -> Tensor:
    return torch.randn(len(image), 64, 64, 64, 3).tanh()


def _uniform_points(image: Tensor) -> Tensor:
    return torch.rand(len(image), 512, 256, 2) * 2 - 1


@dataclass
class Workload:
    name: str
    shape: tuple[int, ...]
    targets: tuple[float | None, ...]  # For forward, step and second, as far as they are run.
    position: Callable[[Tensor], Tensor] = _affine_points
    mode: str = "bilinear"
    memory_format: torch.memory_format = torch.contiguous_format

    def inputs(self) -> tuple[Tensor, Tensor]:
        torch.manual_seed(0)
        image = torch.randn(self.shape).contiguous(memory_format=self.memory_format)
        return image, self.position(image)

    def operators(self) -> tuple[Operator, Operator]:
        """Return ours and PyTorch's."""
        sample = partial(F.grid_sample, mode=self.mode, align_corners=False)
        if self.position is not _near_identity:
            return partial(nthgrad.grid_sample, mode=self.mode), sample
        return nthgrad.warp_affine, lambda x, theta: sample(x, F.affine_grid(theta, x.shape, False))


_IMAGE, _BRAIN = (8, 3, 345, 456), (1, 1, 160, 192, 160)
_FEATURES, _TRIPLANE = (4, 64, 128, 128), (3, 32, 256, 256)
_LAST = torch.channels_last
_REPORTED = (None, None)
WORKLOADS = [
    Workload("volume", (1, 3, 128, 128, 128), (12, 8, 10), _clustered_points),
    Workload("registration", _BRAIN, (10, 7, 50)),
    Workload("image", _IMAGE, (2.5, 3, 10)),
    Workload("image, bicubic", _IMAGE, (2.5, 3, 20), mode="bicubic"),
    Workload("features", _FEATURES, (3, 3.5, 5)),
    Workload("triplane", _TRIPLANE, (4, 5, 5), _uniform_points),
    Workload("warp_affine, image", _IMAGE, (6, 5), _near_identity),
    Workload("warp_affine, registration", _BRAIN, (15, 10), _near_identity),
    Workload("odd registration", (1, 1, 149, 181, 157), (10, 7)),
    Workload("odd image", (7, 3, 333, 471), (2.5, 3)),
    Workload("odd features", (3, 61, 131, 127), (3, 3.5)),
    Workload("channels-last image", _IMAGE, _REPORTED, memory_format=_LAST),
    Workload("channels-last features", _FEATURES, _REPORTED, memory_format=_LAST),
    Workload("channels-last triplane", _TRIPLANE, _REPORTED, _uniform_points, memory_format=_LAST),
]


def _forward_peers(workload: Workload, image: Tensor, position: Tensor) -> dict[str, measure.Job]:
    from benchmarks import sampling_peers  # The GPU benchmark does without these libraries.

    peers = {}
    if workload.position is not _near_identity:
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
    for name, target in zip(("forward", "step", "second"), workload.targets, strict=False):
        run = getattr(passes, name)
        jobs = {"nthgrad": partial(run, ours), "PyTorch": partial(run, theirs)}
        measure.require_agreement(run(ours), run(theirs))
        given = measure.total_bytes(passes.given(name))
        touched = given + measure.total_bytes(run(ours))
        if name == "forward":
            jobs |= {"copy": measure.copy_job(touched), **_forward_peers(workload, *inputs)}
        else:
            peaks = [given + measure.peak_bytes(job) for job in jobs.values()]
            memory.append(" / ".join(f"{peak / touched:.2f}" for peak in peaks))
        times = measure.best_times(jobs)
        mine = times["nthgrad"]
        speed += [milliseconds(mine), ratio(times["PyTorch"] / mine, target)]
        if name == "forward":
            for peer in ("ONNX Runtime", "OpenCV"):
                others.append(ratio(times[peer] / mine) if peer in times else "")
            others.append(ratio(mine / times["copy"]))
    return speed, others, memory


def _small_calls() -> list[list[str]]:
    inputs = torch.randn(1, 3, 15, 16), torch.rand(1, 10, 10, 2) * 2 - 1
    passes = Passes(inputs, nthgrad.grid_sample(*inputs))
    theirs = partial(F.grid_sample, align_corners=False)
    rows = []
    for run in (passes.forward, passes.step):
        jobs = {"ours": partial(run, nthgrad.grid_sample), "theirs": partial(run, theirs)}
        mine, other = measure.best_times(jobs).values()
        rows.append([run.__name__, f"{mine * 1e6:.1f}", f"{other * 1e6:.1f}", ratio(mine / other)])
    return rows


def _first_calls() -> list[list[str]]:
    calls = {
        "2D bilinear": (2, "nthgrad.grid_sample(x, grid)"),
        "3D bicubic": (3, "nthgrad.grid_sample(x, grid, 'bicubic')"),
        "3D bspline3 with its Hessian": (3, "nthgrad.grid_sample_jet(x, grid, 2, 'bspline3')"),
    }
    setup = "x, grid = torch.ones(1, 3, *[8] * {0}), torch.zeros(1, *[8] * {0}, {0})"
    return [
        [name, f"{measure.first_call_seconds(setup.format(dims), call):.2f}"]
        for name, (dims, call) in calls.items()
    ]


def run(selected: Callable[[str], bool]) -> None:
    rows = [_measure(workload) for workload in WORKLOADS if selected(workload.name)]
    print_table(
        "Grid sampling: our milliseconds, and times faster than PyTorch (target)",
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
    if selected("tiny"):
        header = ["Pass", "ours, µs", "PyTorch, µs", "times slower"]
        print_table("A tiny call", header, _small_calls())
    if selected("first call"):
        print_table("The first call in a new process", ["Kernel", "seconds"], _first_calls())
