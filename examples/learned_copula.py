"""Learn a copula's generator by maximum likelihood, and plot it beside the truth.

The data come from Clayton's copula with θ = 3, whose dependence gathers in the lower tail.
The model is a `DiracPhi` network, which knows nothing of that family.
"""

from pathlib import Path

import torch
from torch import Tensor

from nthgrad.copula import Copula, DiracPhi, sample

TRUTH = Copula(lambda t: (1 + t) ** (-1 / 3))


def fit(data: Tensor, steps: int) -> Copula:
    torch.manual_seed(0)
    model = Copula(DiracPhi(2, [10, 10], (0, 1), (-12, 4)).double())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        (-model.log_pdf(data).mean()).backward()
        optimizer.step()
    return model


@torch.no_grad()
def score(copula: Copula, data: Tensor) -> float:
    """Return the mean log-likelihood, which is 0 for independence."""
    return copula.log_pdf(data).mean().item()


@torch.no_grad()
def plot(copulas: dict[str, Copula], path: Path) -> None:
    import matplotlib.pyplot as plt

    axis = torch.linspace(0.005, 0.995, 150, dtype=torch.float64)
    grid = torch.stack(torch.meshgrid(axis, axis, indexing="xy"), -1)
    figure, panels = plt.subplots(2, 2, figsize=(9, 8), layout="constrained")
    for (top, bottom), (name, copula) in zip(panels.T, copulas.items(), strict=True):
        levels = torch.linspace(-6, 3, 19)
        shades = top.contourf(axis, axis, copula.log_pdf(grid), levels, extend="both")
        bottom.scatter(*sample(copula, 2, 2000, seed=2).T, s=3)
        for panel, title in ((top, "log density"), (bottom, "2,000 samples")):
            panel.set(title=f"{name}: {title}", xlabel="y₁", ylabel="y₂", aspect="equal")
            panel.set(xlim=(0, 1), ylim=(0, 1))
    figure.colorbar(shades, ax=panels[0], shrink=0.9)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    training, held_out = sample(TRUTH, 2, 4000, seed=1).double().chunk(2)
    copulas = {"Clayton, θ = 3": TRUTH, "Learned": fit(training, 200)}
    for name, copula in copulas.items():
        print(f"{name}: held-out log-likelihood {score(copula, held_out):.4f} a point")
    plot(copulas, path := Path("out/learned_copula.png"))
    print(f"Saved {path}.")


if __name__ == "__main__":
    main()
