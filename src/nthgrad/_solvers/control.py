"""A solver's options, its progress, and what happens when it fails."""

import math
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nthgrad._core.arguments import check_choice


class Status(NamedTuple):
    """How a solve ended. Each field has an entry for each separate problem.

    Attributes:
        converged: Whether the tolerance was met.
        iterations: How many the call took, which is as many as its slowest problem needed.
        residual: The norm of what remains of the equation.
    """

    converged: Tensor
    iterations: Tensor
    residual: Tensor


class ConvergenceError(RuntimeError):
    """A solve, or the linear solve behind a derivative, did not converge.

    Args:
        message: What failed, and what to try.
        status: How each problem ended. The error keeps it as an attribute.
    """

    def __init__(self, message: str, status: Status | None = None) -> None:
        super().__init__(message)
        self.status = status


class SingularError(torch.linalg.LinAlgError):  # type: ignore[misc,name-defined]
    """A linear system has no unique solution, to working precision."""


class ConvergenceWarning(UserWarning):
    """What `ConvergenceError` would have said, under `on_failure="warn"`."""


class Outcome(NamedTuple):
    """What an iteration found: rows, and for each its verdict and its residual's norm."""

    solution: Tensor
    converged: Tensor
    iterations: int
    residual: Tensor

    @property
    def status(self) -> Status:
        count = torch.full_like(self.converged, self.iterations, dtype=torch.int64)
        return Status(self.converged, count, self.residual)


class _Rule(NamedTuple):
    """What an option may be."""

    expected: str
    types: tuple[Any, ...]
    accepts: Callable[[Any], bool] = lambda _: True

    def read(self, caller: str, name: str, value: Any) -> Any:
        message = f"{caller}: {name} must be {self.expected}, got {value!r}."
        if not isinstance(value, self.types) or (type(value) is bool and bool not in self.types):
            raise TypeError(message)
        if not self.accepts(value):
            raise ValueError(message)
        return (
            int(value) if Integral in self.types else float(value) if Real in self.types else value
        )


_COUNT = _Rule("a positive integer", (Integral,), lambda v: v > 0)
_TOLERANCE = _Rule("a finite number, at least 0", (Real,), lambda v: 0 <= v < math.inf)
_POSITIVE = _Rule("a positive number", (Real,), lambda v: 0 < v < math.inf)
_FRACTION = _Rule("a number in [0, 1)", (Real,), lambda v: 0 <= v < 1)
_RULES = {
    **dict.fromkeys(("maxiter", "history", "restart", "block_size"), _COUNT),
    **dict.fromkeys(("f_tol", "f_rtol", "x_tol", "x_rtol", "rtol", "atol"), _TOLERANCE),
    **dict.fromkeys(("step", "beta", "eps"), _POSITIVE),
    **dict.fromkeys(("momentum", "beta1", "beta2", "cluster_tol"), _FRACTION),
    "alpha": _Rule("a nonzero number", (Real,), lambda v: 0 < abs(v) < math.inf),
    "line_search": _Rule("True or False", (bool,)),
    "linear_solver": _Rule("'dense' or 'krylov'", (str,), lambda v: v in ("dense", "krylov")),
    "norm": _Rule("'max' or 'rms'", (str,), lambda v: v in ("max", "rms")),
    "progress": _Rule("True, False or a callable", (bool, Callable)),
    "on_failure": _Rule(
        "'raise', 'warn' or a callable",
        (str, Callable),
        lambda v: v in ("raise", "warn") or callable(v),
    ),
}
_FOR_EVERY_METHOD = ("progress", "on_failure")

Methods = Mapping[str | None, Collection[str]]  # The options of each; None is the default method.


def check_option(caller: str, name: str, value: object) -> Any:
    """Require what the option `name` may be in every solver. None stands for its default.

    Returns the value, with a number as Python's own.
    """
    return None if value is None else _RULES[name].read(caller, name, value)


@dataclass(frozen=True)
class Control:
    """A checked choice of method and options."""

    caller: str
    method: str | None
    options: Mapping[str, Any] = field(default_factory=dict)
    advice: str = ""
    is_derivative: bool = False
    double_tolerance: float = 1e-10

    @classmethod
    def read(
        cls, caller: str, methods: Methods, method: Any, options: Mapping[str, Any], advice: str
    ) -> "Control":
        """Check the options. One that is None keeps its default."""
        if method is not None:
            check_choice(caller, "method", method, [name for name in methods if name])
        known = (*methods[method], *_FOR_EVERY_METHOD)
        for name in options:
            if name not in known:
                whose = "the default method" if method is None else f"method {method!r}"
                raise TypeError(
                    f"{caller}: {whose} has no option {name!r}. It takes {', '.join(known)}."
                )
        given = {k: check_option(caller, k, v) for k, v in options.items() if v is not None}
        return cls(caller, method, given, advice)

    def for_derivatives(self, methods: Methods, given: object) -> "Control":
        """Read `derivative_options`, which inherit `on_failure`."""
        if not isinstance(given, Mapping | None):
            raise TypeError(
                f"{self.caller}: derivative_options must be a dict, got {type(given).__name__}."
            )
        options = {"on_failure": self.get("on_failure"), **(given or {})}
        method = options.pop("method", None)
        advice = (
            "The system may be singular or ill-conditioned. In derivative_options, try a larger "
            "maxiter, a looser rtol or another method."
        )
        read = Control.read(f"{self.caller}: derivative_options", methods, method, options, advice)
        return Control(self.caller, method, read.options, advice, is_derivative=True)

    def get(self, name: str, default: Any = None) -> Any:
        return self.options.get(name, default)

    def default_tolerance(self, like: Tensor) -> float:
        """Relative to the solution. Iterations that converge fast end well below it."""
        return self.double_tolerance if like.dtype.to_real() == torch.float64 else 5e-6

    @property
    def _subject(self) -> str:
        if self.is_derivative:
            return "the linear solve for a derivative"
        return "the default method" if self.method is None else f"method {self.method!r}"

    def report(self, iteration: int, residual: Tensor) -> None:
        if progress := self.get("progress"):
            worst = residual.max().item()
            if callable(progress):
                progress(iteration, worst)
            else:
                print(f"{self.caller}: iteration {iteration}, residual {worst:.3e}")

    def conclude(self, outcome: Outcome) -> None:
        """Fail, in the way that the caller chose, unless every problem converged."""
        if outcome.converged.all():
            return
        failed = outcome.residual[~outcome.converged]
        total = outcome.converged.numel()
        share = f" for {len(failed)} of {total} problems" if total > 1 else ""
        advice = self.advice
        if not failed.isfinite().all():
            advice = "It met a NaN or an infinity: check the inputs and the function's domain."
        self._fail(
            f"{self._subject} did not converge{share}: the residual is {failed.max():.3g} after "
            f"{outcome.iterations} iterations. {advice}",
            outcome.status,
        )

    def refuse_derivative(self, converged: Tensor, residual: Tensor) -> None:
        sizes = torch.linalg.vector_norm(residual.reshape(*converged.shape, -1), dim=-1)
        self._fail(
            f"a result that did not converge has no derivative: its residual is {sizes.max():.3g}. "
            "Leave it out of the loss, or set on_failure='warn' to accept an approximation.",
            Outcome(residual, converged, 0, sizes).status,
        )

    def require_regular(self, singular: Tensor, what: str, how: str = "working precision") -> None:
        if singular.any():
            consequence = "the derivative" if self.is_derivative else "the solution"
            raise SingularError(
                f"{self.caller}: {what} is singular to {how}, or not finite, so "
                f"{consequence} is not determined. Remove redundant unknowns, regularise the "
                "problem, or use float64."
            )

    def _fail(self, message: str, status: Status) -> None:
        policy = self.get("on_failure", "raise")
        if policy == "raise":
            raise ConvergenceError(f"{self.caller}: {message}", status)
        if policy == "warn":
            warnings.warn(ConvergenceWarning(f"{self.caller}: {message}"), stacklevel=2)
        else:
            policy(status)
