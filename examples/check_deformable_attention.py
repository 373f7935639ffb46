"""Deformable attention's kernel against its plain PyTorch form, with all three gradients."""

import sys

import torch

import nthgrad
from nthgrad import check

# Batch, heads, channels, queries, points, and the levels.
SIZES = {
    "unit test": (1, 2, 2, 2, 2, [(6, 4), (3, 2)]),
    "decoder": (2, 8, 32, 300, 4, [(100, 134), (50, 67), (25, 34), (13, 17)]),
}


def compare(size, dtype, device) -> check.Report:
    batch, heads, channels, queries, points, levels = SIZES[size]
    value = 0.01 * torch.rand(batch, sum(h * w for h, w in levels), heads, channels)
    locations = torch.rand(batch, queries, heads, len(levels), points, 2)
    weights = torch.rand(locations.shape[:-1]) + 1e-5
    inputs = value, levels, locations, weights / weights.sum((-2, -1), keepdim=True)
    return check.parity(
        nthgrad.ms_deform_attn,
        nthgrad.ms_deform_attn,
        inputs,
        device=device,
        dtype=dtype,
        reference_dtype=torch.float64,
        reference_backend="portable",
        modes="reverse",
    )


def run() -> check.SweepReport:
    dtypes = [torch.float32, torch.float64]
    return check.sweep(compare, size=SIZES, dtype=dtypes, device=["cpu", "cuda"])


if __name__ == "__main__":
    print(report := run())
    sys.exit(not report)
