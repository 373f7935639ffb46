"""MXNet's sampler on each back end, with gradients both written and added into buffers."""

import sys
from functools import partial

import torch
import torch.nn.functional as F

from nthgrad import check
from nthgrad.compat.mxnet import bilinear_sampler, bilinear_sampler_backward

SHAPES = [
    ((1, 3, 15, 16), (1, 2, 10, 10)),
    ((1, 6, 7, 16), (1, 2, 10, 4)),
    ((1, 7, 3, 16), (1, 2, 8, 11)),
    ((1, 9, 50, 50), (1, 2, 50, 50)),
]


def reference(data, grid):
    return F.grid_sample(data, grid.permute(0, 2, 3, 1), align_corners=True)


def compare(shapes, on) -> check.Report:
    device, backend = on.split()
    inputs = torch.empty(shapes[0]).uniform_(-0.1, 0.1), torch.empty(shapes[1]).uniform_(-2, 2)
    add = partial(bilinear_sampler_backward, grad_req="add")
    return check.parity(
        bilinear_sampler, reference, inputs, device=device, backend=backend, accumulate=add
    )


def run() -> check.SweepReport:
    return check.sweep(compare, shapes=SHAPES, on=["cpu cpu", "cpu portable", "cuda auto"])


if __name__ == "__main__":
    print(report := run())
    sys.exit(not report)
