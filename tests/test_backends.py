import functools
import os
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import nthgrad
from nthgrad._core import backends
from nthgrad._jit.llvm import launch, target
from nthgrad._jit.triton import backend as triton
from nthgrad.sampling._sample.form import sample


@pytest.fixture
def used(monkeypatch):
    """The back end of each kernel call so far."""
    names = []
    for name, kernel in sample._backends.items():
        monkeypatch.setitem(
            sample._backends, name, lambda *a, n=name, k=kernel: names.append(n) or k(*a)
        )
    return names


def call(grid=None):
    return nthgrad.grid_sample(torch.ones(1, 1, 4), torch.zeros(1, 1, 1) if grid is None else grid)


def test_blocks_nest_and_the_default_follows_the_device(used):
    call()
    with nthgrad.backend("portable"):
        with nthgrad.backend("cpu"):
            call()
        call()
    call()
    assert used == ["cpu", "cpu", "portable", "cpu"]


def test_derivatives_keep_their_calls_back_end(used):
    grid = torch.zeros(1, 1, 1, requires_grad=True)
    with nthgrad.backend("portable"):
        output = call(grid)
    (slope,) = torch.autograd.grad(output, grid, create_graph=True)
    slope.backward()
    assert used == ["portable"] * 3


def test_compiled_code_follows_the_choice(used):
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    compiled()
    with nthgrad.backend("portable"):
        compiled()
    assert used == ["cpu", "portable"]


def test_other_threads_keep_their_own_choice(used):
    with nthgrad.backend("portable"), ThreadPoolExecutor(1) as pool:
        pool.submit(call).result()
    assert used == ["cpu"]


def test_an_unknown_name_lists_the_choices():
    with pytest.raises(ValueError, match=r"'portable'.*got 'gpu'"), nthgrad.backend("gpu"):
        pass


def test_a_failing_back_end_names_the_way_out(monkeypatch):
    limited = target.host()._replace(converts_half=False)
    monkeypatch.setattr(target, "host", lambda: limited)
    arguments = torch.ones(1, 1, 4).half(), torch.zeros(1, 1, 1)
    with pytest.raises(RuntimeError, match=r"float16.*backend\('portable'\)"):
        nthgrad.grid_sample(*arguments)
    with nthgrad.backend("portable"):
        assert nthgrad.grid_sample(*arguments).item() == 1


class TestWithoutTriton:
    @pytest.fixture(autouse=True)
    def missing(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "triton", None)
        uncached = triton.TRITON._replace(require=triton._require.__wrapped__)
        monkeypatch.setitem(backends._registered, "triton", uncached)
        default = functools.cache(backends._default_for.__wrapped__)
        monkeypatch.setattr(backends, "_default_for", default)

    def test_the_default_warns_once_and_is_portable(self):
        on_gpu = types.SimpleNamespace(device=torch.device("cuda"))
        with pytest.warns(RuntimeWarning, match="'triton' cannot run") as caught:
            assert [backends.resolve("auto", on_gpu) for _ in range(2)] == ["portable"] * 2
        assert len(caught) == 1

    def test_asking_for_it_raises(self):
        with (
            pytest.raises(RuntimeError, match=r"'triton' back end.*'portable'"),
            nthgrad.backend("triton"),
        ):
            call()


def test_triton_without_a_c_compiler_is_unavailable(interpreter, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(triton, "interprets", lambda: False)
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(FileNotFoundError, match="C compiler"):
        triton._require.__wrapped__(torch.device("cuda"))


def test_each_gpu_gets_the_back_end_that_it_can_run(interpreter, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda d: [(6, 1), (7, 0)][d.index])
    monkeypatch.setattr(triton, "interprets", lambda: False)
    monkeypatch.setattr("triton.runtime.driver", mock.Mock())
    uncached = triton.TRITON._replace(require=triton._require.__wrapped__)
    monkeypatch.setitem(backends._registered, "triton", uncached)
    monkeypatch.setattr(backends, "_default_for", backends._default_for.__wrapped__)
    old, new = (types.SimpleNamespace(device=torch.device("cuda", n)) for n in range(2))
    with pytest.warns(RuntimeWarning, match=r"cuda:0 \(it needs compute capability 7.0, got 6.1"):
        assert [backends.resolve("auto", each) for each in (old, new)] == ["portable", "triton"]


class TestThreadPool:
    @pytest.fixture(autouse=True)
    def _looked_up_again(self, monkeypatch, set_threads):
        set_threads(2)
        monkeypatch.setattr(
            launch, "_parallel_for", functools.cache(launch._parallel_for.__wrapped__)
        )

    def test_windows_asks_for_the_loaded_library_by_its_bare_name(self, monkeypatch):
        monkeypatch.setattr(launch, "sys", types.SimpleNamespace(platform="win32"))
        monkeypatch.setattr(launch.ctypes, "CDLL", load := mock.Mock())
        assert launch.available_threads() == 2
        load.assert_called_once_with("torch_cpu.dll")

    def test_without_it_one_thread_does_the_work(self, monkeypatch):
        monkeypatch.setattr(launch.ctypes, "CDLL", mock.Mock(side_effect=OSError("absent")))
        image, grid = torch.randn(2, 3, 99, 99), torch.rand(2, 200, 200, 2)
        with pytest.warns(RuntimeWarning, match="using one thread"):
            got = nthgrad.grid_sample(image, grid)
        expected = torch.nn.functional.grid_sample(image, grid, align_corners=False)
        torch.testing.assert_close(got, expected, rtol=0, atol=1e-4)


def test_triton_refuses_cpu_tensors_outside_its_interpreter(interpreter, monkeypatch):
    on_hardware = triton.TRITON._replace(is_emulated=lambda: False)
    monkeypatch.setitem(backends._registered, "triton", on_hardware)
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1, got cpu"), nthgrad.backend("triton"):
        call()


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoints_second_run_keeps_the_choice(used, is_reentrant):
    grid = torch.zeros(1, 1, 1, requires_grad=True)
    with nthgrad.backend("portable"):
        result = checkpoint(lambda grid: call(grid).sin(), grid, use_reentrant=is_reentrant)
    result.backward()
    assert used == ["portable"] * 3


def test_a_solvers_backward_keeps_the_choice(used):
    a = torch.ones(1, 1, 1, requires_grad=True)
    with nthgrad.backend("portable"):
        root = nthgrad.optimize.rootfinder(lambda y: call(y) + 2 * y - a, torch.zeros(1, 1, 1))
    used.clear()
    root.backward()
    assert set(used) == {"portable"}


def test_the_environment_chooses_for_a_whole_process():
    program = (
        "import torch, nthgrad\n"
        "sample = lambda: nthgrad.grid_sample(torch.ones(1, 1, 4), torch.zeros(1, 1, 1))\n"
        "with nthgrad.backend('portable'): print(sample().item())\n"
        "sample()"
    )
    environment = os.environ | {"NTHGRAD_BACKEND": "quickest"}
    run = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert run.stdout == "1.0\n"
    assert "NTHGRAD_BACKEND must be one of" in run.stderr


def test_a_block_leaves_the_references_to_its_name_as_they_were():
    name = "".join(["port", "able"])
    held = [name] * 20
    before = sys.getrefcount(name)
    for _ in range(5):
        with nthgrad.backend(name), nthgrad.backend(name):
            pass
    assert sys.getrefcount(name) == before > len(held)
