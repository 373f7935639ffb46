"""Recover a plate's conductivity from a few temperatures, by Newton's method.

The temperature u solves −∇·(k ∇u) = source, and is zero around the plate. That is a sparse system.
Each Newton step takes the misfit's Hessian through its solve, which is factored only once.
"""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import nthgrad
from nthgrad.linalg import LinearOperator, solve
from nthgrad.optimize import minimize

SIDE, CONTROLS = 24, 6


def conductivity(controls: Tensor) -> Tensor:
    return nthgrad.resize(controls[None, None], SIDE, "bspline3")[0, 0].exp()


def temperatures(k: Tensor) -> Tensor:
    """Return what a lattice of thermometers reads, for each of nine heaters."""
    cells = torch.arange(SIDE**2).view(SIDE, SIDE)
    a = torch.cat([cells[:-1].flatten(), cells[:, :-1].flatten()])
    b = torch.cat([cells[1:].flatten(), cells[:, 1:].flatten()])
    rim, k = torch.cat([cells[0], cells[-1], cells[:, 0], cells[:, -1]]), k.flatten()
    link = (k[a] + k[b]) / 2  # Between neighbours. Entries at one place add up.
    indices = torch.stack([torch.cat([a, b, a, b, rim]), torch.cat([a, b, b, a, rim])])
    values = torch.cat([link, link, -link, -link, k[rim]])
    heaters = (cells.view(-1, 1) == cells[4::8, 4::8].flatten()).to(k.dtype)
    u = solve(LinearOperator.sparse(indices, values, (SIDE**2, SIDE**2)), heaters, method="direct")
    return u[cells[2::4, 2::4].flatten()]


def recover(seen: Tensor, progress: Callable[[int, float], None]) -> Tensor:
    def misfit(controls: Tensor) -> Tensor:
        error = temperatures(conductivity(controls)) - seen
        return error.square().sum() + 1e-5 * controls.square().sum()

    start = seen.new_zeros(CONTROLS, CONTROLS)
    return conductivity(minimize(misfit, start, method="newton", f_tol=1e-9, progress=progress))


def hidden_conductivity() -> Tensor:
    x = torch.linspace(-1, 1, SIDE, dtype=torch.float64)
    return 1 + 2 * torch.exp(-5 * ((x - 0.3) ** 2 + (x[:, None] + 0.2) ** 2))


def main() -> None:
    from matplotlib.figure import Figure

    torch.manual_seed(0)
    truth, gradients = hidden_conductivity(), []
    seen = temperatures(truth)
    found = recover(seen + 2e-4 * torch.randn_like(seen), lambda _, size: gradients.append(size))
    print(f"{len(gradients)} Newton steps, mean error {(found / truth - 1).abs().mean():.1%}")
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    *maps, history = figure.subplots(1, 3)
    for axes, field, title in zip(maps, (truth, found), ("True", "Recovered"), strict=True):
        figure.colorbar(axes.imshow(field, vmin=1, vmax=3))
        axes.set(title=f"{title} conductivity", xticks=[], yticks=[])
    history.semilogy(range(1, len(gradients) + 1), gradients, ".-")
    history.set(xlabel="Newton step", title="Size of the gradient")
    (path := Path("out/conductivity.png")).parent.mkdir(exist_ok=True)
    figure.savefig(path)
    print(f"Saved {path}")


if __name__ == "__main__":
    main()
