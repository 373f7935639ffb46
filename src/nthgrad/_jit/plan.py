"""A call on a tuned back end, worked out once for each combination of layouts."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.backends import reporting_failure
from nthgrad._core.family import Call, Form, Kernels, Layout, Operands, Planned, allocate
from nthgrad._core.memory import empty_cpu
from nthgrad._jit import target
from nthgrad._jit.launch import Launch, available_threads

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
        # With no launches, the outputs are zero.
        self.launches: list[Launch | Callable[[Operands], object]] = []

    def runner(self, operands: Sequence[str], on_cpu: bool) -> Kernels:
        """Return the plan as a function of `operands`, with all that can be done early done."""
        buffers, constants = [*map(_plain, self.buffers.values())], [*self.constants.values()]
        names = [*operands, *self.constants, *self.buffers]
        copies = [(names.index(name), _plain(packed)) for name, packed in self.copies.items()]
        launches = [
            launch.by_place(names) if isinstance(launch, Launch) else _by_place(launch, names)
            for launch in self.launches
        ]
        outputs = [names.index(RESULT + name) for name in self.results]
        unfinished = [
            (place, result)
            for place, result in zip(outputs, self.results.values(), strict=True)
            if not launches or self.buffers[names[place]] != result
        ]
        # The outputs' buffers come first, in order.
        returned = slice(outputs[0], outputs[-1] + 1)

        def run(*given: Tensor) -> list[Tensor]:
            empty = empty_cpu if on_cpu else functools.partial(_empty_beside, given[0])
            tensors = [*given, *constants]
            for shape, strides, dtype in buffers:
                tensors.append(empty(shape, strides, dtype))
            for place, packed in copies:
                tensors[place] = empty(*packed).copy_(given[place])
            for launch in launches:
                launch(tensors)
            for place, (shape, _, dtype) in unfinished:
                output = tensors[place] if launches else tensors[place].zero_()
                tensors[place] = (output if output.ndim == len(shape) else output.sum(1)).to(dtype)
            return tensors[returned]

        return run


def _plain(layout: Layout) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    return tuple(layout.shape), tuple(layout.strides), layout.dtype


def _by_place(
    launch: Callable[[Operands], object], names: Sequence[str]
) -> Callable[[list[Tensor]], object]:
    return lambda tensors: launch(dict(zip(names, tensors, strict=True)))


def _empty_beside(like: Tensor, *layout: Any) -> Tensor:
    return allocate([Layout(*layout)], like)[0]


def planned(
    build: Callable[..., Plan],
    layout: Callable[[Call[Form], str, torch.dtype], Layout],
    backend: str = "cpu",
) -> Planned[Form]:
    """Return a back end that keeps the plans of `build(call, inputs, *settings)`.

    The settings are the threads and the processor for "cpu", and for "triton" whether results
    must repeat. `layout(call, name, dtype)` gives the shape that an operand must have.
    """

    @functools.lru_cache(maxsize=512)
    def plan(
        call: Call[Form], described: tuple[tuple[str, Any], ...], on_cpu: bool, *settings: object
    ) -> Kernels:
        inputs = {name: Layout(*given) for name, given in described}
        for name, (shape, _, dtype) in inputs.items():
            if shape != (expected := layout(call, name, dtype).shape):
                raise ValueError(f"nthgrad: {name} must have shape {expected}, got {tuple(shape)}.")
        with reporting_failure(backend):
            return build(call, inputs, *settings).runner([*inputs], on_cpu)

    def find(call: Call[Form], operands: Operands) -> Kernels:
        described = tuple([(name, (t.shape, t.stride(), t.dtype)) for name, t in operands.items()])
        on_cpu = next(iter(operands.values())).is_cpu
        if backend == "cpu":
            return plan(call, described, on_cpu, available_threads(), target.host())
        return plan(call, described, on_cpu, torch.are_deterministic_algorithms_enabled())

    return Planned(find)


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
