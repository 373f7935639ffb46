"""Each way in which the CPU kernels can walk a field, against PyTorch behind guard pages."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import nthgrad
from nthgrad._jit.llvm import target
from nthgrad.sampling._sample.cpu import plan, schedule
from tests.derivatives import assert_matches_float64
from tests.memory import behind_guards


@pytest.fixture
def specs(monkeypatch):
    """What each kernel planned so far is specialised on. The caches are made to seem tiny."""
    found, compiled = [], plan.compiled
    monkeypatch.setattr(plan, "compiled", lambda *a: found.append(a[1]) or compiled(*a))
    monkeypatch.setattr(schedule, "_SECOND_CACHE_BYTES", 1 << 12)
    monkeypatch.setattr(schedule, "_SHEET_BYTES", 1 << 11)
    return found


def clear_of_boundaries(batch, size, points):
    """Points that overhang every edge, and lie on no cell's boundary in any precision."""
    lengths = torch.tensor(size[::-1])
    pixels = ((torch.rand(batch, *points, 2) * 1.4 - 0.2) * lengths * 4).floor() / 4 + 1 / 8
    return (pixels + 0.5) * 2 / lengths - 1


WALKS = {
    "merged": ((37, 1, 6, 16), (9, 9), "bilinear", lambda s: s.merged),
    "merged and sparse": ((23, 1, 25, 31), (5, 7), "bilinear", lambda s: s.read_fetch == "taps"),
    "merged bicubic": ((151, 1, 5, 4), (1, 2), "bicubic", lambda s: s.merged),
    "next sheet": ((9, 2, 13, 11), (19, 23), "bilinear", lambda s: s.read_fetch == "next"),
    "rows below": ((2, 3, 41, 37), (43, 59), "bilinear", lambda s: s.read_fetch == "below"),
    "single planes": ((2, 3, 53, 47), (17, 19), "nearest", lambda s: not s.over_channels),
    "shared kernel": ((6, 5, 17, 19), (7, 33), "bicubic", lambda s: len(s.wanted) == 2),
    "no room for a box": ((2, 2, 3, 29), (7, 33), "bicubic", lambda s: not s.boxed),
    "staged": ((2, 27, 9, 11), (31, 13), "bicubic", lambda s: s.over_channels),
}


@pytest.mark.parametrize("walk", WALKS)
@pytest.mark.parametrize(("padding", "gathers"), [("zeros", True), ("reflection", False)])
def test_matches_pytorch(monkeypatch, set_threads, specs, walk, padding, gathers):
    shape, points, mode, is_taken = WALKS[walk]
    processor = target.host()._replace(gathers=gathers)
    monkeypatch.setattr(target, "host", lambda: processor)
    set_threads(2)
    options = {"mode": mode, "padding_mode": padding, "align_corners": False}
    samplers = [partial(module.grid_sample, **options) for module in (nthgrad, F)]
    tensors = torch.randn(shape), clear_of_boundaries(shape[0], shape[2:], points)
    for at_end in (False, True):
        assert_matches_float64(*samplers, behind_guards(monkeypatch, tensors, at_end=at_end))
    assert any(map(is_taken, specs))


def test_merged_points_give_the_grids_gradient(specs):
    image, grid = torch.randn(41, 1, 6, 16).double(), clear_of_boundaries(41, (6, 16), (9, 9))
    samplers = (partial(module.grid_sample, image, align_corners=False) for module in (nthgrad, F))
    assert_matches_float64(*samplers, [grid.double()])
    assert [spec.wanted for spec in specs if spec.merged] == [["value"], ["position"]]
