"""The band form in plain PyTorch, one tap of every row at a time."""

import torch
from torch import Tensor

from nthgrad._core.backends import PORTABLE
from nthgrad._core.memory import with_sign
from nthgrad._stencils.rounding import as_dtype
from nthgrad.sampling._band import running, tables


def _apply(data: Tensor, result: Tensor, matrices: running.Matrices, real: torch.dtype) -> None:
    copies = running.only_picks(matrices) and data.dtype == result.dtype
    data = with_sign(data) if copies else data.to(real)
    for axis, matrix in running.shrinking_first(matrices):
        total, spread = None, (-1, *[1] * (data.ndim - axis - 1))
        for pixels, weights in zip(*tables.taps(matrix, data.device, real), strict=True):
            term = data.index_select(axis, pixels.clamp(min=0))
            term.masked_fill_(((pixels < 0) | (weights == 0)).view(spread), 0)
            term = term if copies else term.mul_(weights.view(spread))
            total = term if total is None else total.add_(term)
        assert total is not None
        data = total
    result.copy_(data.view(result.dtype) if copies else as_dtype(data, result.dtype))


running.register(PORTABLE, _apply)
