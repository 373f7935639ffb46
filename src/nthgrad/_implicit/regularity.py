"""Whether a Jacobian is regular, as far as the solution's accuracy can tell.

The root of y³ = 0 is found as some tiny y, where the slope 3y² is not zero. But it changes by its
own size within the error of y, so a derivative that divides by it means nothing.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from nthgrad._implicit.linearization import Jacobian, Linearization, Rows, solve_rows
from nthgrad._solvers.control import Control, SingularError
from nthgrad._solvers.linear.scaling import sizes_of
from nthgrad._solvers.nonlinear import verdict
from nthgrad._solvers.vectors import epsilon, largest, probe, signs

_WHAT = "the Jacobian at the solution"
_CHANGE = 0.3  # Twice Newton's step changes the slope at any multiple root by 80% or more.


def require_regular(control: Control, jacobian: Linearization, problems: Tensor) -> None:
    """Raise if the Jacobian of one of the marked `problems` is singular."""
    rows = Rows(jacobian.y, jacobian.batch_dims)
    y, f, is_used = rows.pack(jacobian.y), rows.pack(jacobian.value), problems.reshape(-1, 1)
    method = control.method if control.method == "dense" else None
    own = replace(control, method=method, options={}, double_tolerance=1e-6)

    def divide(stack: Tensor, transposed: bool) -> Tensor:
        outcome = solve_rows(jacobian, stack.where(is_used, 0), transposed, own)
        return outcome.solution.where(outcome.converged.unsqueeze(-1), math.nan)

    def residual(y: Tensor) -> Tensor:
        return rows.pack(jacobian.residual(rows.unpack(y)))

    # The error in y is what would cancel the residual, or hide in its rounding.
    noise = verdict.noise(residual, y, f, sizes_of(y), is_used)
    b = torch.where(f.abs() > noise, f, noise * signs(y))
    # The trial change in y must affect every equation.
    b = b.where(b != 0, largest(b).clamp(min=torch.finfo(b.dtype).tiny ** 0.5) * signs(y))
    # On the side of a level valley, b has no part along the floor. With other signs it has.
    stack = torch.stack([b, b * signs(y, 1)])
    errors = torch.full_like(stack, math.nan)
    try:
        errors = divide(stack, transposed=False)
    except SingularError:
        raise
    except RuntimeError:  # This product needs a second derivative, which the transposed does not.
        pass
    if not errors.isfinite().all():
        is_singular = jacobian.system(True).is_singular(y[None], control.caller)
        control.require_regular(is_singular[0] & is_used[:, 0], _WHAT)
        return
    error = errors[0]
    condition = largest(errors / sizes_of(y)).amax(0).clamp(min=epsilon(y)) / epsilon(y)
    # Each equation weighs as much as the others. A linear one's rounding would hide a tiny change.
    sizes = b.abs().maximum((residual(y + error * signs(y, 3)) - f).abs().nan_to_num(0, 0))
    weights = largest(sizes).sqrt() * sizes.amin(-1, keepdim=True).sqrt() / sizes

    def changed_at(shift: float) -> Tensor:
        """Mark what J⁻ᵀ ΔJᵀ keeps large. An element may be so by chance, but not three times."""
        moved = jacobian.at(rows.unpack(y + shift * error))
        # Uneven weights, or two unknowns that play the same part would hide their valley.
        v = b.sign() * weights * (1 + probe(b.shape[-1:], b, 2) / 2)
        is_large = is_used.expand_as(y)
        for step in range(4):
            stack = rows.unpack(v)[None]
            old, new = (rows.pack(J.times(stack, transposed=True)[0]) for J in (jacobian, moved))
            change = (new - old).nan_to_num(0, 0, 0)
            # The error over ε is about the condition number, by which J⁻ᵀ could enlarge the change.
            if (condition * change.abs() <= 0.01 * old.abs()).all():
                return is_large & False
            v, before = divide(change[None], transposed=True)[0], v
            is_large = is_large & (v.abs() > (_CHANGE if step else 1e-3) * before.abs())
            if not is_large.any() or (is_large & v.isinf()).any():  # Growth can overflow.
                break
        return is_large

    # At a kink the slope changes on one side only. Past a triple root, it can be the same again.
    is_singular = changed_at(-2) | changed_at(-1)
    if is_singular.any():
        is_singular &= changed_at(2) | changed_at(1)
    control.require_regular(is_singular, _WHAT, "the solution's accuracy")


def require_separate(caller: str, jacobian: Jacobian, rows: Rows) -> None:
    """Raise if the equations of some problems respond to the unknowns of the others."""
    y = rows.pack(jacobian.value)
    ranks = probe((rows.count, 1), y).argsort(0)
    halves = torch.stack([ranks % 2 == 0, ranks % 2 == 1])
    responses = rows.pack(jacobian.times(rows.unpack(halves * signs(y)), transposed=True))
    if (responses.nan_to_num(0, 0, 0) * ~halves).any():
        raise ValueError(
            f"{caller}: batch_dims counts problems that must not affect each other, but fcn mixes "
            "them, as a mean over the batch does. Leave batch_dims out."
        )
