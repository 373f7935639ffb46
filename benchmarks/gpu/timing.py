"""Time and memory on a GPU."""

import statistics
import time

import torch

from benchmarks.measure import Job

_SECONDS = 0.05  # For each measurement.


def wall_seconds(job: Job) -> float:
    """Return the time of a call in a loop, where Python and the device work side by side."""

    def each_of(count: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            job()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    count = max(1, int(_SECONDS / 3 / each_of(1)))
    return statistics.median(each_of(count) for _ in range(3))


def kernels(job: Job, repeats: int = 3) -> dict[str, float]:
    """Return the device's own seconds for one call, by the kernel's name."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            job()
        torch.cuda.synchronize()
    found: dict[str, float] = {}
    for event in profile.profiler.kineto_results.events():
        if event.device_type() == torch.autograd.DeviceType.CUDA:
            found[event.name()] = found.get(event.name(), 0) + event.duration_ns() / repeats / 1e9
    return found


def kernel_seconds(job: Job) -> float:
    return sum(kernels(job).values())


def peak_bytes(job: Job) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    job()
    return torch.cuda.max_memory_allocated() - before


def copy_bandwidth() -> float:
    """Return the bytes that a large copy reads and writes in a second."""
    source, destination = torch.randn(2, 1 << 28, device="cuda")
    return 2 * source.nbytes / wall_seconds(lambda: destination.copy_(source))
