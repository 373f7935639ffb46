"""The commands and their options."""

import enum
import os
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console

import nthgrad
from nthgrad.check import SweepReport, _arguments
from nthgrad.check._assertions import save_temporary_reproducer
from nthgrad.check._reports import text
from nthgrad.cli import _info, _workers
from nthgrad.cli._plan import Plan
from nthgrad.cli._user_cases import LoadError

_DEFAULT_JOBS = 4  # Each imports PyTorch, and holds a few hundred megabytes.
_MAX_JOBS = 61  # The most that Python's pool takes on Windows.

app = typer.Typer(
    help="PyTorch operators that can be differentiated to any order, and their checker.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


class Precision(enum.StrEnum):
    float64 = "float64"
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def _read_device(name: str) -> torch.device | None:
    try:
        return _arguments.as_device("check", "device", name)
    except ValueError:
        message = f"expected a device such as cpu, cuda:0 or mps, got {name!r}"
        raise typer.BadParameter(message, param_hint="--device") from None


def _writable(path: Path | None) -> Path | None:
    if path is not None and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise typer.BadParameter(f"expected a file in a writable folder, got {str(path)!r}")
    return path


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"nthgrad {nthgrad.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def check(
    target: Annotated[
        str | None,
        typer.Argument(
            metavar="[FILE_OR_MODULE[:NAME]]",
            help="Where your nthgrad.check.Case objects are. Without it, the library's own.",
            show_default=False,
        ),
    ] = None,
    device: Annotated[
        list[str] | None, typer.Option(help="Such as cpu, cuda:0 or mps. May be repeated.")
    ] = None,
    dtype: Annotated[list[Precision] | None, typer.Option(help="May be repeated.")] = None,
    order: Annotated[
        int | None,
        typer.Option(min=1, max=_arguments.MAX_ORDER, help="Replaces each case's own order."),
    ] = None,
    seed: Annotated[
        int, typer.Option(min=0, max=_arguments.MAX_SEED, help="For random inputs and directions.")
    ] = 0,
    only: Annotated[
        str, typer.Option(help="Run the cases whose names contain this.", show_default=False)
    ] = "",
    jobs: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=_MAX_JOBS,
            help=f"Processes to use: up to {_DEFAULT_JOBS} for the library, and 1 for your cases.",
        ),
    ] = None,
    json: Annotated[
        Path | None,
        typer.Option(dir_okay=False, writable=True, callback=_writable, help="Save as JSON."),
    ] = None,
    html: Annotated[
        Path | None,
        typer.Option(dir_okay=False, writable=True, callback=_writable, help="Save as one page."),
    ] = None,
) -> None:
    """Check operators' derivatives, and their agreement with float64 on the CPU.

    Exits with 1 if a check fails or is inconclusive, and with 2 for wrong usage.
    """
    devices = [_read_device(name) for name in device or ()]
    plan = Plan(target, devices, [getattr(torch, name) for name in dtype or ()], order, seed)
    try:
        cases = plan.cases()
    except LoadError as error:
        raise typer.BadParameter(str(error), param_hint="FILE_OR_MODULE") from None
    chosen = {name: case for name, case in cases.items() if only in name}
    if not chosen:
        message = f"expected part of one of {', '.join(map(repr, cases))}, got {only!r}"
        raise typer.BadParameter(message, param_hint="--only")

    if jobs is None:
        jobs = min(torch.get_num_threads(), _DEFAULT_JOBS) if target is None else 1
    report = SweepReport(target or "nthgrad's operators", _workers.run(plan, chosen, jobs))
    console = Console()
    if not console.is_terminal:
        console.width = 160
    console.print(report)
    for row in report.rows:
        if row.report.has_reproducer:
            path = save_temporary_reproducer(row.report)
            console.print(text.text(f"Reproducer for {row.options['case']}: {path}"))
    if json is not None:
        report.save_json(json)
    if html is not None:
        report.save_html(html)
    raise typer.Exit(0 if report.verdict in ("pass", "skipped") else 1)


@app.command()
def info() -> None:
    """Print versions, devices, back ends and the kernel cache."""
    for name, value in _info.facts().items():
        typer.echo(f"{name:<12}{value}")
