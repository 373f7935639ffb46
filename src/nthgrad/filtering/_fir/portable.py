"""The FIR form in plain PyTorch: one strided multiply-add for each tap."""

import itertools
from collections.abc import Iterator

from torch import Tensor

from nthgrad._core.backends import PORTABLE
from nthgrad._core.calls import Call, Operands, allocate
from nthgrad._core.operands import working_dtype
from nthgrad.filtering._fir.form import Axis, Form, Resampling, Sizes, resample


def run(call: Call[Form, Sizes], operands: Operands) -> list[Tensor]:
    _, _, rows, columns, correlate = Resampling.of(call)
    taps = [*itertools.product(_overlaps(rows, correlate), _overlaps(columns, correlate))]
    dtype, layouts = working_dtype(operands), resample.layouts(call, operands)
    given = {name: tensor.to(dtype) for name, tensor in operands.items()}
    totals = allocate([own._replace(dtype=dtype) for own in layouts], next(iter(given.values())))
    for name, total in zip(call.wanted, totals, strict=True):
        total.zero_()
        for (ty, in_y, out_y), (tx, in_x, out_x) in taps:
            place = slice(None), ty, tx, None, None, None, None
            if name == "output":
                total[..., out_y, out_x].addcmul_(
                    given["input"][..., in_y, in_x], given["filter"][place]
                )
            elif name == "input":
                total[..., in_y, in_x].addcmul_(
                    given["output"][..., out_y, out_x], given["filter"][place]
                )
            else:
                products = given["input"][..., in_y, in_x] * given["output"][..., out_y, out_x]
                total[:, ty, tx] = products.sum((1, 2, 3, 4))
    return [total.to(own.dtype) for total, own in zip(totals, layouts, strict=True)]


def _overlaps(axis: Axis, correlate: bool) -> Iterator[tuple[int, slice, slice]]:
    """Yield each tap's index, with the source and target pixels that it joins."""
    for index, phase, shift in axis.live_taps(correlate):
        first = max(0, -(shift // axis.stride))
        end = min(-((shift - axis.source) // axis.stride), -((phase - axis.target) // axis.phases))
        if first < end:
            source, target = (
                slice(first * step + offset, (end - 1) * step + offset + 1, step)
                for step, offset in ((axis.stride, shift), (axis.phases, phase))
            )
            yield index, source, target


resample.register(PORTABLE, run)
