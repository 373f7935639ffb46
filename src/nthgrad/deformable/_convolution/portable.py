"""Deformable convolution, one tile of the columns at a time.

A tile is sampled by the chosen back end's own kernels, and multiplied by the shared product. So
this file serves every back end.
"""

import math
from types import EllipsisType

import torch
from torch import Tensor

from nthgrad._core.backends import PORTABLE
from nthgrad._core.calls import Call, Operands
from nthgrad._core.kept import kept
from nthgrad._core.operands import declared_as, working_dtype
from nthgrad._core.private import dispatcher
from nthgrad._products.choice import matmul
from nthgrad._stencils.axis import position_dtype
from nthgrad.deformable._convolution import form
from nthgrad.deformable._convolution.form import Form, Sizes, convolve
from nthgrad.sampling._sample.form import sample

_CPU_TILE, _GPU_TILE = 1 << 20, 1 << 26  # Elements of the columns.
_places = kept(form.places)


def run(call: Call[Form, Sizes], operands: Operands) -> list[Tensor]:
    sizes, like = call.sizes, operands["offset"]
    pixels, per_pixel = math.prod(sizes.points), sizes.channels * math.prod(call.form.kernel)
    most = _CPU_TILE if like.is_cpu else _GPU_TILE
    if "input" in call.wanted:  # Each tile splats into a whole image of its own.
        most = max(most, sizes.channels * math.prod(sizes.field))
    step = -(-pixels // -(-pixels * per_pixel // max(most, per_pixel)))
    entries = max(1, most // max(pixels * per_pixel, sizes.channels * math.prod(sizes.field)))
    with torch.no_grad(), dispatcher.without_autocast():
        tiles = _Tiles(call, operands)
        for first in range(0, sizes.batch, entries):
            tiles.run(
                slice(first, first + entries), [slice(p, p + step) for p in range(0, pixels, step)]
            )
        return tiles.finish()


class _Tiles:
    def __init__(self, call: Call[Form, Sizes], operands: Operands) -> None:
        self._call, self._operands, dims = call, operands, len(call.form.kernel)
        self._real = position_dtype(working_dtype(operands), call.sizes.field)
        self._places = _places(call.form, call.sizes.points, operands["offset"].device, self._real)
        self._results = dict(zip(call.wanted, convolve.allocate(call, operands), strict=True))
        self._given, self._wanted = (
            {n: t.flatten(-dims) for n, t in each.items() if n not in ("input", "weight")}
            for each in (operands, self._results)
        )
        if "weight" in operands:
            self._weight = form.as_matrices(operands["weight"].to(self._real), call.sizes)
        if "weight" in call.wanted:
            zeros = torch.zeros_like(self._results["weight"], dtype=self._real)
            self._weight_gradient = form.as_matrices(zeros, call.sizes)

    def run(self, entries: slice, tiles: list[slice]) -> None:
        field, total = {}, None
        if "input" in self._operands:
            images = self._operands["input"][entries].unflatten(1, (self._call.sizes.groups, -1))
            interleaved = images.movedim(2, -1).to(self._real).contiguous()
            field["field"] = interleaved.flatten(0, 1).movedim(-1, 1)
        for pixels in tiles:
            splatted = self._tile(field, (entries, ..., pixels))
            total = splatted if total is None or splatted is None else total.add_(splatted)
        if total is not None:
            self._results["input"][entries].view(total.shape).copy_(total)

    def _tile(self, field: Operands, tile: tuple[slice, EllipsisType, slice]) -> Tensor | None:
        """Fill in the tile's part of the results, and return its part of the input's gradient."""
        call, given = self._call, {n: t[tile].to(self._real) for n, t in self._given.items()}
        points = {
            name.replace("offset", "position"): form.as_points(offset)
            for name, offset in given.items()
            if declared_as(name) == "offset"
        }
        points["position"] = self._places[tile[-1]] + points["position"]
        points = {name: tensor.flatten(1, 2) for name, tensor in points.items()}
        mask = given["mask"].flatten(0, 1).mT.flatten(1)[..., None] if "mask" in given else None

        def by_sampler(wanted: list[str], **more: Tensor) -> list[Tensor]:
            sampling = form.sampler_call(call, points["position"], (*wanted,))
            return [*sample(sampling, points | field | more)]

        def store(name: str, by_point: Tensor) -> None:
            part = self._wanted[name][tile]
            part.copy_(by_point.view(*part.shape[:2], -1, *part.shape[2:-1]).movedim(2, -1))

        wanted, moved = {*call.wanted}, [n for n in call.wanted if declared_as(n) == "offset"]
        if wanted != {"output"}:
            cotangent = given["output"].unflatten(
                1, (call.sizes.channels // call.sizes.filter_channels, -1)
            )
        if wanted - {"output", "weight"}:
            shares = form.from_columns(matmul(cotangent.mT, self._weight), call)
        if wanted & {"output", "weight", "mask"}:
            samples = by_sampler(["value"])[0].mT
            if "mask" in wanted:
                store("mask", (samples * shares).sum(2))
            if wanted & {"output", "weight"}:
                columns = form.as_columns(samples if mask is None else samples.mul_(mask), call)
            if "output" in wanted:
                self._wanted["output"][tile] = matmul(columns, self._weight.mT).mT.flatten(1, 2)
            if "weight" in wanted:
                self._weight_gradient += matmul(cotangent, columns).sum(0)
        if not (moved or "input" in wanted):
            return None
        names = [name.replace("offset", "position") for name in moved] + ["field"] * (
            "input" in wanted
        )
        found = by_sampler(names, value=(shares if mask is None else shares.mul_(mask)).mT)
        for name, gradient in zip(moved, found, strict=False):
            store(name, gradient.flip(2))
        return found[-1] if "input" in wanted else None

    def finish(self) -> list[Tensor]:
        if "weight" in self._results:
            by_tap = self._results["weight"].movedim(1, -1)
            by_tap.copy_(self._weight_gradient.view(by_tap.shape))
        return [*self._results.values()]


convolve.register(PORTABLE, run)
