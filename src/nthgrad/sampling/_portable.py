"""The sampling form in plain PyTorch, for any device.

Inside, tensors are laid out as (batch, point, tap, channel), less the axes that they lack.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from nthgrad._core.family import Call, Operands, allocate
from nthgrad.sampling import _stencil
from nthgrad.sampling._form import (
    JET,
    Component,
    Form,
    Sizes,
    components,
    direction_names,
    is_positional,
    output_layouts,
    working_dtype,
)

# Points are taken in pieces, so that no temporary holds many more elements than this.
_PIECE_ELEMENTS = 1 << 23


def run(call: Call[Form], operands: Operands) -> list[Tensor]:
    outputs = allocate(output_layouts(call, operands), operands["position"])
    sizes = Sizes.of(call)
    count = math.prod(sizes.points)
    if not sizes.batch * sizes.channels * count:
        return [output.zero_() for output in outputs]

    dtype = working_dtype(call, [tensor.dtype for tensor in operands.values()])
    inputs = {name: _arranged(call, name, tensor) for name, tensor in operands.items()}
    results = {
        name: _arranged(call, name, output)
        for name, output in zip(call.wanted, outputs, strict=True)
    }
    totals = {
        name: result.new_zeros(result.shape, dtype=dtype)
        for name, result in results.items()
        if name == "field" or (is_positional(name) and call.form.source == "affine")
    }
    taps = len(_stencil.MODES[call.form.mode]) ** call.form.dims
    step = max(1, _PIECE_ELEMENTS // (sizes.batch * taps * (sizes.channels + 4)))
    for start in range(0, count, step):
        points = slice(start, min(start + step, count))
        piece = _Piece(call, inputs, points, dtype)
        for name, result in results.items():
            if name == "field":
                piece.splat(totals[name])
            elif name in JET:
                for component in components([name], call.form.dims):
                    entry = piece.sample(component)
                    for place in component.places:
                        result[:, points, :, *place].copy_(entry)
            elif name in totals:
                totals[name] += piece.matrix_gradient(name)
            else:
                result[:, points] = piece.point_gradient(name)
    for name, total in totals.items():
        results[name].copy_(total)
    return outputs


def _arranged(call: Call[Form], name: str, tensor: Tensor) -> Tensor:
    """Flatten the points and move channels behind them. For an output this is a view."""
    rank = len(Sizes.of(call).points)
    if name == "field":
        return tensor.movedim(1, -1)
    if name in JET or call.form.source == "flow":
        return tensor.flatten(2, 1 + rank).transpose(1, 2)
    return tensor.flatten(1, rank) if call.form.source == "grid" else tensor


def _outer(per_axis: Sequence[Tensor]) -> Sequence[Tensor]:
    """Give each axis's taps a tensor axis of their own, x last, so that they broadcast."""
    dims = len(per_axis)
    return [
        taps.unflatten(2, [-1 if other == axis else 1 for other in reversed(range(dims))])
        for axis, taps in enumerate(per_axis)
    ]


class _Piece:
    """A range of points, located in the field."""

    def __init__(
        self, call: Call[Form], inputs: Operands, points: slice, dtype: torch.dtype
    ) -> None:
        self._form, self._sizes = call.form, Sizes.of(call)
        self._inputs, self._points, self._dtype = inputs, points, dtype
        self._device = inputs["position"].device
        form, aligned = call.form, self._scalar(call.form.aligned)
        axes = [
            _stencil.Axis(self._scalar(size), aligned, form.mode, form.padding)
            for size in reversed(self._sizes.field)
        ]
        position = self._vector("position")
        if form.source == "flow":
            self._cells = [
                axis.at_pixel(index + flow, self._scalar(1))
                for axis, index, flow in zip(axes, self._indices, position, strict=True)
            ]
        else:
            self._cells = [axis.at_coordinate(x) for axis, x in zip(axes, position, strict=True)]
        self._directions = {name: self._vector(name) for name in direction_names(inputs)}

        pixels = [axis.pixels(cell.first) for axis, cell in zip(axes, self._cells, strict=True)]
        self._pixels = _outer([torch.stack([i for i, _ in taps], -1).long() for taps in pixels])
        counted = _outer([torch.stack([counts for _, counts in taps], -1) for taps in pixels])
        defined = functools.reduce(torch.logical_and, [cell.defined for cell in self._cells])
        self._counted = functools.reduce(torch.logical_and, counted).flatten(2) & defined[..., None]
        self._entries = torch.arange(self._sizes.batch, device=self._device)
        self._entries = self._entries.view(-1, 1, *[1] * form.dims)
        self._reaches = self._counted.any(-1, keepdim=True)
        self._blank = self._scalar(0).where(defined, math.nan)[..., None]

    def _scalar(self, number: float) -> Tensor:
        # Some devices divide by a Python number through its reciprocal, which rounds otherwise.
        return torch.full((), number, dtype=self._dtype, device=self._device)

    @functools.cached_property
    def _indices(self) -> list[Tensor]:
        """Each point's index along the output's axes, x first."""
        flat = torch.arange(self._points.start, self._points.stop, device=self._device)
        indices = []
        for length in reversed(self._sizes.points):
            indices.append((flat % length).to(self._dtype))
            flat = flat // length
        return indices

    @functools.cached_property
    def _lattice(self) -> list[Tensor]:
        aligned = self._scalar(self._form.aligned)
        return [
            _stencil.lattice_coordinate(index, self._scalar(length), aligned)
            for index, length in zip(self._indices, reversed(self._sizes.points), strict=True)
        ]

    def _vector(self, name: str) -> Sequence[Tensor]:
        if self._form.source == "affine":
            rows = self._inputs[name].to(self._dtype)[..., None].unbind(1)
            return [_stencil.apply_affine(row.unbind(1), self._lattice) for row in rows]
        return self._inputs[name][:, self._points].to(self._dtype).unbind(-1)

    def _weights(self, axes: Sequence[int], without: str = "") -> Tensor:
        """Return each tap's weight in the derivative along the directions and `axes`."""
        mode = self._form.mode
        directions = [vector for name, vector in self._directions.items() if name != without]
        terms = _stencil.expand(mode, [cell.gain for cell in self._cells], directions, axes)
        total = torch.zeros_like(self._counted, dtype=self._dtype)
        zero = total.new_zeros(total.shape[:2])
        for orders, coefficient in terms.items():
            per_axis = [
                torch.stack([zero + w for w in _stencil.weights(mode, cell.fraction, order)], -1)
                for cell, order in zip(self._cells, orders, strict=True)
            ]
            product = functools.reduce(torch.mul, _outer(per_axis)).flatten(2)
            total += (zero + coefficient)[..., None] * product
        return total

    @functools.cached_property
    def _taps(self) -> Tensor:
        taps = self._inputs["field"][self._entries, *reversed(self._pixels)].flatten(2, -2)
        return taps.to(self._dtype).where(self._counted[..., None], 0)

    @functools.cached_property
    def _jet(self) -> dict[Component, Tensor]:
        return {
            component: functools.reduce(
                torch.add,
                [
                    self._inputs[component.name][:, self._points, None, :, *place].to(self._dtype)
                    for place in component.places
                ],
            )
            for component in components(self._inputs, self._form.dims)
        }

    @functools.cached_property
    def _dots(self) -> dict[Component, Tensor]:
        return {component: (self._taps * value).sum(-1) for component, value in self._jet.items()}

    def _vanishes(self, axes: Sequence[int], without: str = "") -> bool:
        count = len(self._directions) - (without in self._directions)
        return _stencil.vanishes(self._form.mode, self._form.dims, count, axes)

    def sample(self, component: Component) -> Tensor:
        if self._vanishes(component.axes):
            return self._blank
        sums = (self._weights(component.axes)[..., None] * self._taps).sum(2)
        return sums.where(self._reaches, self._blank)

    def point_gradient(self, name: str) -> Tensor:
        """Return the gradient in `position` or in a direction, point by point."""
        gradient = self._blank.new_zeros(*self._blank.shape[:2], self._form.dims)
        for axis in range(self._form.dims):
            for component in self._jet:
                if not self._vanishes(axes := (*component.axes, axis), name):
                    gradient[..., axis] += (self._weights(axes, name) * self._dots[component]).sum(
                        2
                    )
        return gradient.where(self._reaches, self._blank)

    def matrix_gradient(self, name: str) -> Tensor:
        lattice = torch.stack([*self._lattice, torch.ones_like(self._lattice[0])], -1)
        return (self.point_gradient(name)[..., None] * lattice[:, None]).sum(1)

    def splat(self, field: Tensor) -> None:
        terms = [
            self._weights(component.axes)[..., None] * value
            for component, value in self._jet.items()
            if not self._vanishes(component.axes)
        ]
        if terms:
            shares = functools.reduce(torch.add, terms).where(self._counted[..., None], 0)
            rows = self._entries
            for index, size in zip(reversed(self._pixels), self._sizes.field, strict=True):
                rows = rows * size + index
            field.flatten(0, -2).index_add_(0, rows.flatten(), shares.flatten(0, 2))
