"""Forward mode for an operator that has only a backward.

The backward is linear in its cotangent, and the transpose of that map is the JVP.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from nthgrad._catalogue.routing import OperatorCall, is_inexact, repaired, tangent_of
from nthgrad._core.fork import as_tuple, mapped
from nthgrad._core.private import internals, layers, levels, transforms


class _Call:
    """An operator as a function of its tensors. It keeps none of them."""

    def __init__(self, call: OperatorCall) -> None:
        self._operator, blank = call.operator, torch.empty(0)
        self._skeleton = mapped(lambda _: blank, (call.args, call.kwargs))

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        remaining = iter(tensors)
        args, kwargs = mapped(lambda _: next(remaining), self._skeleton)
        return self._operator(*args, **kwargs)

    def pulled(self, tensors: Sequence[Tensor], moving: Sequence[int]) -> Any:
        """Return the inexact results by their places, and their backward."""

        def of_moving(*given: Tensor) -> dict[int, Tensor]:
            changed = dict(zip(moving, given, strict=True))
            results = as_tuple(self([changed.get(n, each) for n, each in enumerate(tensors)]))
            return {n: y for n, y in enumerate(results) if y is not None and is_inexact(y)}

        with repaired(), layers.without_saving_hooks():
            return torch.func.vjp(of_moving, *(tensors[place] for place in moving))

    def pushed(self, tensors: Sequence[Tensor], tangents: dict[int, Tensor]) -> dict[int, Tensor]:
        results, pull = self.pulled(tensors, [*tangents])
        with repaired(), layers.without_saving_hooks():
            push = torch.func.vjp(pull, mapped(torch.zeros_like, results))[1]
            return dict(push((*tangents.values(),))[0])


def transposed(call: OperatorCall) -> Any:
    tangents = {n: t for n, t in enumerate(map(tangent_of, call.tensors)) if t is not None}
    if not tangents:
        return call.proceed()
    if not levels.is_midway():
        return transforms.apply(_InBothModes, _Call(call), *call.tensors)
    primals = [internals.primal(t) if n in tangents else t for n, t in enumerate(call.tensors)]
    results = (run := _Call(call))(primals)
    pushed = levels.one_level_out(run.pushed, primals, tangents)
    duals = [
        forward_ad.make_dual(result, pushed[n]) if n in pushed else result
        for n, result in enumerate(as_tuple(results))
    ]
    return duals[0] if isinstance(results, Tensor) else (*duals,)


class _InBothModes(torch.autograd.Function):
    """With plain dual tensors, the operator's backward must see the tangents too."""

    @staticmethod
    def forward(ctx: Any, run: _Call, *tensors: Tensor) -> Any:
        with transforms.without_tangents():
            results = run(tensors)
        ctx.set_materialize_grads(False)
        ctx.run, ctx.count = run, len(as_tuple(results))
        internals.save(ctx, tensors, tensors)
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        moving = [place for place, is_needed in enumerate(ctx.needs_input_grad[1:]) if is_needed]
        results, pull = ctx.run.pulled(ctx.saved_tensors, moving)
        seeds = {
            n: torch.zeros_like(y) if cotangents[n] is None else cotangents[n]
            for n, y in results.items()
        }
        with repaired():
            found = dict(zip(moving, pull(seeds), strict=True))
        return None, *(found.get(place) for place in range(len(ctx.needs_input_grad) - 1))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        tensors = ctx.saved_tensors
        moving = {n: t for n, t in enumerate(tangents) if t is not None and is_inexact(tensors[n])}
        pushed = ctx.run.pushed(tensors, moving)
        return (*(pushed.get(place) for place in range(ctx.count)),)
