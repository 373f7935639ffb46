"""Tanh-sinh quadrature on plain tensors: the trapezoid rule in t, for u = σ(π sinh t) in (0, 1).

Floating point cannot come closer than 1e-16 to an end at 1, and (1 − x)^(−1/2) has 2e-8 of its
integral there. So each end gets a fitted power law, which stands in for the function next to it.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from nthgrad._solvers.control import Outcome
from nthgrad.integrate._quadrature.integrand import Accuracy, Integrand, outcome

_REACH = 8  # In t. Beyond it, the steepest power law has e⁻⁴⁶ of its integral.
_STEEPEST = -0.99
_RUNGS = 32
_FIRST_STEP = 1 / 8
_SHIFT = 1 / 24  # Keeps every node off the midpoint, a favourite place for 0/0.
_MOST_HALVINGS = 16


class _Ends:
    """For each side and element: f ≈ value · (d / distance)^power, at any d below `distance`."""

    def __init__(self, integrand: Integrand) -> None:
        domain = integrand.domain
        info = torch.finfo(domain.ends.dtype)
        length = torch.where(domain.length == 0, 1, domain.length.abs())
        spacing = torch.where(domain.is_finite, 4 * info.eps * domain.ends.abs() / length, 0)
        self.nearest = spacing.clamp(info.tiny ** (1 / 3), 0.01)
        # A ladder of distances from the nearest up to e⁻³, with shape (rungs, sides, batch).
        along = torch.arange(_RUNGS).to(length)[:, None, None] / (_RUNGS - 1)
        ladder = (-((-self.nearest.log()) ** (1 - along)) * 3**along).exp()
        side = torch.arange(len(length), device=length.device).repeat(_RUNGS)
        located = domain.locate(side, ladder.flatten(0, 1))
        f = integrand.on_unit_interval(located).unflatten(0, (_RUNGS, -1))
        d = (ladder * located.stretch.abs().view_as(ladder)).unsqueeze(-1).expand_as(f)
        power = (f[1:] / f[:-1]).abs().log() / (d[1:] / d[:-1]).log()
        power = power.nan_to_num(0, 0, 0)

        # The law's error is how much its integral moves with the next rungs' powers and signs.
        mass, nearby = (f * d).abs()[:-3], power.unfold(0, 3, 1)
        integrals = mass.unsqueeze(-1) / (1 + nearby)
        error = 2 * (integrals - integrals[..., :1]).abs().amax(-1)
        error += torch.where(f[:-3].sign() == f[1:-2].sign(), 0, integrals[..., 0])
        is_finite = f.isfinite().unfold(0, 4, 1).all(-1)
        # Further out, the law could hide a feature of the function.
        is_close = (ladder[:-3, ..., None] < info.eps**0.4) | (is_finite.cumsum(0) == 1)
        is_integrable = (nearby > _STEEPEST).all(-1) | (mass == 0)
        error = torch.where(is_finite & is_close & is_integrable, error.nan_to_num(0), math.inf)
        negligible = info.eps * (f * d).abs().nan_to_num(0, 0).amax(0)
        rung = (error <= torch.maximum(error.amin(0), negligible)).byte().argmax(0, keepdim=True)
        self.value, self.distance, self.power, self.error = (
            tensor.gather(0, rung)[0] for tensor in (f, d, power, error)
        )
        self.power = self.power.clamp_min(_STEEPEST)


def _sums(integrand: Integrand, ends: _Ends, nodes: Tensor) -> Tensor:
    """Return the sums of the terms and of their magnitudes. A node is a row of t and its part."""
    t, part = nodes.unbind(-1)
    side, s = 2 * part.long() + (t > 0), math.pi * t.abs().sinh()
    log_distance = F.logsigmoid(-s)
    log_weight = log_distance + F.logsigmoid(s) + (math.pi * t.cosh()).log()
    like = ends.value
    side = side.to(like.device)
    log_distance, log_weight = (v.to(like)[:, None, None] for v in (log_distance, log_weight))
    power, depth = ends.power[side], log_distance - ends.distance.log()[side]
    terms = ends.value[side] * (power * depth + log_weight).exp()
    outside = (depth >= 0).flatten(1).any(1)
    if outside.any():
        side = side[outside]
        distance = torch.maximum(log_distance[outside, 0].exp(), ends.nearest[side])
        located = integrand.domain.locate(side, distance)
        # The law also corrects for the rounding of x.
        f = integrand.on_unit_interval(located) / located.stretch.abs()[..., None] ** power[outside]
        f = f * log_weight[outside].exp()
        terms[outside] = torch.where(depth[outside] >= 0, f, terms[outside])
    return torch.stack([terms.sum(0), terms.abs().sum(0)])


def tanh_sinh(integrand: Integrand, accuracy: Accuracy, maxiter: int = 10) -> Outcome:
    """Halve the step until the sum settles."""
    ends = _Ends(integrand)

    def trapezoid(step: float, offset: float) -> Tensor:
        t = torch.arange(-_REACH, _REACH, step, dtype=torch.float64, device="cpu") + offset + _SHIFT
        nodes = torch.cartesian_prod(t, torch.arange(integrand.domain.parts).to(t))
        sums = [_sums(integrand, ends, some) for some in nodes.split(integrand.points_at_once)]
        return step * torch.stack(sums).sum(0)

    # In the middle of a part, the nodes are about a step apart.
    domain = integrand.domain
    parts = 1 if domain.is_unbounded and domain.parts < 4 else domain.parts
    longest = 2 * accuracy.resolution * parts if integrand.is_cheap else _FIRST_STEP
    step, sums = _FIRST_STEP, trapezoid(_FIRST_STEP, 0)
    for halvings in range(1, min(maxiter, _MOST_HALVINGS) + 1):
        previous, sums = sums[0], (sums + trapezoid(step, step / 2)) / 2
        step /= 2
        value, magnitude = sums
        error = (value - previous).abs() + ends.error.sum(0) + accuracy.epsilon * magnitude
        allowed = accuracy.allowed(value, magnitude, integrand, error)
        result = outcome(value, error, allowed, halvings)
        if (result.converged.all() and step <= longest) or not error.isfinite().all():
            break
    return result
