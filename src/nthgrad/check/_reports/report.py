"""What a check found."""

import dataclasses
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

Verdict = Literal["pass", "fail", "inconclusive", "skipped"]
Status = Literal["pass", "fail", "inconclusive", "skipped", "unsupported"]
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


class _Document:
    """Printing and saving, which single reports and sweeps share."""

    def __rich__(self) -> Any:
        from nthgrad.check._reports import text

        return text.render(self)

    def __str__(self) -> str:
        from nthgrad.check._reports import text

        return text.as_string(self)

    def to_json(self) -> str:
        """Return the versioned JSON that `load` reads."""
        from nthgrad.check._reports import json

        return json.dumps(self)

    def to_html(self) -> str:
        """Return one page, with heat maps, that needs no other file."""
        from nthgrad.check._reports import html

        return html.render(self)

    def save_json(self, path: PathLike) -> None:
        """Write `to_json()` to a file."""
        Path(path).write_text(self.to_json(), encoding="utf-8")

    def save_html(self, path: PathLike) -> None:
        """Write `to_html()` to a file."""
        Path(path).write_text(self.to_html(), encoding="utf-8")


@dataclass(frozen=True)
class Report(_Document):
    """The result of `derivatives`, `parity` or `kernel`. It prints, and is true for a pass.

    Attributes:
        kind: Which of those made it.
        name: What was checked.
        verdict: "pass", "fail", "inconclusive" or "skipped".
        order: The highest order asked for.
        seed: The seed that repeats the check.
        chains: A result for each chain of modes.
        failures: The faults, lowest order first.
        comparisons: For `parity` and `kernel`, a row for each output and derivative.
        notes: What was left out or accepted, and why.
        calls: How often the function, or the candidate, was called.
        inputs: Each tensor's name, dtype and shape, as text.
        sizes: The named sizes that `kernel` made them with.
        versions: Of the software that ran the check.
    """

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

    @property
    def has_reproducer(self) -> bool:
        """True for a failure, unless it was loaded from JSON."""
        return self._reproducer is not None

    def save_reproducer(self, path: PathLike) -> None:
        """Save a failed check for `replay`, or for `torch.load(path, weights_only=True)`."""
        if self._reproducer is None:
            raise ValueError(
                "save_reproducer: the report must be a failure fresh from a check, got "
                f"{'one without tensors' if self.verdict == 'fail' else repr(self.verdict)}."
            )
        failures = [
            dataclasses.asdict(dataclasses.replace(failure, heat_map=None))
            for failure in self.failures
        ]
        torch.save({**self._reproducer, "failures": failures}, path)


@dataclass(frozen=True)
class SweepRow:
    """One combination in a sweep.

    Attributes:
        options: Each axis's value, as text.
        report: What the check returned.
    """

    options: dict[str, str]
    report: Report


@dataclass(frozen=True)
class SweepReport(_Document):
    """Many reports, which print as one table. It is true for a pass.

    Attributes:
        name: What was swept.
        rows: One for each combination.
    """

    name: str
    rows: tuple[SweepRow, ...]

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    @property
    def verdict(self) -> Verdict:
        """The worst verdict of any row, or "skipped" if no row ran."""
        return worst(row.report.verdict for row in self.rows) or "skipped"


def worst(statuses: Iterable[Status]) -> Verdict | None:
    present = set(statuses)
    ranking: tuple[Verdict, ...] = ("fail", "inconclusive", "pass")
    return next((verdict for verdict in ranking if verdict in present), None)
