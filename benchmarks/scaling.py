"""Long runs and large inputs: memory stays flat, and cost follows the work."""

import multiprocessing
import random
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
from torch import Tensor

import nthgrad
from benchmarks import measure
from benchmarks.measure import print_table, ratio
from tests.memory import peak_bytes

Problem = tuple[measure.Operator, list[Tensor]]
_CALLS, _READINGS = 100_000, 10


def _sampling(rows: int, columns: int, channels: int) -> Problem:
    grid = torch.rand(1, rows, columns, 2) / torch.tensor([columns, rows])  # Half a pixel at most.
    grid += nthgrad.affine_grid(torch.eye(2, 3)[None], (rows, columns))
    return nthgrad.grid_sample, [torch.randn(1, channels, rows, columns), grid]


def _attention(rows: int, columns: int, channels: int) -> Problem:
    pixels = rows * columns
    centres = nthgrad.affine_grid(torch.eye(2, 3)[None], (rows, columns)) / 2 + 0.5
    spread = torch.randn(1, pixels, 1, 1, 4, 2) / torch.tensor([columns, rows])
    locations = centres.view(1, pixels, 1, 1, 1, 2) + spread
    inputs = [torch.randn(1, pixels, 1, channels), locations, torch.rand(1, pixels, 1, 1, 4)]
    return lambda value, *rest: nthgrad.ms_deform_attn(value, [(rows, columns)], *rest), inputs


def _resampling(rows: int, columns: int, channels: int) -> Problem:
    inputs = [torch.randn(1, channels, rows, columns), torch.randn(4, 4)]
    return partial(nthgrad.upfirdn2d, up=2, padding=2), inputs


def _activation(rows: int, columns: int, channels: int) -> Problem:
    inputs = [torch.randn(1, channels, rows, columns), torch.randn(channels)]
    return partial(nthgrad.bias_act, act="swish"), inputs


# Each builder, with the rows, columns and channels of its smaller problem. Even that is larger
# than the processor's cache, which would otherwise account for the ratio.
PROBLEMS: dict[str, tuple[Callable[[int, int, int], Problem], tuple[int, int, int]]] = {
    "grid_sample": (_sampling, (4096, 1024, 3)),
    "ms_deform_attn": (_attention, (512, 512, 32)),
    "upfirdn2d": (_resampling, (512, 512, 32)),
    "bias_act": (_activation, (512, 512, 64)),
}


def _step(operator: measure.Operator, inputs: list[Tensor]) -> tuple[Tensor, ...]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = operator(*leaves)
    return torch.autograd.grad(output, leaves, output.detach())


def _resident_mebibytes() -> list[float]:
    """Return the process's peak memory after each tenth of a long run of changing sizes."""
    rng, readings = random.Random(0), []
    builders = [build for build, _ in PROBLEMS.values()]
    for call in range(1, _CALLS + 1):
        build = builders[call % len(builders)]
        _step(*build(rng.randint(1, 48), rng.randint(1, 48), rng.randint(1, 12)))
        if call % (_CALLS // _READINGS) == 0:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            readings.append(peak / 2 ** (20 if sys.platform == "darwin" else 10))
    return readings


def _tenfold(name: str) -> list[str]:
    build, (rows, *others) = PROBLEMS[name]
    jobs = {str(scale): partial(_step, *build(rows * scale, *others)) for scale in (1, 10)}
    small, large = measure.best_times(jobs, rounds=3).values()
    less, more = map(peak_bytes, jobs.values())
    return [name, measure.milliseconds(small), ratio(large / small), ratio(more / less)]


def run(selected: Callable[[str], bool]) -> None:
    if selected("scaling, tenfold"):
        header = ["Operator", "step, ms", "time, ×", "peak memory, ×"]
        print_table("Ten times the work", header, map(_tenfold, PROBLEMS))
    if selected("scaling, long run"):
        # A forked child would inherit the peak of the other benchmarks.
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
            readings = pool.submit(_resident_mebibytes).result()
        calls = [f"{_CALLS * (part + 1) // _READINGS:,}" for part in range(_READINGS)]
        title = "Peak resident MiB after this many steps of changing sizes"
        print_table(title, calls, [[f"{reading:.0f}" for reading in readings]])
