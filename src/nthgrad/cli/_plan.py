"""Which checks the command runs on each case."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from nthgrad.check import Case, Failure, Report, SweepRow, _arguments, derivatives, parity
from nthgrad.check._calling.maps import summary
from nthgrad.check._reports import causes
from nthgrad.check._sweep import run_cell
from nthgrad.cli import _catalogue, _info, _user_cases

Kind = Literal["derivatives", "parity"]
Cell = tuple[Kind, torch.device | None, torch.dtype | None]


@dataclass(frozen=True)
class Plan:
    """The command's options. With no `target`, the cases are the library's."""

    target: str | None
    devices: Sequence[torch.device | None]
    dtypes: Sequence[torch.dtype]
    order: int | None
    seed: int

    def cases(self) -> dict[str, Case]:
        if self.target is None:
            return _catalogue.cases(self.seed)
        return _user_cases.load(self.target, self.seed)

    def run(self, name: str, case: Case) -> list[SweepRow]:
        cells = self._library_cells(name) if self.target is None else self._user_cells(case)
        rows = []
        for kind, device, dtype in cells:
            cell = {"case": name, "check": kind, "device": device, "dtype": dtype}
            given = {key: value for key, value in cell.items() if value is not None}
            rows.append(run_cell(functools.partial(self._check, case), given))
        return rows

    def _library_cells(self, name: str) -> Iterator[Cell]:
        """Differences are taken in the widest dtype, and `parity` carries that to the others."""
        dtypes = self.dtypes or [torch.float64, torch.float32]
        for device in self.devices or _info.devices():
            usable = [dtype for dtype in dtypes if not _arguments.why_absent(device, dtype)]
            yield "derivatives", device, min(usable or dtypes, key=lambda d: torch.finfo(d).eps)
            for dtype in dtypes:
                if not _catalogue.is_its_own_reference(name, device, dtype):
                    yield "parity", device, dtype

    def _user_cells(self, case: Case) -> Iterator[Cell]:
        """Inputs stay as they are unless the command moves them: a kernel may run nowhere else."""
        dtypes: Sequence[torch.dtype | None] = self.dtypes
        for device, dtype in itertools.product(self.devices or [None], dtypes or [None]):
            yield "derivatives", device, dtype
            if case.reference is not None or self.devices or self.dtypes:
                yield "parity", device, dtype

    def _check(self, entry: Case, case: str, check: Kind, **place: Any) -> Report:
        order = self.order or entry.order
        if self.target is None and (reason := _catalogue.why_skipped(case, place["dtype"])):
            return Report(check, case, "skipped", order, self.seed, notes=(reason,))
        try:
            run = self._derivatives if check == "derivatives" else self._parity
            return run(entry, order, **place)
        except Exception as error:  # One broken case must not hide the others.
            failure = Failure(0, "value", causes.RAISES, summary(error))
            return Report(check, case, "fail", order, self.seed, failures=(failure,))

    def _derivatives(self, case: Case, order: int, **place: Any) -> Report:
        names = _arguments.as_names("Case", "require", case.require)
        return derivatives(
            case.fn,
            case.inputs,
            order,
            modes=case.modes,
            require=[name for name in names if name.count(" over ") < order],
            rtol=case.rtol,
            seed=self.seed,
            **place,
        )

    def _parity(self, case: Case, order: int, **place: Any) -> Report:
        is_ours = self.target is None
        if is_ours and not (self.order or self.dtypes) and place["dtype"] != torch.float64:
            order = 1  # Compiling every kernel for a second dtype would double the time.
        return parity(
            case.fn,
            case.fn if case.reference is None else case.reference,
            case.inputs,
            order,
            # Both modes run the same kernels, and `derivatives` has checked their rules.
            modes="reverse" if is_ours else case.modes,
            reference_device="cpu",
            reference_dtype=torch.float64,
            reference_backend="portable" if is_ours else None,
            seed=self.seed,
            **place,
        )
