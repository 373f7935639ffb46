"""Two gloo processes that stay up, and run a test's function on request."""

import contextlib
import datetime
import importlib
import multiprocessing.connection
import os
import sys
import traceback

import pytest
import torch
import torch.distributed as dist

SIZE = 2
_PATIENCE = 240


def _serve(rank, store, connection):
    if sys.platform != "win32":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(store, SIZE),
        rank=rank,
        world_size=SIZE,
        timeout=datetime.timedelta(seconds=_PATIENCE),
    )
    for module, name, arguments in iter(connection.recv, None):
        torch.manual_seed(0)
        try:
            getattr(importlib.import_module(module), name)(*arguments)
            connection.send(None)
        except BaseException:
            connection.send(traceback.format_exc())
    dist.destroy_process_group()


def _report(connection):
    try:
        return connection.recv()
    except EOFError:
        return "a process has crashed"


class Processes:
    def __init__(self, folder):
        self._folder, self._starts, self._workers = folder, 0, {}

    def run(self, function, *arguments):
        """Call `function` in both processes, and fail if it raises in either."""
        if not self._workers:
            self._start()
        for connection in self._workers:
            connection.send((function.__module__, function.__name__, arguments))
        pending = set(self._workers)
        while pending:
            ready = multiprocessing.connection.wait(pending, _PATIENCE)
            reports = [*map(_report, ready)] or ["no answer in time"]
            if failure := next(filter(None, reports), None):
                self.stop()  # The other one may be waiting in a collective.
                pytest.fail(failure, pytrace=False)
            pending -= set(ready)

    def _start(self):
        self._starts += 1
        context, store = multiprocessing.get_context("spawn"), self._folder / str(self._starts)
        for rank in range(SIZE):
            ours, theirs = context.Pipe()
            worker = context.Process(target=_serve, args=(rank, str(store), theirs), daemon=True)
            worker.start()
            theirs.close()
            self._workers[ours] = worker

    def stop(self):
        for connection in self._workers:
            with contextlib.suppress(BrokenPipeError):
                connection.send(None)
        for worker in self._workers.values():
            worker.join(5)
            worker.terminate()
        self._workers = {}
