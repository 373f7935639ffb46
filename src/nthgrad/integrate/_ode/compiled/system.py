"""An ODE as a graph: with its switches held, and with an equation for each partial derivative.

Each comparison or floor that changes along the solution is replaced by a *mode*, a number that
stays fixed between two switches. Its *margins* are positive for as long as that is right.
"""

from collections.abc import Sequence
from typing import NamedTuple

from nthgrad._graphs.scalars import (
    SEARCH,
    SWITCHES,
    Refusal,
    Scalar,
    behind,
    depending,
    margins,
    substituted,
)
from nthgrad._graphs.slopes import Direction, Partial, jacobian, jets, seeds_of, with_lower
from nthgrad.integrate._ode.compiled.features import features


class Switch(NamedTuple):
    mode: Scalar
    test: Scalar  # Gives the mode.
    margins: list[Scalar]
    gap: Scalar  # Is constant at the switch. Switches with one gap move together.
    is_timed: bool  # Whether the gap is linear in t, and free of y.
    is_event: bool


class Equation(NamedTuple):
    t: Scalar
    y: Sequence[Scalar]
    slopes: Sequence[Scalar]
    t0: Scalar
    y0: Sequence[Scalar]
    events: Sequence[Scalar] = ()


class System:
    """Its `states` are y, and then y's derivative for each further one of `partials`."""

    def __init__(
        self, equation: Equation, variables: Sequence[Scalar], wanted: Sequence[Partial]
    ) -> None:
        self.t, self.y, self.graph = equation.t, equation.y, equation.t.graph
        self.partials, self._variables = with_lower(wanted), variables
        self.switches: list[Switch] = []
        self.reads_time = self.t in behind(equation.slopes)
        self.field = self._held(equation)
        self._states = {partial: self.graph.symbols(len(self.y)) for partial in self.partials}
        self._states[()] = [*self.y]
        self._moved = {number for partial in self.partials for number in partial}
        self._directions = {
            number: Direction({variables[number]: 1} | seeds_of(self._states, number))
            for number in self._moved
        }
        self._slopes = jets(self.field, self.partials, self._directions, self._first_slopes())
        self.states, self.slopes = _joined(self._states), _joined(self._slopes)
        self.starts = _joined(jets(equation.y0, self.partials, self._directions))
        self.first_times = _joined(jets([equation.t0], self.partials, self._directions))
        self.modes = [switch.mode for switch in self.switches]
        self.along = Direction({self.t: 1} | dict(zip(self.y, self.field, strict=True)))
        gaps = [*{switch.gap: None for switch in self.switches if switch.margins}]
        sources = [*self.y, *(variables[number] for number in self._moved)]
        events = {switch.gap for switch in self.switches if switch.is_event}
        moving = depending(gaps, sources) if self._moved else set()
        # With a derivative, these must be met one at a time.
        self.gaps, self.moving = gaps, [gap for gap in gaps if gap in moving or gap in events]
        self.marks = self.graph.symbols(len(self.moving))  # 1 for the gap that is being met.
        is_late = any(time is not self.graph.zero for time in self.first_times[1:])
        self.has_jumps = bool(self._moved and (self.moving or is_late))
        self.features = features([*self.field, *gaps], [self.t, *self.y])

    def _first_slopes(self) -> dict[Partial, list[Scalar]]:
        """Return J s + ∂f/∂θ for each first derivative s, so that all share one Jacobian J."""
        numbers, size = sorted(self._moved), len(self.y)
        rows = jacobian(
            self.field, [*self.y, *(self._variables[n] for n in numbers)] if numbers else []
        )
        return {
            (n,): [
                sum(map(Scalar.__mul__, row, self._states[n,]), row[size + place]) for row in rows
            ]
            for place, n in enumerate(numbers)
        }

    def _held(self, equation: Equation) -> list[Scalar]:
        graph, t = self.graph, self.t
        new, varying, gaps = dict[Scalar, Scalar](), {t, *self.y}, dict[object, Scalar]()

        def hold(test: Scalar, is_event: bool = False) -> Scalar:
            mode, a, b = graph.symbol(), test.arguments[0], test.arguments[-1]
            own = margins(test, mode)
            gap = gaps.setdefault(frozenset((a, b)), b - a) if "<" in test.kind else b
            if test.kind == SEARCH and a in depending([a], [t, *self.y, *self._variables]):
                raise Refusal("it searches a table that moves")
            if not own and features([a], [t, *self.y]):
                raise Refusal("it looks for a NaN that may come and go")
            rates = Direction({t: 1})([gap])
            is_timed = set(self.y).isdisjoint(behind([gap])) and t not in behind(rates)
            is_timed = (is_timed or not own) and not is_event
            self.switches.append(Switch(mode, test, own, gap, is_timed, is_event))
            return mode

        for node in behind([*equation.slopes, *equation.events]):
            arguments = [new[each] for each in node.arguments]
            own = graph.node(node.kind, arguments, node.detail) if arguments else node
            is_varying = not varying.isdisjoint(own.arguments)
            new[node] = hold(own) if is_varying and own.kind in SWITCHES else own
            if is_varying:
                varying.add(own)
        for event in equation.events:
            if not (test := new[event] > 0).arguments:
                raise Refusal("its event is constant")
            hold(test, True)
        return [new[slope] for slope in equation.slopes]

    @property
    def met(self) -> Scalar:
        """The moving gap that is marked."""
        pairs = zip(self.moving, self.marks, strict=True)
        return sum((gap.where(mark, 0) for gap, mark in pairs), self.graph.zero)

    def leaving(self) -> tuple[list[Scalar], list[Scalar]]:
        """Return the derivatives of the marked switch's time τ, and those of y(τ).

        The gap stays the same at τ, so τ′ = −(the gap's derivative) / (its rate in time).
        """
        (rate,), is_met = self.along([self.met]), sum(self.marks, self.graph.zero)
        delays = {
            n: (-self._directions[n]([self.met])[0] / rate).where(is_met, 0) for n in self._moved
        }
        directions = {n: Direction(self._seeds_at(n, delays[n])) for n in self._moved}
        found = jets([self.t, *self.y], self.partials, directions).values()
        return [each[0] for each in found], [node for each in found for node in each[1:]]

    def entering(self) -> tuple[list[Scalar], list[Scalar]]:
        """Return symbols for τ's derivatives, and what they add to each state's at τ.

        y(τ) and its derivatives are the same on both sides. An addition needs only earlier states.
        """
        times = {partial: [self.graph.symbol()] for partial in self.partials} | {(): [self.t]}
        directions = {
            n: Direction(self._seeds_at(n, times[n,][0]) | seeds_of(times, n)) for n in self._moved
        }
        added = [
            node
            for partial, totals in jets(self.y, self.partials, directions).items()
            for node in substituted(totals, dict.fromkeys(self._states[partial], self.graph.zero))
        ]
        return _joined(times), added

    def _seeds_at(self, number: int, delay: Scalar) -> dict[Scalar, Scalar]:
        """Say how everything moves with one variable, at a time that moves by `delay` with it."""
        slopes = dict(zip(self.states, self.slopes, strict=True))
        seeds = {y: rate + slopes[y] * delay for y, rate in seeds_of(self._states, number).items()}
        return seeds | {self._variables[number]: self.graph.one, self.t: delay}


def _joined(parts: dict[Partial, list[Scalar]]) -> list[Scalar]:
    return [node for part in parts.values() for node in part]
