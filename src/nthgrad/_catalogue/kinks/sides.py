"""The side that each kink takes: that of the first kink at the same place in the same tensor.

A *share* says where a slope lies between the left one, at 0, and the right one, at 1. The share of
`abs` is ½. That serves for a first derivative, which is linear in the slopes. A higher one has
their products, so it takes the right side.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nthgrad._core.private import dispatcher


class Kink(NamedTuple):
    edge: float | Tensor  # The argument's value there.
    jump: float  # The right slope less the left.
    share: float  # PyTorch's.


@functools.cache
def clamps_slope() -> float:
    """Return the slope of `clamp` at a bound, which differs between versions of PyTorch."""

    def measure() -> float:
        node: Any = torch.zeros((), requires_grad=True).clamp(0, 1).grad_fn
        return float(node(torch.ones(())))

    with ThreadPoolExecutor(1) as pool:  # No mode or transform acts there.
        return pool.submit(measure).result()


def _bounds(inside: float, low: float | None = None, high: float | None = None) -> list[Kink]:
    if low is not None and high is not None and low >= high:
        return []
    ends = (low, 1, inside), (high, -1, 1 - inside)
    return [Kink(edge, jump, share) for edge, jump, share in ends if edge is not None]


# From an operator's other arguments. Those of `maximum` and `minimum` may come in either order.
KINKS: dict[str, Callable[..., list[Kink]]] = {
    "abs.default": lambda: [Kink(0, 2, 0.5)],
    "relu.default": lambda: [Kink(0, 1, 0)],
    "leaky_relu.default": lambda slope=0.01: [Kink(0, 1 - slope, 0)],
    "hardtanh.default": lambda low=-1, high=1: _bounds(0, low, high),
    "clamp.default": lambda *bounds: _bounds(clamps_slope(), *bounds),
    "clamp_min.default": lambda low: _bounds(clamps_slope(), low),
    "clamp_max.default": lambda high: _bounds(clamps_slope(), None, high),
    "maximum.default": lambda other: [Kink(other, 1, 0.5)],
    "minimum.default": lambda other: [Kink(other, -1, 0.5)],
}

numbers = itertools.count()


class Kind:
    """Kinks that are alike, as the source sees them, with their nodes in the order of calls."""

    def __init__(self, edge: float | Tensor, share: float, nodes: Any = None) -> None:
        self.edge, self.share = edge, share
        self.nodes: MutableMapping[int, Any] = nodes or weakref.WeakValueDictionary()


class Hit(NamedTuple):
    """The elements that lie on a kink, whose slope may have to change."""

    mask: Tensor
    share: float
    scale: float  # The change of the slope for each unit of the share.
    rivals: list[tuple[Kind, Tensor]]  # Earlier kinks, and which of these elements lie on them.


class Source:
    """A tensor, which its kinks may see reshaped or negated."""

    def __init__(self, pin: object = None) -> None:
        self.kinds: dict[Hashable, Kind] = {}
        self.bends = weakref.WeakSet[Any]()  # These two are explained in `nodes.py`.
        self.slopes = weakref.WeakSet[Any]()
        self.is_sided, self._pin = False, pin

    def meet(
        self, x: Tensor, sign: int, kinks: list[Kink], is_higher: bool
    ) -> tuple[list[Hit], list[Kind]]:
        """Note the kinks in x = sign · source. The values are read only if a slope may change."""
        hits, kinds = [], []
        for edge, jump, share in kinks:
            if isinstance(edge, Tensor):
                edge = edge.detach().to(x.device, torch.result_type(x, edge)).expand(x.shape)
            own = Kind(edge, share) if sign > 0 else Kind(-edge, 1 - share)
            rivals = [kind for kind in self.kinds.values() if _may_coincide(kind, own)]
            if all(kind.share == own.share for kind in rivals):
                rivals = []
            if (rivals or (is_higher and share == 0.5)) and dispatcher.may_hold(mask := x == edge):
                masks = [(kind, _on(kind, x, sign, mask)) for kind in rivals]
                hits.append(Hit(mask, own.share, sign * jump, masks))
            key = next(numbers) if isinstance(edge, Tensor) else (f"{own.edge + 0.0}", own.share)
            kinds.append(self.kinds.setdefault(key, own))
        return hits, kinds


def _may_coincide(one: Kind, other: Kind) -> bool:
    return isinstance(one.edge, Tensor) or isinstance(other.edge, Tensor) or one.edge == other.edge


def _on(kind: Kind, x: Tensor, sign: int, mask: Tensor) -> Tensor:
    edge = kind.edge.reshape(x.shape) if isinstance(kind.edge, Tensor) else kind.edge
    return mask & (x == sign * edge)


def changes(hits: list[Hit], leaders: list[Kind], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return what the slopes gain in a first derivative, and in a higher one."""
    first: Any = 0
    higher: Any = 0
    for hit in hits:
        share, masks = torch.full_like(hit.mask, hit.share, dtype=dtype), dict(hit.rivals)
        for kind in reversed(leaders):
            share = share.masked_fill(masks[kind], kind.share) if kind in masks else share
        first = first + (share - hit.share) * hit.scale
        higher = higher + (share.ceil() - hit.share) * hit.mask * hit.scale
    return first, higher
