import math
from functools import partial

import pytest
import scipy.integrate
import torch
from torch.func import grad, jacfwd, jacrev, vmap
from torch.testing import assert_close

from nthgrad.integrate import ConvergenceError, ConvergenceWarning, SingularError, solve_event
from nthgrad.integrate._ode import event_search
from tests.integrate.judges import assert_derivatives, double, pytorch_agrees

SETTINGS = {
    "rk45": {},
    "tsit5, adjoint": {"method": "tsit5", "adjoint": True},
    "stiff": {"method": "stiff"},
    "steps": {"derivatives": "steps"},
    "steps, adjoint": {"derivatives": "steps", "adjoint": True},
}


def cooling(t0, y0, rate, level, **options):
    """y = y₀ exp(−rate (t − t₀)) meets the rising curve level · exp(t)."""
    found = solve_event(
        lambda t, y, k: -k * y,
        t0,
        y0,
        lambda t, y: y - level * t.exp(),
        (rate,),
        t_max=5,
        **options,
    )
    return tuple(found)


def cooling_exactly(t0, y0, rate, level):
    t = ((y0 / level).log() + rate * t0) / (1 + rate)
    return t, level * t.exp()


def arguments():
    return double([0.1, 1.2, 0.7, 0.5]).unbind()


def falling(t, y):
    return y[1], torch.full_like(t, -9.81)


def height(t, y):
    return y[0]


@pytest.mark.parametrize(
    ("name", "modes"),
    [
        *(("rk45", modes) for modes in ("", "ff", "fr", "rf", "rr")),
        *((name, modes) for name in list(SETTINGS)[1:] for modes in ("f", "rr")),
        ("rk45", "rfr"),
        *(pytest.param(name, "frrf", marks=pytest.mark.slow) for name in SETTINGS),
    ],
)
@pytest.mark.thinned
def test_nested_modes(name, modes):
    assert_derivatives(
        partial(cooling, **SETTINGS[name]), cooling_exactly, arguments(), modes, 1e-5
    )


@pytest.mark.slow
def test_pytorchs_checks():
    pytorch_agrees(cooling, *arguments())


def test_single_precision():
    given = [tensor.float() for tensor in arguments()]
    assert_derivatives(cooling, cooling_exactly, given, "fr", 1e-4)


def test_transforms():
    t0, _, rate, level = arguments()
    starts, axes = double([1.0, 2.0, 3.0]), (None, 0, None, None)
    for transform in (lambda f: vmap(jacfwd(f, (1, 3)), axes), lambda f: jacrev(vmap(f, axes), 2)):
        found, expected = (
            transform(f)(t0, starts, rate, level) for f in (cooling, cooling_exactly)
        )
        assert_close(found, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("floor", "resets_the_clock"), [(0, False), (0, True), (7, False)])
@pytest.mark.thinned
def test_a_ball_bounces_on(dtype, floor, resets_the_clock):
    def sixth_landing(restitution):
        earlier, t, (x, v) = 0, 0, (torch.tensor(floor + 4.905, dtype=dtype), 0 * restitution)
        for _ in range(6):
            earlier, t = (earlier + t, 0) if resets_the_clock else (0, t)
            t, (x, v) = solve_event(falling, t, (x, v), lambda t, y: y[0] - floor, t_max=math.inf)
            v = -restitution * v
        return earlier + t

    def exactly(restitution):
        return 1 + 2 * sum(restitution**n for n in range(1, 6))

    for modes in ("", "r"):
        at = [torch.tensor(0.6, dtype=dtype)]
        assert_derivatives(sixth_landing, exactly, at, modes, 3e3 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("direction", "turns"), [(0, [1, 2, 3]), (1, [2, 4, 6]), (-1, [1, 3, 5])])
def test_going_on_finds_the_next_zero(dtype, sign, direction, turns):
    t, y = 0, torch.tensor([0, sign], dtype=dtype)
    for turn in turns:
        t, y = solve_event(
            lambda t, y: torch.stack([y[1], -y[0]]),
            t,
            y,
            height,
            t_max=sign * 50,
            direction=direction,
        )
        assert t.item() == pytest.approx(sign * turn * math.pi, 1e-5)


def test_a_brief_excursion_and_a_zero_at_the_limit():
    def clock(event, t_max):
        return solve_event(lambda t, y: 1 + 0 * y, 0, double(0.0), event, t_max=t_max).t.item()

    assert clock(lambda t, y: (y - 37) ** 2 - 1e-4, 1e3) == pytest.approx(36.99, 1e-12)
    assert clock(lambda t, y: (1e3 * t).sin() + 0.9, 1e3) == pytest.approx(
        (math.pi + math.asin(0.9)) / 1e3, 1e-12
    )
    assert clock(lambda t, y: t - 2, 2) == 2


def test_a_pendulums_quarter_period_against_scipy():
    def field(m, t, y):
        return [y[1], -m.sin(y[0])]

    exact = scipy.integrate.solve_ivp(
        partial(field, math), [0, 4], [2.5, 0], events=height, rtol=1e-12, atol=1e-12
    )
    t, y = solve_event(partial(field, torch), 0, [double(2.5), double(0.0)], height, t_max=4)
    assert [t.item(), *map(float, y)] == pytest.approx(
        [exact.t_events[0][0], *exact.y_events[0][0]], abs=1e-6
    )


@pytest.mark.parametrize("modes", ["f", pytest.param("rr", marks=pytest.mark.slow)])
def test_an_event_on_a_switch_and_after_another(modes):
    def ours(h, shelf):
        def field(t, y):
            return y[1], torch.where(y[0] > 0, -2 * (y[0] < shelf), 300).to(t)

        t, (_, v) = solve_event(field, 0, (h, -torch.ones_like(h)), height, t_max=9)
        return t, v

    def exactly(h, shelf):
        speed = (1 + 4 * shelf).sqrt()
        return h - shelf + (speed - 1) / 2, -speed

    assert_derivatives(ours, exactly, double([2.0, 1.3]).unbind(), modes, 1e-6)


def test_an_event_of_a_stiff_component():
    def ours(level):
        def event(t, y):
            return y - level

        return solve_event(
            lambda t, y: 1e7 * (t.sin() - y) + t.cos(), 0, 0 * level, event, t_max=1, method="stiff"
        ).t

    assert_derivatives(ours, torch.asin, [double(0.6)], "rr", 1e-5)


@pytest.mark.parametrize("transform", [jacfwd, jacrev])
@pytest.mark.parametrize(
    "event",
    [
        lambda a, t, y: y - a + 2e-7,
        lambda a, t, y: (t - a) ** 3,
        lambda a, t, y: (t - a).sign(),
        lambda a, t, y: a / 2 - math.sin(t.item()),
    ],
    ids=["at the top", "flat", "a jump", "through Python"],
)
@pytest.mark.thinned
def test_a_graze_has_a_time_but_no_derivative(transform, event):
    def time(a):
        return solve_event(lambda t, y: t.cos(), 0, 0 * a, partial(event, a), t_max=3).t

    assert 0.5 < time(double(1.0)) < 1.6
    with pytest.raises(SingularError, match="grazes"):
        transform(time)(double(1.0))


def test_no_event_is_a_failure():
    def landing(h, **options):
        return solve_event(falling, 0, (h, 0 * h), height, t_max=2, **options).t

    with pytest.raises(ConvergenceError, match=r"solve_event: .*no event before t_max"):
        landing(double(30.0))
    heights = double([4.905, 30.0]).requires_grad_()
    with pytest.warns(ConvergenceWarning, match="no event"):
        times = vmap(partial(landing, on_failure="warn"))(heights)
    assert_close(times, double([1, math.nan]), equal_nan=True)
    assert_close(torch.autograd.grad(times[0], heights)[0], double([1 / 9.81, 0]))


@pytest.mark.parametrize(("target", "t_max"), [(0, 100), (1, math.inf)])
def test_a_zero_that_is_only_approached_is_no_event(target, t_max):
    with pytest.raises(ConvergenceError, match=r"no event|may never get there"):
        solve_event(lambda t, y: target - y, 0, double(2.0), lambda t, y: y - target, t_max=t_max)


def test_a_level_far_below_the_start():
    def time(level):
        return solve_event(lambda t, y: -y, 0, double(1.0), lambda t, y: y - level, t_max=99).t

    assert time(1e-13).item() == pytest.approx(13 * math.log(10), 1e-6)
    assert grad(time)(double(1e-11)).item() == pytest.approx(-1e11, 1e-5)


@pytest.mark.parametrize(
    ("event", "expected"),
    [
        (lambda t, y: torch.atan2(y[1], y[0]) - 0.5, 1.5 * math.pi + 0.5),
        (lambda t, y: t.tan() + 1, 0.75 * math.pi),
        (lambda t, y: torch.stack([t - 3, y[0], y[1] + 0.5]), 2 * math.pi / 3),
    ],
    ids=["a wrap", "a pole", "several, one of them zero at first"],
)
def test_the_first_true_zero_counts(event, expected):
    def turn(t, y):
        return torch.stack([-y[1], y[0]])

    assert solve_event(turn, 0, double([0, 1]), event, t_max=9).t.item() == pytest.approx(expected)


def test_a_pulse_on_the_way_to_an_event():
    def field(t, y):
        return 1 / 1000 + torch.exp(-(((t - 300) / 2) ** 2)) / 2 / math.sqrt(math.pi)

    found = solve_event(field, 0, double(1.0), lambda t, y: y - 2.5, t_max=math.inf)
    assert found.t.item() == pytest.approx(500, 1e-5)


def test_an_endless_search_has_a_budget(monkeypatch):
    monkeypatch.setattr(event_search, "ENDLESS_STEPS", 50)
    with pytest.raises(ConvergenceError, match=r"50 steps.*no event.*finite t_max"):
        solve_event(
            lambda t, y: 1j * y, 0, 1j * double(1.0), lambda t, y: y.real - 2, t_max=math.inf
        )


@pytest.mark.on_tensors
def test_a_changed_event_is_noticed():
    a, times = double(1.0).requires_grad_(), []
    for level in (0.5, 0.25):
        event = lambda t, y: y - level  # noqa: B023, E731
        times.append(solve_event(lambda t, y: -y, 0, a, event, t_max=9).t)
    with pytest.raises(RuntimeError, match="has changed"):
        times[0].backward()
    assert grad(lambda a: cooling(0 * a, a, a, a / 2)[0])(a).item() == pytest.approx(
        -math.log(2) / 4
    )


ONE = torch.ones(2)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"event": None}, TypeError, "event must be callable"),
        ({"event": lambda t, y: y[:0]}, ValueError, "event must return at least one element"),
        ({"event": lambda t, y: t > 1}, TypeError, "floating-point tensor, got torch.bool"),
        ({"event": lambda t, y: t * math.nan}, ConvergenceError, "event returned a NaN"),
        ({"direction": 2}, ValueError, "direction must be -1, 0 or 1, got 2"),
        ({"t0": "0"}, TypeError, "t0 must be a real number or tensor, got str"),
        ({"t0": math.inf}, ValueError, "t0 and y0 must be finite"),
        ({"t_max": ONE}, ValueError, "t_max must have one element"),
        (
            {"fcn": lambda t, y: 0 * y, "event": lambda t, y: y[0], "t_max": math.inf},
            ConvergenceError,
            "no event",
        ),
        ({"t_max": 0}, ConvergenceError, "no event"),
        ({"y0": ONE[:0]}, ValueError, "at least one element"),
        ({"method": "rk4"}, ValueError, "method must be one of"),
    ],
)
def test_bad_arguments(changes, error, message):
    given = {"fcn": torch.mul, "t0": 0, "y0": ONE, "event": lambda t, y: t - 1, "t_max": 2}
    with pytest.raises(error, match=f"solve_event: .*{message}"):
        solve_event(**given | changes)


def test_a_first_step_between_elements_in_very_different_units():
    def turn(t, y):
        return torch.stack([-1e-20 * y[1], 1e20 * y[0]])

    start = torch.tensor([1e-14, 0], dtype=torch.float64)
    found = solve_event(turn, 3, start, lambda t, y: y[0], t_max=9)
    assert found.t.item() == pytest.approx(3 + math.pi / 2, 1e-6)
