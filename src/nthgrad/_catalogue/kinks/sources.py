"""Which tensor a kink acts on, seen through reshapes and negation."""

import weakref
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from nthgrad._catalogue import routing
from nthgrad._catalogue.kinks import sides
from nthgrad._catalogue.kinks.sides import Kind, Source
from nthgrad._core.private import dispatcher, lowering, observing, transforms

# All by a tensor's key. A source lasts as long as its marks, or else as its tensor.
_sources = weakref.WeakValueDictionary[Hashable, Source]()
_aliases: dict[Hashable, tuple[object, Source, int]] = {}
_relus: dict[Hashable, tuple[object, int, Any]] = {}  # With the number and the node of each.


def moves(x: object) -> bool:
    return isinstance(x, Tensor) and (x.requires_grad or routing.tangent_of(x) is not None)


def is_plain(x: Tensor) -> bool:
    """Whether only autograd follows x, in a graph that is not being compiled."""
    return not (transforms.active() or dispatcher.is_symbolic(x)) and routing.tangent_of(x) is None


def _key(x: Tensor) -> tuple[Hashable, Tensor]:
    """Return what the views of the same elements share, and the tensor that they depend on."""
    with observing.without_function_modes():
        if dispatcher.is_symbolic(x):
            return lowering.identity(x), x
        base = base if (base := transforms.base_of(x)) is x or moves(base) else x
        return (lowering.identity(base), lowering.elements_of(x)), base


def _note(notes: dict[Hashable, Any], key: Hashable, base: Tensor, *note: object) -> None:
    notes[key] = weakref.ref(base, lambda _: notes.pop(key, None)), *note


def _is_known(key: Hashable) -> bool:
    return key in _aliases or key in _relus or key in _sources


def is_known(x: Tensor) -> bool:
    return _is_known(_key(x)[0])


def find(x: Tensor) -> tuple[Source, int]:
    """Return the source, and the sign with which x stands for it."""
    key, base = _key(x)
    if key in _aliases:
        return _aliases[key][1:]
    if (source := _sources.get(key)) is None:
        source = _sources[key] = Source(lowering.pin(base))
        if key in _relus:
            source.kinds[key] = Kind(0, 0, dict([_relus[key][1:]]))
        if not is_plain(x):
            _note(_aliases, key, base, source, 1)
    return source, 1


def alias(x: Tensor, result: Tensor, sign: int) -> Tensor:
    source, own = find(x)
    _note(_aliases, *_key(result), source, own * sign)
    return result


def first_relu(relu: dispatcher.Operator, x: Tensor) -> Tensor | None:
    """Take an activation that is a tensor's first kink, as most are, at little cost.

    It needs no mark. Its own node may be held, since that does not keep x alive.
    """
    key, base = _key(x)
    if base.is_leaf or _is_known(key):
        return None
    result: Tensor = relu(x)
    _note(_relus, key, base, next(sides.numbers), result.grad_fn)
    return result
