"""On a PyTorch newer than any tested, a quick check that its private API still means the same.

A name that has gone raises by itself. These are the changes that would give a wrong derivative.
"""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._functorch import eager_transforms
from torch.autograd import forward_ad

from nthgrad._core.private import internals, transforms

NEWEST_TESTED = (2, 16)

Claims = Iterator[tuple[str, bool]]


def require() -> None:
    if fault := _fault():
        raise RuntimeError(
            f"nthgrad cannot run on PyTorch {torch.__version__}, where derivatives could be wrong: "
            f"{fault}. Upgrade nthgrad, or install 'torch=={'.'.join(map(str, NEWEST_TESTED))}.*'."
        )


@functools.cache
def _fault() -> str:
    if (*map(int, torch.__version__.split(".")[:2]),) <= NEWEST_TESTED:
        return ""
    with ThreadPoolExecutor(1) as pool:  # Out of the caller's transforms and modes.
        return pool.submit(_first_broken_claim).result()


def _first_broken_claim() -> str:
    for claims in (_of_layouts, _of_reverse_mode, _of_forward_mode, _of_batches):
        try:
            if broken := [subject for subject, holds in claims() if not holds]:
                return f"it has changed {broken[0]}"
        except Exception as error:
            return f"its private API raised {error!r}"
    return ""


def _numbers(*values: float) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")


class _Product(torch.autograd.Function):
    """a · b, written as the library's own functions are."""

    @staticmethod
    def forward(a: Tensor, b: Tensor) -> Tensor:
        return a * b * transforms.inside_custom_forward()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        internals.save(ctx, inputs, inputs)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, ...]:
        pairs = zip(ctx.saved_tensors[::-1], ctx.next_functions, strict=True)
        return (*(cotangent * t * internals.gradient_is_used(edge) for t, (edge, _) in pairs),)

    @staticmethod
    def jvp(ctx: Any, da: Tensor, db: Tensor) -> Tensor:
        with internals.nested_forward_mode():
            a, b = map(internals.primal, ctx.saved_tensors)
            return da * b + a * db


def _cube(x: Tensor) -> Tensor:
    result: Tensor = transforms.apply(_Product, x, x * x)
    return result


def _of_layouts() -> Claims:
    square = _numbers(1, 2, 3, 4).view(2, 2)
    negated, is_alike = torch._neg_view(square), internals.test_of_likeness([square])
    others = square.T, square[:1], square.float(), negated
    yield "how tensors are told apart", is_alike(square + 1) and not any(map(is_alike, others))
    lazy = negated, torch._efficientzerotensor((2,), device="cpu")
    yield "which tensors hold their values", not any(internals.are_plain([t]) for t in lazy)
    made = internals.empty_strided_cpu((2, 3), (1, 2), torch.float16)
    yield "allocation", (made.shape, made.stride(), made.dtype) == ((2, 3), (1, 2), torch.float16)


def _of_reverse_mode() -> Claims:
    x = _numbers(2).requires_grad_()
    (slope,) = torch.autograd.grad(_cube(x), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope, x)
    yield "reverse mode", (slope.item(), curvature.item()) == (12, 12)
    yield "torch.func.grad", torch.func.grad(_cube)(x[0].detach()).item() == 12
    with torch.no_grad():
        yield "views of saved tensors", internals.empty_slice_of(x).requires_grad


def _of_forward_mode() -> Claims:
    def derivative(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        return lambda x: torch.func.jvp(function, (x,), (torch.ones_like(x),))[1]

    # All threads share one level of forward mode, which the caller may have opened.
    x, is_open = _numbers(2), forward_ad._current_level >= 0
    with nullcontext() if is_open else forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x)
        seen = internals.may_be_differentiated([dual]), transforms.carries_derivative(dual)
        yield "how tangents are seen", all(seen) and transforms.tangents_flow()
    with eager_transforms.jvp_increment_nesting() if is_open else nullcontext():
        yield "nested forward mode", derivative(derivative(_cube))(x).item() == 12


def _of_batches() -> Claims:
    rows, seen = _numbers(1, 2, 3, 4).view(2, 2), []

    def look(row: Tensor) -> Tensor:
        is_noticed = internals.anything_intercepts() and transforms.is_wrapped(row)
        seen.extend([is_noticed, transforms.first_entry(row), transforms.in_any_batch(row > 3)])
        return row.sum()

    sums = transforms.map_first_axis(look, rows)
    found = seen[0], *(torch.as_tensor(each).tolist() for each in (*seen[1:], sums))
    yield "vmap", found == (True, [1, 2], [False, True], [3, 7])
