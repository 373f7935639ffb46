"""Warps near the identity, whose pixels the CPU kernels read a whole vector at a time."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import nthgrad
from nthgrad._jit.llvm import target
from tests.derivatives import assert_matches_float64, value_and_gradients
from tests.memory import behind_guards
from tests.sampling import reference


@pytest.fixture(autouse=True)
def _widest_vectors(monkeypatch):
    forced = target.host()._replace(vector_bits=512)
    monkeypatch.setattr(target, "host", lambda: forced)


def near_identity(shape, dtype, scale=1.04):
    """The points overhang every edge, and none lies on a cell's boundary in any precision."""
    dims = len(shape) - 2
    theta = scale * torch.eye(dims, dims + 1) + 0.03 * torch.randn(shape[0], dims, dims + 1)
    size = torch.tensor(shape[:1:-1])
    pixels = (reference.affine_grid(theta.double(), shape[2:]) + 1) * size / 2 - 0.5
    grid = ((pixels * 16).floor() / 16 + 1 / 32 + 0.5) * 2 / size - 1
    return torch.randn(shape).to(dtype), grid.to(torch.promote_types(dtype, torch.float32))


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize(
    ("shape", "mode", "padding", "dtype"),
    [
        ((2, 3, 9, 53), "bilinear", "zeros", torch.float32),
        ((2, 1, 9, 53), "bilinear", "border", torch.float64),
        ((1, 2, 9, 53), "nearest", "reflection", torch.bfloat16),
        ((1, 2, 12, 37), "bicubic", "zeros", torch.float64),
        ((1, 1, 7, 9, 41), "bilinear", "zeros", torch.float32),
    ],
)
def test_match_pytorch_inside_guard_pages(monkeypatch, shape, mode, padding, dtype, at_end):
    arguments = behind_guards(monkeypatch, near_identity(shape, dtype), at_end=at_end)
    options = {"mode": mode, "padding_mode": padding, "align_corners": False}
    samplers = (partial(module.grid_sample, **options) for module in (nthgrad, F))
    assert_matches_float64(*samplers, arguments)


def test_an_infinite_value_reaches_only_its_own_taps():
    values, grid = near_identity((1, 1, 5, 48), torch.float32, scale=1)
    values[0, 0, 2, 15::16] = math.inf
    image = torch.zeros_like(values, requires_grad=True)
    (expected,) = torch.autograd.grad(
        F.grid_sample(image, grid, align_corners=False), image, values
    )
    torch.testing.assert_close(
        nthgrad.grid_splat(values, grid, (5, 48)), expected, atol=1e-4, rtol=0
    )


def test_an_infinite_pixel_reaches_only_the_points_that_read_it():
    image, grid = near_identity((1, 2, 6, 70), torch.float32)
    image[0, 0, ::5, ::23] = math.inf
    expected = F.grid_sample(image, grid, align_corners=False)
    torch.testing.assert_close(nthgrad.grid_sample(image, grid), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 1, 190, 211), ("bilinear", "zeros")),
        ((1, 1, 190, 211), ("bicubic", "border")),
        ((1, 1, 190, 211), ("bspline2", "reflection")),
        ((1, 1, 40_000), ("bicubic", "reflection")),
        ((1, 1, 23, 25, 59), ("bilinear", "zeros")),
    ],
)
def test_threads_do_not_change_a_bit(set_threads, shape, options):
    arguments, results = near_identity(shape, torch.float32), []
    for threads in (1, 2, 5):
        set_threads(threads)
        results.append(
            value_and_gradients(lambda *t: nthgrad.grid_sample(*t, *options), *arguments)
        )
    torch.testing.assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0)
