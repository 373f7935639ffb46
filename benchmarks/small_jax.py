"""The small problems in jitted Diffrax and Optimistix, each in several settings."""

import bisect
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix

from benchmarks import small
from benchmarks.measure import Job
from benchmarks.small_models import Workload

jax.config.update("jax_enable_x64", True)

Solver = Callable[[Any, Any], Any]  # Of the point and the tolerance.
_TOLERANCES = [10 ** (-half / 2) for half in range(6, 23)]
_EXACT = 1e-12
_ROUNDING = 1e-9  # No peer need be closer than this, however close ours is.


def _ode(workload: Workload, method: Any, adjoint: Any) -> Callable[..., Any]:
    term = diffrax.ODETerm(partial(workload.function, jnp))

    def solve(y: Any, p: Any, rtol: Any, t0: Any = None) -> Any:
        steps = diffrax.PIDController(rtol, rtol / 100)
        if workload.jumps is not None:
            steps = diffrax.ClipStepSizeController(steps, jump_ts=jnp.asarray(workload.jumps))
        options = {"stepsize_controller": steps, "adjoint": adjoint, "throw": False}
        if t0 is not None:
            finder = optimistix.Newton(rtol, rtol)
            event = diffrax.Event(lambda t, y, args, **_: y[0], finder, direction=False)
            found = diffrax.diffeqsolve(term, method, t0, 100, None, y, p, event=event, **options)
            return found.ts[-1], found.ys[-1]
        ts = jnp.asarray(workload.ts, float)
        options |= {"saveat": diffrax.SaveAt(ts=ts), "max_steps": 1 << 14}
        found = diffrax.diffeqsolve(term, method, ts[0], ts[-1], None, y, p, **options)
        # Outputs that a failed solve has not reached would have a derivative of zero.
        return found.ys * jnp.where(jnp.isfinite(found.ys).all(), 1, jnp.nan)

    return solve


def _around(workload: Workload, ode: Callable[..., Any]) -> Solver:
    y0 = jnp.asarray(workload.y0, float)

    def doses(y: Any, p: Any, rtol: Any) -> Any:
        def day(y: Any, _: None) -> Any:
            states = ode(y + jnp.array(small.DOSE), p, rtol)
            return states[-1], states

        return jax.lax.scan(day, y, length=small.DOSES)[1]

    def bounces(y: Any, p: Any, rtol: Any) -> Any:
        def bounce(last: Any, _: None) -> Any:
            t, y = ode(last[1], p, rtol, last[0])
            return (t, jnp.stack([jnp.abs(y[0]) * 0, -p[1] * y[1]])), None

        return jax.lax.scan(bounce, (jnp.zeros(()), y), length=small.BOUNCES)[0][0]

    def fit(y: Any, seen: Any, rtol: Any) -> Any:
        start, method = (
            small.FIRST_GUESS * jnp.asarray(workload.p),
            optimistix.LevenbergMarquardt(rtol, rtol),
        )
        return optimistix.least_squares(
            lambda p, seen: ode(y, p, rtol) - seen, method, start, seen, throw=False
        ).value

    one = {"doses": doses, "bounces": bounces, "ode fit": fit}.get(workload.kind, ode)
    axes = small.batch_axes(workload)
    return partial(one if axes == (None, None) else jax.vmap(one, (*axes, None)), y0)


def _algebraic(workload: Workload, method: Any) -> Solver:
    find = optimistix.root_find if workload.kind == "root" else optimistix.least_squares
    function, y0 = partial(workload.function, jnp), jnp.asarray(workload.y0, float)

    def one(y: Any, p: Any, rtol: Any) -> Any:
        return find(function, method(rtol, rtol), y, p, throw=False).value

    return partial(one if y0.ndim == 1 else jax.vmap(one, (0, 0, None)), y0)


def _ways(workload: Workload, part: str) -> Iterator[tuple[str, Solver, bool]]:
    """Yield each setting's name, its solver, and whether it is differentiated forward."""
    if workload.kind in ("root", "fit"):
        names = ["Newton"] if workload.kind == "root" else ["LevenbergMarquardt", "Dogleg"]
        for name in names:
            yield (
                name.removesuffix("Marquardt"),
                _algebraic(workload, getattr(optimistix, name)),
                False,
            )
        return
    names = ["Kvaerno5"] if workload.method == "stiff" else ["Tsit5", "Dopri8"]
    # Under `vmap`, reverse mode is far the slower, and would take many minutes.
    has_reverse = (
        part != "value" and workload.kind != "hessian" and 0 not in small.batch_axes(workload)
    )
    modes = [True, False] if has_reverse else [True]
    is_implicit = workload.kind == "ode fit" and part != "value"  # That needs both modes.
    modes = [False] if is_implicit else modes
    for name, is_forward in itertools.product(names, modes):
        if name != names[0] and not is_forward:  # It is slower yet, and takes minutes to compile.
            continue
        adjoint = diffrax.ForwardMode() if is_forward else diffrax.RecursiveCheckpointAdjoint()
        adjoint = diffrax.DirectAdjoint() if is_implicit else adjoint
        solver = _around(workload, _ode(workload, getattr(diffrax, name)(), adjoint))
        mode = "" if len(modes) == 1 else ", forward" if is_forward else ", reverse"
        yield name + mode, solver, is_forward


def _derivative(workload: Workload, solver: Solver, is_forward: bool, weights: Any) -> Solver:
    def loss(p: Any, rtol: Any) -> Any:
        return (solver(p, rtol) * weights).sum()

    def by_columns(p: Any, rtol: Any) -> Any:
        """Entries do not affect each other, so one tangent serves the same column of all."""
        slopes = jax.jacfwd(lambda shift: solver(p + shift, rtol))(jnp.zeros(p.shape[1]))
        return (slopes * weights[..., None]).reshape(len(p), -1, p.shape[1]).sum(1)

    if workload.kind == "hessian":
        return jax.jacfwd(jax.jacfwd(loss))
    if not is_forward:
        return jax.grad(loss)
    return by_columns if np.ndim(workload.p) == 2 else jax.jacfwd(loss)


def jobs(workload: Workload, part: str, p: Any, weights: Any, ours: Any) -> dict[str, Job]:
    """Return each setting's job, at the loosest tolerance with at most twice our error."""
    found, truth, p = {}, None, jnp.asarray(p)

    def error(result: Any) -> float:
        return float(np.linalg.norm(np.asarray(result) - truth) / np.linalg.norm(truth))

    def loosest(run: Callable[[float], Any], allowed: float) -> float:
        place = bisect.bisect(_TOLERANCES, False, key=lambda rtol: not error(run(rtol)) > allowed)
        return [*_TOLERANCES, _EXACT][place]

    for name, solver, is_forward in _ways(workload, part):
        function = solver if part == "value" else _derivative(workload, solver, is_forward, weights)
        jitted = partial(jax.jit(function), p)
        if truth is None:  # At the tightest tolerance, a solve may run out of steps.
            results = (np.asarray(jitted(rtol)) for rtol in (_EXACT, *_TOLERANCES[::-1]))
            truth = next(result for result in results if np.isfinite(result).all())
        if not error(ours) < 1e-4:
            raise AssertionError(f"our result differs from JAX's by {error(ours):.1e}")
        allowed = max(2 * error(ours), _ROUNDING)
        rtol = loosest(jitted, allowed)
        found[name] = partial(
            lambda run, rtol: run(rtol).block_until_ready(), jitted, jnp.asarray(rtol)
        )
    return found
