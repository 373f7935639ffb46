"""Our own operators. Their kernels give any partial derivative in one call."""

import functools
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.calls import Call
from nthgrad._core.family import FAMILIES
from nthgrad._core.operands import directions
from nthgrad._core.private import lowering
from nthgrad._taylor.algebra import Monomial
from nthgrad._taylor.jet import Jet, value_of
from nthgrad._taylor.rules import fallback
from nthgrad._taylor.rules.elementwise import polynomial
from nthgrad.sampling._sample.form import JET, sample
from nthgrad.special._elliptic.form import elliptic


def any_family(operator: Any, tensors: list[Any], header: str, lengths: list[int]) -> Any:
    family = FAMILIES[lowering.schema_of(operator).name.removeprefix("nthgrad::")]
    call, operands = family.unpacked(tensors, header, lengths)
    declared, jets = (
        family.declare(call.form),
        [n for n in operands if isinstance(operands[n], Jet)],
    )
    is_value = call.wanted == ("value",)
    if family is sample and is_value and jets == ["position"] and call.form.source == "grid":
        return [_sample(call, operands)]
    is_elementwise = family is elliptic and is_value and not call.form.is_complex
    if is_elementwise and not directions(operands):
        return [_elliptic(call, operands, jets)]
    is_multilinear = not declared.with_role(jets, "point")
    most = len({*map(declared.factor, jets)}) if is_multilinear else None
    return fallback.up_to(most, operator, tensors, header, lengths)


def _sample(call: Call[Any, Any], operands: dict[str, Any]) -> Jet:
    position: Jet = operands["position"]
    given, order = operands | {"position": position.value}, position.algebra.order
    first = len(directions(operands))

    @functools.cache
    def along(axes: Monomial) -> list[Tensor]:
        units = torch.eye(position.shape[-1], dtype=position.dtype, device=position.stack.device)
        moves = {
            f"position:{n}": units[a].expand(position.shape) for n, a in enumerate(axes, first)
        }
        return [*sample(call._replace(wanted=JET[2:] if axes else JET[: order + 1]), given | moves)]

    def partial(monomial: Monomial) -> Tensor:
        rest, last = monomial[:-2], monomial[-2:]
        index: Any = ..., *last
        return along(rest)[0 if rest else len(last)][index]

    coordinates = [position.of(each.unsqueeze(2)) for each in position.stack.unbind(-1)]
    return polynomial(along(())[0], partial, coordinates, order)


def _elliptic(call: Call[Any, Any], operands: dict[str, Any], names: list[str]) -> Jet:
    given = {name: value_of(operand) for name, operand in operands.items()}
    ones, jets = torch.ones_like(given[names[0]]), [operands[name] for name in names]

    def partial(monomial: Monomial) -> Tensor:
        return elliptic(call, given | {f"{names[a]}:{n}": ones for n, a in enumerate(monomial)})[0]

    return polynomial(partial(()), partial, jets, jets[0].algebra.order)
