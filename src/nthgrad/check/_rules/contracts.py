"""What any operator owes its caller, checked without differences.

Each contract runs the operator in two ways that must agree. They may differ by as much as a
rounding error in the inputs would make them.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.private import inspection
from nthgrad.check._arguments import REVERSE
from nthgrad.check._calling.maps import (
    ArgumentSlot,
    Map,
    Sparse,
    Tensors,
    gradients,
    largest,
    replaced,
    summary,
    wide,
)
from nthgrad.check._calling.randomness import Stream
from nthgrad.check._calling.subject import Subject, same_values
from nthgrad.check._comparing.rounding import precision
from nthgrad.check._measuring.lines import jittered
from nthgrad.check._reports import causes
from nthgrad.check._reports.causes import Finding
from nthgrad.check._rules import placements
from nthgrad.check._rules.yardstick import Yardstick, located

Findings = Iterator[Finding | None]
Layout = Callable[[Tensor], Tensor]


def _permuted(tensor: Tensor) -> Tensor:
    axes = tuple(reversed(range(tensor.ndim)))
    return tensor.permute(axes).contiguous().permute(axes)


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.ndim > 2 else tensor


def _gapped(tensor: Tensor) -> Tensor:
    return torch.stack([0.5 - tensor, tensor], -1)[..., 1]


def _expanded(tensor: Tensor) -> Tensor:
    # Over a full-size buffer, so that a kernel that ignores strides stays inside it.
    buffer = tensor.clone(memory_format=torch.contiguous_format)
    return buffer.as_strided(tensor.shape, [0] * tensor.ndim)


_LAYOUTS: dict[str, Layout] = {
    "transposed": _permuted,
    "channels-last": _channels_last,
    "sliced with a step": _gapped,
    "contiguous": Tensor.contiguous,
}


def _other_layouts(tensors: Tensors) -> dict[str, Layout]:
    """Leave out the layouts that would repeat a run, as transposing vectors does."""

    def placement(layout: Layout) -> list[tuple[Any, ...]]:
        laid = [layout(tensor.clone()) for tensor in tensors]
        return [(tensor.storage_offset(), *tensor.stride()) for tensor in laid]

    seen, layouts = [placement(lambda tensor: tensor)], {}
    for name, layout in _LAYOUTS.items():
        if (new := placement(layout)) not in seen:
            seen.append(new)
            layouts[name] = layout
    return layouts


def _mutation(
    slots: Sequence[ArgumentSlot], before: Tensors, after: Tensors, by: str
) -> Finding | None:
    for slot, old, new in zip(slots, before, after, strict=True):
        # Autograd gives a tensor a new history when it knows of a write.
        if new.grad_fn is None:
            expected, actual = wide(old), wide(new)
            changed = ((actual != expected) & ~expected.isnan()).nonzero()
            if len(changed):
                flat = int(changed[0])
                return Finding(
                    causes.MUTATED,
                    f"The {by} writes to {slot.name}, which belongs to its caller.",
                    *located(slot, old, flat),
                    actual=float(actual[flat]),
                    expected=float(expected[flat]),
                )
    return None


def _uninitialised(run: Callable[[], Tensors], yardstick: Yardstick) -> Finding | None:
    try:
        with inspection.empty_is_nan():
            poisoned = [wide(result).isnan() for result in run()]
    except RuntimeError:  # Some kernels refuse to run in deterministic mode.
        return None
    if not any(nans.any() for nans in poisoned):
        return None
    clean = yardstick.vectors
    if any(vector.isnan().any() for vector in clean):  # Perhaps left over from such a run.
        with suppress(Exception), inspection.empty_is_zero():
            clean = [wide(result) for result in run()]
    for index, (nans, vector) in enumerate(zip(poisoned, clean, strict=True)):
        if len(places := (nans & ~vector.isnan()).nonzero()):
            detail = "The result becomes NaN when `empty` tensors are filled with NaN."
            flat = int(places[0])
            finding = yardstick.finding(index, flat, causes.UNINITIALISED, detail, math.nan)
            return finding._replace(expected=float(vector[flat]))
    return None


def _drift(run: Callable[[], Tensors], yardstick: Yardstick) -> Finding | None:
    """Find a result that moves the same way from call to call, as noise would not."""
    for index, first in enumerate(yardstick.vectors):
        previous = wide(run()[index])
        if largest(previous - first) > 1e-6 * largest(first):
            history = [previous, *(wide(run()[index]) for _ in range(12))]
            steps = [(b - a).nan_to_num(0.0, 0.0, 0.0) for a, b in itertools.pairwise(history)]
            if all(step @ steps[0] > 0.9 * step.norm() * steps[0].norm() for step in steps):
                flat = int(steps[0].abs().argmax())
                detail = "The same call gives a different result each time, and it keeps drifting."
                return yardstick.finding(index, flat, causes.STATE, detail, float(previous[flat]))
    return None


def _pull(outputs: Tensors, leaves: Tensors, cotangents: Sparse, **options: bool) -> list[Tensor]:
    """A backward may overwrite its cotangents, so each gets copies."""
    copies = {index: cotangent.clone() for index, cotangent in cotangents.items()}
    return gradients(outputs, leaves, copies, **options)


class Contracts:
    def __init__(
        self,
        map: Map,
        stream: Stream,
        notes: list[str],
        random: bool,
        allow: Collection[str] = (),
    ) -> None:
        self.map, self.stream, self.notes, self.random = map, stream, notes, random
        self._allow = allow
        # Random numbers are laid down in the order of memory, so another layout gets others.
        self.input_layouts = {} if random else _other_layouts(map.point)
        self.elsewhere = jittered(map.point, stream, 0.2)

    def of_values(self) -> list[Finding]:
        return self._breaches(self._of_values())

    def of_mode(self, mode: str) -> list[Finding]:
        return self._breaches(self._of_mode(mode))

    def of_cotangents(self) -> list[Finding]:
        """Only that of the cotangents' layouts."""
        seeds, yardstick = self._seeded(REVERSE)
        return self._breaches(self._cotangent_layouts(seeds, yardstick))

    def of_kernel(self, subject: Subject, order: int, is_thorough: bool) -> list[Finding]:
        """Those of the values or of the gradients, with every tensor in awkward memory too."""

        def in_awkward_memory() -> Findings:
            if not (self.random or self.map.pinned):
                seeds, yardstick = self._seeded(REVERSE) if order else (None, self._values)
                yield from placements.findings(
                    subject, self.map, seeds, yardstick, self.notes.append
                )

        usual = self._of_mode(REVERSE) if order else self._of_values()
        return self._breaches(itertools.chain(usual if is_thorough else (), in_awkward_memory()))

    def _breaches(self, findings: Iterable[Finding | None]) -> list[Finding]:
        """Keep the first finding of each cause that is not allowed."""
        found: dict[str, Finding] = {}
        for finding in filter(None, findings):
            if finding.cause in self._allow:
                self.notes += [] if self.map.chain else [f"Allowed: {finding.detail}"]
                continue
            found.setdefault(finding.cause, finding)
            if finding.cause in causes.SPOILING:
                break
        return [*found.values()]

    def _mutated_input(self, leaves: Tensors, by: str) -> Finding | None:
        meant = {index: self.map.point[index] for index in self.map.overwritten}
        return _mutation(self.map.inputs, self.map.point, replaced(leaves, meant), by)

    @cached_property
    def _values(self) -> Yardstick:
        return Yardstick(self.map, self.map.evaluate, self.map.outputs, self.stream)

    def _seeded(self, mode: str) -> tuple[dict[int, Tensor], Yardstick]:
        """Draw cotangents or tangents, and take the derivative along them."""
        map, reverse = self.map, mode == REVERSE
        sources, slots = (map.values, map.inputs) if reverse else (map.point, map.outputs)
        apply = map.pull if reverse else map.push
        seeds = {index: self.stream.like(source) for index, source in enumerate(sources)}
        return seeds, Yardstick(map, lambda point: apply(point, seeds), slots, self.stream)

    def _of_values(self) -> Findings:
        map = self.map
        leaves = map.leaves(map.point)
        map.call(leaves, False)
        yield self._mutated_input(leaves, "forward")
        yardstick = self._values
        yield _uninitialised(lambda: map.evaluate(map.point), yardstick)
        yield _drift(lambda: map.evaluate(map.point), yardstick)
        if map.pinned:
            return
        outputs = map.call(map.leaves(map.point), False)
        self._call_elsewhere()
        yield yardstick.compare(outputs, causes.STATE, "A later call overwrites this output.")
        for name, outputs, _ in self._in_other_layouts():
            detail = f"The result changes when the inputs are {name} in memory."
            yield yardstick.compare(outputs, causes.STRIDES, detail)
        yield from self._expanded_inputs()

    def _of_mode(self, mode: str) -> Findings:
        map = self.map
        reverse = mode == REVERSE
        apply, (seeds, yardstick) = map.pull if reverse else map.push, self._seeded(mode)
        yield _uninitialised(lambda: apply(map.point, seeds), yardstick)
        yield _drift(lambda: apply(map.point, seeds), yardstick)
        if reverse:
            yield from self._of_backward(seeds, yardstick)
        # Clipping and dropping signs show under a large negative factor.
        factor = -2.0 if precision(seeds.values()).is_half else -256.0
        scaled = apply(map.point, {index: factor * seed for index, seed in seeds.items()})
        if all(result.isfinite().all() for result in scaled):
            kind = "cotangent" if reverse else "tangent"
            detail = f"Multiplying the {kind} by {factor:g} does not multiply the result by it."
            results = [result / factor for result in scaled]
            yield yardstick.compare(results, causes.NONLINEAR, detail, leeway=4)

    def _of_backward(self, cotangents: dict[int, Tensor], yardstick: Yardstick) -> Findings:
        map = self.map
        leaves = map.leaves(map.point)
        outputs = map.call(leaves, False)
        kept = [output.detach().clone() for output in outputs]
        copies = {index: cotangent.clone() for index, cotangent in cotangents.items()}
        gradients(outputs, leaves, copies)
        seeded, _ = map.derivative_slots(REVERSE)
        yield _mutation(seeded, [*cotangents.values()], [*copies.values()], "backward")
        overwritten = [
            self._mutated_input(leaves, "backward"),
            _mutation(map.outputs, kept, [output.detach() for output in outputs], "backward"),
        ]
        yield from overwritten
        yield from self._repeated_backward(cotangents, yardstick, 1 if any(overwritten) else 2)
        yield from self._cotangent_layouts(cotangents, yardstick)
        if map.pinned:
            return
        leaves = map.leaves(map.point)
        outputs = map.call(leaves, False)
        self._call_elsewhere()
        found = _pull(outputs, leaves, cotangents)
        detail = "The gradient changes when another call comes between forward and backward."
        yield yardstick.compare(found, causes.STATE, detail)
        self._call_elsewhere(cotangents)
        yield yardstick.compare(found, causes.STATE, "A later backward overwrites this gradient.")
        for name, outputs, leaves in self._in_other_layouts():
            detail = f"The gradient changes when the inputs are {name} in memory."
            yield yardstick.compare(_pull(outputs, leaves, cotangents), causes.STRIDES, detail)
        if not map.chain and len(map.point) > 1:
            yield from self._one_input_at_a_time(cotangents, yardstick)

    def _repeated_backward(self, cotangents: Sparse, yardstick: Yardstick, times: int) -> Findings:
        for option in ("retain_graph", "create_graph"):
            leaves = self.map.leaves(self.map.point)
            outputs = self.map.call(leaves, False)
            try:
                found = [_pull(outputs, leaves, cotangents, **{option: True}) for _ in range(times)]
            except Exception as error:
                if option == "retain_graph":
                    self.notes.append(f"A second backward is refused: {summary(error)}")
                return
            if option == "create_graph":
                detail = "The gradient changes under create_graph=True."
                yield yardstick.compare(found[0], causes.SELECTION, detail)
            elif yardstick.compare(found[0], "", "") is None:
                # A backward that draws random numbers differs without writing anything.
                cause = causes.STATE if self.random else causes.SAVED
                why = "" if self.random else ": the first changed what was saved"
                detail = f"A second backward through one graph differs{why}."
                yield yardstick.compare(found[-1], cause, detail)

    def _cotangent_layouts(self, cotangents: dict[int, Tensor], yardstick: Yardstick) -> Findings:
        map, expanded = self.map, "expanded, as after sum()"

        def pull(layout: Layout) -> tuple[Tensors, bool]:
            """Also says whether the backward wrote to a cotangent."""
            leaves = map.leaves(map.point)
            laid = {index: layout(cotangent.clone()) for index, cotangent in cotangents.items()}
            before = {index: cotangent.clone() for index, cotangent in laid.items()}
            found = gradients(map.call(leaves, False), leaves, laid)
            return found, not all(same_values(old, laid[i]) for i, old in before.items())

        layouts = _other_layouts([*cotangents.values()]) | {expanded: _expanded}
        for name, layout in layouts.items():
            # An expanded one is measured from a contiguous cotangent of the same values.
            same, writes = (
                pull(lambda c: _expanded(c).contiguous()) if name == expanded else (None, 0)
            )
            try:
                found, _ = pull(layout)
            except RuntimeError as error:
                detail = f"The backward fails when its cotangent is {name}: {summary(error)}"
                yield Finding(causes.MUTATED if writes else causes.STRIDES, detail)
            else:
                detail = f"The gradient changes when the cotangent is {name}."
                yield yardstick.compare(found, causes.STRIDES, detail, leeway=16, against=same)

    def _one_input_at_a_time(self, cotangents: dict[int, Tensor], yardstick: Yardstick) -> Findings:
        map = self.map
        for index, slot in enumerate(map.inputs):
            leaves = [
                leaf.requires_grad_(i == index) for i, leaf in enumerate(map.leaves(map.point))
            ]
            try:
                outputs = map.call(leaves, False)
            except RuntimeError:  # The function itself differentiates the other inputs.
                continue
            (found,) = _pull(outputs, [leaves[index]], cotangents)
            detail = f"The gradient changes when only {slot.name} requires one."
            results = replaced(yardstick.results, {index: found})
            yield yardstick.compare(results, causes.SELECTION, detail)

    def _call_elsewhere(self, cotangents: dict[int, Tensor] | None = None) -> None:
        with suppress(Exception):  # Outside the domain.
            leaves = self.map.leaves(self.elsewhere)
            outputs = self.map.call(leaves, False)
            if cotangents is not None:
                gradients(outputs, leaves, {index: -c for index, c in cotangents.items()})

    def _in_other_layouts(self) -> Iterator[tuple[str, list[Tensor], list[Tensor]]]:
        for name, layout in self.input_layouts.items():
            leaves = [layout(tensor.clone()).detach().requires_grad_() for tensor in self.map.point]
            try:
                outputs = self.map.call(leaves, False)
            except Exception as error:
                if not self.map.chain:
                    self.notes.append(f"Inputs that are {name} are refused: {summary(error)}")
            else:
                yield name, outputs, leaves

    def _expanded_inputs(self) -> Findings:
        map = self.map
        if self.random or map.chain:
            return
        for index in sorted({*range(len(map.point))} - map.overwritten):
            expanded = _expanded(map.point[index])
            point = replaced(map.point, {index: expanded.contiguous()})
            constant = Map(map.call, point, map.inputs, map.outputs)
            try:
                yardstick = Yardstick(constant, map.evaluate, map.outputs, self.stream)
                leaves = replaced(map.leaves(point), {index: expanded.requires_grad_()})
                outputs = map.call(leaves, False)
            except Exception:  # A constant tensor may be outside the domain, or refused.
                continue
            if all(value.isfinite().all() for value in yardstick.results):
                detail = f"The result changes when {map.inputs[index].name} is an expanded tensor."
                yield yardstick.compare(outputs, causes.STRIDES, detail, leeway=16)
