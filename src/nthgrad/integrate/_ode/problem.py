"""A user's initial value problem, checked, as an equation on real vectors."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.arguments import as_flag, check_callable, check_choice
from nthgrad._implicit.roaming import RoamingClosure
from nthgrad._solvers import arguments
from nthgrad._solvers.control import Control, Status
from nthgrad._solvers.options import Methods
from nthgrad._switches.rules import rule_for
from nthgrad.integrate._ode.equation import Equation, Source, Theta
from nthgrad.integrate._ode.options import STIFF
from nthgrad.integrate._ode.stepping.tableaus import FIXED
from nthgrad.integrate._results import Results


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
        self.settings = Control.for_integrator(caller, methods, method, **options)
        if as_flag(caller, "return_status", return_status):
            self.settings = self.settings.quietly()
        if derivatives is not None:
            ways = ["steps"] if method in FIXED else ["equations", "steps"][: 2 - (method == STIFF)]
            check_choice(caller, f"derivatives, with method {method!r},", derivatives, ways)
        self.differentiates_steps = derivatives == "steps"
        if self.differentiates_steps and options["derivative_options"]:
            raise TypeError(
                f"{caller}: derivatives='steps' solves no equations for derivative_options."
            )
        if preconditioner is not None:
            check_callable(caller, "preconditioner", preconditioner)
            if method != STIFF or options["linear_solver"] == "dense":
                raise TypeError(
                    f"{caller}: a preconditioner needs method='stiff' with its Krylov solver, "
                    f"got method {method!r} and linear_solver={options['linear_solver']!r}."
                )
        self.state = Results(caller, "y0", y0)
        self._check_precision()
        self.start = self.state.pack(y0)

    def observe(self, fcn: Callable[..., Any], params: Sequence[Any], t0: Tensor) -> None:
        """Call the user's functions at the start, and check what they return."""
        check_callable(self._caller, "fcn", fcn)
        arguments.check_params(self._caller, params)
        self.observed = self.arguments(t0.to(self.start.dtype), self.start)
        self._closure = self.closure(fcn, params)
        self._check_result("fcn", self._closure.observe(*self.observed))
        self._name = getattr(fcn, "__code__", None) or getattr(fcn, "func", type(fcn))
        self._solver: RoamingClosure | None = None
        if self._preconditioner is not None:
            self._solver = RoamingClosure(self._caller, self._precondition_parts)
            t, *parts = self.observed
            result = self._solver.observe(t, *parts, torch.zeros_like(t), *parts)
            self._check_result("preconditioner", result)

    def closure(self, function: Callable[..., Any], params: Sequence[Any] = ()) -> RoamingClosure:
        """The closure sees t, and then y's tensors, which it follows one by one."""
        is_tensor = isinstance(self._y0, Tensor)
        call = function if is_tensor else partial(_call_with_structure, function, self.state)
        return RoamingClosure(self._caller, call, params)

    def arguments(self, t: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        return t, *self.state.packing.unpack(y)

    def directly(self, t: Tensor, y: Tensor) -> Tensor:
        """Return the slope, with the function's own tensors, for autograd to follow."""
        return self.state.pack(self._closure.directly(*self.arguments(t, y)))

    @property
    def source(self) -> Source:
        closure, packing = self._closure, self.state.packing

        def switches() -> set[int]:
            rules = (rule_for(step.operation, step.constants) for step in closure.varying_steps)
            return {rule.smoothness for rule in rules if rule}

        return Source(
            self._name,
            packing.sizes,
            packing.epsilon,
            switches,
            lambda: closure.may_branch,
            closure.require_unchanged,
            self._precondition if self._solver else None,
        )

    def explore(self, task: Callable[[Equation, Theta], Tensor]) -> Tensor:
        """Return `task(equation, θ)`. θ has the preconditioner's tensors, and then fcn's."""
        closure, state = self._closure, self.state
        extra = [tensor.detach() for tensor in self._solver.tensors] if self._solver else []

        def run(tensors: Theta) -> Tensor:
            own = slice(len(extra), len(extra) + len(tensors))

            def slope(t: Tensor, y: Tensor, theta: Theta, mode: Any) -> Tensor:
                return state.pack(closure.anywhere(self.arguments(t, y), theta[own], mode))

            return task(Equation(self.source, slope, slope), [*extra, *tensors])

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
        given = *self.arguments(t, y), *self.arguments(h, r)
        return self.state.pack(self._solver.evaluate(given, theta[: len(self._solver.tensors)]))

    def _precondition_parts(self, *given: Tensor) -> Any:
        assert self._preconditioner is not None
        (t, *y), (h, *r) = given[: len(given) // 2], given[len(given) // 2 :]
        return self._preconditioner(t, self.state.assemble(y), h, self.state.assemble(r))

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
            if got.dtype != expected.dtype:
                raise TypeError(f"{must} the dtype of y0, {expected.dtype}, got {got.dtype}.")


def _call_with_structure(fcn: Callable[..., Any], state: Results, t: Tensor, *rest: Any) -> Any:
    count = len(state.leaves)
    return fcn(t, state.assemble(rest[:count]), *rest[count:])
