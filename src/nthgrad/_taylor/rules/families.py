"""Our own operators. Their kernels give any partial derivative in one call."""

from typing import Any

import torch
from torch import Tensor

from nthgrad._core.calls import Call
from nthgrad._core.family import FAMILIES, Family
from nthgrad._core.operands import directions
from nthgrad._core.private import lowering
from nthgrad._taylor.algebra import Monomial
from nthgrad._taylor.jet import Jet, value_of
from nthgrad._taylor.rules import fallback, sampling
from nthgrad._taylor.rules.elementwise import polynomial
from nthgrad.filtering._activation.form import activate
from nthgrad.sampling._sample.form import sample
from nthgrad.special._elliptic.form import elliptic


def any_family(operator: Any, tensors: list[Any], header: str, lengths: list[int]) -> Any:
    family = FAMILIES[lowering.schema_of(operator).name.removeprefix("nthgrad::")]
    call, operands = family.unpacked(tensors, header, lengths)
    declared, jets = (
        family.declare(call.form),
        [n for n in operands if isinstance(operands[n], Jet)],
    )
    if call.wanted == ("value",) and not directions(operands):
        position: object = operands.get("position")
        if (
            family is sample
            and isinstance(position, Jet)
            and all(0 not in t.shape for t in tensors)
        ):
            return [sampling.sampled(call, operands["field"], position)]
        is_elliptic = family is elliptic and not call.form.is_complex
        if is_elliptic or (family is activate and jets == ["input"]):
            return [_elementwise(family, call, operands, jets)]
    is_multilinear = not declared.with_role(jets, "point")
    most = len({*map(declared.factor, jets)}) if is_multilinear else None
    return fallback.up_to(most, operator, tensors, header, lengths)


def _elementwise(
    family: Family[Any, Any], call: Call[Any, Any], operands: dict[str, Any], names: list[str]
) -> Jet:
    given = {name: value_of(operand) for name, operand in operands.items()}
    ones, jets = torch.ones_like(given[names[0]]), [operands[name] for name in names]

    def partial(monomial: Monomial) -> Tensor:
        return family(call, given | {f"{names[a]}:{n}": ones for n, a in enumerate(monomial)})[0]

    return polynomial(partial(()), partial, jets, jets[0].algebra.order)
