"""Timing, peak memory and tables."""

import itertools
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from torch import Tensor

Job = Callable[[], object]
Operator = Callable[..., Tensor]

_SETTLE_SECONDS = 0.02  # For the previous contestant's idle threads to stop spinning.


def clock() -> Callable[[], float]:
    """On one thread, count only the time for which it runs, so that other programs matter less."""
    return time.process_time if torch.get_num_threads() == 1 else time.perf_counter


def best_times(
    jobs: Mapping[str, Job], rounds: int = 5, seconds_per_turn: float = 0.1
) -> dict[str, float]:
    """Return each job's best time in seconds. The jobs take turns, after one untimed call."""
    for job in jobs.values():
        job()
    best, now = dict.fromkeys(jobs, math.inf), clock()
    for _, (name, job) in itertools.product(range(rounds), jobs.items()):
        time.sleep(_SETTLE_SECONDS)
        deadline = now() + seconds_per_turn
        while (start := now()) < deadline:
            result = job()
            best[name] = min(best[name], now() - start)
            del result
    return best


def total_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def copy_job(touched_bytes: int) -> Job:
    """Return a copy, between buffers that exist, that reads and writes this many bytes in all."""
    source, destination = torch.ones(2, touched_bytes // 8)
    return lambda: destination.copy_(source)


def first_call_seconds(setup: str, call: str) -> list[float]:
    """Time `call` in a new process with an empty kernel cache, and then in a second process."""
    program = f"""
import time, torch, nthgrad
{setup}
start = time.perf_counter()
{call}
print(time.perf_counter() - start)
"""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"NTHGRAD_CACHE": folder}
        command = [sys.executable, "-c", program]
        return [float(subprocess.check_output(command, env=environment)) for _ in range(2)]


class Passes:
    """An operator's forward, step and second-order jobs on fixed inputs."""

    def __init__(self, inputs: Sequence[Tensor], output: Tensor, coordinates: int = 1) -> None:
        self._inputs = inputs
        self._leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        self._coordinates = self._leaves[coordinates]
        self._cotangent = torch.randn_like(output)
        self._direction = torch.randn_like(self._coordinates)

    def forward(self, operator: Operator) -> tuple[Tensor, ...]:
        return (operator(*self._inputs),)

    def step(self, operator: Operator) -> tuple[Tensor, ...]:
        output = operator(*self._leaves)
        return output, *torch.autograd.grad(output, self._leaves, self._cotangent)

    def second(self, operator: Operator) -> tuple[Tensor, ...]:
        output = operator(*self._leaves)
        (slope,) = torch.autograd.grad(
            output, self._coordinates, self._cotangent, create_graph=True
        )
        return output, slope, *torch.autograd.grad(slope, self._leaves, self._direction)

    def given(self, name: str) -> list[Tensor]:
        """Return the tensors that go into a pass."""
        extra = [self._cotangent, self._direction]
        return [*self._inputs, *extra[: ("forward", "step", "second").index(name)]]


def require_agreement(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> None:
    """Refuse to time two different computations.

    A few points round into a neighbouring cell, where slopes differ, so this takes the mean.
    """
    for mine, other in zip(ours, theirs, strict=True):
        gap, size = (mine - other).abs().mean().item(), other.abs().mean().item()
        if not gap <= 0.02 * size:
            raise AssertionError(f"results of size {size:.2g} differ by {gap:.2g} on average")


def race(
    run: Callable[[Operator], Sequence[Tensor]], ours: Operator, theirs: Operator
) -> list[str]:
    """Return two cells of a table: our time, and the peer's divided by it."""
    require_agreement(run(ours), run(theirs))
    mine, other = best_times({"ours": lambda: run(ours), "theirs": lambda: run(theirs)}).values()
    return [milliseconds(mine), ratio(other / mine)]


def ratio(measured: float) -> str:
    return f"{measured:.{2 if measured < 3 else 1 if measured < 20 else 0}f}"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 0.1 else f"{seconds * 1e3:.0f}"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*header, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*map(Text, row))
    if table.row_count:
        console = Console(width=160)
        console.print(Text(title, "bold"))
        console.print(table)
