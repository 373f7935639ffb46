import re

import pytest
import torch

from nthgrad import affine_grid, grid_sample, grid_sample_jet, grid_splat, warp_affine, warp_flow

IMAGE, GRID, THETA = torch.ones(2, 3, 4, 5), torch.zeros(2, 4, 5, 2), torch.ones(2, 2, 3)


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (grid_sample, ([1.0], GRID), TypeError, "input must be a tensor, got list"),
        (grid_sample, (IMAGE.cfloat(), GRID), TypeError, "got torch.complex64"),
        (grid_sample, (IMAGE, GRID.cfloat()), TypeError, "grid must have dtype"),
        (grid_sample, (IMAGE.to_sparse(), GRID), TypeError, "input must be a dense tensor"),
        (grid_sample, (IMAGE, GRID.double()), TypeError, "torch.float32, got torch.float64"),
        (grid_sample, (IMAGE.half(), GRID.bfloat16()), TypeError, "or torch.float32, got"),
        (grid_sample, (IMAGE, GRID.to("meta")), ValueError, "device of input, cpu, got meta"),
        (grid_sample, (IMAGE[0, 0], GRID), ValueError, "(N, C, D, H, W), got (4, 5)"),
        (grid_sample, (IMAGE, GRID[[0, 1, 1]]), ValueError, "got (3, 4, 5, 2)"),
        (grid_sample, (IMAGE, GRID[..., :1]), ValueError, "got (2, 4, 5, 1)"),
        (grid_sample, (IMAGE, GRID[:, 0, 0]), ValueError, "got (2, 2)"),
        (grid_sample, (IMAGE[..., :0], GRID), ValueError, "input must have at least one pixel"),
        (grid_sample, (IMAGE, GRID, "cubic"), ValueError, "'bspline5', got 'cubic'"),
        (grid_sample, (IMAGE, GRID, ["nearest"]), ValueError, "mode must be one of"),
        (grid_sample, (IMAGE, GRID, "nearest", 0), ValueError, "'circular', got 0"),
        (grid_sample, (IMAGE, GRID, "nearest", "zeros", "no"), TypeError, "False, got 'no'"),
        (grid_sample_jet, (IMAGE, GRID, 3), ValueError, "order must be one of 0, 1, 2, got 3"),
        (grid_sample_jet, (IMAGE, GRID, 1.0), ValueError, "order must be one of"),
        (grid_splat, (IMAGE, GRID[:, 1:], (4, 5)), ValueError, "(2, 4, 5, 2), got (2, 3, 5, 2)"),
        (grid_splat, (IMAGE, GRID, (4,)), ValueError, "size must be (H, W) or (2, 3, H, W)"),
        (grid_splat, (IMAGE, GRID, (2, 7, 4, 5)), ValueError, "got (2, 7, 4, 5)"),
        (grid_splat, (IMAGE, GRID, (4, 0)), ValueError, "size must have at least one pixel"),
        (grid_splat, (IMAGE, GRID, (4, -1)), ValueError, "no negative length, got (4, -1)"),
        (grid_splat, (IMAGE, GRID, 4), TypeError, "sequence of integers, got 4"),
        (warp_affine, (IMAGE, THETA[:, :, :2]), ValueError, "(2, 2, 3), got (2, 2, 2)"),
        (warp_affine, (IMAGE, THETA, (4.5, 5)), TypeError, "sequence of integers"),
        (warp_flow, (IMAGE, GRID), ValueError, "(2, 2, 4, 5), got (2, 4, 5, 2)"),
        (affine_grid, (THETA[0], (4, 5)), ValueError, "(N, 3, 4), got (2, 3)"),
        (affine_grid, (THETA.int(), (4, 5)), TypeError, "theta must have dtype"),
        (affine_grid, (THETA, (1, 3, 4, 5)), ValueError, "(2, C, H, W), got (1, 3, 4, 5)"),
    ],
)
def test_bad_input_is_named(function, arguments, error, message):
    with pytest.raises(error, match=f"^{function.__name__}: .*{re.escape(message)}"):
        function(*arguments)
