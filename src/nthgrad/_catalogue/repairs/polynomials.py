"""Orthogonal polynomials, which PyTorch takes for constants."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.private import transforms

# Gives the polynomial of degree k + 1 from x, k, and those of degrees k and k − 1.
_Step = Callable[[Tensor, int, Tensor, Tensor], Tensor]


def _by_recurrence(
    linear: Callable[[Tensor], Tensor], step: _Step, is_shifted: bool = False
) -> Callable[..., Any]:
    def polynomial(x: Any, n: Any) -> Any:
        like = x if isinstance(x, Tensor) else n
        x, n = (torch.as_tensor(each, device=like.device) for each in (x, n))
        x, degrees = 2 * x - 1 if is_shifted else x, n.long()
        *_, every = transforms.layers(degrees)
        current, following, total = 0 * x + 1, linear(x), 0 * (x + degrees)
        for k in range(int(every.max()) + 1 if every.numel() else 0):
            total = current.where(degrees == k, total)
            current, following = following, step(x, k + 1, following, current)
        return total

    return polynomial


def _chebyshev(x: Tensor, _: int, last: Tensor, earlier: Tensor) -> Tensor:
    return 2 * x * last - earlier


_CHEBYSHEV_KINDS: dict[str, Callable[[Tensor], Tensor]] = {
    "t": lambda x: x,
    "u": lambda x: 2 * x,
    "v": lambda x: 2 * x - 1,
    "w": lambda x: 2 * x + 1,
}
FORMULAS = {
    "special_hermite_polynomial_h": _by_recurrence(
        lambda x: 2 * x, lambda x, k, last, earlier: 2 * (x * last - k * earlier)
    ),
    "special_hermite_polynomial_he": _by_recurrence(
        lambda x: x, lambda x, k, last, earlier: x * last - k * earlier
    ),
    "special_laguerre_polynomial_l": _by_recurrence(
        lambda x: 1 - x,
        lambda x, k, last, earlier: ((2 * k + 1 - x) * last - k * earlier) / (k + 1),
    ),
    "special_legendre_polynomial_p": _by_recurrence(
        lambda x: x, lambda x, k, last, earlier: ((2 * k + 1) * x * last - k * earlier) / (k + 1)
    ),
} | {
    f"special_{shift}chebyshev_polynomial_{kind}": _by_recurrence(linear, _chebyshev, bool(shift))
    for kind, linear in _CHEBYSHEV_KINDS.items()
    for shift in ("", "shifted_")
}
