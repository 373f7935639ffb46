"""An integrator's callable `method` gives the value, and nthgrad gives its derivatives."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad import integrate
from nthgrad._core.private import transforms
from nthgrad.compat.xitorch._custom import Method, run

Function = Callable[..., Any]


def quad(
    method: Method, fcn: Function, limits: Sequence[Any], params: Any, options: Mapping[str, Any]
) -> Any:
    ours = integrate.quad(fcn, limits[0], limits[1], params)
    like = _joined(ours)
    low, high = (torch.as_tensor(x, dtype=like.real.dtype, device=like.device) for x in limits)

    def integrand(x: Tensor, *given: Any) -> Tensor:
        return _joined(fcn(x, *given))

    def over_angles(u: Tensor, *given: Any) -> Tensor:
        return integrand(u.tan(), *given) / u.cos() ** 2

    if low.isinf() or high.isinf():
        return _valued(ours, run(method, over_angles, low.atan(), high.atan(), params, **options))
    return _valued(ours, run(method, integrand, low, high, params, **options))


def solve_ivp(
    method: Method, fcn: Function, ts: Tensor, y0: Any, params: Any, options: Mapping[str, Any]
) -> Any:
    def rate(t: Tensor, y: Tensor, *given: Any) -> Tensor:
        return _joined(fcn(t, _parted(y, y0), *given))

    found = run(method, rate, ts, _joined(y0), params, **options)
    if not transforms.derivatives_are_possible():
        return _parted(found, y0)
    ours = integrate.solve_ivp(fcn, ts, y0, params)
    return _valued(ours, _joined(_parted(found, y0)))


def mcquad(
    method: Method,
    functions: Sequence[Function],
    x0: Tensor,
    params: Sequence[Any],
    options: Mapping[str, Any],
) -> Any:
    """The method returns samples and their weights, which follow the density as it changes."""
    (fcn, log_density), (fparams, pparams) = functions, params
    samples, weights = run(method, log_density, x0, pparams, **options)
    logs = torch.stack([log_density(x, *pparams).reshape(()) for x in samples])
    shares = weights * (logs - logs.detach()).exp()
    results = [fcn(x, *fparams) for x in samples]
    terms = [_joined(result) * share for result, share in zip(results, shares, strict=True)]
    return _parted(functools.reduce(torch.add, terms) * weights.sum() / shares.sum(), results[0])


def _joined(value: Any) -> Tensor:
    """xitorch's methods see a tuple as one vector."""
    return value if isinstance(value, Tensor) else torch.cat([part.reshape(-1) for part in value])


def _parted(joined: Tensor, like: Any) -> Any:
    if isinstance(like, Tensor):
        return joined
    parts = zip(joined.split([part.numel() for part in like], -1), like, strict=True)
    return tuple(part.reshape((*joined.shape[:-1], *old.shape)) for part, old in parts)


def _valued(ours: Any, found: Tensor) -> Any:
    """Return `found`, with the structure and the derivatives of `ours`."""
    joined = _joined(ours)
    return _parted(found.reshape(joined.shape) + (joined - joined.detach()), ours)
