"""Interpolation from its textbook definition, differentiated by PyTorch's own autograd.

`test_values.py` holds it to PyTorch's sampler and to SciPy.
"""

import itertools

import torch

MODES = ["nearest", "bilinear", "bicubic", "bspline2", "bspline3"]
PADDINGS = ["zeros", "border", "reflection", "circular"]


def _kernel(mode, distance):
    d = torch.where(distance >= 0, distance, -distance)  # At zero, the slope from above.
    if mode == "bilinear":
        return 1 - d
    knot = 0.5 if mode == "bspline2" else 1
    inner = (-knot <= distance) & (distance < knot)  # At a knot, the piece above it.
    if mode == "bicubic":
        near, far = 1.25 * d**3 - 2.25 * d**2 + 1, -0.75 * (d**3 - 5 * d**2 + 8 * d - 4)
        return torch.where(inner, near, far)
    if mode == "bspline2":
        return torch.where(inner, 0.75 - d**2, (1.5 - d) ** 2 / 2)
    return torch.where(inner, (4 - 6 * d**2 + 3 * d**3) / 6, (2 - d) ** 3 / 6)


def _pad(index, size, padding, aligned):
    if padding == "circular":
        return index % size
    if padding == "reflection":
        cycle = [*range(size), *(range(size - 2, 0, -1) if aligned else range(size - 1, -1, -1))]
        return torch.tensor(cycle)[index % len(cycle)]
    return index.clamp(0, size - 1)


def _taps(x, size, mode, padding, aligned):
    """Yield (index, weight) along one axis."""
    centre = (
        x.detach().round() if mode == "nearest" else (x.detach() + (mode == "bspline2") / 2).floor()
    )
    steps = {"nearest": [0], "bilinear": [0, 1], "bspline2": [-1, 0, 1]}.get(mode, [-1, 0, 1, 2])
    for step in steps:
        index = (centre + step).long()
        weight = 1 + 0 * x if mode == "nearest" else _kernel(mode, x - index)
        padded = _pad(index, size, padding, aligned)
        yield padded, weight * (padded == index) if padding == "zeros" else weight


def at_pixels(image, pixels, mode="bilinear", padding_mode="zeros", align_corners=False):
    """`pixels` holds one (N, *points) tensor for each of the image's axes, in the image's order."""
    axes = zip(pixels, image.shape[2:], strict=True)
    per_axis = [list(_taps(x, size, mode, padding_mode, align_corners)) for x, size in axes]
    entries = torch.arange(len(image)).view(-1, *[1] * (pixels[0].ndim - 1))
    total = 0
    for taps in itertools.product(*per_axis):
        term = image.movedim(1, -1)[entries, *(index for index, _ in taps)]
        for _, weight in taps:
            term = term * weight[..., None]
        total = total + term
    return total.movedim(-1, 1)


def to_pixels(grid, size, align_corners):
    return [
        (x + 1) / 2 * (length - 1) if align_corners else ((x + 1) * length - 1) / 2
        for x, length in zip(reversed(grid.unbind(-1)), size, strict=True)
    ]


def grid_sample(image, grid, mode="bilinear", padding_mode="zeros", align_corners=False):
    pixels = to_pixels(grid, image.shape[2:], align_corners)
    return at_pixels(image, pixels, mode, padding_mode, align_corners)


def grid_splat(values, grid, size, *options):
    blank = values.new_zeros(*values.shape[:2], *size)
    return torch.func.vjp(lambda image: grid_sample(image, grid, *options), blank)[1](values)[0]


def grid_sample_jet(image, grid, order, *options):
    def slopes(function):
        # Points are independent, so moving them all at once gives each one's own derivative.
        def along_axes(points):
            steps = [unit.expand_as(points) for unit in torch.eye(grid.shape[-1], dtype=grid.dtype)]
            return torch.stack([torch.func.jvp(function, (points,), (s,))[1] for s in steps], -1)

        return along_axes

    functions = [lambda points: grid_sample(image, points, *options)]
    for _ in range(order):
        functions.append(slopes(functions[-1]))
    return tuple(function(grid.contiguous()) for function in functions)


def affine_grid(theta, size, align_corners=False):
    edges = [1 if align_corners and length > 1 else 1 - 1 / max(length, 1) for length in size]
    axes = [torch.linspace(-e, e, n, dtype=theta.dtype) for e, n in zip(edges, size, strict=True)]
    lattice = torch.stack(torch.meshgrid(*axes, indexing="ij")[::-1], -1)
    lattice = torch.cat([lattice, torch.ones_like(lattice[..., :1])], -1)
    return torch.einsum("...j,nij->n...i", lattice, theta)


def warp_affine(image, theta, size, mode="bilinear", padding_mode="zeros", align_corners=False):
    grid = affine_grid(theta, size or image.shape[2:], align_corners)
    return grid_sample(image, grid, mode, padding_mode, align_corners)


def warp_flow(image, flow, *options):
    indices = torch.meshgrid(*map(torch.arange, image.shape[2:]), indexing="ij")
    pixels = [i + shift for i, shift in zip(indices, reversed(flow.unbind(1)), strict=True)]
    return at_pixels(image, pixels, *options)
