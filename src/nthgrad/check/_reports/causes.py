"""The likely causes that a failure can name. Programs and saved reports rely on the words."""

from typing import NamedTuple

from nthgrad.check._reports.records import HeatMap

FACTOR = "constant factor"
SIGN = "wrong sign"
SWAPPED = "swapped axes"
BORDER = "border only"
OVERWRITE = "overwrite in place of add"
CONJUGATE = "missing conjugate"
DETACHED = "detached backward"
MISSING = "missing derivative"
STRIDES = "assumed strides"
MUTATED = "mutated argument"
UNINITIALISED = "uninitialised memory"
STATE = "state shared between calls"
KINK = "slope at a kink that no side has"
NON_FINITE = "non-finite derivative"
NONLINEAR = "not linear in the cotangent or tangent"
SELECTION = "depends on what is differentiated"
RAISES = "raises an error"
REQUIRED = "required but unsupported"
STRUCTURE = "different outputs"
VALUE = "wrong value"
TAIL = "wrong at the end of an axis"
SAVED = "overwritten saved tensor"
BOUNDS = "out of bounds"
OVERFLOW = "overflow"
CANCELLATION = "cancellation"

# A kernel may break these on purpose, and `allow` waives them.
CONTRACTS = (MUTATED, SAVED, STRIDES, BOUNDS, UNINITIALISED, STATE, NONLINEAR, SELECTION, OVERFLOW)
# After one of these, no result can be trusted enough to judge the formula.
SPOILING = (UNINITIALISED, STATE, NONLINEAR)

ADVICE = {
    DETACHED: "If the kernel is meant for first derivatives only, pass order=1, or mark its "
    "backward once_differentiable so that a second derivative raises.",
    "half precision": "Differences cannot see through half precision. Write the operator in plain "
    "PyTorch, and pass both to nthgrad.check.kernel.",
    "noise": "Try inputs in float64 or further from any singularity, or compare with a reference "
    "through nthgrad.check.kernel.",
    "nothing to compare": "Give it floating-point inputs and outputs, or pass order=0.",
    "rounding hides an error of 10%": "Try inputs with more elements, or of a more moderate size.",
}


def kind(cause: str) -> str:
    """Group the causes that describe a pattern of errors, which changes with the sizes."""
    return cause if cause in (*CONTRACTS, RAISES, STRUCTURE, CANCELLATION) else VALUE


class Finding(NamedTuple):
    """A `Failure` but for its chain, in the same order of fields."""

    cause: str
    detail: str
    input: str | None = None
    input_index: tuple[int, ...] | None = None
    output: str | None = None
    output_index: tuple[int, ...] | None = None
    actual: float | None = None
    expected: float | None = None
    heat_map: HeatMap | None = None
