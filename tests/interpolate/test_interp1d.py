import math
import pickle

import numpy as np
import pytest
import torch
from scipy.interpolate import CubicSpline
from torch.func import jacfwd, vmap
from torch.testing import assert_close

from nthgrad.interpolate import Interp1D
from tests.derivatives import assert_same_derivatives, sequences, value_and_gradients
from tests.interpolate.samples import (
    ENDS,
    CountElements,
    dense_spline,
    for_scipy,
    normal,
    positions,
    samples,
)


@pytest.mark.parametrize("bc_type", ENDS, ids=str)
def test_splines_match_scipy_at_every_small_size(bc_type):
    for count in [*range(2, 19), 1000]:
        x, y = samples(count, bc_type)
        xq = torch.cat((x, torch.linspace(x[0] - 0.3, x[-1] + 0.3, 50, dtype=x.dtype)))
        expected = CubicSpline(x, y, axis=-1, bc_type=for_scipy(bc_type), extrapolate=True)(xq)
        got = Interp1D(x, y, bc_type=bc_type, extrap="extend")(xq)
        assert_close(got, torch.tensor(expected), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("scale", [1e-100, 1.0, 1e100])
def test_widths_over_six_decades_at_any_scale(scale):
    x = (10 ** (6 * torch.rand(200, dtype=torch.float64))).cumsum(0)
    y, xq = normal(200), (x[1:] + x[:-1]) / 2
    expected = torch.tensor(CubicSpline(x, y)(xq))
    assert_close(Interp1D(x * scale, y)(xq * scale), expected, rtol=1e-7, atol=1e-7)


def test_linear_matches_numpy_on_unsorted_samples():
    x, y, xq = normal(9), normal(9), 2 * normal(4, 10)
    expected = torch.tensor(np.interp(xq, x.sort()[0], y[x.argsort()]))
    assert_close(Interp1D(x, y, "linear", extrap="bound")(xq), expected)
    assert_close(Interp1D(x, method="linear", extrap="bound")(xq, y), expected)


@pytest.mark.parametrize(
    ("extrap", "expected"),
    [
        (None, [math.nan, math.nan, 4, math.nan]),
        ("bound", [2, 2, 4, 8]),
        ("mirror", [6, 3, 4, 7]),
        ("periodic", [6, 7, 4, 3]),
        ("extend", [-6, 1, 4, 9]),
        (-1, [-1, -1, 4, -1]),
        (torch.tensor([[5.0]]), [5, 5, 4, 5]),
        (torch.square, [9, 0.25, 4, 20.25]),
    ],
)
def test_extrapolation(extrap, expected):
    x, xq = torch.tensor([1.0, 3.0, 4.0]), torch.tensor([-3, 0.5, 2, 4.5, math.nan])
    for method in ("linear", "cspline"):
        got = Interp1D(x, 2 * x, method, extrap=extrap)(xq)
        assert_close(got, torch.tensor([*expected, math.nan]), equal_nan=True)


@pytest.mark.parametrize(("bc_type", "extrap"), [("clamped", "mirror"), ("periodic", "periodic")])
def test_the_ends_choose_the_default_extrapolation(bc_type, extrap):
    (x, y), xq = samples(5, bc_type), 9 * normal(6)
    expected = Interp1D(x, y, bc_type=bc_type, extrap=extrap)(xq)
    assert_close(Interp1D(x, y, bc_type=bc_type)(xq), expected)


@pytest.mark.parametrize("extrap", ["nan", "bound", "mirror", "periodic", "extend", 0.0])
def test_wild_queries_leave_the_others_gradients_alone(extrap):
    x, y = samples(6)
    xq = torch.tensor([x[2] + 0.1, math.nan, math.inf, -math.inf, 1e30], dtype=x.dtype)
    assert_close(
        value_and_gradients(lambda *a: Interp1D(*a, extrap=extrap)(xq)[:, 0], x, y),
        value_and_gradients(lambda *a: Interp1D(*a)(xq[0]), x, y),
    )


def test_an_extrapolating_function_may_be_singular_between_the_knots():
    x, scale = torch.tensor([-1.0, 1.0]), torch.tensor(2.0, requires_grad=True)
    curve = Interp1D(x, x, extrap=lambda q: scale * (q * q - 1).log())
    total = curve(torch.tensor([0.0, 1.0, 3.0])).sum()
    assert_close(torch.autograd.grad(total, scale)[0], torch.tensor(8.0).log())


def test_derivatives_at_a_knot_come_from_its_right():
    x = torch.tensor([0.0, 1.0, 2.0])
    assert jacfwd(Interp1D(x, x * x, "linear"))(x).diag().tolist() == [1, 3, 3]


@pytest.mark.parametrize("modes", [*sequences(2), "ffrr", "rrrr", "frrf"])
def test_nested_modes_match_a_dense_solve(modes):
    x, y = positions(4), normal(4)
    xq = (x[1:] + 2 * x[:-1]) / 3
    assert_same_derivatives(lambda x, y, q: Interp1D(x, y)(q), dense_spline, (x, y, xq), modes)


@pytest.mark.parametrize("extrap", ["bound", "mirror", "periodic", "extend", torch.sin, None])
def test_pytorchs_checks(extrap):
    def curve(x, y, xq, end):
        if extrap == "periodic":
            return Interp1D(x, torch.cat((y[:-1], y[:1])), bc_type="periodic")(xq)
        return Interp1D(x, y, bc_type=((1, end), (2, end)), extrap=extrap or end)(xq)

    leaves = [
        t.requires_grad_() for t in (positions(5).flip(0), normal(5), 5 * normal(7), normal())
    ]
    options = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(curve, leaves, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(curve, leaves, check_fwd_over_rev=True, **options)


def test_batches_broadcast_and_equal_vmap():
    x, y, xq = normal(3, 1, 6), normal(2, 6), normal(4, 1, 1, 5)

    def curve(x, y, xq):
        return Interp1D(x, y, extrap=torch.cos)(xq)

    looped = [curve(a[0], b, q[0, 0]) for q in xq for a in x for b in y]
    expected = torch.stack(looped).reshape(4, 3, 2, 5)
    assert_close(curve(x, y, xq), expected)
    mapped = vmap(vmap(vmap(curve, (None, 0, None)), (0, None, None)), (None, None, 0))
    assert_close(mapped(x[:, 0], y, xq[:, 0, 0]), expected)


def test_scalar_empty_and_meta_queries():
    x, y = samples(5)
    curve = pickle.loads(pickle.dumps(Interp1D(x, y)))
    assert_close(curve(x[2].item()), y[:, 2])
    assert curve(x[:0]).shape == (2, 0)
    assert Interp1D(x, y[:0])(x).shape == (0, 5)
    assert Interp1D(x.to("meta"), y.to("meta"))(x.to("meta")).shape == (2, 5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex128])
def test_dtypes(dtype):
    x, y = torch.arange(8.0).to(dtype.to_real()), torch.randn(8, dtype=dtype)
    xq = x[:-1] + 0.25
    expected = CubicSpline(x.double(), y.to(torch.complex128))(xq.double())
    expected = torch.tensor(expected if dtype.is_complex else expected.real)
    assert_close(Interp1D(x, y)(xq), expected.to(dtype))


def test_compile():
    x, y = samples(4)

    def curve(x, y):
        return Interp1D(x, y, extrap="mirror")(2 * x)

    assert_close(torch.compile(curve, fullgraph=True, backend="eager")(x, y), curve(x, y))
    with pytest.raises(RuntimeError, match="distinct positions"):
        torch.compile(curve, fullgraph=True, backend="eager")(0 * x, y)


def test_work_is_linear_and_vectorised():
    def count(length):
        x, y = positions(length), normal(length)
        with CountElements() as counter:
            value_and_gradients(lambda *a: Interp1D(*a)(x[:, None]), x, y)
        return counter

    small, large = count(256), count(256 * 16)
    assert large.elements < 17 * small.elements
    assert large.calls < 1.6 * small.calls


X = torch.tensor([0.0, 1.0, 2.0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Interp1D([0.0, 1.0]), "x must be a tensor"),
        (lambda: Interp1D(X.long()), "x must have dtype"),
        (lambda: Interp1D(X[:1]), "2 or more"),
        (lambda: Interp1D(1 / X), "finite"),
        (lambda: Interp1D(X * 0), "distinct"),
        (lambda: Interp1D(-X, assume_sorted=True), "rise strictly"),
        (lambda: Interp1D(X, X[:2]), "each of the 3 positions, got 2"),
        (lambda: Interp1D(X.expand(2, 3), X.expand(3, 3)), "batch of y"),
        (lambda: Interp1D(X, X.expand(2, 3))(X.expand(3, 3)), "batch of xq"),
        (lambda: Interp1D(X, X, "nearest"), "method"),
        (lambda: Interp1D(X, X, "linear", bc_type="natural"), "needs method 'cspline'"),
        (lambda: Interp1D(X, X, bc_type=("periodic", "natural")), "bc_type"),
        (lambda: Interp1D(X, X, bc_type=((3, 0.0), "natural")), "bc_type"),
        (lambda: Interp1D(X, X, bc_type="periodic"), "end on its first value"),
        (lambda: Interp1D(X, X, extrap="wrap"), "extrap"),
        (lambda: Interp1D(X, X, extrap=X), "extrap"),
        (lambda: Interp1D(X)(X), "neither"),
        (lambda: Interp1D(X, X)(X, X), "both"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=f"Interp1D: .*{message}"):
        call()


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_sample_that_is_not_finite_stays_in_its_own_pieces(bad):
    x, y = torch.arange(1.0, 5), torch.tensor([1, 2, bad, 4], requires_grad=True)
    xq = torch.tensor([1.5, 2, 4, 2.5, 3, 3.5], requires_grad=True)
    found = Interp1D(x, y, "linear")(xq)
    assert_close(found, torch.tensor([1.5, 2, 4, bad, bad, bad]), equal_nan=True)
    assert torch.autograd.grad(found[:3].sum(), y, retain_graph=True)[0].tolist() == [
        0.5,
        1.5,
        0,
        1,
    ]
    assert torch.autograd.grad(found[0], xq, retain_graph=True)[0].tolist() == [1, 0, 0, 0, 0, 0]
    with pytest.raises(RuntimeError, match="has no slope"):
        torch.autograd.grad(found[1], xq)
