"""A solver's options, its progress, and what happens when it fails."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nthgrad._solvers.options import Methods, check_option, read_options

_ADVICE = (
    "The system may be singular or ill-conditioned. In derivative_options, try a larger "
    "maxiter, a looser rtol or another method."
)


class Status(NamedTuple):
    """How a solve ended. Each field has an entry for each separate problem.

    Attributes:
        converged: Whether the tolerance was met.
        iterations: How many the call took, which is as many as its slowest problem needed.
        residual: The norm of what remains of the equation. For an integral, its largest estimated
            error. For an ODE, 0 if it reached its end, and otherwise above that.
        compiled: Whether a compiled kernel solved it, and not PyTorch's operations.
    """

    converged: Tensor
    iterations: Tensor
    residual: Tensor
    compiled: Tensor = torch.tensor(False, device="cpu")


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

    def without(self, rows: Tensor) -> "Outcome":
        """Take back the verdict on these rows."""
        return self._replace(converged=self.converged & ~rows)

    @property
    def status(self) -> Status:
        count = torch.full_like(self.converged, self.iterations, dtype=torch.int64)
        return Status(self.converged, count, self.residual, torch.zeros_like(self.converged))


@dataclass(frozen=True)
class Control:
    """A checked choice of method and options."""

    caller: str
    method: str | None
    options: Mapping[str, Any] = field(default_factory=dict)
    advice: str = ""
    is_derivative: bool = False
    double_tolerance: float = 1e-10
    derivative: "Control | None" = None  # None once these are a derivative's.
    counts: set[int] | None = None  # Of an ODE's steps so far, if a status is wanted.

    @classmethod
    def for_solver(
        cls,
        caller: str,
        methods: Methods,
        method: Any,
        options: Mapping[str, Any],
        advice: str,
        linear_methods: Methods,
        derivative_options: object,
    ) -> "Control":
        """A solver's derivatives are linear solves, which inherit only `on_failure`."""
        given = read_options(caller, _with_reporting(methods), method, options)
        other, changes = _split(caller, derivative_options)
        changes = read_options(
            f"{caller}: derivative_options",
            _with_reporting(linear_methods),
            other,
            {"on_failure": given.get("on_failure"), **changes},
        )
        return cls(
            caller, method, given, advice, derivative=cls(caller, other, changes, _ADVICE, True)
        )

    @classmethod
    def for_integrator(
        cls, caller: str, methods: Methods, method: str, **options: Any
    ) -> "Control":
        """An integrator's derivatives are more integrations, which inherit every option."""
        given = read_options(caller, methods, method, _without_none(options))
        other, changes = _split(caller, given.pop("derivative_options", None))
        if (other := other or method) != method or changes:
            adaptive = {
                name: [option for option in known if option != "derivative_options"]
                for name, known in methods.items()
                if "rtol" in known
            }
            prefix = f"{caller}: derivative_options"
            changes = read_options(prefix, adaptive, other, _without_none(changes))
        if any(own.get("rtol") == own.get("atol") == 0 for own in (given, changes)):
            raise ValueError(f"{caller}: rtol or atol must be above 0, got 0 for both.")
        return cls(caller, method, given, derivative=cls(caller, other, given | changes, "", True))

    @property
    def derived(self) -> "Control":
        return self.derivative or self

    def quietly(self) -> "Control":
        """For a caller who gets a status: a failure of the value itself is then no error."""
        return replace(self, options={**self.options, "on_failure": lambda _: None}, counts={0})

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

    def fail(self, message: str, status: Status) -> None:
        """Raise, warn or call back for an integrator, as the caller chose."""
        whose = " in a derivative" if self.is_derivative else ""
        self._fail(f"method {self.method!r}{whose} {message}", status)

    def _fail(self, message: str, status: Status) -> None:
        policy = self.get("on_failure", "raise")
        if policy == "raise":
            raise ConvergenceError(f"{self.caller}: {message}", status)
        if policy == "warn":
            warnings.warn(ConvergenceWarning(f"{self.caller}: {message}"), stacklevel=2)
        else:
            policy(status)


def exact(rows: Tensor, iterations: int = 1) -> Outcome:
    """Return the outcome of a direct method, or of one that had nothing to do."""
    zero = rows.real.new_zeros(rows.shape[:-1])
    return Outcome(rows, zero == 0, iterations, zero)


def failed_status(iterations: int, residual: float) -> Status:
    return Status(*map(torch.tensor, (False, iterations, float(residual))))


def _with_reporting(methods: Methods) -> Methods:
    return {name: (*known, "progress", "on_failure") for name, known in methods.items()}


def _split(caller: str, derivative_options: object) -> tuple[Any, dict[str, Any]]:
    """Return the derivatives' method, and their other options."""
    changes = dict(check_option(caller, "derivative_options", derivative_options) or {})
    return changes.pop("method", None), changes


def _without_none(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
