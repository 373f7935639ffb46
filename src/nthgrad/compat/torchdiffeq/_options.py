"""torchdiffeq's methods and options, in the words of `solve_ivp`."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.arguments import check_choice
from nthgrad._core.private import transforms
from nthgrad.integrate._ode.survey import WIDE

# A fixed method must be the same one. An adaptive one need only meet the tolerance.
FIXED = {name: name for name in ("euler", "midpoint", "heun2", "heun3")} | {"rk4": "rk38"}
_ADAPTIVE = {"dopri5": "rk45", "dopri8": "tsit5", "tsit5": "tsit5"}
_ADAPTIVE |= dict.fromkeys(("bosh3", "fehlberg2", "adaptive_heun"), "rk23")
_SCIPY = {"RK45": "rk45", "RK23": "rk23", "DOP853": "tsit5"}
_SCIPY |= dict.fromkeys(("LSODA", "Radau", "BDF"), "stiff")

_FOR_FIXED = ("step_size", "grid_constructor", "interp")
_FOR_ADAPTIVE = ("min_step", "max_step", "max_num_steps", "step_t", "jump_t")
_HINTS = ("first_step", "safety", "ifactor", "dfactor", "dtype")  # They affect only the cost.
_HARMLESS = {"perturb": False, "min_step": 0, "norm": "seminorm"}
_CALLBACKS = [
    f"callback_{when}step{which}"
    for when in ("", "accept_", "reject_")
    for which in ("", "_adjoint")
]


class Failure(AssertionError, RuntimeError):
    """torchdiffeq reports a solve that cannot go on by an assertion."""


def read_options(func: object, method: str, options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Check them, and return those that matter."""
    check_choice("odeint", "method", method, [*_ADAPTIVE, *FIXED, "scipy_solver"])
    known = _FOR_FIXED if method in FIXED else (*_FOR_ADAPTIVE, "solver")
    given = {name: value for name, value in (options or {}).items() if value is not None}
    for name, value in given.items():
        if name not in (*known, *_HINTS) and not (name in _HARMLESS and value == _HARMLESS[name]):
            raise NotImplementedError(
                f"odeint: the option {name}={value!r} is not offered with method {method!r}, "
                f"which takes {', '.join(known)}."
            )
    for name in _CALLBACKS:
        if hasattr(func, name):
            raise NotImplementedError(f"odeint: func has a {name}, but no callbacks are offered.")
    return {name: value for name, value in given.items() if name in known}


def adaptive(
    method: str, options: Mapping[str, Any], rtol: Any, atol: Any, y0: Any
) -> dict[str, Any]:
    """Return the options of `solve_ivp`. In place of a fixed method, its step is the longest."""
    name = _ADAPTIVE.get(method, "rk45")
    if method == "scipy_solver":
        check_choice("odeint", "solver", solver := options.get("solver", "LSODA"), _SCIPY)
        name = _SCIPY[solver]
    leaves = [t for t in transforms.flatten(y0)[0] if isinstance(t, Tensor)]
    is_single = any(leaf.dtype in (torch.float32, torch.complex64) for leaf in leaves)
    finest = torch.finfo(torch.float32 if is_single else torch.float64).eps / 2
    longest = float(options.get("max_step", options.get("step_size", sys.float_info.max)))
    return {
        "method": name,
        "rtol": (rtol := _strictest(rtol)) and max(rtol, finest),
        "atol": _strictest(atol),
        # A small state can afford every safeguard, and the mean error skips some.
        "norm": "rms" if sum(leaf.numel() for leaf in leaves) > WIDE else "max",
        "min_step": float(options.get("min_step", 0)) or None,
        "max_step": min(longest, sys.float_info.max),
        "maxiter": options.get("max_num_steps"),
    }


def _strictest(tolerance: Any) -> float:
    parts = transforms.flatten(tolerance)[0]
    return min(float(part.min() if isinstance(part, Tensor) else part) for part in parts)
