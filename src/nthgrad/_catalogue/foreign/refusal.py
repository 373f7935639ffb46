"""Results whose values are known, and whose derivatives raise an error that names the cause."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from nthgrad._catalogue.foreign.tape import Unfollowable, is_inexact
from nthgrad._core.private import transforms


def error(name: str, reason: str) -> NotImplementedError:
    return NotImplementedError(
        f"nthgrad: this needs a derivative that {name} does not have, and that cannot be derived, "
        f"since {reason}. Write the same function in plain PyTorch, and pass "
        f"references={{{name}: plain}} to nthgrad.any_order, or call "
        "nthgrad.with_reference(kernel, plain) in its place."
    )


def because_of(name: str, cause: Exception) -> Exception:
    if isinstance(cause, Unfollowable):
        return error(name, str(cause))
    if str(cause).startswith("nthgrad: "):  # It names a kernel further in.
        return cause
    failure = error(name, f"following it raises {type(cause).__name__} ({cause})")
    failure.__cause__ = cause
    return failure


def as_last_derivative(
    results: Sequence[Any], sources: Sequence[Any], failure: Exception
) -> list[Any]:
    """Return `results`, such that differentiating them in any of the `sources` raises."""
    tensors = [source for source in sources if isinstance(source, Tensor)]
    return [
        transforms.apply(_Last, failure, result.detach(), *tensors)
        if isinstance(result, Tensor) and is_inexact(result)
        else result
        for result in results
    ]


class _Last(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(failure: Exception, result: Tensor, *sources: Tensor) -> Tensor:
        return result.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.failure, ctx.nothing = inputs[0], (None,) * len(inputs)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> Any:
        if cotangent is not None:
            raise ctx.failure
        return ctx.nothing

    @staticmethod
    def jvp(ctx: Any, *_: object) -> NoReturn:
        raise ctx.failure
