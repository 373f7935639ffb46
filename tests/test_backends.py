from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import nthgrad
from nthgrad._jit import target
from nthgrad.sampling._family import sample


@pytest.fixture
def used(monkeypatch):
    """The back end of each kernel call so far."""
    names = []
    for name, kernel in sample._kernels.items():
        monkeypatch.setitem(
            sample._kernels, name, lambda *a, n=name, k=kernel: names.append(n) or k(*a)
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
