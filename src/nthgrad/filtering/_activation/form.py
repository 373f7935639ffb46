"""The scalar whose gradients are the fused activation φ and all its derivatives:

    T = Σ value · φ(input + bias)

A direction has a part for the input, for the bias, or for both. Only `vmap` makes more than one
group.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from nthgrad._core.family import Family
from nthgrad._core.memory import flat_stride
from nthgrad._core.operands import Declaration, Layout, Operand, declared_as, directions
from nthgrad._jit.formulas import T, like
from nthgrad.filtering._activation.formulas import Activation

# A leaky ReLU's derivatives need only these two bits of each element, so a call without a bias
# can return them, to be saved. Bit i of word w is for element 32 w + i of a group.
BITS, WORD = ("is positive", "is clamped"), 32


class Form(NamedTuple):
    act: str
    numbers: tuple[str, ...]  # Alpha, gain and perhaps the clamp, as `float.hex` writes them.

    def floats(self) -> list[float]:
        return [float.fromhex(number) for number in self.numbers]


class Sizes(NamedTuple):
    groups: int
    outer: int
    channels: int
    inner: int

    @property
    def words(self) -> int:
        return (self.inner + WORD - 1) // WORD


_DECLARED = Declaration(
    {
        "input": Operand("point", Sizes._fields),
        "bias": Operand("point", ("groups", "channels")),
        "value": Operand("linear", Sizes._fields, ("input",)),
        **dict.fromkeys(BITS, Operand("summary", ("groups", "words"), torch.int32)),
    },
    stacks=("groups",),
)
activate = Family("activate", Form, Sizes, lambda _: _DECLARED)


def is_bias(name: str) -> bool:
    return declared_as(name) == "bias"


def has_bits(names: Iterable[str]) -> bool:
    return BITS[0] in names


def has_dense_groups(_: str, given: Layout) -> bool:
    return flat_stride(given.shape[1:], given.strides[1:]) == 1


def gradients(
    activation: Activation, operands: Mapping[str, T], wanted: Sequence[str]
) -> dict[str, T]:
    """Return the wanted gradients element by element, before a bias's are summed.

    The `BITS` are masks here.
    """
    factors: dict[str, T] = {}
    for name, part in operands.items():
        if name not in BITS:
            factor = _DECLARED.factor(name)
            factors[factor] = factors[factor] + part if factor in factors else part
    if has_bits(operands):  # Any x on the same side of zero will do.
        x = like(next(iter(factors.values())), 1).where(operands[BITS[0]], -1)
        activation = activation._replace(clamp=None)
    else:
        x = factors.pop("")
    derivative: Callable[[int], T] = functools.cache(lambda m: activation.derivative(x, m))
    results: dict[str, T] = {}
    for factor in dict.fromkeys(map(_DECLARED.factor, wanted)):
        if factor in BITS:
            results[factor] = x > 0 if factor == BITS[0] else activation.is_clamped(x)
            continue
        slope = derivative(len(directions([*operands, *wanted])) + (factor == ""))
        if BITS[1] in operands:
            slope = slope.where(~operands[BITS[1]], 0)
        others = [part for name, part in factors.items() if name != factor]
        results[factor] = functools.reduce(operator.mul, others, slope)
    return {name: results[_DECLARED.factor(name)] for name in wanted}
