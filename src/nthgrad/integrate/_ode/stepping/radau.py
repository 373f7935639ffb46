"""Radau IIA, the L-stable method of order 5, for stiff problems.

A step finds the cubic u with u(t) = y whose slope equals the field at three times t + cᵢ h. The
increments Zᵢ = u(t + cᵢ h) − y then solve Z = h A F(Z), for which Newton's method reuses one
Jacobian J over many steps. The eigenvalues λ of A split its linear system into (1 − h λ J) x = r:
one real, and one for the complex pair. See Hairer and Wanner, Solving ODEs II, section IV.8.

The error is estimated from how far u's slope at t is from the field there. That bounds the error
of u between the nodes too, which matters because outputs and gradients interpolate.
"""

import math

import numpy as np
import torch
from torch import Tensor

from nthgrad._solvers.linear.scaling import own_units
from nthgrad.integrate._ode.stepping import rules
from nthgrad.integrate._ode.stepping.method import Attempt, Jacobian, Method, System
from nthgrad.integrate._ode.stepping.shifted import Solve, shifted_solver
from nthgrad.integrate._ode.stepping.tolerance import Tolerance

C = np.array([0.4 - math.sqrt(0.06), 0.4 + math.sqrt(0.06), 1])
POWERS = np.arange(1, 4)
TO_CUBIC = np.linalg.inv(C[:, None] ** POWERS)  # Takes Z to the coefficients of θ, θ², θ³.
A = np.linalg.inv((POWERS * C[:, None] ** (POWERS - 1)) @ TO_CUBIC)
_VALUES, _VECTORS = np.linalg.eig(A)
_CHOSEN = np.argsort(_VALUES.imag)[1:]  # The real one, and one of the pair.
SHIFTS = [complex(_VALUES[_CHOSEN[0]].real), complex(_VALUES[_CHOSEN[1]])]
SPLIT = np.linalg.inv(_VECTORS)[_CHOSEN]
SPLIT[0] = SPLIT[0].real
JOIN = _VECTORS[:, _CHOSEN] * [1, 2]  # Its real part undoes the split.
# Takes powers of the ratio of two steps to the matrix that continues the first's Z over the second.
AHEAD = np.einsum(
    "ik,kp,pj->ijk",
    C[:, None] ** POWERS,
    [[math.comb(p, k) for p in POWERS] for k in POWERS],
    TO_CUBIC,
)

DEFECT_TO_ERROR = 0.2  # max |ω| / |ω′(0)|, for ω = θ (θ − c₁) (θ − c₂) (θ − 1)
_LARGE = 100  # Beyond so many unknowns, a longer step is often not worth a new inverse.
_NEWTON_STEPS = 7
_SLOW_RATE = 0.02  # Newton's errors shrinking by less call for a new Jacobian.


class Radau(Method):
    error_power, safety, nodes = 4, 0.9, (0.0, *C.tolist())
    advice = "Raise maxiter or rtol. If fcn jumps back and forth, smooth it."

    def __init__(self, tolerance: Tolerance, like: Tensor) -> None:
        self._tolerance, self._is_large = tolerance, len(like) > _LARGE
        rounding = 4 * torch.finfo(like.dtype).eps / (tolerance.rtol or 1)
        self._share = max(rules.NEWTON_SHARE, rounding)
        self._a, self._to_cubic = like.new_tensor(A), like.new_tensor(TO_CUBIC)
        self._end_slope = like.new_tensor(POWERS @ TO_CUBIC)
        self._split, self._join = (
            like.new_tensor(matrix, dtype=like.dtype.to_complex()) for matrix in (SPLIT, JOIN)
        )

    def start(self, system: System, t: float, y: Tensor) -> Tensor:
        self._system, self._slope = system, system.field(t, y)
        self._jacobian: Jacobian | None = None
        self._solver: tuple[float, Solve] | None = None  # With the h that it is for.
        self._previous: tuple[float, Tensor] | None = None  # The last step's h and Z.
        self._is_fresh, self._is_slow, self._rate = False, False, 1.0
        return self._slope

    def attempt(self, t: float, stop: float, y: Tensor) -> Attempt | None:
        h, size = stop - t, y.abs()
        guess = self._guess(h, y)
        z = None if self._jacobian is None else self._newton(t, stop, y, size, guess)
        if z is None and not self._is_fresh:
            self._jacobian, self._solver = self._system.jacobian(t, y), None
            self._is_fresh, self._rate = True, 1.0
            z = self._newton(t, stop, y, size, guess)
        if z is None:
            return None
        self._h, self._before, self._z = h, y, z
        after, weight = y + z[-1], DEFECT_TO_ERROR
        error = torch.addmv(self._slope, z.T, self._to_cubic[0], beta=weight * h, alpha=-weight)
        return Attempt(after, error.add_(after - after))  # An overflow must not pass as exact.

    def interpolant(self) -> Tensor:
        return torch.cat([self._before[None], self._to_cubic @ self._z])

    def accept(self) -> None:
        # Not a call of the field, which would multiply Newton's small errors by the stiffness.
        self._slope = torch.mv(self._z.T, self._end_slope).div_(self._h)
        self._previous, self._is_fresh = (self._h, self._z), False
        if self._is_slow:
            self._jacobian = None

    def would_keep(self, growth: float) -> bool:
        return self._is_large and 1 <= growth < 1.2 and not self._is_slow

    def settled(self, t: float, y: Tensor, velocity: Tensor) -> Tensor:
        """Move the fast components until the field equals the interpolant's slope."""
        shifts = [self._h * shift for shift in SHIFTS]
        solve = shifted_solver(self._system.jacobian(t, y), shifts)
        allowed = 1e-6 * self._tolerance.allowed(y.abs())
        for _ in range(3):
            defect = shifts[0].real * (self._system.field(t, y) - velocity)
            x = solve(torch.stack([defect, 0 * defect]).to(self._split.dtype), allowed)
            y = y if x is None else y + x[0].real
        return y

    def linear_steps(self, matrices: Tensor) -> tuple[Tensor, Tensor]:
        # Apple's GPUs have no float64.
        wide, n = (matrices.cpu() if matrices.is_mps else matrices).double(), matrices.shape[-2]
        # Even units keep pivoting's rounding small enough for one correction.
        units = own_units(wide[..., :n].abs().amax((0, 1)))
        scales = torch.nn.functional.pad(units.mT, (0, wide.shape[-1] - n), value=1) / units
        first, stages = wide[0] * scales, wide[1:] * scales
        a, start_slope = wide.new_tensor(A), wide.new_tensor(TO_CUBIC[0])
        # With increments z Zᵢ, the matrices Z solve Zᵢ − Σⱼ aᵢⱼ Zⱼ Mⱼ = Σⱼ aᵢⱼ Mⱼ.
        blocks = torch.einsum("ij,j...kl->...jkil", a, -stages[..., :n])
        system = blocks.reshape(*first.shape[:-2], 3 * n, 3 * n)
        known = -system.unflatten(-2, (3, n)).sum(-3)
        system.diagonal(0, -2, -1).add_(1)
        z = _divided(known, system).unflatten(-1, (3, n)).movedim(-2, 0)
        z = torch.cat([z, torch.tensordot(a, stages[..., n:] + z @ stages[..., n:], 1)], -1)
        # Nothing interpolates here, so the estimate may forget what the step itself damps.
        defect = DEFECT_TO_ERROR * (first - torch.tensordot(start_slope, z, 1))
        scaled = SHIFTS[0].real * first
        shifted = torch.eye(n, device=wide.device) - scaled[..., :n]
        damped = _divided(defect[..., :n], shifted)
        error = torch.cat([damped, defect[..., n:] + damped @ scaled[..., n:]], -1)
        return (z[-1] / scales).to(matrices), (error / scales).to(matrices)

    def _guess(self, h: float, y: Tensor) -> Tensor:
        """Continue the last step's cubic."""
        if self._previous is None:
            return y.new_zeros(3, len(y))
        length, z = self._previous
        return torch.from_numpy(AHEAD @ (h / length) ** POWERS).to(z) @ z

    def _newton(self, t: float, stop: float, y: Tensor, size: Tensor, z: Tensor) -> Tensor | None:
        assert self._jacobian is not None
        h, (field, _, fields, _), tolerance = stop - t, self._system, self._tolerance
        if self._solver is None or not math.isclose(self._solver[0], h, rel_tol=1e-6):
            self._solver = h, shifted_solver(self._jacobian, [h * shift for shift in SHIFTS])
        times = t + self.nodes[1] * h, t + self.nodes[2] * h, stop
        # The last step's rate is a guess at this one's, and fades with each step that trusts it.
        rate, last = self._rate**0.7, None
        for count in range(_NEWTON_STEPS):
            states = y + z
            slopes = fields(times, states) if fields else torch.stack([*map(field, times, states)])
            residual = torch.addmm(z, self._a, slopes, beta=-1, alpha=h).to(self._split.dtype)
            if not count or self._previous is None:  # With no guess, the new state is unknown yet.
                allowed = tolerance.allowed(torch.maximum(size, states[-1].abs())).mul_(self._share)
            if (x := self._solver[1](self._split @ residual, allowed)) is None:
                return None
            change = (self._join @ x).real
            z = z + change
            # In the present units: the first may have been mere guesses.
            both = torch.stack([change, change if last is None else last]).div_(allowed)
            length, before = both.abs_().amax((1, 2)).tolist()
            rate = rate if last is None else length / max(before, 1e-300)
            # What is left of the error is the rest of a geometric series.
            if rules.has_settled(length, rate, count > 0):
                self._rate = min(1, max(rate, 1e-6))
                self._is_slow = count > 1 and rate > _SLOW_RATE
                return z
            if not math.isfinite(length) or (count > 1 and rate >= 0.7) or rate > 1e3:
                return None
            last = change
        return None


def _divided(rows: Tensor, matrix: Tensor) -> Tensor:
    """Return rows · matrix⁻¹.

    Pivoting spreads the large elements' rounding over the small ones. A correction takes it back.
    """
    factors, pivots, _ = torch.linalg.lu_factor_ex(matrix)
    x: Tensor = torch.linalg.lu_solve(factors, pivots, rows, left=False)
    x += torch.linalg.lu_solve(factors, pivots, rows - x @ matrix, left=False)
    return x
