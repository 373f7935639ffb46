"""The options of an integrator, and of the integrations behind its derivatives."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from nthgrad._core.arguments import as_real, check_choice, check_integer
from nthgrad._solvers.control import Control, Status, check_option

ADAPTIVE_OPTIONS = ("rtol", "atol", "maxiter", "on_failure", "derivative_options")
_MOST_NODES = 10_000

Methods = Mapping[str, Collection[str]]  # The options of each.


@dataclass(frozen=True)
class Settings(Control):
    derivative: "Settings | None" = None  # None once these are a derivative's.

    @classmethod
    def of(cls, caller: str, methods: Methods, method: str, **options: Any) -> "Settings":
        """Check the options. One that is None keeps its default."""
        given = _checked(caller, methods, method, options)
        changes = given.pop("derivative_options", {})
        if not isinstance(changes, Mapping):
            raise TypeError(
                f"{caller}: derivative_options must be a dict, got {type(changes).__name__}."
            )
        changes = dict(changes)
        other = changes.pop("method", None) or method
        if changes or other != method:
            adaptive = {
                name: [option for option in known if option != "derivative_options"]
                for name, known in methods.items()
                if "rtol" in known
            }
            changes = _checked(f"{caller}: derivative_options", adaptive, other, changes)
        derivative = cls(caller, other, given | changes, is_derivative=True)
        return cls(caller, method, given, derivative=derivative)

    @property
    def derived(self) -> "Settings":
        return self.derivative or self

    def fail(self, message: str, status: Status) -> None:
        """Raise, warn or call back, as the caller chose."""
        whose = " in a derivative" if self.is_derivative else ""
        self._fail(f"method {self.method!r}{whose} {message}", status)


def failed_status(iterations: int, residual: float) -> Status:
    return Status(*map(torch.tensor, (False, iterations, float(residual))))


def _checked(
    caller: str, methods: Methods, method: str, options: Mapping[str, Any]
) -> dict[str, Any]:
    check_choice(caller, "method", method, methods)
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        if name not in methods[method]:
            raise TypeError(
                f"{caller}: method {method!r} has no option {name!r}. "
                f"It takes {', '.join(methods[method])}."
            )
        if name == "n":
            check_integer(caller, name, value, 1, _MOST_NODES)
        elif name == "max_step":
            check_positive(caller, name, value)
        elif name != "derivative_options":
            check_option(caller, name, value)
    if given.get("rtol") == 0 and given.get("atol") == 0:
        raise ValueError(f"{caller}: rtol or atol must be above 0, got 0 for both.")
    return given


def check_positive(caller: str, name: str, value: object) -> None:
    if not 0 < as_real(caller, name, value) < math.inf:
        raise ValueError(f"{caller}: {name} must be a positive number, got {value!r}.")
