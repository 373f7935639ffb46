"""φ⁻¹: a bracketed search finds the number, and the root primitive gives its derivatives."""

import functools
import math
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from nthgrad._core.arguments import check_callable, check_floating
from nthgrad._core.private import internals, transforms
from nthgrad._implicit.closure import Closure
from nthgrad._implicit.linearization import Linearization, divide_by_slope
from nthgrad._implicit.root import root, wants_derivatives
from nthgrad._implicit.values import Values, compute
from nthgrad._solvers.control import Control
from nthgrad.copula._bracket import falling_root
from nthgrad.copula._derivatives import Phi, anywhere, log_ratio, working_dtype

_SLACK = 0.01  # How far from a generator φ may look before it is refused.


class PhiInv(nn.Module):
    """The inverse of the generator `phi`, element by element, solved to rounding.

    Differentiable to any order in its argument and in every tensor that `phi` uses.
    φ⁻¹(1) = 0 and φ⁻¹(0) = ∞.

    Args:
        phi: A module or a callable that falls from φ(0) = 1 towards 0.

    >>> from nthgrad.copula import PhiInv
    >>> PhiInv(lambda t: 1 / (1 + t))(torch.tensor([1.0, 0.2, 0.0]))
    tensor([0., 4., inf])
    """

    def __init__(self, phi: Phi) -> None:
        super().__init__()
        check_callable("PhiInv", "phi", phi)
        self.phi = phi

    @transforms.isolated
    def forward(
        self, y: Tensor, t0: Tensor | None = None, max_iter: int = 400, tol: float = 0.0
    ) -> Tensor:
        """Return the t with φ(t) = y, for `y` in [0, 1].

        The other arguments are ACNet's. The search needs no start and always reaches rounding,
        so they change nothing.
        """
        wide = read_probabilities("PhiInv", self.phi, y)
        is_zero = wide == 0
        t = invert("PhiInv", self.phi, torch.where(is_zero, 0.5, wide))
        # The logarithm gives ∞ its slope of −∞.
        return torch.where(is_zero, -torch.where(is_zero, wide, 1).log(), t).to(y.dtype)


def read_probabilities(caller: str, phi: Phi, y: Tensor) -> Tensor:
    """Check `y`, and return it in the dtype that the work is done in."""
    check_floating(caller, "y", y)
    if anywhere((y < 0) | (y > 1 + 2 * torch.finfo(y.dtype).eps)):
        raise ValueError(f"{caller}: y must lie in [0, 1], got a value outside it.")
    return y.to(working_dtype(caller, phi, y.dtype, y.device))


def invert(caller: str, phi: Phi, y: Tensor) -> Tensor:
    """Return φ⁻¹(y) for y in (0, 1], and NaN for NaN."""
    is_nan = y.isnan()
    # φ⁻¹(1) is 0 for every φ. Saying so spares its parameters a slope that may be infinite there.
    is_tracked = transforms.active() or has_torch_function((y,))
    is_fixed = (y >= 1) & (not (is_tracked or internals.may_be_differentiated([y])))
    levels = torch.where(is_nan | is_fixed, 0.5, y)
    closure = Closure(caller, functools.partial(log_ratio, phi))
    closure.observe(y.new_ones(1), y.new_ones(1))

    def job(values: Values) -> list[Tensor]:
        def stacked(pair: Tensor, _: Tensor, *tensors: Tensor) -> Tensor:
            result: Tensor = closure.evaluate([pair[..., 0], pair[..., 1]], tensors)
            return result

        lifted, given = values.lift(stacked), values.expanded(0)
        rows = given.reshape(*values.sizes, math.prod(given.shape[len(values.sizes) :]))
        t = _search(caller, lambda t, y: lifted(torch.stack((t, y), -1)), rows)
        return [t.reshape(given.shape)]

    (t,) = compute(job, levels, *closure.tensors)
    is_lost = t.isnan()
    t = torch.where(is_lost, 1, t)
    if wants_derivatives(t) and t.numel():
        closure = Closure(caller, functools.partial(log_ratio, phi), [levels])
        closure.observe(t)
        closure.remember(t)
        t = root(
            lambda t, *tensors: closure.evaluate([t], tensors),
            t,
            closure.tensors,
            converged=torch.ones_like(t, dtype=torch.bool),
            linear=_divide_by_slope,
            control=Control(caller, None, is_derivative=True),
            require_unchanged=closure.require_unchanged,
        )
    return torch.where(is_fixed, 0, torch.where(is_nan | is_lost, math.nan, t))


def _divide_by_slope(jacobian: Linearization, stack: Tensor, transposed: bool) -> Tensor:
    if jacobian.is_constant:
        raise ValueError("nthgrad.copula: phi must be differentiable, but autograd finds no path.")
    return divide_by_slope(jacobian, stack, transposed)


def _search(caller: str, ratio: Callable[[Tensor, Tensor], Tensor], y: Tensor) -> Tensor:
    """Solve ratio(t, y) = log(φ(t) / y) = 0, where each row of `y` has one φ.

    One table of φ at 0 and at the powers of two brackets every root, whatever its scale.
    """
    limits = torch.finfo(y.dtype)
    exponents = torch.arange(math.log2(limits.tiny), math.frexp(limits.max)[1], device=y.device)
    grid = nn.functional.pad(exponents.to(y.dtype).exp2(), (1, 0))
    points = grid.expand(*y.shape[:-1], -1)
    table = ratio(points, torch.ones_like(points))
    _check_generator(caller, table.exp())
    # NaN comes from 0 / 0 at the start, or from ∞ · 0 in the tail.
    table = torch.where(table.isnan(), torch.where(grid < 1, math.inf, -math.inf), table)
    target = y.log()
    upper = torch.searchsorted(-table.cummin(-1).values, -target.contiguous(), right=True)
    is_start = (y >= 1) | (target >= table[..., :1])
    is_lost = ~is_start & ((upper == 1) | (upper == len(grid)))
    if is_lost.any():  # Not an error, so that a line search can back away from wild parameters.
        warnings.warn(
            f"{caller}: the inverse of phi at y = {y[is_lost][0]:.17g} is NaN. It lies outside "
            f"the range of {y.dtype}, or phi does not fall that far.",
            RuntimeWarning,
            stacklevel=2,
        )
    upper = upper.clamp(1, len(grid) - 1)
    low, high = (torch.where(is_start | is_lost, 0, grid[index]) for index in (upper - 1, upper))
    noise = limits.eps * target.abs().clamp(max=1)
    t = falling_root(caller, lambda t: ratio(t, y), low, high, noise)
    # A φ that cancels moves in stairs, and y may lie between two of them.
    bound = limits.eps ** (1 / 3) * target.abs() + 100 * limits.eps
    if (is_off := (ratio(t, y).abs() > bound) & ~is_start & ~is_lost).any():
        raise ValueError(
            f"{caller}: phi is too coarsely rounded to be inverted at y = {y[is_off][0]:.17g}. "
            "Write it without cancellation, as -torch.expm1(-t) is for 1 - torch.exp(-t)."
        )
    return torch.where(is_lost, math.nan, t)


def _check_generator(caller: str, values: Tensor) -> None:
    start = torch.where(values[..., 0].isnan(), values[..., 1], values[..., 0])
    is_wrong = ~((start - 1).abs() <= _SLACK)
    if is_wrong.any():
        raise ValueError(f"{caller}: phi(0) must be 1, got {start[is_wrong][0]:.6g}.")
    if (values.diff() > _SLACK).any():
        raise ValueError(f"{caller}: phi must fall from 1 towards 0, got one that rises.")
