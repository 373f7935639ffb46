"""The ground-state energy of helium, by variational Monte Carlo.

A model gives log ψ for the two electrons' six coordinates. The energy is the mean, over points
drawn from ψ², of the local energy −½ (Δ log ψ + |∇ log ψ|²) + V. No ψ gets below the true one.
"""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

import nthgrad

EXACT, HARTREE_FOCK = -2.903724, -2.861680  # In hartree. The second leaves out correlation.


def distances(x: Tensor) -> Tensor:
    """Return each electron's distance from the nucleus, and that between them."""
    first, second = x[:, :3], x[:, 3:]
    return torch.stack([first, second, first - second], 1).norm(dim=2)


class LogWavefunction(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        hidden = nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh()
        self.network = nn.Sequential(*hidden, nn.Linear(32, 1, bias=False))
        nn.init.zeros_(self.network[-1].weight)

    def forward(self, x: Tensor) -> Tensor:
        r = distances(x)
        # These slopes at zero cancel the potential's poles, and the network's inputs have none.
        cusps = -2 * (r[:, 0] + r[:, 1]) + r[:, 2] / (2 + r[:, 2])
        smooth = (r * r + 0.25).sqrt()
        both_orders = torch.stack([smooth, smooth[:, [1, 0, 2]]], 1)
        return cusps + self.network(both_orders).sum((1, 2))


def local_energy(model: nn.Module, x: Tensor) -> Tensor:
    _, gradient, laplacian = nthgrad.laplacian(model, x)
    potential = distances(x).reciprocal() @ torch.tensor([-2.0, -2.0, 1.0])
    return potential - (laplacian + gradient.square().sum(1)) / 2


def metropolis(model: nn.Module, x: Tensor, steps: int) -> Tensor:
    height = model(x)
    for _ in range(steps):
        new_height = model(new := x + 0.35 * torch.randn_like(x))
        is_taken = torch.rand_like(height).log() < 2 * (new_height - height)
        x, height = new.where(is_taken[:, None], x), new_height.where(is_taken, height)
    return x


def train(model: nn.Module, steps: int, walkers: int = 2048) -> Iterator[float]:
    """Yield the energy at each step."""
    optimiser = torch.optim.Adam(model.parameters(), lr=0.005)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    x = torch.randn(walkers, 6) / 2
    for step in range(steps):
        with torch.no_grad():
            x = metropolis(model, x, 10 if step else 200)
            energies = local_energy(model, x)
        optimiser.zero_grad()
        (2 * (energies - energies.mean()) * model(x)).mean().backward()  # The energy's gradient.
        optimiser.step()
        schedule.step()
        yield energies.mean().item()


def main() -> None:
    from matplotlib.figure import Figure

    torch.manual_seed(0)
    blocks = torch.tensor([*train(LogWavefunction(), 2000)]).view(-1, 20).mean(1)
    energy, error = blocks[-25:].mean(), blocks[-25:].std() / 5
    print(f"The energy is {energy:.5f} ± {error:.5f} hartree. The exact one is {EXACT:.5f}.")
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(10, 2000, 20), blocks, ".-", label="the network")
    axes.axhline(HARTREE_FOCK, color="grey", linestyle=":", label="Hartree–Fock")
    axes.axhline(EXACT, color="black", linewidth=1, label="exact")
    axes.set(xlabel="step", ylabel="energy, in hartree", title="Helium")
    axes.legend(loc="center right")
    (path := Path("out/helium.png")).parent.mkdir(exist_ok=True)
    figure.savefig(path)
    print(f"Saved {path}")


if __name__ == "__main__":
    main()
