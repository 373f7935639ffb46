"""Writing an ODE's results from a kernel, each lane at its own pace."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from nthgrad._compiled.frame import WORD, Array, Frame
from nthgrad._graphs.slopes import Partial
from nthgrad._jit.llvm.values import Index, Value
from nthgrad.integrate._ode.compiled.floors import Floors
from nthgrad.integrate._ode.compiled.methods import Curve
from nthgrad.integrate._ode.compiled.system import System


class Goal(NamedTuple):
    """What is wanted: the `partials` at some times, or else at an event, with that time first."""

    partials: Sequence[Partial]
    rows: Value  # The address of each lane's results.
    end: Value
    times: tuple[Value, Value] | None  # The addresses of each lane's first time, and of its last.
    are_own_times: Value | bool = False  # Whether those differ between entries.


class Outputs:
    """For one solve, from the progress `first`. A repeat is compared with what it overwrites.

    Attributes:
        due: The progress of the next output. It is infinite once all have been given.
        previous: That of the one before.
        agrees: The lanes in which a repeat has so far confirmed the solve before it.
    """

    def __init__(
        self,
        frame: Frame,
        system: System,
        goal: Goal,
        floors: Floors,
        first: Value,
        largest: Value,
        is_repeat: Value,
        unrolled: bool,
    ) -> None:
        self._frame, self._goal, self._floors, self._size = frame, goal, floors, len(system.y)
        self._largest, self._is_repeat = largest, is_repeat
        self._blocks = [system.partials.index(partial) for partial in goal.partials]
        self._width = self._size + (goal.times is None)
        self._row = frame.array(len(self._blocks) * self._width, unrolled)
        self.due, self.previous = frame.cell(first), frame.cell(-math.inf)
        self.agrees = frame.cell(True)
        self._address, self._cursor = (
            frame.cell(goal.rows),
            frame.cell((goal.times or [goal.rows])[0]),
        )

    def give_until(
        self, reached: Value, sign: Value, curve: Callable[[Value], Curve], lanes: Value
    ) -> None:
        """`curve` interpolates the latest step, at a progress."""
        frame, cursor, end = self._frame, self._cursor, sign * self._goal.end
        assert self._goal.times
        with frame.repeat() as (_, leave):
            due, last = self.due.value, self._goal.times[1]
            leave(own := lanes & (due <= reached))
            self._deliver(curve(due), own)
            # After its last output a lane stays where it is, and so reads nothing beyond.
            has_more = own & (cursor.value < last)
            cursor.set(cursor.value + WORD, has_more)
            self._address.set(self._address.value + self._row.count * WORD, has_more)
            following = sign * frame.read(cursor.value)
            frame.unsure.add(has_more & ~((following >= due) & (following <= end)))
            self.due.set(following.where(has_more, math.inf), own)
            self.previous.set(due, own)

    def give_event(self, times: Array, states: Array, elapsed: Value, lanes: Value) -> None:
        """`times` has the event's time, and each of its partial derivatives."""
        for number, block in enumerate(self._blocks):
            self._row[number * self._width] = times[block]
        if self._blocks == [0]:
            with self._frame.builder.when(self._is_repeat):
                shift = (times[0] - self._frame.read(self._address.value)).abs()
                self.agrees.remove(lanes & ~(shift <= elapsed * self._floors.accuracy.sqrt()))
        self._deliver(states.__getitem__, lanes)
        self.due.set(math.inf, lanes)

    def _places(self) -> Iterator[tuple[Index, Index]]:
        """Yield each state's place in the row, and among the states."""
        blocks, size, width = self._blocks, self._size, self._width
        if width == size and blocks == [*range(blocks[0], blocks[0] + len(blocks))]:
            yield from ((place, place + blocks[0] * size) for place in self._row.indices())
            return
        for number, block in enumerate(blocks, 1):
            for i in self._row.indices(size):
                yield i + (number * width - size), i + block * size

    def _deliver(self, curve: Curve, lanes: Value) -> None:
        frame, row = self._frame, self._row
        for place, index in self._places():
            row[place] = curve(index)
        frame.unsure.add(lanes & ~row.all(lambda place: row[place].abs() <= self._largest))
        with frame.builder.when(self._is_repeat):
            old = frame.array(row.count).compute(lambda n: frame.read(self._address.value, n))
            for place, index in self._places():
                self.agrees.remove(lanes & ~self._floors.agree(index, old[place], row[place]))
        frame.deliver(self._address.value, row, lanes)
