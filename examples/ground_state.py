"""The polarisability of a quantum particle: a second derivative of its ground-state energy.

H = −½ d²/dx² + ½ x² + g x⁴ + F x, on a grid and never as a matrix. Perturbation theory gives
d²E/dF² = −2 Σ |⟨n|x|0⟩|² / (E_n − E_0), a sum over every excited state. Autograd needs none.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from nthgrad.linalg import LinearOperator, lsymeig

GRID = torch.linspace(-8, 8, 401, dtype=torch.float64)


def hamiltonian(quartic: float, field: Tensor | float) -> LinearOperator:
    potential = GRID**2 / 2 + quartic * GRID**4 + field * GRID
    stiffness = 0.5 / (GRID[1] - GRID[0]).item() ** 2
    return LinearOperator.from_function(
        lambda psi: potential * psi - stiffness * F.pad(psi, (1, 1)).diff(n=2),
        (len(GRID), len(GRID)),
        is_hermitian=True,
        dtype=GRID.dtype,
        vectorized=True,
    )


def by_autograd(quartic: float) -> float:
    def energy(field: Tensor) -> Tensor:
        return lsymeig(hamiltonian(quartic, field), 1)[0][0]

    return torch.func.hessian(energy)(GRID.new_zeros(())).item()


def by_perturbation_theory(quartic: float) -> float:
    energies, states = torch.linalg.eigh(hamiltonian(quartic, 0.0).fullmatrix())
    dipoles = states[:, 1:].T @ (GRID * states[:, 0])
    return -2 * (dipoles**2 / (energies[1:] - energies[0])).sum().item()


def main() -> None:
    print("   g   d²E/dF² by autograd   by perturbation theory   (−1 exactly at g = 0)")
    for quartic in (0.0, 0.1, 1.0):
        ours, summed = by_autograd(quartic), by_perturbation_theory(quartic)
        print(f"{quartic:4}   {ours:19.12f}   {summed:22.12f}")


if __name__ == "__main__":
    main()
