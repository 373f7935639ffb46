"""The Triton kernels on an NVIDIA GPU, beside PyTorch, at 8 times the CPU workloads' batch.

    python -m benchmarks.gpu [words]

Kernel time is the device's own, summed by the profiler. Wall time includes launching.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parent.parent / "src"))  # It runs from a bare checkout.

import nthgrad
from benchmarks import attention, filtering, measure, sampling
from benchmarks.measure import Job, Operator, Passes, ratio

_SCALE = 8
_PASSES = ("forward", "step", "second")


class Workload(NamedTuple):
    name: str
    inputs: Sequence[Tensor]
    ours: Operator
    theirs: Operator
    has_second: bool


def workloads(selected: Callable[[str], bool], device: str) -> Iterator[Workload]:
    for workload in sampling.WORKLOADS:
        if selected(workload.name):
            inputs = [torch.cat([tensor.to(device)] * _SCALE) for tensor in workload.inputs()]
            yield Workload(workload.name, inputs, *workload.operators(), workload.has_second)
    shapes = {
        name: (lv, batch * _SCALE, q, torch.float32)
        for name, (lv, batch, q, _) in attention.WORKLOADS.items()
    }
    for dtype in (torch.float32, torch.float16):
        shapes[f"attention, 4×300 queries, {dtype}"] = attention.ENCODER, 4, 300, dtype
    for name, (levels, batch, queries, dtype) in shapes.items():
        if selected(name):
            inputs = [t.to(device, dtype) for t in attention.make_inputs(levels, batch, queries)]
            yield Workload(name, inputs, *attention.operators(levels), True)
    for name in filter(selected, (*filtering.WORKLOADS, filtering.ACTIVATION)):
        yield Workload(name, *filtering.contestants(name, _SCALE, device), False)


def wall_seconds(job: Job) -> float:
    times = []
    for _ in range(6):
        torch.cuda.synchronize()
        start = time.perf_counter()
        job()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def kernel_seconds(job: Job, repeats: int = 3) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            job()
        torch.cuda.synchronize()
    kernels = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    return sum(event.device_time_total for event in kernels) / repeats / 1e6


def peak_bytes(job: Job) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    job()
    return torch.cuda.max_memory_allocated() - before


def rows(workload: Workload, bandwidth: float) -> Iterator[list[str]]:
    name, inputs, ours, theirs, has_second = workload
    passes = Passes(inputs, ours(*inputs), len(inputs[:2]) - 1)

    def portable(*given: Tensor) -> Tensor:
        with nthgrad.backend("portable"):
            return ours(*given)

    for stage in _PASSES[: 3 if has_second else 2]:
        run, peer, label = getattr(passes, stage), theirs, "PyTorch"
        try:
            expected = run(peer)
        except RuntimeError as error:
            if "not implemented" not in str(error):
                raise
            peer, label = portable, "portable; PyTorch has no such derivative"
            expected = run(peer)
        results = run(ours)
        if (
            inputs[0].dtype == torch.float32
        ):  # PyTorch finds half-precision cells in half precision.
            measure.require_agreement(results, expected)
        touched = measure.total_bytes([*passes.given(stage), *results])
        del results, expected
        jobs = partial(run, ours), partial(run, peer)
        walls, kernels, peaks = (
            [*map(f, jobs)] for f in (wall_seconds, kernel_seconds, peak_bytes)
        )
        yield [
            name,
            stage,
            f"{kernels[0] * 1e6:.0f}",
            ratio(kernels[1] / kernels[0]),
            f"{walls[0] * 1e6:.0f}",
            ratio(walls[1] / walls[0]),
            f"{touched / kernels[0] / bandwidth:.0%}",
            " / ".join(f"{peak / 2**20:.0f}" for peak in peaks),
            label,
        ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("words", nargs="*", default=[""], help="run the workloads that contain one")
    words = parser.parse_args().words
    if not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU, and PyTorch sees none")
    source, destination = torch.ones(2, 1 << 28, device="cuda")
    bandwidth = 2 * source.nbytes / kernel_seconds(lambda: destination.copy_(source), 10)
    print(
        f"PyTorch {torch.__version__}, {torch.cuda.get_device_name()}, "
        f"copying {bandwidth / 1e9:.0f} GB/s\n"
    )
    header = [
        "Workload",
        "Pass",
        "kernel µs",
        "×",
        "wall µs",
        "×",
        "of copy",
        "peak MiB: ours / peer",
        "Peer",
    ]
    with nthgrad.backend("triton"):
        chosen = workloads(lambda name: any(word in name for word in words), "cuda")
        table = [row for workload in chosen for row in rows(workload, bandwidth)]
    measure.print_table(
        "Times faster than the peer, and share of the copy's bandwidth", header, table
    )


if __name__ == "__main__":
    main()
