"""What a check returns: its results, with the ways to print, save and load them."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from nthgrad.check._reports import json
from nthgrad.check._reports.records import PathLike, Results, Sweep, Verdict, worst


class _Document:
    """Printing and saving, which single reports and sweeps share. Rich and Jinja load on use."""

    def _content(self) -> Results | Sweep:
        raise NotImplementedError

    def __rich__(self) -> Any:
        from nthgrad.check._reports import text

        return text.render(self._content())

    def __str__(self) -> str:
        from nthgrad.check._reports import text

        return text.as_string(self._content())

    def to_json(self) -> str:
        """Return the versioned JSON that `load` reads."""
        return json.dumps(self)

    def to_html(self) -> str:
        """Return one page, with heat maps, that needs no other file."""
        from nthgrad.check._reports import html

        return html.render(self._content())

    def save_json(self, path: PathLike) -> None:
        """Write `to_json()` to a file."""
        Path(path).write_text(self.to_json(), encoding="utf-8")

    def save_html(self, path: PathLike) -> None:
        """Write `to_html()` to a file."""
        Path(path).write_text(self.to_html(), encoding="utf-8")


@dataclass(frozen=True)
class Report(_Document, Results):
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

    def _content(self) -> Results:
        return self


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

    def _content(self) -> Sweep:
        return Sweep(self.name, self.verdict, [(row.options, row.report) for row in self.rows])


def load(path: PathLike) -> Report | SweepReport:
    """Read a report that `save_json` or `nthgrad check --json` wrote, in any release so far."""
    report: Report | SweepReport = json.read(path, Report, SweepReport)
    return report
