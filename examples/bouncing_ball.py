"""Aim a ball so that it bounces twice and then drops into a cup.

Each flight ends at an event, where the height is zero. The last landing place is differentiable
in the angle of the throw, through every flight and bounce, so a root finder can aim.
"""

import math
from pathlib import Path

import torch
from torch import Tensor

from nthgrad.integrate import solve_event, solve_ivp
from nthgrad.optimize import rootfinder

GRAVITY, DRAG, RESTITUTION, SPEED = 9.81, 0.02, 0.75, 8.0
CUP, FLIGHTS = 13.0, 3
GUESS = torch.tensor(0.15, dtype=torch.float64)


def motion(t: Tensor, y: Tensor) -> Tensor:
    """y is the distance, the height, and the velocity's two components."""
    velocity = y[2:]
    return torch.cat([velocity, y.new_tensor([0, -GRAVITY]) - DRAG * velocity.norm() * velocity])


def flights(angle: Tensor) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
    """Return the duration and first state of each flight, and the last landing place."""
    y = torch.stack([0 * angle, 1 + 0 * angle, SPEED * angle.cos(), SPEED * angle.sin()])
    found = []
    for _ in range(FLIGHTS):
        duration, landed = solve_event(motion, 0, y, lambda t, y: y[1], t_max=10)
        found.append((duration, y))
        y = landed * landed.new_tensor([1, 1, 1, -RESTITUTION])
    return found, y[0]


def aim() -> Tensor:
    return rootfinder(lambda angle: flights(angle)[1] - CUP, GUESS, f_tol=1e-6)


def plot(angle: Tensor, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 2.6), layout="constrained")
    axes = figure.subplots()
    for name, throw, style in (("first guess", GUESS, "C7:"), ("aimed", angle, "C0")):
        shares = torch.linspace(0, 1, 40, dtype=torch.float64)
        states = torch.cat([solve_ivp(motion, shares * t, y) for t, y in flights(throw)[0]])
        axes.plot(states[:, 0], states[:, 1], style, label=f"{name}: {math.degrees(throw):.1f}°")
    axes.plot(CUP, 0, "C3v", markersize=10, label="cup")
    axes.set(xlabel="distance, m", ylabel="height, m")
    axes.legend()
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=100)


def main() -> None:
    angle = aim()
    print(f"At {math.degrees(angle):.2f}° the ball lands at {flights(angle)[1]:.6f} m.")
    plot(angle, path := Path("out/bouncing_ball.png"))
    print(f"The plot is in {path}.")


if __name__ == "__main__":
    main()
