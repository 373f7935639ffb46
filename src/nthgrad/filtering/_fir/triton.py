"""The FIR form's Triton kernels. A lane takes one column of a few rows of the target."""

from collections.abc import Iterator
from typing import NamedTuple

from nthgrad._jit.numbers import ELEMENTS, Element
from nthgrad._jit.plan import RESULT, Plan, register_plan
from nthgrad._jit.triton.backend import TRITON
from nthgrad._jit.triton.launch import THREADS, Launch
from nthgrad._jit.triton.source import Offset, Program, Tile, Total, offset_in_parts
from nthgrad.filtering._fir.form import Axis, Form, Resampling, Sizes, resample

_ROWS = 8  # Neighbouring rows share their loads.
_MOST_UNROLLED_TAPS = 64


class _Spec(NamedTuple):
    view: Resampling  # Without its lengths, and with only that part of its padding that is fixed.
    real: Element
    channels_last: bool
    rows: int  # For each lane; 0 takes one row, in a loop over its taps.


class _Lanes:
    def __init__(self, program: Program, spec: _Spec) -> None:
        self._program, self._spec, blocks = program, spec, program.integer("blocks")
        self.group, self.block = program.number() // blocks, program.number() % blocks
        flat = self.block * THREADS + program.lanes((THREADS,), 0)
        self.present, self.place = flat < program.integer("lanes"), {}
        for axis in ("channel", "x", "y") if spec.channels_last else ("x", "y", "channel"):
            count = program.integer(f"{axis} count")
            self.place[axis], flat = flat % count, flat // count
        self._entry = flat

    def pixel(self, name: str, side: str, y: Tile, x: Tile) -> tuple[Offset, Tile]:
        """Return a pixel's offset, and whether it exists."""
        integer, indices = self._program.integer, (self._entry, self.place["channel"], y, x)
        strides = [integer(f"{name}.{axis}") for axis in range(5)]
        offset = offset_in_parts(self.group * strides[0], indices, strides[1:])
        across = self.present & x.is_index_of(integer(f"{side} width"))
        return offset, across & y.is_index_of(integer(f"{side} height"))

    def source(self, y: Tile, x: Tile, live: Tile | None) -> Tile:
        name = self._spec.view.source
        offset, exists = self.pixel(name, "source", y, x)
        mask = exists if live is None else exists & live
        return self._program.load(name, offset, mask).to(self._spec.real)

    def taps(self, side: str, target: Tile, *, unrolled: bool) -> Iterator[tuple[Tile, Tile, Tile]]:
        """Yield the taps of a pixel's phase: (place in the filter, source index, whether live)."""
        # The first source is ⌈(target · down − pad) / up⌉, found without dividing a negative.
        axis: Axis = getattr(self._spec.view, side)
        whole, rest = (self._program.integer(f"{side} {part}") for part in ("whole", "rest"))
        reach = target * axis.down + (axis.up - 1 - rest)
        first = reach // axis.up - whole
        phase = axis.up - 1 - reach % axis.up if axis.up > 1 else target.like(0)

        def tap(step: Tile | int) -> tuple[Tile, Tile, Tile]:
            t = phase + step * axis.up
            place = t if self._spec.view.correlate else axis.taps - 1 - t
            return (
                place,
                first.shifted(step) if isinstance(step, int) else first + step,
                t < axis.taps,
            )

        count = -(-axis.taps // axis.up)
        if unrolled:
            yield from map(tap, range(count))
        else:
            with self._program.loop(count) as step:
                yield tap(step)


def write_resample(program: Program, spec: _Spec) -> None:
    lanes, (_, target, rows, _, correlate) = _Lanes(program, spec), spec.view
    y, count = lanes.place["y"], spec.rows or 1
    sums = [Total(program, spec.real, (THREADS,)) for _ in range(count)]

    def weight(down: Tile | int, across: Tile, live: Tile) -> Tile:
        offset = lanes.group * program.integer("filter.0") + program.integer("filter.1") * down
        return program.load("filter", [offset, across * program.integer("filter.2")], live)

    for across, x, live in lanes.taps("columns", lanes.place["x"], unrolled=spec.rows > 0):
        if not spec.rows:
            for down, row, both in lanes.taps("rows", y, unrolled=False):
                both &= live
                sums[0].add(weight(down, across, both).to(spec.real) * lanes.source(row, x, both))
            continue
        blocks, pixels = count // rows.phases, {}
        top = y * (blocks * rows.stride) - program.integer("rows whole")
        for place, phase, shift in rows.live_taps(correlate):
            factor = weight(place, across, live).to(spec.real)
            for block in range(blocks):
                if (step := block * rows.stride + shift) not in pixels:
                    pixels[step] = lanes.source(top.shifted(step), x, live)
                sums[block * rows.phases + phase].add(factor * pixels[step])
    for number, total in enumerate(sums):
        row = (y * count - program.integer("rows before")).shifted(number)
        offset, exists = lanes.pixel(RESULT + target, "target", row, lanes.place["x"])
        program.store(RESULT + target, offset, total.value, exists)


def write_correlate(program: Program, spec: _Spec) -> None:
    """The filter's gradient, as one partial sum for each program."""
    lanes, (_, target, rows, columns, correlate) = _Lanes(program, spec), spec.view
    y, x, name = lanes.place["y"], lanes.place["x"], RESULT + "filter"
    given = program.load(target, *lanes.pixel(target, "target", y, x)).to(spec.real)
    with program.loop(rows.taps) as down, program.loop(columns.taps) as across:
        offset, sources, live = program.lanes((1,), 0), [], lanes.present
        for number, (axis, at, tap) in enumerate([(rows, y, down), (columns, x, across)], 2):
            spread = (
                at * axis.down + tap - program.integer("rows pad" if number == 2 else "columns pad")
            )
            live &= (spread >= 0) & (spread % axis.up).eq(0)
            sources.append(spread // axis.up)
            offset += (tap if correlate else axis.taps - 1 - tap) * program.integer(
                f"{name}.{number}"
            )
        offset += lanes.group * program.integer(f"{name}.0") + lanes.block * program.integer(
            f"{name}.1"
        )
        products = given * lanes.source(sources[0], sources[1], live)
        program.store(name, offset, products.where(live, 0).sum(0))


def _fill(plan: Plan[Form, Sizes], deterministic: bool) -> None:
    plan.launches += [_launch(plan, name) for name in plan.call.wanted]


def _launch(plan: Plan[Form, Sizes], wanted: str) -> Launch:
    call = plan.call
    view, (groups, batch, channels) = Resampling.of(call, wanted), call.sizes[:3]
    rows, columns, real = view.rows, view.columns, plan.real
    taps = rows.taps * -(-columns.taps // columns.up)
    unrolled = wanted != "filter" and rows.phases <= _ROWS and taps <= _MOST_UNROLLED_TAPS
    each = _ROWS // rows.phases * rows.phases if unrolled else 0
    # Unrolled taps depend on pad mod up. Starting some rows early makes that the same for any pad.
    early = range(rows.phases if unrolled else 1)
    before = min(early, key=lambda count: (rows.pad + count * rows.down) % rows.up)
    rows = rows._replace(pad=rows.pad + before * rows.down)
    bands = -(-(before + rows.target) // (each or 1))
    lanes = batch * channels * bands * columns.target
    blocks = -(-lanes // THREADS)
    if wanted == "filter":
        plan.sum_in_parts(wanted, blocks, real)
    integers = {
        "blocks": blocks,
        "lanes": lanes,
        "rows before": before,
        "channel count": channels,
        "x count": columns.target,
        "y count": bands,
        "source height": rows.source,
        "source width": columns.source,
        "target height": rows.target,
        "target width": columns.target,
    }
    for side, axis in (("rows", rows), ("columns", columns)):
        whole, rest = divmod(axis.pad, axis.up)
        integers |= {f"{side} pad": axis.pad, f"{side} whole": whole, f"{side} rest": rest}
    view = view._replace(
        rows=rows._replace(source=0, target=0, pad=rows.pad % rows.up * unrolled),
        columns=columns._replace(source=0, target=0, pad=0),
    )
    spec = _Spec(view, ELEMENTS[real], call.form.channels_last, each)
    tensors = plan.inputs | {RESULT + wanted: plan.buffers[RESULT + wanted]}
    write = write_correlate if wanted == "filter" else write_resample
    # A lane's first tap may lie this far outside, while another is inside.
    reaches = [(a.target + 2 * _ROWS) * a.down + abs(a.pad) + a.taps for a in (rows, columns)]
    steps = (step for given in tensors.values() for step in given.strides[3:])
    margin = 2 * _ROWS * rows.down + rows.taps + columns.taps
    integers["reach"] = max(*reaches, margin * max(steps))
    last = [f"{name}.{len(given.shape) - 1}" for name, given in tensors.items()]
    return Launch(write, spec, tensors, integers, groups * blocks, often_one=last)


register_plan(resample, TRITON, _fill)
