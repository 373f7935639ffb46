"""Which checks the command runs on each case."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from nthgrad.check import Case, Failure, Report, SweepRow, _arguments, derivatives, kernel, parity
from nthgrad.check._calling.maps import summary
from nthgrad.check._calling.sizes import makes_inputs
from nthgrad.check._reports import causes
from nthgrad.check._sweep import run_cell
from nthgrad.cli import _catalogue, _info, _repairs, _user_cases

Kind = Literal["derivatives", "parity", "kernel"]
Cell = tuple[Kind, torch.device | None, torch.dtype | None]


class CheckJob(NamedTuple):
    """One check of one case."""

    case: str
    check: Kind
    device: torch.device | None
    dtype: torch.dtype | None


@dataclass(frozen=True)
class CheckPlan:
    """The command's options. With no `target`, the cases are the library's."""

    target: str | None
    devices: Sequence[torch.device | None]
    dtypes: Sequence[torch.dtype]
    order: int | None
    seed: int
    as_kernels: bool = False

    def cases(self) -> dict[str, Case]:
        if self.target is None:
            return _catalogue.cases(self.seed) | _repairs.cases(self.seed)
        cases = _user_cases.load(self.target, self.seed)
        for name, case in cases.items():
            if self._is_kernel(case) and case.reference is None:
                raise _user_cases.LoadError(
                    f"the kernel check needs a reference, and {name!r} has none"
                )
        return cases

    def jobs(self, cases: Mapping[str, Case]) -> list[CheckJob]:
        return [
            CheckJob(name, *cell)
            for name, case in cases.items()
            for cell in (self._user_cells(case) if self.target else self._library_cells(name))
        ]

    def run(self, job: CheckJob, case: Case) -> SweepRow:
        return self._row(job, functools.partial(self._check, case))

    def failed(self, job: CheckJob, detail: str) -> SweepRow:
        return self._row(
            job, lambda **_: self._failure(job.case, job.check, self.order or 1, detail)
        )

    def _row(self, job: CheckJob, check: Callable[..., Report]) -> SweepRow:
        return run_cell(check, {key: v for key, v in job._asdict().items() if v is not None})

    def _failure(self, case: str, check: Kind, order: int, detail: str) -> Report:
        failure = Failure(0, "value", causes.RAISES, detail)
        return Report(check, case, "fail", order, self.seed, failures=(failure,))

    def _is_kernel(self, case: Case) -> bool:
        return self.as_kernels or case.kernel or makes_inputs(case.inputs)

    def _library_cells(self, name: str) -> Iterator[Cell]:
        """Differences are taken in the widest dtype, and `parity` carries that to the others."""
        if name.startswith(_repairs.PREFIX):
            yield from _repairs.cells(name, self.devices or _info.devices())
            return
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
            if self._is_kernel(case):
                yield "kernel", device, dtype
                continue
            yield "derivatives", device, dtype
            if case.reference is not None or self.devices or self.dtypes:
                yield "parity", device, dtype

    def _check(self, entry: Case, case: str, check: Kind, **place: Any) -> Report:
        order = self.order or entry.order
        if self.target is None and (reason := _catalogue.why_skipped(case, place["dtype"])):
            return Report(check, case, "skipped", order, self.seed, notes=(reason,))
        try:
            if check == "kernel":
                return self._kernel(entry, min(order, 1), **place)
            run = self._derivatives if check == "derivatives" else self._parity
            return run(entry, order, **place)
        except (Exception, SystemExit) as error:  # One broken case must not hide the others.
            if (
                check == "parity"
                and self.target
                and entry.reference is None
                and _runs(entry, **place)
            ):
                reason = f"It has no reference, and no float64 on the CPU ({summary(error)})."
                return Report(check, case, "skipped", order, self.seed, notes=(reason,))
            return self._failure(case, check, order, summary(error))

    def _kernel(self, case: Case, order: int, **place: Any) -> Report:
        assert case.reference is not None
        options: dict[str, Any] = {"allow": case.allow, "sizes": case.sizes, "rtol": case.rtol}
        options |= {"ranges": case.ranges, "order": order, "seed": self.seed}
        return kernel(case.fcn, case.reference, case.inputs, **options, **place)

    def _derivatives(self, case: Case, order: int, **place: Any) -> Report:
        names = _arguments.as_names("Case", "require", case.require)
        return derivatives(
            case.fcn,
            case.inputs,
            order,
            modes=case.modes,
            require=[name for name in names if name.count(" over ") < order],
            allow=case.allow,
            rtol=case.rtol,
            seed=self.seed,
            **place,
        )

    def _parity(self, case: Case, order: int, **place: Any) -> Report:
        is_ours = self.target is None and case.reference is None
        if is_ours and not (self.order or self.dtypes) and place["dtype"] != torch.float64:
            order = 1  # Compiling every kernel for a second dtype would double the time.
        return parity(
            case.fcn,
            case.fcn if case.reference is None else case.reference,
            case.inputs,
            order,
            # Both modes run the same kernels, and `derivatives` has checked their rules.
            modes="reverse" if is_ours else case.modes,
            require=() if is_ours or self.target else case.require,
            allow=case.allow,
            reference_device="cpu",
            reference_dtype=torch.float64,
            reference_backend="portable" if is_ours else None,
            seed=self.seed,
            **place,
        )


def _runs(case: Case, **place: Any) -> bool:
    """Whether the operator at least runs where it was asked to."""
    theirs = {f"reference_{name}": value for name, value in place.items()}
    with suppress(Exception, SystemExit):
        return bool(parity(case.fcn, case.fcn, case.inputs, 0, **place, **theirs))
    return False
