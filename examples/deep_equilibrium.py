"""A deep equilibrium layer, trained with a penalty on the gradient of its output.

The layer's output solves z = tanh(W z + U x), like infinitely many layers with shared weights.
The penalty is on a gradient, so each step takes second derivatives through the solver.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nthgrad.optimize import equilibrium


class EquilibriumLayer(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.injection = nn.Linear(inputs, width)
        self.feedback = nn.Parameter(torch.randn(width, width))

    def forward(self, x: Tensor) -> Tensor:
        # A norm below 1 makes the update a contraction, with exactly one fixed point.
        weight = 0.9 * self.feedback / torch.linalg.matrix_norm(self.feedback, 2)
        drive = self.injection(x)
        return equilibrium(lambda z: torch.tanh(z @ weight + drive), torch.zeros_like(drive))


def spirals(count: int) -> tuple[Tensor, Tensor]:
    """Return noisy points on two interleaved spirals, and which one each lies on."""
    radius, label = 0.5 + 2.5 * torch.rand(count), torch.randint(2, (count,)).float()
    angle = 2 * radius + math.pi * label
    points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1)
    return points + 0.1 * torch.randn(count, 2), label


def train(steps: int, penalty: float = 1e-3) -> nn.Module:
    model = nn.Sequential(EquilibriumLayer(2, 32), nn.Linear(32, 1), nn.Flatten(0))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(steps):
        points, label = spirals(128)
        logit = model(points.requires_grad_())
        (slope,) = torch.autograd.grad(logit.sum(), points, create_graph=True)
        loss = F.binary_cross_entropy_with_logits(logit, label) + penalty * slope.square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


@torch.no_grad()
def accuracy(model: nn.Module) -> float:
    points, label = spirals(2000)
    return ((model(points) > 0) == label).float().mean().item()


def main() -> None:
    torch.manual_seed(0)
    print(f"Accuracy on new points from two spirals: {accuracy(train(300)):.1%}")


if __name__ == "__main__":
    main()
