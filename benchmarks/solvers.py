"""Solvers with their gradients beside xitorch, and their default methods beside SciPy's."""

import math
import time
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import scipy.optimize
import scipy.sparse.linalg
import torch
import torch.nn.functional as F
import xitorch
import xitorch.linalg
import xitorch.optimize
from torch import Tensor

import nthgrad
from benchmarks import measure
from benchmarks.measure import milliseconds, print_table, ratio
from nthgrad import linalg, optimize
from tests.optimize import mgh

Solver = Callable[..., Tensor]
# The inputs, our solver, xitorch's settings by name, and an independent exact solver.
Contest = tuple[list[Tensor], Solver, dict[str, Solver], Solver]

_randn = partial(torch.randn, dtype=torch.float64)


def _iterated(update: Callable[..., Tensor], start: Tensor, steps: int) -> Solver:
    """Return a contraction's fixed point, with autograd through every step."""

    def solver(*inputs: Tensor) -> Tensor:
        y = start
        for _ in range(steps):
            y = update(y, *inputs)
        return y

    return solver


def _small_root(rows: int = 2, size: int = 3) -> Contest:
    def f(y, A, b):
        return torch.tanh(y @ A + b) + 2 * y

    y0 = torch.zeros(rows, size, dtype=torch.float64)
    peer = partial(xitorch.optimize.rootfinder, f, y0, method="broyden1", alpha=-0.5)
    return (
        [0.5 * _randn(size, size), _randn(rows, size)],
        lambda *params: optimize.rootfinder(f, y0, params),
        {"broyden1": lambda *params: peer(params)},
        _iterated(lambda y, A, b: y - f(y, A, b) / 2, y0, 300),
    )


def _equilibrium(rows: int = 64, size: int = 256) -> Contest:
    def f(z, W, x):
        return torch.tanh(z @ W + x)

    z0 = torch.zeros(rows, size, dtype=torch.float64)
    forward = {"anderson_acc": {}, "broyden1": {"alpha": -1.0}, "linearmixing": {"alpha": -1.0}}
    backward = {"bicgstab": {"posdef": True}, "broyden1": {"alpha": -1.0}}

    def peer(method, later, *params):
        options = {"method": method, "bck_options": {"method": later, **backward[later]}}
        return xitorch.optimize.equilibrium(f, z0, params, **options, **forward[method])

    peers = {f"{a}, then {b}": partial(peer, a, b) for a in forward for b in backward}
    inputs = [_randn(size, size) / (2 * math.sqrt(size)), _randn(rows, size)]
    return inputs, lambda *params: optimize.equilibrium(f, z0, params), peers, _iterated(f, z0, 80)


def _tridiagonal(base: type, diagonal: Tensor):
    class Tridiagonal(base):
        def __init__(self):
            super().__init__((len(diagonal),) * 2, is_hermitian=True, dtype=diagonal.dtype)
            self.diagonal = diagonal

        def _mv(self, x):
            return self.diagonal * x - F.pad(x[..., 1:], (0, 1)) - F.pad(x[..., :-1], (1, 0))

        def _getparamnames(self, prefix=""):
            return [prefix + "diagonal"]

    return Tridiagonal()


def _eigenpairs(size: int = 2000, count: int = 4) -> Contest:
    def solver(symeig, base, **options):
        def solve(diagonal):
            values, vectors = symeig(_tridiagonal(base, diagonal), count, **options)
            return torch.cat([values[None], vectors**2])

        return solve

    def dense(A, count):
        # The lowest states vanish long before the 200th entry.
        values, vectors = torch.linalg.eigh(A.fullmatrix()[:200, :200])
        return values[:count], F.pad(vectors[:, :count], (0, 0, 0, size - 200))

    peer = partial(solver, xitorch.linalg.lsymeig, xitorch.LinearOperator)
    return (
        [2 + 0.1 * torch.arange(size, dtype=torch.float64)],
        solver(linalg.lsymeig, linalg.LinearOperator),
        {method: peer(method=method) for method in ("exacteig", "davidson")},
        solver(dense, linalg.LinearOperator),
    )


WORKLOADS = [
    ("solver: root, 2×3", _small_root),
    ("solver: odd root, 3×5", partial(_small_root, 3, 5)),
    ("solver: equilibrium, 64×256", _equilibrium),
    ("solver: odd equilibrium, 57×301", partial(_equilibrium, 57, 301)),
    ("solver: 4 eigenpairs of 2,000", _eigenpairs),
]


def contest(name: str, build: Callable[[], Contest]) -> list[str]:
    torch.manual_seed(0)
    inputs, ours, peers, exact = build()
    leaves = [tensor.requires_grad_() for tensor in inputs]
    cotangent = torch.randn_like(ours(*leaves))

    def step(solver: Solver) -> tuple[Tensor, ...]:
        output = solver(*leaves)
        return output, *torch.autograd.grad(output, leaves, cotangent)

    def error(results: tuple[Tensor, ...]) -> float:
        pairs = zip(results, truth, strict=True)
        return max(((got - right).norm() / right.norm()).item() for got, right in pairs)

    truth = step(exact)
    # Settings that take seconds are tried once, and only the fastest is timed in earnest.
    trials = {key: _timed(partial(step, peer)) for key, peer in peers.items()}
    fastest = min(seconds for seconds, _ in trials.values())
    close = [key for key, (seconds, _) in trials.items() if seconds <= 1.5 * fastest]
    jobs = {key: partial(step, peers[key]) for key in close}
    times = measure.best_times({"ours": partial(step, ours), **jobs})
    best = min(close, key=times.get)
    our_error, their_error = error(step(ours)), error(trials[best][1])
    if not our_error <= max(their_error, 1e-12):
        raise AssertionError(f"{name}: our error is {our_error:.1e}, xitorch's {their_error:.1e}")
    speedup = ratio(times[best] / times["ours"])
    timings = map(milliseconds, (times["ours"], times[best]))
    return [name, *timings, best, speedup, f"{our_error:.0e}", f"{their_error:.0e}"]


def _timed(job: measure.Job) -> tuple[float, object]:
    start = time.perf_counter()
    result = job()
    return time.perf_counter() - start, result


def _for_scipy(function: Callable[[Tensor], Tensor]) -> dict[str, Callable]:
    """Return `function` and its exact derivative, on arrays."""
    derivative = partial(torch.autograd.functional.jacobian, function)
    return {
        "fun": lambda x: function(torch.tensor(x)).numpy(),
        "jac": lambda x: derivative(torch.tensor(x)).numpy(),
    }


def _roots_found(factor: int) -> list[str]:
    counts = [0, 0, 0]
    for problem in mgh.SYSTEMS.values():
        f, x0 = problem.residuals, problem.x0(factor)
        found = [optimize.rootfinder(f, x0, return_status=True)[0]]
        for method in ("hybr", "lm"):
            result = scipy.optimize.root(x0=x0.numpy(), method=method, **_for_scipy(f))
            found.append(torch.tensor(result.x))
        counts = [count + bool(f(x).norm() < 1e-6) for count, x in zip(counts, found, strict=True)]
    return [f"roots, from {factor} x₀", str(len(mgh.SYSTEMS)), *map(str, counts)]


def _minima_found() -> list[str]:
    counts = [0, 0, 0]
    for problem in mgh.SUMS_OF_SQUARES.values():
        f, x0 = problem.squares, problem.x0()
        found = [optimize.minimize(f, x0, return_status=True)[0]]
        for method in ("BFGS", "L-BFGS-B"):
            result = scipy.optimize.minimize(x0=x0.numpy(), method=method, **_for_scipy(f))
            found.append(torch.tensor(result.x))
        for index, x in enumerate(found):
            counts[index] += any(abs(f(x) - low) <= 1e-8 + 1e-5 * low for low in problem.minima)
    return ["minima, from x₀", str(len(mgh.SUMS_OF_SQUARES)), *map(str, counts)]


def _against_scipy(name: str, ours: Solver, theirs: Solver) -> list[str]:
    times = measure.best_times({"ours": ours, "SciPy": theirs}, rounds=3)
    difference = (ours() - theirs()).abs().max() / theirs().abs().max()
    speed = ratio(times["SciPy"] / times["ours"])
    return [name, *map(milliseconds, times.values()), speed, f"{difference:.0e}"]


def _decays() -> list[str]:
    t, truth = torch.linspace(0, 5, 50).double(), 0.5 + torch.rand(1000, 3).double()
    start, times = torch.ones(3).double(), t.numpy()
    seen = truth[:, :1] * (-truth[:, 1:2] * t).exp() + truth[:, 2:] + 0.02 * _randn(1000, 50)

    def fit(row: Tensor) -> Tensor:
        return optimize.least_squares(lambda y: y[0] * (-y[1] * t).exp() + y[2] - row, start)

    def by_scipy(row: np.ndarray) -> np.ndarray:
        return scipy.optimize.least_squares(
            lambda y: y[0] * np.exp(-y[1] * times) + y[2] - row, np.ones(3)
        ).x

    jobs = (
        partial(torch.func.vmap(fit), seen),
        lambda: torch.tensor(np.array([*map(by_scipy, seen.numpy())])),
    )
    return _against_scipy("1,000 fits of a decay, values only", *jobs)


def _poisson(side: int) -> list[str]:
    line = scipy.sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (side, side))
    matrix = scipy.sparse.kronsum(line, line, "coo")
    indices, b = torch.tensor(np.array(matrix.coords)), _randn(side**2)

    def ours() -> Tensor:
        values = torch.tensor(matrix.data, requires_grad=True)
        x = linalg.solve(
            linalg.LinearOperator.sparse(indices, values, matrix.shape), b, method="direct"
        )
        return torch.autograd.grad(x @ x, values)[0]

    def by_hand() -> Tensor:
        factors = scipy.sparse.linalg.splu(matrix.tocsc())
        x = factors.solve(b.numpy())
        return torch.tensor(-factors.solve(2 * x, "T")[matrix.row] * x[matrix.col])

    return _against_scipy(f"Poisson on {side}², direct, with its gradient", ours, by_hand)


_AGAINST_SCIPY = {
    "solver: fits": _decays,
    "solver: direct, 128": partial(_poisson, 128),
    "solver: direct, 64": partial(_poisson, 64),
}


@nthgrad.backend("portable")  # `small.py` has the compiled solvers.
def run(selected: Callable[[str], bool]) -> None:
    with warnings.catch_warnings(action="ignore"):  # The peers' own.
        print_table(
            "Solvers with their gradient, in float64: xitorch's time over ours",
            [
                "workload",
                "ours, ms",
                "xitorch, ms",
                "its setting",
                "ratio",
                "our error",
                "its error",
            ],
            [contest(*workload) for workload in WORKLOADS if selected(workload[0])],
        )
        if selected("solver: test problems"):
            print_table(
                "Moré–Garbow–Hillstrom problems solved with default options",
                ["task", "problems", "ours", "SciPy hybr or BFGS", "SciPy lm or L-BFGS-B"],
                [*map(_roots_found, (1, 10, 100)), _minima_found()],
            )
        rows = [peers() for name, peers in _AGAINST_SCIPY.items() if selected(name)]
        print_table(
            "Against SciPy", ["workload", "ours, ms", "SciPy, ms", "ratio", "difference"], rows
        )
