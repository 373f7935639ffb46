"""Holding the switches of an ODE's function in their regions, so that it is smooth for a while.

Here a region has a *code*, in which being exactly on a level counts too. For `x > 0`, the codes
are 0 below, 1 at x = 0 and 2 above. NaN stands for a switch that is not reached, or not held.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nthgrad._core.private import transforms
from nthgrad._switches.reading import Columns, Site, Switches


class Layout(NamedTuple):
    """The switches that one solve follows."""

    columns: Columns  # It grows as they turn up.
    smoothest: int


class Divided(RuntimeError):
    """The entries of a `vmap` take different branches."""


class Regions(Switches):
    """Watches one call. `codes` covers the first columns."""

    def __init__(self, layout: Layout, codes: Tensor | None) -> None:
        super().__init__(layout.columns)
        self.smoothest, self._columns, self._codes = layout.smoothest, layout.columns, codes

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is not Tensor.__bool__ or args[0].numel() != 1:
            return super().__torch_function__(func, types, args, kwargs)
        # Points that all take the same branch in Python can be evaluated together.
        *_, answers = transforms.layers(args[0])
        if bool(answers.any()) != bool(answers.all()):
            raise Divided
        return bool(answers.any())

    def table(self, like: Tensor) -> Tensor:
        """Return the codes and the gaps that the call met, as two rows with every column."""
        for site in self.found:
            self._columns.add(site)
        return torch.stack([self._spread(_codes, like), self.gaps(like)])

    def _holds(self, site: Site) -> tuple[Tensor, Tensor] | None:
        span = self._spans.get(site)
        if self._codes is None or span is None or span.stop > len(self._codes):
            return None
        region, gap, _ = self.found[site]
        side = gap.detach().sign()
        level = 2 * region + torch.where(side > 0, -1, 1)  # The code on the nearest level.
        wanted = self._codes[span] - level
        return wanted.sign().to(side.dtype), (wanted - side).abs() > 0


def _codes(region: Tensor, gap: Tensor, _level: Tensor) -> Tensor:
    return torch.where(gap.isnan(), gap.detach(), 2 * region + (gap == 0))
