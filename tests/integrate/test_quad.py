import math

import mpmath
import numpy as np
import pytest
import scipy.integrate
import torch
from torch.func import grad, hessian, jacfwd, jacrev, vmap
from torch.testing import assert_close

from nthgrad.integrate import ConvergenceError, ConvergenceWarning, quad
from nthgrad.optimize import rootfinder
from tests.integrate.judges import assert_derivatives, double, pytorch_agrees, repeated_gradients

METHODS = ["gauss_kronrod", "tanh_sinh", "leggauss"]
ADAPTIVE = METHODS[:2]
INF = math.inf


def wave(method):
    return lambda a, b, k: quad(lambda x: torch.cos(k * x), a, b, method=method)


def wave_exactly(a, b, k):
    return (torch.sin(k * b) - torch.sin(k * a)) / k


def wave_arguments():
    return double(0.2), double(1.4), double([0.7, 2.5])


@pytest.mark.parametrize(
    ("method", "modes"),
    [
        *(
            ("gauss_kronrod", m)
            for m in ("", "ff", "fr", "rf", "rr", "ffff", "rrrr", "frrf", "rffr")
        ),
        *((method, m) for method in METHODS[1:] for m in ("", "fr", "rfr")),
    ],
)
def test_nested_modes(method, modes):
    assert_derivatives(wave(method), wave_exactly, wave_arguments(), modes, 1e-10)


@pytest.mark.parametrize("method", METHODS)
def test_pytorchs_checks(method):
    pytorch_agrees(wave(method), *wave_arguments())


@pytest.mark.parametrize("method", METHODS)
def test_transforms(method):
    a, b, k = wave_arguments()
    ends, rates = double([1.0, -2.0, 0.2]), double([[1.0, 2.0, 3.0], [0.5, 0.6, 9.0]])
    everything = 0, 1, 2
    for transform, arguments in [
        (lambda f: vmap(f, (None, 0, 1)), (a, ends, rates)),
        (lambda f: vmap(jacrev(f, everything), (None, 0, None)), (a, ends, k)),
        (lambda f: jacrev(vmap(f, (None, 0, None)), everything), (a, ends, k)),
        (lambda f: jacfwd(vmap(f, (None, None, 1)), everything), (a, b, rates)),
        (lambda f: hessian(f, everything), (a, b, k)),
        (lambda f: jacfwd(jacfwd(f, 2), everything), (a, b, k)),
    ]:
        assert_close(transform(wave(method))(*arguments), transform(wave_exactly)(*arguments))


@pytest.mark.parametrize("method", METHODS)
def test_infinite_limits_in_one_batch(method):
    def area(a, b, w):
        return quad(lambda x: torch.exp(-((x / w) ** 2)), a, b, method=method)

    a = double([-INF, -INF, 0.3, INF, INF, 0.1, 2.0])
    b = double([INF, 0.4, INF, -1.0, INF, 0.9, 2.0])
    w = double(1.3)
    values = vmap(area, (0, 0, None))(a, b, w)
    assert_close(values, w * math.pi**0.5 / 2 * ((b / w).erf() - (a / w).erf()))
    slopes = vmap(grad(area, (0, 1)), (0, 0, None))(a, b, w)
    assert_close(slopes, (-torch.exp(-((a / w) ** 2)), torch.exp(-((b / w) ** 2))))
    assert_close(hessian(area, 1)(a[1], b[1], w), -2 * b[1] / w**2 * slopes[1][1])


@pytest.mark.parametrize(
    ("f", "a", "b"),
    [
        (lambda m, x: 1 / (1e-6 + (x - 0.3) ** 2), 0, 1),
        (lambda m, x: m.sin(200 * x) * m.exp(-x), 0, 3),
        (lambda m, x: abs(x - 1 / 3) ** 0.5, 0, 1),
        (lambda m, x: m.log(x) * m.cos(x), 0, 2),
        (lambda m, x: 1 / (1 + x**2), 5, -INF),
        (lambda m, x: 1e-40 * m.exp(-1e4 * (x - 0.3) ** 2), 0, 1),
    ],
)
def test_hard_integrands_against_scipy(f, a, b):
    options = {"epsabs": 0, "epsrel": 1e-11, "limit": 500}
    expected = scipy.integrate.quad(lambda x: f(np, x), a, b, **options)[0]
    assert quad(lambda x: f(torch, x), double(a), b).item() == pytest.approx(expected, 1e-10, 0)


@pytest.mark.parametrize("method", ADAPTIVE)
@pytest.mark.parametrize("transform", [grad, jacfwd])
@pytest.mark.parametrize("scale", [1, 1e-30])
def test_an_easy_value_with_hard_derivatives(method, transform, scale):
    def area(p):
        def f(x):
            return 1 + p / (1e-3 + (x - 0.3) ** 2) + p * p * torch.cos(90 * x)

        return scale * quad(f, 0, 1, method=method)

    width, zero = 1e-3**0.5, double(0.0)
    peak = (math.atan(0.7 / width) + math.atan(0.3 / width)) / width
    assert transform(area)(zero).item() == pytest.approx(scale * peak, 1e-10, 0)
    curvature = transform(transform(area))(zero).item()
    assert curvature == pytest.approx(scale * math.sin(90) / 45, 1e-10, 0)


def bell(x, centre, width):
    return torch.exp(-(((x - centre) / width) ** 2) / 2) / width / math.sqrt(2 * math.pi)


@pytest.mark.parametrize("method", ADAPTIVE)
@pytest.mark.parametrize(
    ("centre", "width", "reach"), [(100, 1, INF), (0, 1e3, 1e6), (0.37, 1e-3, 1)]
)
def test_a_narrow_peak_beside_a_broad_one(method, centre, width, reach):
    def area(height):
        def f(x):
            return height * bell(x, centre, width) + 1 / (1 + (x / min(reach, 1e6)) ** 2) / min(
                reach, 1e6
            )

        return quad(f, -reach, reach, method=method)

    broad = math.pi if reach == INF else math.pi / 2
    assert area(double(1e-3)).item() == pytest.approx(broad + 1e-3, 1e-10)
    assert grad(area)(double(0.0)).item() == pytest.approx(1, 1e-9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("start", [-INF, -3, 0])
def test_a_peak_at_any_distance_for_each_entry(dtype, start):
    def area(centre):
        return quad(
            lambda x: bell(x, centre, centre / 1000) + (-(x - 5).square()).exp(), start, INF
        )

    extreme = 1e15 if dtype == torch.float64 else 1e6
    centres = torch.tensor([1.7 / extreme, 2.3e-3, 0.9, 777, 3.1 * extreme], dtype=dtype)
    expected = 1 + math.sqrt(math.pi) * math.erfc(start - 5) / 2
    rtol = 1e-10 if dtype == torch.float64 else 1e-4
    assert_close(vmap(area)(centres), torch.full_like(centres, expected), rtol=rtol, atol=0)


@pytest.mark.parametrize("count", [2, 100])
def test_each_entry_has_its_own_scale(count):
    scales = torch.logspace(0, -9, count, dtype=torch.float64)
    areas = vmap(lambda tau: quad(lambda x: (-x / tau).exp(), 0, INF))(scales)
    assert_close(areas, scales, rtol=1e-10, atol=0)


def test_a_function_that_takes_one_point_at_a_time_is_scanned_too():
    def f(x):
        return double(math.exp(-((x - 300) ** 2) / 200))

    assert quad(f, double(0.0), INF, resolution=0.01).item() == pytest.approx(
        math.sqrt(200 * math.pi)
    )


def test_a_second_peak_far_out_is_found_in_a_large_batch():
    def area(place):
        return quad(lambda x: (-x).exp() + bell(x, place, place / 500), 0, INF)

    places = torch.logspace(-9, 9, 70, dtype=torch.float64)
    assert_close(vmap(area)(places), torch.full_like(places, 2), rtol=1e-9, atol=0)


def test_no_absolute_error_is_small_enough():
    area = quad(lambda t: 1e-9 * torch.sin(1e9 * t) * torch.exp(-t / 1e-6), double(0.0), 3e-5)
    assert area.item() == pytest.approx(1e-18 / (1 + 1e-6), 1e-8, 0)


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda x: x**3 / (x.exp() - 1), math.pi**4 / 15),
        (lambda x: (x.exp() - 1 - x) / x**2 * (-2 * x).exp(), 1 - math.log(2)),
    ],
)
def test_a_formula_that_rounding_spoils_far_out(f, expected):
    assert quad(f, double(0.0), INF).item() == pytest.approx(expected, 1e-9)


def test_a_dead_tail_may_overflow():
    def call(sigma):
        def payoff(z):
            return (100 * torch.exp(sigma * z - sigma**2 / 2) - 100).relu() * bell(z, 0, 1)

        return quad(payoff, -INF, INF)

    found, expected = (
        repeated_gradients(f, 0.2, 2) for f in (call, lambda s: 100 * (s / math.sqrt(8)).erf())
    )
    assert_close(found, expected, rtol=1e-9, atol=0)
    with pytest.raises(ConvergenceError, match="NaN"):
        quad(lambda x: (x / 9).exp() / (x / 9).exp() / (1 + x) ** 1.5, double(0.0), INF)


def test_plain_limits_take_the_precision_of_a_solver_inside():
    def cube_root(x):
        return rootfinder(
            lambda y: torch.dot(y[None] ** 3, ones) - torch.dot(x[None], ones), ones[0]
        )

    ones = double([1.0])
    assert quad(cube_root, 1, 8).item() == pytest.approx(45 / 4, 1e-10)


def test_a_point_that_goes_around_autograd_has_one_derivative_in_a_limit():
    def area(b):
        return quad(lambda x: x + math.exp(x), 0, b, resolution=1)

    assert repeated_gradients(area, 1.0, 1)[1].item() == pytest.approx(1 + math.e)
    with pytest.raises(RuntimeError, match=r"slope in x.*around autograd"):
        repeated_gradients(area, 1.0, 2)


@pytest.mark.parametrize("method", ADAPTIVE)
def test_integrals_that_vanish(method):
    assert quad(torch.sin, double(-3.0), 3, method=method).abs() < 1e-14

    def constant(p):
        return quad(lambda x: (p * x).exp().log() / p, 0, 2, method=method)

    assert grad(constant)(double(0.7)).abs() < 1e-13


@pytest.mark.parametrize("method", ADAPTIVE)
@pytest.mark.parametrize("ends", [(-1, 1), (-1, 7)])
def test_a_removable_singularity(method, ends):
    expected = float(mpmath.si(ends[1]) - mpmath.si(ends[0]))
    area = quad(lambda x: x.sin() / x, double(ends[0]), ends[1], method=method)
    assert area.item() == pytest.approx(expected, 1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("f", "a", "b", "expected"),
    [
        (lambda x: (1 - x * x) ** -0.5, -1, 1, math.pi),
        (lambda x: (9 - x * x) ** -0.5, 3, 0, -math.pi / 2),
        (lambda x: x.log() * (1 - x).log(), 0, 1, 2 - math.pi**2 / 6),
        (lambda x: x**-0.9 + 1, 0, 1, 11),
        (lambda x: (x - 2) ** -0.5 + x, 2, 3, 4.5),
        (lambda x: x**-0.5 * (-x).exp(), 0, INF, math.pi**0.5),
        (lambda x: x**-1.2, 1, INF, 5),
        (lambda x: x.exp() / (1 + x.exp()) ** 2, -INF, INF, 1),
        (lambda x: x**3 / x.expm1(), 0, INF, math.pi**4 / 15),
    ],
)
def test_singular_ends_are_met_and_never_touched(dtype, f, a, b, expected):
    def inside(x):
        assert min(a, b) < x < max(a, b)
        return f(x)

    tolerance = 1e-10 if dtype == torch.float64 else 1e-4
    area = quad(inside, torch.tensor(a, dtype=dtype), b, method="tanh_sinh", rtol=tolerance)
    assert area.dtype == dtype
    assert area.item() == pytest.approx(expected, tolerance)


def test_derivatives_of_a_singular_integral_against_mpmath():
    def beta(p):
        return quad(lambda x: x ** (p - 1) / (1 - x).sqrt(), 0, 1, method="tanh_sinh")

    with mpmath.workdps(30):
        expected = [float(d) for d in mpmath.diffs(lambda p: mpmath.beta(p, 0.5), 0.3, 4)]
    assert [t.item() for t in repeated_gradients(beta, 0.3, 4)] == pytest.approx(expected, 1e-10)


def test_a_derivative_in_a_singular_limit_is_right_or_raises():
    a, b = double(0.0).requires_grad_(), double(4.0).requires_grad_()
    area = quad(torch.rsqrt, a, b, method="tanh_sinh")
    assert_close(torch.autograd.grad(area, b, retain_graph=True)[0], double(0.5))
    with pytest.raises(ConvergenceError, match="limit a, where it is not finite"):
        torch.autograd.grad(area, a)

    def semicircle(b):
        return quad(lambda x: (b - x).sqrt(), 0, b, method="tanh_sinh")

    assert_close(grad(semicircle)(b.detach()), double(2.0))
    with pytest.raises(ConvergenceError):
        grad(grad(semicircle))(b.detach())


def test_a_guarded_singular_limit_raises():
    with pytest.raises(ConvergenceError, match="limit a"):
        grad(lambda a: quad(lambda x: torch.where(x > 0, x.rsqrt(), 0), a, 1))(double(0.0))


@pytest.mark.parametrize("method", ADAPTIVE)
def test_a_jump_and_a_kink_at_a_limit(method):
    def split(c):
        def f(x):
            return torch.where(x < c, 3 * x, 0) + (x - c).abs()

        return quad(f, 0, c, method=method) + quad(f, c, 1, method=method)

    found = [t.item() for t in repeated_gradients(split, 0.25, 2)]
    assert found == pytest.approx([2 * 0.25**2 + 0.75**2 / 2, 0.25, 5], 1e-10)


@pytest.mark.parametrize("method", ADAPTIVE)
@pytest.mark.parametrize(
    ("f", "a", "b"),
    [
        (torch.reciprocal, 0, 1),
        (lambda x: 1 / (1 - x), 0, 1),
        (torch.reciprocal, 1, INF),
        (torch.sin, 0, INF),
        (lambda x: (x - 0.3) ** -2, 0, 1),
        (lambda x: x.cos().square() ** -0.25, 0, 2),
        (torch.log, -1, 1),
    ],
)
def test_a_tolerance_that_is_not_met_raises(method, f, a, b):
    with pytest.raises(ConvergenceError, match=f"quad: method '{method}'") as raised:
        quad(f, double(a), b, method=method, maxiter=300 if method == "gauss_kronrod" else 5)
    assert not raised.value.status.converged


def test_failure_policies_and_options():
    def area(p, **options):
        return quad(lambda x: 1 + p * torch.cos(3000 * x), 0, 1, **options)

    with pytest.warns(ConvergenceWarning, match="estimated error"):
        area(double(1.0), maxiter=1, on_failure="warn")
    seen = []
    area(double(1.0), maxiter=1, on_failure=seen.append)
    assert seen[0].iterations == 1
    with pytest.raises(ConvergenceError):
        area(double(1.0), rtol=1e-20, maxiter=50)
    with pytest.raises(ConvergenceError, match="in a derivative"):
        grad(area)(double(0.0), maxiter=1)
    slope = grad(area)(double(0.0), maxiter=1, derivative_options={"maxiter": 1000})
    assert_close(slope, double(math.sin(3000) / 3000))


@pytest.mark.parametrize("method", METHODS)
def test_complex_tuples(method):
    def both(z, w):
        return quad(lambda x: (torch.exp(z * x), w * x * z.conj().imag), 0, 2, method=method)

    def exactly(z, w):
        return (torch.exp(2 * z) - 1) / z, 2 * w * z.conj().imag

    arguments = torch.tensor([0.3 + 2j], dtype=torch.complex128), double([[1.0, 2.0], [3.0, 4.0]])
    assert isinstance(both(*arguments), tuple)
    for modes in ("", "fr", "rf"):
        assert_derivatives(both, exactly, arguments, modes, 1e-10)


@pytest.mark.parametrize("method", METHODS)
def test_single_precision(method):
    arguments = [tensor.float() for tensor in wave_arguments()]
    for modes in ("", "rr", "f"):
        assert_derivatives(wave(method), wave_exactly, arguments, modes, 1e-5)


def test_dtypes_and_shapes_follow_the_function():
    k = double([2.0])
    assert_close(quad(lambda x: k * x.sin(), 0, math.pi), 2 * k, rtol=1e-14, atol=0)
    assert_close(quad(lambda x: x, torch.zeros(1, 1), torch.tensor(2)), torch.full((1, 1), 2.0))
    assert_close(quad(lambda x: x > 0.5, 0, 2), torch.tensor(1.5))
    assert quad(lambda x: x * torch.ones(0, 2), 0, 1).shape == (0, 2)


@pytest.mark.parametrize("n", [1, 2, 7, 400])
def test_the_fixed_rule_is_numpys(n):
    x, w = np.polynomial.legendre.leggauss(n)
    assert quad(torch.exp, double(-1.0), 1, n=n).item() == pytest.approx(w @ np.exp(x), 1e-13)


@pytest.mark.parametrize("bad", [math.nan, INF])
def test_a_cotangent_that_is_not_finite_spreads(bad):
    k = double(2.0).requires_grad_()
    assert torch.autograd.grad(quad(lambda x: k * x, 0, 1), k, double(bad))[0].isnan()


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((3, 0, 1), {}, TypeError, "fcn must be callable"),
        ((torch.sin, "0", 1), {}, TypeError, "a must be a number or a tensor"),
        ((torch.sin, 0, torch.ones(2)), {}, ValueError, r"b must have one element.*\(2,\)"),
        ((torch.sin, 0, math.nan), {}, ValueError, "got a NaN"),
        ((torch.sin, 0, torch.tensor(math.nan)), {}, ValueError, "got a NaN"),
        ((torch.sin, 0, torch.tensor(1j)), {}, TypeError, "float32 or float64"),
        ((torch.sin, 0, 1, torch.ones(1)), {}, TypeError, "params must be a tuple"),
        ((lambda x: None, 0, 1), {}, TypeError, "must be a tensor or a tuple"),
        ((lambda x: x.half(), 0, 1), {}, TypeError, "float16"),
        ((torch.sin, 0, 1), {"method": "simpson"}, ValueError, "method must be one of"),
        ((torch.sin, 0, 1), {"n": 5, "rtol": 1e-3}, TypeError, "has no option 'rtol'"),
        ((torch.sin, 0, 1), {"n": 10**9}, ValueError, "n must be an integer from 1 to 10000"),
        ((torch.sin, 0, 1), {"resolution": 0}, ValueError, "resolution must be a number from"),
        ((torch.sin, 0, 1), {"rtol": -1}, ValueError, "rtol must be"),
        ((torch.sin, 0, 1), {"derivative_options": {"n": 3}}, TypeError, "has no option 'n'"),
    ],
)
def test_bad_arguments(arguments, options, error, message):
    with pytest.raises(error, match=f"quad: .*{message}"):
        quad(*arguments, **options)
