"""Making other people's PyTorch code differentiable to any order."""

import functools
from collections.abc import Callable
from typing import ParamSpec, Self, TypeVar

from nthgrad._catalogue import switch
from nthgrad._core.arguments import check_callable
from nthgrad.integrations import _torch

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class AnyOrder:
    """`any_order` in force. PyTorch is as before when every one has been undone."""

    def __init__(self) -> None:
        self._patch = _torch.Patch()

    def __enter__(self) -> Self:
        switch.hold(self)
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
            with AnyOrder():
                return function(*args, **kwargs)

        return call

    def undo(self) -> None:
        """End this one. A second call does nothing."""
        switch.release(self)
        self._patch.undo()


def any_order() -> AnyOrder:
    """Give PyTorch's own operators right derivatives of every order, in both modes.

    Use it as a `with` block, as the decorator `@any_order()`, or as a plain call whose result has
    `undo()`. It holds for the whole process, and includes `patch`. What was computed under it
    can be differentiated afterwards too.

    >>> x, layer = torch.randn(1, 5, 8), torch.nn.TransformerEncoderLayer(8, 2, dropout=0.0)
    >>> with nthgrad.any_order():
    ...     output, tangent = torch.func.jvp(layer, (x,), (torch.randn_like(x),))
    >>> tangent.square().sum().backward()
    """
    return AnyOrder().__enter__()
