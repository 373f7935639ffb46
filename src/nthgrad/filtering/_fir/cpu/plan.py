"""The FIR form on the CPU: a strip kernel where one suits, or else tiles and tables of taps."""

import itertools
import math
from collections import defaultdict
from typing import NamedTuple

import torch

from nthgrad._core.operands import Layout
from nthgrad._jit.llvm.backend import CPU, threads_for
from nthgrad._jit.llvm.compiler import compiled
from nthgrad._jit.llvm.launch import Launch
from nthgrad._jit.llvm.target import Target
from nthgrad._jit.numbers import ELEMENTS
from nthgrad._jit.plan import RESULT, Plan, register_plan
from nthgrad.filtering._fir.cpu import kernels, strip_plan
from nthgrad.filtering._fir.cpu.kernels import MOST_WAYS, VECTORS, Side, Spec
from nthgrad.filtering._fir.cpu.strip_plan import StripJob, Strips
from nthgrad.filtering._fir.form import Axis, Form, Resampling, Sizes, Tap, resample

_TILE_ELEMENTS = 8192  # Over all phases of the source and the target.
_ROW_ELEMENTS = 1024
_LONGEST_RUN = 7  # Its weights, the sums and a load fit in 16 registers.


class _Cover(NamedTuple):
    """How tiles cover one axis. Lengths count in blocks, which hold one pixel of every phase."""

    axis: Axis
    taps: list[Tap]  # With shifts counted from `origin`.
    origin: int
    halo: int
    blocks: int
    tile: int

    @staticmethod
    def of(axis: Axis, correlate: bool, room: int, multiple: int = 1) -> "_Cover":
        taps = axis.live_taps(correlate)
        origin = min((tap.shift for tap in taps), default=0)
        taps = [tap._replace(shift=tap.shift - origin) for tap in taps]
        halo = max((tap.shift for tap in taps), default=0) // axis.stride
        blocks = -(-axis.target // axis.phases)
        tiles = max(1, round(blocks / max(1, room, 3 * halo)))
        tile = -(-blocks // tiles)
        if tiles > 1 and tile > multiple // 2:
            tile = round(tile / multiple) * multiple
        return _Cover(axis, taps, origin, halo, blocks, tile)

    def groups(self) -> list[list[Tap]]:
        """Group the taps that join the same two phases. Each group's blocks are consecutive."""
        groups = defaultdict(list)
        for tap in self.taps:
            groups[tap.phase, tap.shift % self.axis.stride].append(tap)
        return [*groups.values()]

    def integers(self, name: str) -> dict[str, int]:
        return {
            f"{name} blocks": self.blocks,
            f"{name} tile": self.tile,
            f"{name} count": -(-self.blocks // self.tile),
            f"source.{name} length": self.axis.source,
            f"source.{name} phases": self.axis.stride,
            f"source.{name} origin": self.origin,
            f"source.{name} halo": self.halo,
            f"target.{name} length": self.axis.target,
            f"target.{name} phases": self.axis.phases,
            f"target.{name} origin": 0,
            f"target.{name} halo": 0,
        }


class _Sums(NamedTuple):
    """Where the vectors lie that are summed at once: one below another, or end to end."""

    run: int  # How many taps share their loads.
    spacing: int  # From one vector to the next.
    span: int  # How much of that gap holds results.

    @staticmethod
    def of(y: _Cover, span: int, pitch: int, width: int) -> "_Sums":
        common = math.gcd(*map(len, y.groups()))
        run = max(length for length in range(1, _LONGEST_RUN + 1) if common % length == 0)
        padded = -(-y.tile // VECTORS) * VECTORS * -(-span // width) * width
        # Stacked vectors share loads, but round a tile up along both axes.
        if run > 1 and padded < 1.5 * y.tile * pitch:
            return _Sums(run, pitch, span)
        return _Sums(1, width, width)


class _Planner:
    def __init__(self, plan: Plan[Form, Sizes], threads: int, processor: Target) -> None:
        call, inputs, (*_, rows, columns) = plan.call, plan.inputs, plan.call.sizes
        self._plan, self._call, self._processor, self._real = plan, call, processor, plan.real
        self._unit = call.sizes.channels if call.form.channels_last else 1  # Elements in a pixel.
        plan.require(lambda name, given: name == "filter" or self._has_dense_rows(given))
        pixels = max(rows.source * columns.source, rows.target * columns.target)
        self._threads = threads_for(math.prod(call.sizes[:3]) * pixels, threads)
        for name in call.wanted:
            if strips := self._choose_strips(name, inputs):
                self._add_strips(name, strips)
            else:
                self._add_tiles(name, inputs)

    def _has_dense_rows(self, image: Layout) -> bool:
        (*_, width), (_, _, channel, _, pixel) = image.shape, image.strides
        return (width == 1 or pixel == self._unit) and (self._unit == 1 or channel == 1)

    def _choose_strips(self, wanted: str, inputs: dict[str, Layout]) -> Strips | None:
        if wanted == "filter":
            return None
        view = Resampling.of(self._call, wanted)
        layouts = inputs[view.source], self._plan.results[wanted], inputs["filter"]
        return strip_plan.choose(StripJob(view, *layouts, self._unit, self._real, self._processor))

    def _add_strips(self, wanted: str, strips: Strips) -> None:
        sources = {"source": Resampling.of(self._call, wanted).source, "target": RESULT + wanted}
        for name, table in strips.tables.items():
            sources[name] = f"{wanted} {name}"
            self._plan.constants[sources[name]] = torch.tensor(
                table, dtype=torch.int64, device="cpu"
            )
        self._reserve_scratch(strips.integers.get("scratch size", 0))
        kernel = compiled(strips.write, strips.spec, self._processor)
        integers = strips.integers | {"tasks": self._threads}
        self._plan.launches.append(Launch(kernel, integers, self._threads, self._threads, sources))

    def _reserve_scratch(self, size: int) -> None:
        """Give each thread at least `size` elements. The launches take turns with them."""
        reserved = self._plan.buffers["scratch"].shape[0] if "scratch" in self._plan.buffers else 0
        if self._threads * size > reserved:
            self._plan.buffers["scratch"] = Layout((self._threads * size,), (1,), self._real)

    def _add_tiles(self, wanted: str, inputs: dict[str, Layout]) -> None:
        view, (groups, batch, channels) = Resampling.of(self._call, wanted), self._call.sizes[:3]
        sources = {"source": view.source, "target": view.target}
        sources |= {name: f"{wanted} {name}" for name in ("taps", "bounds")}
        if wanted == "filter":
            write, filter = kernels.write_correlate, self._plan.results[wanted]
            sources["partials"] = RESULT + wanted
            self._plan.sum_in_parts(wanted, self._threads, torch.float64)
        else:
            filter = inputs["filter"]
            write, sources["target"] = kernels.write_resample, RESULT + wanted

        integers = self._tiling(view, filter, sources)
        integers |= {
            "groups": groups,
            "entry count": batch,
            "channel count": channels // self._unit,
        }
        integers |= {"tasks": self._threads, "unit": self._unit}
        integers |= {"filter.0": filter.strides[0], "filter size": math.prod(filter.shape[1:])}
        counts = [integers[f"{axis} count"] for axis in ("x", "y", "channel", "entry")]
        integers["tiles"] = groups * math.prod(counts)
        sides = []
        for side in ("source", "target"):
            image = (inputs | self._plan.buffers)[sources[side]]
            names = [f"{side}.{axis}" for axis in ("group", "entry", "channel", "row")]
            integers |= dict(zip(names, image.strides, strict=False))
            tile_rows = integers["y tile"] * integers[f"{side}.y phases"]
            integers[f"{side}.ahead"] = image.strides[3] * tile_rows  # What to prefetch.
            phases = integers[f"{side}.x phases"]
            shuffled = phases <= (MOST_WAYS if self._unit == 1 else 1)
            sides.append(Side(ELEMENTS[image.dtype], phases if shuffled else 0))
        real, run = ELEMENTS[self._real], integers["run"]
        spec = Spec(sides[0], sides[1], ELEMENTS[filter.dtype], real, run)
        kernel = compiled(write, spec, self._processor)
        self._plan.launches.append(Launch(kernel, integers, self._threads, self._threads, sources))

    def _tiling(self, view: Resampling, filter: Layout, names: dict[str, str]) -> dict[str, int]:
        """Lay out the scratch memory, make the tables of taps, and return their integers."""
        _, _, rows, columns, correlate = view
        arrays, phases = rows.stride * columns.stride, rows.phases * columns.phases
        x = _Cover.of(columns, correlate, _ROW_ELEMENTS // self._unit)
        pitch = (x.tile + x.halo) * self._unit
        y = _Cover.of(rows, correlate, _TILE_ELEMENTS // (arrays + phases) // pitch, VECTORS)
        # Whole vectors run past the end of each array, and whole steps past the last one.
        width = self._processor.lanes(ELEMENTS[self._real])
        source_size, target_size = (
            (height * pitch // width + 2) * width for height in (y.tile + y.halo, y.tile)
        )
        sums = _Sums.of(y, x.tile * self._unit, pitch, width)
        by_phase: list[list[tuple[int, int]]] = [[] for _ in range(phases)]
        for across, down in itertools.product(x.taps, itertools.chain(*y.groups())):
            row, row_phase = divmod(down.shift, rows.stride)
            column, column_phase = divmod(across.shift, columns.stride)
            array = (row_phase * columns.stride + column_phase) * source_size
            place = down.place * filter.strides[1] + across.place * filter.strides[2]
            entry = array + row * pitch + column * self._unit, place
            by_phase[down.phase * columns.phases + across.phase].append(entry)
        taps = [entry for entries in by_phase for entry in entries]
        bounds = [0, *itertools.accumulate(map(len, by_phase))]
        for name, table in (("taps", taps), ("bounds", bounds)):
            self._plan.constants[names[name]] = torch.tensor(table, dtype=torch.int64, device="cpu")

        target_start = arrays * source_size
        overrun = (VECTORS * sums.spacing // width + 1) * width
        weights = target_start + phases * target_size + overrun
        size = weights + (len(taps) // width + 1) * width
        self._reserve_scratch(size)
        return {
            **x.integers("x"),
            **y.integers("y"),
            **sums._asdict(),
            "pitch": pitch,
            "phase count": phases,
            "tap count": len(taps),
            "scratch size": size,
            "source.scratch": 0,
            "source.phase size": source_size,
            "target.scratch": target_start,
            "target.phase size": target_size,
            "weights": weights,
        }


register_plan(resample, CPU, _Planner)
