"""MeanFlow (Geng et al., 2025): a transformer that turns noise into 2D points in one step.

The network u(z, r, t) learns the mean velocity between times r and t. Its target is
v − (t − r) · du/dt, and that total derivative is a JVP through the attention.
"""

import math
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

import nthgrad


class Network(nn.Module):
    """The point, the time and the interval are three tokens."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.embeddings = nn.ModuleList(
            nn.Sequential(nn.Linear(size, width), nn.SiLU(), nn.Linear(width, width))
            for size in (2, 1, 1)
        )
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        layers = (nn.TransformerEncoderLayer(width, 2, 2 * width, **options) for _ in range(2))
        self.layers, self.head = nn.Sequential(*layers), nn.Linear(width, 2)

    def forward(self, z: Tensor, r: Tensor, t: Tensor) -> Tensor:
        pairs = zip(self.embeddings, (2 * z, 4 * t - 2, 4 * (t - r) - 2), strict=True)
        return self.head(self.layers(torch.stack([embed(x) for embed, x in pairs], 1))[:, 0])


def ring(count: int) -> Tensor:
    angles = 2 * math.pi * torch.rand(count)
    return 2 * torch.stack([angles.cos(), angles.sin()], 1) + 0.05 * torch.randn(count, 2)


def train(network: Network, steps: int, batch: int = 256) -> Iterator[float]:
    optimiser = torch.optim.Adam(network.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, steps)
    for _ in range(steps):
        x, noise = ring(batch), torch.randn(batch, 2)
        r, t = (1.2 * torch.rand(2, batch, 1) - 0.1).clamp(0, 1).sort(0).values
        r = r.where(torch.rand(batch, 1) < 0.5, t)  # These learn the velocity itself.
        z, velocity = x.lerp(noise, t), noise - x
        with nthgrad.any_order():
            u, slope = torch.func.jvp(network, (z, r, t), (velocity, 0 * r, 0 * t + 1))
        errors = (u - (velocity - (t - r) * slope).detach()).square().sum(1)
        optimiser.zero_grad()
        (errors / (errors.detach() + 4).sqrt()).mean().backward()
        optimiser.step()
        schedule.step()
        yield errors.mean().item()


@torch.no_grad()
def sample(network: Network, count: int) -> Tensor:
    noise = torch.randn(count, 2)
    return noise - network(noise, torch.zeros(count, 1), torch.ones(count, 1))


def main() -> None:
    from matplotlib.figure import Figure

    torch.manual_seed(0)
    network = Network()
    for step, _ in enumerate(train(network, 1500)):
        if step % 250 == 0:  # The loss itself need not fall, since its target moves.
            miss = (sample(network, 500).norm(dim=1) - 2).abs().mean()
            print(f"step {step}: the samples miss the ring by {miss:.2f}")
    figure = Figure(figsize=(9, 3.2), layout="tight")
    clouds = {
        "noise": torch.randn(2000, 2),
        "after one step": sample(network, 2000),
        "data": ring(2000),
    }
    for axes, (title, points) in zip(figure.subplots(1, 3), clouds.items(), strict=True):
        spread, radius = torch.std_mean(points.norm(dim=1))
        print(f"{title}: {radius:.2f} ± {spread:.2f} from the centre")
        axes.scatter(*points.T, s=2)
        axes.set(title=title, xlim=(-3, 3), ylim=(-3, 3), aspect=1, xticks=[], yticks=[])
    Path("out").mkdir(exist_ok=True)
    figure.savefig("out/mean_flow.png")
    print("Drew out/mean_flow.png")


if __name__ == "__main__":
    main()
