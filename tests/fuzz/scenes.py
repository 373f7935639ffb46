"""Random sizes of images, and arrangements of points such as models produce."""

import math

import torch

from tests.fuzz import draws
from tests.sampling import reference

KINDS = ["identity"] * 3 + ["warp"] * 5 + ["windows", "pile", "scattered", "lattice", "sweep"]


def lengths(rng, dims, most, *, may_be_large=False):
    kind = rng.choice(["any"] * 9 + ["tiny"] * 4 + ["thin"] * 2 + ["large"] * may_be_large)
    if kind == "large":
        return [rng.randint(70, 320) for _ in range(dims)]
    if kind == "tiny":  # The whole image fits in a few vectors.
        return [rng.randint(1, min(most, 9)) for _ in range(dims)]
    size = [rng.choice([draws.length(rng, most), rng.randint(1, most)]) for _ in range(dims)]
    if kind == "thin":  # Shorter than a stencil.
        size[rng.randrange(dims)] = rng.randint(1, min(most, 3))
    return size


def point_counts(rng, kind, size, most):
    if kind == "windows":
        return [9] * len(size)
    if kind == "identity" or (kind == "warp" and rng.random() < 0.5):
        return [length + rng.choice([0, 0, 1]) for length in size]
    return lengths(rng, len(size), most, may_be_large=kind == "warp" and max(size) > most)


def _transform(rng, kind, dims):
    matrix = torch.eye(dims, dims + 1, dtype=torch.float64)
    if kind == "identity":
        return matrix + rng.choice([0, 0.002, 0.05]) * torch.randn_like(matrix)
    if dims > 1:
        angle = rng.choice([rng.uniform(-4, 4), rng.gauss(0, 0.2), rng.randint(0, 3) * math.pi / 2])
        i, j = rng.sample(range(dims), 2)
        matrix[i, i] = matrix[j, j] = math.cos(angle)
        matrix[i, j], matrix[j, i] = math.sin(angle), -math.sin(angle)
    matrix *= 2 ** rng.choice([0, rng.uniform(-0.3, 0.3), rng.uniform(-3, 2)])
    matrix[:, rng.randrange(dims)] *= rng.choice([1, 1, -1, rng.uniform(0.5, 2)])
    matrix[:, -1] = rng.choice([0, 0.1, 0.7]) * torch.randn(dims)
    return matrix


def transforms(rng, kind, batch, dims):
    """Return matrices near the identity, or that turn, scale, mirror and overhang the edges."""
    theta = torch.empty(batch, dims, dims + 1, dtype=torch.float64)
    for entry in range(batch):
        theta[entry] = _transform(rng, kind, dims)
    return theta


def grid(rng, kind, batch, size, points, aligned):
    dims = len(size)
    shape = batch, *points, dims
    noise = torch.randn(shape, dtype=torch.float64)
    if kind == "scattered" or 0 in shape:
        return noise * rng.choice([0.3, 1, 4])
    if kind == "lattice":  # It meets pixels' centres and edges.
        return torch.randint(-10, 11, shape).double() / 8
    if kind == "sweep":
        return torch.linspace(-1.2, 1.2, noise.numel()).view(shape) + 0.02 * noise
    pixel = 2 / (torch.tensor(size[::-1]).double() - int(aligned)).clamp(min=1)
    if kind == "pile":  # Many points land on each of a few pixels.
        places = 2.2 * torch.rand(rng.randint(1, 4), dims) - 1.1
        return places[torch.randint(len(places), shape[:-1])] + rng.choice([0, 0.3]) * pixel * noise
    if kind == "windows":  # Whole pixels apart around a centre, as in RAFT, which puts x first.
        axes = torch.meshgrid(*[torch.arange(n) - n // 2 for n in points], indexing="ij")
        offsets = torch.stack(rng.choice([axes, axes[::-1]]), -1)
        return 2.6 * torch.rand(batch, *[1] * dims, dims) - 1.3 + offsets * pixel
    smooth = reference.affine_grid(transforms(rng, kind, batch, dims), points, aligned)
    waves = (rng.uniform(1, 8) * smooth.roll(1, -1) + rng.uniform(0, 6)).sin()
    shift = rng.choice([0, 0, 0.5, 3]) * waves + rng.choice([0, 0, 0, 0.3, 2]) * noise
    smooth = smooth + pixel * (shift + rng.choice([0, 0, 0.5, rng.randint(-3, 3)]))
    # A few strays break a run of neighbours.
    return smooth.where(torch.rand(*shape[:-1], 1) >= rng.choice([0, 0, 0, 0.02]), noise)
