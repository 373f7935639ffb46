"""Making other people's PyTorch code differentiable to any order."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, Self, TypeVar

from nthgrad._catalogue import switch
from nthgrad._catalogue.foreign import choices
from nthgrad._catalogue.foreign.references import table
from nthgrad._core.arguments import check_callable
from nthgrad.integrations import _torch

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class AnyOrder:
    """`any_order` in force. PyTorch is as before when every one has been undone."""

    def __init__(self, *, references: Mapping[Any, Callable[..., Any]] | None = None) -> None:
        self._references = references
        self._table = {} if references is None else table("any_order", references)
        self._patch = _torch.Patch()

    def __enter__(self) -> Self:
        switch.hold(self)
        choices.hold(self, self._table)
        self._patch.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __call__(self, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        """As a decorator, hold during each call of `function` and not otherwise."""
        self.undo()
        check_callable("any_order", "function", function)

        @functools.wraps(function)
        def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            with AnyOrder(references=self._references):
                return function(*args, **kwargs)

        return call

    def undo(self) -> None:
        """End this one. A second call does nothing."""
        switch.release(self)
        choices.release(self)
        self._patch.undo()


def any_order(*, references: Mapping[Any, Callable[..., Any]] | None = None) -> AnyOrder:
    """Give PyTorch's operators and other people's Functions right derivatives of every order.

    Use it as a `with` block, as the decorator `@any_order()`, or as a plain call whose result has
    `undo()`. It holds for the whole process, and includes `patch`. What was computed under it
    can be differentiated afterwards too.

    Args:
        references: For each `autograd.Function` or custom operator that runs a compiled kernel,
            the same function in plain PyTorch. They are joined as by `with_reference`.

    >>> x, layer = torch.randn(1, 5, 8), torch.nn.TransformerEncoderLayer(8, 2, dropout=0.0)
    >>> with nthgrad.any_order():
    ...     output, tangent = torch.func.jvp(layer, (x,), (torch.randn_like(x),))
    >>> tangent.square().sum().backward()
    """
    return AnyOrder(references=references).__enter__()
