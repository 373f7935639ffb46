"""Taylor mode on training steps, beside nested autograd, and JAX and folx where installed."""

import functools
import importlib.util
import itertools
import os
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

import nthgrad
from benchmarks.measure import best_times, milliseconds, print_table, ratio, require_agreement
from tests.memory import peak_bytes

Operator = dict[tuple[int, ...], float]


class Sine(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.sin()


ACTIVATIONS = {"tanh": nn.Tanh, "SiLU": nn.SiLU, "GELU": nn.GELU, "sine": Sine}


class Wavefunction(nn.Module):
    """log |det| of orbitals that a transformer computes from particles in space."""

    def __init__(self, particles: int, width: int) -> None:
        super().__init__()
        self.embed, self.orbitals = nn.Linear(3, width), nn.Linear(width, particles)
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, "gelu", batch_first=True)
                for _ in range(2)
            )
        )

    def forward(self, x: Tensor) -> Tensor:
        orbitals = self.orbitals(self.layers(self.embed(x.unflatten(1, (-1, 3)))))
        # The shift keeps the determinant from zero, where float32 could not compare results.
        return (orbitals + 4 * torch.eye(orbitals.shape[1], device=x.device)).slogdet()[1]


class Field(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features, self.head = (
            nn.Parameter(torch.randn(1, 16, 64, 64)),
            mlp([16, 64, 1], "tanh"),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.head(nthgrad.grid_sample(self.features, x[None], "bspline3")[0].T)


def mlp(widths: list[int], activation: str) -> nn.Module:
    layers = [(nn.Linear(*pair), ACTIVATIONS[activation]()) for pair in itertools.pairwise(widths)]
    return nn.Sequential(*[*itertools.chain(*layers)][:-1], nn.Flatten(0))


def laplacian(count: int) -> list[Operator]:
    return [{(axis, axis): 1 for axis in range(count)}]


def biharmonic(count: int) -> list[Operator]:
    pairs = itertools.combinations_with_replacement(range(count), 2)
    return [{(a, a, b, b): 1 + (a != b) for a, b in pairs}]


class Workload(NamedTuple):
    kind: str  # "laplacian", "biharmonic", "partials" or "line".
    operators: list[Operator]
    model: Callable[[], nn.Module]
    shape: tuple[int, int]


_FOUR: list[Operator] = [{(0,): 1}, {(1,): 1}, {(1, 1): 1}, {(1, 1, 1, 1): 1}]


def _on_mlp(
    kind: str, operators: list[Operator], widths: list[int], batch: int, activation: str
) -> Workload:
    return Workload(kind, operators, lambda: mlp([*widths, 1], activation), (batch, widths[0]))


_MLPS = {
    "Laplacian in 3D": ("laplacian", laplacian(3), [3, *[128] * 3], 2048),
    "Laplacian in 50D": ("laplacian", laplacian(50), [50, *[128] * 3], 256),
    "u_t, u_x, u_xx, u_xxxx": ("partials", _FOUR, [2, *[64] * 4], 4096),
    "biharmonic in 3D": ("biharmonic", biharmonic(3), [3, *[64] * 4], 1024),
    "order 8": ("line", [{(0,) * 8: 1}], [1, *[64] * 4], 256),
}
WORKLOADS = {
    f"Taylor {name}, {activation}": _on_mlp(*workload, activation)
    for name, workload in _MLPS.items()
    for activation in ACTIVATIONS
} | {
    "Taylor wavefunction": Workload(
        "laplacian", laplacian(24), lambda: Wavefunction(8, 64), (64, 24)
    ),
    "Taylor odd wavefunction": Workload(
        "laplacian", laplacian(15), lambda: Wavefunction(5, 44), (75, 15)
    ),
    "Taylor odd Laplacian in 7D": _on_mlp(
        "laplacian", laplacian(7), [7, 100, 200, 50], 1111, "SiLU"
    ),
    "Taylor odd biharmonic in 2D": _on_mlp(
        "biharmonic", biharmonic(2), [2, *[20] * 8], 3001, "tanh"
    ),
    "Taylor small Laplacian in 2D": _on_mlp("laplacian", laplacian(2), [2, 32, 32], 128, "tanh"),
    "Taylor B-spline field": Workload("laplacian", laplacian(2), Field, (8192, 2)),
    "Taylor MLP beside the field": _on_mlp("laplacian", laplacian(2), [2, 16, 64], 8192, "tanh"),
}


def by_taylor_mode(workload: Workload, model: nn.Module, x: Tensor) -> Tensor:
    if workload.kind == "laplacian":
        return nthgrad.laplacian(model, x).laplacian
    if workload.kind == "line":
        return nthgrad.taylor(model, x, x.new_ones(1), len(*workload.operators[0]))[-1]
    return sum(nthgrad.partials(model, x, *workload.operators))


def by_nesting(workload: Workload, model: nn.Module, x: Tensor) -> Tensor:
    """Each gradient is taken once, and the biharmonic is the Laplacian's Laplacian."""
    is_trained, x = torch.is_grad_enabled(), x.detach().requires_grad_()

    def apply(u: Tensor, operators: list[Operator], is_last: bool) -> Tensor:
        order, gradients, total = max(map(len, itertools.chain(*operators))), {}, 0
        for axes, weight in itertools.chain(*(operator.items() for operator in operators)):
            found = u
            for count, axis in enumerate(axes):
                if axes[:count] not in gradients:
                    goes_on = is_trained or not is_last or count + 1 < order
                    (gradients[axes[:count]],) = torch.autograd.grad(
                        found.sum(), x, None, True, goes_on
                    )
                found = gradients[axes[:count]][:, axis]
            total = total + weight * found
        return total

    with torch.enable_grad(), nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        if workload.kind == "biharmonic":
            return apply(apply(model(x), laplacian(x.shape[1]), False), laplacian(x.shape[1]), True)
        return apply(model(x), workload.operators, True)


def step(derivative: Callable[[], Tensor], model: nn.Module) -> list[Tensor]:
    loss = derivative().square().mean()
    return [loss, *torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)]


def _row(name: str, workload: Workload) -> list[str]:
    torch.manual_seed(0)
    model, x = workload.model(), torch.rand(workload.shape) * 1.8 - 0.9
    ways = {"ours": by_taylor_mode, "nested": by_nesting}
    derivatives = {way: functools.partial(call, workload, model, x) for way, call in ways.items()}
    steps = {way: functools.partial(step, call, model) for way, call in derivatives.items()}
    values = {way: torch.no_grad()(call) for way, call in derivatives.items()}
    require_agreement([expected := values["ours"]()], [values["nested"]()])
    memory = peak_bytes(steps["nested"]) / peak_bytes(steps["ours"])
    if importlib.util.find_spec("jax") and not isinstance(model, Field):
        from benchmarks import taylor_jax

        for way, (value, trained) in taylor_jax.jobs(workload, model, x).items():
            require_agreement([expected], [torch.from_dlpack(value())])
            values[way], steps[way] = value, trained
    cells = [name.removeprefix("Taylor ")]
    for jobs in steps, values:
        times = best_times(jobs, rounds=3)
        ours, nested = times.pop("ours"), times.pop("nested")
        best = min(times, key=times.get, default=None)
        cells += [milliseconds(ours), ratio(nested / ours)]
        cells.append(f"{ratio(times[best] / ours)} ({best})" if best else "")
    return [*cells, ratio(memory)]


def run(is_chosen: Callable[[str], bool]) -> None:
    if hasattr(os, "sched_setaffinity"):  # JAX has a thread for each core that it may use.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: torch.get_num_threads()])
    header = ["Derivative", "Step, ms", "Nested", "JAX", "Values, ms", "Nested", "JAX", "Memory"]
    rows = (_row(name, workload) for name, workload in WORKLOADS.items() if is_chosen(name))
    print_table("Taylor mode: each peer's time and nesting's memory, over ours", header, rows)
