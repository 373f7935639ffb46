"""ODEs whose function has jumps and kinks, against their closed forms."""

import contextlib
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, hessian, jacfwd, jacrev, vmap
from torch.testing import assert_close

from nthgrad.integrate import ConvergenceError, ConvergenceWarning, solve_ivp
from nthgrad.integrate._ode import ledger
from tests.fuzz.problems.verdicts import assert_right
from tests.integrate.judges import assert_derivatives, double, repeated_gradients

SETTINGS = {
    "rk45": {},
    "tsit5, adjoint": {"method": "tsit5", "adjoint": True},
    "stiff": {"method": "stiff"},
}

# Each is 1 before d = 0, and 0 afterwards.
SPELLINGS = {
    "where": lambda d: torch.where(d < 0, 1, 0),
    "Python": lambda d: 1 if d <= 0 else 0,
    "sign": lambda d: (1 - d.sign()) / 2,
    "floor": lambda d: -(d / 100).floor(),
    "heaviside": lambda d: 1 - (d >= 0).to(d),
    "argmax": lambda d: torch.stack([d, -d]).argmax(),
    "searchsorted": lambda d: 1 - torch.searchsorted(d.new_zeros(1), d[None])[0],
    "type_as": lambda d: 1 - (d / 2 + 1).type_as(torch.zeros(1, dtype=torch.int64)),
    "normalize": lambda d: (1 - F.normalize(d, dim=0)) / 2,
    "twice": lambda d: 3 - 2 * (d < 0) - 3 * (2 * d >= 0),
    "through a kink": lambda d: (-d).relu() > 0,
    "out of a plateau": lambda d: ~(d.relu() > 0),
}


def stopping(end, rate, y0, before=SPELLINGS["where"], **options):
    return solve_ivp(lambda t, y: -rate * y * before(t - end), [0, 1, 3], y0, **options)[1:]


def stopping_exactly(end, rate, y0):
    return y0 * torch.exp(-rate * torch.stack([torch.ones_like(end), end]))


def contact(h, end, force=200, **options):
    def field(t, y):
        return y[1], torch.where(y[0] > 0, -9.81, force * torch.ones_like(t))

    return solve_ivp(field, torch.stack([0 * end, end]), (h, 0 * h), **options)[0][1]


def contact_exactly(h, end):
    """After one bounce."""
    speed = (2 * 9.81 * h).sqrt()
    flight = end - speed / 9.81 - speed / 100
    return speed * flight - 9.81 * flight**2 / 2


@pytest.mark.parametrize("transform", [jacfwd, jacrev])
def test_a_decay_that_stops(transform):
    slope = transform(stopping)(double(2.0), double(0.5), double(1.0))
    assert_close(slope, double([0, -0.18393972]), rtol=0, atol=1e-7)


@pytest.mark.parametrize("transform", [jacfwd, jacrev])
def test_a_contact_force(transform):
    assert transform(contact)(double(10.0), double(2.0)).item() == pytest.approx(-0.46318535, 1e-7)


@pytest.mark.parametrize(
    ("name", "modes"),
    [
        *(("rk45", modes) for modes in ("", "ff", "fr", "rf", "rr", "rfr")),
        *((name, modes) for name in list(SETTINGS)[1:] for modes in ("r", "fr")),
        *(pytest.param(name, "rffr", marks=pytest.mark.slow) for name in SETTINGS),
    ],
)
@pytest.mark.thinned
def test_a_switch_in_the_state(name, modes):
    ours = partial(contact, **SETTINGS[name])
    assert_derivatives(ours, contact_exactly, [double(10.0), double(2.0)], modes, 1e-6)


@pytest.mark.parametrize("modes", ["r", pytest.param("fr", marks=pytest.mark.slow)])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_way_to_write_a_jump(spelling, modes):
    ours = partial(stopping, before=SPELLINGS[spelling])
    assert_derivatives(ours, stopping_exactly, double([1.7, 0.5, 1.3]).unbind(), modes, 1e-6)


@pytest.mark.parametrize("modes", ["r", "ff"])
def test_single_precision(modes):
    arguments = torch.tensor([1.7, 0.5, 1.3]).unbind()
    assert_right(stopping, stopping_exactly, arguments, modes, 1e-4)
    assert_right(contact, contact_exactly, torch.tensor([10.0, 2]).unbind(), modes, 1e-3)


@pytest.mark.parametrize("modes", ["r", "ff", "rr", "frr"])
@pytest.mark.parametrize(
    "kink", [torch.relu, lambda d: (d + d.abs()) / 2, lambda d: torch.where(d > 0, d, 0)]
)
@pytest.mark.thinned
def test_a_kink_counts_from_the_second_order(kink, modes):
    def ours(level, y0):
        return solve_ivp(lambda t, y: 1 + kink(y - level), [0, 1], y0)[1]

    def exactly(level, y0):
        return level - 1 + torch.exp(1 - level + y0)

    assert_derivatives(ours, exactly, double([0.6, 0.1]).unbind(), modes, 1e-5)


def test_a_jump_of_no_height_has_a_mixed_derivative():
    def last(x):
        return solve_ivp(lambda t, y: x[0] * (t < x[1]), [0, 1], double(0.0))[1]

    assert_close(hessian(last)(double([0, 0.3])), double([[0, 1], [1, 0]]))


@pytest.mark.parametrize("modes", ["", "f", "r"])
def test_a_short_pulse_is_seen(modes):
    def ours(start, width):
        def field(t, y):
            return 1000 * ((t - start).abs() < width / 2000) - y

        return solve_ivp(field, [0, 2], 0 * start)[1]

    def exactly(start, width):
        return 2000 * (start - 2).exp() * (width / 2000).sinh()

    assert_derivatives(ours, exactly, double([0.7, 1.0]).unbind(), modes, 1e-6)


@pytest.mark.slow
def test_many_crossings_within_a_step():
    def time_on(level):
        return solve_ivp(lambda t, y: (t.sin() > level).to(y), [0, 40 * math.pi], 0 * level)[1]

    value, slope = repeated_gradients(time_on, 0.5, 1)
    assert (value.item(), slope.item()) == pytest.approx((40 * math.pi / 3, -80 / 3**0.5), 1e-9)


@pytest.mark.parametrize("modes", ["r", "ff"])
def test_a_branch_with_no_value_past_its_switch(modes):
    def ours(level, y0):
        return solve_ivp(lambda t, y: y * 0 + ((t - level) ** 3.5 if t > level else 1), [0, 1], y0)[
            1
        ]

    def exactly(level, y0):
        return y0 + level + (1 - level) ** 4.5 / 4.5

    assert_derivatives(ours, exactly, double([0.4, 0.1]).unbind(), modes, 1e-5)


@pytest.mark.parametrize("transform", [jacfwd, jacrev])
def test_a_tank_that_runs_dry(transform):
    def levels(rate):
        return solve_ivp(lambda t, y: -rate * y.sqrt() if y > 0 else 0 * y, [0, 1, 5], double(1.0))

    # The Jacobian is infinite where it does, and rounding decides whether a gradient gets past.
    for rate in (0.5, 0.51, 0.47, 0.6, 0.55, 0.81):
        with contextlib.suppress(*[ConvergenceError] * (transform is jacrev)):
            found = transform(levels)(double(rate))
            break
    assert_close(found, double([0, rate / 2 - 1, 0]), rtol=0, atol=1e-4)


def test_a_state_that_stops_on_its_switch():
    def ours(ts, y0, speed):
        return solve_ivp(lambda t, y: -speed * (y > 0), ts, y0)

    def exactly(ts, y0, speed):
        return (y0 - speed * (ts - ts[0])).relu()

    arguments = double([0, 0.2, 2]), double(1.0), double(1.3)
    for modes in ("f", "r"):
        assert_derivatives(ours, exactly, arguments, modes, 1e-9)


def test_a_start_on_the_switch_takes_the_side_ahead():
    def last(x):
        return solve_ivp(lambda t, y: torch.where(y > 0, x[0], 5), [0, 1], x[1])[1]

    for transform in (jacfwd, jacrev):
        assert_close(transform(last)(double([2, 0])), double([1, 1]))


@pytest.mark.parametrize("modes", ["f", "rr"])
def test_separate_switches_at_one_time_and_backwards(modes):
    def ours(levels, y0):
        return solve_ivp(lambda t, y: torch.where(y < levels, -2, -1).to(y), [1, -1], y0)[1]

    def exactly(levels, y0):
        return levels + 2 - (levels - y0) / 2

    assert_derivatives(ours, exactly, [double([1, 1, 0.5]), double([0, 0, 0])], modes, 1e-9)


def test_each_entry_of_a_batch_has_its_own_crossings():
    heights, end = double([10.0, 12.0, 10.0, 30.0]), double(2.0)
    expected = vmap(grad(contact_exactly), (0, None))(heights, end)
    expected[-1] = 1  # It has not landed yet.
    assert_close(vmap(grad(contact), (0, None))(heights, end), expected)
    assert_close(jacfwd(vmap(contact, (0, None)))(heights, end), expected.diag())


@pytest.mark.slow
def test_a_switch_that_depends_on_a_stiff_component():
    def last(level):
        def field(t, y):
            return 1e7 * (t.sin() - y[0]), (y[0] < level).to(t)

        return solve_ivp(field, [0, 1], (0 * level, 0 * level), method="stiff")[1][1]

    assert grad(last)(double(0.6)).item() == pytest.approx(1 / 0.8, 1e-5)
    with pytest.raises(ConvergenceError, match="stiff component"):
        hessian(last)(double(0.6))


@pytest.mark.parametrize("transform", [jacfwd, jacrev])
def test_chattering_has_a_value_but_no_derivative(transform):
    def last(y0):
        return solve_ivp(lambda t, y: -y.sign(), [0, 1.01], y0, atol=1e-4, rtol=1e-4)[1]

    assert last(double(1.0)).abs() < 1e-2
    with pytest.raises(ConvergenceError, match=r"t = 1 .*chatters.*derivatives='steps'"):
        transform(last)(double(1.0))


def test_a_grazed_switch_has_no_derivative():
    def last(level):
        def field(t, y):
            return t.cos(), (y[0] > level).to(t)

        return solve_ivp(field, [0, 3], (0 * level, 0 * level), on_failure="warn")[1][1]

    with pytest.warns(ConvergenceWarning, match="grazes"):
        assert grad(last)(double(1 - 2e-7)).isnan()
    assert grad(last)(double(0.999)).item() == pytest.approx(-2 / math.sqrt(1 - 0.999**2), 1e-3)


def network(activation, **options):
    generator = torch.Generator().manual_seed(0)
    y0, first, second = (
        torch.randn(shape, generator=generator) for shape in ((64, 8), (8, 64), (64, 8))
    )

    def loss(scale):
        def field(t, y):
            return activation(y @ first * scale / 3) @ second / 4

        return solve_ivp(field, [0, 1], y0, norm="rms", rtol=1e-4, **options)[1].square().mean()

    return loss


def test_thousands_of_kinks_refuse_only_the_second_derivative():
    one = torch.tensor(1.0)
    by_steps = grad(network(torch.relu, derivatives="steps"))(one)
    for activation in (torch.relu, lambda z: torch.where(z > 0, z, 0)):
        assert_close(grad(network(activation))(one), by_steps, rtol=1e-2, atol=0)
    with pytest.raises(ConvergenceError, match="derivatives='steps'"):
        grad(grad(network(torch.relu)))(one)


def test_too_many_jumps_are_refused_early():
    levels = torch.linspace(0, 1, 5000, dtype=torch.float64)

    def last(y0):
        return solve_ivp(lambda t, y: 1 + (y > levels).to(y).mean(), [0, 0.5], y0)[1]

    with pytest.raises(ConvergenceError, match=r"t = 0.00.*over 1,000.*derivatives='steps'"):
        grad(last)(double(0.0))


def test_switches_that_nothing_moves_are_never_too_many(monkeypatch):
    monkeypatch.setattr(ledger, "_MOST", 50)

    def last(gain):
        return solve_ivp(lambda t, y: gain * (1 + 1e-2 * (t * 120).floor()), [0, 1], 0 * gain)[1]

    assert grad(last)(double(1.0)).item() == pytest.approx(1.595, 1e-9)


@pytest.mark.parametrize("method", ["rk45", "tsit5"])
def test_a_value_keeps_its_tolerance_across_most_kinks(method):
    def error(place):
        def field(t, y):
            return torch.stack([torch.ones_like(t), (y[0] - place).relu() * y[1]])

        y = solve_ivp(field, [0, 1], double([0, 1]), method=method)
        return abs(y[-1, 1].log().item() - (1 - place) ** 2 / 2)

    assert sorted(map(error, torch.linspace(0.1, 0.9, 20).tolist()))[15] < 2e-7


def tank(mark, is_low):
    return solve_ivp(lambda t, y: 1 + is_low(mark - y) + 0 * mark, [0, 1], 0 * mark.detach())[1]


def test_a_tank_that_normalizes():
    ours = partial(tank, is_low=lambda d: (1 + F.normalize(d, dim=0)) / 2)
    for transform in (jacfwd, jacrev):
        assert transform(ours)(double(0.8)).item() == pytest.approx(0.5)


HIDDEN = {
    "a number": lambda d: float(d.item() > 0),
    "a smooth formula": lambda d: (1 + d / (d * d + 1e-40).sqrt()) / 2,
    "a vector's direction": lambda d: 1e-6 * F.normalize(d * double([3, 4]), dim=0)[0],
    "an angle": lambda d: torch.complex(-1 + 0 * d, d).angle() / 7,
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_jump_that_is_on_no_list_is_refused(name):
    mark = double(0.4).requires_grad_()
    level = tank(mark, HIDDEN[name])
    with pytest.raises(ConvergenceError, match="jump or kink there that moves"):
        level.backward()


@pytest.mark.slow
def test_a_kink_that_is_on_no_list_is_refused_from_the_second_order():
    ours = partial(tank, is_low=lambda d: torch.hypot(d, 0 * d))
    assert jacfwd(ours)(double(0.0) + 0.4).item() == pytest.approx(1 - math.e / 1.4**2, 1e-4)
    with pytest.raises(ConvergenceError, match="jump or kink there that moves"):
        jacfwd(jacfwd(ours))(double(0.4))
    with pytest.raises(ConvergenceError, match="jump or kink there that moves"):
        repeated_gradients(ours, 0.4, 2)


def test_a_hidden_jump_that_stays_is_harmless():
    def last(rate):
        return solve_ivp(
            lambda t, y: -rate * y * (t.item() < 0.4), [0, 1], double(1.0), max_step=0.1
        )[1]

    assert repeated_gradients(last, 2.0, 1)[1].item() == pytest.approx(-0.4 * math.exp(-0.8), 1e-5)


def test_dry_friction_is_named():
    def field(t, y):
        return y[1], -y[1].sign() / 2

    with pytest.raises(ConvergenceError, match="chatters"):
        solve_ivp(field, [0, 5], (double(0.0), double(1.0)), maxiter=200)
