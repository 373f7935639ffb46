"""Which checks the command runs on each case."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from nthgrad.check import Case, Report, SweepReport, _arguments, _causes, derivatives, parity
from nthgrad.check._maps import summary
from nthgrad.check._report import Failure
from nthgrad.check._sweep import run_cells
from nthgrad.cli import _catalogue, _info

Devices = Sequence[torch.device | None]
Dtypes = Sequence[torch.dtype | None]


def run(
    target: str | None,
    cases: Mapping[str, Case],
    devices: Devices,
    dtypes: Dtypes,
    order: int | None,
    seed: int,
) -> SweepReport:
    """Run the user's cases, or with no `target` the library's."""

    def run_cell(
        case: str, check: str, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> Report:
        entry = cases[case]
        depth = order or entry.order
        options: dict[str, Any] = {"device": device, "dtype": dtype, "seed": seed}
        options["modes"] = entry.modes
        kind: Any = check
        if target is None and (reason := _catalogue.why_skipped(case, dtype)):
            return Report(kind, case, "skipped", depth, seed, notes=(reason,))
        try:
            if check == "derivatives":
                require = _within(entry, depth)
                return derivatives(
                    entry.fn, entry.inputs, depth, require=require, rtol=entry.rtol, **options
                )
            if target is None:
                # Both modes run the same kernels, and `derivatives` has checked their rules.
                options["modes"] = "reverse"
                if not (order or dtypes) and dtype != torch.float64:
                    depth = 1  # Compiling every kernel for a second dtype would double the time.
            return parity(
                entry.fn,
                entry.reference or entry.fn,
                entry.inputs,
                depth,
                reference_device="cpu",
                reference_dtype=torch.float64,
                reference_backend="portable" if target is None else None,
                **options,
            )
        except Exception as error:  # One broken case must not hide the others.
            failure = Failure(0, "value", _causes.RAISES, summary(error))
            return Report(kind, case, "fail", depth, seed, failures=(failure,))

    plan = _library_cells if target is None else _user_cells
    cells = [
        {key: value for key, value in {"case": name, **cell}.items() if value is not None}
        for name, case in cases.items()
        for cell in plan(case, devices, dtypes)
    ]
    return run_cells(target or "nthgrad's operators", run_cell, cells, progress=True)


def _within(case: Case, order: int) -> list[str]:
    """Return what the case requires, less the chains above `order`."""
    names = [case.require] if isinstance(case.require, str) else case.require
    return [name for name in names if name.count(" over ") < order]


def _library_cells(case: Case, devices: Devices, dtypes: Dtypes) -> Iterator[dict[str, Any]]:
    """Differences are taken in the widest dtype, and `parity` carries that to the others."""
    for device in devices or _info.devices():
        chosen = dtypes or [torch.float64, torch.float32]
        usable = [dtype for dtype in chosen if not _arguments.why_absent(device, dtype)] or chosen
        widest = min(usable, key=lambda dtype: torch.finfo(dtype or torch.float64).eps)
        yield {"check": "derivatives", "device": device, "dtype": widest}
        for dtype in chosen:
            yield {"check": "parity", "device": device, "dtype": dtype}


def _user_cells(case: Case, devices: Devices, dtypes: Dtypes) -> Iterator[dict[str, Any]]:
    """Inputs stay as they are unless the command moves them: a kernel may run nowhere else."""
    for device, dtype in itertools.product(devices or [None], dtypes or [None]):
        yield {"check": "derivatives", "device": device, "dtype": dtype}
        if case.reference is not None or devices or dtypes:
            yield {"check": "parity", "device": device, "dtype": dtype}
