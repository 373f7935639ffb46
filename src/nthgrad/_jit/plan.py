"""A call on a tuned back end, worked out once for each combination of layouts."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, Protocol, runtime_checkable

import torch
from torch import Tensor

from nthgrad._core.backends import Backend, reporting_failure
from nthgrad._core.calls import Call, Form, Kernels, Operands, Planned, Sizes
from nthgrad._core.family import Family
from nthgrad._core.memory import empty_cpu
from nthgrad._core.operands import Layout, working_dtype

RESULT = "result "  # Marks the name of an output among a kernel's tensors.
FIELD_RESULT = RESULT + "field"


@runtime_checkable
class Launch(Protocol):
    def by_place(self, names: Sequence[str]) -> Callable[[list[Tensor]], None]:
        """Return a function of a list of tensors, which have these names."""


def inputs_and_wanted(tensors: Iterable[str]) -> tuple[list[str], list[str]]:
    """Sort a kernel's tensors into its operands, and the operands whose gradients it writes."""
    inputs = [name for name in tensors if not name.startswith(RESULT)]
    return inputs, [name.removeprefix(RESULT) for name in tensors if name not in inputs]


class Plan(Generic[Form, Sizes]):
    """What to copy, allocate and launch. A family fills it in, for one back end."""

    def __init__(
        self, family: Family[Form, Sizes], call: Call[Form, Sizes], inputs: dict[str, Layout]
    ) -> None:
        self.call, self.inputs, self.real = call, inputs, working_dtype(inputs)
        self._declared, self._copied = family.declare(call.form), set[str]()
        self.results = dict(zip(call.wanted, family.layouts(call, inputs), strict=True))
        # An output's buffer may have a wider dtype, and partial sums along a second axis.
        self.buffers = {RESULT + name: layout for name, layout in self.results.items()}
        self.constants: dict[str, Tensor] = {}
        self.launches: list[Launch | Callable[[Operands], object]] = []

    def require(self, is_readable: Callable[[str, Layout], object]) -> None:
        """Have each operand that the kernels cannot read copied first, to its declared layout."""
        for name, given in self.inputs.items():
            if not is_readable(name, given):
                self.inputs[name] = self._declared.layout(name, self.call.sizes, given.dtype)
                self._copied.add(name)

    def sum_in_parts(self, name: str, parts: int, dtype: torch.dtype) -> Layout:
        """Give a result's buffer a second axis, for this many partial sums."""
        (first, *shape), (step, *strides), _ = self.results[name]
        buffer = Layout((first, parts, *shape), (parts * step, step, *strides), dtype)
        self.buffers[RESULT + name] = buffer
        return buffer

    def runner(self, on_cpu: bool) -> Kernels:
        """Return the plan as a function of the operands, with all that can be done early done."""
        buffers, constants = [*map(_plain, self.buffers.values())], [*self.constants.values()]
        names = [*self.inputs, *self.constants, *self.buffers]
        copies = [(names.index(name), _plain(self.inputs[name])) for name in sorted(self._copied)]
        launches = [
            launch.by_place(names) if isinstance(launch, Launch) else _by_place(launch, names)
            for launch in self.launches
        ]
        outputs = [names.index(RESULT + name) for name in self.results]
        unfinished = [
            (place, result)
            for place, result in zip(outputs, self.results.values(), strict=True)
            if self.buffers[names[place]] != result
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
                output = tensors[place]
                tensors[place] = (output if output.ndim == len(shape) else output.sum(1)).to(dtype)
            return tensors[returned]

        return run


def _plain(layout: Layout) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    return tuple(layout.shape), tuple(layout.strides), layout.dtype


def _by_place(
    launch: Callable[[Operands], object], names: Sequence[str]
) -> Callable[[list[Tensor]], object]:
    return lambda tensors: launch(dict(zip(names, tensors, strict=True)))


def _empty_beside(
    like: Tensor, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> Tensor:
    return like.new_empty_strided(shape, strides, dtype=dtype)


def planned(
    family: Family[Form, Sizes], backend: Backend, fill: Callable[..., object]
) -> Planned[Form, Sizes]:
    """Return a function for `family.register`, which keeps the plans of `fill(plan, *settings)`."""

    @functools.lru_cache(maxsize=512)
    def kernels(
        call: Call[Form, Sizes],
        described: tuple[tuple[str, Any], ...],
        on_cpu: bool,
        *settings: object,
    ) -> Kernels:
        inputs, declared = {n: Layout(*given) for n, given in described}, family.declare(call.form)
        for name, (shape, _, dtype) in inputs.items():
            if shape != (expected := declared.layout(name, call.sizes, dtype).shape):
                raise ValueError(f"nthgrad: {name} must have shape {expected}, got {tuple(shape)}.")
        with reporting_failure(backend.name):
            fill(plan := Plan(family, call, inputs), *settings)
            return plan.runner(on_cpu)

    def find(call: Call[Form, Sizes], operands: Operands) -> Kernels:
        if len(devices := {tensor.device for tensor in operands.values()}) > 1:
            raise ValueError(f"nthgrad: a call's tensors must be on one device, got {devices}.")
        described = tuple([(name, (t.shape, t.stride(), t.dtype)) for name, t in operands.items()])
        return kernels(call, described, next(iter(operands.values())).is_cpu, *backend.settings())

    return Planned(find)


def register_plan(family: Family[Any, Any], backend: Backend, fill: Callable[..., object]) -> None:
    family.register(backend.name, planned(family, backend, fill))
