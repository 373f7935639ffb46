"""`xitorch.integrate`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad import integrate
from nthgrad._core.private import transforms
from nthgrad.compat.xitorch import _custom_integrals
from nthgrad.compat.xitorch._options import Method, read, runtime_errors, split
from nthgrad.compat.xitorch._sampled import SQuad

__all__ = ["SQuad", "mcquad", "quad", "solve_ivp"]

Options = Mapping[str, Any] | None

_ADAPTIVE, _FIXED = ("rk45", "rk23"), ("rk4", "rk38", "euler")
_TOLERANCES = {"rtol": 1e-5, "atol": 1e-8}
_SAMPLING = {"nsamples": 10_000, "nburnout": 5_000, "step_size": 1.0, "custom_step": None}


@runtime_errors
def quad(
    fcn: Callable[..., Any],
    xl: Tensor | float,
    xu: Tensor | float,
    params: Sequence[Any] = (),
    bck_options: Options = None,
    method: Method = None,
    **fwd_options: Any,
) -> Any:
    """See `nthgrad.integrate.quad`. One rule serves the value and the derivatives."""
    method, fwd_options = split(method, fwd_options)
    if callable(method):
        return _custom_integrals.quad(method, fcn, (xl, xu), params, fwd_options)
    methods, known = ["leggauss"], ["n"]
    _, options = _read("quad", methods, known, method, fwd_options)
    _, backward = _read("quad", methods, known, None, bck_options)
    n = options.get("n", 100)
    return _as_tuple(integrate.quad(fcn, xl, xu, params, n=max(n, backward.get("n", n))))


@runtime_errors
def solve_ivp(
    fcn: Callable[..., Any],
    ts: Tensor,
    y0: Any,
    params: Sequence[Any] = (),
    bck_options: Options = None,
    method: Method = None,
    **fwd_options: Any,
) -> Any:
    """See `nthgrad.integrate.solve_ivp`."""
    method, fwd_options = split(method, fwd_options)
    if callable(method):
        return _custom_integrals.solve_ivp(method, fcn, ts, y0, params, fwd_options)
    methods = [*_ADAPTIVE, *_FIXED]
    name, options = _read("solve_ivp", methods, _TOLERANCES, method, fwd_options)
    other, backward = _read("solve_ivp", methods, _TOLERANCES, None, bck_options)
    if name in _FIXED:
        return _as_tuple(integrate.solve_ivp(fcn, ts, y0, params, method=name))
    leaves = [t for t in transforms.flatten(y0)[0] if isinstance(t, Tensor)]
    is_single = any(leaf.dtype in (torch.float32, torch.complex64) for leaf in leaves)
    finest = torch.finfo(torch.float32 if is_single else torch.float64).eps
    options = _TOLERANCES | options
    for given in (options, backward):
        if isinstance(given.get("rtol"), float) and 0 < given["rtol"] < finest:
            given["rtol"] = finest
    backward["method"] = other if other in _ADAPTIVE else None
    return _as_tuple(
        integrate.solve_ivp(
            fcn, ts, y0, params, method=name, derivative_options=backward, **options
        )
    )


@runtime_errors
def mcquad(
    ffcn: Callable[..., Any],
    log_pfcn: Callable[..., Tensor],
    x0: Tensor,
    fparams: Sequence[Any] = (),
    pparams: Sequence[Any] = (),
    bck_options: Options = None,
    method: Method = None,
    **fwd_options: Any,
) -> Any:
    """See `nthgrad.integrate.mcquad`. As in xitorch, there is one chain."""
    method, fwd_options = split(method, fwd_options)
    if callable(method):
        functions = ffcn, log_pfcn
        return _custom_integrals.mcquad(method, functions, x0, (fparams, pparams), fwd_options)
    methods = ["mh", "mhcustom"]
    name, options = _read("mcquad", methods, _SAMPLING, method, fwd_options)
    _read("mcquad", methods, _SAMPLING, None, bck_options)  # Derivatives reuse the samples.
    options = _SAMPLING | options
    if name != "mhcustom":
        sampler = {"step": options["step_size"]}
    elif callable(options["custom_step"]):
        sampler = {"transition": options["custom_step"]}
    else:
        raise RuntimeError(
            f"mcquad: method 'mhcustom' needs a callable custom_step, got {options['custom_step']}."
        )
    counts = {"samples": options["nsamples"], "burn_in": options["nburnout"], "chains": 1}
    return _as_tuple(integrate.mcquad(ffcn, log_pfcn, x0, fparams, pparams, **counts, **sampler))


def _read(
    caller: str, methods: Collection[str], known: Collection[str], method: Method, given: Options
) -> tuple[str | None, dict[str, Any]]:
    method, options = split(method, given)
    if callable(method):  # In `bck_options`, where it is not called.
        return None, {}
    for name in options.keys() - known:
        raise TypeError(f"{caller}: xitorch has no option {name!r}. It has {', '.join(known)}.")
    return read(caller, {name: name for name in methods}, method, None)[0], options


def _as_tuple(result: Any) -> Any:
    return result if isinstance(result, Tensor) else tuple(result)
