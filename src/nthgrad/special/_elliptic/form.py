"""The scalar whose gradients are an elliptic integral f and all its derivatives:

    T = Σ_points Re( conj(value) · Dᵏf(arguments)[u₁, …, u_k] )

Arguments are named as in the signature. Direction j has a part "x:j" for each argument x that it
moves, so an argument that is a constant has its partials left out. Operands are flat, and a
complex one has a last axis for its two parts, which keeps T a real function of real operands.
"""

import functools
import math
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from nthgrad._core.family import Family
from nthgrad._core.operands import Declaration, Operand, declared_as, direction_of, directions
from nthgrad.special._elliptic.formulas import carlson, legendre
from nthgrad.special._elliptic.formulas.series import Index, Lanes, Machine, shifted

VALUE = "value"
PARAMETERS = {
    "elliprc": ("x", "y"),
    "elliprd": ("x", "y", "z"),
    "elliprf": ("x", "y", "z"),
    "elliprg": ("x", "y", "z"),
    "elliprj": ("x", "y", "z", "p"),
    "ellipk": ("m",),
    "ellipe": ("m",),
    "ellipd": ("m",),
    "ellippi": ("n", "m"),
    "ellipkinc": ("phi", "m"),
    "ellipeinc": ("phi", "m"),
    "ellipdinc": ("phi", "m"),
    "ellippiinc": ("n", "phi", "m"),
}


class Form(NamedTuple):
    function: str
    is_complex: bool

    @property
    def is_carlsons(self) -> bool:
        return self.function.startswith("ellipr")

    @property
    def variables(self) -> tuple[str, ...]:
        """What a multi-index counts."""
        return PARAMETERS[self.function if self.is_carlsons else "ellippiinc"]


class Sizes(NamedTuple):
    points: int


def _declare(form: Form) -> Declaration:
    axes = ("points", 2) if form.is_complex else ("points",)
    operands = dict.fromkeys(PARAMETERS[form.function], Operand("point", axes))
    operands |= dict.fromkeys(("sin", "cos"), Operand("constant", axes))  # Of phi, for kernels.
    return Declaration(operands | {VALUE: Operand("linear", axes)}, stacks=("points",))


elliptic = Family("elliptic", Form, Sizes, _declare)


def order_of(form: Form, names: Iterable[str], wanted: Iterable[str]) -> int:
    return len(directions(names)) + any(name in PARAMETERS[form.function] for name in wanted)


def _weights(form: Form, operands: Mapping[str, Lanes], name: str) -> dict[Index, Lanes]:
    """Return what multiplies each partial of f in the gradient `name`, with None for 1."""
    variable = declared_as(name)
    weights: dict[Index, Lanes] = {tuple(int(v == variable) for v in form.variables): None}
    for direction in directions(operands):
        if direction == direction_of(name):
            continue
        lower, weights = weights, {}
        for place, variable in enumerate(form.variables):
            if (part := operands.get(f"{variable}:{direction}")) is not None:
                for index, weight in lower.items():
                    term = part if weight is None else weight * part
                    raised = shifted(index, place, 1)
                    weights[raised] = weights[raised] + term if raised in weights else term
    return weights


def partials_needed(form: Form, names: Collection[str], wanted: Sequence[str]) -> tuple[Index, ...]:
    ones = dict.fromkeys(names, 1)
    return tuple(sorted({index for name in wanted for index in _weights(form, ones, name)}))


def _times(partial: Lanes, weight: Lanes) -> Lanes:
    """An infinite partial along which nothing moves adds nothing. NaN stays NaN."""
    if weight is None:
        return partial
    return (partial * weight).where(~(weight.eq(0) & partial.abs().eq(math.inf)), 0)


def gradients(
    machine: Machine, form: Form, operands: Mapping[str, Lanes], wanted: Sequence[str]
) -> list[Lanes]:
    """Return T's wanted gradients. With "phi" among the operands come its "sin" and "cos"."""
    indices = partials_needed(form, operands, wanted)
    if form.is_carlsons:
        arguments = [operands[name] for name in form.variables]
        partials = carlson.partials(machine, form.function, arguments, indices)
    else:
        found = legendre.partials(machine, form.function, operands, indices)
        partials = dict(zip(indices, found, strict=True))
    results = []
    for name in wanted:
        terms = [
            _times(partials[i], weight) for i, weight in _weights(form, operands, name).items()
        ]
        total = functools.reduce(operator.add, terms)
        if name != VALUE:
            total = _times(total.conj() if form.is_complex else total, operands[VALUE])
        results.append(total)
    return results
