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
from nthgrad.sampling._tensor_stencils import Stencils, pieces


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
    for points in pieces(count, sizes.batch * taps, sizes.channels):
        piece = _Piece(call, inputs, points, dtype)
        for name, result in results.items():
            if name == "field":
                piece.splat(totals[name])
            elif name in JET:
                for component in components([name], call.form.dims):
                    entry = piece.sample(component)
                    for place in component.places:
                        _at(result, place)[:, points] = entry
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


def _at(jet: Tensor, place: Sequence[int]) -> Tensor:
    """Return a view of one entry of a gradient or a Hessian."""
    for index in place:
        jet = jet.select(3, index)
    return jet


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
            cells = [
                axis.at_pixel(index + flow, self._scalar(1))
                for axis, index, flow in zip(axes, self._indices, position, strict=True)
            ]
        else:
            cells = [axis.at_coordinate(x) for axis, x in zip(axes, position, strict=True)]
        directions = {name: self._vector(name) for name in direction_names(inputs)}
        self._stencils = Stencils(form.mode, axes, cells, directions)
        self._entries = torch.arange(self._sizes.batch, device=self._device).view(-1, 1, 1)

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

    @functools.cached_property
    def _taps(self) -> Tensor:
        taps = self._inputs["field"][self._entries, *self._stencils.pixels]
        return self._stencils.masked(taps.to(self._dtype))

    @functools.cached_property
    def _jet(self) -> dict[Component, Tensor]:
        return {
            component: functools.reduce(
                torch.add,
                [
                    _at(self._inputs[component.name], place)[:, self._points, None].to(self._dtype)
                    for place in component.places
                ],
            )
            for component in components(self._inputs, self._form.dims)
        }

    @functools.cached_property
    def _dots(self) -> dict[Component, Tensor]:
        return {
            component: (self._taps * value).sum(-1, keepdim=True)
            for component, value in self._jet.items()
        }

    def sample(self, component: Component) -> Tensor:
        return self._stencils.derivative(self._taps, component.axes)

    def point_gradient(self, name: str) -> Tensor:
        """Return the gradient in `position` or in a direction, point by point."""
        terms = [
            self._stencils.gradient(dots, component.axes, name)
            for component, dots in self._dots.items()
        ]
        return functools.reduce(torch.add, terms)

    def matrix_gradient(self, name: str) -> Tensor:
        lattice = torch.stack([*self._lattice, torch.ones_like(self._lattice[0])], -1)
        return (self.point_gradient(name)[..., None] * lattice[:, None]).sum(1)

    def splat(self, field: Tensor) -> None:
        rows = self._entries
        for index, size in zip(self._stencils.pixels, self._sizes.field, strict=True):
            rows = rows * size + index
        for component, value in self._jet.items():
            self._stencils.splat(field.flatten(0, -2), rows, value, component.axes)
