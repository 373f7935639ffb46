"""What reports show, as plain text in rows, for both the terminal and the page."""

from typing import NamedTuple

from nthgrad.check._reports.records import Culprit, Failure, Results, Sweep

_REMEDIES = {
    "any_order": "nthgrad.any_order() repairs it.",
    "reference": "nthgrad.any_order() alone does not repair it, but a reference would: give the "
    "same function in plain PyTorch to nthgrad.with_reference.",
    "": "Neither nthgrad.any_order() nor a reference repairs it: its own code must change.",
}


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def _table(header: list[str], rows: list[list[str]]) -> Table:
    """Leave out the columns that are empty."""
    kept = [column for column in range(len(header)) if any(row[column] for row in rows)]
    return Table([header[c] for c in kept], [[row[c] for c in kept] for row in rows])


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.1e}" if value else "0"


def _element(name: str, index: tuple[int, ...] | None) -> str:
    return f"{name}{list(index) if index else ''}"


def headline(report: Results | Sweep) -> str:
    if isinstance(report, Sweep):
        verdicts = [result.verdict for _, result in report.rows]
        counts = ", ".join(f"{verdicts.count(v)} {v}" for v in dict.fromkeys(verdicts))
        return f"{report.name}: {counts}"
    sizes = ", ".join(f"{name}={size}" for name, size in report.sizes)
    if report.kind == "kernel":
        return f"kernel {report.name}{sizes and ', at '}{sizes}"
    return f"{report.kind} of {report.name}, to order {report.order}"


def remarks(report: Results) -> list[str]:
    if report and report.sensitivity:
        return [
            f"A relative error of {report.sensitivity:.1e} would have been seen.",
            *report.notes,
        ]
    return list(report.notes)


def chains(report: Results) -> Table:
    return _table(
        ["order", "modes", "result", "sees", "in one element", "remark"],
        [
            [
                str(chain.order),
                chain.chain,
                chain.status,
                _figure(chain.sensitivity or None),
                _figure(chain.element_sensitivity or None) if report.kind != "parity" else "",
                chain.detail,
            ]
            for chain in report.chains
        ],
    )


def comparisons(report: Results) -> Table:
    return _table(
        ["modes", "tensor", "max abs", "max rel", "at zero", "mismatches", "at kinks"],
        [
            [
                row.chain,
                row.name,
                *map(_figure, (row.max_abs_error, row.max_rel_error, row.max_error_at_zero)),
                f"{row.mismatches} of {row.count}",
                str(row.kink_mismatches or ""),
            ]
            for row in report.comparisons
        ],
    )


def worst_elements(report: Results) -> Table:
    return _table(
        ["modes", "worst element", "candidate", "reference"],
        [
            [
                row.chain,
                f"{_element(row.name, element.index)} {element.part}".strip(),
                f"{element.actual:.9g}",
                f"{element.expected:.9g}",
            ]
            for row in report.comparisons
            if row.mismatches
            for element in row.worst
        ],
    )


def setting(report: Results) -> list[str]:
    """Say what it takes to run the check again."""
    return [*report.inputs, f"seed {report.seed}", *filter(None, [report.versions])]


def failure_title(failure: Failure) -> str:
    return f"Order {failure.order}, {failure.chain}: {failure.cause}"


def failure_lines(failure: Failure) -> list[str]:
    return [*_symptom_lines(failure), *(_culprit_lines(failure.culprit) if failure.culprit else ())]


def _culprit_lines(culprit: Culprit) -> list[str]:
    place = f" {'at' if culprit.kind == 'module' else 'in the module'} {culprit.module}" * bool(
        culprit.module
    )
    return [
        f"At fault: the {culprit.kind} {culprit.name}{place} ({culprit.chain}: {culprit.cause}).",
        *([f"{culprit.source}: {culprit.code}"] if culprit.source else []),
        _REMEDIES[culprit.remedy],
    ]


def _symptom_lines(failure: Failure) -> list[str]:
    output = failure.output and _element(failure.output, failure.output_index)
    input = failure.input and _element(failure.input, failure.input_index)
    place = f"∂ {output} / ∂ {input}" if output and input else output or input
    if not place or failure.actual is None or failure.expected is None:
        return [failure.detail]
    if not output:
        place = f"At {place}, the value"
    return [f"{place} is {failure.actual:.9g}, expected {failure.expected:.9g}.", failure.detail]


def sweep(report: Sweep) -> Table:
    names = list(dict.fromkeys(name for options, _ in report.rows for name in options))
    rows = []
    for options, result in report.rows:
        compared = result.comparisons
        absolute = max((entry.max_abs_error for entry in compared), default=None)
        relative = max((entry.max_rel_error for entry in compared), default=None)
        rows.append(
            [
                *(options.get(name, "") for name in names),
                result.verdict,
                _figure(result.sensitivity or None) if result else "",
                _figure(absolute),
                _figure(relative),
                str(sum(entry.mismatches for entry in compared) or ""),
                str(sum(entry.kink_mismatches for entry in compared) or ""),
                _remark(result),
            ]
        )
    header = ["result", "sees", "max abs", "max rel", "wrong", "kinks", "remark"]
    return _table([*names, *header], rows)


def _remark(report: Results) -> str:
    if report.failures:
        return f"{report.failures[0].chain}: {report.failures[0].cause}"
    if report:
        return f"{len(report.unsupported)} unsupported" if report.unsupported else ""
    doubts = [chain.detail for chain in report.chains if chain.status == "inconclusive"]
    return next(iter([*doubts, *report.notes]), "no mode is supported")


def row_title(options: dict[str, str]) -> str:
    return ", ".join(f"{name}={value}" for name, value in options.items())
