import dataclasses
import gc
import math
import os
import tempfile
from collections import defaultdict

import pytest
import torch
from hypothesis import settings

import nthgrad
from nthgrad._compiled import choice
from nthgrad._core import shortcuts
from tests import pairwise

# Importing these changes PyTorch, so they are not searched for doctests.
collect_ignore = ["tests/gpu/standin", "tests/gpu/everywhere.py"]
settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--emulate", type=int, help="run Triton's machine code for this GPU, such as 80 for sm_80"
    )
    parser.addoption("--on-gpu", action="store_true", help="run Triton's kernels on a real GPU")
    parser.addoption(
        "--compile", action="store_true", help="compile every small problem at its first solve"
    )


def pytest_configure(config):
    # Compilers and interpreters make millions of objects, and few of them are in cycles.
    gc.set_threshold(50_000, 20, 20)
    if config.option.emulate:
        from tests.gpu.emulator.device import Device

        Device(config.option.emulate)
    elif config.option.on_gpu:
        from tests.gpu import mirror

        mirror.install()
    elif config.option.markexpr != "gpu":
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import.
    # Workers and subprocesses inherit this folder, so none touches the user's own cache.
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="nthgrad-kernels-")
        config.add_cleanup(folder.cleanup)
        os.environ["NTHGRAD_CACHE"] = folder.name


def pytest_ignore_collect(collection_path, config):
    # A GPU machine need not have the other tests' dependencies.
    if config.option.markexpr == "gpu" and collection_path.is_file():
        return collection_path.parent.name != "gpu" or None
    return None


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(config, items):
    grids = defaultdict(list)
    for item in items:
        is_run = not (item.get_closest_marker("slow") or _is_beyond_the_interpreter(item))
        if is_run and any(map(item.get_closest_marker, ("pairwise", "thinned"))):
            grids[item.parent, item.originalname].append(item)
    for grid in grids.values():
        kept = range(len(grid))
        if grid[0].get_closest_marker("pairwise"):
            kept = pairwise.covering([*map(pairwise.axes_of, grid)])
        if grid[0].get_closest_marker("thinned") and not (
            config.option.emulate or config.option.on_gpu
        ):
            kept = pairwise.thinned(sorted(kept))
        for place, item in enumerate(grid):
            if place not in kept:
                item.add_marker("slow")


def pytest_collection_finish(session):
    gc.freeze()  # Otherwise each full collection takes a second to walk the imported libraries.
    session.config.add_cleanup(gc.unfreeze)


def _is_beyond_the_interpreter(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    is_interpreted = params.get("backend") == "triton" and not item.config.option.on_gpu
    return is_interpreted and (len(params.get("modes", "")) > 3 or item.get_closest_marker("large"))


@pytest.fixture(autouse=True)
def _seed_and_doctest_names(doctest_namespace):
    torch.manual_seed(0)
    doctest_namespace.update(torch=torch, nthgrad=nthgrad)


@pytest.fixture(autouse=True)
def _no_earlier_calls():
    """Tests replace the processor and the back ends, which a kept call would not notice."""
    shortcuts.forget()
    choice.forget()


@pytest.fixture(autouse=True)
def _solvers_path(request, monkeypatch):
    """The solvers' own tests stay on tensors, unless `--compile` asks for the other path."""
    if request.config.option.compile and not request.node.get_closest_marker("on_tensors"):
        monkeypatch.setattr(choice, "PATIENCE", 0)
    elif request.path.parent.name in ("integrate", "optimize", "solvers", "compat"):
        monkeypatch.setattr(choice, "PATIENCE", math.inf)


@pytest.fixture(scope="session")
def interpreter(pytestconfig):
    """What runs Triton's kernels on CPU tensors: its interpreter, the emulator or a GPU."""
    if pytestconfig.option.emulate or pytestconfig.option.on_gpu:
        return
    builder = pytest.importorskip("triton.runtime.interpreter").interpreter_builder
    # These checks only ever fire in debug mode, yet take most of the interpreter's time.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


@pytest.fixture(params=["cpu", "portable", "triton"])
def backend(request):
    if request.param == "triton":
        request.getfixturevalue("interpreter")
        if _is_beyond_the_interpreter(request.node):
            pytest.skip("the interpreter is too slow for large sizes, and past order 3")
    with nthgrad.backend(request.param):
        yield request.param


@pytest.fixture
def set_threads():
    previous = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous)
