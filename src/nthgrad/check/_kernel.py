"""Checking a first-order kernel against a reference, in the inputs' own dtypes."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch

from nthgrad._core.arguments import check_callable, check_integer
from nthgrad.check import _arguments
from nthgrad.check._arguments import RANGES, REVERSE
from nthgrad.check._calling import randomness
from nthgrad.check._calling.maps import summary
from nthgrad.check._calling.sizes import Outcome, Search, Sizes, makes_inputs
from nthgrad.check._calling.subject import Function, Subject, name_of
from nthgrad.check._comparing.extremes import try_ranges
from nthgrad.check._comparing.ranges import FAR, VARIANTS
from nthgrad.check._comparing.trial import Trial
from nthgrad.check._measuring.evidence import LIMIT
from nthgrad.check._reports import causes, progress, reproducer
from nthgrad.check._reports.records import ChainResult, Failure, worst
from nthgrad.check._reports.report import Report
from nthgrad.check._rules.contracts import Contracts

_CHAINS = ("value", REVERSE)
_REFUSALS = (AssertionError, ValueError, NotImplementedError)
_CHEAP = 1 << 16  # Where the reference makes fewer elements, a size is tried in every range.


def kernel(
    candidate: Function,
    reference: Function,
    inputs: Any,
    *,
    allow: str | Iterable[str] = (),
    sizes: Mapping[str, Iterable[int]] | None = None,
    ranges: str | Iterable[str] = RANGES,
    order: int = 1,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    rtol: float | None = None,
    seed: int = 0,
) -> Report:
    """Check a kernel's outputs and gradients, in any precision down to bfloat16.

    The kernel must differ from `reference` in float64 by no more than rounding explains, must not
    break on other ranges of inputs, and must not depend on how its tensors lie in memory. An
    argument or a buffer that the reference writes to is compared too.

    Args:
        candidate: A function or a module.
        reference: The same operator in plain PyTorch. A module gets the candidate's parameters.
        inputs: As in `derivatives`. Or a function of named sizes that returns them: then many
            sizes are tried, starting from its defaults, and a failure is shrunk to the smallest.
        allow: The causes of contracts that the kernel breaks on purpose, as in `derivatives`.
        sizes: The values that a size may take, where not every positive integer will do.
        ranges: The other inputs to try, which are made from the given ones.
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
        _arguments.as_ranges("kernel", ranges),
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
    ranges: tuple[str, ...]
    order: int
    device: torch.device | None
    dtype: torch.dtype | None
    rtol: float | None
    seed: int

    @property
    def name(self) -> str:
        return f"{name_of(self.candidate)} against {name_of(self.reference)}"

    def run(self, inputs: Any, is_thorough: bool = True, turn: int | None = None) -> _Result:
        """Raises what the reference does. An error in the candidate is a failure.

        With a `turn`, costly inputs are tried in only one other range.
        """
        place = self.device, self.dtype
        subject = Subject("kernel", self.candidate, inputs, self.seed, *place, None, self.reference)
        notes: list[str] = []
        with ExitStack() as stack:
            exact = Trial.widened(stack, self.reference, subject, self.device)
            try:
                trial = Trial(stack, subject, exact, self.order if subject.point else 0, self.rtol)
            except Exception as error:
                failure = Failure(0, "value", causes.RAISES, summary(error))
                report = self._report(subject, None, [failure], notes, {})
                return _Result(report, 0, isinstance(error, _REFUSALS))
            point: dict[str, torch.Tensor] = {}
            failures = self._examine(trial, is_thorough, turn, notes, point)
        return _Result(self._report(subject, trial, failures, notes, point), trial.work)

    def _examine(
        self,
        trial: Trial,
        is_thorough: bool,
        turn: int | None,
        notes: list[str],
        point: dict[str, torch.Tensor],
    ) -> list[Failure]:
        (subject, map), breaches = trial.ours, []
        if trial.mismatch:
            return [Failure(0, "value", causes.STRUCTURE, trial.mismatch)]
        if self.order and [t.shape for t in map.point] != [t.shape for t in trial.exact.map.point]:
            return [Failure(1, REVERSE, causes.STRUCTURE, "The two have different parameters.")]
        breaches += [Failure(0, "value", *found) for found in subject.written(self.allow, notes)]
        try:
            trial.compare(is_aligned=False)
            if is_thorough and trial.order and not trial.failures:
                trial.compare(is_aligned=True)
            waived = FAR if causes.OVERFLOW in self.allow else ()
            variants = [v for v in VARIANTS if v.range in self.ranges and v.range not in waived]
            if variants and turn is not None and trial.work > _CHEAP:
                variants = [variants[turn % len(variants)]]
            if not trial.failures:
                point |= try_ranges(trial, variants, notes)
            if map.point and map.outputs:
                is_random, stream = subject.is_random(map), randomness.Stream(self.seed)
                contracts = Contracts(map, stream, notes, is_random, self.allow)
                for order, chain in enumerate(_CHAINS[: trial.order + 1]):
                    known = {failure.cause for failure in breaches}
                    found = contracts.of_kernel(subject, order, is_thorough)
                    breaches += [Failure(order, chain, *f) for f in found if f.cause not in known]
        except Exception as error:
            breaches.append(Failure(self.order, _CHAINS[self.order], causes.RAISES, summary(error)))
        return [*breaches, *trial.failures]

    def _report(
        self,
        subject: Subject,
        trial: Trial | None,
        failures: list[Failure],
        notes: list[str],
        point: dict[str, torch.Tensor],
    ) -> Report:
        chains = []
        for order, chain in enumerate(_CHAINS[: self.order + 1]):
            seen = trial.sensitivities.get(chain) if trial else None
            if causes_here := [failure.cause for failure in failures if failure.order == order]:
                chains.append(ChainResult(order, chain, "fail", causes_here[0]))
            elif seen is None and (failures or (trial and trial.only_writes and order)):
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
        options |= {"allow": sorted(self.allow), "ranges": [*self.ranges]}
        saved = reproducer.describe("kernel", self.name, subject, options) if failures else None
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
            saved | {"point": point} if saved and point else saved,
            **subject.described(),
        )


def _search(check: _Check, make: Callable[..., Any], search: Search) -> Report:
    calls, refused = 0, []
    failed: list[tuple[Sizes, Report]] = []

    def run(check: _Check, sizes: Sizes, is_thorough: bool, turn: int | None = None) -> _Result:
        nonlocal calls
        devices = [each for each in [torch.accelerator.current_accelerator(True)] if each]
        with randomness.globals_kept(devices):
            randomness.seed_globals(check.seed, devices)
            inputs = make(**sizes)
        result = check.run(inputs, is_thorough, turn)
        calls += result.report.calls
        return result

    def attempt(
        check: _Check, sizes: Sizes, is_thorough: bool = False, like: Failure | None = None
    ) -> Outcome | None:
        try:
            result = run(check, sizes, is_thorough, None if like else search.tried)
        except Exception:  # There are no such inputs, or the reference does not take them.
            return None
        if result.is_refused:
            refused.append(f"{_label(sizes)}: {result.report.failures[0].detail}")
            return None
        found = [f for f in result.report.failures if not like or _symptom(f) == _symptom(like)]
        if found:
            failed.append((dict(sizes), result.report))
        return Outcome(bool(found), result.work)

    starts, plain = [*search.starts()], dataclasses.replace(check, ranges=())
    start = next((sizes for sizes in starts if attempt(plain, sizes)), starts[0])
    report, sizes = run(check, start, True).report, start
    if not report.failures and search.find_failure(
        start, functools.partial(attempt, check), check.seed
    ):
        sizes, report = failed[-1]
    if report.failures:
        first = report.failures[0]
        narrow = dataclasses.replace(check, ranges=(first.range,) if first.range else ())
        is_thorough = not ((quick := attempt(narrow, sizes, False, first)) and quick.fails)
        smallest = search.shrink(sizes, lambda sizes: attempt(narrow, sizes, is_thorough, first))
        shrunk = run(narrow if first.range else check, smallest, is_thorough).report
        if not shrunk.failures:  # The fault comes and goes.
            shrunk, smallest = report, sizes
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


def _symptom(failure: Failure) -> tuple[str, str, str | None]:
    """What shrinking must keep, so that it does not wander off to another fault."""
    kind = causes.kind(failure.cause)
    return kind, failure.range, failure.output if kind == causes.VALUE else None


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
