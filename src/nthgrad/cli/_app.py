"""The commands and their options."""

import enum
import os
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console

import nthgrad
from nthgrad.check import SweepReport, SweepRow, _arguments
from nthgrad.check._assertions import save_temporary_reproducer
from nthgrad.check._reports import progress, text
from nthgrad.cli import _catalogue, _info, _workers
from nthgrad.cli._plan import CheckPlan
from nthgrad.cli._user_cases import LoadError

_DEFAULT_JOBS = 4  # Each imports PyTorch, and holds a few hundred megabytes.
_MAX_JOBS = 61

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
    if path is not None and not (os.path.isdir(path.parent) and os.access(path.parent, os.W_OK)):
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
    kernel: Annotated[
        bool, typer.Option("--kernel", help="Check each case as a kernel, against its reference.")
    ] = False,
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
    if kernel and target is None:
        raise typer.BadParameter(
            "expected a FILE_OR_MODULE of cases with it", param_hint="--kernel"
        )
    plan = CheckPlan(
        target, devices, [getattr(torch, name) for name in dtype or ()], order, seed, kernel
    )
    if jobs is None:
        jobs = min(torch.get_num_threads(), _DEFAULT_JOBS) if target is None else 1
    report = SweepReport(target or "nthgrad's operators", _run(plan, only, jobs))
    console = Console()
    console.width = min(console.width, text.WIDTH) if console.is_terminal else text.WIDTH
    console.print(report)
    for option, path, save in (
        ("--json", json, report.save_json),
        ("--html", html, report.save_html),
    ):
        try:
            if path is not None:
                save(path)
        except OSError as error:
            raise typer.BadParameter(f"cannot write it: {error}", param_hint=option) from None
    for row in report.rows:
        if row.report.has_reproducer:
            saved = save_temporary_reproducer(row.report)
            console.print(
                text.text(f"Reproducer for {row.options['case']}: {saved}"), soft_wrap=True
            )
    raise typer.Exit(0 if report.verdict in ("pass", "skipped") else 1)


def _run(plan: CheckPlan, only: str, count: int) -> tuple[SweepRow, ...]:
    """Return the rows in the order of the cases. They do not depend on the `count` of processes."""
    threads = max(1, torch.get_num_threads() // count)
    with ExitStack() as stack:
        workers = [
            stack.enter_context(closing(_workers.Worker(plan, threads))) for _ in range(count)
        ]
        try:
            everything = workers[0].jobs()
        except LoadError as error:
            raise typer.BadParameter(str(error), param_hint="FILE_OR_MODULE") from None
        names = [*dict.fromkeys(job.case for job in everything)]
        if not (chosen := [name for name in names if only in name]):
            message = f"expected part of one of {', '.join(map(repr, names))}, got {only!r}"
            raise typer.BadParameter(message, param_hint="--only")
        groups = [[name] for name in chosen] if plan.target else _catalogue.batches(chosen)
        batches = [[job for job in everything if job.case in group] for group in groups]
        finished = progress.tracked(_workers.run(workers[: len(batches)], batches), len(batches))
        rows = [row for batch in finished for row in batch]
    return tuple(sorted(rows, key=lambda row: names.index(row.options["case"])))


@app.command()
def info() -> None:
    """Print versions, devices, back ends and the kernel cache."""
    for name, value in _info.facts().items():
        typer.echo(f"{name:<12}{value}")
