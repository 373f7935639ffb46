"""Named results for functions that first returned plain tuples.

`torch.func` takes a named tuple for another structure than a tuple, so `vjp` would refuse a tuple
of cotangents for it, and `vmap` a tuple of `out_dims`. These types pass for `tuple` there.
"""

import inspect
from typing import Any, Self

from torch.utils import _pytree


class _PassesForTuple(type):
    __hash__ = type.__hash__

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is tuple

    def __str__(cls) -> str:
        return str(tuple)


class NamedResults(tuple[Any, ...], metaclass=_PassesForTuple):
    """A subclass annotates its fields. An instance may lack the last ones."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        _pytree.register_pytree_node(cls, lambda own: ([*own], None), lambda items, _: cls(*items))

    def __new__(cls, *items: Any) -> Self:
        return super().__new__(cls, items)

    def __getnewargs__(self) -> tuple[Any, ...]:
        return (*self,)

    @property
    def _fields(self) -> tuple[str, ...]:
        return (*inspect.get_annotations(type(self)),)[: len(self)]

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))

    def __getattr__(self, name: str) -> Any:
        if name not in self._fields:
            raise AttributeError(f"{type(self).__name__} has {self._fields}, and no {name!r}.")
        return self[self._fields.index(name)]

    def __repr__(self) -> str:
        listed = ", ".join(f"{name}={item!r}" for name, item in self._asdict().items())
        return f"{type(self).__name__}({listed})"
