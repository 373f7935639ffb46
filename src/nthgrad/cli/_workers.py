"""Running the checks in other processes, so that an operator that ends one still fails."""

import multiprocessing
import pickle
import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import torch

from nthgrad.check import SweepRow
from nthgrad.check._reports import progress
from nthgrad.cli._plan import CheckJob, CheckPlan
from nthgrad.cli._user_cases import LoadError


class _Ended(Exception):
    """A worker's process has gone. Says how."""


class Worker:
    """A process that loads the cases for itself, since few functions can be pickled."""

    def __init__(self, plan: CheckPlan, threads: int) -> None:
        self._arguments = plan, threads
        self._jobs: list[CheckJob] | None = None

    def jobs(self) -> list[CheckJob]:
        """Start the process if it is not running, and return the checks that the plan implies."""
        if self._jobs is None:
            context = multiprocessing.get_context("spawn")  # CUDA and OpenMP do not survive a fork.
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs, *self._arguments))
            self._process.start()
            theirs.close()
            try:
                answer = self._receive()
            except _Ended as end:
                answer = LoadError(f"loading {self._arguments[0].target} {end}")
            if isinstance(answer, LoadError):
                raise answer
            self._jobs = answer
        return self._jobs

    def run(self, job: CheckJob) -> SweepRow:
        plan = self._arguments[0]
        try:
            if job not in self.jobs():
                return plan.failed(job, "The file defines other cases each time that it is loaded.")
            with suppress(OSError):  # The answer then tells how it ended.
                self._pipe.send(job)
            row: SweepRow = self._receive()
        except (_Ended, LoadError) as end:
            self._jobs = None
            return plan.failed(job, f"The check {end}.")
        return row

    def close(self) -> None:
        if self._jobs is not None:
            self._pipe.close()
            self._process.join(5)
            self._process.kill()

    def _receive(self) -> Any:
        # A child of the operator's may hold the pipe open, so the process is watched too.
        while not self._pipe.poll(0.2) and self._process.is_alive():
            pass
        with suppress(EOFError, OSError):
            if self._pipe.poll():
                return pickle.loads(self._pipe.recv_bytes())
        self._process.join(5)
        self._process.kill()
        code = self._process.exitcode or 0
        how = f"by signal {-code}" if code < 0 else f"with status {code}"
        raise _Ended(f"ended its process {how}")


def run(
    workers: Sequence[Worker], batches: Sequence[Sequence[CheckJob]]
) -> Iterator[list[SweepRow]]:
    """Yield each batch's rows, in order."""
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def run_batch(batch: Sequence[CheckJob]) -> list[SweepRow]:
        worker = idle.get()
        try:
            return [worker.run(job) for job in batch]
        finally:
            idle.put(worker)

    pool = ThreadPoolExecutor(len(workers))
    try:
        yield from pool.map(run_batch, batches)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _serve(pipe: Connection, plan: CheckPlan, threads: int) -> None:
    torch.set_num_threads(threads)
    with progress.hidden(), suppress(EOFError, KeyboardInterrupt):
        try:
            cases = plan.cases()
        except LoadError as error:
            pipe.send_bytes(pickle.dumps(error))
            return
        # Plain pickles: `send` would share tensors' memory, which ends with this process.
        pipe.send_bytes(pickle.dumps(plan.jobs(cases)))
        while job := pipe.recv():
            pipe.send_bytes(pickle.dumps(plan.run(job, cases[job.case])))
