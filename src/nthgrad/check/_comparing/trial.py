"""A kernel's outputs and gradients on one set of inputs, against its reference in float64."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad._core.private import inspection
from nthgrad._implicit.calculus import is_continuous
from nthgrad.check._arguments import REVERSE
from nthgrad.check._calling.maps import Map, Sparse, Tensors, gradients, wide
from nthgrad.check._calling.randomness import Stream
from nthgrad.check._calling.subject import Function, Subject, cast
from nthgrad.check._comparing import agreement, ranges, rounding
from nthgrad.check._comparing.accuracy import Accuracy, judge
from nthgrad.check._comparing.difference import Difference, Sides, allow_for_rounding
from nthgrad.check._comparing.explain import explain
from nthgrad.check._reports import causes
from nthgrad.check._reports.records import Comparison, Failure

_FEW = 16  # So few cotangents are kept exactly, as a loss's is.
_RETRIES = 3
_SCRAMBLED = 0.25  # Cancellation changes this share of the errors, in one of the tries.


class TrialCall(NamedTuple):
    """Values for one run of either side."""

    point: Tensors
    cotangents: Sparse | None  # By the outputs' places.
    fixed: Mapping[int, Tensor] = {}  # Arguments that are not differentiated, where they change.


class Side(NamedTuple):
    subject: Subject
    map: Map

    def run(self, call: TrialCall, noise: rounding.Rounding | None = None) -> list[Tensor]:
        """Return every output, and then the gradients."""
        leaves = self.map.leaves(self.own(call.point))
        with self.subject.holding(call.fixed):
            self.map.call(leaves, False)
        outputs = [*agreement.numbers(self.subject).values()]
        results = [output.detach().clone() for output in outputs]
        if call.cotangents is None:
            return results
        seeds = {
            place: cast(cotangent, outputs[place].device, outputs[place].dtype).clone()
            for place, cotangent in call.cotangents.items()
        }
        if noise:
            seeds = {i: c if c.numel() < _FEW else noise.stored(c) for i, c in seeds.items()}
            noise.is_backward = True
        return results + gradients(outputs, leaves, seeds)

    def own(self, point: Tensors) -> list[Tensor]:
        return [cast(p, t.device, t.dtype) for p, t in zip(point, self.map.point, strict=True)]


class Trial:
    """Both sides' maps stay open on `stack`."""

    def __init__(
        self, stack: ExitStack, candidate: Subject, exact: Side, order: int, rtol: float | None
    ) -> None:
        self._stack, self._rtol = stack, rtol or 0.0
        candidate.follow(exact.subject)
        self.exact, self.ours = exact, Side(candidate, stack.enter_context(candidate.as_map()))
        self.stream = Stream(candidate.seed)
        self.failures: list[Failure] = []
        self.comparisons: list[Comparison] = []
        self.sensitivities: dict[str, float] = {}  # By chain.
        self.mismatch = agreement.mismatch(candidate, exact.subject)
        self.outputs = {n: t.detach() for n, t in agreement.numbers(candidate).items()}
        self.only_writes = bool(self.outputs) and self.outputs.keys() <= candidate.watched.keys()
        self.order = 0 if self.only_writes else order
        slots = self.ours.map.derivative_slots(REVERSE)[1] if self.order else []
        self.names = [*self.outputs, *(slot.name for slot in slots)]
        self.dtype = rounding.coarsest_dtype(candidate.held)
        self.precision = rounding.precision(candidate.held)
        self.work = 0  # The elements that the reference's operations made.

    @staticmethod
    def widened(
        stack: ExitStack, reference: Function, candidate: Subject, device: torch.device | str | None
    ) -> Side:
        """Open the reference in float64, or in float32 if it has no float64."""
        device = torch.device("cpu") if any(d.type == "mps" for d in candidate.devices) else device

        def in_dtype(dtype: torch.dtype) -> Side:
            given = candidate.function, reference, candidate.inputs, candidate.seed, device
            subject = Subject(*given, dtype, candidate.dtype)
            return Side(subject, stack.enter_context(subject.as_map(leading=candidate)))

        try:
            return in_dtype(torch.float64)
        except (RuntimeError, TypeError, AssertionError):
            return in_dtype(torch.float32)

    def compare(self, *, is_aligned: bool) -> None:
        """A cotangent that is aligned with the output makes sums grow, as random signs do not."""
        call = TrialCall(self.ours.map.point, self._cotangents(is_aligned))
        actual = self.ours.run(call)
        with inspection.watching_operations(self._count):
            exact = self.exact.run(call)
        if not is_aligned:
            self.call, self.truth = call, exact
        for place, difference in self.judged(call, actual, exact).items():
            name, (order, chain) = self.names[place], self.chain_of(place)
            if any(failure.output == name for failure in self.failures):
                continue
            if difference.excess > 1:
                self.record(call, place, difference)
            elif not is_aligned:
                self.comparisons.append(difference.comparison(order, chain))
                if isinstance(difference, Accuracy):
                    known = self.sensitivities.get(chain, 0.0)
                    self.sensitivities[chain] = max(known, difference.sensitivity)

    def chain_of(self, place: int) -> tuple[int, str]:
        return (0, "value") if place < len(self.outputs) else (1, REVERSE)

    def judged(
        self,
        call: TrialCall,
        actual: Tensors,
        exact: Tensors,
        slacks: Mapping[int, tuple[float, float]] | None = None,
    ) -> dict[int, Difference]:
        """Judge the results that have elements, or those that `slacks` has an rtol and atol for."""
        judged, residues = {}, rounding.residues(exact, self.precision.inner)
        for place in [i for i, t in enumerate(exact) if t.numel()] if slacks is None else slacks:
            name, got, wanted = self.names[place], actual[place], exact[place]
            rtol, floor = (slacks or {}).get(place, (0.0, 0.0))
            dtype, atol = self.dtype, torch.tensor(floor + residues[place], dtype=torch.float64)
            if is_continuous(got) and name in self.ours.subject.watched:
                # State in float32 keeps its digits, though a step in bfloat16 is added to it.
                step = wide(wanted) - wide(self.ours.subject.before(name, call.point, call.fixed))
                dtype = got.dtype.to_real()
                if dtype != self.dtype:
                    atol = atol + self.precision.agreement * step.abs().nan_to_num_(0.0, 0.0)
            if is_strict := name in self.outputs:
                got = (
                    got.masked_fill(wanted.isnan().to(got.device), torch.nan)
                    if is_continuous(got)
                    else got
                )
            judged[place] = judge(
                name, got, wanted, dtype, rtol, atol, is_strict=is_strict, scatter=self._rtol
            )
        if any(each.excess > 1 for each in judged.values()) and (own := self.in_own_dtypes(call)):
            for place, each in [*judged.items()]:
                if isinstance(each, Accuracy):
                    each.admit(own[place])
                elif torch.equal(own[place].to(actual[place]), actual[place]):  # As at a tie.
                    judged[place] = Difference(self.names[place], actual[place], own[place])
        allow_for_rounding(judged, lambda _: self.rounded(call))
        return judged

    def rounded(self, call: TrialCall) -> Sides | None:
        """Run the reference with a correct kernel's rounding errors, and with their opposites."""
        points = rounding.nudged(self.exact.own(call.point), self.precision.inner, self.stream)
        seed, sides = self.stream.seed(), []
        for sign, point in zip((1, -1), points, strict=True):
            noise = rounding.Rounding(self.dtype, seed, sign)
            with suppress(Exception), inspection.watching_operations(noise):  # Outside the domain.
                sides.append(self.exact.run(call._replace(point=point), noise))
        return (sides[0], sides[-1]) if sides else None

    def in_own_dtypes(self, call: TrialCall) -> list[Tensor]:
        with suppress(Exception):  # Not every operator has half precision.
            return self._own.run(call)
        return []

    def record(self, call: TrialCall, place: int, difference: Difference) -> None:
        row, failure = explain(difference, *self.chain_of(place), is_tiled=True)
        if failure.cause != causes.MISSING and self._cancels(call, place, difference):
            detail = (
                f"{failure.detail.partition(' Look for')[0]} The error changes with the inputs' "
                "last bits, and is gone without their offset. Subtract the mean before squaring."
            )
            failure = dataclasses.replace(failure, cause=causes.CANCELLATION, detail=detail)
        self.comparisons = [*(each for each in self.comparisons if each.name != row.name), row]
        self.failures.append(failure)

    def _cancels(self, call: TrialCall, place: int, difference: Difference) -> bool:
        """Whether the error is rounding that an offset amplifies. A wrong formula's is steady."""
        if not isinstance(difference, Accuracy) or not (point := ranges.centred(call.point)):
            return False
        wrong, error = (
            difference.error > difference.deviations,
            difference.actual - difference.expected,
        )
        with suppress(Exception):  # Outside the domain.
            plain = call._replace(point=point)
            judged = self.judged(
                plain, self.ours.run(plain), self.exact.run(plain), {place: (0, 0)}
            )
            for _ in range(_RETRIES if judged[place].excess <= 1 else 0):
                near = call._replace(
                    point=rounding.nudged(call.point, self.precision.unit, self.stream)[0]
                )
                other = wide(self.ours.run(near)[place]) - wide(self.exact.run(near)[place])
                is_new = ((other - error).abs() > error.abs() / 2) | (
                    other.isnan() != error.isnan()
                )
                if is_new[wrong].double().mean() > _SCRAMBLED:
                    return True
        return False

    def _count(self, _name: str, run: Function, arguments: Sequence[object]) -> object:
        result = run(*arguments)
        self.work += result.numel() if isinstance(result, Tensor) else 0
        return result

    def _cotangents(self, is_aligned: bool) -> Sparse | None:
        checked = {slot.name for slot in self.ours.map.outputs}
        found = {}
        for place, (name, output) in enumerate(self.outputs.items()):
            if name in checked:
                drawn = cast(self.stream.like(output), None, self.dtype).to(output.dtype)
                is_flipped = (drawn.real * output.real < 0) & is_aligned
                found[place] = torch.where(is_flipped, -drawn, drawn) * output.isfinite()
        return found if self.order else None

    @functools.cached_property
    def _own(self) -> Side:
        ours, reference = self.ours.subject, self.exact.subject
        given = ours.function, reference.fn, ours.inputs, ours.seed, ours.device, ours.dtype
        subject = Subject(*given)
        subject.follow(reference)
        return Side(subject, self._stack.enter_context(subject.as_map()))
