"""The elliptic form's CPU kernel, for real arguments. A task takes a range of vectors."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad._core.family import Call, Layout, Operands
from nthgrad._core.memory import empty_cpu
from nthgrad._jit import lanes
from nthgrad._jit.builder import Builder, Variable
from nthgrad._jit.compiler import compiled
from nthgrad._jit.launch import Launch
from nthgrad._jit.numbers import ELEMENTS, F32, F64, Element
from nthgrad._jit.plan import RESULT, Plan, planned, threads_for
from nthgrad._jit.target import Target
from nthgrad.special import _portable as portable
from nthgrad.special._form import Form, gradients, layout, order_of
from nthgrad.special._vectors import Vectors

# The fewest points at which each order repays its compilation, which grows with the order.
FEWEST_POINTS = {0: 0, 1: 0, 2: 1 << 14}
_WORK_PER_POINT = 32  # In multiply-adds from memory.


class _Spec(NamedTuple):
    form: Form
    inputs: tuple[tuple[str, Element], ...]
    wanted: tuple[str, ...]
    output: Element
    width: int


def write_elliptic(builder: Builder, spec: _Spec) -> None:
    width = spec.width
    machine = Vectors(builder, width, spec.output == F32)
    with builder.tasks() as task, builder.share(task, builder.integer("vectors")) as vector:
        start, given = vector * width, {}
        count = builder.integer("points") - start
        for name, element in spec.inputs:
            source = builder.pointer(name, element)
            loaded = Variable(builder.constant(0, element, width))
            for repeated in builder.either(builder.integer(f"{name} stride").eq(0)):
                loaded.value = (
                    source[0] if repeated else lanes.load_first(source + start, count, width)
                )
            given[name] = loaded.value.to(F64)
        results = gradients(machine, spec.form, given, spec.wanted)
        for name, result in zip(spec.wanted, results, strict=True):
            lanes.store_first(builder.pointer(RESULT + name, spec.output) + start, result, count)


class _Plan(Plan):
    def __init__(
        self, call: Call[Form], inputs: dict[str, Layout], threads: int, processor: Target
    ) -> None:
        dtype, (points,) = next(iter(inputs.values())).dtype, call.sizes
        super().__init__({name: layout(call, name, dtype) for name in call.wanted})
        if not points:
            return

        self.copies = {
            name: layout(call, name, given.dtype)
            for name, given in inputs.items()
            if given.strides[0] > 1
        }
        # A value's steps are one chain of square roots, so two vectors at once hide their latency.
        width = processor.lanes(F64) * (1 if order_of(inputs, call.wanted) else 2)
        threads = threads_for(points * _WORK_PER_POINT, threads)
        integers = {"points": points, "vectors": -(-points // width), "tasks": threads}
        integers |= {f"{name} stride": given.strides[0] for name, given in inputs.items()}
        elements = tuple((name, ELEMENTS[given.dtype]) for name, given in sorted(inputs.items()))
        spec = _Spec(call.form, elements, call.wanted, ELEMENTS[dtype], width)
        kernel = compiled(write_elliptic, spec, processor)
        self.launches.append(Launch(kernel, integers, threads, threads))


_run_kernel = planned(_Plan, layout)


def run(call: Call[Form], operands: Operands) -> Sequence[Tensor]:
    fewest = FEWEST_POINTS.get(order_of(operands, call.wanted))
    if call.form.is_complex or fewest is None or call.sizes[0] < fewest:
        return portable.run(call, operands)
    if "phi" in operands:  # PyTorch reduces even the largest angles exactly.
        phi = operands["phi"].double()
        sin, cos = (empty_cpu((len(phi),), (1,), torch.float64) for _ in range(2))
        operands = operands | {"sin": torch.sin(phi, out=sin), "cos": torch.cos(phi, out=cos)}
    return _run_kernel(call, operands)
