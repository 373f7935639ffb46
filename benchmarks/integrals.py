"""ODE solutions and integrals, with their gradients, beside xitorch, torchdiffeq and SciPy."""

import math
from collections.abc import Callable
from functools import partial

import scipy.integrate
import scipy.sparse
import torch
import torchdiffeq
import xitorch.integrate
from torch import Tensor

import nthgrad
from benchmarks.measure import best_times, milliseconds, print_table, ratio
from benchmarks.solvers import Contest, contest
from nthgrad import integrate

_RTOL = 1e-5
_COLUMNS = [
    "Workload",
    "ms",
    "Peer, ms",
    "Fastest peer",
    "Ratio",
    "Our error",
    "Its error",
]
_tensor = partial(torch.tensor, dtype=torch.float64)


def _predator_and_prey(t, y, rates):
    prey, predators = y[..., 0], y[..., 1]
    a, b, c, d = rates
    return torch.stack([prey * (a - b * predators), predators * (d * prey - c)], -1)


def _network(t, y, first, second, activation=torch.tanh):
    return activation(y @ first) @ second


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


def _network_inputs(batch: int = 64, size: int = 8, width: int = 64) -> list[Tensor]:
    y0, first, second = map(torch.randn, ((batch, size), (size, width), (width, size)))
    return [y0, first / math.sqrt(size), 2 * second / math.sqrt(width)]


def _neural() -> Contest:
    return _ode(_network, 2.0, 5, *(tensor.double() for tensor in _network_inputs()))


def _training(activation: Callable[[Tensor], Tensor], adjoint: bool, *sizes: int) -> Contest:
    """In float32, with the same tolerances and the same norm on both sides."""
    field, ts = partial(_network, activation=activation), torch.linspace(0, 2, 5)
    tolerances = {"rtol": _RTOL, "atol": _RTOL / 100}
    options = {"adjoint": True} if adjoint else {"derivatives": "steps"}

    def ours(y0, *params):
        return integrate.solve_ivp(field, ts, y0, params, norm="rms", **tolerances, **options)

    def peer(y0, *params):
        solve = (
            partial(torchdiffeq.odeint_adjoint, adjoint_params=params)
            if adjoint
            else torchdiffeq.odeint
        )
        return solve(lambda t, y: field(t, y, *params), y0, ts, **tolerances)

    def exact(*inputs):
        y0, *params = (tensor.double() for tensor in inputs)
        fine = {"method": "rk4", "options": {"step_size": 2**-11}}
        return torchdiffeq.odeint(
            lambda t, y: field(t, y, *params), y0, ts.double(), **fine
        ).float()

    return _network_inputs(*sizes), ours, {"odeint_adjoint" if adjoint else "odeint": peer}, exact


def _robertson(stack, t, y, rates):
    slow, fast, back = rates[0] * y[0], rates[1] * y[1] * y[1], rates[2] * y[1] * y[2]
    return stack([back - slow, slow - back - fast, fast])


def _stiff(name: str, count: int | None) -> list[str]:
    """Values only. SciPy solves at most 50 of a batch, and its time is scaled up."""
    torch.manual_seed(0)
    rates = _tensor([0.04, 3e7, 1e4]) * (0.5 + torch.rand(count, 3) if count else torch.ones(1, 3))
    y0, sample, tolerances = _tensor([1, 0, 0]), rates[:50].tolist(), {"rtol": 1e-6, "atol": 1e-8}

    def one(rates):
        field = partial(_robertson, torch.stack)
        return integrate.solve_ivp(field, [0, 1e5], y0, (rates,), method="stiff", **tolerances)[1]

    def ours():
        return torch.func.vmap(one)(rates) if count else one(rates[0])[None]

    def peer(**tolerances):
        solve = partial(scipy.integrate.solve_ivp, partial(_robertson, list), [0, 1e5], y0.tolist())
        return _tensor([solve("Radau", args=(k,), **tolerances).y[:, -1].tolist() for k in sample])

    truth = peer(rtol=1e-11, atol=1e-16)
    errors = [(y[: len(sample)] / truth - 1).abs().max() for y in (ours(), peer(**tolerances))]
    times = best_times({"ours": ours, "peer": partial(peer, **tolerances)})
    mine, theirs = times["ours"], times["peer"] * len(rates) / len(sample)
    timings = map(milliseconds, (mine, theirs))
    return [name, *timings, "Radau", ratio(theirs / mine), *(f"{e:.0e}" for e in errors)]


def _own_times(name: str) -> list[str]:
    """Twenty subjects with ten samples each, of a drug that is absorbed and then cleared."""
    torch.manual_seed(0)
    rates = (_tensor([1.2, 0.25]) * (0.7 + 0.6 * torch.rand(20, 2))).requires_grad_()
    own = 12 * torch.nn.functional.pad(torch.rand(20, 10).double().sort().values, (1, 0))

    def change(t, amounts, rates):
        absorbed, cleared = rates * amounts
        return torch.stack([-absorbed, absorbed - cleared])

    def job(ts, axis, has_gradient):
        def one(ts, rates):
            return integrate.solve_ivp(change, ts, _tensor([100, 0]), (rates,))

        with torch.set_grad_enabled(has_gradient):
            found = torch.func.vmap(one, (axis, 0))(ts, rates)
        return torch.autograd.grad(found.sum(), rates) if has_gradient else found

    shared, row = torch.linspace(0, 12, 11).double(), [name]
    for has_gradient in (False, True):
        jobs = {"own": (own, 0), "shared": (shared, None)}
        times = best_times({key: partial(job, *given, has_gradient) for key, given in jobs.items()})
        row += [milliseconds(times["own"]), ratio(times["own"] / times["shared"])]
    return row


def _diffusion(name: str, cells: int) -> list[str]:
    """Values only. SciPy is given the exact sparse Jacobian."""
    y0 = ((torch.linspace(0, 1, cells) - 0.5).abs() < 0.2).double()
    matrix = cells**2 * scipy.sparse.diags([1.0, -2, 1], [-1, 0, 1], (cells, cells), "csc")

    def heat(t, u):
        return cells**2 * torch.nn.functional.pad(u, (1, 1)).diff(n=2)

    def ours():
        return integrate.solve_ivp(heat, [0, 0.1], y0, method="stiff", rtol=1e-6, atol=1e-9)[1]

    def peer(rtol=1e-6):
        options = {"method": "Radau", "t_eval": [0.1], "jac": matrix, "rtol": rtol, "atol": 1e-9}
        found = scipy.integrate.solve_ivp(lambda t, u: matrix @ u, [0, 0.1], y0.numpy(), **options)
        return torch.from_numpy(found.y[:, -1])

    truth, times = peer(1e-10), best_times({"ours": ours, "peer": peer})
    errors = (f"{(y / truth - 1).abs().max():.0e}" for y in (ours(), peer()))
    timings = map(milliseconds, times.values())
    return [name, *timings, "Radau", ratio(times["peer"] / times["ours"]), *errors]


def _integral() -> Contest:
    def f(x, k):
        return torch.exp(-x) * torch.cos(k * x)

    def exact(k):
        return (1 + math.exp(-3) * (k * torch.sin(3 * k) - torch.cos(3 * k))) / (1 + k * k)

    ends = _tensor(0.0), _tensor(3.0)
    peers = {"xitorch": lambda k: xitorch.integrate.quad(f, *ends, [k])}
    return [_tensor([1.0, 2.0, 4.0, 8.0])], lambda k: integrate.quad(f, *ends, [k]), peers, exact


WORKLOADS = [
    ("ode: Lotka–Volterra to 10, 20 outputs", _lotka_volterra),
    (
        "ode: other rates, to 13, 37 outputs",
        partial(_lotka_volterra, 13.0, 37, (10.0, 5.0), (1.1, 0.4, 0.4, 0.1)),
    ),
    ("ode: 9 populations as one state", partial(_populations, 9)),
    ("ode: 100 populations, ours by vmap", partial(_mapped_populations, 100)),
    ("ode: 100 populations as one state", partial(_populations, 100)),
    ("ode: network 8-64-8, batch 64", _neural),
    *(
        (
            f"ode: training {activation.__name__}, {'adjoint' if adjoint else 'steps'}{label}",
            partial(_training, activation, adjoint, *sizes),
        )
        for label, sizes in (("", ()), (", 5-47-5, batch 91", (91, 5, 47)))
        for adjoint in (False, True)
        for activation in (torch.tanh, torch.relu)
    ),
    ("integral: 4 damped cosines", _integral),
]
STIFF = [("ode: Robertson to 1e5", None), ("ode: 1,000 Robertsons, ours by vmap", 1000)]


@nthgrad.backend("portable")  # `small.py` has the compiled solvers.
def run(wanted: Callable[[str], bool]) -> None:
    print_table(
        "Integrators with their gradients",
        _COLUMNS,
        [contest(*workload) for workload in WORKLOADS if wanted(workload[0])],
    )
    rows = [_stiff(*row) for row in STIFF if wanted(row[0])]
    rows += [
        _diffusion(name, n) for n in (200, 2000) if wanted(name := f"ode: diffusion, {n} cells")
    ]
    print_table("Stiff solutions beside SciPy", _COLUMNS, rows)
    print_table(
        "Entries of a vmap with their own times, and their cost over that of shared times",
        ["Workload", "Values, ms", "Cost", "With the gradient, ms", "Cost"],
        [_own_times(name) for name in ["ode: 20 subjects"] if wanted(name)],
    )
