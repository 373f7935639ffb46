"""Scripted and traced functions and modules."""

from collections.abc import Callable
from typing import Any

import torch

from nthgrad._catalogue.foreign import choices, flat, operators
from nthgrad._core.private import dispatcher, layers, lowering, scripts, transforms


def applies(_: object) -> bool:
    return choices.are_in_force() and transforms.derivatives_are_possible()


def handle(run: Callable[..., Any], script: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`run` is PyTorch's own way to call the script."""
    args, kwargs = lowering.admitted("TorchScript", (args, kwargs), True)
    given = scripts.arguments_of_twin(script, args, kwargs)
    tensors = flat.tensors_of((args, kwargs))
    if given is None or any(map(dispatcher.is_symbolic, tensors)):
        return run(script, *args, **kwargs)
    twin, names = scripts.plain_twin(script)
    results = scripts.run_unoptimised(twin, given)
    if not (hidden := [name for name in names if operators.is_foreign(name)]):
        return results
    failure = NotImplementedError(
        f"nthgrad: TorchScript calls {hidden[0]} out of reach, so only a plain backward pass is "
        "known to be right. Use the module or function that the script was made from."
    )
    outputs = flat.tensors_of(results)
    if transforms.active() or any(
        map(layers.has_tangent, [*tensors, *scripts.owned_tensors(script)])
    ):
        raise failure

    def refuse_recording(_: object) -> None:
        if torch.is_grad_enabled():
            raise failure

    for output in outputs:
        if output.grad_fn:
            output.register_hook(refuse_recording)
    return results
