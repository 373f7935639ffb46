"""Named tuples whose last fields are optional, in a form that `torch.func` can take apart."""

import inspect
from typing import Any, Self

from torch.utils import _pytree


class NamedResults(tuple[Any, ...]):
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
