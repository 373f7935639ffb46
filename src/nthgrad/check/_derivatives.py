"""Checking an operator's derivatives, in every chain of modes."""

import dataclasses
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch

from nthgrad._core.arguments import check_callable
from nthgrad.check import _arguments
from nthgrad.check._arguments import MODES, REVERSE, Chain, chain_name
from nthgrad.check._calling.maps import (
    Map,
    Tensors,
    as_real,
    is_refusal,
    refusal,
    summary,
)
from nthgrad.check._calling.randomness import Stream
from nthgrad.check._calling.subject import Function, Subject, name_of
from nthgrad.check._comparing.agreement import Agreement
from nthgrad.check._comparing.rounding import precision
from nthgrad.check._measuring.condensing import WEIGHTS, condensed
from nthgrad.check._measuring.evidence import LIMIT
from nthgrad.check._measuring.slopes import Outcome, Slopes
from nthgrad.check._narrowing.models import Narrowing
from nthgrad.check._reports import causes, progress, reproducer
from nthgrad.check._reports.causes import Finding
from nthgrad.check._reports.records import ChainResult, Failure, Status, worst
from nthgrad.check._reports.report import Report
from nthgrad.check._rules.contracts import Contracts

# Beyond these, a model's weights move together: calls grow with the tensors, and cost with both.
_MANY_TENSORS, _MANY_WEIGHTS = 16, 1 << 18


def derivatives(
    fcn: Function,
    inputs: Any,
    order: int = 2,
    *,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    modes: str | Iterable[str] = ("reverse", "forward"),
    require: str | Iterable[str] = (),
    allow: str | Iterable[str] = (),
    rtol: float | None = None,
    seed: int = 0,
) -> Report:
    """Check the derivatives of `fcn` against differences of its own values.

    Reverse mode, forward mode and all their mixes are checked up to `order`, at the given
    point and at one nearby. The caller's tensors and random state are left as they were.
    A failure is narrowed to the submodule, Function or operator at fault: its `culprit`.

    Args:
        fcn: A function or a module. Its result may be nested.
        inputs: A tuple of positional arguments, a dict of keyword arguments, or one tensor.
            Those tensors are differentiated that require gradients, or all floating-point
            ones if none does. So are the trainable parameters of modules.
        order: From 1 to 6.
        device: Where to run. If it is absent, the verdict is "skipped".
        dtype: The precision to run in. For both, None leaves the inputs as they are.
        modes: "reverse", "forward" or both.
        require: The chains that fail if they are unsupported: "all", a mode for that mode
            alone at every order, or names such as "forward over reverse".
        allow: The causes of contracts that `fcn` breaks on purpose, such as "mutated argument" for
            a backward that overwrites its cotangent. They become notes.
        rtol: A relative error to accept, for a derivative that is approximate by design.
            None means 1e-5 in float64 and 1e-3 in float32.
        seed: Selects the random directions, and the random numbers that `fcn` draws.

    >>> report = nthgrad.check.derivatives(torch.sin, torch.randn(5, dtype=torch.float64))
    >>> report.verdict, report.sensitivity < 1e-4
    ('pass', True)
    """
    function = "derivatives"
    check_callable(function, "fcn", fcn)
    order = _arguments.check_order(function, order)
    rtol = _arguments.as_tolerance(function, "rtol", rtol)
    seed = _arguments.check_seed(function, seed)
    chains = _arguments.chains(_arguments.as_modes(function, modes), order)
    required = _arguments.as_required(function, require, chains)
    allowed = _arguments.as_allowed(function, allow)
    _arguments.check_dtype(function, "dtype", dtype)
    device = _arguments.as_device(function, "device", device)
    if reason := _arguments.why_absent(device, dtype):
        return Report("derivatives", name_of(fcn), "skipped", order, seed, notes=(reason,))
    subject = Subject(function, fcn, inputs, seed, device, dtype)

    def check_part(part: Subject, among: list[Chain]) -> Report:
        return check_chains(part, among, required & {*among}, rtol, allow=allowed)

    with progress.counting_calls(), ExitStack() as stack:
        narrowing = Narrowing(stack, subject, chains, check_part, rtol)
        report = narrowing.first_fault() if _is_large(subject) else None
        if report is None:
            return narrowing.with_culprits(check_part(subject, chains))
        options = _options(subject, chains, required, rtol, allowed)
        saved = reproducer.describe(function, report.name, subject, options)
        return dataclasses.replace(report, _reproducer=saved)


def _is_large(subject: Subject) -> bool:
    sizes = [subject.point[place].numel() for place in subject.weights]
    return len(sizes) > _MANY_TENSORS or sum(sizes) > _MANY_WEIGHTS


def _weights(subject: Subject, root: Map) -> list[int]:
    """Return the places of the inputs that move as one."""
    places = subject.weights if _is_large(subject) else []
    return [i for i in places if i not in root.pinned and not root.point[i].is_complex()]


def _options(
    subject: Subject,
    chains: list[Chain],
    required: set[Chain],
    rtol: float | None,
    allow: frozenset[str],
) -> dict[str, Any]:
    """Return the arguments that repeat a check."""
    modes = tuple(mode for mode in MODES if any(mode in chain for chain in chains))
    options: dict[str, Any] = {"order": max(map(len, chains)), "modes": modes, "rtol": rtol}
    options |= {"seed": subject.seed, "require": sorted(map(chain_name, required))}
    options |= {"device": subject.device, "dtype": subject.dtype}
    return options | ({"allow": sorted(allow)} if allow else {})


def check_chains(
    subject: Subject,
    chains: list[Chain],
    required: set[Chain],
    rtol: float | None,
    cotangents: Tensors | None = None,
    allow: frozenset[str] = frozenset(),
) -> Report:
    order = max(map(len, chains))
    function, fcn, seed = subject.function, subject.fn, subject.seed
    if not subject.point:
        raise ValueError(
            f"{function}: inputs must hold a floating-point or complex tensor with elements, "
            "or fcn must have parameters; got neither."
        )
    with progress.counting_calls():
        is_coarse = not precision(subject.point).is_double
        # Float64 settles a large model's doubts at a fraction of the cost, where it can.
        for is_hasty in (True, False) if is_coarse and _is_large(subject) else (False,):
            run = _Run(subject, chains, rtol, cotangents, allow, is_hasty)
            if is_coarse and run.doubtful:
                run.settle_in_float64()
            if run.failures or all(row.status != "inconclusive" for row in run.results.values()):
                break
    run.advise()
    for chain in sorted(required):
        if run.results[chain].status == "unsupported":
            run.fail(chain, Finding(causes.REQUIRED, run.results[chain].detail))

    saved = None
    if run.failures:
        options = _options(subject, chains, required, rtol, allow)
        saved = reproducer.describe("derivatives", name_of(fcn), subject, options)
        saved["point"] = run.point
    return Report(
        "derivatives",
        name_of(fcn),
        "fail" if run.failures else worst(r.status for r in run.results.values()) or "inconclusive",
        order,
        seed,
        tuple(run.results.values()),
        tuple(sorted(run.failures, key=lambda failure: failure.order)),
        notes=tuple(dict.fromkeys(run.notes)),
        calls=subject.calls,
        _reproducer=saved,
        **subject.described(),
    )


class _Run:
    """A walk down the tree of chains, which stops below any that fails or is unsupported."""

    def __init__(
        self,
        subject: Subject,
        chains: list[Chain],
        rtol: float | None,
        cotangents: Tensors | None,
        allow: frozenset[str],
        is_hasty: bool = False,
    ) -> None:
        self.is_hasty = is_hasty
        self.subject, self.rtol, self.cotangents, self.allow = subject, rtol, cotangents, allow
        self.modes = tuple(mode for mode in MODES if any(mode in chain for chain in chains))
        self.stream = Stream(subject.seed)
        self.failures: list[Failure] = []
        self.notes: list[str] = []
        self.solver_rtol = 0.0  # Once a solver shows, it is behind every later derivative too.
        self.point: dict[str, torch.Tensor] = {}  # Of the first failure, with its cotangents.
        self.results = {
            chain: ChainResult(len(chain), chain_name(chain), "skipped") for chain in chains
        }
        with subject.as_map() as root:
            if not root.outputs:
                self.notes.append("The function returns no floating-point tensor with elements.")
                return
            if places := _weights(subject, root):
                root = condensed(root, places, self.stream)
                self.notes.append(
                    f"The {len(places)} tensors of parameters count as one input, {WEIGHTS}. Each "
                    "of its elements moves one of them, in their order, along a random direction."
                )
            self._check_cotangents(root)
            self.random = subject.is_random(root)
            contracts = self._contracts(root)
            self._write_notes()
            findings = [*subject.written(allow, self.notes), *contracts.of_values()]
            self.failures += [Failure(0, "value", *finding) for finding in findings]
            if any(finding.cause in causes.SPOILING for finding in findings):
                self._mark_below((), "skipped", "the value fails")
            else:
                self._visit(root.over_reals(), contracts)

    def advise(self) -> None:
        """Say what to do next about a result that is not plainly right or wrong."""
        for chain, result in self.results.items():
            if result.status == "pass" and self.subject.unseen:
                self._mark(chain, "inconclusive", self.subject.unseen)
        if any(f.cause == causes.DETACHED and f.order == 2 for f in self.failures):
            self.notes.append(causes.ADVICE[causes.DETACHED])
        if any(result.detail.startswith("too noisy") for result in self.results.values()):
            is_half = precision(self.subject.point).is_half
            self.notes.append(causes.ADVICE["half precision" if is_half else "noise"])

    @property
    def doubtful(self) -> bool:
        """Whether rounding may have made the verdict, or hidden a whole derivative."""
        if self.failures:  # Only those found by differences have heat maps.
            return all(failure.heat_map for failure in self.failures)
        return any(
            result.status == "inconclusive" or (result.order == 1 and result.sensitivity == 0)
            for result in self.results.values()
        )

    def fail(self, chain: Chain, finding: Finding) -> None:
        self.failures.append(Failure(len(chain), chain_name(chain), *finding))
        self._mark(chain, "fail", finding.cause)

    def _check_cotangents(self, root: Map) -> None:
        if self.cotangents is not None:
            expected = [tuple(value.shape) for value in root.values]
            if (got := [tuple(cotangent.shape) for cotangent in self.cotangents]) != expected:
                raise ValueError(
                    f"gradgradcheck: grad_outputs must have the shapes {expected}, got {got}."
                )

    def _modes_after(self, chain: Chain) -> list[str]:
        return [mode for mode in MODES if (*chain, mode) in self.results]

    def _contracts(self, map: Map) -> Contracts:
        return Contracts(map, self.stream, self.notes, self.random, self.allow)

    def _write_notes(self) -> None:
        for name in sorted(self.subject.ignored):
            self.notes.append(f"{name} is declared not differentiable, and is not checked.")
        if self.random:
            self.notes.append("The function is random. Each call started from the same seed.")
        if self.subject.in_place:
            self.notes.append("The function works in place. Each call was given copies.")

    def _mark(self, chain: Chain, status: Status, detail: str = "", **figures: Any) -> None:
        self.results[chain] = ChainResult(len(chain), chain_name(chain), status, detail, **figures)

    def _mark_below(self, chain: Chain, status: Status, detail: str) -> None:
        for other in self.results:
            if len(other) > len(chain) and other[: len(chain)] == chain:
                self._mark(other, status, detail)

    def _visit(self, map: Map, contracts: Contracts) -> None:
        modes = self._modes_after(map.chain)
        slopes = Slopes(map, modes, self.stream, self.rtol, self.notes, self.is_hasty)
        for outcome in slopes.outcomes.values():
            outcome.solver_rtol = self.solver_rtol
        outcomes = slopes.check(contracts)
        self.solver_rtol = max(outcome.solver_rtol for outcome in outcomes.values())
        for mode, outcome in outcomes.items():
            self._record(map, (*map.chain, mode), outcome)
        for mode in slopes.open_modes:
            if self._modes_after((*map.chain, mode)) and not outcomes[mode].earlier:
                self._descend(map.derivative(mode, self._seeds(map, mode)))

    def _seeds(self, map: Map, mode: str) -> list[torch.Tensor]:
        sources = map.values if mode == REVERSE else map.point
        if self.cotangents is not None and not map.chain:
            pairs = zip(self.cotangents, sources, strict=True)
            return [as_real(given.detach()).to(like) for given, like in pairs]
        if sum(source.numel() for source in sources) == 1:
            return [torch.ones_like(sources[0])]  # Then reports show the plain derivative.
        return [self.stream.like(source) * source.isfinite() for source in sources]

    def _descend(self, map: Map) -> None:
        try:
            map.values  # noqa: B018  Differentiable derivatives may be refused outright.
        except Exception as error:
            for mode in self._modes_after(map.chain):
                chain = (*map.chain, mode)
                if is_refusal(error, chain):
                    self._record(map, chain, Outcome(refusal=refusal(error)))
                else:
                    self._record(map, chain, Outcome(Finding(causes.RAISES, summary(error))))
        else:
            self._visit(map, self._contracts(map))

    def _record(self, map: Map, chain: Chain, outcome: Outcome) -> None:
        if findings := [*outcome.earlier, *filter(None, [outcome.finding])]:
            self.failures += [Failure(len(chain), chain_name(chain), *each) for each in findings]
            self._mark(chain, "fail", findings[0].cause)
            self._mark_below(chain, "skipped", f"{chain_name(chain)} fails")
            self._keep_point(map, outcome.point or map.point)
        elif outcome.refusal:
            self._mark(chain, "unsupported", outcome.refusal)
            self._mark_below(chain, "unsupported", f"needs {chain_name(chain)}")
        elif outcome.doubts:
            others = f" and {len(outcome.doubts) - 1} more" if len(outcome.doubts) > 1 else ""
            self._mark(chain, "inconclusive", f"too noisy to tell: {outcome.doubts[0]}{others}")
        else:
            self._mark(
                chain,
                "pass",
                "" if outcome.sensitivity else "zero, to within rounding",
                sensitivity=outcome.sensitivity or 0.0,
                element_sensitivity=outcome.element_sensitivity or 0.0,
            )
            if outcome.solver_rtol:
                self.notes.append(
                    "The values jump as a solver's do, so its tolerance limits what can be seen."
                )

    def _keep_point(self, map: Map, point: Tensors) -> None:
        if not self.point:
            pairs = zip(map.inputs, point, strict=True)
            self.point = {slot.name: tensor.detach().cpu().clone() for slot, tensor in pairs}

    def settle_in_float64(self) -> None:
        """Take the differences again in float64, and compare the two dtypes' derivatives."""
        subject = self.subject
        fcn, inputs, seed = subject.fn, subject.inputs, subject.seed
        widened = Subject(subject.function, fcn, inputs, seed, "cpu", torch.float64, subject.dtype)
        try:
            precise = _Run(widened, [*self.results], self.rtol, self.cotangents, self.allow)
        except Exception:  # The operator has no float64 on the CPU.
            return
        subject.calls += widened.calls
        if precise.failures:
            # An operator that is written for one dtype may break contracts in another.
            if not self.failures and all(failure.heat_map for failure in precise.failures):
                self.notes.append("The fault was found with the inputs in float64.")
                self.failures, self.point = precise.failures, precise.point
                self.results = precise.results
            return
        gaps = self._gaps(widened)
        for chain, own in self.results.items():
            result, gap = precise.results[chain], gaps.get(own.chain)
            if own.status == "pass" or (
                len(chain) > 1 and self.results[chain[:-1]].status == "fail"
            ):
                continue
            if result.status == "unsupported" and own.status == "skipped":
                self.results[chain] = result
            elif result.status == "pass" and gap is not None and gap <= LIMIT:
                self.failures = [failure for failure in self.failures if failure.chain != own.chain]
                self.results[chain] = dataclasses.replace(
                    result,
                    detail="checked in float64, and compared with that",
                    sensitivity=(result.sensitivity or 0.0) + gap,
                    element_sensitivity=(result.element_sensitivity or 0.0) + gap,
                )
            elif own.status == "skipped" and not self.failures:
                self._mark(chain, "inconclusive", "too noisy to tell")

    def _gaps(self, widened: Subject) -> dict[str, float | None]:
        """Return how closely the two dtypes agree, in the chains in which they do."""
        sides = self.subject, widened
        with ExitStack() as stack:
            roots = [stack.enter_context(side.as_map()) for side in sides]
            places = _weights(self.subject, roots[0])
            mine, other = (condensed(root, places, Stream(widened.seed)) for root in roots)
            run = Agreement(sides, (mine, other), widened.seed, None, None)
            run.compare(max(map(len, self.results)), self.modes, set(), None)
        return {row.chain: row.sensitivity for row in run.results if row.status == "pass"}
