"""The treatments of the operators that have a kink, and of those that a source is seen through."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nthgrad._catalogue import routing, switch
from nthgrad._catalogue.kinks import nodes, sides, sources
from nthgrad._catalogue.kinks.sides import Kink
from nthgrad._catalogue.kinks.sources import moves
from nthgrad._catalogue.routing import OperatorCall, Treatment
from nthgrad._core.private import dispatcher, internals, layers, lowering, transforms
from nthgrad._core.private.dispatcher import Operator, passing


def _is_fit(x: Tensor) -> bool:
    return x.is_floating_point() and routing.is_dense(x) and not lowering.is_hollow(x)


def negation(call: OperatorCall) -> Any:
    (x,), result = call.args, call.proceed()
    return sources.alias(x, result, -1) if _is_fit(x) else result


def copy(x: Tensor) -> Tensor:
    return sources.alias(x, x.clone(), 1) if _is_fit(x) else x.clone()


def is_known(x: Tensor, *_: object) -> bool:
    """A tensor that is overwritten meets no later kink, unless it stands for another."""
    return _is_fit(x) and sources.is_known(x)


def relu(handle: dispatcher.Handler, resume: Operator, args: Any, kwargs: Any) -> Any:
    """Go around `handle` for an activation in plain training."""
    (x,) = args
    is_plain = x.requires_grad and internals.are_plain(args) and not transforms.tangents_flow()
    if is_plain and torch.is_grad_enabled() and switch.is_on() and not dispatcher.is_passing():
        result = sources.first_relu(resume, x)
        if result is not None:
            return result
    return handle(resume, args, kwargs)


def agreeing(find: Callable[..., list[Kink]], other: Treatment = OperatorCall.proceed) -> Treatment:
    """`find` is from `sides.KINKS`. `other` treats complex and sparse tensors."""

    def treat(call: OperatorCall) -> Any:
        x, *others = call.args if moves(call.args[0]) else call.args[::-1]
        if not (moves(x) and _is_fit(x)) or any(map(moves, others)):
            return other(call)
        with passing():
            result = call.proceed()
        if result.shape != x.shape:
            return result
        if not sources.is_plain(x):
            return _settled(result, x, others, find(*others))
        source, sign = sources.find(x)
        source.kinds = {key: kind for key, kind in source.kinds.items() if kind.nodes}
        return nodes.marked(result, x, source, *source.meet(x, sign, find(*others), True))

    return treat


def _settled(result: Tensor, x: Tensor, others: list[Any], kinks: list[Kink]) -> Tensor:
    """Choose the sides at once, as forward mode must."""
    (source, sign), modes = sources.find(x), layers.modes()
    # A lone tangent cannot know that it will be differentiated, and must keep PyTorch's slope.
    is_higher = modes not in ("", "f")
    hits, _ = source.meet(x, sign, kinks, is_higher)
    if not hits:
        return result
    first, higher = sides.changes(hits, [*source.kinds.values()], result.dtype)
    if not modes.endswith("r"):
        first = higher = higher if is_higher else first
    gap = x - others[0].to(result) if others and isinstance(others[0], Tensor) else x
    return nodes.bent(result, gap, first, higher, source)
