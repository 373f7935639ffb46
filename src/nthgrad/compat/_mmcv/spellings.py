"""mmcv takes some arguments under two names."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])


def also_spelled(**others: str) -> Callable[[_Function], _Function]:
    """Let a function take each of these keywords for the parameter that it names."""

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            for other, name in others.items():
                if other in kwargs:
                    if name in kwargs:
                        raise TypeError(f"{function.__name__}: give {name} or {other}, got both.")
                    kwargs[name] = kwargs.pop(other)
            return function(*args, **kwargs)

        vars(call)["_also_spelled"] = others
        return cast(_Function, call)

    return decorate
