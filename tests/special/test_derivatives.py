"""Derivatives against mpmath, and PyTorch's own checks."""

import cmath
import math
import random

import mpmath as mp
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import jacfwd, jacrev
from torch.testing import assert_close

import nthgrad
from nthgrad import special
from nthgrad.special._elliptic.cpu import plan
from nthgrad.special._elliptic.form import PARAMETERS
from tests.special.reference import bound, exact, indices, ours, raised_integral, relative_error
from tests.special.sweep import TRIALS, worst_error

HALF_PI = math.pi / 2
CARLSON = [name for name in PARAMETERS if name.startswith("ellipr")]
LEGENDRE = [name for name in PARAMETERS if name not in CARLSON]


def test_the_second_kind_at_zero(backend):
    assert ours("ellipe", [(0,)], (1,)) == [pytest.approx(-math.pi / 8, rel=1e-15)]
    assert ours("ellipe", [(0,)], (2,)) == [pytest.approx(-3 * math.pi / 64, rel=1e-15)]


@pytest.mark.parametrize(
    ("name", "point", "some_indices"),
    [
        ("elliprc", (2.0, 2.0), [(1, 0), (2, 2), (0, 9)]),
        ("elliprc", (1e-60, -1e20), [(0, 1), (1, 3)]),
        ("elliprc", (0.0, 3.0), [(0, 1), (0, 4)]),
        ("elliprf", (1.0, 1.0, 1.0), [(0, 1, 0), (1, 2, 1), (9, 0, 0)]),
        ("elliprf", (1e-100, 1e-30, 1e100), [(1, 0, 0), (2, 1, 1)]),
        ("elliprd", (0.0, 2.0, 2.0), [(0, 1, 0), (0, 2, 2)]),
        ("elliprg", (1e-20, 1.0, 1e20), [(1, 0, 0), (1, 0, 1), (2, 1, 0)]),
        ("elliprg", (2.0, 2.0, 2.0), [(0, 0, 1), (1, 1, 2)]),
        ("elliprg", (0.0, 0.0, 2.0), [(0, 0, 1), (0, 0, 3)]),
        ("elliprj", (2.0, 2.0, 2.0, 2.0), [(0, 0, 0, 1), (1, 1, 0, 2)]),
        ("elliprj", (0.0, 1.0, 2.0, 1e30), [(0, 1, 0, 0), (0, 1, 0, 2)]),
        ("elliprj", (3.0, 3.0, 3.0, -0.5), [(0, 0, 0, 1), (1, 0, 1, 2)]),
        ("elliprj", (1e-20, 1.0, 1e20, -1e-9), [(0, 0, 1, 0), (1, 0, 0, 1)]),
        ("ellipk", (0.0,), [(1,), (4,), (8,)]),
        ("ellipe", (1 - 2.0**-53,), [(1,), (4,)]),
        ("ellipd", (-1e50,), [(1,), (4,)]),
        ("ellippi", (0.4, 0.4), [(1, 0), (2, 2)]),
        ("ellippi", (0.0, 0.0), [(0, 1), (3, 1)]),
        ("ellippi", (-1e30, 0.5), [(0, 1), (1, 1)]),
        ("ellippi", (-1e9, -1e10), [(1, 0), (1, 1)]),
        ("ellippi", (2.5, 0.0), [(0, 1), (2, 2)]),
        ("ellipkinc", (0.0, 0.5), [(1, 0), (3, 0), (3, 1)]),
        ("ellipkinc", (1.5, 1.0), [(0, 1), (0, 4), (2, 2)]),
        ("ellipkinc", (-3 * HALF_PI, 0.7), [(0, 1), (3, 1), (0, 4)]),
        ("ellipkinc", (1e22, -3.0), [(1, 0), (4, 0), (0, 2)]),
        ("ellipeinc", (1e-6, -1e30), [(0, 1), (3, 0)]),
        ("ellipeinc", (HALF_PI - 1e-7, 1.0), [(1, 0), (0, 1), (4, 0)]),
        ("ellipeinc", (0.4, 5.0), [(0, 1), (1, 3), (0, 4)]),
        ("ellipdinc", (math.pi, 0.0), [(0, 1), (3, 0), (0, 4)]),
        ("ellippiinc", (0.3, HALF_PI, 0.3), [(1, 0, 0), (2, 0, 2), (1, 2, 1)]),
        ("ellippiinc", (0.0, 0.0, 0.0), [(0, 1, 0), (1, 3, 0)]),
        ("ellippiinc", (1.0, 1.57, 1.0), [(0, 0, 1), (0, 4, 0)]),
        ("ellippiinc", (3.0, -4.4, -2.0), [(1, 0, 0), (0, 1, 0), (2, 0, 1), (1, 2, 0)]),
    ],
    ids=str,
)
def test_points_where_the_textbook_formulas_fail(name, point, some_indices):
    for index in some_indices:
        expected = pytest.approx(float(exact(name, point, index)), rel=1e-12, abs=0)
        assert ours(name, [point], index) == [expected], index
        if sum(index) == 1:
            with nthgrad.backend("portable"):
                assert ours(name, [point], index) == [expected], index


@pytest.mark.slow
@pytest.mark.parametrize("order", range(5))
@pytest.mark.parametrize("name", PARAMETERS)
def test_a_sweep_over_two_hundred_decades(name, order):
    trials = TRIALS[order > 0]
    assert worst_error(name, order, trials)[1] <= trials // 10


def test_the_reference_notices_a_wrong_partial():
    point, index = (1e-30, 2.0, 1e9), (1, 0, 1)
    (right,) = ours("elliprf", [point], index)
    for wrong in (right * (1 + 1e-9), 0.0):
        error, condition = relative_error("elliprf", point, index, wrong)
        assert error > 1e-10
        assert condition < 10


@pytest.mark.parametrize("name", ["elliprc", "elliprd", "elliprf", "elliprj"])
def test_complex_partials_are_the_raised_integrals(name):
    rng, count = random.Random(1), len(PARAMETERS[name])
    points = [
        [cmath.rect(10 ** rng.uniform(-2, 2), rng.uniform(-2.9, 2.9)) for _ in range(count)]
        for _ in range(8)
    ]
    for index in (rng.choice(indices(count, order)) for order in (1, 2, 4)):
        expected = [raised_integral(name, point, index) for point in points]
        assert ours(name, points, index) == pytest.approx(expected, rel=1e-11, abs=0)


def test_complex_rj_where_a_duplication_step_takes_p_to_zero():
    a, b, c = map(cmath.sqrt, three := (1 + 2j, -1 + 1j, 3j))
    points = [(*three, -(a * b + b * c + c * a) * factor) for factor in (1, 1.001, 1.09)]
    for index in ((0, 0, 0, 0), (1, 0, 0, 3)):
        expected = [raised_integral("elliprj", point, index) for point in points]
        assert ours("elliprj", points, index) == pytest.approx(expected, rel=bound(index), abs=0)


@pytest.mark.parametrize(
    ("name", "point", "index"),
    [("elliprg", (1j - 1, 2 - 3j, 0.1j), (1, 0, 2)), ("ellipeinc", (4 + 1j, 0.3j), (2, 1))],
)
def test_other_complex_partials(name, point, index):
    expected = complex(exact(name, point, index))
    assert ours(name, [point], index) == [pytest.approx(expected, rel=1e-12)]


@pytest.mark.parametrize(
    ("name", "point"),
    [
        ("elliprf", (0, 1, 2)),
        ("elliprd", (0, 1, 2)),
        ("elliprj", (0, 1, 2, -3)),
        ("elliprc", (0, 2)),
    ],
)
@pytest.mark.parametrize("outer", [jacfwd, jacrev])
@pytest.mark.parametrize("inner", [jacfwd, jacrev])
def test_an_infinite_partial_leaves_the_others_alone(name, point, outer, inner):
    def function(vector):
        return getattr(special, name)(*vector)

    at = torch.tensor(point, dtype=torch.float64)
    for derivative, order in ((inner(function), 1), (outer(inner(function)), 2)):
        got, nearby = derivative(at), derivative(at.where(at != 0, 1e-60))
        finite = (slice(1, None),) * order
        assert_close(got[finite], nearby[finite], rtol=1e-13, atol=0)
        assert torch.equal(got[0], nearby[0] * math.inf)


def test_rg_has_one_finite_derivative_in_a_zero_argument(backend):
    expected = (mp.elliprd(0, 2, 1) + 2 * mp.elliprd(0, 1, 2)) / 12
    assert ours("elliprg", [(0, 1, 2)], (1, 0, 0)) == [pytest.approx(float(expected), rel=1e-14)]
    assert ours("elliprg", [(0, 1, 2)], (2, 0, 0)) == [-math.inf]
    assert ours("elliprg", [(0, 0, 2)], (1, 0, 0)) == [math.inf]
    assert ours("ellipe", [(1,)], (1,)) == [-math.inf]


@pytest.mark.parametrize("name", PARAMETERS)
def test_every_partial_is_nan_outside_the_domain(name):
    outside = {"x": -1, "phi": 3.1, "m": 2}
    point = [outside.get(parameter, 0.5) for parameter in PARAMETERS[name]]
    for index in (index for order in range(3) for index in indices(len(point), order)):
        assert math.isnan(*ours(name, [point], index)), index


@pytest.mark.parametrize("name", ["elliprg", "ellipkinc"])
def test_the_kernel_for_second_derivatives(monkeypatch, name):
    monkeypatch.setitem(plan.FEWEST_POINTS, 2, 0)
    points = {
        "elliprg": [(1e-90, 1e50, 3.0), (1.0, 1.0, 2.0)],
        "ellipkinc": [(7.0, -1e90), (1.0, 0.9)],
    }
    for point in points[name]:
        index = (2, 0, 0)[: len(point)]
        expected = float(exact(name, point, index))
        assert ours(name, [point], index) == [pytest.approx(expected, rel=1e-12, abs=0)]


@pytest.mark.parametrize("name", LEGENDRE)
def test_pytorchs_checks_on_a_broadcast_grid(name):
    # With n = m, n = 0, m = 0, φ = 0 and φ = π/2 among the points.
    axes = {
        "n": torch.tensor([0, 0.4, 0.81]).view(-1, 1, 1),
        "phi": torch.tensor([0, 0.7, HALF_PI], dtype=torch.float64).view(-1, 1),
        "m": torch.tensor([0, 0.4, 0.9]),
    }
    function = getattr(special, name)
    leaves = [axes[parameter].double().requires_grad_() for parameter in PARAMETERS[name]]
    options = {"fast_mode": True, "check_batched_grad": True}
    assert gradcheck(function, leaves, **options)
    assert gradgradcheck(function, leaves, **options)
    if name.endswith("inc"):
        leaves[-2] = torch.tensor([[0], [HALF_PI]])
        assert gradcheck(function, leaves, fast_mode=True)


@pytest.mark.parametrize("name", CARLSON)
@pytest.mark.parametrize("point", [(0.3, 2.0, 2.0, -1.5), (1 + 2j, -3 + 0.5j, 0.2 - 1j, -2 - 1j)])
def test_pytorchs_checks_on_single_points(name, point):
    dtype = torch.complex128 if isinstance(point[0], complex) else torch.float64
    leaves = (*torch.tensor(point[: len(PARAMETERS[name])], dtype=dtype, requires_grad=True),)
    function = getattr(special, name)
    assert gradcheck(function, leaves, check_batched_grad=True, check_forward_ad=name == "elliprc")
    options = {"check_batched_grad": True, "check_fwd_over_rev": name == "elliprc"}
    assert gradgradcheck(function, leaves, fast_mode=name != "elliprc", **options)
