"""`quad`: its arguments, and the fixed Gauss–Legendre rule."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nthgrad._core.arguments import as_flag, check_callable, check_dense
from nthgrad._core.private import transforms
from nthgrad._implicit import leaks
from nthgrad._implicit.calculus import for_each, is_continuous
from nthgrad._implicit.packing import widest_real
from nthgrad._implicit.peeking import tensors_used
from nthgrad._implicit.roaming import RoamingClosure
from nthgrad._implicit.root import wants_derivatives
from nthgrad._implicit.values import examine_first
from nthgrad._solvers import arguments
from nthgrad._solvers.control import Control, Status
from nthgrad._solvers.options import ADAPTIVE_OPTIONS
from nthgrad._switches.lines import within
from nthgrad._switches.rules import rule_for
from nthgrad.integrate._cuts import find_cuts, no_cuts
from nthgrad.integrate._integral import METHODS, Integral
from nthgrad.integrate._quadrature.gauss import gauss_legendre
from nthgrad.integrate._quadrature.ladders import BulkAtZero
from nthgrad.integrate._results import Results

_METHODS = {**dict.fromkeys(METHODS, (*ADAPTIVE_OPTIONS, "resolution")), "leggauss": ("n",)}

_LEAK = f"quad: this derivative needs fcn's slope in x, which {leaks.REMEDY}"


@transforms.isolated
def quad(
    fcn: Callable[..., Any],
    a: Tensor | float,
    b: Tensor | float,
    params: Sequence[Any] = (),
    *,
    method: str | None = None,
    points: Sequence[Tensor | float] | Tensor | None = None,
    n: int | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    resolution: float | None = None,
    maxiter: int | None = None,
    on_failure: str | Callable[[Status], object] | None = None,
    derivative_options: Mapping[str, Any] | None = None,
    return_status: bool = False,
) -> Any:
    """Integrate `fcn(x, *params)` over x from `a` to `b`.

    Differentiable to any order, in the limits, in every tensor in `params` and in every tensor
    that `fcn` uses otherwise. With an adaptive method, each derivative meets the tolerance too.
    It also cuts the interval at the jumps and kinks that comparisons, `abs`, `floor` and the like
    make, and its derivatives include the movement of those cuts.

    Args:
        fcn: A pure callable. It gets one real x, shaped as the limits, and returns a tensor or
            a tuple of tensors, real or complex.
        a: The lower limit: a number or a one-element tensor. It may be infinite.
        b: The upper limit, likewise. It may be below `a`.
        params: More arguments for `fcn`, tensors or not.
        method: "gauss_kronrod" (adaptive, the default), "tanh_sinh" (adaptive, for singular
            ends) or "leggauss" (a fixed rule, the default if `n` is given).
        points: More places to cut at: peaks, singularities, or jumps that `fcn` makes outside
            PyTorch. A jump at a point that is a tensor moves with that tensor.
        n: The nodes of "leggauss" between two points: 100 by default.
        rtol: The error allowed in each element, relative to it. By default 1e-10 in double
            precision and 1e-5 in single, or 0 if only `atol` is given.
        atol: An absolute error that is also enough.
        resolution: How finely to scan the values for peaks, as a share of a finite range, or of
            the distance from 0 on an infinite one: 0.001 by default. Narrower peaks are found
            from the operations of `fcn`, unless this is coarser.
        maxiter: The most bisections (10,000), or halvings of the step of "tanh_sinh" (10).
        on_failure: If the tolerance is not met: "raise" (the default) for a `ConvergenceError`,
            "warn", or a callable that gets the `Status`.
        derivative_options: A `method` and options that differ for the derivatives' integrals.
        return_status: Return `(integral, status)`, and do not raise when the tolerance is not met.
            Not for "leggauss", which has no tolerance.

    Returns:
        The integral, in the form of `fcn`'s result.

    >>> k = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    >>> area = nthgrad.integrate.quad(lambda x: torch.exp(-k * x), 0, torch.inf)
    >>> round(area.item(), 9), round(torch.autograd.grad(area, k)[0].item(), 9)
    (0.5, -0.25)
    """
    check_callable("quad", "fcn", fcn)
    arguments.check_params("quad", params)
    if method is None:
        method = "gauss_kronrod" if n is None else "leggauss"
    options: dict[str, Any] = {
        "n": n,
        "rtol": rtol,
        "atol": atol,
        "resolution": resolution,
        "maxiter": maxiter,
    }
    options |= {"on_failure": on_failure, "derivative_options": derivative_options}
    settings = Control.for_integrator("quad", _METHODS, method, **options)
    if return_status := as_flag("quad", "return_status", return_status):
        if method == "leggauss":
            raise TypeError("quad: return_status needs an adaptive method, got 'leggauss'.")
        settings = settings.quietly()
    limits = _read_limit("a", a), _read_limit("b", b)
    shape = max((limit.shape for limit in limits if isinstance(limit, Tensor)), default=(), key=len)
    places = _read_points(points)
    closure, inside, results = _observe(fcn, params, limits, shape)
    low, high = (_as_scalar(limit, results.packing.dtype, inside.device) for limit in limits)
    marks = [_as_scalar(place, low.dtype, low.device) for place in places]
    cuts = torch.stack(marks) if marks else torch.empty(0, dtype=low.dtype, device=low.device)

    def point(x: Tensor) -> Tensor:
        return x.to(inside.dtype).reshape(shape)

    def packed(result: Any, x: Tensor) -> Tensor:
        return results.pack(result) + leaks.guard(x, _LEAK) if has_leak else results.pack(result)

    has_leak = _has_leak(closure, results, point, low, high)
    trials = _trial_points(low, high) if closure.exports else ()
    guard = sum(closure.leak_guard(point(x)) for x in trials)
    if method == "leggauss":
        x, weights = _fixed_rules(low, high, cuts, settings.get("n", 100))
        f = for_each(lambda x: packed(closure.directly(point(x)), x), x)
        return results.unpack((weights[:, None] * f).sum(0) + guard)
    closure.refuse_randomness(inside)

    def integrand(x: Tensor, mode: Any, *tensors: Tensor) -> Tensor:
        return packed(closure.anywhere([point(x)], tensors, mode), x)

    is_unbounded = bool(transforms.in_any_batch(low.isinf() | high.isinf()))

    def has_switches() -> bool:
        steps = closure.varying_steps if results.packing.size else ()
        return any(rule_for(step.operation, step.constants) for step in steps)

    def between_cuts(
        theta: list[Tensor], is_searched: bool, at_zero: bool
    ) -> tuple[Tensor, Status]:
        found, check = no_cuts(low), closure.require_unchanged
        if is_searched or marks or is_unbounded or at_zero:
            given = torch.nn.functional.pad(cuts, (0, int(at_zero)))
            found = find_cuts(integrand, [low, high, *theta], given, is_searched, check)
        size, epsilon = results.packing.size, results.packing.epsilon
        integral = Integral(
            integrand,
            size,
            epsilon,
            settings,
            check,
            lambda: closure.may_branch,
            lambda: closure.may_have_pulses,
            found.columns,
            found.orders,
            found.is_partial,
            may_ask_for_cut=not at_zero,
        )
        return integral(low, high, *found.cuts, *theta)

    def attempt(theta: list[Tensor], is_searched: bool) -> tuple[Tensor, Status]:
        try:
            return between_cuts(theta, is_searched, at_zero=False)
        except BulkAtZero:
            return between_cuts(theta, is_searched, at_zero=True)

    def integrate(theta: list[Tensor]) -> tuple[Tensor, Status]:
        value = attempt(theta, is_searched := has_switches())
        # A branch that was first taken during the quadrature may have switches.
        return value if is_searched or not has_switches() else attempt(theta, True)

    value, status = closure.explore(integrate, inside)
    value = value + guard if trials else value
    return (results.unpack(value), status) if return_status else results.unpack(value)


def _trial_points(a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    return within(a, middle := within(a, b)), middle, within(middle, b)


def _has_leak(
    closure: RoamingClosure, results: Results, point: Callable[[Tensor], Tensor], *limits: Tensor
) -> bool:
    """Whether part of the function's slope in x goes around autograd."""

    def look(a: Tensor, b: Tensor, *tensors: Tensor) -> bool:
        def function(x: Tensor) -> Tensor:
            return results.pack(closure.evaluate([point(x)], tensors))

        return any(leaks.leaks(function, x, (x - within(a, x)).abs()) for x in _trial_points(a, b))

    may_leak = closure.exports and results.packing.size and wants_derivatives(limits[0])
    return bool(may_leak and examine_first(look, *limits, *closure.tensors))


def _read_points(points: object) -> list[Tensor | float]:
    if isinstance(points, Tensor):
        points = check_dense("quad", "points", points).reshape(-1).unbind()
    if not isinstance(points, Sequence | np.ndarray | None) or isinstance(points, str):
        raise TypeError(
            f"quad: points must be a sequence or a tensor, got {type(points).__name__}."
        )
    given = () if points is None else points
    return [_read_limit(f"points[{index}]", point) for index, point in enumerate(given)]


def _read_limit(name: str, limit: object) -> Tensor | float:
    if isinstance(limit, Real):
        if math.isnan(limit):
            raise ValueError(f"quad: {name} must be a number or an infinity, got a NaN.")
        return float(limit)
    if not isinstance(limit, Tensor):
        raise TypeError(f"quad: {name} must be a number or a tensor, got {type(limit).__name__}.")
    check_dense("quad", name, limit)
    if limit.numel() != 1:
        raise ValueError(
            f"quad: {name} must have one element, got shape {tuple(limit.shape)}. "
            "For many integrals, use torch.func.vmap."
        )
    if is_continuous(limit) and limit.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"quad: {name} must have dtype float32 or float64, got {limit.dtype}.")
    return limit


def _as_scalar(limit: Tensor | float, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(limit, Tensor):
        return limit.to(device, dtype).reshape(())
    return torch.tensor(limit, dtype=dtype, device=device)


def _observe(
    fcn: Callable[..., Any],
    params: Sequence[Any],
    limits: Sequence[Tensor | float],
    shape: Sequence[int],
) -> tuple[RoamingClosure, Tensor, Results]:
    """Call the function at a point, in the widest dtype among the limits and its own result.

    Limits that are numbers say nothing of dtype or device, so the function's tensors do.
    """
    owner = getattr(fcn, "__self__", fcn)
    own = [
        *transforms.flatten(params)[0],
        *(owner.parameters() if isinstance(owner, nn.Module) else ()),
    ]
    given, own = (
        [t for t in group if isinstance(t, Tensor) and t.dtype in arguments.DTYPES]
        for group in (limits, own)
    )
    hints = given or own or [torch.empty(())]
    dtype, device = widest_real(hints), hints[0].device
    for attempt in range(3):
        inside = within(*(_as_scalar(limit, dtype, device) for limit in limits)).reshape(shape)
        closure = RoamingClosure("quad", fcn, params)
        try:
            first = closure.observe(inside)
        except (RuntimeError, TypeError):
            used = [] if given or attempt else tensors_used(fcn, inside.clone(), *params)
            if not used or (widest_real(used), used[-1].device) == (dtype, device):
                raise
            dtype, device = widest_real(used), used[-1].device
            continue
        results = Results("quad", "fcn's result", first, inside)
        found = results.packing.dtype, results.leaves[0].device
        if found == (dtype, device):
            break
        dtype, device = found
    return closure, inside, results


def _fixed_rules(a: Tensor, b: Tensor, cuts: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """Return the nodes and weights of a rule on each part between the cuts."""
    if not len(cuts):
        return _fixed_rule(a, b, n)
    direction = torch.where(a > b, -1, 1)
    is_inside = (direction * a < direction * cuts) & (direction * cuts < direction * b)
    cuts = direction * (direction * torch.where(is_inside, cuts, within(a, b))).sort().values
    rules = [_fixed_rule(low, high, n) for low, high in itertools.pairwise([a, *cuts, b])]
    return torch.cat([x for x, _ in rules]), torch.cat([weights for _, weights in rules])


def _fixed_rule(a: Tensor, b: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """Return nodes and weights, in differentiable operations. Infinite ranges use x = tan(u)."""
    nodes, weights = (
        torch.tensor(array.tolist(), dtype=a.dtype, device=a.device) for array in gauss_legendre(n)
    )
    limits = torch.stack([a, b])
    is_infinite = limits.isinf()
    is_mapped, finite = is_infinite.any(), torch.where(is_infinite, 0, limits)
    angles = torch.where(is_infinite, limits.detach().atan(), finite.atan())
    low, high = torch.where(is_mapped, angles, finite).unbind()
    half = (high - low) / 2
    u = low + half * (1 + nodes)
    tangent = torch.where(is_mapped, u, 0).tan()
    return torch.where(is_mapped, tangent, u), weights * half * (1 + tangent * tangent)
