"""Random calls of the sampling kernels."""

import torch

import nthgrad
from tests.fuzz import draws
from tests.sampling.cases import OPERATORS
from tests.sampling.reference import MODES, PADDINGS


def _coordinates(rng, shape):
    """Scatter points widely, put them on a lattice that meets pixels and edges, or sweep."""
    kind = rng.choice(["scattered", "lattice", "sweep"])
    if kind == "lattice":
        return torch.randint(-10, 11, shape) / 8
    if kind == "sweep":
        count = torch.Size(shape).numel()
        return torch.linspace(-1.2, 1.2, count).view(shape) + 0.02 * torch.randn(shape)
    return torch.randn(shape) * rng.choice([0.3, 1, 4])


def case(rng):
    operator, dims, modes = rng.choice(OPERATORS), rng.randint(1, 3), rng.choice(draws.MODES)
    options = rng.choice(MODES), rng.choice(PADDINGS), rng.random() < 0.5
    dtype, order = rng.choice(draws.DTYPES), rng.randint(0, 2) * (operator == "grid_sample_jet")
    position_dtype = rng.choice([dtype, torch.promote_types(dtype, torch.float32)])
    batch, channels = (draws.maybe_empty(rng, draws.length(rng, most)) for most in (3, 70))
    most = (5000, 70, 17)[dims - 1] // (1 if channels < 10 else 2)
    if dtype == torch.float16:  # Powers of the size must stay in range.
        most = min(most, int(2000 ** (1 / (1 + order + len(modes)))))
    size = [draws.length(rng, most) for _ in range(dims)]
    points = [draws.maybe_empty(rng, draws.length(rng, most)) for _ in range(dims)]
    nearly_identity = rng.random() < 0.4
    if nearly_identity:  # Neighbouring points then read neighbouring pixels.
        points = [length + rng.choice([0, 0, 1]) for length in size]

    data = torch.randn(batch, channels, *(points if operator == "grid_splat" else size))
    spread = 0.05 if nearly_identity else rng.random()
    theta = torch.eye(dims, dims + 1) + spread * torch.randn(batch, dims, dims + 1)
    if operator == "warp_affine":
        position = theta
    elif operator == "warp_flow":
        position = 4 * spread * _coordinates(rng, (batch, dims, *size)) + rng.randint(-3, 3)
    elif nearly_identity:
        position = nthgrad.affine_grid(theta, points)
    else:
        position = _coordinates(rng, (batch, *points, dims))
    position = draws.with_hostile(rng, position.to(position_dtype))
    extra = {"grid_splat": [size], "warp_affine": [points], "grid_sample_jet": [order]}

    def function(data, position):
        return getattr(nthgrad, operator)(data, position, *extra.get(operator, ()), *options)

    gain = 1 if operator == "warp_flow" else max(1, max(size) / 2)
    floor = gain ** (order + len(modes))
    draws.compare(rng, function, [data.to(dtype), position], modes, floor)
