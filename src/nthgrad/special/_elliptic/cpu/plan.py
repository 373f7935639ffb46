"""The elliptic form's CPU kernel, for real arguments. A task takes a range of vectors."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad._core.calls import Call, Operands
from nthgrad._core.memory import empty_cpu
from nthgrad._jit.llvm import lanes
from nthgrad._jit.llvm.backend import CPU, threads_for
from nthgrad._jit.llvm.builder import Builder, Variable
from nthgrad._jit.llvm.compiler import compiled
from nthgrad._jit.llvm.launch import Launch
from nthgrad._jit.llvm.target import Target
from nthgrad._jit.numbers import ELEMENTS, F32, F64, Element
from nthgrad._jit.plan import RESULT, Plan, planned
from nthgrad.special._elliptic import portable
from nthgrad.special._elliptic.cpu.vectors import Vectors
from nthgrad.special._elliptic.form import Form, Sizes, elliptic, gradients, order_of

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


def _fill(plan: Plan[Form, Sizes], threads: int, processor: Target) -> None:
    (form, (points,), wanted, _), inputs = plan.call, plan.inputs
    plan.require(lambda _, given: given.strides[0] <= 1)
    # A value's steps are one chain of square roots, so two vectors at once hide their latency.
    width = processor.lanes(F64) * (1 if order_of(form, inputs, wanted) else 2)
    threads = threads_for(points * _WORK_PER_POINT, threads)
    integers = {"points": points, "vectors": -(-points // width), "tasks": threads}
    integers |= {f"{name} stride": given.strides[0] for name, given in inputs.items()}
    elements = tuple((name, ELEMENTS[given.dtype]) for name, given in sorted(inputs.items()))
    spec = _Spec(form, elements, wanted, ELEMENTS[plan.results[wanted[0]].dtype], width)
    plan.launches.append(
        Launch(compiled(write_elliptic, spec, processor), integers, threads, threads)
    )


_run_kernel = planned(elliptic, CPU, _fill)


def run(call: Call[Form, Sizes], operands: Operands) -> Sequence[Tensor]:
    fewest = FEWEST_POINTS.get(order_of(call.form, operands, call.wanted))
    if call.form.is_complex or fewest is None or call.sizes.points < fewest:
        return portable.run(call, operands)
    if "phi" in operands:  # PyTorch reduces even the largest angles exactly.
        phi = operands["phi"].double()
        sin, cos = (empty_cpu((len(phi),), (1,), torch.float64) for _ in range(2))
        operands = operands | {"sin": torch.sin(phi, out=sin), "cos": torch.cos(phi, out=cos)}
    return _run_kernel(call, operands)


elliptic.register(CPU.name, run)
