"""A fourth-order equation: the deflection w of a square plate, clamped at its edge.

Under an even load, Δ²w = w_xxxx + 2 w_xxyy + w_yyyy = 1. A network learns w from that alone.
"""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

import nthgrad

BIHARMONIC = {(0, 0, 0, 0): 1, (0, 0, 1, 1): 2, (1, 1, 1, 1): 1}
CENTRE = 0.00126532 * 2**4  # The known deflection there, for a side of 2.


class Plate(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        hidden = nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh()
        self.network = nn.Sequential(*hidden, nn.Linear(32, 1))

    def forward(self, points: Tensor) -> Tensor:
        clamped = (1 - points**2).prod(1) ** 2  # It and its slope are zero on the edge.
        return clamped * self.network(points**2)[:, 0] / 50


def train(plate: Plate, steps: int) -> Iterator[float]:
    """Yield the deflection at the centre after each step."""
    optimiser = torch.optim.Adam(plate.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        (load,) = nthgrad.partials(plate, 2 * torch.rand(512, 2) - 1, BIHARMONIC)
        optimiser.zero_grad()
        (load - 1).square().mean().backward()
        optimiser.step()
        schedule.step()
        yield plate(torch.zeros(1, 2)).item()


def main() -> None:
    from matplotlib.figure import Figure

    torch.manual_seed(0)
    centres = torch.tensor([*train(plate := Plate(), 8000)])
    print(f"The centre sinks by {centres[-1]:.6f}. The known value is {CENTRE:.6f}.")
    points = torch.cartesian_prod(*[torch.linspace(-1, 1, 101)] * 2)
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    figure.colorbar(left.imshow(plate(points).detach().view(101, 101), extent=(-1, 1, -1, 1)))
    left.set(title="Deflection")
    right.semilogy((centres / CENTRE - 1).abs().view(-1, 40).mean(1), ".-")
    right.set(xlabel="steps / 40", title="Relative error at the centre")
    (path := Path("out/clamped-plate.png")).parent.mkdir(exist_ok=True)
    figure.savefig(path)
    print(f"Saved {path}")


if __name__ == "__main__":
    main()
