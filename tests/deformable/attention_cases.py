"""Deformable attention as a composition of samplers, and inputs for it."""

import math
from functools import partial

import torch
import torch.nn.functional as F

import nthgrad
from tests.sampling import reference
from tests.sampling.cases import Case, randn

LEVELS = [(5, 7), (3, 4), (1, 2)]


def pytorchs_sampler(image, points):
    return F.grid_sample(image, 2 * points - 1, align_corners=False)


def textbook_sampler(image, points):
    return reference.grid_sample(image, 2 * points - 1)


def discrete_sampler(image, points):
    axes = zip(reversed(points.unbind(-1)), image.shape[2:], strict=True)
    pixels = [(x * size + 0.5).trunc().clamp(0, size - 1) for x, size in axes]
    return reference.at_pixels(image, pixels, "nearest")


def compose(value, levels, locations, weights, counts=None, sampler=textbook_sampler):
    if counts is None:
        counts = [locations.shape[4]] * len(levels)
        locations, weights = locations.flatten(3, 4), weights.flatten(3)
    batch, _, heads, _ = value.shape
    maps = value.permute(0, 2, 3, 1).flatten(0, 1).split([*map(math.prod, levels)], 2)
    points = locations.transpose(1, 2).flatten(0, 1).split(counts, 2)
    samples = [
        sampler(image.unflatten(2, level), where[:, None] if len(level) == 3 else where)
        for image, level, where in zip(maps, levels, points, strict=True)
    ]
    samples = torch.cat([sample[:, :, 0] if sample.ndim == 5 else sample for sample in samples], 3)
    return torch.einsum("nmcqk,nqmk->nqmc", samples.unflatten(0, (batch, heads)), weights).flatten(
        2
    )


def inputs(levels=LEVELS, batch=2, queries=5, heads=3, channels=4, points=2):
    """`points` is a number for every level, or a list."""
    axes = (len(levels), points) if isinstance(points, int) else (sum(points),)
    return (
        randn(batch, sum(map(math.prod, levels)), heads, channels),
        0.5 + 0.4 * randn(batch, queries, heads, *axes, len(levels[0])),
        randn(batch, queries, heads, *axes),
    )


def case(levels=LEVELS, method="default", as_tensor=False, sampler=textbook_sampler, **sizes):
    counts = sizes["points"] if isinstance(sizes.get("points"), list) else None
    ours = partial(nthgrad.ms_deform_attn, num_points_list=counts, method=method)
    sampler = discrete_sampler if method == "discrete" else sampler
    shapes = torch.tensor(levels) if as_tensor else levels
    return Case(
        lambda value, locations, weights: ours(value, shapes, locations, weights),
        lambda value, locations, weights: compose(
            value, levels, locations, weights, counts, sampler
        ),
        inputs(levels, **sizes),
    )
