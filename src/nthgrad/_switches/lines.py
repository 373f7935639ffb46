"""An integrand's switches, at many points of each entry of a batch, on plain tensors."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nthgrad._core.private import transforms
from nthgrad._implicit.calculus import for_each
from nthgrad._implicit.values import Values
from nthgrad._switches.crossings import Array, Readings
from nthgrad._switches.reading import Columns, Site, Switches

# (x, a mode that sees its operations or None, *θ) ↦ a real vector
Integrand = Callable[..., Tensor]


UNREMARKABLE = 0.4142  # A share of an interval at which nothing special is likely to happen.


class Reader:
    """Evaluates `integrand` with the tensors in `values`: a, b and then θ."""

    def __init__(self, integrand: Integrand, values: Values) -> None:
        self.columns = Columns()
        self._integrand, self._values = integrand, values
        self._a = values.expanded(0)

    def read(self, entry: Array, x: Array) -> Readings:
        """Return the switches at points `(rows, points)`, given each row's entry."""
        layouts: list[list[Site]] = []

        def at(x: Tensor, _a: Tensor, _b: Tensor, *theta: Tensor) -> Tensor:
            self._integrand(x, switches := Switches(), *theta)
            layouts.append([*switches.found])
            return switches.reading(x)

        stack, where = self._arranged(entry.repeat(x.shape[1]), x.flatten())
        lifted = self._values.lift(at)
        try:
            parts = [transforms.map_first_axis(lifted, part) for part in stack.split(1024)]
        except RuntimeError:  # Each point may then have switches of its own.
            layouts.clear()
            parts = [lifted(point)[None] for point in stack]
        spans = [[*map(self.columns.add, sites)] for sites in layouts[-len(parts) :]]
        shape = len(stack), self._a.numel(), 2, self.columns.count
        table, row = np.full(shape, np.nan, x.dtype), 0
        for part, own in zip(parts, spans, strict=True):
            columns = [np.arange(span.start, span.stop) for span in (slice(0, 0), *own)]
            found = part.cpu().numpy().reshape(len(part), *shape[1:3], part.shape[-1])
            table[row : row + len(part), ..., np.concatenate(columns)] = found
            row += len(part)
        region, gap = np.moveaxis(table[where].reshape(*x.shape, *shape[2:]), -2, 0)
        return Readings(x, np.where(np.isnan(gap), np.nan, region), gap)

    def sizes(self, x: Array) -> Array:
        """Return the integrand's magnitudes at points `(entries, points)`."""
        lifted = self._values.lift(lambda x, _a, _b, *theta: self._integrand(x, None, *theta))
        f = for_each(lifted, self._a.new_tensor(x.T).reshape(-1, *self._a.shape))
        return f.abs().reshape(*x.T.shape, -1).transpose(0, 1).cpu().numpy()

    def sites_that_move(self, entry: Array, x: Array, free: Sequence[bool]) -> set[Site]:
        """Return those whose gaps at these points depend on the `free` tensors of θ."""
        sites: set[Site] = set()

        def at(x: Tensor, _a: Tensor, _b: Tensor, *theta: Tensor) -> Tensor:
            self._integrand(x, switches := Switches(), *theta)
            sites.update(switches.moving())
            return x

        pairs = zip(self._values.tensors, [False, False, *free], strict=True)
        tracked = tuple(tensor.detach().requires_grad_(is_free) for tensor, is_free in pairs)
        with torch.enable_grad():
            for_each(replace(self._values, tensors=tracked).lift(at), self._arranged(entry, x)[0])
        return sites

    def gaps_and_slopes(self, entry: Array, x: Array, column: Array) -> tuple[Array, Array]:
        """Return one switch's gap at each point, with its sign, and its derivative in x."""

        def at(x: Tensor, _a: Tensor, _b: Tensor, *theta: Tensor) -> Tensor:
            self._integrand(x, switches := Switches(self.columns), *theta)
            return switches.gaps(x)

        stack, where = self._arranged(entry, x)
        with torch.enable_grad():
            gaps = for_each(self._values.lift(at), stack.requires_grad_())
            gaps = gaps.reshape(len(stack), -1, self.columns.count)[(*where, column)]
            slopes = torch.zeros_like(stack)
            if gaps.requires_grad:
                (slopes,) = torch.autograd.grad(gaps.sum(), stack, materialize_grads=True)
        return gaps.detach().cpu().numpy(), slopes.reshape(len(stack), -1).cpu().numpy()[where]

    def _arranged(self, entry: Array, x: Array) -> tuple[Tensor, tuple[Any, Any]]:
        """Give every entry as many points. Returns them, and the row and entry of each of `x`."""
        rank = _ranks(entry)
        a, b = (self._values.expanded(end).flatten() for end in (0, 1))
        stack = within(a, b).cpu().numpy()[None].repeat(rank.max() + 1, 0)
        stack[rank, entry] = x
        return self._a.new_tensor(stack).reshape(-1, *self._a.shape), (rank, entry)


def _ranks(entry: Array) -> Array:
    """Number the items of each entry, in their order."""
    order = entry.argsort(kind="stable")
    rank = np.empty_like(order)
    rank[order] = np.arange(len(entry)) - entry[order].searchsorted(entry[order])
    return rank


def within(a: Tensor, b: Tensor) -> Tensor:
    """Return an unremarkable point between the limits."""
    a, b = a.detach(), b.detach()
    start = torch.where(a.isfinite(), a, b.nan_to_num(0, 0, 0) + a.nan_to_num(0, 1, -1))
    stop = torch.where(b.isfinite(), b, a.nan_to_num(0, 0, 0) + b.nan_to_num(0, 1, -1))
    return UNREMARKABLE * start + (1 - UNREMARKABLE) * stop
