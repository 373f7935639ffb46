"""The strides that PyTorch gives a result.

They decide whether `reshape` or `contiguous` copies, and so where a later write goes, and also the
order of a random draw. Each operator has its own ways, so it is asked, once for each kind of call.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.private import dispatcher, lowering, transforms
from nthgrad._taylor.carried import found_in, replaced
from nthgrad._taylor.memory import Place, dense, nested_as

_MOST_KEPT = 4096
_known: dict[Hashable, list[tuple[int, ...]]] = {}


def of_results(operator: Any, args: Any, kwargs: Any) -> list[tuple[int, ...]]:
    """Return the strides of each floating result. They are empty, or missing, if contiguous."""
    operands = found_in((args, kwargs), (Place, Tensor))
    if any(isinstance(each, Tensor) and each.layout != torch.strided for each in operands):
        return []
    with lowering.unseen():
        views = [t.view if isinstance(t, Place) else lowering.geometry_of(t) for t in operands]
        is_plain = all(view.strides == dense(view.shape).strides for view in views)
        if is_plain and torch.Tag.pointwise in operator.tags and "memory_format" not in kwargs:
            return []
        others = replaced((args, kwargs), (Place, Tensor), lambda _: None)
        others = replaced(others, float, lambda _: 0.0)
    key = operator, repr(others), *(view[:2] for view in views)
    if key not in _known:
        if len(_known) >= _MOST_KEPT:
            _known.clear()
        _known[key] = _by_trial(operator, args, kwargs)
    return _known[key]


def _by_trial(operator: Any, args: Any, kwargs: Any) -> list[tuple[int, ...]]:
    def example(held: Place | Tensor) -> Tensor:
        value = held.jet.value if isinstance(held, Place) else held
        view = held.view if isinstance(held, Place) else lowering.geometry_of(held)
        value = transforms.first_entry(value)
        for axis, stride in enumerate(view.strides):
            value = value.narrow(axis, 0, min(1, view.shape[axis])) if not stride else value
        return nested_as(value, view.strides).expand(view.shape)

    with torch.no_grad(), dispatcher.passing():
        given, named = replaced((args, kwargs), (Place, Tensor), example)
        results = found_in(operator(*given, **named), Tensor)
    floating = [t for t in results if t.is_floating_point() or t.is_complex()]
    return [() if t.layout != torch.strided or t.is_contiguous() else t.stride() for t in floating]
