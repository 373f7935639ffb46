"""Running a plan's cases, here or in several processes."""

import multiprocessing
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor

import torch

from nthgrad.check import Case, SweepRow
from nthgrad.check._sweep import tracked
from nthgrad.cli import _catalogue
from nthgrad.cli._plan import Plan

Rows = dict[str, list[SweepRow]]  # By the name of their case.

_cases: dict[str, Case] = {}  # A worker loads its own, since few functions can be pickled.


def run(plan: Plan, cases: Mapping[str, Case], jobs: int) -> tuple[SweepRow, ...]:
    """Return the rows in the order of `cases`. They do not depend on `jobs`."""
    batches = _catalogue.batches(cases) if plan.target is None else [[name] for name in cases]
    if (jobs := min(jobs, len(batches))) > 1:
        finished = _in_workers(plan, batches, jobs)
    else:
        finished = ({name: plan.run(name, cases[name]) for name in names} for names in batches)
    rows = {name: part[name] for part in tracked(finished, len(batches)) for name in part}
    return tuple(row for name in cases for row in rows[name])


def _in_workers(plan: Plan, batches: list[list[str]], jobs: int) -> Iterator[Rows]:
    threads = max(1, torch.get_num_threads() // jobs)
    context = multiprocessing.get_context("spawn")  # Neither CUDA nor OpenMP survives a fork.
    with ProcessPoolExecutor(jobs, context, _start_worker, (plan, threads)) as pool:
        yield from pool.map(_run_batch, [plan] * len(batches), batches)


def _start_worker(plan: Plan, threads: int) -> None:
    torch.set_num_threads(threads)
    _cases.update(plan.cases())


def _run_batch(plan: Plan, names: list[str]) -> Rows:
    return {name: plan.run(name, _cases[name]) for name in names}
