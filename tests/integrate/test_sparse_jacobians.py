import math

import pytest
import torch
import torch.nn.functional as F
from torch.func import vmap
from torch.testing import assert_close

from nthgrad.integrate import solve_ivp
from nthgrad.integrate._ode.stepping.sparsity import Sparsity
from tests.integrate.judges import assert_derivatives

ONE = torch.ones((), dtype=torch.float64)


def rod(cells, **options):
    """Return a solver for the cooling of a sine, whose cells are shuffled, and the exact one."""
    order = torch.randperm(cells)
    sine = (math.pi * (order + 1).double() / (cells + 1)).sin()
    rate = 4 * (cells + 1) ** 2 * math.sin(math.pi / 2 / (cells + 1)) ** 2

    def heat(t, u, k):
        return k * (cells + 1) ** 2 * F.pad(u[order.argsort()], (1, 1)).diff(n=2)[order]

    def solver(k):
        return solve_ivp(heat, [0, 0.1], sine, (k,), method="stiff", rtol=1e-5, **options)[1]

    return solver, lambda k: sine * (-0.1 * k * rate).exp()


@pytest.mark.parametrize("modes", ["r", "f", "rr"])
def test_a_rod_is_factored_as_sparse(modes, monkeypatch):
    for name in ("_by_inverse", "_by_krylov"):
        monkeypatch.delattr(f"nthgrad.integrate._ode.stepping.shifted.{name}")
    assert_derivatives(*rod(500), [ONE], modes, 1e-4)


def test_a_batch_on_request():
    solver, exact = rod(9, linear_solver="sparse")
    assert_derivatives(vmap(solver), vmap(exact), [ONE.new_tensor([1, 3])], "r", 1e-4)


def found_by(sparsity, matrices):
    found = sparsity.matrix(
        lambda v: (matrices @ v[..., None])[..., 0], torch.ones_like(matrices[:, 0])
    )
    return found if found is None else torch.from_numpy(found.toarray())


@pytest.mark.parametrize("size", [65, 100, 257])
def test_the_pattern_is_found_and_grows(size):
    sparsity = Sparsity(False)
    for _ in range(2):
        matrices = torch.randn(2, size, size).double() * (torch.rand(2, size, size) < 0.4 / size)
        assert_close(found_by(sparsity, matrices), torch.block_diag(*matrices))


def test_a_full_jacobian_is_left_to_the_other_solvers():
    matrices = torch.randn(1, 80, 80).double()
    assert found_by(Sparsity(False), matrices) is None
    assert_close(found_by(Sparsity(True), matrices), matrices[0])
