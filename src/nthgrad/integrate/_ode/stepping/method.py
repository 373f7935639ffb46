"""What an adaptive method offers: a step, its error and its interpolant.

Choosing step lengths, recording a solution and solving the adjoint equation use only this.
"""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

Field = Callable[[float, Tensor], Tensor]  # (t, y) ↦ dy/dt


class Jacobian(NamedTuple):
    """How the slope changes with the state, at one point.

    The state is a vector, to be viewed in `shape`: `(problems, rows, width)`. The rows of a problem
    share one Jacobian, and only the first `active` numbers of a row affect its slope.
    """

    shape: tuple[int, int, int]
    active: int
    # Takes changes of shape (stack, problems, rows, active) to (stack, problems, rows, width).
    times: Callable[[Tensor], Tensor]
    matrix: Tensor | None  # (problems, active, active), so that times(x) begins with x @ matrix.
    # Takes h and r, shaped as the changes, to roughly the x with x − h · times(x) = r.
    precondition: Callable[[float, Tensor], Tensor] | None
    sparse: Any = None  # In place of `matrix`: SciPy's, with a block for each problem.


class System(NamedTuple):
    field: Field
    jacobian: Callable[[float, Tensor], Jacobian]  # Only implicit methods call it.
    # The field at several times and states, if that is quicker than one by one.
    fields: Callable[[Sequence[float], Tensor], Tensor] | None = None
    # The field with other rounding, from a seed, in any state of its own that it reads.
    rerounded: Callable[[float, Tensor, int], Tensor] | None = None

    def not_before(self, first: float, sign: float) -> "System":
        """Return it with earlier times moved to `first`. Time runs the way of `sign`."""
        field, jacobian, fields, rerounded = self

        def late(t: float) -> float:
            return first if sign * t < sign * first else t

        return System(
            lambda t, y: field(late(t), y),
            lambda t, y: jacobian(late(t), y),
            (lambda times, states: fields([*map(late, times)], states)) if fields else None,
            (lambda t, y, seed: rerounded(late(t), y, seed)) if rerounded else None,
        )


class Stalled(Exception):
    """The steps cannot reach the end. The time is NaN if no one place is at fault."""

    def __init__(
        self, time: float, steps: int, ratio: float, reason: str, is_wild: bool = False
    ) -> None:
        super().__init__(reason)
        self.is_wild = is_wild  # Whether the solution seemed to blow up.
        self.time, self.steps, self.ratio = time, steps, ratio


class Attempt(NamedTuple):
    after: Tensor
    error: Tensor


class Method(abc.ABC):
    """One method at work on one solution. Its step h is negative when time runs backwards."""

    error_power: int  # The error estimate goes as this power of the step.
    safety: float  # A step is this share of the longest that its estimate would allow.
    nodes: Sequence[float]  # The shares of a step at which `linear_steps` needs the equation.
    advice: str  # For when it needs too many steps.

    @abc.abstractmethod
    def start(self, system: System, t: float, y: Tensor) -> Tensor:
        """Forget any earlier step, and return the slope."""

    @abc.abstractmethod
    def attempt(self, t: float, stop: float, y: Tensor) -> Attempt | None:
        """Try the step from t to `stop`. None means that it is too long to compute at all."""

    @abc.abstractmethod
    def interpolant(self) -> Tensor:
        """Return the latest attempt's solution as coefficients of θ⁰, θ¹…, for θ in [0, 1]."""

    @abc.abstractmethod
    def accept(self) -> None:
        """Make the latest attempt's end the start of the next."""

    @abc.abstractmethod
    def linear_steps(self, matrices: Tensor) -> tuple[Tensor, Tensor]:
        """Take many steps of z′ = z[:n] M(t) at once, for rows z.

        `matrices` has h · M at each of `nodes`, as `(nodes, steps, problems, n, width)`. Returns
        the matrices that take z[:n] to each step's change in z, and to its error.
        """

    def would_keep(self, growth: float) -> bool:
        """Whether a step of the same length is cheaper than one `growth` times as long."""
        return False

    def settled(self, t: float, y: Tensor, velocity: Tensor) -> Tensor:
        """Return a state next to the interpolated y, at which the field is accurate too."""
        return y
