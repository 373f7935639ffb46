import dataclasses
import os
import tempfile

import pytest
import torch
from hypothesis import settings

import nthgrad
from nthgrad._core import shortcuts

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--emulate", type=int, help="run Triton's machine code for this GPU, such as 80 for sm_80"
    )


def pytest_configure(config):
    if config.option.emulate:
        from tests.gpu.emulator.device import Device

        Device(config.option.emulate)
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
        return collection_path.parent.name != "gpu"
    return None


@pytest.fixture(autouse=True)
def _seed_and_doctest_names(doctest_namespace):
    torch.manual_seed(0)
    doctest_namespace.update(torch=torch, nthgrad=nthgrad)


@pytest.fixture(autouse=True)
def _no_earlier_calls():
    """Tests replace the processor and the back ends, which a kept call would not notice."""
    shortcuts.forget()


@pytest.fixture(scope="session")
def interpreter(pytestconfig):
    """What runs Triton's kernels on CPU tensors: its interpreter, or else the emulator."""
    if pytestconfig.option.emulate:
        return
    builder = pytest.importorskip("triton.runtime.interpreter").interpreter_builder
    # These checks only ever fire in debug mode, yet take most of the interpreter's time.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


@pytest.fixture(params=["cpu", "portable", "triton"])
def backend(request):
    if request.param == "triton":
        request.getfixturevalue("interpreter")
        modes = request.node.callspec.params.get("modes", "")
        if len(modes) > 3 or request.node.get_closest_marker("large"):
            pytest.skip("the interpreter is too slow for large sizes, and past order 3")
    with nthgrad.backend(request.param):
        yield request.param


@pytest.fixture
def set_threads():
    previous = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous)
