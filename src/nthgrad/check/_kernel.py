"""Checking a first-order kernel against a reference, in the inputs' own dtypes."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch

from nthgrad._core.arguments import check_callable, check_integer
from nthgrad.check import _arguments
from nthgrad.check._arguments import REVERSE
from nthgrad.check._calling import randomness
from nthgrad.check._calling.maps import summary
from nthgrad.check._calling.sizes import Outcome, Search, Sizes, makes_inputs
from nthgrad.check._calling.subject import Function, Subject, name_of
from nthgrad.check._comparing.trial import Trial
from nthgrad.check._measuring.evidence import LIMIT
from nthgrad.check._reports import causes, progress, reproducer
from nthgrad.check._reports.records import ChainResult, Failure, worst
from nthgrad.check._reports.report import Report
from nthgrad.check._rules.contracts import Contracts

_CHAINS = ("value", REVERSE)
_REFUSALS = (AssertionError, ValueError, NotImplementedError)


def kernel(
    candidate: Function,
    reference: Function,
    inputs: Any,
    *,
    allow: str | Iterable[str] = (),
    sizes: Mapping[str, Iterable[int]] | None = None,
    order: int = 1,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    rtol: float | None = None,
    seed: int = 0,
) -> Report:
    """Check a kernel's outputs and gradients, in any precision down to bfloat16.

    The kernel must differ from `reference` in float64 by no more than rounding explains, must not
    overflow on larger inputs, and must not depend on how its tensors lie in memory.

    Args:
        candidate: A function or a module.
        reference: The same operator in plain PyTorch. A module gets the candidate's parameters.
        inputs: As in `derivatives`. Or a function of named sizes that returns them: then many
            sizes are tried, starting from its defaults, and a failure is shrunk to the smallest.
        allow: The causes of contracts that the kernel breaks on purpose, as in `derivatives`.
        sizes: The values that a size may take, where not every positive integer will do.
        order: 1, or 0 for a kernel with no backward.
        device: Where to run. If it is absent, the verdict is "skipped".
        dtype: Casts every floating-point input. None leaves each in its own.
        rtol: A relative error to accept besides rounding, for an approximate kernel.
        seed: Selects the cotangents, and the random numbers that `inputs` draws.

    >>> x = torch.randn(8, 100, dtype=torch.bfloat16)
    >>> report = nthgrad.check.kernel(torch.nn.functional.silu, lambda x: x * x.sigmoid(), x)
    >>> report.verdict, report.sensitivity < 0.01
    ('pass', True)
    """
    check_callable("kernel", "candidate", candidate)
    check_callable("kernel", "reference", reference)
    _arguments.check_dtype("kernel", "dtype", dtype)
    check = _Check(
        candidate,
        reference,
        _arguments.as_allowed("kernel", allow),
        check_integer("kernel", "order", order, 0, 1),
        _arguments.as_device("kernel", "device", device),
        dtype,
        _arguments.as_tolerance("kernel", "rtol", rtol),
        _arguments.check_seed("kernel", seed),
    )
    search = Search(inputs, sizes) if makes_inputs(inputs) else None
    if sizes is not None and not search:
        raise TypeError("kernel: sizes needs inputs to be a function, got the inputs themselves.")
    if reason := _arguments.why_absent(check.device, dtype):
        return Report("kernel", check.name, "skipped", order, seed, notes=(reason,))
    with progress.counting_calls():
        return _search(check, inputs, search) if search else check.run(inputs).report


@dataclasses.dataclass(frozen=True)
class _Result:
    report: Report
    work: int = 0
    is_refused: bool = False  # The candidate turned these inputs away on purpose.


@dataclasses.dataclass(frozen=True)
class _Check:
    candidate: Function
    reference: Function
    allow: frozenset[str]
    order: int
    device: torch.device | None
    dtype: torch.dtype | None
    rtol: float | None
    seed: int

    @property
    def name(self) -> str:
        return f"{name_of(self.candidate)} against {name_of(self.reference)}"

    def run(self, inputs: Any, is_thorough: bool = True) -> _Result:
        """Raises what the reference does. An error in the candidate is a failure."""
        place = self.device, self.dtype
        subject = Subject("kernel", self.candidate, inputs, self.seed, *place, None, self.reference)
        notes: list[str] = []
        with ExitStack() as stack:
            exact = Trial.widened(stack, self.reference, subject, self.device)
            try:
                trial = Trial(stack, subject, exact, self.order if subject.point else 0, self.rtol)
            except Exception as error:
                failure = Failure(0, "value", causes.RAISES, summary(error))
                report = self._report(subject, None, [failure], notes)
                return _Result(report, 0, isinstance(error, _REFUSALS))
            failures = self._examine(trial, is_thorough, notes)
        return _Result(self._report(subject, trial, failures, notes), trial.work)

    def _examine(self, trial: Trial, is_thorough: bool, notes: list[str]) -> list[Failure]:
        (subject, map), breaches = trial.ours, []
        if trial.mismatch:
            return [Failure(0, "value", causes.STRUCTURE, trial.mismatch)]
        if self.order and [t.shape for t in map.point] != [t.shape for t in trial.exact.map.point]:
            return [Failure(1, REVERSE, causes.STRUCTURE, "The two have different parameters.")]
        breaches += [Failure(0, "value", *found) for found in subject.written(self.allow, notes)]
        try:
            trial.compare(is_aligned=False)
            if is_thorough and self.order and not trial.failures:
                trial.compare(is_aligned=True)
            if is_thorough and not trial.failures and causes.OVERFLOW not in self.allow:
                trial.enlarge()
            if map.point and map.outputs:
                is_random, stream = subject.is_random(map), randomness.Stream(self.seed)
                contracts = Contracts(map, stream, notes, is_random, self.allow, trial.noise)
                for order, chain in enumerate(_CHAINS[: self.order + 1]):
                    known = {failure.cause for failure in breaches}
                    found = contracts.of_kernel(subject, order, is_thorough)
                    breaches += [Failure(order, chain, *f) for f in found if f.cause not in known]
        except Exception as error:
            breaches.append(Failure(self.order, _CHAINS[self.order], causes.RAISES, summary(error)))
        return [*breaches, *trial.failures]

    def _report(
        self, subject: Subject, trial: Trial | None, failures: list[Failure], notes: list[str]
    ) -> Report:
        chains = []
        for order, chain in enumerate(_CHAINS[: self.order + 1]):
            seen = trial.sensitivities.get(chain) if trial else None
            if causes_here := [failure.cause for failure in failures if failure.order == order]:
                chains.append(ChainResult(order, chain, "fail", causes_here[0]))
            elif failures and seen is None:
                chains.append(ChainResult(order, chain, "skipped"))
            elif seen is None or seen > LIMIT or subject.unseen:
                reason = "nothing to compare" if seen is None else "rounding hides an error of 10%"
                chains.append(ChainResult(order, chain, "inconclusive", subject.unseen or reason))
                notes += [] if subject.unseen else [causes.ADVICE[reason]]
            else:
                chains.append(ChainResult(order, chain, "pass", "", seen))
        options = {
            name: getattr(self, name) for name in ("order", "device", "dtype", "rtol", "seed")
        }
        options["allow"] = sorted(self.allow)
        return Report(
            "kernel",
            self.name,
            worst(chain.status for chain in chains) or "inconclusive",
            self.order,
            self.seed,
            tuple(chains),
            tuple(failures),
            tuple(trial.comparisons if trial else ()),
            tuple(dict.fromkeys(notes)),
            subject.calls,
            reproducer.describe("kernel", self.name, subject, options) if failures else None,
            **subject.described(),
        )


def _search(check: _Check, make: Callable[..., Any], search: Search) -> Report:
    calls, refused = 0, []

    def run(sizes: Sizes, is_thorough: bool) -> _Result:
        nonlocal calls
        devices = [each for each in [torch.accelerator.current_accelerator(True)] if each]
        with randomness.globals_kept(devices):
            randomness.seed_globals(check.seed, devices)
            inputs = make(**sizes)
        result = check.run(inputs, is_thorough)
        calls += result.report.calls
        return result

    def attempt(
        sizes: Sizes, is_thorough: bool = False, like: Failure | None = None
    ) -> Outcome | None:
        try:
            result = run(sizes, is_thorough)
        except Exception:  # There are no such inputs, or the reference does not take them.
            return None
        if result.is_refused:
            refused.append(f"{_label(sizes)}: {result.report.failures[0].detail}")
            return None
        found = [f for f in result.report.failures if not like or _symptom(f) == _symptom(like)]
        return Outcome(bool(found), result.work)

    starts = [*search.starts()]
    start = next((sizes for sizes in starts if attempt(sizes)), starts[0])
    report, sizes = run(start, True).report, start
    if not report.failures and (failing := search.find_failure(start, attempt, check.seed)):
        report, sizes = run(failing, False).report, failing
    if report.failures:
        first = report.failures[0]
        is_thorough = not ((quick := attempt(sizes, False, first)) and quick.fails)
        smallest = search.shrink(sizes, lambda sizes: attempt(sizes, is_thorough, first))
        shrunk = run(smallest, is_thorough).report
        notes = [
            f"It fails at {_label(sizes)}, and at no smaller sizes tried than {_label(smallest)}."
        ]
        report = _merged(report, shrunk, smallest)
    else:
        notes = [f"It was checked at {_label(start)}, and at {search.tried} other sizes."]
        report = dataclasses.replace(report, sizes=tuple(start.items()))
    if refused:
        notes.append(f"It refuses {len(set(refused))} of the sizes tried, such as {refused[0]}")
    return dataclasses.replace(report, notes=(*notes, *report.notes), calls=calls)


def _symptom(failure: Failure) -> tuple[str, str | None]:
    """What shrinking must keep, so that it does not wander off to another fault."""
    kind = causes.kind(failure.cause)
    return kind, failure.output if kind == causes.VALUE else None


def _merged(found: Report, shrunk: Report, sizes: Sizes) -> Report:
    """Report the smallest case, and keep in sight what only the larger one showed."""
    known = {(failure.order, failure.output or failure.input) for failure in shrunk.failures}
    others = [f for f in found.failures if (f.order, f.output or f.input) not in known]
    notes = [
        f"At the larger sizes, also {f.output or f.input or f.chain}: {f.cause}." for f in others
    ]
    return dataclasses.replace(shrunk, notes=(*notes, *shrunk.notes), sizes=tuple(sizes.items()))


def _label(sizes: Sizes) -> str:
    return ", ".join(f"{name}={value}" for name, value in sizes.items())
