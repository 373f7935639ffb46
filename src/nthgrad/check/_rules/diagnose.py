"""Guessing why a derivative is wrong, by testing what each common mistake would predict."""

import itertools
import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from nthgrad.check._arguments import FORWARD, REVERSE
from nthgrad.check._calling.maps import ArgumentSlot
from nthgrad.check._calling.randomness import Stream
from nthgrad.check._comparing.patterns import Rearrange, conjugated, interiors, swaps
from nthgrad.check._measuring.confirm import Fault
from nthgrad.check._measuring.lines import Line, dot
from nthgrad.check._measuring.screen import Measured, measure, sum_threshold, weighted_error
from nthgrad.check._reports import causes, heat
from nthgrad.check._reports.records import HeatMap

_TILES = 25  # Each costs a backward pass.

Guess = tuple[str, str] | None


def _close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=0.02)


def _true_shape(tensor: Tensor, slot: ArgumentSlot) -> torch.Size:
    return tensor.shape[:-1] if slot.paired else tensor.shape


class Diagnosis:
    def __init__(
        self,
        line: Line,
        mode: str,
        measured: list[Measured],
        rtol: float,
        fault: Fault,
        stream: Stream,
    ) -> None:
        self.line, self.mode, self.measured, self.rtol = line, mode, measured, rtol
        self.fault, self.stream = fault, stream
        self.output, self.element = fault.suspect
        self.slope = measured[self.output].slope
        self.allowed = measured[self.output].allowed(rtol)
        self.threshold = sum_threshold(measured[self.output], self.allowed)
        self.slots = line.map.inputs[line.input], line.map.outputs[self.output]
        self.tensors = line.point[line.input], line.values[self.output]
        self.shapes = [*map(_true_shape, self.tensors, self.slots)]
        self.moved = fault.line.direction.nonzero()[:, 0]
        usable = self.allowed.isfinite()
        weights = (self.allowed.min() / self.allowed).where(usable, 0.0)
        self.weights = [stream.signed(weights.shape) * weights for _ in range(3)]

    def finding(self) -> causes.Finding:
        guesses = (self._missing, self._factor, self._conjugate, self._swapped, self._overwrite)
        found = (guess() for guess in (*guesses, self._border))
        cause, detail = next(filter(None, found), None) or self._other()
        direction = self.fault.line.direction
        position = int(direction.abs().argmax())
        step = float(direction[position])
        if len(self.moved) > 1:
            detail += f" The values are for {len(self.moved)} elements that move together."
        return causes.Finding(
            cause,
            detail,
            *self.slots[0].element(self.tensors[0].shape, position),
            *self.slots[1].element(self.tensors[1].shape, self.element),
            self.fault.actual / step + 0.0,
            self.fault.expected / step + 0.0,
            self._heat_map(),
        )

    def _claimed(self, weights: Tensor, line: Line | None = None) -> float:
        return (line or self.line).claimed(self.mode, {self.output: weights})

    def _explains(self, claim: Callable[[Tensor], float]) -> bool:
        """Whether `claim` gives the measured slopes, where noise does not let any guess do so."""
        return self._is_telling and self._fits(claim)

    @cached_property
    def _is_telling(self) -> bool:
        return not self._fits(self._claimed) and not self._fits(lambda _weights: 0.0)

    def _fits(self, claim: Callable[[Tensor], float]) -> bool:
        """`claim` is a function of the weights."""
        limit = self.threshold * float(self.allowed.min())
        return all(abs(claim(w) - dot(w, self.slope)) <= limit for w in self.weights)

    def _missing(self) -> Guess:
        if any(self._claimed(weights) for weights in self.weights):
            return None
        chain = self.line.map.chain
        if not chain:
            return causes.MISSING, "The output moves with this input, but its derivative is zero."
        if chain[-1] == self.mode == FORWARD:
            return causes.MISSING, (
                "The outer tangent is dropped. PyTorch turns forward mode off inside a custom jvp."
            )
        rule = "backward" if chain[-1] == REVERSE else "jvp"
        return causes.DETACHED, (
            f"The {rule} uses this input out of autograd's sight: detached, saved as an "
            "intermediate, or inside a kernel."
        )

    def _factor(self) -> Guess:
        aligned = self.weights[0].abs() * self.slope.sign()
        expected = dot(aligned, self.slope)
        factor = self._claimed(aligned) / expected if expected else 0.0
        if not factor or not _close(self.fault.actual, factor * self.fault.expected):
            return None
        if len(self.slope) == 1:  # One sum fits any factor, so try other lines too.
            for _ in range(2):
                other = self.line.towards(
                    self.line.direction * self.stream.signed([self.tensors[0].numel()])
                )
                slope = self._measure(other).slope
                if not _close(self._claimed(aligned, other), factor * dot(aligned, slope)):
                    return None
        if self._explains(lambda weights: -self._claimed(weights)):
            return causes.SIGN, "The derivative has the opposite sign everywhere."
        if self._explains(lambda weights: self._claimed(weights) / factor):
            return causes.FACTOR, f"The derivative is {factor:.6g} times the true one everywhere."
        return None

    def _measure(self, line: Line) -> Measured:
        return measure(line, line.short_ladder)[self.output]

    def _conjugate(self) -> Guess:
        flips = [conjugated if slot.paired else torch.clone for slot in self.slots]
        if not any(slot.paired for slot in self.slots):
            return None
        for inner, outer in itertools.product(*((flip, torch.clone) for flip in flips)):
            if self._explained_by(inner, outer):
                return causes.CONJUGATE, "The derivative is right up to a complex conjugate."
        return None

    def _explained_by(self, inner: Rearrange, outer: Rearrange) -> bool:
        line = self.line.towards(inner(self.line.direction))
        return self._explains(lambda weights: self._claimed(outer(weights), line))

    def _swapped(self) -> Guess:
        for side, (slot, shape) in enumerate(zip(self.slots, self.shapes, strict=True)):
            for words, swap in swaps(shape):
                if self._explained_by(*((swap, torch.clone), (torch.clone, swap))[side]):
                    return causes.SWAPPED, f"It is right with {words} of {slot.name} swapped."
        if len(self.slope) == len(self.line.direction) and self._explains(
            lambda weights: self._claimed(self.line.direction, self.line.towards(weights))
        ):
            return causes.SWAPPED, "The derivative is the transpose of the true one."
        return None

    def _overwrite(self) -> Guess:
        """An input that feeds several outputs, of which one alone is counted."""
        if self.fault.actual or len(self.moved) > 1:
            return None
        column = self._measure(self.fault.line)
        fed = column.slope.abs() > column.allowed(self.rtol)
        weights = self.stream.uniform(fed.shape, 0.5) * fed
        claimed = self._claimed(weights, self.fault.line)
        terms = weights * column.slope
        if len(terms) == len(self.line.direction):  # The diagonal alone is another mistake.
            terms[self.moved] = 0.0
        if fed.sum() > 1 and claimed and ((terms - claimed).abs() < self.rtol * abs(claimed)).any():
            return causes.OVERWRITE, (
                f"This element feeds {int(fed.sum())} outputs, and only one of them is counted."
            )
        return None

    def _border(self) -> Guess:
        for side, shape in enumerate(self.shapes if self._is_telling else ()):
            for interior in interiors(shape, self.slots[side].paired):
                if self._is_right_within(side, interior):
                    return causes.BORDER, (
                        f"The derivative is right except at the border of {self.slots[side].name}."
                    )
        return None

    def _is_right_within(self, side: int, interior: Tensor) -> bool:
        line, measured = self.line, self.measured
        if side == 0:
            line = line.towards(line.direction * interior)
            measured = measure(line, line.short_ladder)
        allowed = measured[self.output].allowed(self.rtol)
        weights = (interior if side else 1.0) / allowed
        moves = (measured[self.output].slope.abs() * weights > 1).any()
        trials = ({self.output: weights * self.stream.signs(weights.shape)} for _ in range(3))
        limit = sum_threshold(measured[self.output], allowed)
        return bool(moves) and all(
            weighted_error(line, self.mode, trial, measured) <= limit for trial in trials
        )

    def _other(self) -> tuple[str, str]:
        detail = "The derivative disagrees with differences of the operator's own values."
        if self.line.map.chain:
            detail += " Part of the rule below it may be detached."
        return causes.VALUE, detail

    def _heat_map(self) -> HeatMap:
        title = f"∂ {self.slots[1].name} / ∂ {self.slots[0].name}, over {self.slots[1].name}"
        if self.mode == FORWARD:
            excess = (self.line.tangents()[self.output] - self.slope).abs() / self.allowed
            return heat.of_elements(title, excess, self.shapes[1])
        weights = self.stream.signs(self.allowed.shape) / self.allowed

        def tile_excess(mask: Tensor) -> float:
            error = weighted_error(self.line, REVERSE, {self.output: weights * mask}, self.measured)
            return error / float(mask.norm())

        return heat.of_tiles(title, tile_excess, len(weights), self.shapes[1], _TILES)
