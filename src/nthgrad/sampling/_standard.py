"""Sampling and splatting in operators that ONNX has, with no loop over a length."""

import math

import torch
from torch import Tensor

from nthgrad._core.family import Call, Operands, require_plain_call
from nthgrad.sampling import _stencil
from nthgrad.sampling._affine import affine_points, pixel_indices
from nthgrad.sampling._form import JET, Form, Sizes, components
from nthgrad.sampling._standard_taps import Taps

# PyTorch's codes for what ONNX's GridSample has.
_MODES = {"bilinear": 0, "nearest": 1, "bicubic": 2}
_PADDINGS = {"zeros": 0, "border": 1, "reflection": 2}


def run(call: Call[Form], operands: Operands) -> list[Tensor]:
    splats = call.wanted == ("field",)
    source = "value" if splats else "field"
    require_plain_call(call, operands, ("position", source), ("field",) if splats else JET)
    data, position = operands[source], operands["position"]
    real = torch.promote_types(data.dtype, torch.float32)
    if call.wanted == ("value",) and _is_native(call):
        outputs = [_sample_natively(call, data.to(real), position.to(real))]
    elif splats:
        outputs = [_splat(call, data.to(real), position.to(real))]
    else:
        outputs = _sample_jet(call, data.to(real), position.to(real))
    return [output.to(data.dtype) for output in outputs]


def grid_sampler(image: Tensor, grid: Tensor, mode: str, padding: str, aligned: bool) -> Tensor:
    """Call PyTorch's own sampler, by a name that `nthgrad.patch` leaves alone."""
    samples: Tensor = torch.ops.aten.grid_sampler(
        image, grid, _MODES[mode], _PADDINGS[padding], aligned
    )
    return samples


def _is_native(call: Call[Form]) -> bool:
    form, sizes = call.form, Sizes.of(call)
    # A flow counts in pixels, which a trip through GridSample's coordinates would round.
    if form.source == "flow" or len(sizes.points) != form.dims:
        return False
    if form.mode == "bicubic" and form.dims == 3:
        return False
    if form.padding == "reflection":
        if (
            form.aligned and 1 in sizes.field
        ):  # Older ONNX Runtimes give NaN where mirrors coincide.
            return False
        if not form.aligned and form.mode == "nearest":  # It breaks ties before it reflects.
            return False
    return form.mode in _MODES and form.padding in _PADDINGS


def _grid(call: Call[Form], position: Tensor) -> Tensor:
    if call.form.source == "affine":
        return affine_points(position, Sizes.of(call).points, call.form.aligned)
    return position


def _sample_natively(call: Call[Form], field: Tensor, position: Tensor) -> Tensor:
    grid, options = _grid(call, position), (call.form.mode, call.form.padding, call.form.aligned)
    if call.form.dims > 1:
        return grid_sampler(field, grid, *options)
    on_one_row = torch.cat([grid, torch.zeros_like(grid)], -1)[:, None]
    return grid_sampler(field[:, :, None], on_one_row, *options).squeeze(2)


def _locate(call: Call[Form], position: Tensor) -> Taps:
    form, sizes = call.form, Sizes.of(call)
    aligned = position.new_full((), int(form.aligned))
    axes = [
        _stencil.Axis(position.new_full((), size), aligned, form.mode, form.padding)
        for size in reversed(sizes.field)
    ]
    if form.source == "flow":
        pixels = map(torch.add, pixel_indices(sizes.points, position), position.unbind(1))
        one = position.new_ones(())
        cells = [axis.at_pixel(x, one) for axis, x in zip(axes, pixels, strict=True)]
    else:
        coordinates = _grid(call, position).unbind(-1)
        cells = [axis.at_coordinate(x) for axis, x in zip(axes, coordinates, strict=True)]
    return Taps(form.mode, axes, cells)


def _sample_jet(call: Call[Form], field: Tensor, position: Tensor) -> list[Tensor]:
    taps, dims, jet = _locate(call, position), call.form.dims, []
    data = taps.gather(field.flatten(2).transpose(1, 2), taps.pixels)
    for name in call.wanted:
        entries: dict[tuple[int, ...], Tensor] = {}
        for component in components([name], dims):
            entry = taps.derivative(data, component.axes)
            entries |= dict.fromkeys(component.places, entry.movedim(entry.ndim - 1, 1))
        stacked = torch.stack([entries[place] for place in sorted(entries)], -1)
        jet.append(stacked.reshape(*stacked.shape[:-1], *[dims] * JET.index(name)))
    return jet


def _splat(call: Call[Form], values: Tensor, position: Tensor) -> Tensor:
    batch, channels, field, _ = Sizes.of(call)
    blank = values.new_zeros(batch, math.prod(field), channels)
    total = _locate(call, position).scatter(blank, values.movedim(1, values.ndim - 1))
    return total.transpose(1, 2).reshape(batch, channels, *field)
