"""The arguments of a function's operations that are no polynomials.

exp(−(x − 3)² / 1e-12) is 0 at any points that miss its peak, but the argument of its `exp` is a
plain parabola, which shows where the peak is. Such a peak or front is a *feature*.
"""

import collections
import enum
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nthgrad._core.fork import tensors_in
from nthgrad._core.private import transforms
from nthgrad._implicit import operations
from nthgrad._implicit.calculus import is_continuous
from nthgrad._implicit.watch import name_of, written_by
from nthgrad._switches.crossings import Array
from nthgrad._switches.rules import KINK, rule_for


class Kind(enum.IntEnum):
    """Where an operation does something that its values elsewhere do not show."""

    SCALED = enum.auto()  # Within a few units of u = 0, as tanh(u).
    WAVE = enum.auto()  # Everywhere, on a scale of 1.
    UNSCALED = enum.auto()  # Wherever |u| is least, as 1 / u.
    KINK = enum.auto()  # At u = 0.
    JUMP = enum.auto()  # The same, for a comparison.
    STAIRS = enum.auto()  # Also at many other levels, of which u is the gap to the nearest.
    REGION = enum.auto()  # No argument, but the region of one of those three. It follows them.
    OTHER = enum.auto()  # Nothing is known. Most are like the first kind.
    OPAQUE = enum.auto()  # A switch among very many rivals, or a large table.


_KINDS = {
    "exp tanh sigmoid erf silu gelu mish softplus": Kind.SCALED,
    "sin cos": Kind.WAVE,
    "reciprocal __rdiv__ sqrt rsqrt log": Kind.UNSCALED,
    # These have a switch, but are curved beside it.
    "elu celu selu softsign atan2 arctan2 normalize": Kind.OTHER,
}
_KIND = {name: kind for names, kind in _KINDS.items() for name in names.split()}
_LOW_DEGREE = 8
_FEW = 32  # Numbers of an argument for each of the result. With more, it is a table.


class Argument(NamedTuple):
    name: str
    kind: Kind
    u: Tensor
    is_wavy: bool  # Whether it is computed from a wave.


class Arguments(TorchFunctionMode):
    """Collects those of some `kinds` in one call, each as a vector."""

    def __init__(self, kinds: Collection[Kind] = frozenset(Kind), varying: int = -1) -> None:
        """Operations that the `vmap` of the level `varying` has not reached are left out."""
        super().__init__()
        self._varying = varying
        self.found: list[Argument] = []
        self._kinds, self._level = kinds, transforms.current_level()
        self._wavy: dict[int, Tensor] = {}  # By their ids, which holding them keeps apart.

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        given = tensors_in([*args, *kwargs.values()]) if self._wavy else ()
        has_waves = makes_waves = any(id(tensor) in self._wavy for tensor in given)
        if name == "square" or operations.is_linear(name):
            result = func(*args, **kwargs)
        else:
            own = (args[0].clone(), *args[1:]) if _overwrites_input(name, args, kwargs) else args
            found = _arguments(name, own, kwargs, result := func(*args, **kwargs))
            varies = any(transforms.level_of(u) >= self._varying for _, u in found)
            for kind, u in found if varies else ():
                makes_waves |= kind is Kind.WAVE and u.numel() > 0 and is_continuous(u)
                if kind in self._kinds:
                    is_wavy = has_waves and all(u is not t or id(t) in self._wavy for t in given)
                    # Inside the function's own `vmap`, each entry has an argument.
                    u = transforms.with_batches_first(u.detach(), u, self._level)
                    self.found.append(Argument(name, kind, u.flatten().clone(), is_wavy))
        if makes_waves:
            made = tensors_in([result, *written_by(name, args, kwargs)])
            self._wavy |= {id(tensor): tensor for tensor in made}
        return result


def _overwrites_input(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return bool(args) and any(each is args[0] for each in written_by(name, args, kwargs))


def _arguments(
    name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any
) -> list[tuple[Kind, Tensor]]:
    given = [each for each in transforms.flatten((args, kwargs))[0] if isinstance(each, Tensor)]
    name = name if name.endswith("__") else name.removesuffix("_")
    if name not in _KIND and (rule := rule_for(name, (*args, *kwargs.values()))):
        call = dict(zip(rule.parameters, args, strict=False)) | kwargs
        if "pool" not in name and "input" in call and (switch := rule.switch(call)):
            is_kink, gap = name in ("max", "min") or rule.smoothness == KINK, switch.gap
            kind = Kind.KINK if is_kink else Kind.JUMP if rule.has_one_level else Kind.STAIRS
            waves = [] if switch.periods is None else [(Kind.WAVE, math.tau * switch.periods)]
            return [(kind, gap), (Kind.REGION, switch.region.to(gap.dtype)), *waves]
        return [(Kind.OPAQUE, u) for u in given]
    if name in ("div", "__truediv__", "__itruediv__") and len(args) == 2:
        return [(Kind.UNSCALED, args[1])] if isinstance(args[1], Tensor) else []
    if name in ("pow", "__pow__") and len(args) == 2 and isinstance(base := args[0], Tensor):
        if not isinstance(args[1], int | float) or abs(args[1]) > _LOW_DEGREE:
            return [(Kind.UNSCALED, base), (Kind.SCALED, args[1] * base.abs().log())]
        return [] if args[1] in range(_LOW_DEGREE + 1) else [(Kind.UNSCALED, base)]
    if name == "tan":
        return [each for u in given for each in [(Kind.OTHER, u), (Kind.UNSCALED, u.cos())]]
    if name == "softplus" and args:
        given = [args[0] * (args[1] if args[1:] else kwargs.get("beta", 1))]
    if name in _KIND:
        return [(_KIND[name], u) for u in given]
    most = _FEW * (result.numel() if isinstance(result, Tensor) else 1)
    return [(Kind.OTHER if u.numel() <= most else Kind.OPAQUE, u) for u in given]


class Table:
    """Gives each number among the arguments a column, which is NaN in a call that lacks it."""

    def __init__(self, has_switches: bool) -> None:
        self._kinds = {Kind.SCALED, Kind.WAVE, Kind.UNSCALED, Kind.OTHER}
        self._kinds |= {Kind.KINK, Kind.JUMP, Kind.STAIRS, Kind.REGION} if has_switches else set()
        self._spans: dict[Hashable, tuple[Kind, slice]] = {}
        self._wavy: set[Hashable] = set()
        self._count, self._varying = 0, -1

    @property
    def may_have_features(self) -> bool:
        return any(kind is not Kind.WAVE for kind, _ in self._spans.values())

    def row(self, call: Callable[[Arguments], object], like: Tensor) -> Tensor:
        """Return the arguments of one `call`, which hands its mode to the function."""
        call(mode := Arguments(self._kinds, self._varying))
        found, runs = {}, collections.Counter[str]()
        for name, kind, u, is_wavy in mode.found:
            if u.is_complex():  # exp(i · x) is a wave.
                u = u.abs() if kind is Kind.UNSCALED else u.real
            if u.is_floating_point() and len(u):
                runs[name] += 1
                found[key := (name, runs[name], kind, len(u))] = u.to(like)
                if is_wavy:
                    self._wavy.add(key)
                if key not in self._spans:
                    self._spans[key] = kind, slice(self._count, self._count + len(u))
                    self._count += len(u)
        parts = [
            found[key] if key in found else like.new_full((span.stop - span.start,), torch.nan)
            for key, (_, span) in self._spans.items()
        ]
        return torch.cat(parts) if parts else like.new_zeros(0)

    def rows(self, function: Callable[..., Tensor], *stacks: Tensor) -> Tensor:
        """Stack what `function` gives at each point: a `row`, for each entry of a batch."""

        def mapped(*point: Tensor) -> Tensor:
            self._varying = transforms.current_level()
            return function(*point)

        try:
            return transforms.map_first_axis(mapped, *stacks)
        except RuntimeError:  # Each point may then have operations of its own.
            self._varying = -1
            return self.joined([function(*point)[None] for point in zip(*stacks, strict=True)])

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        """Join stacks of rows, of which the earlier may lack the last columns."""
        if len(parts) == 1:
            return parts[0]
        return torch.cat([F.pad(p, (0, self._count - p.shape[-1]), value=torch.nan) for p in parts])

    def units(self, u: Tensor) -> Tensor:
        """Return how near to 0 each column's feature lies, from `(…, points, entries, columns)`.

        A switch has no scale. But among a network's activations, of which many are on either side,
        one that just grazes it is lost. So those siblings give it one.
        """
        units = u.new_ones(*u.shape[:-3], *u.shape[-2:])
        for kind, span in self._spans.values():
            if kind is Kind.UNSCALED:
                units[..., span] = 0
            elif kind in (Kind.WAVE, Kind.STAIRS, Kind.REGION):  # Their dips mean nothing.
                units[..., span] = torch.inf
            elif kind in (Kind.KINK, Kind.JUMP):
                low, high = u[..., span].amin(-1, True), u[..., span].amax(-1, True)
                units[..., span] = high.minimum(-low).nan_to_num(0).amin(-3).clamp(0, 1)
        return units

    def traits(self) -> Array:
        """Return two rows: the kind of each column, and whether it is computed from a wave."""
        spans = self._spans.items()
        traits = np.array([(kind, key in self._wavy) for key, (kind, _) in spans]).T
        return traits.repeat([span.stop - span.start for _, (_, span) in spans], 1)

    def phases(self, u: Tensor) -> Tensor:
        """Return the most that a wave moves on from point to point, as `units` takes them."""
        waves = [u[..., span] for kind, span in self._spans.values() if kind is Kind.WAVE]
        return torch.cat(waves, -1).diff(dim=-3).abs().nan_to_num(0).amax(-1)

    def edges(self) -> Array:
        """Return the first column of each argument, and the end of the last."""
        return np.array([0, *(span.stop for _, span in self._spans.values())])

    def regions(self) -> list[slice]:
        """Return the columns of each operation's regions. As many before them have its gaps."""
        return [span for kind, span in self._spans.values() if kind is Kind.REGION]
