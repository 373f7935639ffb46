"""The scalar whose gradients are the fused activation φ and all its derivatives:

    T = Σ value · φ⁽ᵐ⁾(input + bias) · Π_j (input_j + bias_j)

for m directions j. Each direction, like the argument itself, has either part or both.
Biases are (group, channel), and all else is (group, outer, channel, inner). Only `vmap` makes
more than one group.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad._core.family import Call, Layout
from nthgrad._core.memory import dense_strides, flat_stride
from nthgrad._jit.formulas import T
from nthgrad.filtering._activation.formulas import Activation


class Form(NamedTuple):
    act: str
    numbers: tuple[str, ...]  # Alpha, gain and perhaps the clamp, as `float.hex` writes them.

    def floats(self) -> list[float]:
        return [float.fromhex(number) for number in self.numbers]


def is_bias(name: str) -> bool:
    return name.startswith("bias")


def factor_of(name: str) -> str:
    """Return "" for the argument's parts, a direction's number for its parts, or "value"."""
    return name.removeprefix("input").removeprefix("bias")


def directions(names: Iterable[str]) -> list[str]:
    return sorted({factor_of(name) for name in names} - {"", "value"})


def gradients(
    activation: Activation, operands: Mapping[str, T], wanted: Sequence[str]
) -> dict[str, T]:
    """Return the wanted gradients element by element, before a bias's are summed."""
    factors: dict[str, T] = {}
    for name, part in operands.items():
        factor = factor_of(name)
        factors[factor] = factors[factor] + part if factor in factors else part
    x, order = factors.pop(""), len(directions(operands))
    derivative: Callable[[int], T] = functools.cache(lambda m: activation.derivative(x, m))
    results: dict[str, T] = {}
    for factor in dict.fromkeys(map(factor_of, wanted)):
        others = [part for name, part in factors.items() if name != factor]
        results[factor] = functools.reduce(operator.mul, others, derivative(order + (factor == "")))
    return {name: results[factor_of(name)] for name in wanted}


def layout(call: Call[Form], name: str, dtype: torch.dtype) -> Layout:
    shape = call.sizes[::2] if is_bias(name) else call.sizes
    return Layout(shape, dense_strides(shape, range(len(shape))), dtype)


def scattered(call: Call[Form], inputs: Mapping[str, Layout]) -> dict[str, Layout]:
    """Return a dense layout for each operand whose groups are not contiguous."""
    return {
        name: layout(call, name, dtype)
        for name, (shape, strides, dtype) in inputs.items()
        if flat_stride(shape[1:], strides[1:]) != 1
    }


def output_layouts(call: Call[Form], operands: Mapping[str, Tensor | Layout]) -> list[Layout]:
    return [layout(call, name, operands.get(name, operands["input"]).dtype) for name in call.wanted]
