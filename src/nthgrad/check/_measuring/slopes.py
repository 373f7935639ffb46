"""The first derivatives of one map, in each mode, against differences of its values."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nthgrad.check._arguments import REVERSE
from nthgrad.check._calling.maps import (
    Map,
    Tensors,
    bands,
    is_refusal,
    refusal,
    summary,
    wide,
)
from nthgrad.check._calling.randomness import Stream
from nthgrad.check._measuring.confirm import Cleared, Fault, try_suspect
from nthgrad.check._measuring.evidence import LIMIT, Evidence, add_vanishing
from nthgrad.check._measuring.lines import Line, common_scale, nearby, own_scale
from nthgrad.check._measuring.screen import Measured, Suspect, find_suspect, measure
from nthgrad.check._reports import causes
from nthgrad.check._reports.causes import Finding
from nthgrad.check._rules import kinks, singular
from nthgrad.check._rules.contracts import Contracts
from nthgrad.check._rules.diagnose import Diagnosis

_SUSPECTS = 4  # Cleared on one line before its measurements are distrusted.
_KINKS = 8  # Tested for each mode.
_MOST, _NEARLY_ALL = 0.9, 0.98  # Of the elements are resolved: to pass, and to look no further.


@dataclass
class Outcome:
    """What has been learnt about one mode."""

    finding: Finding | None = None
    point: Tensors | None = None  # Where the finding was made.
    earlier: list[Finding] = field(default_factory=list)  # Those that did not end the check.
    refusal: str | None = None
    doubts: list[str] = field(default_factory=list)
    sensitivity: float | None = None
    element_sensitivity: float | None = None
    kinks: set[Suspect] = field(default_factory=set)
    solver_rtol: float = 0.0
    staircase: bool = False


class Slopes:
    def __init__(
        self,
        map: Map,
        modes: Sequence[str],
        stream: Stream,
        rtol: float | None,
        notes: list[str],
        is_hasty: bool,
    ) -> None:
        """If it `is_hasty`, what the first measurements leave open stays a doubt."""
        self._is_hasty = is_hasty
        self.map, self.stream, self.rtol, self.notes = map, stream, rtol, notes
        self.outcomes = {mode: Outcome() for mode in modes}
        self.frozen = [torch.zeros_like(wide(tensor), dtype=torch.bool) for tensor in map.point]
        self.kinked = [torch.zeros_like(wide(value), dtype=torch.bool) for value in map.values]

    @property
    def open_modes(self) -> list[str]:
        return [mode for mode, o in self.outcomes.items() if not o.finding and not o.refusal]

    @contextmanager
    def _errors_recorded(self, mode: str) -> Iterator[Outcome]:
        outcome = self.outcomes[mode]
        try:
            yield outcome
        except Exception as error:
            if is_refusal(error, (*self.map.chain, mode)):
                outcome.refusal = refusal(error)
            else:
                outcome.finding = Finding(causes.RAISES, summary(error))

    def check(self, contracts: Contracts) -> dict[str, Outcome]:
        map = self.map
        for mode in self.open_modes:
            with self._errors_recorded(mode) as outcome:
                outcome.earlier = contracts.of_mode(mode)
                if outcome.earlier and outcome.earlier[-1].cause in causes.SPOILING:
                    outcome.finding = outcome.earlier.pop()
                if not outcome.finding:
                    frozen, outcome.finding = singular.examine(map, mode, self.stream)
                    self.frozen = [old | new for old, new in zip(self.frozen, frozen, strict=True)]
        if not self.open_modes:
            return self.outcomes
        elsewhere = nearby(map, self.stream)
        for input in range(len(map.point)):
            checked = self.open_modes
            self._check_input(input, elsewhere)
            # The other inputs' gradients may be wrong too, and each is worth naming.
            for outcome in (self.outcomes[mode] for mode in checked if not map.chain):
                if outcome.finding and outcome.finding.heat_map and input < len(map.point) - 1:
                    outcome.earlier.append(outcome.finding)
                    outcome.finding = None
        if not (self._is_hasty and all(outcome.doubts for outcome in self.outcomes.values())):
            self._check_kinks()
        self._write_notes()
        return self.outcomes

    def _check_input(self, input: int, elsewhere: tuple[Tensors, Tensors] | None) -> None:
        map = self.map
        vector, free = wide(map.point[input]), ~self.frozen[input]
        evidence = {mode: [Evidence.none(v) for v in map.values] for mode in self.open_modes}

        def line(direction: Tensor, at: tuple[Tensors, Tensors] | None = None) -> Line:
            if at is not None:
                return Line(map, *at, input, direction)
            return Line(map, map.point, map.values, input, direction * free)

        def lacking(share: float, here: bool) -> list[str]:
            return [
                mode
                for mode in self.open_modes
                if not all(entry.suffices(share, here=here) for entry in evidence[mode])
            ]

        random = self.stream.signed(vector.shape) * own_scale(vector)
        first = line(random)
        lines = [first]
        if not map.inputs[input].linear:
            lines.append(line(self._uphill(first) * common_scale(vector)))
            if elsewhere is not None:
                lines.append(line(self.stream.signed(vector.shape) * own_scale(vector), elsewhere))
        if not free.any():
            lines = lines[2:]
        # Steps in proportion to each element meet only the kinks that it lies on.
        finder = None if map.inputs[input].linear else first
        trusted = [self._probe(each, each.short_ladder, evidence, each is finder) for each in lines]
        if map.inputs[input].linear and lacking(_MOST, False) and elsewhere is not None:
            lines.append(line(random, elsewhere))
        # Only on doubt: every step from the dtype's resolution to the input's size.
        if not self._is_hasty and (
            not all(trusted)
            or lacking(_NEARLY_ALL, False)
            or (free.any() and lacking(_NEARLY_ALL, True))
        ):
            trusted = [self._probe(each, each.long_ladder, evidence) for each in lines]
        for band in bands(vector):
            # Beside far larger elements, these count for nothing. They only add chances to fail.
            unused = {mode: [Evidence.none(v) for v in map.values] for mode in self.open_modes}
            is_clear = self._probe(line(random * band), first.short_ladder, unused)
            trusted += [is_clear] if self._is_hasty else []
        for mode in self.open_modes:
            self._conclude(
                self.outcomes[mode],
                input,
                evidence[mode],
                (all if self._is_hasty else any)(trusted),
            )

    def _uphill(self, line: Line) -> Tensor:
        """Return a direction along the gradient's signs, in which a sum changes the most."""
        signs = self.stream.signed(line.direction.shape)
        if REVERSE in self.open_modes:
            with self._errors_recorded(REVERSE):
                weights = {i: self.stream.signed([v.numel()]) for i, v in enumerate(line.values)}
                gradient = line.gradient(weights).nan_to_num(0.0)
                return signs.copysign(gradient.where(gradient != 0, signs))
        return signs

    def _probe(
        self,
        line: Line,
        steps: list[float],
        evidence: dict[str, list[Evidence]],
        finds_kinks: bool = False,
    ) -> bool:
        """Check the open modes along one line. Returns whether its measurements held up."""
        if not self.open_modes:
            return True
        # The gradient of a network of ReLUs is a true staircase, and costly to tell from rounding.
        climbs_stairs = not (self.map.is_large and self.map.chain and line.precision.is_double)
        measured = measure(line, steps, climbs_stairs=climbs_stairs)
        patient = steps != line.short_ladder  # No better measurement will follow.
        if finds_kinks:
            for mask, entry in zip(self.kinked, measured, strict=True):
                mask |= entry.kinked
        trusted = True
        for mode in self.open_modes:
            with self._errors_recorded(mode) as outcome:
                allowed = self._screen(line, mode, measured, outcome, patient)
                if allowed is None and outcome.staircase and not outcome.finding:
                    self.notes.append(
                        "The function is a fine staircase. Its treads' slope is accepted."
                    )
                    measured = measure(line, steps, climbs_stairs=False)
                    allowed = self._screen(line, mode, measured, outcome, patient)
                if allowed is None:
                    trusted = trusted and outcome.finding is not None
                    continue
                for known, entry, limit in zip(evidence[mode], measured, allowed, strict=True):
                    known.add(entry, limit, mode, line)
                add_vanishing(line, mode, evidence[mode], measured, allowed, self.stream)
        return trusted

    def _screen(
        self, line: Line, mode: str, measured: list[Measured], outcome: Outcome, patient: bool
    ) -> list[Tensor] | None:
        """Return the errors that were allowed, if no suspect remains."""
        cleared: list[Suspect] = []
        for _ in range(_SUSPECTS + 1):
            rtol = line.precision.slope if self.rtol is None else self.rtol
            rtol = max(rtol, outcome.solver_rtol)
            allowed = [entry.allowed(rtol) for entry in measured]
            for output, element in cleared:
                allowed[output][element] = math.inf
            suspect = find_suspect(line, mode, measured, allowed, self.stream)
            if suspect is None:
                return allowed
            if self._is_hasty:
                break
            result = try_suspect(line, mode, suspect, measured[suspect.output], rtol, self.stream)
            if isinstance(result, Fault) and outcome.staircase and not result.actual:
                result = Cleared(on_stair=True)  # Too close to a riser to see the tread.
            if isinstance(result, Fault):
                finding = Diagnosis(line, mode, measured, rtol, result, self.stream).finding()
                if line.point is not self.map.point:
                    finding = finding._replace(detail=f"{finding.detail} Seen at a nearby point.")
                outcome.finding, outcome.point = finding, outcome.point or line.point
                return None
            if result.atol:
                measured[suspect.output].floor += result.atol
                continue
            if result.rtol:
                outcome.solver_rtol = max(result.rtol, 2 * rtol)
                continue
            cleared.append(suspect)
            outcome.staircase |= result.on_stair
            if result.at_kink and line.point is self.map.point:
                outcome.kinks.add(suspect)
            elif result.on_stair or not patient:
                break
        return None

    def _conclude(
        self, outcome: Outcome, input: int, evidence: list[Evidence], trusted: bool
    ) -> None:
        for slot, entry in zip(self.map.outputs, evidence, strict=True):
            subject = f"∂ {slot.name} / ∂ {self.map.inputs[input].name}"
            if not trusted or not entry.suffices(_MOST):
                outcome.doubts.append(subject)
                continue
            if unresolved := int((~entry.resolved).sum()):
                self.notes.append(f"{subject}: {unresolved} elements were too rough to check.")
            if not (entry.vanishes and entry.sensitivity > LIMIT):
                outcome.sensitivity = max(outcome.sensitivity or 0.0, entry.sensitivity)
                outcome.element_sensitivity = max(
                    outcome.element_sensitivity or 0.0, entry.element_sensitivity
                )

    def _check_kinks(self) -> None:
        map = self.map
        places = torch.cat(self.kinked).nonzero()[:, 0]
        if len(places) > _KINKS:  # One from each stretch.
            offsets = torch.arange(_KINKS, device="cpu") + self.stream.uniform([_KINKS])
            places = places[(offsets * len(places) / _KINKS).long()]
        sample = set()
        for place in places.tolist():
            output = 0
            while place >= len(self.kinked[output]):
                place, output = place - len(self.kinked[output]), output + 1
            sample.add(Suspect(output, place))
        for mode in self.open_modes:
            with self._errors_recorded(mode) as outcome:
                suspects = sorted(sample | set(sorted(outcome.kinks)[:_KINKS]))
                if suspects and (fault := kinks.find_kink_fault(map, mode, suspects, self.stream)):
                    outcome.finding = fault

    def _write_notes(self) -> None:
        map = self.map
        if map.chain:
            return
        for slot, value, mask in zip(map.outputs, map.values, self.kinked, strict=True):
            if len(places := mask.nonzero()):
                name, index = slot.element(value.shape, int(places[0]))
                self.notes.append(
                    f"{name}{list(index) or ''} is at a kink ({len(places)} in all), where any "
                    "slope between the sides' is accepted."
                )
            if count := int((~value.isfinite()).sum()):
                self.notes.append(f"{slot.name}: {count} elements are not finite, and not checked.")
        for slot, mask in zip(map.inputs, self.frozen, strict=True):
            if count := int(mask.sum()):
                self.notes.append(
                    f"{slot.name}: {count} elements are held fixed, as they or their slopes are "
                    "not finite."
                )
