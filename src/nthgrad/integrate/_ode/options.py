"""The ODE methods by name, their options, and their failures."""

import functools
import math
from collections.abc import Sequence

from torch import Tensor

from nthgrad._solvers.control import Control, failed_status
from nthgrad._solvers.options import ADAPTIVE_OPTIONS
from nthgrad.integrate._ode.stepping.explicit import RungeKutta
from nthgrad.integrate._ode.stepping.method import Method
from nthgrad.integrate._ode.stepping.radau import Radau
from nthgrad.integrate._ode.stepping.stepper import Stalled, Stepping
from nthgrad.integrate._ode.stepping.tableaus import ADAPTIVE, FIXED
from nthgrad.integrate._ode.stepping.tolerance import Tolerance

STIFF = "stiff"
ADAPTIVE_METHODS = {
    **dict.fromkeys(ADAPTIVE, ("max_step", "norm", *ADAPTIVE_OPTIONS)),
    STIFF: ("max_step", "norm", "linear_solver", *ADAPTIVE_OPTIONS),
}
METHODS = ADAPTIVE_METHODS | dict.fromkeys(FIXED, ("max_step", "maxiter", "on_failure"))

# Of the whole span. Steps this short notice a pulse, and no round rate puts one on the zero of
# rk23's error estimate, at h · rate = −1.
_LONGEST_STEP = 0.25 / math.e


def stepping_for(
    settings: Control, epsilon: float, parts: Sequence[int], first: float, last: float
) -> Stepping:
    """Return how to step from one time to another. A state's tensors have the sizes `parts`."""
    sign, span = 1.0 if last >= first else -1.0, abs(last - first)
    usual, least = (1e-7, 1e-300) if epsilon < 1e-10 else (1e-5, 1e-37)
    rtol = settings.get("rtol", usual)
    atol = max(settings.get("atol", (rtol or usual) / 100), least)
    return Stepping(
        Radau if settings.method == STIFF else functools.partial(_explicit, str(settings.method)),
        Tolerance(rtol, atol, parts, settings.get("norm") == "rms"),
        min(settings.get("max_step", _LONGEST_STEP * span), span),
        settings.get("maxiter", 100_000),
        sign,
        counts=settings.counts,
    )


def _explicit(name: str, _: Tolerance, like: Tensor) -> Method:
    return RungeKutta(ADAPTIVE[name], like)


def require_valid(settings: Control, ts: Tensor, y0: Tensor) -> None:
    """For plain tensors, with any leading axes."""
    gaps = ts.diff()
    if not (ts.isfinite().all() and ((gaps >= 0).all(-1) | (gaps <= 0).all(-1)).all()):
        raise ValueError(
            f"{settings.caller}: ts must be finite, and either increasing or decreasing, "
            f"got {ts.flatten()[:8].tolist()}{' and more' if ts.numel() > 8 else ''}."
        )
    if not y0.isfinite().all():
        raise ValueError(f"{settings.caller}: y0 must be finite, got a NaN or an infinity.")


def report(settings: Control, stall: Stalled) -> None:
    settings.fail(
        f"stopped at t = {stall.time:.9g} after {stall.steps} steps: {stall}",
        failed_status(stall.steps, stall.ratio),
    )
