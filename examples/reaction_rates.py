"""Fit the three rates of Robertson's stiff chemical reaction to noisy measurements.

The rates span nine orders of magnitude, and the measurements ten in time. Each Gauss–Newton step
needs the solution's Jacobian in the logarithms of the rates, which forward mode gives.
"""

from pathlib import Path

import torch
from torch import Tensor

from nthgrad.integrate import solve_ivp

TRUE_RATES = torch.tensor([0.04, 3e7, 1e4], dtype=torch.float64)
GUESS = torch.tensor([0.2, 5e6, 4e4], dtype=torch.float64)
TIMES = torch.logspace(-4, 6, 21, dtype=torch.float64)
NOISE = 0.05  # Relative to each concentration.


def reaction(t: Tensor, y: Tensor, rates: Tensor) -> Tensor:
    """A → B, 2 B → B + C, and B + C → A + C."""
    a, b, c = y
    first, second, third = rates[0] * a, rates[1] * b * b, rates[2] * b * c
    return torch.stack([third - first, first - second - third, second])


def concentrations(rates: Tensor, times: Tensor = TIMES) -> Tensor:
    start, ts = times.new_tensor([1, 0, 0]), torch.cat([times.new_zeros(1), times])
    return solve_ivp(reaction, ts, start, (rates,), method="stiff", rtol=1e-4, atol=1e-12)[1:]


def measure(generator: torch.Generator) -> Tensor:
    noise = torch.randn(len(TIMES), 3, generator=generator, dtype=torch.float64)
    return concentrations(TRUE_RATES) * (NOISE * noise).exp()


def fit(data: Tensor, steps: int) -> Tensor:
    def misfit(logs: Tensor) -> tuple[Tensor, Tensor]:
        residual = (concentrations(logs.exp()) / data).log().flatten()
        return residual, residual

    logs = GUESS.log()
    for _ in range(steps):
        jacobian, residual = torch.func.jacfwd(misfit, has_aux=True)(logs)
        logs = logs - torch.linalg.solve(jacobian.T @ jacobian, jacobian.T @ residual)
    return logs.exp()


def plot(data: Tensor, rates: Tensor, path: Path) -> None:
    from matplotlib.figure import Figure

    times = torch.logspace(-4, 6, 200, dtype=torch.float64)
    fitted, guessed = concentrations(rates, times), concentrations(GUESS, times)
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for index, name in enumerate("ABC"):
        color = f"C{index}"
        axes.loglog(times, fitted[:, index], color=color, label=f"{name}, fitted")
        axes.loglog(times, guessed[:, index], ":", color=color)
        axes.loglog(TIMES, data[:, index], "o", color=color, markersize=4)
    axes.set(
        xlabel="time", ylabel="concentration", title="Dots: measured. Dotted: the first guess."
    )
    axes.legend()
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=100)


def main() -> None:
    data = measure(torch.Generator().manual_seed(0))
    rates = fit(data, 5)
    for found, true in zip(rates, TRUE_RATES, strict=True):
        print(f"fitted {found:9.3g}   true {true:9.3g}")
    plot(data, rates, path := Path("out/reaction_rates.png"))
    print(f"The plot is in {path}.")


if __name__ == "__main__":
    main()
