"""Running a check over a product of shapes and options."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from nthgrad._core.arguments import as_flag, check_callable
from nthgrad.check._calling import randomness
from nthgrad.check._calling.subject import name_of
from nthgrad.check._reports.progress import tracked
from nthgrad.check._reports.report import Report, SweepReport, SweepRow

MAX_CELLS = 100_000


def sweep(
    check: Callable[..., Report], /, *, progress: bool = True, **axes: Iterable[Any]
) -> SweepReport:
    """Call `check` with every combination of `axes`, and gather the reports into one table.

    Each call starts from the same global random state, so any row can be run again alone.
    The caller's random state is kept.

    Args:
        check: Takes one keyword per axis, and returns a `Report`.
        progress: Whether to show a progress bar, if the error stream is a terminal.
        **axes: The values of each keyword, with at most 100,000 combinations.

    >>> def check(shape, dim):
    ...     return nthgrad.check.derivatives(torch.softmax, (torch.randn(shape), dim), order=1)
    >>> table = nthgrad.check.sweep(check, shape=[(5,), (2, 3)], dim=[0, -1])
    >>> table.verdict, len(table.rows)
    ('pass', 4)
    """
    check_callable("sweep", "check", check)
    progress = as_flag("sweep", "progress", progress)
    values = {name: _read_axis(name, axis) for name, axis in axes.items()}
    if (count := math.prod(map(len, values.values()))) > MAX_CELLS:
        raise ValueError(
            f"sweep: the axes must have at most {MAX_CELLS} combinations, got {count}."
        )
    cells = [dict(zip(values, cell, strict=True)) for cell in itertools.product(*values.values())]
    rows = [run_cell(check, cell) for cell in (tracked(cells, count) if progress else cells)]
    return SweepReport(name_of(check).replace("<lambda>", "sweep"), tuple(rows))


def _read_axis(name: str, axis: Iterable[Any]) -> list[Any]:
    if isinstance(axis, (str, bytes, torch.Tensor)) or not isinstance(axis, Iterable):
        raise TypeError(f"sweep: {name} must be a list of values, got {axis!r}.")
    values = list(itertools.islice(axis, MAX_CELLS + 1))
    if not values:
        raise ValueError(f"sweep: {name} must have at least one value, got none.")
    return values


def run_cell(check: Callable[..., Report], cell: Mapping[str, Any]) -> SweepRow:
    """Call `check` from a fixed random state, and restore the caller's."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    devices = [] if accelerator is None else [accelerator]
    options = {key: _label(value) for key, value in cell.items()}
    with randomness.globals_kept(devices):
        randomness.seed_globals(0, devices)
        try:
            report = check(**cell)
        except Exception as error:
            error.add_note(f"In the sweep at {options}.")
            raise
    if not isinstance(report, Report):
        raise TypeError(f"sweep: check must return a Report, got {type(report).__name__}.")
    return SweepRow(options, report)


def _label(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"tensor {tuple(value.shape)}"
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    return name_of(value) if callable(value) else str(value)
