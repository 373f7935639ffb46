"""An equation on plain tensors, for all the entries of a `vmap` at once."""

import functools
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from nthgrad._core.private import transforms
from nthgrad._implicit.calculus import for_each, pullback, transpose
from nthgrad._implicit.values import Level, Values
from nthgrad._solvers.control import Control
from nthgrad._switches.regions import Layout, Regions
from nthgrad.integrate._ode.equation import Equation, Slope, Theta
from nthgrad.integrate._ode.stepping import sparsity
from nthgrad.integrate._ode.stepping.method import Jacobian, System

TIMES, START, THETA = 0, 1, 2  # The inputs of a solve are ts, y₀, and then θ.
_DENSE_SIZE = 400  # Up to so many of the user's unknowns, a Jacobian is a matrix by default.
_SPARSE_SIZE = 64  # Beyond so many, it is worth a look for a pattern.

Changed = Mapping[int, Tensor]  # Tensors for some places in θ, each with an axis for the entries.


class Alike(NamedTuple):
    """One tensor for all entries. A function may branch on it in Python."""

    tensor: Tensor


Row = Tensor | Alike


class Hold(NamedTuple):
    """The regions in which each entry's switches stay."""

    layout: Layout
    codes: Row


class Batch:
    """A tensor for each entry has the `leading` shape first: one axis, or none outside `vmap`."""

    def __init__(self, equation: Equation, values: Values, settings: Control) -> None:
        self.equation, self._values, self._settings = equation, values, settings
        self.count = math.prod(values.sizes)
        self.leading = (self.count,) if values.levels else ()
        self.y0 = self._flat(START)
        self._span = sorted(values.tensors[TIMES][[0, -1]].tolist())
        self.evaluations = 0
        self._patterns: dict[bool, sparsity.Sparsity] = {}  # For the state, and for the adjoint.
        self.theta = values.tensors[THETA:]
        self._batched = {
            place: self.parameter(place)
            for place in range(len(self.theta))
            if values.is_batched(THETA + place)
        }

    def time(self, t: float) -> Tensor:
        """Rounding must not take a time outside the span, where fcn may have no value."""
        low, high = self._span
        return torch.scalar_tensor(
            min(max(t, low), high), dtype=self.y0.dtype, device=self.y0.device
        )

    def times(self, times: ArrayLike) -> Tensor:
        return self.y0.new_tensor(np.clip(times, *self._span))

    def identity(self) -> Hashable:
        """Return what is the same for two solves of the user's function with the same tensors."""
        own = self._values.tensors[THETA : THETA + self.equation.count]
        places = (t.data_ptr() if t.layout == torch.strided else id(t) for t in own)
        return self.count, *places, *(t.shape for t in own)

    def with_theta(self, a: Tensor, b: Tensor, y: Tensor, tracked: Collection[int]) -> Values:
        """Return a, b, y and θ, with one entry if θ is shared. Autograd follows y and `tracked`."""
        theta = [self._batched.get(i, t) for i, t in enumerate(self.theta)]
        theta = [t.detach().requires_grad_() if i in tracked else t for i, t in enumerate(theta)]
        y = y[0] if self.leading and not self._batched else y
        flags = False, False, True, *(i in self._batched for i in range(len(theta)))
        levels = (Level(self.count, flags),) if self._batched else ()
        return Values((a, b, y.detach().requires_grad_(), *theta), levels)

    def own(self, states: Tensor) -> Tensor:
        """Return each entry's part of whole vectors that is the user's state, and no tangent."""
        return torch.unflatten(states, -1, self.y0.shape)[..., : self.equation.source.size]

    def moving(self) -> dict[int, Tensor]:
        """Return each entry's tensors that have been differentiated, by their places in θ."""
        return {place: self.parameter(place) for place in sorted(self.equation.moving)}

    def parameter(self, place: int) -> Tensor:
        """Return each entry's tensor at this place in θ."""
        return self._flat(THETA + place)

    def row(self, table: Tensor) -> Row:
        """Turn a tensor whose first axis is for the entries into an argument for `each`."""
        is_alike = ((table == table[0]) | (table.isnan() & table[0].isnan())).all()
        return Alike(table[0]) if is_alike else table

    def each(
        self, function: Callable[..., Tensor], rows: Sequence[Row], changed: Changed | None = None
    ) -> Tensor:
        """Return `function(*rows, θ)` for each entry. At least one of `rows` is a tensor."""
        given = [row.tensor if isinstance(row, Alike) else row for row in rows]
        given += self.theta
        varying = {len(rows) + i: t for i, t in {**self._batched, **(changed or {})}.items()}
        varying |= {i: row for i, row in enumerate(rows) if not isinstance(row, Alike)}

        def call(*own: Tensor) -> Tensor:
            for place, tensor in zip(varying, own, strict=True):
                given[place] = tensor
            return function(*given[: len(rows)], given[len(rows) :])

        if self.leading:
            return transforms.map_first_axis(call, *varying.values())
        return call(*varying.values())

    def slopes(
        self, t: Tensor, y: Tensor, hold: Hold | None, changed: Changed | None = None
    ) -> Tensor:
        self.evaluations += 1
        return self.evaluate(self.equation.slope, t, y, hold, changed)

    def evaluate(
        self, slope: Slope, t: Tensor, y: Tensor, hold: Hold | None, changed: Changed | None
    ) -> Tensor:
        if hold is not None:
            return self.each(
                lambda y, codes, theta: slope(t, y, theta, Regions(hold.layout, codes)),
                [y, hold.codes],
                changed,
            )
        if self.leading or changed:
            return self.each(lambda y, theta: slope(t, y, theta, None), [y], changed)
        return slope(t, y, self.theta, None)

    def system(self, hold: Hold | None) -> System:
        """Return the equation of one vector that has every entry's state."""
        shape = self.y0.shape

        def field(hold: Hold | None, t: float, y: Tensor) -> Tensor:
            if self.leading:
                return self.slopes(self.time(t), y.view(shape), hold).flatten()
            return self.slopes(self.time(t), y, hold)

        def jacobian(t: float, y: Tensor) -> Jacobian:
            is_in_domain = hold is not None and field(hold, t, y).isfinite().all()
            return self._jacobian(t, y.view(shape), hold if is_in_domain else None)

        def fields(times: Sequence[float], states: Tensor) -> Tensor:
            slopes = functools.partial(self.slopes, hold=None)
            return for_each(slopes, self.times(times), states.view(-1, *shape)).flatten(1)

        if hold is None:
            can_stack = not self.equation.source.may_branch()
            return System(functools.partial(field, None), jacobian, fields if can_stack else None)
        return System(lambda t, y: within_domain(lambda h: field(h, t, y), hold), jacobian)

    def jacobian(
        self,
        t: float,
        y: Tensor,
        shape: tuple[int, int, int],
        times: Callable[[Tensor], Tensor],
        transposed: Callable[[Tensor], Tensor] | None,
    ) -> Jacobian:
        """Add the chosen linear solver to the products. The adjoint gives no `transposed`."""
        source, n, is_adjoint = self.equation.source, self.y0.shape[-1], transposed is None
        choice = (self._settings.derived if is_adjoint else self._settings).get("linear_solver")
        is_automatic = not (choice or source.precondition)
        if choice == "sparse" and not sparsity.is_available(y):
            raise ValueError(
                f"{self._settings.caller}: linear_solver='sparse' needs SciPy and the CPU."
            )
        if choice == "sparse" or (
            is_automatic and source.size > _SPARSE_SIZE and sparsity.is_available(y)
        ):
            pattern = self._patterns.setdefault(is_adjoint, sparsity.Sparsity(choice == "sparse"))
            like = torch.ones_like(y) if is_adjoint else y
            found = pattern.matrix(lambda v: times(v[:, :, None])[:, :, 0, :n], like.reshape(-1, n))
            if found is not None:
                return Jacobian(shape, n, times, None, None, found)
        if choice == "dense" or (is_automatic and source.size <= _DENSE_SIZE):
            basis = torch.eye(n, dtype=y.dtype, device=y.device)[:, None, None]
            images = (transposed or times)(basis.expand(n, self.count, 1, n))
            matrix = images[:, :, 0, :n].transpose(0, 1)
            return Jacobian(shape, n, times, matrix if is_adjoint else matrix.mT, None)
        precondition = functools.partial(self._precondition, t, y, is_adjoint)
        return Jacobian(shape, n, times, None, precondition if source.precondition else None)

    def _jacobian(self, t: float, y: Tensor, hold: Hold | None) -> Jacobian:
        slopes, pull = pullback(lambda y: self.slopes(self.time(t), y, hold), y)
        push = functools.cache(lambda: transpose(pull, slopes))

        def on_stack(linear: Callable[[Tensor], Tensor], stack: Tensor) -> Tensor:
            return for_each(linear, stack.reshape(-1, *y.shape)).reshape(stack.shape)

        def times(stack: Tensor) -> Tensor:
            ready = push()  # Not inside the `vmap`.
            return on_stack(lambda change: ready((change,))[0], stack)

        transposed = functools.partial(on_stack, lambda row: pull(row)[0])
        return self.jacobian(t, y, (self.count, 1, y.shape[-1]), times, transposed)

    def _precondition(self, t: float, y: Tensor, is_adjoint: bool, h: float, r: Tensor) -> Tensor:
        """Each tangent in the state has the user's own Jacobian on the diagonal of the whole."""
        source = self.equation.source
        at = self.time(t), self.time(-h if is_adjoint else h)

        def solve(y: Tensor, r: Tensor, theta: Theta) -> Tensor:
            assert source.precondition is not None
            return source.precondition(at[0], y[: source.size], at[1], r, theta)

        def apply(r: Tensor) -> Tensor:
            return self.each(solve, [y, r])

        blocks = r.unflatten(-1, (-1, source.size)).movedim(1, -2)
        stack = blocks.reshape(-1, *self.leading, source.size)
        solver = _transposed(apply, stack[0]) if is_adjoint else apply
        return torch.stack([*map(solver, stack)]).view(blocks.shape).movedim(-2, 1).flatten(-2)

    def _flat(self, index: int) -> Tensor:
        tensor = self._values.expanded(index)
        return tensor.reshape((*self.leading, *tensor.shape[len(self._values.levels) :]))


def within_domain(compute: Callable[[Hold | None], Tensor], hold: Hold | None) -> Tensor:
    """Past its switch, a held branch such as `sqrt(x) if x > 0` may have no value. Then let go."""
    held = compute(hold)
    if hold is None or held.sum().isfinite():
        return held
    return torch.where(held.isfinite(), held, compute(None))


def _transposed(linear: Callable[[Tensor], Tensor], like: Tensor) -> Callable[[Tensor], Tensor]:
    """Return the transpose of a preconditioner, or itself if autograd cannot follow it."""
    try:
        result, pull = pullback(linear, like)
    except RuntimeError:
        return linear
    return (lambda r: pull(r)[0]) if result.requires_grad else linear
