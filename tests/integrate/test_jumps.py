"""Jumps, kinks and steep steps inside an integral, whose place may depend on a tensor."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, hessian, jacfwd, jacrev, vmap
from torch.testing import assert_close

from nthgrad.integrate import ConvergenceError, quad
from nthgrad.interpolate import Interp1D
from nthgrad.optimize import rootfinder
from tests.derivatives import sequences
from tests.integrate.judges import assert_derivatives, double, pytorch_agrees, repeated_gradients

each_method = pytest.mark.parametrize("method", ["gauss_kronrod", "tanh_sinh"])
ZERO = double(0.0)


def assert_orders(function, reference, at, orders=3, tolerance=1e-8):
    """The exponential keeps a polynomial's derivatives in the graph."""
    found, expected = (
        repeated_gradients(lambda a, f=f: f(a) + a.exp(), at, orders) for f in (function, reference)
    )
    assert_close(found, expected, rtol=tolerance, atol=tolerance)


def below(a):
    """∫₀ᵃ eˣ."""
    return a.exp() - 1


def ramp(a):
    """∫₀¹ max(x − a, 0) eˣ."""
    return a.exp() - a * math.e


def negative_ramp(a):
    """∫₀¹ min(x − a, 0) eˣ."""
    return 1 + a - a.exp()


def distance(a):
    return ramp(a) - negative_ramp(a)


WHOLE = math.e - 1
# Each is integrated against eˣ over (0, 1), for an `a` between 0.2 and 0.5.
PIECEWISE = {
    "<": (lambda x, a: x < a, below),
    ">=": (lambda x, a: ~torch.ge(input=x, other=a), below),
    "reflected": (lambda x, a: 0 < a - x, below),  # noqa: SIM300
    "nonlinear": (lambda x, a: x.sin() ** 3 < a.sin() ** 3, below),
    "where": (lambda x, a: torch.where(x > a, x - a, 0), ramp),
    "python": (lambda x, a: x - a if x > a else 0, ramp),
    "python's max": (lambda x, a: max(x, a) - a, ramp),
    "nested branches": (lambda x, a: (x - a).abs() if x < 2 * a else x - a, distance),
    "mask": (lambda x, a: torch.ones(1).double()[x[None] < a].sum(), below),
    "masked_fill": (lambda x, a: (x - a).masked_fill(x <= a, 0), ramp),
    "abs": (lambda x, a: abs(x - a), distance),
    "norm": (lambda x, a: torch.linalg.vector_norm(x - a, 1), distance),
    "l1_loss": (lambda x, a: F.l1_loss(x, a), distance),
    "relu": (lambda x, a: F.relu(x - a), ramp),
    "relu in place": (lambda x, a: F.relu(x - a, inplace=True), ramp),
    "relu twice": (lambda x, a: (x - a).relu_() + (3 * a - 3 * x).relu() / 3, distance),
    "relu's sign": (lambda x, a: (x - a).relu() + 1 <= 1, below),
    "leaky_relu": (lambda x, a: F.leaky_relu(x - a, -1.0), distance),
    "clamp": (lambda x, a: x.clamp(min=a) - a, ramp),
    "clamp's ends": (lambda x, a: (x - a).clamp(-5, 0), negative_ramp),
    "hardtanh": (lambda x, a: F.hardtanh(x - a + 1) - 1, negative_ramp),
    "relu6": (lambda x, a: F.relu6(x - a + 6) - 6, negative_ramp),
    "threshold": (lambda x, a: F.threshold(x - a + 1, 1, 1) - 1, ramp),
    "softshrink": (lambda x, a: F.softshrink(x - a + 2, 2), ramp),
    "smooth_l1": (
        lambda x, a: (x - a + 1) ** 2 - 2 * F.smooth_l1_loss(x + 1, a),
        lambda a: math.e * (a * a + 1) - 2 * a.exp(),
    ),
    "sign": (lambda x, a: (1 - (x - a).sign()) / 2, below),
    "copysign": (lambda x, a: torch.copysign(ZERO + 1, a - x), lambda a: 2 * below(a) - WHOLE),
    "atan2": (
        lambda x, a: (torch.atan2(x - a, -x) - ((a - x) / x).atan()) / math.pi,
        lambda a: WHOLE - 2 * below(a),
    ),
    "maximum": (lambda x, a: torch.maximum(a, x) - a, ramp),
    "min of two": (lambda x, a: torch.min(x, a) - a, negative_ramp),
    "max of many": (lambda x, a: torch.stack([a, -x, x]).max() - a, ramp),
    "argmax": (lambda x, a: torch.stack([x, a]).argmax(0), below),
    "sort": (lambda x, a: torch.stack([x, a])[None].sort().values.diff().sum(), distance),
    "floor": (lambda x, a: -(x - a).floor(), below),
    "ceil": (lambda x, a: (a - x).ceil(), below),
    "round": (lambda x, a: 10 * (0.05 + (a - x) / 10).round(decimals=1), below),
    "long": (lambda x, a: 1 - (x - a + 1).long(), below),
    "to": (lambda x, a: 1 - (x - a + 1).to(torch.int32), below),
    "int": (lambda x, a: [1, 0][int(x - a + 1)], below),
    "%": (lambda x, a: ((x - a) % 2 - x + a) / 2, below),
    "a moving divisor": (
        lambda x, a: ((ZERO + 5) % (x - a + 2.5) + 2 * (x - a)) / (x - a + 2.5),
        lambda a: WHOLE - below(a),
    ),
    "div": (lambda x, a: -torch.div(x - a, 3, rounding_mode="floor"), below),
    "searchsorted": (lambda x, a: 2 - torch.searchsorted(torch.stack([-a, a, a + 1]), x), below),
    "bucketize": (lambda x, a: 1 - torch.bucketize(x - a, double([0.0, 2.0])), below),
    "a follower": (lambda x, a: (x - a).floor() * x < -1e-30, below),
    "inside vmap": (lambda x, a: vmap(torch.relu)(torch.stack([x - a, a - x])).sum(), distance),
    "inside grad": (lambda x, a: grad(lambda z: (z - a).relu() ** 2 / 2)(x), ramp),
    "Interp1D": (
        lambda x, a: Interp1D(double([-1.0, 0, 1]), double([1.0, 0, 1]), "linear")(x - a),
        distance,
    ),
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize(("piece", "reference"), PIECEWISE.values(), ids=PIECEWISE)
@pytest.mark.thinned
def test_each_operation(piece, reference):
    def area(a):
        return quad(lambda x: piece(x, a) * x.exp(), ZERO, 1, resolution=0.01)

    assert_orders(area, reference, 0.2503)
    assert_derivatives(area, reference, [double(0.4997)], "ff", 1e-8)


@each_method
@pytest.mark.parametrize("modes", [*sequences(2), "frf", "rfr"])
def test_every_chain_of_modes_with_moving_limits(method, modes):
    def area(a, low, high, k):
        def f(x):
            return torch.stack([torch.where(x * x < a, k * x, x * x), (x - a).abs()])

        return quad(f, low, high, method=method)

    def reference(a, low, high, k):
        first = k * (a - low**2) / 2 + (high**3 - a**1.5) / 3
        return torch.stack([first, ((a - low) ** 2 + (high - a) ** 2) / 2])

    arguments = [*double([0.5, 0.1, 1.2, 3.0])]
    assert_derivatives(area, reference, arguments, modes, 1e-8)


def test_pytorchs_own_checks():
    pytorch_agrees(lambda a: quad(lambda x: (x - a).abs() * (x < 2 * a), 0, 1), double([0.2, 0.3]))


@each_method
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("place", [0.3, 0.0, -0.5, 0.875, 0.9999, 1e-20])
def test_any_place_in_either_direction(place, dtype, method):
    def area(a):
        return quad(lambda x: torch.where(x < a, 2 + x, 0 * x), a.new_tensor(1), -1, method=method)

    a = torch.tensor(place, dtype=dtype)
    found = area(a), grad(area)(a), hessian(area)(a)
    assert_close(found, (0.5 - (2 + a) ** 2 / 2, -2 - a, -torch.ones_like(a)))


@pytest.mark.parametrize("rtol", [None, 0.1])
@pytest.mark.parametrize("height", [1e-30, 1e-5, 1e20])
def test_any_height_and_tolerance(height, rtol):
    slope = grad(lambda a: quad(lambda x: height * (x < a), 0, 1, rtol=rtol))(torch.tensor(0.3))
    assert slope.item() == pytest.approx(height, rel=1e-6, abs=0)


@each_method
@pytest.mark.parametrize("width", [1e-2, 1e-7])
@pytest.mark.parametrize(
    "inside",
    [
        lambda d, w: d.abs() < w,
        lambda d, w: d * d < w * w,
        lambda d, w: 1 / (1 + (d / w) ** 2) > 0.5,
        lambda d, w: bool(d > -w) and bool(d < w),
    ],
)
def test_a_window_between_the_nodes(inside, width, method):
    def area(w):
        return quad(lambda x: x * inside(x - 0.377, w), ZERO, 1, method=method, resolution=0.1)

    w = double(width)
    assert_close((area(w) / w, grad(area)(w)), (double(0.754),) * 2, rtol=1e-8, atol=0)


@pytest.mark.parametrize("level", [0.1, 0.999])
def test_many_crossings(level):
    def share(a):
        return quad(lambda x: torch.sin(128 * math.pi * x) > a, ZERO, 1)

    assert_orders(share, lambda a: a.acos() / math.pi, level, 2)


def test_a_staircase():
    def area(k):
        return quad(lambda x: (k * x).floor(), 0, 1)

    assert_orders(lambda k: area(1000 * k), lambda k: 300 - 300 * 301 / 2000 / k, 0.3004, 2)


@pytest.mark.parametrize("derivative", [jacrev, jacfwd])
def test_switches_that_share_a_cut_and_move_apart(derivative):
    def areas(a):
        def f(x):
            return torch.cat(
                [x < a, (x - a).abs(), ((x < a[0]) + 2 * (x < a[1]) + (x > 0.5))[None]]
            )

        return quad(f, ZERO, 1)

    def reference(a):
        return torch.cat([a, (a**2 + (1 - a) ** 2) / 2, (a[0] + 2 * a[1] + 0.5)[None]])

    a = double([0.5, 0.5, 0.5 + 1e-16, 0.7])
    assert_close(derivative(areas)(a), jacrev(reference)(a))
    assert_close(derivative(jacrev(areas))(a), hessian(reference)(a))


def test_switches_that_share_a_gap_which_rounding_holds_at_zero():
    def areas(a):
        def f(x):
            d = x + 1 - a
            return torch.stack([d[0] >= 0, d[1] > 0, -d[2] < 0, -d[3] <= 0, (1 + d[4].sign()) / 2])

        return quad(f, ZERO - 1, 1)

    assert_close(jacrev(areas)(double([1.003] * 5)), -torch.eye(5).double())


def test_python_branches_that_share_a_cut():
    def area(a):
        return quad(lambda x: (x.abs() if x < a[0] else 0) + (3 if x < a[1] else x.relu()), 0, 1)

    assert_close(grad(area)(double([0.25, 0.25])), double([0.25, 2.75]))


def test_a_relu_network():
    torch.manual_seed(0)
    slopes, weights = torch.randn(2, 40, dtype=torch.float64)

    def area(biases):
        return quad(lambda x: weights @ (slopes * x + biases).relu(), -1, 1)

    def reference(biases):
        ends = (slopes + biases).relu() ** 2 - (biases - slopes).relu() ** 2
        return weights @ (ends / slopes / 2)

    for biases in (torch.randn_like(slopes), 0 * slopes):
        assert_close(hessian(area)(biases), hessian(reference)(biases))


@each_method
@pytest.mark.parametrize("place", [-3.0, 1.7, 1000.0])
def test_an_infinite_range_keeps_its_peak(place, method):
    def mean_distance(a):
        density = lambda x: (-x * x / 2).exp() / math.sqrt(2 * math.pi)  # noqa: E731
        return quad(lambda x: (x - a).abs() * density(x), -math.inf, math.inf, method=method)

    def reference(a):
        return a * (a / math.sqrt(2)).erf() + math.sqrt(2 / math.pi) * (-a * a / 2).exp()

    assert_derivatives(mean_distance, reference, [double(place)], "rf", 1e-9)
    assert_close(mean_distance(double(place)), reference(double(place)))


def test_kinks_that_go_on_for_ever():
    def area(k):
        return quad(lambda x: (k * x).sin().abs() * (-x).exp(), 0, math.inf)

    assert_orders(area, lambda k: k / (1 + k * k) / (math.pi / 2 / k).tanh(), 1.3, 2)


def test_a_branch_in_python_on_an_infinite_range():
    def tail(a):
        return quad(lambda x: (-x).exp() if x > a else 0 * x, 0, math.inf, resolution=0.05)

    assert_orders(tail, lambda a: (-a).exp(), 1.7)


def test_a_function_that_fails_far_beyond_the_nodes():
    def f(x):
        return (x > 1) * (-x).exp() + 0 * math.cosh(x / 100)

    found = quad(f, ZERO, math.inf, resolution=0.05)
    assert found.item() == pytest.approx(math.exp(-1))


def test_a_singular_kink():
    def root_distance(a):
        return quad(lambda x: (x - a).abs().sqrt(), 0, 1, method="tanh_sinh")

    assert_orders(root_distance, lambda a: (a**1.5 + (1 - a) ** 1.5) / 1.5, 0.3, 1)
    with pytest.raises(ConvergenceError):
        repeated_gradients(root_distance, 0.3, 2)
    fixed = lambda k: quad(lambda x: k**3 / x.abs().sqrt(), -1, 4, method="tanh_sinh")  # noqa: E731
    assert_orders(fixed, lambda k: 6 * k**3, 0.7)


def test_entries_of_a_batch_have_their_own_cuts():
    def area(a):
        return quad(lambda x: (x * a).floor(), 0, 1)

    def reference(a):
        return a.floor() - a.floor() * (a.floor() + 1) / 2 / a

    a = double([0.5, 3.3, 1.5, 7.1])
    assert_close(vmap(area)(a), reference(a))
    assert_close(vmap(hessian(area))(a), vmap(hessian(reference))(a))
    assert_close(grad(lambda a: vmap(area)(a).sum())(a), vmap(grad(reference))(a))


def test_inside_other_solvers():
    def quantile(p):
        return rootfinder(lambda a: quad(lambda x: 2 * x * (x < a), ZERO, 1) - p, ZERO + 0.6)

    def triangle(a):
        return quad(lambda x: quad(lambda y: x + y < a, ZERO, 3), ZERO, 1)

    assert_orders(quantile, torch.sqrt, 0.3)
    assert_orders(triangle, lambda a: a - 0.5, 1.3, 2)


@pytest.mark.parametrize("height", [0.0, 1e-9, 2.0])
def test_a_jump_that_stays_has_every_derivative(height):
    def area(k, a):
        return quad(lambda x: torch.where(x < a, k**3 * x, k * x), 0, 1)

    k, a = double(height), double(0.3)
    assert_close(grad(area)(k, a), (3 * k**2 * a**2 + 1 - a**2) / 2)
    assert_close(jacfwd(grad(area))(k, a), 3 * k * a**2)


@pytest.mark.parametrize("place", [0.3, 0.1, 0.7, 1.1])
def test_a_switch_at_a_limit_has_one_term(place):
    def split(a):
        f = lambda x: (x - a).abs() + (x * x * 3 < a * 3 * a) * (x > 0)  # noqa: E731
        return quad(f, -1, a) + quad(f, a, 2)

    assert_orders(split, lambda a: ((1 + a) ** 2 + (2 - a) ** 2) / 2 + a, place)


def test_a_guard_against_underflow_is_no_jump():
    def entropy(s):
        def f(x):
            p = (-x / s).exp() / s
            return torch.where(p > 0, -p * torch.where(p > 0, p, 1).log(), 0)

        return quad(f, 0, math.inf)

    assert_orders(entropy, lambda s: 1 + s.log(), 0.7, 1)


HIDDEN = {
    "numbers": lambda x, a: x * 0 + (x.item() < a.item()),
    "a number for x": lambda x, a: (x.item() < a) * 1e-5,
    "a number for a": lambda x, a: (x < a.item()) * 1e-5 + 0 * a,
    "a flat crossing": lambda x, a: 1.0 * ((x - a) ** 3 < 0),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_jump_that_autograd_cannot_follow_raises_or_takes_a_point(name):
    def area(a, **options):
        return quad(lambda x: HIDDEN[name](x, a) + a * x, 0, 1, **options)

    a, height = double(0.3).requires_grad_(), HIDDEN[name](ZERO, double(1.0)).item()
    with pytest.raises(ConvergenceError, match=r"x = 0\.3.*points"):
        area(a).backward()
    assert_orders(lambda a: area(a, points=[a]), lambda a: a * (height + 0.5), 0.3)


@pytest.mark.parametrize("method", ["gauss_kronrod", "tanh_sinh", "leggauss"])
def test_points_count_once(method):
    def area(a):
        points = [5.0, a, 0.1, -math.inf]
        return -quad(lambda x: (x < a) * x.exp(), 1, ZERO, points=points, method=method)

    assert_orders(area, below, 0.3)
    assert_close(vmap(grad(area))(double([0.3, 2.0])), double([math.exp(0.3), 0]))


def test_a_point_finds_a_peak():
    def peak(x):
        return 1 + (-(((x - 700) * 1e3) ** 2)).exp() * 1e6

    found = quad(peak, ZERO, 1000, points=double([699.99, 700.01]))
    assert found.item() == pytest.approx(1000 + 1000 * math.sqrt(math.pi))


@pytest.mark.parametrize(
    ("error", "points"),
    [(TypeError, 0.5), (TypeError, ["a"]), (ValueError, [math.nan]), (ValueError, ZERO / 0)],
)
def test_bad_points(error, points):
    with pytest.raises(error, match="points"):
        quad(torch.sin, 0, 1, points=points)


@pytest.mark.parametrize("derivative", [grad, jacfwd])
def test_a_steep_smooth_step_keeps_its_term(derivative):
    def area(a):
        return quad(lambda x: a * x + torch.sigmoid((x - a) * 1e6), 0, 1, rtol=1e-8)

    assert_close(derivative(area)(double(0.3)), double(0.5 - 1))


def test_a_ranking_loss():
    def area(a):
        def loss(x):
            return torch.nn.functional.margin_ranking_loss(x, a, -torch.ones_like(x), 0.25)

        return quad(loss, 0, 1)

    assert_orders(area, lambda a: (1.25 - a) ** 2 / 2, 0.6, 2)
