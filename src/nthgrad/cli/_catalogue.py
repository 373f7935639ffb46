"""The library's own operators, as cases. A new operator adds one entry."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import nthgrad
from nthgrad import copula, integrate, interpolate, linalg, optimize, special
from nthgrad._core.arguments import HALF_DTYPES
from nthgrad.check import Case
from nthgrad.check._calling import randomness

Builder = Callable[[], tuple[Any, ...]]  # Returns the operator, then its arguments.


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float64)


def _uniform(low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float64).uniform_(low, high)


def _image() -> Tensor:
    return _normal(2, 3, 5, 6)


def _grid() -> Tensor:
    return _uniform(-1.2, 1.2, 2, 3, 4, 2)


def _theta() -> Tensor:
    return torch.eye(2, 3) + 0.2 * _normal(2, 2, 3)


def _small() -> Tensor:
    """Return parameters whose solution lies a few Newton steps from zero."""
    return _uniform(0.2, 0.5, 3)


def _spread_matrix() -> Tensor:
    """Return a matrix whose eigenvalues and singular values lie near 1, 2 and 3."""
    return torch.arange(1.0, 4.0).diag() + _uniform(-0.1, 0.1, 3, 3)


def _symmetric(operator: Callable[..., Any], **options: Any) -> Callable[[Tensor], Any]:
    return lambda matrix: operator((matrix + matrix.mT) / 2, **options)


def _from_zero(solver: Callable[..., Any], fcn: Callable[..., Tensor]) -> Callable[[Tensor], Any]:
    return lambda a: solver(fcn, torch.zeros_like(a), (a,))


def _knots() -> Tensor:
    return torch.arange(3.0) + _uniform(-0.1, 0.1, 3)


def _elliptic(name: str, count: int) -> Builder:
    return lambda: (getattr(special, name), *_uniform(0.2, 0.8, count, 2))


def _generator(build: Callable[[], torch.nn.Module]) -> Builder:
    return lambda: (build().requires_grad_(False), _uniform(0.05, 0.3, 3))


def _time_to_fall(y0: Tensor) -> Tensor:
    event: integrate.Event = integrate.solve_event(
        lambda t, y: -y * y, 0, y0, lambda t, y: y[0] - 0.7, t_max=1
    )
    return event.t


def _monte_carlo(k: Tensor) -> Any:
    """Differences cannot see a density's derivatives, so this one is fixed."""
    options: dict[str, Any] = {"samples": 8, "chains": 4, "burn_in": 0}
    options["generator"] = torch.Generator().manual_seed(0)  # The same draws on every device.
    return integrate.mcquad(lambda x: (k * x).cos(), lambda x: -x * x, k.new_zeros(()), **options)


def _turned(image: Tensor, change: Tensor) -> Tensor:
    affine = torch.eye(3, dtype=change.dtype, device=change.device)
    target = affine + torch.cat([change, 0 * change[:1]]) / 10
    return nthgrad.resample(image, affine, target, mode="bspline2").volume


def _clayton(t: Tensor) -> Tensor:
    return 1 / (1 + t)


def _speech_loss(mel: Tensor, gate: Tensor) -> tuple[Tensor, ...]:
    loss = nthgrad.nn.Tacotron2Loss()
    return tuple(loss((mel, 2 * mel, gate), (mel.flip(-1), gate.sigmoid()), [3, 2]))


# Each one's number of arguments.
_ELLIPTIC = {
    **{"elliprc": 2, "elliprd": 3, "elliprf": 3, "elliprg": 3, "elliprj": 4},
    **{"ellipk": 1, "ellipe": 1, "ellipd": 1, "ellippi": 2},
    **{"ellipkinc": 2, "ellipeinc": 2, "ellipdinc": 2, "ellippiinc": 3},
}

_KERNELS: dict[str, Builder] = {
    "grid_sample": lambda: (nthgrad.grid_sample, _image(), _grid()),
    "grid_sample_jet": lambda: (
        partial(nthgrad.grid_sample_jet, mode="bicubic", padding_mode="reflection"),
        _normal(2, 2, 6),
        _uniform(-1.2, 1.2, 2, 5, 1),
    ),
    "grid_splat": lambda: (nthgrad.grid_splat, _normal(2, 3, 3, 4), _grid(), (5, 6)),
    "affine_grid": lambda: (nthgrad.affine_grid, _theta(), (4, 5)),
    "warp_affine": lambda: (nthgrad.warp_affine, _image(), _theta()),
    "warp_flow": lambda: (nthgrad.warp_flow, _normal(2, 2, 7), _normal(2, 1, 7)),
    "ms_deform_attn": lambda: (
        nthgrad.ms_deform_attn,
        _normal(1, 16, 2, 4),
        [(3, 4), (2, 2)],
        _uniform(-0.1, 1.1, 1, 3, 2, 2, 2, 2),
        _uniform(0, 1, 1, 3, 2, 2, 2),
    ),
    "deform_conv2d": lambda: (
        nthgrad.deform_conv2d,
        _normal(1, 2, 3, 3),
        _normal(1, 8, 2, 2),
        _normal(2, 2, 2, 2),
    ),
    "deform_conv3d": lambda: (
        nthgrad.deform_conv3d,
        _normal(1, 1, 2, 2, 2),
        _normal(1, 3, 2, 2, 2),
        _normal(2, 1, 1, 1, 1),
    ),
    "resize": lambda: (nthgrad.resize, _image(), (3, 7), "bicubic"),
    "spline_coefficients": lambda: (nthgrad.spline_coefficients, _image()),
    "resample": lambda: (_turned, _image(), _normal(2, 3)),
    "upfirdn2d": lambda: (nthgrad.upfirdn2d, _image(), _normal(3, 4), 2, 1, 1),
    "scaled_dot_product_attention": lambda: (
        partial(nthgrad.scaled_dot_product_attention, is_causal=True),
        *_normal(3, 1, 2, 3, 2),
    ),
    "bias_act": lambda: (nthgrad.bias_act, _image(), _normal(3), 1, "swish"),
    "filtered_lrelu": lambda: (
        partial(nthgrad.filtered_lrelu, up=2, down=2, padding=2),
        _normal(1, 2, 4, 4),
        _normal(4),
        _normal(4),
        _normal(2),
    ),
    **{name: _elliptic(name, count) for name, count in _ELLIPTIC.items()},
}

# These have no kernels of their own, and need float32 at least.
_COMPOSED: dict[str, Builder] = {
    "rootfinder": lambda: (_from_zero(optimize.rootfinder, lambda y, a: y**3 + y - a), _small()),
    "equilibrium": lambda: (
        _from_zero(optimize.equilibrium, lambda y, a: torch.tanh(a + y.flip(0) / 2)),
        _normal(3),
    ),
    "least_squares": lambda: (
        _from_zero(optimize.least_squares, lambda y, a: torch.cat([y - a, y * y])),
        _small()[:1],
    ),
    "covariance": lambda: (
        lambda y: optimize.covariance(lambda y: torch.cat([y.exp(), y * y]), y),
        _uniform(0.7, 1.3, 1),
    ),
    "minimize": lambda: (
        _from_zero(optimize.minimize, lambda y, a: (y.cosh() - a * y).sum()),
        _small(),
    ),
    "solve": lambda: (linalg.solve, _spread_matrix(), _normal(3, 2)),
    "symeig": lambda: (_symmetric(linalg.symeig, k=2), _spread_matrix()),
    "svd": lambda: (partial(linalg.svd, k=2), _spread_matrix()),
    "matrix_function": lambda: (_symmetric(linalg.matrix_function, fcn="sqrt"), _spread_matrix()),
    "quad": lambda: (lambda k: integrate.quad(lambda x: torch.cos(k * x), 0, 1), _small()),
    "solve_ivp": lambda: (
        lambda y0: integrate.solve_ivp(lambda t, y: -y * y, [0, 0.02], y0, max_step=0.02),
        _uniform(0.7, 1.3, 2),
    ),
    "solve_dense": lambda: (
        lambda y0: integrate.solve_dense(lambda t, y: -y * y, 0, 0.02, y0, max_step=0.02)(0.013),
        _uniform(0.7, 1.3, 1),
    ),
    "solve_event": lambda: (_time_to_fall, _uniform(0.705, 0.71, 1)),
    "mcquad": lambda: (_monte_carlo, _small()),
    "Interp1D": lambda: (lambda x, y: interpolate.Interp1D(x, y)(0.5), _knots(), _normal(3)),
    "SQuad": lambda: (lambda x, y: integrate.SQuad(x).cumsum(y), _knots(), _normal(3)),
    "Copula": lambda: (copula.Copula(_clayton).log_pdf, _uniform(0.2, 0.8, 1, 2)),
    "PhiInv": lambda: (copula.PhiInv(_clayton), _uniform(0.2, 0.8, 2)),
    "MixExpPhi": _generator(copula.MixExpPhi),
    "DiracPhi": _generator(partial(copula.DiracPhi, 2, [2, 2])),
    "Tacotron2Loss": lambda: (_speech_loss, _normal(2, 2, 3), _normal(2, 3)),
}

# These use kernels that another case compiles, so they run in its process.
_RUNS_WITH = {"grid_splat": "grid_sample", "filtered_lrelu": "upfirdn2d", "bias_act": "upfirdn2d"}


def cases(seed: int) -> dict[str, Case]:
    built = {}
    for name, build in (_KERNELS | _COMPOSED).items():
        randomness.seed_globals(seed)
        operator, *inputs = build()
        built[name] = Case(operator, tuple(inputs), require="all")
    return built


def batches(names: Iterable[str]) -> list[list[str]]:
    grouped: dict[str, list[str]] = {}
    for name in names:
        grouped.setdefault(_RUNS_WITH.get(name, name), []).append(name)
    return list(grouped.values())


def is_its_own_reference(name: str, device: torch.device | None, dtype: torch.dtype) -> bool:
    """Whether `parity` would compare a computation with itself."""
    return name in _COMPOSED and dtype == torch.float64 and (not device or device.type == "cpu")


def why_skipped(name: str, dtype: torch.dtype | None) -> str | None:
    return "It needs float32 at least." if name in _COMPOSED and dtype in HALF_DTYPES else None
