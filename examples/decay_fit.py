"""How much does a fitted decay rate depend on each measurement? One gradient of the fit says.

A plain fit follows an outlier. A robust one takes almost no notice of it.
"""

from pathlib import Path

import torch
from torch import Tensor

from nthgrad.optimize import least_squares

TIMES = torch.linspace(0, 6, 30, dtype=torch.float64)
OUTLIER = 8


def measurements() -> Tensor:
    noise = torch.randn(len(TIMES), dtype=TIMES.dtype, generator=torch.Generator().manual_seed(0))
    return 2 * torch.exp(-0.7 * TIMES) + 0.3 + 0.03 * noise + (torch.arange(len(TIMES)) == OUTLIER)


def curve(parameters: Tensor) -> Tensor:
    height, rate, floor = parameters
    return height * torch.exp(-rate * TIMES) + floor


def fit_with_influence(seen: Tensor, loss: str) -> tuple[Tensor, Tensor]:
    """Return the parameters, and the rate's derivative in each measurement."""
    seen, start = seen.clone().requires_grad_(), seen.new_ones(3)
    found = least_squares(
        lambda y: curve(y) - seen, start, bounds=(0, None), loss=loss, f_scale=0.1
    )
    return found.detach(), torch.autograd.grad(found[1], seen)[0]


def main() -> None:
    from matplotlib.figure import Figure

    figure, seen = Figure(figsize=(10, 3.6), layout="constrained"), measurements()
    left, right = figure.subplots(1, 2)
    left.plot(TIMES, seen, "k.", label="measured")
    for loss in ("linear", "cauchy"):
        found, influence = fit_with_influence(seen, loss)
        print(f"{loss}: rate {found[1]:.3f} (truly 0.7), outlier's pull {influence[OUTLIER]:+.4f}")
        left.plot(TIMES, curve(found), label=f"loss={loss!r}")
        right.plot(TIMES, influence, ".-")
    left.set(xlabel="time", title="Two fits")
    right.set(xlabel="time", title="∂ rate / ∂ measurement")
    left.legend()
    (path := Path("out/decay_fit.png")).parent.mkdir(exist_ok=True)
    figure.savefig(path)
    print(f"Saved {path}")


if __name__ == "__main__":
    main()
