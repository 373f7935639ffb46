import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.nn.functional import grid_sample as imported_earlier
from torch.testing import assert_close

import nthgrad
from tests.derivatives import assert_same_derivatives
from tests.sampling import reference
from tests.sampling.cases import case, image_and_grid


def functions():
    return F.grid_sample, F.affine_grid, torch.grid_sampler_2d, torch.grid_sampler_3d


@pytest.mark.parametrize(
    ("dims", "foreign"),
    [
        (2, lambda x, g: F.grid_sample(input=x, grid=g, align_corners=False)),
        (2, lambda x, g: torch.grid_sampler_2d(x, g, 0, 0, False)),
        (3, lambda x, g: torch.grid_sampler_3d(x, g, 0, 0, False)),
        (3, lambda x, g: imported_earlier(x, g, align_corners=False)),
    ],
)
def test_patched_code_gains_forward_mode(dims, foreign):
    with nthgrad.patch():
        assert_same_derivatives(foreign, reference.grid_sample, image_and_grid(dims), "ff")


def test_a_patched_spatial_transformer():
    _, expected, arguments = case("warp_affine")
    with nthgrad.patch():
        assert F.affine_grid is nthgrad.affine_grid
        assert_same_derivatives(
            lambda x, theta: F.grid_sample(x, F.affine_grid(theta, (2, 3, 5, 7))),
            expected,
            arguments,
            "rf",
        )


def test_the_last_patch_to_end_restores_pytorch():
    originals = functions()
    first, second = nthgrad.patch(), nthgrad.patch()
    first.undo()
    first.undo()
    assert not set(functions()) & set(originals)
    second.undo()
    assert functions() == originals


def test_an_exception_ends_the_patch():
    originals = functions()
    with pytest.raises(ValueError, match="mode"), nthgrad.patch():
        F.grid_sample(*image_and_grid(), mode="unknown")
    assert functions() == originals


def test_patched_code_compiles():
    arguments = image_and_grid()
    compiled = torch.compile(
        lambda x, g: F.grid_sample(x, g, "bspline2"), fullgraph=True, backend="aot_eager"
    )
    with nthgrad.patch():
        assert_close(compiled(*arguments), reference.grid_sample(*arguments, "bspline2"))


def test_a_compiler_first_used_under_the_patch_works_after_it():
    program = """
import torch, nthgrad
def model(x, g):
    return torch.grid_sampler_2d(x, g, 0, 0, False) + torch.nn.functional.grid_sample(x, g)
def run():
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert compiled(torch.ones(1, 1, 2, 2), torch.zeros(1, 1, 1, 2)).item() == 2
with nthgrad.patch():
    run()
run()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
