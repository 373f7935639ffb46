"""Problems made of drawn operators, which kernels must solve as PyTorch's own operators do."""

import math
from unittest import mock

import torch

import nthgrad
from nthgrad._compiled import choice
from nthgrad._jit.llvm import launch, target
from nthgrad.integrate import solve_event, solve_ivp
from nthgrad.optimize import ConvergenceError, SingularError, least_squares, rootfinder
from tests.compiled.functions import PIECEWISE, SMOOTH
from tests.derivatives import nested
from tests.fuzz.problems import drawing


def _function(rng, piecewise):
    """Return a bounded function of three numbers."""
    tables = [SMOOTH, PIECEWISE if piecewise else SMOOTH]
    names = [rng.choice([*table]) for table in rng.sample(tables, 2)]
    inner, outer = ((SMOOTH | PIECEWISE)[name] for name in names)
    join, shift = rng.choice([torch.add, torch.mul, None]), rng.uniform(-0.5, 0.5)

    def bounded(function, x):
        return (function(0.9 * (x + shift).sin()).to(x.dtype) / 3).tanh()

    if join:
        return lambda x: join(bounded(inner, x), bounded(outer, 1.3 * x))
    return lambda x: bounded(outer, 2 * bounded(inner, x))


def _ode(rng, dtype):
    """Switches are in a clock or in t, so that the solution cannot slide along one."""
    force, coupling = _function(rng, rng.random() < 0.7), _function(rng, False)
    by_clock, hold = rng.random() < 0.5, drawing.holder(rng)
    method = rng.choice(["rk45", "rk45", "tsit5", "rk23", "stiff"])
    ts = rng.choice([1, -1]) * torch.rand(rng.choice([2, 5]), dtype=dtype).cumsum(0)
    level, is_event = rng.uniform(0.3, 0.9), rng.random() < 0.3

    def field(t, y, speeds, rates):
        slopes = force(speeds * (y[3] if by_clock else t) + rates) + coupling(y[:3]) - rates * y[:3]
        return torch.cat([slopes, 1 + 0.1 * y[:1].sin()])

    def solver(y0, speeds, rates):
        fcn, params = hold(field, [speeds, rates])
        if not is_event:
            return solve_ivp(fcn, ts, y0, params, method=method, return_status=True)
        gap = lambda t, y: (y[3] - y0[3]).abs() + 0.01 * y[0].sin() - level  # noqa: E731
        (t, y), status = solve_event(
            fcn, ts[0], y0, gap, params, t_max=9 * ts[-1], method=method, return_status=True
        )
        return torch.cat([t[None], y]), status

    return solver, [torch.randn(4) * (rng.random() < 0.8), torch.randn(3), torch.rand(3)], 1e-4


def _root(rng, dtype):
    function, hold = _function(rng, rng.random() < 0.3), drawing.holder(rng)
    units, weight = drawing.units_of_many(rng, dtype, 3).to(dtype), rng.choice([0.2, 0.2, 1])

    def solver(target, gains):
        def equations(y, target, gains):
            return (y / units - target + weight * gains * function(y / units)) * units.flip(0)

        fcn, params = hold(equations, [target, gains])
        y, status = rootfinder(fcn, units, params, return_status=True)
        return y / units, status

    return solver, [torch.randn(3), torch.rand(3)], 1e-8


def _fit(rng, dtype):
    function, hold = _function(rng, False), drawing.holder(rng)
    loss, x = (
        rng.choice(["linear", "linear", "soft_l1", "huber", "cauchy"]),
        torch.randn(3).to(dtype),
    )

    def residuals(y, seen):
        return torch.cat([y + function(y) / 2, x * function(y * x) + y.roll(1) / 2]) - seen

    def solver(seen):
        fcn, params = hold(residuals, [seen])
        return least_squares(fcn, 0 * x + 0.1, params, loss=loss, return_status=True)

    return solver, [torch.randn(6) / 2], 1e-7


def case(rng):
    dtype = drawing.dtype(rng)
    solver, arguments, tolerance = (kind := rng.choice([_ode, _root, _fit]))(rng, dtype)
    is_costly = kind is _ode and rng.random() < 0.85  # On tensors.
    arguments, modes = [each.to(dtype) for each in arguments], drawing.modes(rng, 2 - is_costly)
    if count := rng.choice([0, 0, 0, 2] if kind is _ode else [0, 11]):
        spread = (each * (1 + torch.randn(count, len(each), dtype=dtype) / 9) for each in arguments)
        solver, arguments = torch.func.vmap(solver), [*spread]
    processor = target.host()
    processor = processor._replace(vector_bits=rng.choice([128, 256, processor.vector_bits]))
    with (
        mock.patch.object(target, "host", return_value=processor),
        mock.patch.object(launch, "available_threads", return_value=rng.choice([1, 2])),
        mock.patch.object(choice, "PATIENCE", 0),
    ):
        choice.forget()
        status = solver(*arguments)[1]
        if not (status.compiled.any() and status.converged.all()):
            return
        _compare(lambda *given: solver(*given)[0], arguments, modes, tolerance)


def _require_differences(solver, arguments, chain):
    """A first derivative must agree with the tensor path's differences, at one of two lengths."""
    if chain not in ("f", "r") or arguments[0].dtype == torch.float32:
        return
    moves = [*map(torch.randn_like, arguments)]
    slope = torch.func.jvp(solver, (*arguments,), (*moves,))[1]

    @nthgrad.backend("portable")
    def at(h):
        return solver(*(x + h * move for x, move in zip(arguments, moves, strict=True)))

    error = min(((at(h) - at(-h)) / (2 * h) - slope).abs().max() for h in (1e-3, 1e-4))
    assert error < 1e-2 * max(1, slope.abs().max()), f"differences are off by {error}"


def _compare(solver, arguments, modes, tolerance):
    is_single = arguments[0].dtype == torch.float32
    for chain in ("", modes):
        try:
            found = nested(solver, arguments, chain)
        except (ConvergenceError, SingularError):  # Only tensors raise.
            return
        try:
            with nthgrad.backend("portable"):
                expected = nested(solver, arguments, chain)
        except (ConvergenceError, SingularError):  # A kernel sees some switches more exactly.
            _require_differences(solver, arguments, chain)
            return
        for got, right in zip(found, expected, strict=True):
            slack = (5e-3 if is_single else tolerance) * max(1, right.abs().max().item())
            assert math.isfinite(slack), f"modes {chain!r}: tensors found no result"
            message = lambda text, chain=chain: f"modes {chain!r}: {text}"  # noqa: E731
            torch.testing.assert_close(got, right, rtol=0, atol=slack, msg=message)
