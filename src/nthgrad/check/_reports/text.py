"""Reports in the terminal."""

import io
from collections.abc import Iterator

from rich import box
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from nthgrad.check._reports import tables
from nthgrad.check._reports.records import Results, Sweep

_STYLES = {"pass": "green", "fail": "bold red", "inconclusive": "yellow"}
WIDTH = 100
_DETAILED_ROWS = 5  # Of a sweep's failures.


def text(words: str, style: str = "") -> Text:
    """Show `words` as they are, without acting on markup or control characters."""
    return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in words), style)


def _table(content: tables.Table) -> Iterator[Table]:
    if content.rows:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for name in content.header:
            table.add_column(text(name), overflow="fold")
        for row in content.rows:
            table.add_row(*(text(cell, _STYLES.get(cell, "")) for cell in row))
        yield table


def _failures(report: Results) -> Iterator[RenderableType]:
    for failure in report.failures:
        yield text(tables.failure_title(failure), _STYLES["fail"])
        yield from (
            Padding(text(line), (0, 0, 0, 2), expand=False)
            for line in tables.failure_lines(failure)
        )


def _parts(report: Results | Sweep) -> Iterator[RenderableType]:
    verdict = text(report.verdict.upper(), _STYLES.get(report.verdict, ""))
    yield Text.assemble(verdict, "  ", text(tables.headline(report), "bold"))
    if isinstance(report, Sweep):
        yield from _table(tables.sweep(report))
        for options, result in [row for row in report.rows if row[1].failures][:_DETAILED_ROWS]:
            yield text(tables.row_title(options), "bold")
            yield from _failures(result)
            yield from map(text, result.notes[:3])
        doubts = [result.notes for _, result in report.rows if result.verdict == "inconclusive"]
        yield from map(text, dict.fromkeys(notes[-1] for notes in doubts if notes))
        return
    for content in (tables.chains, tables.comparisons, tables.worst_elements):
        yield from _table(content(report))
    yield from _failures(report)
    yield from map(text, tables.remarks(report))


def render(report: Results | Sweep) -> Group:
    return Group(*_parts(report))


def as_string(report: Results | Sweep) -> str:
    file = io.StringIO()
    Console(file=file, width=WIDTH, color_system=None, force_jupyter=False).print(render(report))
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())
