"""Compiled solves of small problems, on one thread in float64, beside Diffrax and Optimistix."""

import importlib.util
import os
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

import nthgrad
from benchmarks import measure, small_models
from benchmarks.measure import Job, milliseconds, print_table, ratio
from benchmarks.small_models import Workload
from nthgrad.integrate import solve_event, solve_ivp
from nthgrad.optimize import least_squares, rootfinder

DOSES, DOSE, BOUNCES, FIRST_GUESS = 7, (100.0, 0.0), 5, 0.9
_WARM_UP = 40  # Calls, which repay any compilation.
_FIRST_CALLS = {
    "an ODE": "[nthgrad.integrate.solve_ivp(lambda t, y: -y.sin(), [0, 1], one) for _ in 'ab']",
    "a million roots": "nthgrad.optimize.rootfinder(lambda y: y - y.cos(), many, batch_dims=1)",
    "10,000 fits": "nthgrad.optimize.least_squares("
    "lambda y: y[:, :1] * (-y[:, 1:] * t).exp() - 1 / (1 + t), pairs, batch_dims=1)",
}
_SETUP = """
one, many, t = torch.ones(2), torch.ones(10**6), torch.linspace(0, 5, 50)
pairs = torch.ones(10_000, 2)
nthgrad.optimize.rootfinder(lambda y: y - 1, one)  # The first solve of any kind sets PyTorch up.
"""


def _solver(workload: Workload) -> Callable[[Tensor], Tensor]:
    kind, function = workload.kind, partial(workload.function, torch)
    y0, ts = (torch.tensor(np.array(x, float)) for x in (workload.y0, workload.ts))
    if kind in ("root", "fit"):
        solve = rootfinder if kind == "root" else least_squares
        return lambda p: solve(function, y0, (p,), batch_dims=y0.ndim - 1)

    def ode(y: Tensor, p: Tensor) -> Tensor:
        return solve_ivp(function, ts, y, (p,), method=workload.method)

    def doses(y: Tensor, p: Tensor) -> Tensor:
        days, dose = [y[None]], torch.tensor(DOSE, dtype=y.dtype)
        for _ in range(DOSES):
            days.append(ode(days[-1][-1] + dose, p))
        return torch.stack(days[1:])

    def bounces(y: Tensor, p: Tensor) -> Tensor:
        t = 0.0
        for _ in range(BOUNCES):
            t, y = solve_event(function, t, y, lambda t, y: y[0], (p,), t_max=100, direction=-1)
            y = torch.stack([y[0], -p[1] * y[1]])
        return t

    if kind == "ode fit":
        start = FIRST_GUESS * torch.tensor(workload.p, dtype=torch.float64)
        return lambda seen: least_squares(lambda p: ode(y0, p) - seen, start)
    one, axes = {"doses": doses, "bounces": bounces}.get(kind, ode), batch_axes(workload)
    return partial(one if axes == (None, None) else torch.func.vmap(one, axes), y0)


def batch_axes(workload: Workload) -> tuple[int | None, ...]:
    return tuple(0 if np.ndim(x) == 2 else None for x in (workload.y0, workload.p))


def _jobs(workload: Workload) -> tuple[Tensor, Tensor, dict[str, Job]]:
    """Return the point, the weights of a loss, and the value's job and the derivative's."""
    solve, p = _solver(workload), torch.tensor(np.array(workload.p, float))
    torch.manual_seed(0)
    if workload.kind == "ode fit":
        p = _solver(workload._replace(kind="ode"))(p)
        p = p + 0.05 * torch.randn_like(p)
    weights, leaf = torch.randn_like(solve(p)), p.clone().requires_grad_()
    if workload.kind == "hessian":
        hessian = partial(torch.autograd.functional.hessian, vectorize=True)
        return p, weights, {"derivative": lambda: hessian(lambda p: (solve(p) * weights).sum(), p)}
    jobs = {"value": lambda: solve(p)}
    return (
        p,
        weights,
        jobs | {"derivative": lambda: torch.autograd.grad(solve(leaf), leaf, weights)[0]},
    )


def _row(name: str, workload: Workload, has_jax: bool, with_tensors: bool) -> list[str]:
    p, weights, jobs = _jobs(workload)
    cells, deadline = [name], time.perf_counter() + 1
    for _ in range(_WARM_UP):
        if time.perf_counter() < deadline:
            next(iter(jobs.values()))()
    for part in ("value", "derivative"):
        if (job := jobs.get(part)) is None:
            cells += ["", "", ""]
            continue
        peers = {}
        if has_jax:
            from benchmarks import small_jax

            peers = small_jax.jobs(workload, part, p.numpy(), weights.numpy(), job().numpy())
        times = measure.best_times({"ours": job, **peers}, rounds=3)
        ours, best = times.pop("ours"), min(peers, key=times.get, default=None)
        cells += [milliseconds(ours), f"{ratio(times[best] / ours)} ({best})" if best else ""]
        with nthgrad.backend("portable"):
            slow = measure.best_times({"": job}, rounds=1)[""] if with_tensors else 0
        cells.append(ratio(slow / ours) if slow else "")
    return cells


def _beside_cvodes(name: str) -> list[str]:
    from benchmarks import small_cvodes

    ours = _jobs(workload := small_models.workloads()[name])[2]["value"]
    result = [ours() for _ in range(_WARM_UP)][-1]
    jobs = {"ours": ours, "peer": small_cvodes.job(workload, result.numpy())}
    mine, other = measure.best_times(jobs).values()
    return [name, milliseconds(mine), ratio(other / mine)]


def run(is_chosen: Callable[[str], bool]) -> None:
    torch.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):  # JAX has a thread for each core that it may use.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-1:])
    has_jax = all(map(importlib.util.find_spec, ("diffrax", "optimistix")))
    rows = (
        _row(name, workload, has_jax, workload.kind != "ode fit")  # That would take minutes.
        for name, workload in small_models.workloads().items()
        if is_chosen(f"small: {name}")
    )
    header = ["Problem", "Value, ms", "JAX", "Tensors", "Derivative, ms", "JAX", "Tensors"]
    print_table("Small problems: each other way's time, over ours", header, rows)
    if importlib.util.find_spec("casadi") and is_chosen("small: HIRES, stiff"):
        header = ["Problem", "Value, ms", "CVODES"]
        print_table("CVODES's time, over ours", header, [_beside_cvodes("HIRES, stiff")])
    rows = (
        [name, *(f"{seconds:.2f}" for seconds in measure.first_call_seconds(_SETUP, call))]
        for name, call in _FIRST_CALLS.items()
        if is_chosen(f"small: first calls, {name}")
    )
    print_table("Up to the first compiled solve, in seconds", ["Problem", "Ever", "Cached"], rows)
