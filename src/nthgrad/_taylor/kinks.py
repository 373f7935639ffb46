"""Points that lie exactly on a kink.

A rule gives each kink PyTorch's slope. Where `any_order` may give it another, the walk gives up.
"""

import weakref
from collections.abc import Hashable
from typing import Any

from nthgrad._catalogue.kinks.sides import KINKS, Source
from nthgrad._core.private.lowering import Schema
from nthgrad._taylor import compiled
from nthgrad._taylor.jet import Unfollowable
from nthgrad._taylor.memory import Memory, Place

_CAUSE = "a point lies on a kink that may cancel"


class Kinks:
    def __init__(self) -> None:
        self._sources = weakref.WeakKeyDictionary[Memory, dict[Hashable, tuple[Source, int]]]()

    def _source(self, place: Place, default: tuple[Source, int]) -> tuple[Source, int]:
        key = place.memory.version, place.view.elements()
        return self._sources.setdefault(place.memory, {}).setdefault(key, default)

    def check(self, schema: Schema, args: Any, result: Any) -> None:
        """Look at an operator that has just run on jets."""
        if schema.name == "neg":
            source, sign = self._source(args[0], (Source(), 1))
            self._source(result, (source, -sign))
        if not (find := KINKS.get(f"{schema.name}.{schema.overload}")):
            return
        place, *others = args if isinstance(args[0], Place) else args[::-1]
        x = place.jet
        if x.dtype.is_complex or x.shape != result.jet.shape or Place in map(type, others):
            return
        source, sign = self._source(place, (Source(), 1))
        for hit in source.meet(x.value, sign, find(*others), x.algebra.order > 1)[0]:
            if compiled.happens(hit.mask & (x.stack[1:] != 0).any(0), _CAUSE):
                raise Unfollowable(_CAUSE)
