"""A 3D sampler's outputs and gradients on MPS against the CPU, and nthgrad's against PyTorch's."""

import sys

import torch

from nthgrad import check
from nthgrad.compat.torch import grid_sampler_3d

SAMPLERS = {"torch": torch.grid_sampler_3d, "nthgrad": grid_sampler_3d}


def compare(on, input_shape, grid_shape, mode, padding, align) -> check.Report:
    sampler, device = on.split()
    inputs = torch.randn(input_shape), torch.randn(grid_shape).tanh(), mode, padding, align
    return check.parity(
        SAMPLERS[sampler], torch.grid_sampler_3d, inputs, device=device, modes="reverse"
    )


def run() -> check.SweepReport:
    return check.sweep(
        compare,
        on=["torch mps", "nthgrad cpu"],
        input_shape=[(1, 3, 128, 128, 128), (1, 1, 1, 1, 1)],
        grid_shape=[(1, 64, 64, 64, 3), (1, 1, 1, 1, 3)],
        mode=[0, 1],
        padding=[0, 1],
        align=[False, True],
    )


if __name__ == "__main__":
    print(report := run())
    sys.exit(not report)
