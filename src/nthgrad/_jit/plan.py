"""A call on a tuned back end, worked out once for each combination of layouts."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.backends import reporting_failure
from nthgrad._core.family import Backend, Call, Form, Layout, Operands, allocate
from nthgrad._core.memory import empty_cpu
from nthgrad._jit import target
from nthgrad._jit.launch import available_threads

RESULT = "result "  # Marks the name of an output among a kernel's tensors.
FIELD_RESULT = RESULT + "field"
# Waking another thread costs about as much as this many multiply-adds from memory.
_THREAD_WORK = 1 << 15


class Plan:
    """What to allocate and launch. A subclass fills it in."""

    def __init__(self, results: dict[str, Layout]) -> None:
        self.results = results
        # An output's buffer may have a wider dtype, and partial sums along a second axis.
        self.buffers = {RESULT + name: layout for name, layout in results.items()}
        self.copies: dict[str, Layout] = {}  # Operands that the kernels cannot read in place.
        self.constants: dict[str, Tensor] = {}
        self.launches: list[Callable[[Operands], object]] = []  # With none, the outputs are zero.

    def run(self, operands: Operands) -> list[Tensor]:
        like = next(iter(operands.values()))
        empty = empty_cpu if like.is_cpu else lambda *layout: allocate([Layout(*layout)], like)[0]
        tensors = {name: empty(*buffer) for name, buffer in self.buffers.items()}
        tensors |= operands
        tensors |= self.constants
        for name, packed in self.copies.items():
            tensors[name] = empty(*packed).copy_(operands[name])
        for launch in self.launches:
            launch(tensors)
        outputs = []
        for name, result in self.results.items():
            output = tensors[RESULT + name]
            if not self.launches:
                output.zero_()
            if output.ndim != len(result.shape):
                output = output.sum(1)
            outputs.append(output if output.dtype == result.dtype else output.to(result.dtype))
        return outputs


def planned(
    build: Callable[..., Plan],
    layout: Callable[[Call[Form], str, torch.dtype], Layout],
    backend: str = "cpu",
) -> Backend[Form]:
    """Return a back end that keeps the plans of `build(call, inputs, *settings)`.

    The settings are the threads and the processor for "cpu", and for "triton" whether results
    must repeat. `layout(call, name, dtype)` gives the shape that an operand must have.
    """

    @functools.lru_cache(maxsize=512)
    def plan(call: Call[Form], described: tuple[tuple[str, Any], ...], *settings: object) -> Plan:
        inputs = {name: Layout(*given) for name, given in described}
        for name, (shape, _, dtype) in inputs.items():
            if shape != (expected := layout(call, name, dtype).shape):
                raise ValueError(f"nthgrad: {name} must have shape {expected}, got {tuple(shape)}.")
        with reporting_failure(backend):
            return build(call, inputs, *settings)

    def run(call: Call[Form], operands: Operands) -> list[Tensor]:
        described = tuple([(name, (t.shape, t.stride(), t.dtype)) for name, t in operands.items()])
        if backend == "cpu":
            return plan(call, described, available_threads(), target.host()).run(operands)
        return plan(call, described, torch.are_deterministic_algorithms_enabled()).run(operands)

    return run


def with_parts(result: Layout, parts: int, dtype: torch.dtype) -> Layout:
    """Return a dense result's buffer for this many partial sums."""
    (first, *shape), (step, *strides) = result.shape, result.strides
    return Layout((first, parts, *shape), (parts * step, step, *strides), dtype)


def threads_for(work: int, available: int) -> int:
    return max(1, min(available, work // _THREAD_WORK))


def is_even(items: int, parts: int) -> bool:
    """Whether dealing out `items` leaves `parts` nearly as busy as each other."""
    return items >= 0.85 * parts * -(-items // parts)


def fewest_parts(items: int, threads: int) -> int:
    """Return the fewest parts to cut each item into, for all threads to have like shares."""
    return next(parts for parts in range(1, threads + 1) if is_even(items * parts, threads))
