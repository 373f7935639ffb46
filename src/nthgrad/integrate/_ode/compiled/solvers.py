"""The three places in which a kernel solves an ODE: at given times, to an event, and in a fit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from nthgrad._compiled import tape
from nthgrad._compiled.frame import WORD
from nthgrad._compiled.scalarising import Function
from nthgrad._compiled.scope import Scope
from nthgrad._compiled.tape import Layout, TapeStep
from nthgrad._graphs.scalars import SOLUTION, SYMBOL, Refusal, Scalar, behind, substituted
from nthgrad._graphs.slopes import Partial
from nthgrad._jit.llvm.values import Value
from nthgrad.integrate._ode.compiled import grid
from nthgrad.integrate._ode.compiled.march import March
from nthgrad.integrate._ode.compiled.outputs import Goal
from nthgrad.integrate._ode.compiled.system import Equation, System
from nthgrad.integrate._ode.stepping.tableaus import FIXED

_FAR = 1e300  # Stands for a time of no end.


def require_form(results: Sequence[Layout], states: Sequence[Layout]) -> None:
    if [*results] != [*states]:
        raise Refusal("its result does not have the shapes and dtype of y0")


def _write(
    scope: Scope,
    system: System,
    method: str,
    setting: Callable[[str], Value],
    atols: int,
    goal: Goal,
) -> None:
    if method in FIXED:
        return grid.write(scope, system, method, setting, goal)
    atol = [setting(f"atol {place % atols}") for place in range(len(system.y) if atols else 0)]
    return March(scope, system, method, setting, atol, goal).write()


@dataclass(frozen=True)
class Outermost:
    """Its inputs are y₀'s tensors, and then `ts`, or else t₀ and t_max."""

    name: str
    method: str
    atols: int  # How many numbers `atol` has.
    follows_steps: (
        bool  # Then tensors leave out how switches move. Otherwise only the error differs.
    )

    price = 1000
    least_calls = 1000  # So a function's second solve is compiled.
    least_share = 32
    needs_solution = False

    @property
    def has_event(self) -> bool:
        return self.name == "solve_event"

    def check(self, steps: Sequence[TapeStep]) -> None:
        results, (t, *states) = tape.result_layouts(steps), steps[0].layouts
        if self.has_event and self.method in FIXED:
            raise Refusal("its options are not valid")
        if self.has_event and ((event := results.pop())[1] != t[1] or not event[0].numel()):
            raise Refusal("its event does not have the dtype of y0")
        require_form(results, states)

    def sizes(self, steps: Sequence[TapeStep], function: Function) -> Sequence[int]:
        times = (1, 1) if self.has_event else (0,)
        return *(shape.numel() for shape, _ in steps[0].layouts[1:]), *times

    def write(
        self,
        scope: Scope,
        function: Function,
        own: Sequence[Sequence[Scalar]],
        variables: Sequence[Scalar],
        partials: Sequence[Partial],
    ) -> None:
        frame, (t, *y), rows = scope.frame, function.arguments, scope.frame.addresses("out")
        y0, setting = [x for part in own for x in part][: len(y)], frame.setting
        if self.has_event:
            (t0,), end = own[-2], scope.one(own[-1][0])
            frame.unsure.add(end.ne(end))
            goal = Goal(partials, rows, end.clamp_min(-_FAR).clamp_max(_FAR), None)
            is_endless = end.abs() >= setting("largest") * (1 / 32)
            maxiter = setting("endless maxiter").where(is_endless, setting("maxiter"))
        else:
            t0, first = function.graph.symbol(), frame.addresses(place := str(len(own) - 1))
            last = first + (frame.builder.integer("times") - 1) * WORD
            are_own = frame.builder.integer(f"{place} stride") > 0
            goal = Goal(partials, rows, frame.read(last), (first, last), are_own)
            scope, maxiter = scope.given([t0], [frame.read(first)]), setting("maxiter")
        slopes, events = function.results[: len(y)], function.results[len(y) :]
        system = System(Equation(t, y, slopes, t0, y0, events), variables, partials)
        has_moving = any(s.gap in system.moving and not s.is_event for s in system.switches)
        if self.follows_steps and has_moving:
            raise Refusal("it has switches that move, and derivatives='steps'")
        _write(
            scope,
            system,
            self.method,
            lambda name: maxiter if name == "maxiter" else setting(name),
            self.atols,
            goal,
        )


class Inner:
    """A call of `solve_ivp` inside a recorded function. Its options are constants of the kernel."""

    def __init__(
        self,
        method: str,
        settings: Mapping[str, float],
        on_tensors: Callable[..., Sequence[Tensor]],
    ) -> None:
        self._method, self._settings, self.on_tensors = method, settings, on_tensors
        self._key = method, *settings.items()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Inner) and self._key == other._key

    def on_scalars(
        self, arguments: Sequence[Scalar], slopes: Sequence[Scalar], *given: Any
    ) -> Sequence[Any]:
        (t, *y), (starts, (ts,)) = arguments, given
        graph, y0 = t.graph, [x for start in starts for x in start.flat]
        # What it takes from outside: symbols, and the results of solves before it.
        solved = {node for node in behind([*slopes, *y0]) if node.kind == SOLUTION}
        sources = [a for node in behind([*slopes, *y0], solved) for a in node.arguments]
        outer = [
            *{
                n: None
                for n in (*sources, *slopes, *y0)
                if n.kind in (SYMBOL, SOLUTION) and n not in arguments
            }
        ]
        own, t0 = graph.symbols(len(outer)), graph.symbol()
        inside = substituted([*slopes, *y0], dict(zip(outer, own, strict=True)))
        flow = _Flow(
            self._method,
            self._settings,
            Equation(t, y, inside[: len(y)], t0, inside[len(y) :]),
            own,
        )
        sources = [*outer, *ts]
        nodes = [graph.node(SOLUTION, sources, (flow, n, ())) for n in range(len(ts) * len(y))]
        table, ends = (
            np.array(nodes, object).reshape(len(ts), -1),
            np.cumsum([s.size for s in starts]),
        )
        return np.split(table, ends[:-1], 1)


class _Flow:
    """Stands behind the states of an inner solve. Its arguments are `variables`, and the times."""

    def __init__(
        self,
        method: str,
        settings: Mapping[str, float],
        equation: Equation,
        variables: Sequence[Scalar],
    ) -> None:
        self._method, self._settings, self._equation = method, settings, equation
        self._variables, self.accuracy = variables, max(settings["rtol"], settings["share"])

    def write(
        self, scope: Scope, arguments: Sequence[Value], partials: Sequence[Partial]
    ) -> Callable[[int, Partial], Value]:
        frame, count, size = scope.frame, len(self._variables), len(self._equation.y)
        if any(number >= count for partial in partials for number in partial):
            raise Refusal("it is differentiated in the times of an ODE's outputs")
        times, partials = arguments[count:], sorted(partials, key=lambda each: (len(each), each))
        first, rows = (
            frame.rows(len(times)),
            frame.rows(length := len(times) * len(partials) * size),
        )
        frame.deliver(first, frame.row(times))
        inner = Scope(frame).given([*self._variables, self._equation.t0], arguments[: count + 1])

        def setting(name: str) -> Value:
            return frame.real(self._settings[name])

        atols = sum(name.startswith("atol") for name in self._settings)
        goal = Goal(partials, rows, times[-1], (first, first + (len(times) - 1) * WORD))
        system = System(self._equation, self._variables, partials)
        iterations = frame.iterations.value
        _write(inner, system, self._method, setting, atols, goal)
        frame.iterations.set(iterations)
        found, places = (
            frame.fetch(rows, length),
            {partial: n for n, partial in enumerate(partials)},
        )

        def read(output: int, partial: Partial) -> Value:
            time, element = divmod(output, size)
            return found[(time * len(partials) + places[partial]) * size + element]

        return read
