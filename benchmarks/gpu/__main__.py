"""nthgrad on an NVIDIA GPU, beside PyTorch and others.

Kernel time is the device's own, summed by the profiler. Wall time includes Python.
"""

import argparse

import torch

from benchmarks.gpu import timing
from benchmarks.gpu.contests import Contest, contests
from benchmarks.measure import print_table, ratio

HEADER = ["Workload", "Pass", "Peer", "kernel µs", "×", "wall µs", "×", "of copy", "× less memory"]


def cells(contest: Contest, bandwidth: float) -> list[str]:
    walls, kernels, peaks = (
        [measured(contest.ours), measured(contest.theirs)]
        for measured in (timing.wall_seconds, timing.kernel_seconds, timing.peak_bytes)
    )
    return [
        contest.stage,
        contest.peer,
        f"{kernels[0] * 1e6:.0f}",
        ratio(kernels[1] / kernels[0]),
        f"{walls[0] * 1e6:.0f}",
        ratio(walls[1] / walls[0]),
        f"{contest.touched / kernels[0] / bandwidth:.0%}" if contest.touched else "",
        ratio(peaks[1] / peaks[0]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("words", nargs="*", default=[""], help="run the workloads that contain one")
    words = parser.parse_args().words
    if not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU, and PyTorch sees none")
    bandwidth = timing.copy_bandwidth()
    print(
        f"PyTorch {torch.__version__}, {torch.cuda.get_device_name()}, "
        f"copying {bandwidth / 1e9:.0f} GB/s\n"
    )
    rows = (
        [name, *cells(contest, bandwidth)]
        for name, build in contests().items()
        if any(word in name for word in words)
        for contest in build()
    )
    print_table("Times faster than the peer, and share of the copy's bandwidth", HEADER, rows)


if __name__ == "__main__":
    main()
