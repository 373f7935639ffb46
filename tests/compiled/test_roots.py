"""Roots and fits in kernels, against closed forms and SciPy."""

import numpy as np
import pytest
import scipy.optimize
import torch
from torch.testing import assert_close

import nthgrad
from nthgrad.integrate import solve_ivp
from nthgrad.optimize import ConvergenceError, SingularError, least_squares, rootfinder
from tests.compiled.kernels import assert_matches, compiling, in_kernel  # noqa: F401


def root(*given, **options):
    return in_kernel(rootfinder(*given, return_status=True, **options))


def fit(*given, **options):
    return in_kernel(least_squares(*given, return_status=True, **options))


@pytest.mark.parametrize("modes", ["", "f", "r", "rr", "frf", "rrrr"])
def test_a_cube_root(modes):
    solver = lambda a: root(lambda y: y**3 - a, torch.tensor(1.0))  # noqa: E731
    assert_matches(solver, lambda a: a ** (1 / 3), [5], modes, 1e-13)


@pytest.mark.parametrize(("size", "modes"), [(2, "rf"), (3, "r"), (7, ""), (7, "f")])
def test_a_system_that_needs_pivots(size, modes):
    matrix = torch.eye(size).roll(1, 0) + 0.1 * torch.randn(size, size).fill_diagonal_(0)
    rows = 10.0 ** torch.randint(-12, 12, (size,))

    def solver(b):
        return root(lambda y: rows * (matrix @ y.sinh() - b), torch.zeros(size))

    answer = lambda b: torch.linalg.solve(matrix, b).asinh()  # noqa: E731
    assert_matches(solver, answer, [torch.rand(size) / 2 + 0.2], modes, 1e-12)


@pytest.mark.parametrize("batch", [(1,), (2,), (3,), (50,), (4, 5), (6, 1)])
def test_batch_dims_with_shared_and_own_tensors(batch):
    def solver(own, shared):
        def equations(y):
            return (y.view(*batch, 3) * shared).exp() - own[..., None]

        return root(equations, torch.zeros(*batch, 3), batch_dims=len(batch))

    if batch == (3,):  # `shared` then looks like a tensor for each entry.
        solver = lambda own, shared: root(  # noqa: E731
            lambda y: (y * shared[None]).exp() - own[:, None], torch.zeros(3, 3), batch_dims=1
        )
    arguments = torch.rand(batch) + 1.5, [1, 2, 3]
    assert_matches(solver, lambda own, shared: own.log()[..., None] / shared, arguments, "r", 1e-12)


@pytest.mark.parametrize(
    "change",
    [
        lambda f: f * (torch.arange(9) < 2),
        lambda f: torch.cat([2 + f[:2], f[2:]]),
        lambda f: torch.cat([f[:5], 2 + f[5:]]),
        lambda f: f + torch.ones(9).index_fill(0, torch.tensor([1]), 3),
    ],
)
def test_entries_that_differ_get_their_own_roots(change):
    def equations(y):
        return y + change(0 * y + 1)

    expected = -change(torch.ones(9))
    assert_close(rootfinder(equations, torch.ones(9), batch_dims=1), expected)


def test_vmap_over_a_batch_in_float32():
    squares = (torch.rand(4, 11) + 1).float().requires_grad_()

    def one(a):
        y, status = rootfinder(
            lambda y: y * y - a, torch.ones(11).float(), batch_dims=1, return_status=True
        )
        return y, status.compiled

    found, is_compiled = torch.func.vmap(one)(squares)
    assert is_compiled.shape == (4, 11)
    assert is_compiled.all()
    assert_close(found, squares.sqrt())
    assert_close(torch.autograd.grad(found.sum(), squares)[0], 0.5 / squares.sqrt())


def test_named_unknowns():
    start = {"x": torch.tensor(1.0), "rest": torch.ones(2)}
    found = root(lambda y: {"x": y["x"] ** 2 - 4, "rest": y["rest"] - y["x"]}, start)
    assert_close(found, {"x": torch.tensor(2.0), "rest": torch.full((2,), 2.0)})


@pytest.mark.slow
def test_hard_and_hopeless_entries_go_to_tensors_alone():
    """From 0, the first entry's Jacobian is singular. The last has no root."""
    squares, starts = (
        torch.tensor([4.0, 9, 16, -1], requires_grad=True),
        torch.tensor([0.0, 1, 1, 1]),
    )
    y, status = rootfinder(lambda y: y * y - squares, starts, batch_dims=1, return_status=True)
    assert status.compiled.tolist() == [False, True, True, False]
    assert status.converged.tolist() == [True, True, True, False]
    assert_close(y[:3].abs(), torch.tensor([2.0, 3, 4]))
    (slopes,) = torch.autograd.grad(y[:3].sum(), squares, retain_graph=True)
    assert_close(slopes, torch.cat([0.5 / y[:3], torch.zeros(1)]))
    with pytest.raises(ConvergenceError, match="has no derivative"):
        y.sum().backward()
    with pytest.raises(ConvergenceError, match="1 of 4 problems"):
        rootfinder(lambda y: y * y - squares, starts, batch_dims=1)


@pytest.mark.parametrize(
    "equation",
    [lambda y: (-y).exp(), lambda y: (1e12 * (y - 1)).tanh() + 2, lambda y: y.sign() + y / 9],
)
def test_a_false_root_is_not_vouched_for(equation):
    assert not rootfinder(equation, torch.tensor(1.0), return_status=True)[1].compiled


@pytest.mark.parametrize(
    "equation",
    [lambda y, a: (y - a) ** 2, lambda y, a: y * y - 2 * a * y + a * a, lambda y, a: (y - a) ** 3],
)
def test_a_multiple_root_has_no_derivative(equation):
    a = torch.tensor(1.3, requires_grad=True)
    with pytest.raises(SingularError):
        rootfinder(equation, torch.tensor(2.0), (a,)).backward()


@pytest.mark.parametrize("modes", ["", "r", "ff"])
def test_a_curved_fit(modes):
    """The best exp(y) is the mean, which leaves residuals that are far from zero."""
    solver = lambda seen: fit(lambda y: y.exp() - seen, torch.tensor(0.0))  # noqa: E731
    assert_matches(solver, lambda seen: seen.mean().log(), [[1, 2, 6]], modes, 1e-12)


@pytest.mark.parametrize(
    "options", [{}, {"loss": "huber", "f_scale": 0.03}, {"loss": "cauchy"}, {"bounds": (0, 9)}]
)
def test_a_batch_of_decays_matches_scipy(options):
    t = torch.linspace(0, 5, 12)
    seen = (1 + torch.rand(9, 1)) * (-0.7 * t).exp() + 0.05 * torch.randn(9, 12)
    found = fit(
        lambda y: y[:, :1] * (-y[:, 1:] * t).exp() - seen, torch.ones(9, 2), batch_dims=1, **options
    )
    for got, row in zip(found, seen.numpy(), strict=True):
        peer = scipy.optimize.least_squares(
            lambda y, row: y[0] * np.exp(-y[1] * t.numpy()) - row,
            *(np.ones(2), "cs"),
            **dict.fromkeys(("xtol", "ftol", "gtol"), 1e-15) | options,
            args=(row,),
        )
        assert_close(got, torch.tensor(peer.x), rtol=1e-6, atol=0)


def test_a_bound_that_holds_goes_to_tensors():
    targets = torch.tensor([[1.0], [-1]], requires_grad=True)
    y, status = least_squares(
        lambda y: y - targets,
        torch.ones(2, 1) / 2,
        bounds=(0, None),
        batch_dims=1,
        return_status=True,
    )
    assert status.compiled.tolist() == [True, False]
    assert_close(y, torch.tensor([[1.0], [0]]))
    assert_close(torch.autograd.grad(y.sum(), targets)[0], torch.tensor([[1.0], [0]]))


def test_a_fit_does_not_stay_on_a_maximum():
    y = least_squares(lambda y: torch.stack([y, y * y - 1]), torch.tensor(0.0))
    assert y.abs().item() == pytest.approx(0.5**0.5)


def test_undetermined_unknowns_have_no_derivative():
    seen = torch.tensor([1.0, 2], requires_grad=True)
    with pytest.raises(SingularError):
        least_squares(lambda y: y[0] * y[1] - seen, torch.ones(2))[0].backward()


def test_two_odes_inside_a_fit():
    ts, seen = (
        torch.tensor([0.0, 1, 2]),
        torch.tensor([2, 1.3, 0.6, 1.7, 1, 0.7], requires_grad=True),
    )

    def by_ode(p):
        first = solve_ivp(lambda t, y: -p[1] * y, ts, p[0])
        return torch.cat([first, solve_ivp(lambda t, y: -p[1] * y, ts, first[-1] + 1)]) - seen

    def exact(p):
        first = p[0] * (-p[1] * ts).exp()
        return torch.cat([first, (first[-1] + 1) * (-p[1] * ts).exp()]) - seen

    found = fit(by_ode, torch.ones(2))
    with nthgrad.backend("portable"):
        expected = least_squares(exact, torch.ones(2))
    assert_close(found, expected, rtol=1e-6, atol=0)
    assert_close(*(torch.autograd.grad(y[1], seen) for y in (found, expected)), rtol=0, atol=1e-6)


def test_an_ode_inside_is_played_again_for_an_entry_that_needs_tensors():
    ts = torch.tensor([0.0, 1])

    def one(seen):
        def residuals(p):
            return (
                solve_ivp(lambda t, y: -p * y, ts, torch.tensor(1.0), method="rk4", max_step=0.2)[1]
                - seen
            )

        return least_squares(residuals, torch.tensor(0.5), bounds=(0, 1), return_status=True)

    found, status = torch.func.vmap(one)(torch.tensor([0.7, 0.1]))
    assert status.compiled.tolist() == [True, False]
    assert_close(found, torch.tensor([-np.log(0.7), 1]), rtol=1e-5, atol=0)


def test_a_result_that_is_filled_in_is_played_again_for_a_derivative():
    """The first root lies on a kink."""
    targets = torch.tensor([0.0, 1, 4, 9, 16], requires_grad=True)

    def equations(y):
        out = torch.zeros(5, 1)
        out[:, 0] = y[:, 0] + y[:, 0].relu() ** 2 - targets
        return out

    y = root(equations, torch.full((5, 1), -1.0), batch_dims=1)
    assert_close(torch.autograd.grad(y.sum(), targets)[0], (1 + 4 * targets).rsqrt())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_jacobian_that_only_rounding_makes_regular_gives_no_derivative(dtype):
    b = torch.zeros(2, dtype=dtype, requires_grad=True)
    matrix = torch.tensor([[1, 3], [1, 3 + 8 * torch.finfo(dtype).eps]], dtype=dtype)
    with pytest.raises(SingularError):
        rootfinder(lambda y: matrix @ y - b, torch.zeros_like(b))[0].backward()


def test_tolerances_and_maxiter_are_kept():
    given = lambda y: y**3 - 8, torch.tensor(9.0)
    assert root(*given, rtol=1e-13, atol=0, maxiter=50) == 2
    with pytest.raises(ConvergenceError, match="after 3 iterations"):
        rootfinder(*given, maxiter=3)
    with pytest.raises(ValueError, match="rtol must be"):
        rootfinder(*given, rtol=-1)


@pytest.mark.parametrize(
    "equation", [lambda y: (y - 1).abs() + 1e-12, lambda y: (y - 1) ** 2 + 1e-24]
)
def test_a_near_miss_is_not_vouched_for(equation):
    status = rootfinder(equation, torch.tensor(3.0, dtype=torch.float64), return_status=True)[1]
    assert not status.compiled
    assert not status.converged
