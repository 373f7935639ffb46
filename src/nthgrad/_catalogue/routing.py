"""How a call reaches its repair, and the two plainest kinds of repair.

The operator itself still runs, and so decides the values, the errors, the layouts and any running
statistics. In reverse mode it also gives the plain first gradient, so that stays as quick.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from nthgrad._catalogue import switch
from nthgrad._core.fork import mapped, tensors_in, with_derivatives_of, with_values_of
from nthgrad._core.private import dispatcher, levels, replays, transforms
from nthgrad._core.private.dispatcher import Operator, passing


class OperatorCall(NamedTuple):
    """A call of an operator in which some tensor may be differentiated."""

    operator: Operator
    resume: Operator  # Goes on with PyTorch's own derivatives, at this level of `torch.func`.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[Tensor]

    def proceed(self) -> Any:
        return self.resume(*self.args, **self.kwargs)

    def values(self) -> Any:
        """Return the operator's results, with no derivatives."""
        with passing():
            return self.operator(*detached(self.args), **detached(self.kwargs))


Treatment = Callable[[OperatorCall], Any]
Condition = Callable[..., bool]  # Of an operator's arguments.


@dataclass(frozen=True)
class Drawing:
    """A treatment that draws other random numbers than PyTorch, wherever `draws` holds.

    It then gets undifferentiated calls too. Otherwise a function that runs twice from one seed,
    first without a graph, would have the derivatives of another draw.
    """

    treat: Treatment
    draws: Condition

    def __call__(self, call: OperatorCall) -> Any:
        return self.treat(call)


@dataclass(frozen=True)
class Only:
    """A treatment for rare arguments. With any others, the in-place twin is left alone too."""

    when: Condition
    treat: Treatment

    def __call__(self, call: OperatorCall) -> Any:
        return self.treat(call) if self.when(*call.args, **call.kwargs) else call.proceed()


def detached(value: Any) -> Any:
    return mapped(Tensor.detach, value)


def may_run_forward() -> bool:
    """Whether the derivatives to come are other than plain autograd's reverse ones."""
    return transforms.tangents_flow() or (transforms.active() and torch.is_grad_enabled())


def has_tangents(*_: object, **__: object) -> bool:
    """The condition for an operator that is right at every order of reverse mode alone."""
    return transforms.tangents_flow()


def always(*_: object, **__: object) -> bool:
    return True


def handle(
    treatment: Treatment, operator: Operator, resume: Operator, args: Any, kwargs: Any
) -> Any:
    is_on, hooks = switch.is_on(), transforms.saving_hooks()
    if (is_on or hooks) and not dispatcher.is_passing():
        tensors = tensors_in((*args, *kwargs.values()))
        if is_on and levels.hides_dual_level(tensors):
            with levels.dual_level_shown():
                return handle(treatment, operator, resume, args, kwargs)
        if (
            (torch.is_grad_enabled() and any(t.requires_grad for t in tensors))
            or (may_run_forward() and any(map(_may_carry_derivative, tensors)))
            or (isinstance(treatment, Drawing) and treatment.draws(*args, **kwargs))
        ):
            is_on = replays.as_in_first_run(hooks, is_on) if hooks else is_on
            if is_on:
                return treatment(OperatorCall(operator, resume, args, kwargs, tensors))
    return resume(*args, **kwargs)


def _may_carry_derivative(tensor: Tensor) -> bool:
    """Midway, only this level counts. Each of the others gets the call in its turn."""
    if transforms.is_wrapped(tensor) and not levels.is_midway():
        return is_inexact(tensor)
    return tangent_of(tensor) is not None


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def tangent_of(tensor: Tensor) -> Tensor | None:
    """Return the tangent at the level that is being served, if there is one."""
    return forward_ad.unpack_dual(tensor).tangent if has_tangents() and is_dense(tensor) else None


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


@contextmanager
def repaired() -> Iterator[None]:
    """A formula may run in a backward pass after the block, and still relies on other repairs."""
    with (
        switch.in_this_thread(),
        passing(False),
        dispatcher.without_autocast(),
        levels.for_formulas(),
    ):
        yield


def taking_over(function: Operator, when: Condition = always) -> Treatment:
    """`function` gets the operator and then its arguments. What it calls is not repaired."""

    def treat(call: OperatorCall) -> Any:
        if not when(*call.args, **call.kwargs):
            return call.proceed()
        with passing():
            return function(call.operator, *call.args, **call.kwargs)

    return treat


def by_formula(
    formula: Operator,
    when: Condition = always,
    *,
    reads: Callable[..., tuple[Any, ...]] | None = None,
    has_gradient: bool = True,
) -> Treatment:
    """Give an operator the derivatives of the same function, written in other operators.

    Args:
        formula: Returns the operator's results, or only the first few. Its inputs are at least
            float32.
        when: Whether the operator is at fault for these arguments.
        reads: Picks the formula's arguments, if they are not the operator's.
        has_gradient: Whether the operator's own plain gradient is right.
    """
    evaluate = functools.partial(evaluated, formula)

    def treat(call: OperatorCall) -> Any:
        if not (when(*call.args, **call.kwargs) and all(map(is_dense, call.tensors))):
            return call.proceed()
        given = (reads(*call.args, **call.kwargs), {}) if reads else (call.args, call.kwargs)
        if may_run_forward() or not has_gradient:
            return with_values_of(call.values(), evaluate(*given))
        with passing():
            results = call.proceed()
        return with_derivatives_of(evaluate, results, *given)

    return treat


def evaluated(formula: Operator, args: Any, kwargs: Any) -> Any:
    def widened(tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor

    with repaired():
        return formula(*mapped(widened, args), **mapped(widened, kwargs))


def in_place(operator: Operator) -> Treatment:
    """Treat `x.f_()` as `x.copy_(f(x))`, where `operator` is f."""

    def treat(call: OperatorCall) -> Any:
        x, *others = call.args
        if not is_dense(x) or (x.is_leaf and x.requires_grad):
            return call.proceed()
        copy = x.clone()
        result = operator(copy, *(copy if each is x else each for each in others), **call.kwargs)
        if result.shape != x.shape or not torch.can_cast(result.dtype, x.dtype):
            return call.proceed()  # It words the error.
        return x.copy_(result)

    return treat


def each_in_turn(name: str) -> Treatment:
    """Treat a `_foreach` operator as a loop over the one with this name."""

    def treat(call: OperatorCall) -> Any:
        count = max(len(each) for each in call.args if isinstance(each, list))
        columns = [each if isinstance(each, list) else [each] * count for each in call.args]
        if any(len(column) != count for column in columns):
            return call.proceed()
        operator = getattr(torch.ops.aten, name)
        results = [operator(*row, **call.kwargs) for row in zip(*columns, strict=True)]
        return None if name.endswith("_") else results

    return treat
