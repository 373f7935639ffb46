"""Inputs for each operator, beside its reference."""

from typing import NamedTuple

import torch

import nthgrad
from tests.sampling import reference

OPERATORS = ["grid_sample", "grid_splat", "grid_sample_jet", "warp_affine", "warp_flow"]


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def image_and_grid(dims=2, channels=3, size=(6, 7, 9), points=(3, 5, 7)):
    """The first entry's points stray far outside, and the second's keep clear of the edges."""
    grid = randn(2, *points[-dims:], dims)
    grid[0] *= 1.5
    grid[1] = grid[1].tanh() * 0.4
    return randn(2, channels, *size[-dims:]), grid


class Case(NamedTuple):
    ours: object
    reference: object
    arguments: tuple


def case(operator, dims=2, options=(), channels=3, size=(6, 7, 9), points=(3, 5, 7)):
    """`options` are the mode, the padding and the alignment, or the first few."""
    image, grid = image_and_grid(dims, channels, size, points)
    arguments, extra = {
        "grid_sample": ((image, grid), ()),
        "grid_sample_jet": ((image, grid), (2,)),
        "grid_splat": ((randn(2, channels, *points[-dims:]), grid), (size[-dims:],)),
        "warp_affine": (
            (image, torch.eye(dims, dims + 1) + randn(2, dims, dims + 1) / 3),
            (points[-dims:],),
        ),
        "warp_flow": ((image, 2 * randn(2, dims, *size[-dims:])), ()),
    }[operator]

    def bind(module):
        return lambda data, position: getattr(module, operator)(data, position, *extra, *options)

    return Case(bind(nthgrad), bind(reference), arguments)
