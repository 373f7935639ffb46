"""The operator `band`, which took one axis. Programs that version 0.1 exported hold it."""

import ast

import torch
from torch import Tensor

from nthgrad.sampling._band.form import Band
from nthgrad.sampling._band.function import along_axes
from nthgrad.sampling._prefilter import for_padded_coefficients

_LIBRARY = torch.library.Library("nthgrad", "FRAGMENT")
_LIBRARY.define("band(Tensor[] operands, str header, SymInt[] sizes) -> Tensor[]")


def _band(operands: list[Tensor], header: str, sizes: list[int]) -> list[Tensor]:
    (kind, mode, boundary, *numbers), names, wanted, _ = ast.literal_eval(header)
    outer, source, target, inner = sizes
    edge = 0.0 if boundary == "constant" else None
    boundary = {"border": "nearest", "constant": "mirror"}.get(boundary, boundary)

    def product(data: Tensor) -> Tensor:
        if kind == "prefilter":
            return for_padded_coefficients(data, 1, mode, boundary).contiguous()
        passes = {1: (Band(kind, mode, boundary, *numbers), target)}
        return along_axes(data, passes, edge=edge).contiguous()

    if wanted == ("output",):
        return [product(operands[names.index("input")])]
    cotangent = operands[names.index("output")]
    pull = torch.func.vjp(product, cotangent.new_zeros(outer, source, inner))[1]
    return [pull(cotangent)[0].contiguous()]


_LIBRARY.impl("band", _band, "CompositeImplicitAutograd")
