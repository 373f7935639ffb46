"""What a user's function holds in the place of a jet."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from nthgrad._core.private import lowering
from nthgrad._taylor.memory import Place

if TYPE_CHECKING:
    from nthgrad._taylor.walk import Walk


class Carried(lowering.Hollow):
    """A tensor with no memory. One that outlives its walk acts as its value.

    While a call is on its way down to ATen's operators, constants are held in these too.
    """

    held: Place | Tensor
    walk: "Walk"

    @staticmethod
    def of(held: Place | Tensor, walk: "Walk", like: Tensor | None = None) -> "Carried":
        if isinstance(held, Place):
            like = held.memory.jet.stack if like is None else like
            carried = lowering.hollow(Carried, held.view, like)
        else:
            carried = lowering.hollow(Carried, lowering.geometry_of(held), held)
        carried.held, carried.walk = held, walk
        walk.carried.append(weakref.ref(carried))
        return carried

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return found_in((args, kwargs), Carried)[0].walk.call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return found_in((args, kwargs), Carried)[0].walk.dispatch(func, args, kwargs or {})


def value_held(carried: Carried) -> Tensor:
    return carried.held.jet.value if isinstance(carried.held, Place) else carried.held


def found_in(value: Any, kind: Any) -> list[Any]:
    """Return the instances of `kind` in nested tuples, lists and dictionaries."""
    if isinstance(value, kind):
        return [value]
    found = []
    if isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, kind):
                found.append(item)
            elif isinstance(item, (tuple, list, dict)) and item:
                found += found_in(item, kind)
    return found


def replaced(value: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return change(value)
    if not (isinstance(value, (tuple, list, dict)) and value):
        return value
    if type(value) is dict:
        return {key: replaced(item, kind, change) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)([replaced(item, kind, change) for item in value])
    if isinstance(value, (tuple, list)) and found_in(value, kind):
        items = [replaced(item, kind, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value
