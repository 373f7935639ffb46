"""Sampling in plain PyTorch, for any device.

Inside, tensors are laid out as (batch, point, channel or coordinate), with any other axes last.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from nthgrad._core.backends import PORTABLE
from nthgrad._core.calls import Call, Operands
from nthgrad._core.operands import working_dtype
from nthgrad._stencils import tensors
from nthgrad._stencils.taps import Stencils, flat_index, total
from nthgrad.sampling._sample.form import (
    JET,
    Component,
    Form,
    Gradients,
    Sizes,
    is_positional,
    locate,
    real_dtype,
    sample,
    unravel,
)


def run(call: Call[Form, Sizes], operands: Operands) -> list[Tensor]:
    sampler = Sampler(call, operands, real_dtype(call, working_dtype(operands)))
    outputs = dict(zip(call.wanted, sample.allocate(call, operands), strict=True))
    sums: Operands = {}
    batch, channels, _, points = call.sizes
    for piece in tensors.pieces(math.prod(points), batch * call.form.taps, channels):
        for name, result in sampler.gradients(piece).items():
            if is_positional(name) and call.form.source == "affine":
                sums[name] = result + sums.get(name, 0)
            else:
                sampler.arranged(name, outputs[name])[:, piece] = result
    if "field" in outputs:
        sums["field"] = sampler.splatted()
    return [output.copy_(sums[n]) if n in sums else output for n, output in outputs.items()]


class Sampler:
    def __init__(self, call: Call[Form, Sizes], operands: Operands, real: torch.dtype) -> None:
        self._call, self._real, position = call, real, operands["position"]
        self._inputs = {name: self.arranged(name, tensor) for name, tensor in operands.items()}
        form, (batch, channels, field, points) = call.form, call.sizes
        # Some devices divide by a Python number through its reciprocal, which rounds otherwise.
        self._aligned = position.new_full((), int(form.aligned), dtype=real)
        self._field, self._points = (
            [position.new_full((), length, dtype=torch.int64) for length in reversed(lengths)]
            for lengths in (field, () if form.source == "grid" else points)
        )
        self._axes = [form.axis(size.to(real), self._aligned) for size in self._field]
        self._starts = torch.arange(batch, device=position.device)[:, None, None] * math.prod(field)
        if self._points:
            self._numbers = torch.arange(math.prod(points), device=position.device)[:, None]
        if "field" in call.wanted:
            self._sums = position.new_zeros(batch * math.prod(field), channels, dtype=real)

    def arranged(self, name: str, tensor: Tensor) -> Tensor:
        """For an output this is a view. A field becomes a table (pixel, channel)."""
        rank, source = len(self._call.sizes.points), self._call.form.source
        if name == "field":
            return tensor.flatten(2).transpose(1, 2).flatten(0, 1)
        if name in JET or source == "flow":
            return tensor.flatten(2, 1 + rank).transpose(1, 2)
        return tensor.flatten(1, rank) if source == "grid" else tensor.flatten(1)[:, None]

    def splatted(self) -> Tensor:
        batch, channels, field, _ = self._call.sizes
        planes = self._sums.reshape(batch, math.prod(field), channels).transpose(1, 2)
        return planes.reshape(batch, channels, *field)

    def gradients(self, piece: slice) -> Operands:
        """Splat a range of points, and return their share of the other wanted gradients."""
        call, real, inputs = self._call, self._real, self._inputs

        def coordinates(name: str) -> Sequence[Tensor]:
            own = inputs[name] if call.form.source == "affine" else inputs[name][:, piece]
            return own.to(real).unsqueeze(-1).unbind(2)

        def entry(component: Component) -> Tensor:
            own = inputs[component.name][:, piece].to(real)
            return total(functools.reduce(_select, place, own) for place in component.places)

        def rows(indices: Sequence[Tensor]) -> Tensor:
            return flat_index(indices, self._field) + self._starts

        digits = unravel(self._numbers[piece], self._points) if self._points else ()
        places = [(index.to(real), length.to(real)) for index, length in digits]
        cells, directions, lattice = locate(
            call.form, self._axes, self._aligned, places, inputs, coordinates
        )
        stencils = Stencils(tensors.Tensors(), [*zip(self._axes, cells, strict=True)], directions)
        gradients = Gradients(stencils, inputs, call.wanted)
        samples, slopes = gradients.of_channels(
            {component: entry(component) for component in gradients.given},
            lambda indices, mask: tensors.load(inputs["field"], rows(indices), mask).to(real),
            lambda indices, share, mask: tensors.add(self._sums, rows(indices), share, mask),
        )

        results, dims = {}, call.form.dims
        for name in (name for name in call.wanted if name in JET):
            entries = {p: t for c, t in samples.items() if c.name == name for p in c.places}
            whole = [
                entries[place].expand(-1, -1, call.sizes.channels) for place in sorted(entries)
            ]
            stacked = torch.stack(whole, -1)
            results[name] = stacked.reshape(*stacked.shape[:3], *[dims] * JET.index(name))
        for name in filter(is_positional, call.wanted):
            summed = {d: slope.sum(-1, True) for (n, d), slope in slopes.items() if n == name}
            results[name] = torch.cat([stencils.blanked(summed.get(d)) for d in range(dims)], -1)
            if lattice:
                columns = torch.cat([*lattice, torch.ones_like(lattice[0])], -1)
                results[name] = (results[name][..., None] * columns[:, None]).sum(1)
        return results


def _select(jet: Tensor, index: int) -> Tensor:
    return jet.select(3, index)


sample.register(PORTABLE, run)
