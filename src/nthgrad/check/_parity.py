"""Comparing two implementations, or one across devices, dtypes and back ends."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch

from nthgrad._core import backends
from nthgrad._core.arguments import as_flag, check_callable, check_choice
from nthgrad.check import _arguments
from nthgrad.check._arguments import REVERSE
from nthgrad.check._calling.subject import Function, Subject, name_of
from nthgrad.check._comparing.agreement import Agreement
from nthgrad.check._comparing.trial import Trial
from nthgrad.check._reports import progress, reproducer
from nthgrad.check._reports.records import ChainResult, Failure, worst
from nthgrad.check._reports.report import Report
from nthgrad.check._rules.contracts import Contracts

Device = str | torch.device | None


def parity(
    candidate: Function,
    reference: Function,
    inputs: Any,
    order: int = 1,
    *,
    device: Device = None,
    dtype: torch.dtype | None = None,
    backend: str | None = None,
    compile: bool = False,
    reference_device: Device = None,
    reference_dtype: torch.dtype | None = None,
    reference_backend: str | None = None,
    modes: str | Iterable[str] = ("reverse", "forward"),
    require: str | Iterable[str] = (),
    allow: str | Iterable[str] = (),
    accumulate: Callable[..., object] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
) -> Report:
    """Compare the outputs and derivatives of `candidate` with those of `reference`.

    Both get the same values: the inputs rounded to the coarser of the two dtypes. To compare
    a function with itself somewhere else, pass it twice. The verdict is "skipped" if a device
    is absent. `inputs`, `modes`, `require`, `allow` and `seed` are as in `derivatives`.

    Args:
        order: From 0, for the outputs alone, to 6.
        device: Where the candidate runs. None leaves the inputs where they are.
        dtype: The candidate's precision. None leaves the inputs as they are.
        backend: The candidate's back end, as in `nthgrad.backend`.
        compile: Whether the candidate runs under `torch.compile`.
        reference_device: Where the reference runs.
        reference_dtype: The reference's precision.
        reference_backend: The reference's back end.
        accumulate: The candidate's own way to add gradients into buffers, if it has one. It is
            called with a cotangent per output, the arguments, and a buffer per gradient.
            Adding into `.grad` is always checked.
        rtol: With `atol`, replaces the automatic tolerance by `atol + rtol · |reference|`.
        atol: If only one of the two is given, the other is 0.

    >>> x = torch.randn(100, dtype=torch.float64)
    >>> nthgrad.check.parity(torch.tanh, torch.tanh, x, dtype=torch.bfloat16).verdict
    'pass'
    """
    function = "parity"
    for name, value in (("candidate", candidate), ("reference", reference)):
        check_callable(function, name, value)
    if accumulate is not None:
        check_callable(function, "accumulate", accumulate)
    order = _arguments.check_order(function, order, lowest=0)
    rtol = _arguments.as_tolerance(function, "rtol", rtol)
    atol = _arguments.as_tolerance(function, "atol", atol)
    seed = _arguments.check_seed(function, seed)
    compile = as_flag(function, "compile", compile)
    modes = _arguments.as_modes(function, modes)
    required = _arguments.as_required(function, require, _arguments.chains(modes, order))
    allowed = _arguments.as_allowed(function, allow)
    ours = _Place.read("", device, dtype, backend)
    theirs = _Place.read("reference_", reference_device, reference_dtype, reference_backend)

    name = f"{ours.label(candidate)}{', compiled,' * compile} against {theirs.label(reference)}"
    for place in (ours, theirs):
        if reason := _arguments.why_absent(place.device, place.dtype):
            return Report("parity", name, "skipped", order, seed, notes=(reason,))

    subjects = [
        Subject(function, fn, inputs, seed, place.device, place.dtype, other.dtype, reference)
        for fn, place, other in ((candidate, ours, theirs), (reference, theirs, ours))
    ]
    if compile:
        subjects[0].fn = torch.compile(candidate)
    for subject, place in zip(subjects, (ours, theirs), strict=True):
        if place.backend is not None:
            subject.fn = backends.backend(place.backend)(subject.fn)
    if accumulate is not None and backend is not None:
        accumulate = backends.backend(backend)(accumulate)
    with progress.counting_calls(), subjects[1].as_map(leading=subjects[0]) as other:
        subjects[0].follow(subjects[1])
        with subjects[0].as_map() as mine:
            run = Agreement(subjects, (mine, other), seed, rtol, atol)
            run.compare(order, modes, required, accumulate)
            if run.passes(REVERSE) and not compile:
                is_random = subjects[0].is_random(mine)
                contracts = Contracts(mine, run.stream, run.notes, is_random, allowed)
                run.overturn(Failure(1, REVERSE, *found) for found in contracts.of_cotangents())
        if run.precision.is_half and rtol is atol is None and candidate is not reference:
            run.overturn(_subtle_faults(subjects, run))
    if unseen := subjects[0].unseen:
        run.results.append(ChainResult(0, "other outputs", "inconclusive", unseen))

    saved = None
    if run.failures:
        options = {
            **ours.options(""),
            **theirs.options("reference_"),
            "order": order,
            "compile": compile,
            "modes": modes,
            "require": sorted(map(_arguments.chain_name, required)),
            "rtol": rtol,
            "atol": atol,
            "seed": seed,
        }
        options |= {"allow": sorted(allowed)} if allowed else {}
        saved = reproducer.describe(function, name, subjects[0], options)
    return Report(
        "parity",
        name,
        worst(result.status for result in run.results) or "inconclusive",
        order,
        seed,
        tuple(run.results),
        tuple(run.failures),
        tuple(run.comparisons),
        tuple(run.notes),
        subjects[0].calls,
        saved,
        **subjects[0].described(),
    )


def _subtle_faults(subjects: Sequence[Subject], run: Agreement) -> list[Failure]:
    """In half precision a fault can hide within each element's tolerance. Look as `kernel` does."""
    if not run.passes("value"):
        return []
    with ExitStack() as stack, suppress(RuntimeError):  # The reference may have only one dtype.
        exact = Trial.widened(stack, subjects[1].fn, subjects[0], subjects[1].device)
        trial = Trial(stack, subjects[0], exact, int(run.passes(REVERSE)), None)
        for is_aligned in (False, True):
            trial.compare(is_aligned=is_aligned)
        failed = {(failure.chain, failure.output) for failure in trial.failures}
        rows = {(r.chain, r.name): r for r in trial.comparisons if (r.chain, r.name) in failed}
        run.comparisons = [rows.get((row.chain, row.name), row) for row in run.comparisons]
        return trial.failures
    return []


@dataclasses.dataclass(frozen=True)
class _Place:
    """Where and how one side runs."""

    device: torch.device | None
    dtype: torch.dtype | None
    backend: str | None

    @classmethod
    def read(
        cls, prefix: str, device: Device, dtype: torch.dtype | None, backend: str | None
    ) -> "_Place":
        _arguments.check_dtype("parity", f"{prefix}dtype", dtype)
        if backend is not None:
            check_choice("parity", f"{prefix}backend", backend, backends.names())
        return cls(_arguments.as_device("parity", f"{prefix}device", device), dtype, backend)

    def options(self, prefix: str) -> dict[str, Any]:
        return {prefix + name: value for name, value in vars(self).items()}

    def label(self, fn: Function) -> str:
        words = [str(value).removeprefix("torch.") for value in vars(self).values() if value]
        return f"{name_of(fn)} ({', '.join(words)})" if words else name_of(fn)
