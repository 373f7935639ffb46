"""ODE solutions and integrals, with their gradients, beside xitorch and torchdiffeq."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torchdiffeq
import xitorch.integrate
from torch import Tensor

from benchmarks.measure import print_table
from benchmarks.solvers import Contest, contest
from nthgrad import integrate

_RTOL = 1e-5
_tensor = partial(torch.tensor, dtype=torch.float64)


def _predator_and_prey(t, y, rates):
    prey, predators = y[..., 0], y[..., 1]
    a, b, c, d = rates
    return torch.stack([prey * (a - b * predators), predators * (d * prey - c)], -1)


def _network(t, y, first, second):
    return torch.tanh(y @ first) @ second


def _ode(field: Callable[..., Tensor], end: float, outputs: int, *inputs: Tensor) -> Contest:
    ts = torch.linspace(0, end, outputs, dtype=torch.float64)

    def odeint(solve, y0, *params, **options):
        return solve(lambda t, y: field(t, y, *params), y0, ts, **{"rtol": _RTOL, **options})

    def adjoint(y0, *params, **options):
        return odeint(torchdiffeq.odeint_adjoint, y0, *params, adjoint_params=params, **options)

    def in_xitorch(y0, *params):
        return xitorch.integrate.solve_ivp(field, ts, y0, params, rtol=_RTOL)

    direct = partial(odeint, torchdiffeq.odeint)
    peers = {
        "xitorch": in_xitorch,
        "torchdiffeq": direct,
        "torchdiffeq, dopri8": partial(direct, method="dopri8"),
        "torchdiffeq, adjoint": adjoint,
        "torchdiffeq, seminorm adjoint": partial(adjoint, adjoint_options={"norm": "seminorm"}),
    }
    return (
        list(inputs),
        lambda y0, *params: integrate.solve_ivp(field, ts, y0, params, rtol=_RTOL),
        peers,
        partial(direct, rtol=1e-11, atol=1e-12),
    )


def _lotka_volterra(end=10.0, outputs=20, y0=(1.0, 1.0), rates=(1.5, 1.0, 3.0, 1.0)) -> Contest:
    return _ode(_predator_and_prey, end, outputs, _tensor(y0), _tensor(rates))


def _populations(count: int) -> Contest:
    return _lotka_volterra(y0=(1 + torch.rand(count, 2)).tolist())


def _mapped_populations(count: int) -> Contest:
    inputs, ours, peers, exact = _populations(count)
    return inputs, torch.func.vmap(ours, (0, None), 1), peers, exact


def _neural() -> Contest:
    y0, first, second = (torch.randn(shape).double() for shape in ((64, 8), (8, 64), (64, 8)))
    return _ode(_network, 2.0, 5, y0, first / math.sqrt(8), second / 4)


def _integral() -> Contest:
    def f(x, k):
        return torch.exp(-x) * torch.cos(k * x)

    def exact(k):
        return (1 + math.exp(-3) * (k * torch.sin(3 * k) - torch.cos(3 * k))) / (1 + k * k)

    ends = _tensor(0.0), _tensor(3.0)
    peers = {"xitorch": lambda k: xitorch.integrate.quad(f, *ends, [k])}
    return [_tensor([1.0, 2.0, 4.0, 8.0])], lambda k: integrate.quad(f, *ends, [k]), peers, exact


WORKLOADS = [
    ("ode: Lotka–Volterra to 10, 20 outputs", _lotka_volterra, 1.5),
    (
        "ode: other rates, to 13, 37 outputs",
        partial(_lotka_volterra, 13.0, 37, (10.0, 5.0), (1.1, 0.4, 0.4, 0.1)),
        1.5,
    ),
    ("ode: 9 populations as one state", partial(_populations, 9), 1.5),
    ("ode: 100 populations, ours by vmap", partial(_mapped_populations, 100), None),
    ("ode: 100 populations as one state", partial(_populations, 100), None),
    ("ode: network 8-64-8, batch 64", _neural, None),
    ("integral: 4 damped cosines", _integral, None),
]


def run(wanted: Callable[[str], bool]) -> None:
    print_table(
        "Integrators with their gradients, float64",
        ["Workload", "ms", "Peer, ms", "Fastest peer", "Ratio (target)", "Our error", "Its error"],
        [contest(*workload) for workload in WORKLOADS if wanted(workload[0])],
    )
