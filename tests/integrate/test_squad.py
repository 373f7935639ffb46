import pytest
import torch
from scipy import integrate
from scipy.interpolate import CubicSpline
from torch.testing import assert_close

from nthgrad.integrate import SQuad
from tests.derivatives import assert_same_derivatives, value_and_gradients
from tests.interpolate.samples import (
    ENDS,
    CountElements,
    dense_spline,
    for_scipy,
    normal,
    positions,
    samples,
)

METHODS = ["trapezoid", "simpson", "cspline"]
TIGHT = {"rtol": 1e-12, "atol": 1e-12}


@pytest.mark.parametrize("count", [2, 3, 4, 5, 6, 101])
@pytest.mark.parametrize("method", ["trapezoid", "simpson"])
def test_rules_match_scipy(method, count):
    x, y = samples(count)
    running = getattr(integrate, f"cumulative_{method}")(y, x=x, initial=0)
    total = getattr(integrate, method)(y.numpy(), x=x.numpy())
    assert_close(SQuad(x, method).cumsum(y), torch.tensor(running), **TIGHT)
    assert_close(SQuad(x, method).integrate(y), torch.tensor(total), **TIGHT)


@pytest.mark.parametrize("bc_type", [None, *ENDS], ids=str)
def test_splines_match_scipy(bc_type):
    for count in (2, 3, 4, 9):
        x, y = samples(count, bc_type)
        spline = CubicSpline(x, y, axis=-1, bc_type=for_scipy(bc_type or "natural"))
        expected = torch.tensor(spline.antiderivative()(x, extrapolate=True))
        assert_close(SQuad(x, bc_type=bc_type).cumsum(y), expected, **TIGHT)


@pytest.mark.parametrize("method", METHODS)
def test_falling_positions_change_the_sign(method):
    x, y = samples(7)
    assert_close(SQuad(-x, method).cumsum(y), -SQuad(x, method).cumsum(y))


def test_the_trapezoid_rule_takes_jumps():
    x, y = torch.tensor([0.0, 1.0, 1.0, 3.0]), torch.tensor([1.0, 1.0, 5.0, 5.0])
    assert SQuad(x, "trapz").cumsum(y).tolist() == [0, 1, 1, 11]


@pytest.mark.parametrize("method", METHODS)
def test_dim_batches_and_vmap(method):
    x, y = torch.stack([positions(5) for _ in range(3)]), normal(5, 2, 3)
    expected = torch.stack([SQuad(x[i], method).cumsum(y[..., i].T).T for i in range(3)], -1)
    rule = SQuad(x, method)
    assert_close(rule.cumsum(y, 0), expected)
    assert_close(rule.integrate(y, 0), expected[-1])
    assert_close(rule.integrate(y, -3, keepdim=True), expected[-1:])
    assert_close(torch.vmap(lambda x, y: SQuad(x, method).cumsum(y, 0), (0, 2), 2)(x, y), expected)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["cumsum", "integrate"])
def test_pytorchs_checks(method, name):
    def integral(x, y):
        return getattr(SQuad(x, method), name)(y)

    leaves = [tensor.requires_grad_() for tensor in samples(6)]
    options = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(integral, leaves, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(integral, leaves, check_fwd_over_rev=True, **options)


@pytest.mark.parametrize("modes", ["ff", "rrrr", pytest.param("ffff", marks=pytest.mark.slow)])
def test_nested_modes_match_a_dense_solve(modes):
    assert_same_derivatives(
        lambda x, y: SQuad(x, bc_type="not-a-knot").cumsum(y),
        lambda x, y: dense_spline(x, y, x, degree=4),
        (positions(4), normal(4)),
        modes,
    )


def test_half_precision_sums_in_float32():
    x = torch.arange(2048, dtype=torch.float16)
    total = SQuad(x).integrate(torch.ones_like(x))
    assert (total.item(), total.dtype) == (2047, torch.float16)


@pytest.mark.parametrize("method", METHODS)
def test_work_is_linear(method):
    def count(length):
        with CountElements() as counter:
            value_and_gradients(lambda x, y: SQuad(x, method).cumsum(y), *samples(length))
        return counter.elements

    assert count(256 * 16) < 17 * count(256)


X = torch.tensor([0.0, 1.0, 2.0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SQuad(X[0]), "2 or more"),
        (lambda: SQuad(X, "romberg"), "method"),
        (lambda: SQuad(X, "simpson", bc_type="natural"), "bc_type"),
        (lambda: SQuad(X[[0, 2, 1]]), "rise strictly or fall strictly"),
        (lambda: SQuad(X).cumsum(X[:2]), "each of the 3 positions, got 2"),
        (lambda: SQuad(X).cumsum(X[0]), "got a scalar"),
        (lambda: SQuad(X).integrate(X, 1), "dim must be from -1 to 0"),
        (lambda: SQuad(X).integrate(X.long()), "y must have dtype"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=f"SQuad: .*{message}"):
        call()
