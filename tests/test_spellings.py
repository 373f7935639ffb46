"""Each option has one name across the library, and still takes the one that it had at first."""

import copy
import pickle

import pytest
import torch
from torch.func import grad, vjp, vmap
from torch.testing import assert_close

import nthgrad
from nthgrad import check, copula, integrate, linalg, optimize

A = torch.diag(torch.tensor([4.0, 1.0, 9.0], dtype=torch.float64))
ONE = torch.ones((), dtype=torch.float64)


@pytest.mark.parametrize("count", ["k", "neig"])
@pytest.mark.parametrize(
    ("mode", "value"),
    [("smallest", 1), ("lowest", 1), ("largest", 9), ("uppest", 9), ("uppermost", 9)],
)
def test_the_ends_of_a_spectrum(count, mode, value):
    assert linalg.symeig(A, mode=mode, **{count: 1}).eigenvalues.item() == pytest.approx(value)
    assert linalg.svd(A, 1, mode).S.item() == pytest.approx(value)
    one_end = linalg.lsymeig if value == 1 else linalg.usymeig
    assert one_end(A, **{count: 1}).eigenvalues.item() == pytest.approx(value)


def test_both_spellings_at_once_are_refused():
    with pytest.raises(TypeError, match="symeig: give k or neig, got both"):
        linalg.symeig(A, k=1, neig=2)


@pytest.mark.parametrize("name", ["fcn", "f"])
def test_a_matrix_function(name):
    assert_close(linalg.matrix_function(A, **{name: torch.sqrt}), A.sqrt())


@pytest.mark.parametrize("name", ["fcn", "fn"])
def test_the_operator_to_check(name):
    given = {name: torch.sin, "inputs": ONE}
    assert (
        check.derivatives(**given, order=1).name == check.assert_derivatives(**given).name == "sin"
    )
    assert check.Case(**given).fcn is check.Case(**given).fn is torch.sin
    assert check.gradcheck(fcn=torch.sin, inputs=ONE.clone().requires_grad_())


@pytest.mark.parametrize("name", ["maxiter", "max_iter"])
def test_an_inverse_generator(name):
    phi = copula.MixExpPhi()
    assert_close(phi(copula.PhiInv(phi)(torch.tensor([0.3]), **{name: 9})), torch.tensor([0.3]))


@pytest.mark.parametrize(("options", "bound"), [({"rtol": 1e-3}, 2e-2), ({"atol": 1e-3}, 1e-3)])
def test_a_roots_tolerance_bounds_its_error(options, bound):
    def solve(**more):
        return optimize.rootfinder(
            lambda y: y - 20, 0 * ONE, method="linearmixing", alpha=-0.5, return_status=True, **more
        )

    y, status = solve(**options)
    assert bound / 10 < abs(y - 20) <= bound
    assert status.iterations < solve()[1].iterations


@pytest.mark.parametrize(
    ("solver", "fields"),
    [(linalg.symeig, ("eigenvalues", "eigenvectors")), (linalg.svd, ("U", "S", "Vh"))],
)
def test_named_results_pass_wherever_the_plain_tuples_did(solver, fields):
    result = solver(A)
    assert (result._fields, repr(result).count("=tensor")) == (fields, len(fields))
    assert solver(A, return_status=True).status.converged
    assert not hasattr(result, "status")
    for twin in (copy.deepcopy(result), pickle.loads(pickle.dumps(result))):
        assert_close(twin._asdict(), result._asdict())

    mapped = vmap(solver, out_dims=(1,) * len(fields))(A[None])
    assert_close(getattr(mapped, fields[1])[:, 0], result[1])
    cotangents = tuple(torch.full_like(t, t.ndim == 1) for t in result)
    assert_close(vjp(solver, A)[1](cotangents)[0], torch.eye(3).double())
    assert_close(grad(lambda A: linalg.symeig(A).eigenvalues.sum())(A), torch.eye(3).double())


def test_an_integrals_status():
    def area(power):
        return integrate.quad(lambda x: x**power, 0, 1, maxiter=5, return_status=True)

    value, status = vmap(area)(torch.tensor([2.0, -1.0]).double())
    assert status.converged.tolist() == [True, False]
    assert value[0].item() == pytest.approx(1 / 3)
    assert status.residual[0] < 1e-10 < status.residual[1]
    assert grad(lambda p: area(p)[0])(5 * ONE).item() == pytest.approx(-1 / 36)
    with pytest.raises(TypeError, match="return_status needs an adaptive method"):
        integrate.quad(torch.sin, 0, 1, n=5, return_status=True)


@pytest.mark.parametrize("options", [{}, {"method": "stiff"}, {"method": "rk4", "max_step": 0.02}])
def test_an_odes_status(options):
    def solve(y0):
        return integrate.solve_ivp(lambda t, y: y * y, [0, 1], y0, return_status=True, **options)

    y, status = vmap(solve)(torch.tensor([0.5, 2.0]).double())
    assert status.converged.tolist() == [True, False]
    assert status.iterations[0] > 5
    assert y[0, 1].item() == pytest.approx(1, 1e-5)


@pytest.mark.parametrize("t_max", [0.5, 1.0])
def test_an_events_status(t_max):
    (t, _), status = integrate.solve_event(
        lambda t, y: y, 0, ONE, lambda t, y: y - 2, t_max=t_max, return_status=True
    )
    assert status.converged == (t_max == 1) == t.isfinite()


def test_a_patch_has_a_public_type():
    with nthgrad.patch() as patch:
        assert isinstance(patch, nthgrad.Patch)
