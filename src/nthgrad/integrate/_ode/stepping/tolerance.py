"""How large a step's error may be."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nthgrad._core.private import transforms
from nthgrad._solvers.vectors import probe
from nthgrad.integrate._ode.stepping.method import System


class Tolerance:
    """Allows each element an error of `atol` + `rtol` · |y|.

    A state is a vector of rows, each made of tensors of the sizes `parts`. With `is_rms`, only the
    root mean square over each of those tensors must pass.
    """

    def __init__(self, rtol: float, atol: float, parts: Sequence[int], is_rms: bool) -> None:
        self.rtol, self.atol, self.parts, self.is_rms = rtol, atol, parts, is_rms
        self._absolute: float | Tensor = atol

    def allowed(self, size: Tensor) -> Tensor:
        return size.mul(self.rtol).add_(self._absolute)

    def ratios(self, error: Tensor, size: Tensor) -> Tensor:
        """Return the error over the tolerance, for each state along the last axis."""
        ratios = error.abs().div_(self.allowed(size))
        if not self.is_rms:
            return ratios.amax(-1)
        rows: Tensor = ratios.square_().unflatten(-1, (-1, sum(self.parts)))
        if len(self._filled) == 1:
            return rows.mean(-1).amax(-1).sqrt_()
        means: Tensor = torch.cat([part.mean(-1) for part in rows.split(self._filled, -1)], -1)
        return means.amax(-1).sqrt_()

    def ratio(self, error: Tensor, size: Tensor) -> float:
        return largest(self.ratios(error, size))

    def passed(self, error: Tensor, size: Tensor) -> None:
        """Hear of accepted steps."""

    def excuse(self, error: Tensor, size: Tensor, rounding: Callable[[], Tensor]) -> bool:
        """Hear of a rejected step, and say whether the tolerance has grown because of it.

        `rounding` measures how much of the error could be only that.
        """
        return False

    @functools.cached_property
    def _filled(self) -> list[int]:
        return [size for size in self.parts if size]


def nudged(y: Tensor, seed: int) -> Tensor:
    """Return y, changed by a few roundings."""
    return y * (1 + 4 * torch.finfo(y.dtype).eps * probe(y.shape, y, seed))


def rounding_in_step(system: System, t: float, h: float, y: Tensor) -> Tensor:
    """Return how much a step's change could owe to the rounding of its time and state."""
    field = system.rerounded or (lambda t, y, _: system.field(t, y))
    shift = 2 * torch.finfo(y.dtype).eps * max(abs(t), h)
    slopes = torch.stack([field(t + k * shift, nudged(y, 2 + k), 5 + k) for k in (-1, 0, 1)])
    return (slopes.amax(0) - slopes.amin(0)).nan_to_num(0, 0) * h


def largest(tensor: Tensor) -> float:
    """Return the largest element. Under `vmap` that is of all entries, so they share steps."""
    if transforms.is_wrapped(tensor):
        *_, tensor = transforms.layers(tensor)
    return (tensor.max() if tensor.ndim else tensor).item()
