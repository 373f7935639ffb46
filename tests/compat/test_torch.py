import pytest
import torch
from torch.testing import assert_close

import nthgrad
from tests.sampling.cases import image_and_grid


@pytest.mark.parametrize(("dims", "mode"), [(2, 0), (2, 1), (2, 2), (3, 0), (3, 1)])
@pytest.mark.parametrize("padding", [0, 1, 2])
def test_codes_mean_what_pytorchs_do(dims, mode, padding):
    name, arguments = f"grid_sampler_{dims}d", (*image_and_grid(dims), mode, padding, True)
    assert_close(getattr(nthgrad.compat.torch, name)(*arguments), getattr(torch, name)(*arguments))


@pytest.mark.parametrize(
    ("dims", "codes", "message"),
    [
        (2, (3, 0), "interpolation_mode must be one of 0, 1, 2, got 3"),
        (2, (0, -1), "padding_mode must be one of 0, 1, 2, got -1"),
        (3, (0, 0), r"input must have shape \(N, C, H, W\)"),
    ],
)
def test_bad_input_is_named(dims, codes, message):
    with pytest.raises(ValueError, match=f"grid_sampler_2d: {message}"):
        nthgrad.compat.torch.grid_sampler_2d(*image_and_grid(dims), *codes, False)
