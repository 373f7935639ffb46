"""Learnable generators: φ(t) = E[exp(−R t)] for a random rate R with finitely many values.

Then (−1)ᵏ φ⁽ᵏ⁾(t) = E[Rᵏ exp(−R t)], a sum of positive terms that is safe in logarithms.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nthgrad._core.arguments import as_integers, as_real, check_count, check_floating, check_integer
from nthgrad._core.private.transforms import isolated


class _Mixture(nn.Module):
    def forward(self, t: Tensor) -> Tensor:
        """Return φ(t), element by element."""
        return self._checked(t, 0).exp().to(t.dtype)

    def log_derivative(self, t: Tensor, order: int) -> Tensor:
        """Return log((−1)ᵏ φ⁽ᵏ⁾(t)) for k = `order`, element by element."""
        check_integer(type(self).__name__, "order", order, 0, 10_000)
        return self._checked(t, order).to(t.dtype)

    @isolated
    def _checked(self, t: Tensor, order: int) -> Tensor:
        check_floating(type(self).__name__, "t", t)
        t = t.to(torch.promote_types(t.dtype, torch.float32))
        is_infinite = t == math.inf
        finite = torch.where(is_infinite, 0, t).unsqueeze(-1)
        return torch.where(is_infinite, -math.inf, self._log_moment(finite, order))

    def _log_moment(self, t: Tensor, order: int) -> Tensor:
        raise NotImplementedError


class MixExpPhi(_Mixture):
    """The generator φ(t) = Σ softmax(mix)ᵢ · exp(−exp(slopeᵢ) · t).

    Args:
        init_w: The starting `(mix, slope)`, two vectors of one length. The default has the
            weights (0.2, 0.8) and the rates (10, 1e6), in the default dtype.

    >>> from nthgrad.copula import MixExpPhi
    >>> MixExpPhi()(torch.tensor([0.0, 0.1])).detach()
    tensor([1.0000, 0.0736])
    """

    def __init__(self, init_w: Sequence[Tensor] | None = None) -> None:
        super().__init__()
        if init_w is None:
            init_w = [torch.tensor([math.log(a), math.log(b)]) for a, b in ((0.2, 0.8), (10, 1e6))]
        shapes = [tuple(check_floating("MixExpPhi", "init_w's entry", w).shape) for w in init_w]
        if len(shapes) != 2 or shapes[0] != shapes[1] or len(shapes[0]) != 1 or 0 in shapes[0]:
            raise ValueError(
                "MixExpPhi: init_w must be (mix, slope), two vectors of one length of 1 or more, "
                f"got shapes {shapes}."
            )
        self.mix, self.slope = (nn.Parameter(w.detach().clone()) for w in init_w)

    def _log_moment(self, t: Tensor, order: int) -> Tensor:
        slope = self.slope.to(t.dtype)
        logs = order * slope - t * slope.exp()
        return _log_mix(self.mix.to(t.dtype)[None], logs, order == 0)[..., 0]


class DiracPhi(_Mixture):
    """ACNet's generator: a network whose every layer mixes its inputs and multiplies by a decay.

    h₀ = exp(−t · exp(s₀)), hₗ = (softmax(Wₗ₋₁) hₗ₋₁) ⊙ exp(−t · exp(sₗ)), and φ = softmax(W) h for
    the last layer. The parameters s and W are the lists `shift_raw` and `lc_raw`.

    Args:
        depth: The number of hidden layers.
        widths: The width of each.
        lc_w_range: The interval from which W starts, uniformly.
        shift_w_range: The same for s.

    >>> from nthgrad.copula import DiracPhi
    >>> DiracPhi(2, [10, 10], (0, 1), (0, 2))(torch.tensor([0.0, float("inf")])).detach()
    tensor([1., 0.])
    """

    def __init__(
        self,
        depth: int,
        widths: Sequence[int],
        lc_w_range: Sequence[float] = (0.0, 1.0),
        shift_w_range: Sequence[float] = (0.0, 2.0),
    ) -> None:
        super().__init__()
        self.depth = check_count("DiracPhi", "depth", depth)
        self.widths = as_integers("DiracPhi", "widths", widths)
        if len(self.widths) != depth or min(self.widths) < 1:
            raise ValueError(
                f"DiracPhi: widths must have {depth} positive entries, one a layer, got {widths}."
            )
        matrices = zip((*self.widths[1:], 1), self.widths, strict=True)
        self.shift_raw = _uniform("shift_w_range", shift_w_range, [(w,) for w in self.widths])
        self.lc_raw = _uniform("lc_w_range", lc_w_range, list(matrices))

    def _log_moment(self, t: Tensor, order: int) -> Tensor:
        # The state is log(E[Rʲ exp(−R t)] / j!), by j and by node. A layer adds a rate to R,
        # which convolves along j.
        degrees = torch.arange(order + 1, dtype=t.dtype, device=t.device)[:, None]
        t = t.unsqueeze(-1)
        state: Tensor | None = None
        for layer, (raw, logits) in enumerate(zip(self.shift_raw, self.lc_raw, strict=True), 1):
            shift, wanted = raw.to(t.dtype), degrees[-1:] if layer == self.depth else degrees
            if state is None:
                state = wanted * shift - (wanted + 1).lgamma()
            elif order:
                gaps = wanted[..., None] - degrees.T  # Where negative, lgamma is infinite.
                powers = gaps * shift[:, None] - (gaps + 1).lgamma()
                state = _log_sum(state.mT.unsqueeze(-3) + powers)
            state = _log_mix(logits.to(t.dtype), state - t * shift.exp(), order == 0)
        assert state is not None
        return state[..., 0, 0] + math.lgamma(order + 1)

    def extra_repr(self) -> str:
        return f"{self.depth}, {list(self.widths)}"


def _uniform(
    name: str, interval: Sequence[float], shapes: list[tuple[int, ...]]
) -> nn.ParameterList:
    ends = [as_real("DiracPhi", name, end) for end in interval]
    if len(ends) != 2 or not -math.inf < ends[0] <= ends[1] < math.inf:
        raise ValueError(f"DiracPhi: {name} must be a finite (low, high), got {interval}.")
    return nn.ParameterList(torch.empty(shape).uniform_(ends[0], ends[1]) for shape in shapes)


def _peak(logs: Tensor) -> Tensor:
    return logs.detach().amax(-1, keepdim=True).nan_to_num(neginf=0)


def _log_sum(logs: Tensor) -> Tensor:
    """`logsumexp`, whose own derivative loses a digit for each digit of its result."""
    peak = _peak(logs)
    return (logs - peak).exp().sum(-1).log() + peak[..., 0]


def _log_mix(logits: Tensor, logs: Tensor, is_near_zero: bool) -> Tensor:
    """Return log(softmax(logits) @ exp(logs)), for a matrix and the last axis of `logs`."""
    weights, peak = (logits - _peak(logits)).exp(), _peak(logs)
    weights = (weights / weights.sum(-1, keepdim=True)).T
    mean = ((logs - peak).exp() @ weights).log() + peak
    if not is_near_zero:
        return mean
    # expm1 keeps the digits of 1 − φ, but its derivative loses those of small terms.
    fall = logs.detach().expm1() @ weights.detach()
    return torch.where(fall.abs() < 0.5, fall.log1p() + (mean - mean.detach()), mean)
