"""Calling an `autograd.Function` under `torch.func`, one transform at a time.

PyTorch's own way defines a class and walks several pytrees for each transform, which takes ten
times as long as a small kernel. This one serves a Function that has a `vmap` rule, takes no tensor
inside a container, and returns a tuple of new tensors.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nthgrad._core.private import internals, levels

_C: Any = torch._C
_functorch = _C._functorch
_GRAD, _JVP, _VMAP = (getattr(_functorch.TransformType, name) for name in ("Grad", "Jvp", "Vmap"))


class _Batch(NamedTuple):
    batch_size: int


def is_possible() -> bool:
    """Whether transforms run, and nothing else needs to see the call."""
    is_seen = _C._len_torch_dispatch_stack() or _C._is_tracing() or torch.compiler.is_compiling()
    return bool(_C._are_functorch_transforms_active()) and not (is_seen or levels.is_midway())


def apply(function: Any, *arguments: Any) -> Any:
    given = [_functorch.unwrap_if_dead(x) if isinstance(x, Tensor) else x for x in arguments]
    if not _C._are_functorch_transforms_active():
        return internals.recorder(function)(*given)
    transform = _functorch.peek_interpreter_stack()
    if not is_possible() or (kind := transform.key()) not in (_GRAD, _JVP, _VMAP):
        return levels.apply(function, *given)
    if kind == _VMAP:
        return _mapped(function, transform, given)
    lift = _functorch.CGradInterpreterPtr if kind == _GRAD else _functorch.CJvpInterpreterPtr
    lift, was_allowed = (
        lift(transform).lift,
        _functorch.get_single_level_autograd_function_allowed(),
    )
    _functorch.set_single_level_autograd_function_allowed(True)
    try:
        return _for_one_level(function)(*[lift(x) if isinstance(x, Tensor) else x for x in given])
    finally:
        _functorch.set_single_level_autograd_function_allowed(was_allowed)


def _mapped(function: Any, transform: Any, given: list[Any]) -> tuple[Tensor, ...]:
    level, batch = transform.level(), _Batch(_functorch.CVmapInterpreterPtr(transform).batchSize())
    pairs = [
        _functorch._unwrap_batched(x, level) if isinstance(x, Tensor) else (x, None) for x in given
    ]
    inside, axes = zip(*pairs, strict=True)
    lowered = _functorch.pop_dynamic_layer_stack()
    try:
        if axes.count(None) == len(axes):
            return apply(function, *inside)  # type: ignore[no-any-return]
        results, places = function.vmap(batch, axes, *inside)
    finally:
        _functorch.push_dynamic_layer_stack(lowered)
    places = [places] * len(results) if isinstance(places, int) else places
    return (
        *[_functorch._add_batch_dim(t, at, level) for t, at in zip(results, places, strict=True)],
    )


@functools.cache
def _for_one_level(function: Any) -> Any:
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        transform = _functorch.peek_interpreter_stack()
        level, is_grad = transform.level(), transform.key() == _GRAD
        inside = [
            _functorch._unwrap_for_grad(x, level) if isinstance(x, Tensor) else x for x in arguments
        ]
        # A Function's forward has both modes off. The levels outside get them as they had them.
        records = not is_grad or _functorch.CGradInterpreterPtr(transform).prevGradMode()
        carries = is_grad or _functorch.CJvpInterpreterPtr(transform).prevFwdGradMode()
        before = torch.is_grad_enabled(), _C._is_fwd_grad_enabled()
        lowered = _functorch.pop_dynamic_layer_stack()
        try:
            _set_modes(records, carries)
            results = apply(function, *inside)
        finally:
            _set_modes(*before)
            _functorch.push_dynamic_layer_stack(lowered)
        return (*[_functorch._wrap_for_grad(result, level) for result in results],)

    return levels.for_one_level(function, forward).apply


def _set_modes(records: bool, carries: bool) -> None:
    _C._set_grad_enabled(records)
    _C._set_fwd_grad_enabled(carries)
