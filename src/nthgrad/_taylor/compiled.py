"""Taylor mode inside `torch.compile(fullgraph=True)`.

Dynamo captures the user's function alone. The walk then runs on that graph while the compiler
traces, so the rules' operators are what gets compiled. Where breaks are allowed the call is one,
since only then can it turn to nested autograd because of a value.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from nthgrad._core.private import dispatcher, internals, subgraphs, transforms
from nthgrad._core.private.lowering import uncompiled

_Function = TypeVar("_Function", bound=Callable[..., Any])

ADVICE = "Compile without fullgraph=True."
# Dynamo keeps an autograd.Function's own rules only if its argument requires a gradient.
_TRACKED_ZERO = torch.zeros((), device="cpu", requires_grad=True)
_KNOWN = {"aten", "nthgrad", "torch", "_operator", "builtins", "math"}


class Captured:
    """A function that is known to consist of operators with rules."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self._function = function

    def __call__(self, x: Tensor) -> Tensor:
        return self._function(x)


def happens(mask: Tensor, what: str) -> bool:
    """Whether a mask holds anywhere. A recorded graph cannot branch on that, and raises instead."""
    if dispatcher.has_values(mask):
        return bool(transforms.in_any_batch(mask).any())
    if not mask.is_meta:
        internals.assert_in_graph(~mask, f"nthgrad: {what}, which needs nested autograd. {ADVICE}")
    return False


def in_graph_by(capture: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """`capture` has the arguments of the decorated function, and calls `traced`."""

    def decorate(function: _Function) -> _Function:
        plain = uncompiled(function)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() and subgraphs.forbids_breaks():
                return capture(*args, **kwargs)
            return plain(*args, **kwargs)

        return call  # type: ignore[return-value]

    return decorate


def traced(
    caller: Callable[..., Any],
    function: Callable[[Tensor], Tensor],
    tensors: tuple[Tensor, ...],
    options: tuple[Any, ...],
    like: Callable[[Tensor], list[Tensor]],
) -> Any:
    """Return the results of `caller(function, *tensors, *options)`, shaped as `like(y)`."""
    copies = [tensor.clone() for tensor in tensors]  # The function may also hold one as a constant.

    def body() -> tuple[Tensor, ...]:
        with torch.enable_grad():
            zero = _TRACKED_ZERO.clone()
            x, *_ = [copy.clone() for copy in copies]
            y = function(x + zero.to(x.dtype))
            return y, *[each.clone(memory_format=torch.contiguous_format) for each in like(y)]

    wrap = functools.partial(_wrap, caller, len(tensors), options)
    return subgraphs.captured(wrap, body)[1:]


def _wrap(caller: Callable[..., Any], count: int, options: tuple[Any, ...], graph: Any) -> Any:
    for space, callee in subgraphs.callees(graph):
        if space.partition(".")[0] not in _KNOWN:
            raise NotImplementedError(
                f"{caller.__name__}: a compiled graph cannot carry derivatives through {callee}, "
                f"such as an autograd.Function or a custom operator. {ADVICE}"
            )

    def run(*inputs: Any) -> tuple[Tensor, ...]:
        given = [*map(_specialised, inputs)]
        zero, *places = [n for n, each in enumerate(given) if isinstance(each, Tensor)]
        given[zero] = given[zero].detach()

        def function(x: Tensor) -> Tensor:
            y: Tensor = graph(*given[: places[0]], x, *given[places[0] + 1 :])[0]
            return y

        results = caller(Captured(function), *(given[n] for n in places[:count]), *options)
        results = [results] if isinstance(results, Tensor) else results
        return results[0], *(each.contiguous() for each in results)  # The first is dropped.

    return run


def _specialised(given: Any) -> Any:
    """A walk needs to know each size."""
    if isinstance(given, Tensor) and not all(type(n) is int for n in given.shape):
        return given.expand([*map(int, given.shape)])
    return int(given) if isinstance(given, torch.SymInt) else given
