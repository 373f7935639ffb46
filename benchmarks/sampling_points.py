"""Where the sampling benchmarks read. Each function takes the input and returns a position."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

Size = Sequence[int] | None  # The output's lengths; None means the input's.


def _grid(theta: Tensor, image: Tensor, size: Size) -> Tensor:
    return F.affine_grid(theta, [*image.shape[:2], *(size or image.shape[2:])], False)


def near_identity(image: Tensor) -> Tensor:
    """Return a matrix for each image."""
    dims = image.ndim - 2
    return torch.eye(dims, dims + 1) + 0.05 * torch.randn(len(image), dims, dims + 1)


def affine(image: Tensor, size: Size = None) -> Tensor:
    return _grid(near_identity(image), image, size)


def turned(image: Tensor, size: Size = None, degrees: float = 30) -> Tensor:
    """Turn each image by its own angle, of up to `degrees`, and shift it a little."""
    angle = math.radians(degrees) * (torch.rand(len(image)) * 2 - 1)
    x, y = 0.05 * torch.randn(2, len(image))
    theta = torch.stack([angle.cos(), -angle.sin(), x, angle.sin(), angle.cos(), y], 1)
    return _grid(theta.view(-1, 2, 3), image, size)


def uniform(image: Tensor, size: Size = None) -> Tensor:
    return torch.rand(len(image), *(size or image.shape[2:]), image.ndim - 2) * 2 - 1


def clustered(image: Tensor) -> Tensor:
    return torch.randn(len(image), 64, 64, 64, 3).tanh()


def lookup_windows(image: Tensor) -> Tensor:
    """Return 9×9 points, a pixel apart, around a random centre. As in RAFT, y varies fastest."""
    steps = torch.arange(-4.0, 5.0)
    window = torch.stack(torch.meshgrid(steps, steps, indexing="ij"), -1)
    return uniform(image, (1, 1)) + window * 2 / torch.tensor(image.shape[:1:-1])
