"""The kernels of `rootfinder` and `least_squares`."""

from collections.abc import Sequence
from dataclasses import dataclass

from nthgrad._compiled import tape
from nthgrad._compiled.frame import Array, Frame
from nthgrad._compiled.scalarising import Function
from nthgrad._compiled.scope import Scope
from nthgrad._compiled.tape import TapeStep
from nthgrad._graphs.scalars import Refusal, Scalar
from nthgrad._graphs.slopes import Partial, jacobian
from nthgrad.optimize._compiled.marquardt import Marquardt, Term
from nthgrad.optimize._compiled.matrices import dot
from nthgrad.optimize._compiled.newton import Equations
from nthgrad.optimize._fit import NEAR

_SPARE = 2
_CLOSE = 0.1  # Newton's method finishes a fit only with a first step below this share of y.


@dataclass(frozen=True)
class Root:
    """Its one input is y₀."""

    name = "rootfinder"
    price = 300
    least_calls = 10
    least_share = 2048
    needs_solution = True

    def check(self, steps: Sequence[TapeStep]) -> None:
        if tape.result_layouts(steps) != steps[0].layouts:
            raise Refusal("its result does not have the shape and dtype of y0")

    def sizes(self, steps: Sequence[TapeStep], function: Function) -> Sequence[int]:
        return [len(function.arguments)]

    def write(
        self,
        scope: Scope,
        function: Function,
        own: Sequence[Sequence[Scalar]],
        variables: Sequence[Scalar],
        partials: Sequence[Partial],
    ) -> None:
        frame, equations = (
            scope.frame,
            Equations(scope, function.arguments, function.results, False),
        )
        start, y = (equations.vector().fill(scope.each(own[place])) for place in (0, -1))
        if variables:
            y = equations.derivatives(y, start, variables, partials)
        else:
            frame.unsure.add(~equations.solve(y, start, frame.mask(True)))
        _deliver(frame, y)


@dataclass(frozen=True)
class CompiledFit:
    """Its inputs are y₀ and any bounds. If it is robust, its function gives whole `Term`s."""

    is_robust: bool
    has_bounds: bool

    name = "least_squares"
    price = 1500
    least_calls = 60
    least_share = 32
    needs_solution = True

    def check(self, steps: Sequence[TapeStep]) -> None:
        ((shape, dtype),) = tape.result_layouts(steps)
        if dtype != steps[0].layouts[0][1] or not shape.numel():
            raise Refusal("it does not return residuals with the dtype of y0")

    def sizes(self, steps: Sequence[TapeStep], function: Function) -> Sequence[int]:
        return [len(function.arguments)] * (1 + 2 * self.has_bounds)

    def write(
        self,
        scope: Scope,
        function: Function,
        own: Sequence[Sequence[Scalar]],
        variables: Sequence[Scalar],
        partials: Sequence[Partial],
    ) -> None:
        frame, graph, unknowns, found = scope.frame, *function[:3]
        if self.is_robust:
            terms = [Term(*found[place : place + 3]) for place in range(0, len(found), 3)]
        else:
            terms = [Term(r, r * r, graph.one) for r in found]
        pulls = [term.residual * term.weight for term in terms]
        columns = zip(*jacobian([term.residual for term in terms], unknowns), strict=True)
        gradient = [sum(map(Scalar.__mul__, pulls, column), graph.zero) for column in columns]
        equations = Equations(scope, unknowns, gradient, True)
        start, *limits, y = (
            equations.vector().fill(scope.each(each))
            for each in (*own[: 1 + 2 * self.has_bounds], own[-1 if variables else 0])
        )

        def require_inside(y: Array) -> None:
            """A fit that comes near a bound is left to tensors."""
            if limits:
                (low, high), room = limits, dot(y, y).sqrt() * frame.setting("share")
                frame.unsure.add(~y.all(lambda i: (y[i] - room > low[i]) & (y[i] + room < high[i])))

        if not variables:
            _fit(frame, Marquardt(scope, unknowns, terms, require_inside), equations, y, start)
        require_inside(y)
        _deliver(frame, equations.derivatives(y, start, variables, partials) if variables else y)


def _deliver(frame: Frame, row: Array) -> None:
    """Tensors may count an iteration or two more, so they decide a close case."""
    largest = frame.setting("largest")
    frame.unsure.add(frame.iterations.value + _SPARE > frame.setting("maxiter"))
    frame.unsure.add(~row.all(lambda i: row[i].abs() <= largest))
    frame.deliver(frame.addresses("out"), row)


def _fit(frame: Frame, method: Marquardt, equations: Equations, y: Array, start: Array) -> None:
    """Newton's method finishes. If it cannot, the other goes on for as long as it gains at all."""
    root, pending = equations.vector(), frame.cell(True)
    with frame.repeat(2) as (turn, leave):
        leave(pending.value)
        is_near = method.approach(y, pending.value, frame.real(NEAR).where(turn.eq(0), 0))
        frame.unsure.add(pending.value & ~is_near)
        longest = dot(y, y).sqrt() * _CLOSE
        is_solved = equations.solve(root.compute(y.__getitem__), start, is_near, longest)
        y.compute(root.__getitem__, is_solved)
        pending.remove(is_solved | frame.unsure.value)
    frame.unsure.add(pending.value)
