"""The options of solvers and integrators, and what each may be."""

import math
from collections.abc import Callable, Collection, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

from nthgrad._core.arguments import check_choice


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
    **dict.fromkeys(("step", "min_step", "max_step", "beta", "eps"), _POSITIVE),
    **dict.fromkeys(("momentum", "beta1", "beta2", "cluster_tol"), _FRACTION),
    "resolution": _Rule("a number from 1e-6 to 1", (Real,), lambda v: 1e-6 <= v <= 1),
    "n": _Rule("an integer from 1 to 10000", (Integral,), lambda v: 0 < v <= 10_000),
    "derivative_options": _Rule("a dict", (Mapping,)),
    "alpha": _Rule("a nonzero number", (Real,), lambda v: 0 < abs(v) < math.inf),
    "line_search": _Rule("True or False", (bool,)),
    "linear_solver": _Rule("'dense' or 'krylov'", (str,), lambda v: v in ("dense", "krylov")),
    "stiff_solver": _Rule(
        "'dense', 'sparse' or 'krylov'", (str,), lambda v: v in ("dense", "sparse", "krylov")
    ),
    "norm": _Rule("'max' or 'rms'", (str,), lambda v: v in ("max", "rms")),
    "progress": _Rule("True, False or a callable", (bool, Callable)),
    "on_failure": _Rule(
        "'raise', 'warn' or a callable",
        (str, Callable),
        lambda v: v in ("raise", "warn") or callable(v),
    ),
}

ADAPTIVE_OPTIONS = ("rtol", "atol", "maxiter", "on_failure", "derivative_options")
Methods = Mapping[Any, Collection[str]]  # The options of each; None is the default method.


def check_option(caller: str, name: str, value: object) -> Any:
    """Require what the option `name` may be in every solver. None stands for its default.

    Returns the value, with a number as Python's own.
    """
    return None if value is None else _RULES[name].read(caller, name, value)


def read_options(
    caller: str, methods: Methods, method: Any, options: Mapping[str, Any]
) -> dict[str, Any]:
    """Check a method and its options, and return those that are not None."""
    if method is not None or None not in methods:
        check_choice(caller, "method", method, [name for name in methods if name])
    for name in options:
        if name not in methods[method]:
            whose = "the default method" if method is None else f"method {method!r}"
            raise TypeError(
                f"{caller}: {whose} has no option {name!r}. It takes {', '.join(methods[method])}."
            )
    rules = _RULES | {"linear_solver": _RULES["stiff_solver"]} if method == "stiff" else _RULES
    return {k: rules[k].read(caller, k, v) for k, v in options.items() if v is not None}
