"""Repeatability, threads and forks."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import nthgrad
from nthgrad._jit.llvm import launch
from tests.derivatives import value_and_gradients
from tests.memory import channels_last
from tests.sampling.cases import case

LARGE = {"size": (9, 20, 31), "points": (3, 70, 113)}


@pytest.mark.parametrize(
    ("operator", "dims", "padding"), [("grid_sample", 2, "zeros"), ("warp_affine", 3, "circular")]
)
@pytest.mark.parametrize(
    ("channels", "layout"),
    [(1, torch.clone), (6, torch.clone), (5, channels_last), (35, torch.clone)],
)
def test_any_number_of_threads_gives_the_same_bits(
    set_threads, operator, dims, padding, channels, layout
):
    ours, reference, (data, position) = case(
        operator, dims, ("bilinear", padding), channels, **LARGE
    )
    results = []
    for threads in (1, 2, 2, 3, 7):
        set_threads(threads)
        results.append(value_and_gradients(ours, layout(data), position))
    assert_close(results[0], value_and_gradients(reference, data, position))
    assert_close(results[1:], [results[0]] * 4, rtol=0, atol=0)


def test_one_thread_stays_off_the_pool(set_threads, monkeypatch):
    def watched_pool(begin, end, grain, *rest):
        shares.append(-(-(end.value - begin.value) // grain.value))
        return pool(begin, end, grain, *rest)

    pool, shares = launch._parallel_for(), []
    monkeypatch.setattr(launch, "_parallel_for", lambda: watched_pool)
    ours, _, arguments = case("grid_sample", points=(201, 203))
    for threads in (1, 3, 1):
        set_threads(threads)
        ours(*arguments)
    assert shares == [3]


def test_calls_from_several_python_threads():
    # No other test uses this kernel, so the threads also race to compile it.
    cases = [case("grid_sample", 2, ("bspline3", "circular"), 7, **LARGE) for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda c: value_and_gradients(c.ours, *c.arguments), cases)
        assert_close([*results], [value_and_gradients(c.reference, *c.arguments) for c in cases])


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_forked_workers_after_the_pool_has_run(set_threads):
    set_threads(2)
    ours, reference, (image, grid) = case("grid_sample", **LARGE)
    ours(image, grid)

    def load(mode):
        torch.set_num_threads(2)
        return nthgrad.grid_sample(image, grid, mode)

    loader = DataLoader(
        ["bilinear", "nearest"],
        None,
        num_workers=2,
        collate_fn=load,
        multiprocessing_context="fork",
        timeout=60,
    )
    bilinear, nearest = loader
    assert_close(bilinear, reference(image, grid))
    assert_close(
        nearest, torch.nn.functional.grid_sample(image, grid, "nearest", align_corners=False)
    )
