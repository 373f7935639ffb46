"""The band form in plain PyTorch, one tap of every row at a time."""

import functools

import numpy as np
import torch
from torch import Tensor

from nthgrad._core.backends import PORTABLE
from nthgrad._core.calls import Call, Operands
from nthgrad.sampling._band import formulas
from nthgrad.sampling._band.form import Form, Sizes, band


@functools.lru_cache(maxsize=32)
def _table(call: Call[Form, Sizes], dtype: torch.dtype) -> tuple[formulas.Array, formulas.Array]:
    """Return each tap's index and weight for each row. Unused taps have the weight 0."""
    rows, columns, values = formulas.entries(call, dtype)
    order = np.argsort(rows, kind="stable")
    rows = rows[order]
    slots = np.arange(len(rows)) - np.searchsorted(rows, rows)
    shape = (
        slots.max(initial=-1) + 1,
        band.declare(call.form).lengths(call.wanted[0], call.sizes)[1][0],
    )
    indices, weights = np.zeros(shape, np.int64), np.zeros(shape)
    indices[slots, rows], weights[slots, rows] = columns[order], values[order]
    return indices, weights


def run(call: Call[Form, Sizes], operands: Operands) -> list[Tensor]:
    (data,), (result,) = operands.values(), band.allocate(call, operands)
    indices, weights = _table(call, data.dtype)
    result.zero_()
    pairs = torch.as_tensor(indices, device=data.device), data.new_tensor(weights[..., None])
    for index, weight in zip(*pairs, strict=True):
        result.addcmul_(data.index_select(1, index).masked_fill_(weight == 0, 0), weight)
    return [result]


band.register(PORTABLE, run)
