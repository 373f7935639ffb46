"""Values against published numbers, SciPy, mpmath and the defining integrals."""

import cmath
import itertools
import math
import random

import mpmath as mp
import numpy as np
import pytest
import scipy.special
import torch
from torch.testing import assert_close

import nthgrad
from nthgrad import special
from nthgrad._jit.llvm import target
from nthgrad.special._elliptic.form import PARAMETERS
from tests.memory import HOSTILE, guarded
from tests.special.reference import EXACT, ours, raised_integral
from tests.special.sweep import worst_error

INF, NAN = math.inf, math.nan
IN_SCIPY = [name for name in PARAMETERS if hasattr(scipy.special, name)]


def double(*values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.mark.parametrize(
    ("name", "point", "expected"),
    [
        ("elliprf", (1, 2, 0), 1.3110287771461),
        ("elliprf", (1j, -1j, 0), 1.8540746773014),
        ("elliprf", (1j - 1, 1j, 0), 0.79612586584234 - 1.2138566698365j),
        ("elliprf", (2, 3, 4), 0.58408284167715),
        ("elliprc", (0, 0.25), math.pi),
        ("elliprc", (2.25, 2), math.log(2)),
        ("elliprc", (-1j, 1j), 1.2260849569072 - 0.34471136988768j),
        ("elliprc", (0.25, -2), math.log(2) / 3),
        ("elliprd", (0, 2, 1), 1.7972103521034),
        ("elliprd", (2, 3, 4), 0.16510527294261),
        ("elliprd", (0, 1j, -1j), 1.2708196271910 + 2.7811120159521j),
        ("elliprj", (0, 1, 2, 3), 0.77688623778582),
        ("elliprj", (2, 3, 4, 1j - 1), 0.13613945827771 - 0.38207561624427j),
        ("elliprj", (2, 3, 4, -0.5), 0.24723819703052),
        ("elliprg", (0, 16, 16), math.pi),
        ("elliprg", (2, 3, 4), 1.7255030280692),
        ("elliprg", (0, 1j, -1j), 0.42360654239699),
    ],
)
def test_carlsons_check_values(backend, name, point, expected):
    for given in (point, [complex(v) for v in point]):
        assert ours(name, [given]) == [pytest.approx(expected, rel=5e-14, abs=0)]


@pytest.mark.parametrize("name", PARAMETERS)
@pytest.mark.parametrize("backend", ["cpu", "portable"], indirect=True)
def test_values_over_two_hundred_decades(backend, name):
    assert worst_error(name, 0, 15)[1] <= 2


@pytest.mark.parametrize("name", IN_SCIPY)
def test_scipy_agrees_with_principal_values_too(backend, name):
    ranges = {"m": (-5, 1), "phi": (-20, 20), "p": (-50, 200), "y": (0, 9)}
    ranges |= {"y": (-9, 9)} if name == "elliprc" else {}
    arguments = [
        torch.empty(1001, dtype=torch.float64).uniform_(*ranges.get(parameter, (0, 9)))
        for parameter in PARAMETERS[name]
    ]
    expected = getattr(scipy.special, name)(*(argument.numpy() for argument in arguments))
    assert_close(getattr(special, name)(*arguments).numpy(), expected, rtol=2e-14, atol=1e-16)


@pytest.mark.parametrize(
    ("n", "phi", "m"),
    [(0.3, 1.0, 0.3), (-40.0, -7.0, 0.9), (-9.0, 2.0, -30.0), (2.0, 0.6, 3.0), (-9.0, 1.5, 1.0)],
)
def test_legendres_integrals_are_their_definitions(n, phi, m):
    def integral(weight):
        def integrand(theta):
            square = mp.sin(theta) ** 2
            return weight(square) / mp.sqrt(1 - m * square)

        with mp.workdps(20):
            value = mp.quad(integrand, mp.linspace(0, phi, 10), method="gauss-legendre")
        return [pytest.approx(float(value), rel=1e-14, abs=0)]

    assert ours("ellipkinc", [(phi, m)]) == integral(lambda square: 1)
    assert ours("ellipeinc", [(phi, m)]) == integral(lambda square: 1 - m * square)
    assert ours("ellipdinc", [(phi, m)]) == integral(lambda square: square)
    assert ours("ellippiinc", [(n, phi, m)]) == integral(lambda square: 1 / (1 - n * square))


@pytest.mark.parametrize(("n", "phi", "m"), [(3.0, 1.2, 0.5), (1.5, 1.5, -4.0), (9.0, 0.5, 4.0)])
def test_the_third_kind_past_its_pole_is_a_principal_value(n, phi, m):
    s, c = math.sin(phi), math.cos(phi)
    rj = scipy.special.elliprj(c * c, 1 - m * s * s, 1, 1 - n * s * s)
    expected = s * scipy.special.elliprf(c * c, 1 - m * s * s, 1) + n * s**3 * rj / 3
    assert ours("ellippiinc", [(n, phi, m)]) == [pytest.approx(expected, rel=1e-13)]


@pytest.mark.parametrize("name", ["elliprc", "elliprd", "elliprf", "elliprj"])
def test_complex_arguments_anywhere_in_the_cut_plane(name):
    rng, count = random.Random(0), len(PARAMETERS[name])
    points = [
        [cmath.rect(10 ** rng.uniform(-2, 2), rng.uniform(-3.09, 3.09)) for _ in range(count)]
        for _ in range(60 if name == "elliprj" else 10)
    ]
    expected = [raised_integral(name, point, [0] * count) for point in points]
    np.testing.assert_allclose(ours(name, points), expected, rtol=2e-14)


@pytest.mark.parametrize(
    ("name", "point"),
    [
        ("elliprj", (1 + 2j, 1 - 2j, 3, -0.7)),
        ("elliprj", (1 + 2j, 1 - 2j, 3, -70)),
        ("elliprj", (1j, -1j, 0, -1)),
        ("elliprj", (1 + 2j, 2 - 1j, 3, 1e60j)),
        ("elliprc", (1j, -1)),
    ],
)
def test_complex_principal_values_are_the_mean_of_both_sides(name, point):
    *others, p = point
    if p.real:
        # The ray at 45° clears the other arguments' cuts, and passes above or below the pole.
        def along(ray):
            integrand = lambda t: mp.fprod((t * ray + z) ** -0.5 for z in others) / (t * ray + p)  # noqa: E731
            return mp.quad(integrand, [0, 0.3, 1, 3, 30, 100, 1e3, mp.inf]) * ray

        with mp.workdps(32):
            expected = complex(along(1 + 1j) + along(1 - 1j)) * len(others) / 4
    else:
        expected = 3 * complex(mp.elliprf(*others)) / p
    assert ours(name, [point]) == [pytest.approx(expected, rel=1e-13, abs=0)]


@pytest.mark.parametrize(
    ("name", "exact", "point"),
    [
        ("elliprg", mp.elliprg, (1j - 1, 2 - 3j, 0.1j)),
        ("elliprf", mp.elliprf, (complex(-1, -0.0), -2, 3)),
        ("ellipk", mp.ellipk, (3 + 0j,)),
        ("ellipe", mp.ellipe, (3 + 0j,)),
        ("ellipe", mp.ellipe, (1 + 1e-9j,)),
        ("ellipd", EXACT["ellipd"], (0.5 - 2j,)),
        ("ellippi", mp.ellippi, (0.3 + 1j, -2 + 1j)),
        ("ellipkinc", mp.ellipf, (4 + 1j, 0.3 - 0.2j)),
        ("ellipeinc", mp.ellipe, (-2 + 0.5j, 0.9 + 0.2j)),
        ("ellipeinc", mp.ellipe, (1e-9, 0.5 + 1e9j)),
        ("ellippiinc", mp.ellippi, (0.2j, 5 + 0.3j, 0.4)),
    ],
)
def test_complex_values_follow_mpmath(name, exact, point):
    with mp.workdps(30):
        assert ours(name, [point]) == [pytest.approx(complex(exact(*point)), rel=1e-14, abs=0)]


@pytest.mark.parametrize(
    ("name", "point", "expected"),
    [
        ("elliprc", (-1, 1), NAN),
        ("elliprc", (1, 0), INF),
        ("elliprc", (0, -1), 0),
        ("elliprc", (INF, 1), 0),
        ("elliprf", (1, -1e-300, 1), NAN),
        ("elliprf", (0, 0, 1), INF),
        ("elliprf", (1, 2, INF), 0),
        ("elliprd", (1, 2, 0), INF),
        ("elliprd", (1, INF, 0), INF),
        ("elliprd", (0, -0.0, 1), INF),
        ("elliprg", (0, 0, 0), 0),
        ("elliprg", (0, 9, 0), 1.5),
        ("elliprg", (1, INF, 0), INF),
        ("elliprj", (1, 2, 3, 0), INF),
        ("elliprj", (0, 0, 3, -1), -INF),
        ("elliprj", (1, 2, 3, -INF), 0),
        ("elliprj", (1, 2, -3, 1), NAN),
        ("elliprj", (1, 2, 3, NAN), NAN),
        ("elliprd", (0, 1e300, 1e-200), NAN),  # Past the range that its sum can hold.
        ("elliprj", (0, 1e-305, 1, 1e-305), NAN),
        ("ellipk", (1,), INF),
        ("ellipk", (1.5,), NAN),
        ("ellipk", (-INF,), 0),
        ("ellipe", (1,), 1),
        ("ellipe", (-INF,), INF),
        ("ellipd", (1,), INF),
        ("ellippi", (1, 0.5), INF),
        ("ellippi", (2, 1), -INF),
        ("ellippi", (2, 0), 0),
        ("ellipkinc", (-2, 1), -INF),
        ("ellipkinc", (1, 2), NAN),
        ("ellipkinc", (3.1, 2), NAN),
        ("ellipkinc", (-INF, 0.5), -INF),
        ("ellipeinc", (0, 5), 0),
        ("ellipeinc", (NAN, 0.5), NAN),
        ("ellipeinc", (math.pi, 1), 2),
    ],
)
def test_poles_and_the_edges_of_the_domain(backend, name, point, expected):
    assert ours(name, [point]) == [pytest.approx(expected, rel=1e-15, abs=0, nan_ok=True)]


@pytest.mark.parametrize("name", ["elliprc", "elliprd", "elliprf", "elliprg"])
def test_the_ends_of_the_floating_point_range(backend, name):
    count = len(PARAMETERS[name])
    points = [*itertools.product([1e-80, 1e308], repeat=count)]
    points += itertools.product([5e-324, 1e-200], repeat=count)
    for point, got in zip(points, ours(name, points), strict=True):
        with mp.workdps(30):
            assert got == pytest.approx(float(EXACT[name](*point)), rel=1e-14, abs=1e-307), point


@pytest.mark.parametrize("name", PARAMETERS)
def test_hostile_neighbours_change_nothing_and_end_at_a_guard_page(name):
    count, function = len(PARAMETERS[name]), getattr(special, name)
    hostile = double(*HOSTILE, 0, 1, 1e308, 5e-324)
    arguments = [guarded((203,), (1,), torch.float64, at_end=True) for _ in range(count)]
    for argument in arguments:
        argument.copy_(hostile[torch.randint(len(hostile), (203,))])[::7] = torch.rand(29)
    assert torch.equal(function(*arguments)[::7], function(*(a[::7] for a in arguments)))
    mixed = function(*(torch.complex(a, a.roll(7)) for a in arguments))
    assert mixed[::7].isfinite().all()


@pytest.mark.parametrize(("bits", "threads"), [(128, 1), (256, 3)])
def test_other_vector_widths_and_threads(monkeypatch, set_threads, bits, threads):
    narrow = target.host()._replace(vector_bits=bits)
    monkeypatch.setattr(target, "host", lambda: narrow)
    set_threads(threads)
    x = torch.rand(3, 5003, dtype=torch.float64)
    with nthgrad.backend("cpu"):
        got = special.elliprf(*x)
    assert_close(got.numpy(), scipy.special.elliprf(*x.numpy()), rtol=2e-15, atol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-7), (torch.float32, 2e-3)])
def test_the_edge_of_the_domain_survives_rounding(dtype, tolerance):
    """With m = 1 / k² and sin φ = k, F = k K(k²). The root there turns ε into √ε."""
    k = torch.linspace(0.01, 0.99, 99, dtype=torch.float64)
    phi, m = k.asin().to(dtype), (1 / k**2).to(dtype)
    K, E = (torch.tensor(f(k.numpy() ** 2)) for f in (scipy.special.ellipk, scipy.special.ellipe))
    found = special.ellipkinc(phi, m), special.ellipeinc(phi, m)
    expected = (k * K).to(dtype), ((E - (1 - k * k) * K) / k).to(dtype)
    assert_close(found, expected, rtol=tolerance, atol=0)
    assert special.ellipkinc(phi, m * (1 + 100 * torch.finfo(dtype).eps)).isnan().all()
