"""Align a photograph and a brain MRI to deformed copies of themselves.

The photograph is NASA's portrait of Eileen Collins, from scikit-image. The MRI is the ICBM 152
T1 template (Fonov et al., McConnell Brain Imaging Centre, McGill University), from nilearn.
"""

import argparse
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from nilearn.datasets import load_mni152_template
from rich.console import Console
from rich.progress import track
from rich.table import Table
from skimage.data import astronaut
from torch import Tensor

import nthgrad
from examples.registration import (
    deform,
    identity_grid,
    register,
    register_without_folds,
    smooth_flow,
)


class Result(NamedTuple):
    name: str
    fixed: Tensor
    before: Tensor
    after: Tensor
    row: list[str]


def load_photograph() -> Tensor:
    return torch.tensor(astronaut()).permute(2, 0, 1)[None].contiguous() / 255


def load_brain() -> Tensor:
    volume = torch.tensor(load_mni152_template(resolution=2).get_fdata(), dtype=torch.float32)
    return volume.permute(2, 1, 0).flip(1)[None, None, :92, 1:, :96].contiguous()


def ripple(points: Tensor) -> Tensor:
    """The deformation to recover: waves, which no spline holds exactly."""
    return points + 0.06 * torch.sin(5 * points.roll(1, -1) + 1) * torch.cos(2 * points)


def sampler_seconds(sample: Callable[..., Tensor], image: Tensor, grid: Tensor) -> float:
    """Time the image's sampling with its gradient in the grid, as each step needs it."""
    grid, cotangent = grid.detach().requires_grad_(), torch.randn_like(image)

    def step() -> None:
        warped = sample(image, grid, padding_mode="border", align_corners=False)
        torch.autograd.grad(warped, grid, cotangent)

    return min(timeit.repeat(step, number=1, repeat=10))


def deformed(image: Tensor) -> Tensor:
    return F.grid_sample(
        image, ripple(identity_grid(image)), "bilinear", "border", align_corners=False
    )


def align_photograph() -> Result:
    moving, controls = load_photograph(), torch.zeros(1, 2, 20, 20, requires_grad=True)
    losses = register(moving, deformed(moving), controls, [(16, 300), (4, 300), (1, 400)])
    for _ in track(losses, "Aligning the photograph", 1000):
        pass
    return measure("photograph", moving, deform(controls.detach(), identity_grid(moving)))


def align_brain() -> Result:
    moving, controls = load_brain(), torch.zeros(1, 3, 14, 14, 14, requires_grad=True)
    losses = register_without_folds(
        moving, deformed(moving), controls, [(4, 200), (2, 200), (1, 150)]
    )
    for _ in track(losses, "Aligning the brain MRI", 550):
        pass
    size = moving.shape[2:]
    flow = smooth_flow(controls.detach(), size, [length // 3 for length in size])

    # Brightness sorts this scan roughly into background, fluid, grey matter and white matter.
    labels = torch.bucketize(moving, torch.tensor([0.1, 0.55, 0.78]))
    truth = nthgrad.grid_sample(labels, ripple(identity_grid(moving)), labels=True)
    carried = nthgrad.warp_flow(labels, flow, labels=True)
    print(f"Dice of three tissue labels: {dice(labels, truth):.3f} → {dice(carried, truth):.3f}")
    print(f"Smallest Jacobian determinant: {nthgrad.flow.jacobian_determinant(flow).min():.2f}")
    steps = flow.movedim(1, -1) * 2 / torch.tensor(size[::-1])
    return measure("brain MRI", moving, identity_grid(moving) + steps)


def dice(found: Tensor, truth: Tensor) -> float:
    """Return the overlap of two label maps, from 0 to 1, as a mean over all but the background."""
    shared, *counts = (each.flatten().bincount() for each in (truth[found == truth], found, truth))
    return (2 * shared / sum(counts))[1:].mean().item()


def measure(name: str, moving: Tensor, found: Tensor) -> Result:
    points, fixed = identity_grid(moving), deformed(moving)
    truth = ripple(points)
    after = nthgrad.grid_sample(moving, found, padding_mode="border")
    # An empty background says nothing about the warp.
    visible, pixels = fixed.mean(1) > 0.1, torch.tensor(moving.shape[:1:-1]) / 2
    gaps = [((grid - truth) * pixels).norm(dim=-1)[visible].mean() for grid in (points, found)]
    errors = [F.mse_loss(image, fixed).sqrt() for image in (moving, after)]
    ours, theirs = (sampler_seconds(f, moving, found) for f in (nthgrad.grid_sample, F.grid_sample))
    row = [
        "×".join(map(str, moving.shape[2:])),
        f"{errors[0]:.4f} → {errors[1]:.4f}",
        f"{gaps[0]:.2f} → {gaps[1]:.2f}",
        f"{ours * 1e3:.1f}",
        f"{theirs * 1e3:.1f} ({theirs / ours:.1f}×)",
    ]
    return Result(name, fixed, moving, after, row)


def as_picture(image: Tensor) -> Tensor:
    plane = image[0] if image.ndim == 4 else image[0, :, image.shape[2] // 2]
    return plane.movedim(0, -1).clamp(0, 1)


def draw(results: list[Result], path: Path) -> None:
    figure = Figure(figsize=(12, 5.4), layout="constrained")
    for row, (_, fixed, before, after, _) in zip(figure.subplots(2, 5), results, strict=True):
        gaps = [(image - fixed).abs().mean(1, keepdim=True) * 2 for image in (before, after)]
        panels = {"Target": fixed, "Before": before, "After": after}
        panels |= {"Error before": gaps[0], "Error after": gaps[1]}
        for axes, (title, image) in zip(row, panels.items(), strict=True):
            colours = "magma" if title.startswith("Error") else "gray"
            axes.imshow(as_picture(image), cmap=colours, vmin=0, vmax=1)
            axes.set_title(title)
            axes.set_axis_off()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.demo", description=__doc__)
    parser.add_argument("--picture", type=Path, default=Path("out/registration.png"))
    path = parser.parse_args().picture
    torch.manual_seed(0)
    results = [align_photograph(), align_brain()]
    table = Table("", *(result.name for result in results))
    labels = [
        "Size",
        "Intensity error, RMS",
        "Position error, pixels",
        "Sampler step, ms: nthgrad",
        "Sampler step, ms: PyTorch",
    ]
    for cells in zip(labels, *(result.row for result in results), strict=True):
        table.add_row(*cells)
    Console().print(table)
    draw(results, path)
    print(f"Saved {path}")


if __name__ == "__main__":
    main()
