"""The ODE methods by name, their options, and their failures."""

import functools
import math
from collections.abc import Sequence

from torch import Tensor

from nthgrad._solvers.control import Control, failed_status
from nthgrad._solvers.options import ADAPTIVE_OPTIONS
from nthgrad.integrate._ode.equation import Source
from nthgrad.integrate._ode.stepping.explicit import RungeKutta
from nthgrad.integrate._ode.stepping.method import Method, Stalled
from nthgrad.integrate._ode.stepping.radau import Radau
from nthgrad.integrate._ode.stepping.rules import LONGEST_STEP
from nthgrad.integrate._ode.stepping.stepper import Stepping
from nthgrad.integrate._ode.stepping.tableaus import ADAPTIVE, FIXED
from nthgrad.integrate._ode.stepping.tolerance import Tolerance

STIFF = "stiff"
MOST_STEPS, MOST_FIXED_STEPS = 100_000, 1_000_000
ENDLESS_STEPS = 5000  # With no t_max, nothing else ends a search for what never comes.
ADAPTIVE_METHODS = {
    **dict.fromkeys(ADAPTIVE, ("min_step", "max_step", "norm", *ADAPTIVE_OPTIONS)),
    STIFF: ("min_step", "max_step", "norm", "linear_solver", *ADAPTIVE_OPTIONS),
}
METHODS = ADAPTIVE_METHODS | dict.fromkeys(FIXED, ("max_step", "maxiter", "on_failure"))


def usual_rtol(epsilon: float) -> float:
    return 1e-7 if epsilon < 1e-10 else 1e-5


def floor_share(rtol: float, epsilon: float) -> float:
    """Return the share of an element's peak that is its absolute tolerance."""
    return (rtol or usual_rtol(epsilon)) / 100


def has_usual_tolerance(settings: Control) -> bool:
    return settings.options.keys().isdisjoint(("rtol", "atol", "norm", "min_step"))


def stepping_for(
    settings: Control,
    source: Source,
    parts: Sequence[int],
    span: Sequence[float],
    is_adjoint: bool = False,
) -> Stepping:
    """Return how to step over a span of time. A state's tensors have the sizes `parts`."""
    sign, length = 1.0 if span[-1] >= span[0] else -1.0, abs(span[-1] - span[0])
    rtol, atol = settings.get("rtol", usual_rtol(source.epsilon)), settings.get("atol")
    is_rms = settings.get("norm") == "rms"
    own = 0 if is_adjoint else source.size
    share = floor_share(rtol, source.epsilon)
    minds_lulls = own > 0 and has_usual_tolerance(settings) and not source.habits().reads_time
    tolerance = Tolerance(rtol, share, atol, parts, own, is_rms, minds_lulls)
    longest = length if is_rms and not source.habits().reads_time else LONGEST_STEP * length
    return Stepping(
        Radau if settings.method == STIFF else functools.partial(_explicit, str(settings.method)),
        tolerance,
        min(settings.get("max_step", longest), length),
        settings.get("maxiter", MOST_STEPS),
        sign,
        counts=settings.counts,
        min_step=settings.get("min_step", 0.0),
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


def report(settings: Control, source: Source, stall: Stalled) -> None:
    where = "" if math.isnan(stall.time) else f" at t = {source.origin + stall.time:.9g}"
    settings.fail(
        f"stopped{where} after {stall.steps} steps: {stall}",
        failed_status(stall.steps, stall.ratio),
    )
