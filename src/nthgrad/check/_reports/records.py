"""The plain data of a report, which every way of showing it reads."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Verdict = Literal["pass", "fail", "inconclusive", "skipped"]
Status = Literal["pass", "fail", "inconclusive", "skipped", "unsupported"]
Kind = Literal["module", "Function", "operator"]
Remedy = Literal["any_order", "reference", ""]
PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class HeatMap:
    """Errors over two of a tensor's axes, in tiles, as multiples of the tolerance.

    Attributes:
        title: The tensor or derivative shown.
        cells: The rows of tiles. Each has the worst along the other axes.
        shape: The tensor's.
        axes: Those that run down and across the map; fewer for a vector or a number.
    """

    title: str
    cells: tuple[tuple[float, ...], ...]
    shape: tuple[int, ...] = ()
    axes: tuple[int, ...] = ()


@dataclass(frozen=True)
class Culprit:
    """The part of a model whose own derivative is wrong, on the inputs that it got there.

    Attributes:
        kind: "module", "Function" or "operator".
        name: That of its class or function.
        module: The path of the module that it is, or that called it; "" for the outermost.
        source: The file and line that called it. For a module, those of its `forward`.
        code: The text of that line.
        chain: The modes in which it fails on its own.
        cause: Why it does.
        remedy: "any_order" if it passes inside `nthgrad.any_order()`, "reference" if only its
            plain gradient is right, so that a twin in plain PyTorch can give the rest, or "".
    """

    kind: Kind
    name: str
    module: str
    source: str
    code: str
    chain: str
    cause: str
    remedy: Remedy


@dataclass(frozen=True)
class Failure:
    """One fault: where it is, both values, and the likely cause.

    Attributes:
        order: Of the derivative; 0 for the value.
        chain: Such as "forward over reverse".
        cause: One of a fixed list of phrases, for programs.
        detail: A sentence, for people.
        input: The name of the input, where one is at fault.
        input_index: Its element.
        output: The name of the output.
        output_index: Its element.
        actual: What the operator gave.
        expected: What was measured, or what the reference gave.
        heat_map: The error over the output's elements.
        where: The wrong part of the output, such as "rows 48 to 49 of axis 2", if only a part is.
        range: The range of inputs at which `kernel` found it, or "" for those that were given.
        culprit: The part at fault, where `derivatives` has narrowed a failure down to one.
    """

    order: int
    chain: str
    cause: str
    detail: str
    input: str | None = None
    input_index: tuple[int, ...] | None = None
    output: str | None = None
    output_index: tuple[int, ...] | None = None
    actual: float | None = None
    expected: float | None = None
    heat_map: HeatMap | None = field(default=None, repr=False)
    where: str = ""
    range: str = ""
    culprit: Culprit | None = None


@dataclass(frozen=True)
class ChainResult:
    """The outcome for one chain of modes, such as "forward over reverse".

    Attributes:
        order: The number of modes in the chain.
        chain: Its name.
        status: A verdict, or "unsupported".
        detail: The reason, in a few words.
        sensitivity: The smallest relative error that would have been seen.
        element_sensitivity: The same, for an error in one output element.
    """

    order: int
    chain: str
    status: Status
    detail: str = ""
    sensitivity: float | None = None
    element_sensitivity: float | None = None


@dataclass(frozen=True)
class Element:
    """One element of a compared tensor.

    Attributes:
        index: Its place.
        actual: The candidate's value.
        expected: The reference's value.
        part: "real" or "imag" in a complex tensor.
    """

    index: tuple[int, ...]
    actual: float
    expected: float
    part: str = ""


@dataclass(frozen=True)
class Comparison:
    """How one output or derivative of the candidate differs from the reference's.

    Attributes:
        order: Of the derivative; 0 for an output.
        chain: The modes that gave it.
        name: The tensor's name.
        count: How many real numbers it has.
        mismatches: How many lie beyond the tolerance.
        kink_mismatches: How many more do so because rounding took them across a kink.
        max_abs_error: The largest error, apart from those at kinks.
        max_rel_error: The same, relative to the reference where that is not zero.
        max_error_at_zero: The same, where the reference is zero.
        worst: Up to five elements that use the most of their tolerance.
        heat_map: The error over the tensor's elements.
    """

    order: int
    chain: str
    name: str
    count: int
    mismatches: int
    kink_mismatches: int
    max_abs_error: float
    max_rel_error: float
    max_error_at_zero: float
    worst: tuple[Element, ...] = ()
    heat_map: HeatMap | None = field(default=None, repr=False)


@dataclass(frozen=True)
class _Results:
    """What one check found. `Report` describes the fields."""

    kind: Literal["derivatives", "parity", "kernel"]
    name: str
    verdict: Verdict
    order: int
    seed: int
    chains: tuple[ChainResult, ...] = ()
    failures: tuple[Failure, ...] = ()
    comparisons: tuple[Comparison, ...] = ()
    notes: tuple[str, ...] = ()
    calls: int = 0
    _reproducer: dict[str, Any] | None = field(default=None, repr=False, compare=False)
    inputs: tuple[str, ...] = ()
    sizes: tuple[tuple[str, int], ...] = ()
    versions: str = field(default="", compare=False)

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    @property
    def sensitivity(self) -> float | None:
        """The smallest relative error in a derivative that every passing chain would have seen."""
        passed = [chain.sensitivity for chain in self.chains if chain.status == "pass"]
        return max((value for value in passed if value is not None), default=None)

    @property
    def unsupported(self) -> tuple[str, ...]:
        """The chains of modes that the operator does not offer."""
        return tuple(chain.chain for chain in self.chains if chain.status == "unsupported")


Results = _Results  # The class is private, since it is a base of a public one.


class Sweep(NamedTuple):
    """Many checks' results, each after its options."""

    name: str
    verdict: Verdict
    rows: list[tuple[dict[str, str], Results]]


def worst(statuses: Iterable[Status]) -> Verdict | None:
    present = set(statuses)
    ranking: tuple[Verdict, ...] = ("fail", "inconclusive", "pass")
    return next((verdict for verdict in ranking if verdict in present), None)
