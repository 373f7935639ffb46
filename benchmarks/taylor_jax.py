"""Taylor mode's workloads in jitted JAX: by nesting, by `jet`, and by folx if installed."""

import functools
import importlib.util
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import jet
from torch import Tensor, nn

from benchmarks.measure import Job
from benchmarks.taylor import Sine, Wavefunction, Workload

Function = Callable[[Any], Any]  # Of one point.


def _gelu(x: Any) -> Any:
    return x * (1 + jax.lax.erf(x * 0.5**0.5)) / 2


_ACTIVATIONS = {
    nn.Tanh: jnp.tanh,
    nn.SiLU: lambda x: x * jax.lax.logistic(x),
    nn.GELU: _gelu,
    Sine: jnp.sin,
}


def _forward(model: nn.Module, weights: dict[str, Any], x: Any) -> Any:
    def linear(name: str, x: Any) -> Any:
        return x @ weights[name + "weight"].T + weights[name + "bias"]

    def norm(name: str, x: Any) -> Any:
        x = x - x.mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5)
        return x * weights[name + "weight"] + weights[name + "bias"]

    if not isinstance(model, Wavefunction):
        for name, layer in [*model.named_children()][:-1]:
            x = (
                linear(f"{name}.", x)
                if isinstance(layer, nn.Linear)
                else _ACTIVATIONS[type(layer)](x)
            )
        return x[0]
    x = linear("embed.", x.reshape(-1, 3))
    for at in "layers.0.", "layers.1.":
        q, k, v = (
            linear(at + "self_attn.in_proj_", x).reshape(len(x), 3, 4, -1).transpose(1, 2, 0, 3)
        )
        mixed = jax.nn.softmax(q @ k.mT / q.shape[-1] ** 0.5) @ v
        mixed = linear(at + "self_attn.out_proj.", mixed.transpose(1, 0, 2).reshape(x.shape))
        x = norm(at + "norm1.", x + mixed)
        x = norm(at + "norm2.", x + linear(at + "linear2.", _gelu(linear(at + "linear1.", x))))
    return jnp.linalg.slogdet(linear("orbitals.", x) + 4 * jnp.eye(len(x)))[1]


def _along(f: Function, direction: Any) -> Function:
    return lambda x: jax.jvp(f, (x,), (direction,))[1]


def _by_hessian(f: Function) -> Function:
    return lambda x: jnp.trace(jax.jacfwd(jax.grad(f))(x))


def _by_jvps(f: Function) -> Function:
    return lambda x: jax.vmap(lambda v: _along(_along(f, v), v)(x))(jnp.eye(len(x))).sum()


def _by_folx(f: Function, sparsity: int = 0) -> Function:
    import folx

    return lambda x: folx.forward_laplacian(f, sparsity)(x).laplacian


def _series(f: Function, x: Any, direction: Any, order: int) -> list[Any]:
    return jet.jet(f, (x,), ([direction, *[jnp.zeros_like(x)] * (order - 1)],))[1]


def _ways(workload: Workload, model: nn.Module) -> dict[str, Callable[[Function], Function]]:
    axes, terms = jnp.eye(workload.shape[1]), [*itertools.chain(*workload.operators)]
    if workload.kind in ("partials", "line"):  # Every term lies along one axis.

        def by_jet(f: Function, x: Any) -> Any:
            orders = {term[0]: len(term) for term in sorted(terms, key=len)}
            series = {axis: _series(f, x, axes[axis], order) for axis, order in orders.items()}
            return sum(series[term[0]][len(term) - 1] for term in terms)

        def nested(f: Function, x: Any) -> Any:
            return sum(functools.reduce(_along, axes[jnp.array(term)], f)(x) for term in terms)

        ways = {"jet": by_jet, "JVPs": nested} if workload.kind == "partials" else {"jet": by_jet}
        return {name: functools.partial(functools.partial, way) for name, way in ways.items()}
    ways = {"Hessian": _by_hessian, "JVPs": _by_jvps}
    if importlib.util.find_spec("folx"):
        ways["folx"] = _by_folx
    if workload.kind == "biharmonic":
        return {name: lambda f, way=way: way(way(f)) for name, way in ways.items()}
    if not isinstance(model, Wavefunction):  # `jet` has no rule for a determinant.
        ways["jet"] = lambda f: lambda x: jax.vmap(lambda v: _series(f, x, v, 2)[1])(axes).sum()
    elif "folx" in ways:
        ways["sparse folx"] = functools.partial(_by_folx, sparsity=6)
    return ways


def jobs(workload: Workload, model: nn.Module, x: Tensor) -> dict[str, tuple[Job, Job]]:
    """Return each way's job for the values, and for a training step."""
    weights = {name: jnp.asarray(w.detach().numpy()) for name, w in model.named_parameters()}
    points = jnp.asarray(x.numpy())

    def job(function: Callable[..., Any]) -> Job:
        jitted = jax.jit(function)
        return lambda: jax.block_until_ready(jitted(weights, points))

    def both(way: Callable[[Function], Function]) -> tuple[Job, Job]:
        def values(weights: dict[str, Any], points: Any) -> Any:
            return jax.vmap(way(functools.partial(_forward, model, weights)))(points)

        return job(values), job(jax.value_and_grad(lambda *given: (values(*given) ** 2).mean()))

    return {name: both(way) for name, way in _ways(workload, model).items()}
