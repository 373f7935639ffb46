"""Elliptic integrals on real float64 points, beside SciPy."""

import math
from collections.abc import Callable

import mpmath
import torch
from scipy import special as scipy_special
from torch import Tensor

from benchmarks.measure import best_times, milliseconds, print_table, ratio
from nthgrad import special

_CHECKED_POINTS = 2000
_CARLSON, _QUARTER, _TURNS, _UNIT = (0.0, 10.0), (0.0, math.pi / 2), (-10.0, 10.0), (0.0, 1.0)
# The function, the points, and the range that each argument is uniform in.
WORKLOADS = {
    "elliptic RF": ("elliprf", 10**6, [_CARLSON] * 3),
    "elliptic RD": ("elliprd", 10**6, [_CARLSON] * 3),
    "elliptic RJ": ("elliprj", 10**6, [_CARLSON] * 4),
    "elliptic E(φ, m)": ("ellipeinc", 10**6, [_QUARTER, _UNIT]),
    "elliptic RF, odd size": ("elliprf", 333_337, [_CARLSON] * 3),
    "elliptic RJ, odd size, p of either sign": ("elliprj", 333_337, [*[_CARLSON] * 3, _TURNS]),
    "elliptic E(φ, m), odd size, several turns": ("ellipeinc", 333_337, [_TURNS, _UNIT]),
}
_EXACT = {
    "elliprf": mpmath.elliprf,
    "elliprd": mpmath.elliprd,
    "elliprj": mpmath.elliprj,
    "ellipeinc": mpmath.ellipe,
}


def _errors(function: str, inputs: list[Tensor], *results: list[float]) -> list[str]:
    """Return each result's mean and worst relative error, in units of 2⁻⁵², where p > 0."""
    points = zip(*(tensor[:_CHECKED_POINTS].tolist() for tensor in inputs), strict=True)
    with mpmath.workdps(25):
        exact = {k: _EXACT[function](*point) for k, point in enumerate(points) if point[-1] > 0}
        errors = [[float(abs(r[k] / v - 1)) * 2**52 for k, v in exact.items()] for r in results]
    return [f"{sum(each) / len(each):.2f} / {max(each):.1f}" for each in errors]


def _measure(name: str) -> list[str]:
    function, points, ranges = WORKLOADS[name]
    ours, theirs = getattr(special, function), getattr(scipy_special, function)
    torch.manual_seed(0)
    inputs = [torch.empty(points, dtype=torch.float64).uniform_(*bounds) for bounds in ranges]
    arrays = [tensor.numpy() for tensor in inputs]
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output, expected = ours(*leaves), torch.from_numpy(theirs(*arrays))
    torch.testing.assert_close(output, expected, rtol=1e-10, atol=1e-10)
    jobs = {
        "ours": lambda: ours(*inputs),
        "theirs": lambda: theirs(*arrays),
        "gradient": lambda: torch.autograd.grad(output, leaves, expected, retain_graph=True),
    }
    mine, other, gradient = best_times(jobs, rounds=3).values()
    results = (result[:_CHECKED_POINTS].tolist() for result in (output, expected))
    return [
        name.removeprefix("elliptic "),
        milliseconds(mine),
        ratio(other / mine),
        ratio(gradient / mine),
        *_errors(function, inputs, *results),
    ]


def run(wanted: Callable[[str], bool]) -> None:
    print_table(
        "Elliptic integrals: our milliseconds, times faster than SciPy, "
        "and mean / worst error in units of 2⁻⁵²",
        ["Workload", "values", "×", "all gradients over values", "our error", "SciPy's error"],
        [_measure(name) for name in WORKLOADS if wanted(name)],
    )
