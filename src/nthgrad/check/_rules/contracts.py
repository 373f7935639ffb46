"""What any operator owes its caller, checked without differences.

Each contract runs the operator in two ways that must agree. They may differ by as much as a
rounding error in the inputs would make them.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.private import inspection
from nthgrad.check._arguments import REVERSE
from nthgrad.check._calling.maps import (
    Map,
    Slot,
    Tensors,
    as_real,
    coarsest,
    gradients,
    largest,
    replaced,
    summary,
    typical,
    wide,
)
from nthgrad.check._calling.randomness import Stream
from nthgrad.check._measuring.lines import jittered
from nthgrad.check._reports import causes
from nthgrad.check._reports.causes import Finding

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


def _located(slot: Slot, tensor: Tensor, flat: int) -> tuple[str, tuple[int, ...]]:
    paired = Slot(slot.name, slot.paired or tensor.is_complex())
    return paired.element(as_real(tensor.detach()).shape, flat)


class _Yardstick:
    """The results of one way of running, and how far another way may stray from them."""

    def __init__(
        self, map: Map, run: Callable[[Tensors], Tensors], slots: Sequence[Slot], stream: Stream
    ) -> None:
        self.results, self.slots, self.of_inputs = run(map.point), slots, slots is map.inputs
        self.vectors = [wide(result) for result in self.results]
        eps = coarsest([*map.point, *map.values]).eps
        self._limits = [max(eps**0.4, 16 * eps) * largest(vector) for vector in self.vectors]
        for _ in range(2):
            with suppress(Exception):  # Outside the domain.
                for index, other in enumerate(run(jittered(map.point, stream, 4 * eps))):
                    self._limits[index] += 8 * largest(wide(other) - self.vectors[index])
        # A result that is all rounding error is judged by the others, and by the inputs.
        shared = 64 * eps * max(largest(vector) for vector in self.vectors)
        size = typical(wide(map.point[0])) or 1.0
        shared += 4 * eps * min(size, 1 / size)
        self._limits = [limit + shared for limit in self._limits]

    def compare(
        self, results: Tensors, cause: str, detail: str, *, slack: float = 1.0
    ) -> Finding | None:
        for index, result in enumerate(results):
            actual, expected = wide(result), self.vectors[index]
            errors = (actual - expected).abs_().nan_to_num_(math.inf, math.inf)
            error, flat = errors.masked_fill_(~expected.isfinite(), 0.0).max(0)
            if error > slack * self._limits[index]:
                return self.finding(index, int(flat), cause, detail, float(actual[flat]))
        return None

    def finding(self, index: int, flat: int, cause: str, detail: str, actual: float) -> Finding:
        name, place = _located(self.slots[index], self.results[index], flat)
        finding = Finding(cause, detail, actual=actual, expected=float(self.vectors[index][flat]))
        if self.of_inputs:
            return finding._replace(input=name, input_index=place)
        return finding._replace(output=name, output_index=place)


def _mutation(slots: Sequence[Slot], before: Tensors, after: Tensors, by: str) -> Finding | None:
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
                    *_located(slot, old, flat),
                    actual=float(actual[flat]),
                    expected=float(expected[flat]),
                )
    return None


def _uninitialised(run: Callable[[], Tensors], yardstick: _Yardstick) -> Finding | None:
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


def _drift(run: Callable[[], Tensors], yardstick: _Yardstick) -> Finding | None:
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


class Contracts:
    def __init__(self, map: Map, stream: Stream, notes: list[str], *, random: bool) -> None:
        self.map, self.stream, self.notes, self.random = map, stream, notes, random
        # Random numbers are laid down in the order of memory, so another layout gets others.
        self.input_layouts = {} if random else _other_layouts(map.point)
        self.elsewhere = jittered(map.point, stream, 0.2)

    def of_values(self) -> Findings:
        map = self.map
        leaves = map.leaves(map.point)
        map.call(leaves, False)
        yield _mutation(map.inputs, map.point, leaves, "forward")
        yardstick = _Yardstick(map, map.evaluate, map.outputs, self.stream)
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

    def of_mode(self, mode: str) -> Findings:
        map = self.map
        reverse = mode == REVERSE
        sources, slots = (map.values, map.inputs) if reverse else (map.point, map.outputs)
        apply = map.pull if reverse else map.push
        seeds = {index: self.stream.like(source) for index, source in enumerate(sources)}
        yardstick = _Yardstick(map, lambda point: apply(point, seeds), slots, self.stream)
        yield _uninitialised(lambda: apply(map.point, seeds), yardstick)
        yield _drift(lambda: apply(map.point, seeds), yardstick)
        if reverse:
            yield from self._of_backward(seeds, yardstick)
        # Clipping and dropping signs show under a large negative factor.
        factor = -2.0 if coarsest(sources).eps > 1e-5 else -256.0
        scaled = apply(map.point, {index: factor * seed for index, seed in seeds.items()})
        if all(result.isfinite().all() for result in scaled):
            kind = "cotangent" if reverse else "tangent"
            detail = f"Multiplying the {kind} by {factor:g} does not multiply the result by it."
            results = [result / factor for result in scaled]
            yield yardstick.compare(results, causes.NONLINEAR, detail, slack=4)

    def _of_backward(self, cotangents: dict[int, Tensor], yardstick: _Yardstick) -> Findings:
        map = self.map
        leaves = map.leaves(map.point)
        outputs = map.call(leaves, False)
        kept = [output.detach().clone() for output in outputs]
        copies = {index: cotangent.clone() for index, cotangent in cotangents.items()}
        gradients(outputs, leaves, copies)
        seeded, _ = map.derivative_slots(REVERSE)
        yield _mutation(seeded, [*cotangents.values()], [*copies.values()], "backward")
        yield _mutation(map.inputs, map.point, leaves, "backward")
        yield _mutation(map.outputs, kept, [output.detach() for output in outputs], "backward")
        yield from self._repeated_backward(cotangents, yardstick)
        yield from self._cotangent_layouts(cotangents, yardstick)
        if map.pinned:
            return
        leaves = map.leaves(map.point)
        outputs = map.call(leaves, False)
        self._call_elsewhere()
        found = gradients(outputs, leaves, cotangents)
        detail = "The gradient changes when another call comes between forward and backward."
        yield yardstick.compare(found, causes.STATE, detail)
        self._call_elsewhere(cotangents)
        yield yardstick.compare(found, causes.STATE, "A later backward overwrites this gradient.")
        for name, outputs, leaves in self._in_other_layouts():
            detail = f"The gradient changes when the inputs are {name} in memory."
            yield yardstick.compare(gradients(outputs, leaves, cotangents), causes.STRIDES, detail)
        if not map.chain and len(map.point) > 1:
            yield from self._one_input_at_a_time(cotangents, yardstick)

    def _repeated_backward(self, cotangents: dict[int, Tensor], yardstick: _Yardstick) -> Findings:
        for option, cause, detail in (
            ("retain_graph", causes.STATE, "A second backward through one graph differs."),
            ("create_graph", causes.SELECTION, "The gradient changes under create_graph=True."),
        ):
            leaves = self.map.leaves(self.map.point)
            outputs = self.map.call(leaves, False)
            try:
                for _ in range(2):
                    found = gradients(outputs, leaves, cotangents, **{option: True})
            except Exception as error:
                if option == "retain_graph":
                    self.notes.append(f"A second backward is refused: {summary(error)}")
                return
            yield yardstick.compare(found, cause, detail)

    def _cotangent_layouts(self, cotangents: dict[int, Tensor], yardstick: _Yardstick) -> Findings:
        map = self.map

        def pull(layout: Layout) -> Tensors:
            leaves = map.leaves(map.point)
            laid = {index: layout(cotangent) for index, cotangent in cotangents.items()}
            return gradients(map.call(leaves, False), leaves, laid)

        def pull_expanded() -> Tensors:
            # Measured from a contiguous cotangent of the same values.
            parts = pull(_expanded), pull(lambda c: _expanded(c).contiguous()), yardstick.results
            return [a - b + c for a, b, c in zip(*parts, strict=True)]

        layouts = _other_layouts([*cotangents.values()])
        runs: dict[str, Callable[[], Tensors]] = {
            name: partial(pull, layout) for name, layout in layouts.items()
        }
        for name, run in {**runs, "expanded, as after sum()": pull_expanded}.items():
            try:
                found = run()
            except RuntimeError as error:
                detail = f"The backward fails when its cotangent is {name}: {summary(error)}"
                yield Finding(causes.STRIDES, detail)
            else:
                detail = f"The gradient changes when the cotangent is {name}."
                yield yardstick.compare(found, causes.STRIDES, detail, slack=16)

    def _one_input_at_a_time(
        self, cotangents: dict[int, Tensor], yardstick: _Yardstick
    ) -> Findings:
        map = self.map
        for index, slot in enumerate(map.inputs):
            leaves = [
                leaf.requires_grad_(i == index) for i, leaf in enumerate(map.leaves(map.point))
            ]
            try:
                outputs = map.call(leaves, False)
            except RuntimeError:  # The function itself differentiates the other inputs.
                continue
            (found,) = gradients(outputs, [leaves[index]], cotangents)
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
        for index in range(len(map.point)):
            expanded = _expanded(map.point[index])
            point = replaced(map.point, {index: expanded.contiguous()})
            constant = Map(map.call, point, map.inputs, map.outputs)
            try:
                yardstick = _Yardstick(constant, map.evaluate, map.outputs, self.stream)
                leaves = replaced(map.leaves(point), {index: expanded.requires_grad_()})
                outputs = map.call(leaves, False)
            except Exception:  # A constant tensor may be outside the domain, or refused.
                continue
            if all(value.isfinite().all() for value in yardstick.results):
                detail = f"The result changes when {map.inputs[index].name} is an expanded tensor."
                yield yardstick.compare(outputs, causes.STRIDES, detail, slack=16)
