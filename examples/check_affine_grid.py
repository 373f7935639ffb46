"""An affine grid made of broadcast sums against PyTorch's matrix product, eager and compiled."""

import math
import sys

import torch
import torch.nn.functional as F

import nthgrad
from nthgrad import check

COS = SIN = math.sqrt(0.5)
MAPS = {"identity": [[1, 0, 0], [0, 1, 0]], "turned": [[COS / 1.23, SIN, 0], [-SIN, COS / 1.34, 0]]}


def compare(map, device, compile) -> check.Report:
    inputs = torch.tensor([MAPS[map]], dtype=torch.float32), (1, 3, 345, 456), False
    return check.parity(nthgrad.affine_grid, F.affine_grid, inputs, device=device, compile=compile)


def run(compile=(False, True)) -> check.SweepReport:
    return check.sweep(compare, map=MAPS, device=["cpu", "cuda"], compile=compile)


if __name__ == "__main__":
    print(report := run())
    sys.exit(not report)
