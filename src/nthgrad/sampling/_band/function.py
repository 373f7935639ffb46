"""Resampling a tensor axis by axis."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from nthgrad._core import arrays, backends
from nthgrad._core.calls import Call
from nthgrad._core.memory import dense_strides, empty_cpu, laid_out, nesting, with_sign
from nthgrad._jit.llvm.backend import serves_values_of
from nthgrad._stencils.modes import ALL_MODES
from nthgrad._stencils.rounding import as_dtype, working_for
from nthgrad.sampling import _outside
from nthgrad.sampling._band import running
from nthgrad.sampling._band.cpu import plan
from nthgrad.sampling._band.form import Band, Form, Sizes, bands
from nthgrad.sampling._band.formulas import Matrix

Passes = Mapping[int, tuple[Band, int]]  # By axis: the matrix, and the axis's new length.
_Box = dict[int, tuple[int, int]]  # By axis: where a range starts and stops.


def along_axes(
    data: Tensor,
    passes: Passes,
    dtype: torch.dtype | None = None,
    *,
    real: torch.dtype | None = None,
    fill: _outside.Fill = 0.0,
    edge: float | None = None,
    truncates: bool = False,
) -> Tensor:
    """Return a new tensor, whose axes lie in memory as those of `data` do.

    Args:
        dtype: Of the result. None keeps the data's.
        real: Of the sums.
        fill: What lies outside. A tensor broadcasts against the result.
        edge: A target that lies further than this beyond the outermost pixels is the fill alone.
        truncates: Whether an integer result drops its fraction.
    """
    dtype, shape = dtype or data.dtype, [*data.shape]
    real = arrays.widest(data, real or working_for(data.dtype, dtype))
    for axis, (_, length) in passes.items():
        shape[axis] = length
    box = {} if edge is None else _inside(data, passes, edge)
    if box:
        passes = {
            axis: (band._replace(before=band.before + box[axis][0]), box[axis][1] - box[axis][0])
            if axis in box
            else (band, length)
            for axis, (band, length) in passes.items()
        }
    is_simple = not isinstance(fill, Tensor) and torch.uint64 not in (data.dtype, dtype)
    if is_simple and not (fill and dtype == torch.int64) and serves_values_of(data):
        assert not isinstance(fill, Tensor)
        part = result = empty_cpu((*shape,), dense_strides(shape, nesting(data)), dtype)
        outside = _outside.in_dtype(fill, dtype) if box else 0
        for axis, (start, stop) in box.items():
            for low, high in (0, start), (stop, shape[axis]):
                if low < high:
                    part.narrow(axis, low, high - low).fill_(outside)
            part = part.narrow(axis, start, stop - start)
        if part.numel():
            matrices: list[Matrix | None] = [None] * len(shape)
            for axis, (band, length) in passes.items():
                matrices[axis] = running.ready(band, data.shape[axis], length)
            plan.apply(data, part, matrices, real, fill, truncates)
        return result
    return _in_operators(data, passes, dtype, real, fill, truncates, box, shape)


def _inside(data: Tensor, passes: Passes, edge: float) -> _Box:
    """Return the targets within the edge, along each axis that has others."""
    box = {}
    for axis, (band, length) in passes.items():
        last = data.shape[axis] - 1
        reach = edge + _outside.ROUNDING * (last + 1)
        start, stop = 0, length if -reach <= band.after <= last + reach else 0
        if band.scale:
            ends = [(x - band.after) / band.scale - band.before for x in (-reach, last + reach)]
            start = math.ceil(min(max(min(ends), 0), length))
            stop = max(start, math.floor(min(max(*ends, -1), length - 1)) + 1)
        if (start, stop) != (0, length):
            box[axis] = start, stop
    return box


def _in_operators(
    data: Tensor,
    passes: Passes,
    dtype: torch.dtype,
    real: torch.dtype,
    fill: _outside.Fill,
    truncates: bool,
    box: _Box,
    shape: Sequence[int],
) -> Tensor:
    """The operator is linear, so the fill is added afterwards."""
    picks = all(b.kind == "interpolate" and ALL_MODES[b.mode].taps == 1 for b, _ in passes.values())
    open_axes = [axis for axis, (band, _) in passes.items() if band.boundary == "grid-constant"]
    open_axes = open_axes if isinstance(fill, Tensor) or fill else []
    if picks and dtype == data.dtype:
        found = _product(signed := with_sign(data), passes, signed.dtype, real)
        result = found if signed.dtype == dtype else found.view(dtype)
    else:
        data = data.to(real) if data.dtype == torch.uint64 else data
        is_final = not (open_axes or truncates or dtype == torch.uint64)
        result = _product(data, passes, dtype if is_final else real, real)
    if open_axes:
        inside, total = data.new_ones((), dtype=real), 1.0
        for axis, (band, _) in passes.items():
            lengths = [n if place == axis else 1 for place, n in enumerate(data.shape)]
            ones, own = data.new_ones(lengths, dtype=real), sum(band.weights or [1.0])
            share = _product(ones, {axis: passes[axis]}, real, real) if axis in open_axes else own
            inside, total = inside * share, total * own
        if picks:
            result = _outside.where(inside > 0, result, fill)
        else:
            result = _outside.blended(result, inside, _outside.as_tensor(fill, result), total)
    result = as_dtype(result, dtype, truncates)
    for axis, (start, stop) in box.items():
        before, after = (
            _outside.as_tensor(fill, result).expand(
                *result.shape[:axis], n, *result.shape[axis + 1 :]
            )
            for n in (start, shape[axis] - stop)
        )
        result = torch.cat([before, result, after], axis)
    return laid_out(result, nesting(data)) if box or open_axes else result


def _product(data: Tensor, passes: Passes, dtype: torch.dtype, real: torch.dtype) -> Tensor:
    order = nesting(data)
    data = data if dtype.is_floating_point else data.detach()
    names = [str(each).removeprefix("torch.") for each in (data.dtype, dtype, real)]
    form = Form((*((*passes[a][0],) if a in passes else None for a in order),), (*names,))  # type: ignore[arg-type]
    source = (*(data.shape[a] for a in order),)
    target = (*(passes[a][1] if a in passes else data.shape[a] for a in order),)
    call = Call(form, Sizes((), source, target), ("output",), backends.choice.name)
    if order == [*range(data.ndim)]:
        return bands(call, {"input": data})[0]
    (result,) = bands(call, {"input": data.permute(order)})
    return result.permute([order.index(axis) for axis in range(data.ndim)])
