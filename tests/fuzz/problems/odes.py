"""ODEs with closed forms: linear systems, fields that switch, short inputs, and events."""

import math

import torch

from nthgrad.integrate import solve_event, solve_ivp
from nthgrad.interpolate import Interp1D
from tests.fuzz.problems import drawing, operators
from tests.fuzz.problems.integrals import BRANCH, PIECES
from tests.fuzz.problems.verdicts import assert_right


class _Setting:
    """The units of a problem's time, state and parameters, and the solver's options."""

    def __init__(self, rng, size, methods):
        self.dtype, self.hold = drawing.dtype(rng), drawing.holder(rng)
        is_single = self.dtype == torch.float32
        self.t_unit = drawing.units(self.dtype).to(self.dtype) * rng.choice([1, 1, -1])
        self.y_units = drawing.units_of_many(rng, self.dtype, size).to(self.dtype)
        self.p_units = drawing.units_of_many(rng, self.dtype, size).to(self.dtype)
        self.origin = rng.choice([0, 0, -0.5, 3])
        self.tolerance = 2e-3 if is_single else 2e-5
        self.options = {"method": rng.choice(methods), "adjoint": rng.random() < 0.3}

    def function(self, field, *tensors):
        """Return `fcn, params` for a field of time, state and parameters of about 1."""

        def in_units(t, y, *given):
            unitless = (tensor / self.p_units for tensor in given)
            slope = field(t / self.t_unit - self.origin, y / self.y_units, *unitless)
            return slope * (self.y_units / self.t_unit)

        return self.hold(in_units, [tensor * self.p_units for tensor in tensors])

    def time(self, s):
        return (s + self.origin) * self.t_unit

    def solve(self, field, times, y0, *tensors):
        fcn, params = self.function(field, *tensors)
        return (
            solve_ivp(fcn, self.time(times), y0 * self.y_units, params, **self.options)[1:]
            / self.y_units
        )

    def check(self, solver, answer, arguments, modes):
        arguments = [torch.as_tensor(a, dtype=self.dtype) for a in arguments]
        assert_right(solver, answer, arguments, modes, self.tolerance)


def _linear(rng):
    """y′ = −V diag(rates) V⁻¹ (y − target), with rates that may lie far apart."""
    size, is_stiff = rng.choice([1, 2, 3, 8, 33, 49]), rng.random() < 0.4
    setting = _Setting(rng, size, ["stiff"] if is_stiff else ["rk45", "tsit5", "stiff"])
    decades = (3 if setting.dtype == torch.float32 else 6) if is_stiff else 1
    spectrum = 10 ** (decades * torch.rand(size, dtype=torch.float64) - 0.5)
    basis = torch.eye(size) + drawing.coupling(rng, size)
    inverse = basis.inverse()
    if setting.options["method"] == "stiff" and size < 9 and rng.random() < 0.2:
        setting.options["linear_solver"] = "krylov"

    def field(_, y, rates, target):
        return -basis.to(y) @ (rates * spectrum.to(y) * (inverse.to(y) @ (y - target)))

    def answer(times, y0, rates, target):
        decay = torch.exp(-(times[1:, None] - times[0]) * rates * spectrum)
        return target + (decay * (inverse @ (y0 - target))) @ basis.T

    times, target = [0, rng.uniform(0.2, 0.9), 1], (1 + torch.rand(size)) * (rng.random() < 0.5)
    arguments = times, 3 + torch.rand(size), 1 + torch.rand(size), target
    solver = lambda *given: setting.solve(field, *given)  # noqa: E731
    setting.check(solver, answer, arguments, drawing.modes(rng, 2 if size < 9 else 1))


def _switching(rng):
    """The first element is a clock, and each other grows by a jump or kink of time or the clock."""
    count = rng.choice([1, 1, 2, 4])
    setting = _Setting(rng, count + 1, ["rk45", "rk45", "tsit5", "stiff"])
    pieces, by_clock = rng.choices([*PIECES, BRANCH], k=count), rng.random() < 0.5

    def field(s, y, places):
        now = y[0] if by_clock else s
        rates = (
            piece(now - a) * y[i]
            for i, ((_, piece), a) in enumerate(zip(pieces, places[1:], strict=True), 1)
        )
        return torch.stack([places[0] + 0 * s, *rates])

    def answer(times, y0, places):
        span = times[1] - times[0]
        speed, now = (places[0], y0[0] + places[0] * span) if by_clock else (1, times[1])
        areas = [
            (now - a) ** (n + 1) / (n + 1) / speed
            for (n, _), a in zip(pieces, places[1:], strict=True)
        ]
        return torch.cat([y0[:1] + places[0] * span, y0[1:] * torch.stack(areas).exp()])[None]

    places = [rng.uniform(0.05, 0.9)]
    for _ in range(count - 1):
        near = places[-1] + 10 ** -rng.uniform(2, 12)
        places.append(rng.choice([rng.uniform(0.05, 0.9), places[-1], near]))
    arguments = [0, 1], [0, *(1 + torch.rand(count)).tolist()], [rng.uniform(1, 1.5), *places]
    solver = lambda *given: setting.solve(field, *given)  # noqa: E731
    setting.check(solver, answer, arguments, drawing.modes(rng, 2 if count > 1 else 3))


def _input(rng):
    """A leaky tank, perhaps empty at first, gets one short dose: a bell, a box, or from a table."""
    setting = _Setting(rng, 1, ["rk45", "rk45", "tsit5", "stiff"])
    kind, width = rng.choice(["bell", "box", "table"]), 10 ** -rng.uniform(1.5, 3)
    place, knots = rng.uniform(0.2, 0.8), torch.tensor([-2, -1, 0, 1, 2], dtype=torch.float64)
    if setting.options["method"] != "stiff" and rng.random() < 0.3:
        setting.options["derivatives"] = "steps"
    if setting.dtype == torch.float64 and rng.random() < 0.3:
        setting.origin = 1e4

    def field(s, y, amount, rate):
        d = (s - place) / width
        if kind == "table":
            shape = Interp1D(knots.to(d), (knots == 0).to(d), "linear", extrap="bound")(d)
        else:
            shape = (-math.pi * d * d).exp() if kind == "bell" else d.abs() < 0.5
        return amount * shape / width - rate * y

    def answer(y0, amount, rate):
        half = rate * width / 2
        box = half.sinh() / half
        gain = {"bell": (half * half / math.pi).exp(), "box": box, "table": box * box}[kind]
        return (y0 * (-rate).exp() + amount * gain * (rate * (place - 1)).exp())[None]

    def solver(y0, amount, rate):
        return setting.solve(field, torch.tensor([0, 1], dtype=y0.dtype), y0, amount, rate)

    arguments = [rng.choice([0, 1e-9, 1])], [rng.choice([0, 1, 1, 1])], [rng.uniform(0.5, 2)]
    setting.check(solver, answer, arguments, drawing.modes(rng, 2))


def _barrier(rng):
    """A particle in free flight collects a little from a thin layer, which only the state shows."""
    setting = _Setting(rng, 2, ["rk45", "tsit5", "stiff"])
    place, width = rng.uniform(0.2, 0.8), 10 ** -rng.uniform(1.7, 2.7)

    def field(s, y, given):
        layer = (-math.pi * ((y[0] - place) / width) ** 2).exp() / width
        return torch.stack([given[0] + 0 * s, given[1] * layer])

    def solver(given):
        ends = torch.tensor([0, 1], dtype=given.dtype)
        return setting.solve(field, ends, ends, given)[0, 1]

    arguments = [[rng.uniform(1, 1.5), rng.choice([0, 1, 1])]]
    modes = "r" if setting.dtype == torch.float64 else ""
    setting.check(solver, lambda given: 1 + given[1] / given[0], arguments, modes)


def _event(rng):
    """A point goes round a circle, until its height passes a level in the chosen direction."""
    setting = _Setting(rng, 2, ["rk45", "tsit5", "stiff"])
    direction, g_unit = rng.choice([-1, 0, 1]), drawing.units(setting.dtype).item()
    shape, t_max = rng.choice([lambda g: g, torch.sinh, torch.tanh]), rng.choice([9, 1e4, math.inf])

    def solver(start, radius, speeds, level):
        fcn, params = setting.function(
            lambda _, y, w: torch.stack([-w[0] * y[1], w[0] * y[0]]), speeds
        )
        t, y = solve_event(
            fcn,
            setting.time(start),
            torch.stack([radius, 0 * radius]) * setting.y_units,
            lambda t, y: g_unit * shape(y[1] / setting.y_units[1] - level),
            params,
            t_max=setting.time(t_max),
            direction=direction,
            **setting.options,
        )
        return t / setting.t_unit - setting.origin, y / setting.y_units

    def answer(start, radius, speeds, level):
        angle = (level / radius).asin()
        angle = math.pi - angle if direction < 0 else angle
        return start + angle / speeds[0], radius * torch.stack([angle.cos(), angle.sin()])

    arguments = 0.0, rng.uniform(1, 2), [rng.uniform(1, 3), 1], rng.uniform(0.05, 0.8)
    setting.check(solver, answer, arguments, drawing.modes(rng, 2))


def _seedling(rng):
    """Logistic growth from a tiny state, which must be right on its own scale to end right."""
    setting = _Setting(rng, 1, ["rk45", "tsit5", "stiff"])
    depth = rng.uniform(3, 10 if setting.dtype == torch.float32 else 30)

    def solver(start, rate):
        times = torch.tensor([0, 1], dtype=start.dtype)
        y0 = start * math.exp(-depth)
        return setting.solve(lambda _, y, rate: depth * rate * y * (1 - y), times, y0, rate)

    def answer(start, rate):
        return (1 / (1 + (math.exp(depth) / start - 1) * (-depth * rate).exp()))[None]

    arguments = [rng.uniform(0.5, 2)], [rng.uniform(0.9, 1.1)]
    setting.check(solver, answer, arguments, drawing.modes(rng, 1))


def _timestamps(rng):
    """A valve closes some seconds into a span of Unix time, which float32 cannot resolve."""
    dtype, method = drawing.dtype(rng), rng.choice(["rk45", "tsit5", "stiff"])
    first, length = rng.uniform(1e8, 2e9), 10 ** rng.uniform(2, 5)

    def solver(rate, closing):
        def field(t, y):
            return (((t - first) / length < closing).to(y) - rate * y) / length

        return solve_ivp(field, [first, first + length], 0 * rate.detach(), method=method)[1]

    def answer(rate, closing):
        return ((rate * (closing - 1)).exp() - (-rate).exp()) / rate

    arguments = torch.tensor([rng.uniform(0.5, 2), rng.uniform(0.1, 0.9)], dtype=dtype).unbind()
    tolerance = 2e-3 if dtype == torch.float32 else 2e-5
    assert_right(solver, answer, arguments, drawing.modes(rng, 2), tolerance)


def _drawn(rng):
    """The slope is a function of drawn operators, of the time or of a clock in the state."""
    setting = _Setting(rng, 2, ["rk45", "rk45", "tsit5", "stiff"])
    function, by_clock = operators.drawn(rng), rng.random() < 0.5
    setting.tolerance = max(setting.tolerance, 1e-4)  # Values pass some kinks without a stop.

    def field(s, y, shift):
        return torch.stack([1 + 0 * s, function((y[0] if by_clock else s) - shift[0])])

    def solver(shift):
        ends = torch.tensor([0, 1], dtype=shift.dtype)
        return setting.solve(field, ends, ends, shift)[0, 1] - 1

    def answer(shift):
        return operators.area(function, shift[0])

    setting.check(solver, answer, [[rng.uniform(0.1, 0.9), 1]], drawing.modes(rng, 2))


def case(rng):
    usual = [_linear, _switching, _input, _event, _drawn]
    rng.choice([*usual, *usual, _seedling, _timestamps, _barrier])(rng)
