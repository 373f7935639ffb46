"""The likely causes that a failure can name. Programs and saved reports rely on the words."""

from typing import NamedTuple

from nthgrad.check._reports.report import HeatMap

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
