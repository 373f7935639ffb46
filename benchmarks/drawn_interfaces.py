"""Drawn calls of every kernel through each of its interfaces, beside the peer used in the same way.

Under `vmap`, each entry of the batch is a call of its own, and a step gives each its own gradients.
"""

import math
import random
import statistics
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import nthgrad
from benchmarks.kernel_draws import KERNELS, Drawn
from benchmarks.measure import Operator, clock, milliseconds, print_table, ratio, require_agreement

CALLS, _ROUNDS, _TURN_SECONDS = 12, 3, 0.005
_BLOCKS = {"patch()": nthgrad.patch, "any_order()": nthgrad.any_order}
_Job = Callable[[], Sequence[Tensor]]


class Row(NamedTuple):
    kernel: str
    way: str
    label: str
    is_step: bool
    seconds: float
    speed: float  # As a multiple of the peer's, or NaN if it has no such pass.
    added: float  # The seconds beyond those of the kernel's first interface.


def _job(drawn: Drawn, operator: Operator, cotangent: Tensor | None) -> _Job:
    leaves = [tensor.requires_grad_() for tensor in (*drawn.entries, *drawn.shared)]
    if cotangent is None:
        return lambda: [operator(*leaves)]
    return lambda: torch.autograd.grad(operator(*leaves), leaves, cotangent)


def _mapped_job(drawn: Drawn, operator: Operator, cotangent: Tensor | None) -> _Job:
    entries = [tensor.detach()[:, None] for tensor in drawn.entries]
    shared = [tensor.detach() for tensor in drawn.shared]
    if cotangent is None:
        return partial(torch.vmap(lambda *own: [operator(*own, *shared)[0]]), *entries)

    def pull(seed: Tensor, *own: Tensor) -> Sequence[Tensor]:
        return torch.func.vjp(operator, *own, *shared)[1](seed)  # type: ignore[no-any-return]

    return partial(torch.vmap(pull), cotangent[:, None], *entries)


def _best_times(jobs: dict[str, _Job]) -> dict[str, float]:
    best, now = dict.fromkeys(jobs, math.inf), clock()
    for way, job in [*jobs.items()] * _ROUNDS:
        with _BLOCKS.get(way, nullcontext)():
            job()
            deadline = now() + _TURN_SECONDS
            while (start := now()) < deadline:
                job()
                best[way] = min(best[way], now() - start)
    return best


def measure(kernel: str, drawn: Drawn, is_step: bool) -> list[Row]:
    first, ours = next(iter(drawn.ways.items()))
    cotangent = torch.randn_like(ours(*drawn.entries, *drawn.shared)) if is_step else None
    jobs = {way: _job(drawn, operator, cotangent) for way, operator in drawn.ways.items()}
    jobs["vmap"] = _mapped_job(drawn, ours, cotangent)
    peers = dict.fromkeys(jobs, "peer") if drawn.has_peer_gradient or not is_step else {}
    ways = [*jobs]
    if peers:
        jobs["peer"] = _job(drawn, drawn.peer, cotangent)
    if drawn.has_peer_gradient:
        jobs["mapped peer"], peers["vmap"] = (
            _mapped_job(drawn, drawn.peer, cotangent),
            "mapped peer",
        )
    with torch.set_grad_enabled(is_step):
        for way, peer in peers.items():
            expected = jobs[peer]()
            with _BLOCKS.get(way, nullcontext)():
                require_agreement(jobs[way](), expected)
        times = _best_times(jobs)
    speeds = {way: times[peer] / times[way] for way, peer in peers.items()}
    return [
        Row(
            kernel,
            w,
            drawn.label,
            is_step,
            times[w],
            speeds.get(w, math.nan),
            times[w] - times[first],
        )
        for w in ways
    ]


def _cells(rows: Sequence[Row]) -> list[str]:
    speeds, added = [row.speed for row in rows], statistics.median(row.added for row in rows)
    if math.isnan(speeds[0]):
        return ["", "", f"{added * 1e6:.0f}"]
    return [ratio(statistics.geometric_mean(speeds)), ratio(min(speeds)), f"{added * 1e6:.0f}"]


def report(rows: Sequence[Row]) -> None:
    groups: defaultdict[tuple[str, str], tuple[list[Row], list[Row]]] = defaultdict(
        lambda: ([], [])
    )
    for row in rows:
        groups[row.kernel, row.way][row.is_step].append(row)
    print_table(
        f"{CALLS} drawn calls of each kernel: times faster than the peer, and the median µs added",
        ["Kernel", "Through", "forward", "worst", "µs", "step", "worst", "µs"],
        [[*key, *_cells(forward), *_cells(step)] for key, (forward, step) in groups.items()],
    )
    ranked = sorted((row for row in rows if not math.isnan(row.speed)), key=lambda row: row.speed)
    print_table(
        "The worst five",
        ["Kernel", "Through", "Call", "Pass", "ms", "×"],
        [
            [
                *row[:3],
                "step" if row.is_step else "forward",
                milliseconds(row.seconds),
                ratio(row.speed),
            ]
            for row in ranked[:5]
        ],
    )


def run(wanted: Callable[[str], bool], seed: int) -> None:
    rows = []
    with warnings.catch_warnings(action="ignore"):  # Some peers have no rule for `vmap`.
        for kernel, draw in KERNELS.items():
            for number in range(CALLS) if wanted(f"drawn interfaces, {kernel}") else ():
                torch.manual_seed(own := seed * CALLS + number)
                drawn = draw(random.Random(own))
                rows += measure(kernel, drawn, False) + measure(kernel, drawn, True)
    report(rows)
