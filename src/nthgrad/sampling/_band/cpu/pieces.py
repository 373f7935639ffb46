"""The kernel that lists a matrix's rows for one *piece* of its targets.

The kernel of `tiles.py` calls it as it goes, so no table grows with the length of an axis.
"""

from typing import NamedTuple

from nthgrad._jit.llvm import lanes
from nthgrad._jit.llvm.builder import Builder, Variable
from nthgrad._jit.llvm.values import Index, Pointer, Value
from nthgrad._jit.numbers import F64, I32, I64, Element
from nthgrad.sampling._band import formulas
from nthgrad.sampling._band.formulas import Matrix, Numbers

_SPARE = 16  # Elements after each array, for whole vectors.
# An axis's arguments, which this kernel and the tiles' share. The last three are reals.
WORDS = (
    *("piece", "room", "pieces", "taps", "source", "target", "step", "result step", "tap step"),
    *("target step", "table", "kernel", "weights", "firsts", "rows", "before", "scale", "after"),
)


class Spec(NamedTuple):
    kind: str
    mode: str
    boundary: str
    real: Element
    has_line: bool  # Whether it acts on a line, so that only the places outside need their pixels.


def table_bytes(matrix: Matrix, piece: int, room: int) -> int:
    weights = matrix.taps * (1 if matrix.kind == "correlate" else piece)
    return 8 * (3 + room + piece + weights + 3 * _SPARE) // 64 * 64 + 64


class Table:
    """Up to `piece` targets, which read up to `room` places. Those count from the lowest."""

    def __init__(self, address: Value, piece: Value, room: Value, real: Element) -> None:
        self._header = Pointer.at(address, I64)
        self.pixels = self._header + 3  # At each place.
        after = self.pixels + (room + _SPARE)
        self.firsts = Pointer(address.builder, I32, after.ref)
        self.weights = Pointer(address.builder, real, (after + (piece + _SPARE)).ref)

    def describe(self, lowest: Value, places: Value, targets: Value) -> None:
        self._header[0], self._header[1], self._header[2] = lowest, places, targets

    def description(self) -> tuple[Value, Value, Value]:
        return self._header[0], self._header[1], self._header[2]


def write_piece(builder: Builder, spec: Spec) -> None:
    """In place of a range of tasks, it takes the table's address and the piece's number."""
    address, number = builder.bounds()
    given = {word: builder.integer(word) for word in WORDS}
    piece, room, taps, targets = (given[word] for word in ("piece", "room", "taps", "target"))
    table, start, width = Table(address, piece, room, spec.real), number * piece, _width(builder)
    count = (targets - start).clamp_max(piece)
    numbers = Numbers(
        *(given[word].view(F64) for word in WORDS[-3:]),
        *(given[word].to(F64) for word in ("source", "target", "taps")),
    )
    with builder.exact():
        ends = [_first(spec, numbers, start + at)[0] for at in (0, count - 1)]
        lowest = ends[0].clamp_max(ends[1])
        # The clamps to the room change nothing, and keep any mistake inside the table.
        places = ((ends[1] - ends[0]).abs() + numbers.taps).clamp_max(room.to(F64))
        table.describe(lowest.to(I64), places.to(I64), count)
        is_shift = spec.has_line and spec.kind == "correlate"  # It needs no firsts.
        with builder.loop(0, 1 if is_shift else count, width) as at:
            first = _first(spec, numbers, start + at)
            first = (first - lowest).clamp_min(0).clamp_max(places - numbers.taps)
            (table.firsts + at).store(first.to(I32))
            if spec.kind != "correlate":
                _weigh(spec, numbers, start + at, table.weights + at, count - at)
        if not is_shift:
            (table.firsts + count).store(table.firsts[count - 1].broadcast(_SPARE))
        low, span, source = lowest.to(I64), places.to(I64), given["source"]
        ranges = [(builder.index(0), span)]
        if spec.has_line:
            ranges = [
                (builder.index(0), (-low).clamp_max(span)),
                ((source - low).clamp_min(0), span),
            ]
        for begin, end in ranges:
            with builder.loop(begin, end, width) as at:
                (table.pixels + at).store((place := _counting(low + at)).to(I64))
                with builder.when(((place < 0) | (place >= numbers.source)).any()):
                    pixels = formulas.source_at(spec.boundary, numbers, place)
                    (table.pixels + at).store(pixels.to(I64))
    if spec.kind == "correlate":
        with builder.loop(0, taps) as tap:
            table.weights[tap] = builder.appended("weights", F64)[tap]


def _width(builder: Builder) -> int:
    return builder.target.lanes(F64)


def _counting(start: Value) -> Value:
    return start.builder.vector(range(_width(start.builder)), F64) + start.to(F64)


def _given(name: str, row: Index, target: Value) -> Value:
    builder, targets = target.builder, target.builder.integer("target")
    source = builder.pointer(name, F64) + (targets * row + target)
    return source.load_masked(lanes.first(targets - target, _width(builder)))


def _first(spec: Spec, numbers: Numbers[Value], target: Value) -> Value:
    if spec.kind == "listed":
        return _given("firsts", 0, target)
    return formulas.row(*spec[:3], numbers, _counting(target))[0]


def _weigh(spec: Spec, numbers: Numbers[Value], target: Value, to: Pointer, count: Value) -> None:
    builder = target.builder
    piece, taps = builder.integer("piece"), builder.integer("taps")
    mask = lanes.first(count, _width(builder))
    if spec.kind == "listed":
        with builder.loop(0, taps) as tap:
            (to + tap * piece).store_masked(_given("rows", tap, target), mask)
        return
    first, weights = formulas.row(*spec[:3], numbers, _counting(target))
    if isinstance(weights, list):
        for number, weight in enumerate(weights):
            (to + piece * number).store_masked(weight, mask)
        return
    total = Variable(first.like(0))
    with builder.loop(0, taps) as tap:
        total.value += (weight := weights(tap.to(F64)))
        (to + tap * piece).store_masked(weight, mask)
    factor = first.like(1) / total.value.where(total.value.ne(0), 1)
    with builder.loop(0, taps) as tap:
        place = to + tap * piece
        place.store_masked(place.load_masked(mask).to(F64) * factor, mask)
