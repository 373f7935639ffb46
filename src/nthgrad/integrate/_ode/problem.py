"""A user's initial value problem, checked, as an equation on real vectors."""

import contextlib
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nthgrad._core.arguments import as_flag, check_callable, check_choice, check_dense
from nthgrad._core.private import transforms
from nthgrad._implicit import leaks, operations
from nthgrad._implicit.roaming import RoamingClosure
from nthgrad._implicit.root import wants_derivatives
from nthgrad._implicit.trace import FIRST, OTHERS
from nthgrad._implicit.values import Values, examine, examine_first
from nthgrad._solvers import arguments
from nthgrad._solvers.control import Control, Status
from nthgrad._solvers.options import Methods
from nthgrad._switches.rules import JUMP, is_followed, rule_for
from nthgrad.integrate._ode.equation import Equation, Habits, Source, Theta
from nthgrad.integrate._ode.options import STIFF, usual_rtol
from nthgrad.integrate._ode.stepping.tableaus import FIXED
from nthgrad.integrate._ode.survey import WIDE, ordinary_state
from nthgrad.integrate._results import Results

_Result = TypeVar("_Result")

_LEAK_PLACES = 0.13, 0.47, 0.89  # Shares of the span.


class Problem:
    """Checks the options and y₀. Then call `observe`, and `explore` or `directly`."""

    def __init__(
        self,
        caller: str,
        methods: Methods,
        y0: object,
        *,
        method: str | None,
        adjoint: bool,
        derivatives: str | None,
        preconditioner: Callable[..., Any] | None,
        return_status: bool,
        **options: Any,
    ) -> None:
        self._caller, self._y0, self._preconditioner = caller, y0, preconditioner
        self.uses_checkpoints = as_flag(caller, "adjoint", adjoint)
        method = "rk45" if method is None else method
        atol = options["atol"]
        is_each = any(isinstance(leaf, Tensor) for leaf in transforms.flatten(atol)[0])
        is_each = is_each or isinstance(atol, tuple | list | Mapping)
        options = options | {"atol": 1.0} if is_each else options
        self.settings = Control.for_integrator(caller, methods, method, **options)
        if as_flag(caller, "return_status", return_status):
            self.settings = self.settings.quietly()
        if derivatives is not None:
            ways = ["equations"] * (method not in FIXED) + ["steps", "auto"] * (method != STIFF)
            check_choice(caller, f"derivatives, with method {method!r},", derivatives, ways)
        self.is_automatic = derivatives == "auto"
        self._asks_for_steps = self.differentiates_steps = derivatives in ("steps", "auto")
        if self.differentiates_steps and options["derivative_options"]:
            raise TypeError(
                f"{caller}: derivatives={derivatives!r} solves no equations for derivative_options."
            )
        if preconditioner is not None:
            check_callable(caller, "preconditioner", preconditioner)
            if method != STIFF or options["linear_solver"] not in (None, "krylov"):
                raise TypeError(
                    f"{caller}: a preconditioner needs method='stiff' with its Krylov solver, "
                    f"got method {method!r} and linear_solver={options['linear_solver']!r}."
                )
        self.state = Results(caller, "y0", y0)
        self._check_precision()
        self.start = self.state.pack(y0)
        self.origin = 0.0
        self._leaks = {"t": False, "y": False}
        self._habits: tuple[int, Habits] | None = None
        self._sights: dict[Any, Any] = {}
        if is_each:
            self._set_atol(self._read_atol(atol))

    def observe(self, fcn: Callable[..., Any], params: Sequence[Any], ts: Tensor) -> Tensor:
        """Call the user's functions at the start, and check what they return.

        Returns the times as the solver counts them.
        """
        check_callable(self._caller, "fcn", fcn)
        arguments.check_params(self._caller, params)
        examine(self._choose_origin, ts[[0, -1]])
        ts = ts - self.origin
        self.observed = self.arguments(ts[0].to(self.start.dtype), self.start)
        self._closure = self.closure(fcn, params)
        try:
            first = self._closure.observe(*self.observed)
        except RuntimeError as error:
            if self.origin:
                error.add_note(
                    f"{self._caller}: t is float64 here, since float32 cannot resolve these times. "
                    "Subtract their start before mixing t with y."
                )
            raise
        self._check_result("fcn", first)
        if self.settings.method not in FIXED:
            self._closure.refuse_randomness(*self.observed)
        if self._closure.exports and len(self.start) and wants_derivatives(self.start):
            examine_first(self._find_leaks, ts, self.start, *self._closure.tensors)
            for t, y in self._trial_points(ts.detach(), self.start.detach()):
                ts = ts + self._closure.leak_guard(*self.arguments(t, y))
        if self.differentiates_steps and self.settings.method not in FIXED:
            self._closure.outline(*self.observed)
            self.differentiates_steps = not self._needs_equations(ts)
        self._name = getattr(fcn, "__code__", None) or getattr(fcn, "func", type(fcn))
        self._solver: RoamingClosure | None = None
        if self._preconditioner is not None:
            self._solver = RoamingClosure(self._caller, self._precondition_parts)
            t, *parts = self.observed
            result = self._solver.observe(
                t, *parts, torch.zeros_like(t, dtype=self.start.dtype), *parts
            )
            self._check_result("preconditioner", result)
        return ts

    def closure(self, function: Callable[..., Any], params: Sequence[Any] = ()) -> RoamingClosure:
        """The closure sees t, and then y's tensors, which it follows one by one."""
        is_tensor = isinstance(self._y0, Tensor)
        call = function if is_tensor else partial(_call_with_structure, function, self.state)
        return RoamingClosure(self._caller, call, params)

    def arguments(self, t: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        return t.double() + self.origin if self.origin else t, *self.state.packing.unpack(y)

    def directly(self, t: Tensor, y: Tensor) -> Tensor:
        """Return the slope, with the function's own tensors, for autograd to follow."""
        return self._guarded(self.state.pack(self._closure.directly(*self.arguments(t, y))), t, y)

    @property
    def tensors(self) -> Theta:
        return self._closure.tensors

    def watched(self, t: Tensor, y: Tensor, theta: Theta, mode: TorchFunctionMode | None) -> Tensor:
        given, closure = self.arguments(t, y), self._closure
        is_own = all(map(operator.is_, theta, closure.tensors))
        with mode or contextlib.nullcontext():
            found = closure.directly(*given) if is_own else closure.evaluate(given, theta)
        return self.state.pack(found)

    @property
    def source(self) -> Source:
        closure, packing = self._closure, self.state.packing

        def switches() -> set[int]:
            rules = (rule_for(step.operation, step.constants) for step in closure.varying_steps)
            return {rule.smoothness for rule in rules if rule}

        return Source(
            None if self._asks_for_steps else self._name,
            packing.sizes,
            packing.epsilon,
            self.origin,
            switches,
            lambda: closure.may_branch,
            self.habits,
            self._sights,
            closure.require_unchanged,
            self._leak("y") if self._leaks["y"] else None,
            self._precondition if self._solver else None,
        )

    def habits(self) -> Habits:
        steps = self._closure.dependence
        if self._habits is None or self._habits[0] != len(steps):
            timed = [step for step in steps if step[2] & FIRST]
            alone = [(name, options) for name, options, flags in timed if not flags & OTHERS]
            rules = [rule for step in alone if (rule := rule_for(*step))]
            is_feature = len(self.start) > WIDE and all(operations.is_linear(n) for n, _ in alone)
            is_doubtful = any(
                flags != FIRST
                and not (operations.is_smooth(name, options) or is_followed(name, options))
                for name, options, flags in steps
            )
            has_features = self._closure.may_have_pulses
            has_pulses = bool(timed) and not is_feature
            habits = Habits(bool(timed), has_pulses, has_features, bool(rules), is_doubtful)
            self._habits = len(steps), habits
        return self._habits[1]

    def explore(
        self, task: Callable[[Equation, Theta], _Result], follows_steps: bool = False
    ) -> _Result:
        """Return `task(equation, θ)`. θ has the preconditioner's tensors, and then fcn's."""
        closure, state = self._closure, self.state
        extra = [tensor.detach() for tensor in self._solver.tensors] if self._solver else []

        def run(tensors: Theta) -> _Result:
            own = slice(len(extra), len(extra) + len(tensors))

            def slope(t: Tensor, y: Tensor, theta: Theta, mode: Any) -> Tensor:
                found = state.pack(closure.anywhere(self.arguments(t, y), theta[own], mode))
                return self._guarded(found, t, y if follows_steps else None)

            return task(Equation(self.source, slope, slope, own.stop), [*extra, *tensors])

        return closure.explore(run, *self.observed)

    def with_status(self, result: Any, numbers: Tensor) -> Any:
        """Add the status if it is wanted. A solve that failed has left NaN among its `numbers`."""
        if self.settings.counts is None:
            return result
        converged = numbers.isfinite().all()
        steps = torch.full_like(converged, max(self.settings.counts), dtype=torch.int64)
        return result, Status(
            converged, steps, torch.where(converged, 0, torch.inf).to(numbers.dtype)
        )

    def _precondition(self, t: Tensor, y: Tensor, h: Tensor, r: Tensor, theta: Theta) -> Tensor:
        assert self._solver is not None
        given = *self.arguments(t, y), h, *self.state.packing.unpack(r)
        return self.state.pack(self._solver.evaluate(given, theta[: len(self._solver.tensors)]))

    def _precondition_parts(self, *given: Tensor) -> Any:
        assert self._preconditioner is not None
        (t, *y), (h, *r) = given[: len(given) // 2], given[len(given) // 2 :]
        return self._preconditioner(t, self.state.assemble(y), h, self.state.assemble(r))

    def _needs_equations(self, ts: Tensor) -> bool:
        """Whether steps that are chosen from the values alone could miss something."""
        habits = self.habits()
        if self.is_automatic:
            rules = (rule_for(name, own) for name, own, _ in self._closure.dependence)
            has_jumps = any(rule and rule.smoothness == JUMP for rule in rules)
            has_moving_outputs = len(ts) > 2 and transforms.carries_derivative(ts)
            if has_jumps or has_moving_outputs or (len(self.start) <= WIDE and habits.has_features):
                return True
        is_bounded = self.settings.get("max_step", math.inf) < self._length
        return habits.has_timed_switches or (habits.may_have_pulses and not is_bounded)

    def _choose_origin(self, ends: Values) -> None:
        """In float32, 1.7e9 + 60 is 1.7e9. Such times count from their start, and t is float64."""
        rtol = max(self.settings.get("rtol", 0), usual_rtol(self.state.packing.epsilon))
        spans = ends.tensors[0].reshape(-1, 2).tolist()
        self._length = max((abs(last - first) for first, last in spans), default=0.0)

        def is_lost(origin: float, share: float) -> bool:
            epsilon = torch.finfo(torch.float32).eps
            return any(epsilon * abs(a - origin) > share * abs(b - a) > 0 for a, b in spans)

        if self.start.dtype == torch.float32 and not self.start.is_mps and is_lost(0, rtol):
            self.origin = spans[0][0] if not is_lost(spans[0][0], math.sqrt(rtol)) else 0.0
            if ends.tensors[0].dtype == torch.float64 and is_lost(self.origin, math.sqrt(rtol)):
                raise ValueError(
                    f"{self._caller}: the entries of this vmap start so far apart that float32 "
                    "cannot resolve their times. Subtract each one's start, or use float64."
                )

    def _trial_points(self, ts: Tensor, y0: Tensor) -> list[tuple[Tensor, Tensor]]:
        first, span = ts[0].to(y0.dtype), _length_of(ts, y0)
        return [(first + share * span, ordinary_state(y0)) for share in _LEAK_PLACES]

    def _find_leaks(self, ts: Tensor, y0: Tensor, *tensors: Tensor) -> None:
        def slope(t: Tensor, y: Tensor) -> Tensor:
            return self.state.pack(self._closure.evaluate(self.arguments(t, y), tensors))

        for t, y in self._trial_points(ts, y0):
            self._leaks["t"] |= leaks.leaks(partial(slope, y=y), t, _length_of(ts, y0).abs())
            self._leaks["y"] |= leaks.leaks(partial(slope, t), y)

    def _leak(self, name: str) -> str:
        return f"{self._caller}: this derivative needs fcn's slope in {name}, which {leaks.REMEDY}"

    def _guarded(self, slope: Tensor, t: Tensor, y: Tensor | None) -> Tensor:
        """Make autograd raise if it needs a derivative that leaks."""
        for name, x in (("t", t), ("y", y)):
            if x is not None and self._leaks[name]:
                slope = slope + leaks.guard(x, self._leak(name))
        return slope

    def _read_atol(self, atol: Any) -> Tensor:
        """Return a tolerance for each real number of the state."""
        given, leaves = transforms.flatten(atol)[0], self.state.leaves
        try:
            if isinstance(self._y0, Tensor):
                given = [atol]
            elif isinstance(self._y0, Mapping):
                given = transforms.flatten({key: atol[key] for key in self._y0})[0]
            parts = [
                torch.as_tensor(part, dtype=torch.float64, device="cpu").detach().expand(leaf.shape)
                for part, leaf in zip(given, leaves, strict=True)
            ]
        except (TypeError, ValueError, LookupError, RuntimeError):
            raise ValueError(
                f"{self._caller}: atol must be a number, or have the form of y0 and broadcast to "
                f"its shapes, got {atol!r}."
            ) from None
        pairs = zip(parts, leaves, strict=True)
        each = torch.cat(
            [p.flatten().repeat_interleave(1 + leaf.is_complex()) for p, leaf in pairs]
        )
        if not (
            (each >= 0) & each.isfinite() & ((each > 0) | (self.settings.get("rtol") != 0))
        ).all():
            raise ValueError(
                f"{self._caller}: atol must be finite and at least 0, or above it if rtol is 0, "
                f"got {atol!r}."
            )
        return each

    def _set_atol(self, atol: Tensor) -> None:
        own, derived = self.settings, self.settings.derived
        derived = replace(derived, options={**derived.options, "atol": atol})
        self.settings = replace(own, options={**own.options, "atol": atol}, derivative=derived)

    def _check_precision(self) -> None:
        epsilon = self.state.packing.epsilon
        for rtol in (self.settings.get("rtol"), self.settings.derived.get("rtol")):
            if rtol and rtol < epsilon / 2:
                raise ValueError(
                    f"{self._caller}: rtol must be 0, or at least y0's rounding error of "
                    f"{epsilon / 2:.1e}, got {rtol}."
                )

    def _check_result(self, name: str, result: object) -> None:
        must, y0, leaves = f"{self._caller}: {name} must return", self._y0, self.state.leaves
        found = Results(self._caller, f"{name}'s result", result).leaves
        if isinstance(result, Tensor) != isinstance(y0, Tensor) or len(found) != len(leaves):
            raise TypeError(
                f"{must} the form of y0, a {type(y0).__name__} with {len(leaves)} tensors, "
                f"got a {type(result).__name__} with {len(found)}."
            )
        if isinstance(y0, Mapping) and not (isinstance(result, Mapping) and [*result] == [*y0]):
            raise TypeError(f"{must} the keys of y0 in their order, {[*y0]}.")
        for got, expected in zip(found, leaves, strict=True):
            if got.shape != expected.shape:
                raise ValueError(
                    f"{must} the shape of y0, {tuple(expected.shape)}, got {tuple(got.shape)}."
                )
            is_widened = self.origin and got.is_complex() == expected.is_complex()  # By t.
            if got.dtype != expected.dtype and not is_widened:
                raise TypeError(f"{must} the dtype of y0, {expected.dtype}, got {got.dtype}.")


def _length_of(ts: Tensor, like: Tensor) -> Tensor:
    """Return the span, with its sign, or 1 if it has no end."""
    span = (ts[-1] - ts[0]).to(like.dtype)
    return span.where(span.abs() < torch.finfo(span.dtype).max / 32, span.sign())


def read_time(caller: str, name: str, time: object, like: Tensor) -> Tensor:
    dtype = like.dtype if like.is_mps else torch.float64
    if isinstance(time, Real) and not isinstance(time, bool):
        return torch.tensor(float(time), dtype=dtype, device=like.device)
    if not isinstance(time, Tensor) or time.is_complex():
        kind = time.dtype if isinstance(time, Tensor) else type(time).__name__
        raise TypeError(f"{caller}: {name} must be a real number or tensor, got {kind}.")
    if check_dense(caller, name, time).numel() != 1:
        raise ValueError(
            f"{caller}: {name} must have one element, got shape {tuple(time.shape)}. "
            "For many, use torch.func.vmap."
        )
    return time.to(like.device, dtype).reshape(())


def _call_with_structure(fcn: Callable[..., Any], state: Results, t: Tensor, *rest: Any) -> Any:
    count = len(state.leaves)
    return fcn(t, state.assemble(rest[:count]), *rest[count:])
