"""The walk that `parity` takes over outputs, chains of modes and gradient buffers."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nthgrad._implicit.calculus import is_continuous
from nthgrad.check import _arguments
from nthgrad.check._arguments import REVERSE, Chain, chain_name
from nthgrad.check._calling.maps import (
    Map,
    Tensors,
    is_refusal,
    largest,
    refusal,
    summary,
    typical,
    wide,
)
from nthgrad.check._calling.randomness import Stream
from nthgrad.check._calling.subject import Subject, cast
from nthgrad.check._calling.tree import Opaque, Unmatched
from nthgrad.check._comparing import rounding
from nthgrad.check._comparing.accuracy import Accuracy, judge
from nthgrad.check._comparing.difference import Difference, Sides, allow_for_rounding
from nthgrad.check._comparing.explain import explain
from nthgrad.check._reports import causes
from nthgrad.check._reports.causes import Finding
from nthgrad.check._reports.records import ChainResult, Comparison, Failure, Status

Pair = tuple[Map, Map]  # The candidate, then the reference.

_VISIBLE = 1e-3  # A smaller error, in a derivative that is all rounding, is that of a zero.


class Agreement:
    def __init__(
        self,
        subjects: Sequence[Subject],
        roots: Pair,
        seed: int,
        rtol: float | None,
        atol: float | None,
    ) -> None:
        self.subjects, self.roots, self.stream = subjects, roots, Stream(seed)
        self.tolerances = rtol, atol
        self.results: list[ChainResult] = []
        self.failures: list[Failure] = []
        self.comparisons: list[Comparison] = []
        self.notes: list[str] = []
        tensors = [tensor for map in roots for tensor in (*map.point, *map.values)]
        self.dtype, self.precision = rounding.coarsest_dtype(tensors), rounding.precision(tensors)

    def compare(
        self,
        order: int,
        modes: Sequence[str],
        required: set[Chain],
        accumulate: Callable[..., object] | None,
    ) -> None:
        if not self._compare_outputs() or not order:
            return
        if not all(map.point and map.outputs for map in self.roots):
            self.notes.append("There is nothing to differentiate.")
            return
        shapes = [[tensor.shape for tensor in map.point] for map in self.roots]
        if shapes[0] != shapes[1]:
            self._mark(1, "derivatives", "inconclusive", "the two have different parameters")
            return
        maps: dict[Chain, Pair] = {(): self.roots}
        for chain in _arguments.chains(modes, order):
            if chain[:-1] not in maps:
                below = next(r for r in self.results if r.chain == chain_name(chain[:-1]))
                self._mark(len(chain), chain_name(chain), below.status, f"needs {below.chain}")
            elif derived := self._compare_chain(maps[chain[:-1]], chain):
                maps[chain] = derived
        for chain, result in zip(_arguments.chains(modes, order), self.results[1:], strict=True):
            if chain in required and result.status in ("unsupported", "skipped"):
                self.results[self.results.index(result)] = ChainResult(
                    result.order, result.chain, "fail", causes.REQUIRED
                )
                self.failures.append(
                    Failure(result.order, result.chain, causes.REQUIRED, result.detail)
                )
        if (REVERSE,) in maps:
            self._compare_accumulation(accumulate)

    def passes(self, chain: str) -> bool:
        return any(row.chain == chain and row.status == "pass" for row in self.results)

    def overturn(self, failures: Iterable[Failure]) -> None:
        """Take in faults that other checks have found in chains that passed here."""
        for failure in failures:
            self.failures.append(failure)
            row = ChainResult(failure.order, failure.chain, "fail", failure.cause)
            self.results = [row if old.chain == row.chain else old for old in self.results]

    def _mark(self, order: int, chain: str, status: Status, detail: str = "") -> None:
        self.results.append(ChainResult(order, chain, status, detail))

    def _fail(self, order: int, chain: str, finding: Finding) -> None:
        self.failures.append(Failure(order, chain, *finding))
        self._mark(order, chain, "fail", finding.cause)

    def _compare_outputs(self) -> bool:
        """Returns whether the outputs correspond, so that derivatives can be compared."""
        if detail := mismatch(*self.subjects):
            self._fail(0, "value", Finding(causes.STRUCTURE, detail))
            return False
        names = [*numbers(self.subjects[1])]
        if not names:
            self.notes.append("Neither returns a number to compare.")
            return False

        def run(map: Map, subject: Subject, point: Tensors) -> list[Tensor]:
            map.evaluate(point)
            return [leaf.detach().clone() for leaf in numbers(subject).values()]

        mine, other = self.roots
        actual = run(mine, self.subjects[0], mine.point)
        self._judge(
            0, "value", names, actual, lambda p: run(other, self.subjects[1], p), other.point
        )
        return True

    def _compare_chain(self, parents: Pair, chain: Chain) -> Pair | None:
        mode, order, name = chain[-1], len(chain), chain_name(chain)
        count = len(parents[0].point)

        def run(parent: Map, point: Tensors) -> list[Tensor]:
            apply = parent.pull if mode == REVERSE else parent.push
            return apply(point[:count], dict(enumerate(point[count:])))

        side = 0
        try:
            sources = []
            for side in (0, 1):
                sources.append(parents[side].values if mode == REVERSE else parents[side].point)
            seeds = self._shared_random(*sources)
            points = [[*parent.point, *s] for parent, s in zip(parents, seeds, strict=True)]
            results = []
            for side in (0, 1):
                results.append(run(parents[side], points[side]))
        except Exception as error:
            if side:
                self._mark(order, name, "skipped", f"not in the reference: {summary(error)}")
            elif is_refusal(error, chain):
                self._mark(order, name, "unsupported", refusal(error))
            else:
                self._fail(order, name, Finding(causes.RAISES, summary(error)))
            return None
        mine, other = (parent.derivative(mode, s) for parent, s in zip(parents, seeds, strict=True))
        names = [slot.name for slot in mine.outputs]
        self._judge(
            order, name, names, results[0], lambda p: run(parents[1], p), points[1], results[1]
        )
        return mine, other

    def _shared_random(self, ours: Tensors, theirs: Tensors) -> tuple[list[Tensor], list[Tensor]]:
        """Draw tensors like these, with values that both dtypes hold exactly."""
        drawn = [
            cast(self.stream.like(mine).cpu(), None, other.dtype)
            for mine, other in zip(ours, theirs, strict=True)
        ]
        first, second = (
            [
                cast(values, like.device, like.dtype)
                for values, like in zip(drawn, side, strict=True)
            ]
            for side in (ours, theirs)
        )
        return first, second

    def _judge(
        self,
        order: int,
        chain: str,
        names: Sequence[str],
        actual: Tensors,
        reference: Callable[[Tensors], Tensors],
        point: Tensors,
        expected: Tensors | None = None,
    ) -> None:
        results = zip(names, actual, expected or reference(point), strict=True)
        judged = {place: self._difference(*each) for place, each in enumerate(results)}

        def trial(_turn: int) -> Sides | None:
            with suppress(Exception):  # Outside the domain.
                above, below = map(reference, rounding.nudged(point, unit, self.stream))
                if all(
                    a.shape == b.shape == c.shape
                    for a, b, c in zip(actual, above, below, strict=True)
                ):
                    return above, below
            return None

        unit, before = self.precision.unit, len(self.failures)
        allow_for_rounding(judged, trial)
        for difference in judged.values():
            if difference.excess > 1:
                row, failure = explain(difference, order, chain)
                self.failures.append(failure)
            else:
                row = difference.comparison(order, chain)
            self.comparisons.append(row)
        if failures := self.failures[before:]:
            self._mark(order, chain, "fail", failures[0].cause)
        elif drowned := [each.slot.name for each in judged.values() if _is_drowned(each)]:
            self._mark(order, chain, "inconclusive", f"rounding alone changes all of {drowned[0]}")
        else:
            sensitivity = max(difference.sensitivity for difference in judged.values())
            self.results.append(ChainResult(order, chain, "pass", "", sensitivity, sensitivity))

    def _difference(self, name: str, actual: Tensor, expected: Tensor) -> Difference:
        rtol, atol = self.tolerances
        if rtol is not None or atol is not None:
            return Difference(name, actual, expected, rtol or 0.0, atol or 0.0, is_strict=True)
        rtol, info = self.precision.agreement, torch.finfo(self.dtype)
        atol = rtol * (typical(wide(expected)) + info.tiny)
        return judge(name, actual, expected, self.dtype, rtol, atol, is_strict=True)

    def _compare_accumulation(self, accumulate: Callable[..., object] | None) -> None:
        """A gradient added into a buffer must equal the old content plus a fresh gradient."""
        map, subject = self.roots[0], self.subjects[0]
        if map.pinned:
            return
        cotangents = [self.stream.like(value) for value in map.values]
        fresh = map.pull(map.point, dict(enumerate(cotangents)))
        old = [self.stream.like(g) * (typical(wide(g)) or 1.0) for g in fresh]
        count = len(map.point)

        def expected(point: Tensors) -> list[Tensor]:
            found = map.pull(point[:count], dict(enumerate(point[count:])))
            return [content + gradient for content, gradient in zip(old, found, strict=True)]

        def into_grad() -> list[Tensor]:
            leaves = map.leaves(map.point)
            for leaf, content in zip(leaves, old, strict=True):
                leaf.grad = content.clone()
            pairs = zip(map.call(leaves, False), cotangents, strict=True)
            if live := [(output, seed.clone()) for output, seed in pairs if output.requires_grad]:
                roots, seeds = zip(*live, strict=True)
                torch.autograd.backward(roots, seeds, inputs=leaves)
            return [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]

        def into_buffers() -> list[Tensor]:
            assert accumulate is not None
            buffers = [content.clone() for content in old]
            arguments, keywords = subject.bind([tensor.clone() for tensor in map.point])
            accumulate(*(seed.clone() for seed in cotangents), *arguments, *buffers, **keywords)
            return buffers

        ways = {"added into .grad": into_grad}
        if accumulate is not None:
            ways["added into buffers"] = into_buffers
        names = [slot.name for slot in map.derivative_slots(REVERSE)[1]]
        for chain, run in ways.items():
            actual, before = run(), len(self.failures)
            self._judge(1, chain, names, actual, expected, [*map.point, *cotangents])
            for position, failure in enumerate(self.failures[before:], before):
                index = names.index(
                    (failure.output or "").removesuffix(".real").removesuffix(".imag")
                )
                touched = actual[index].where(fresh[index] != 0, 0)
                if Difference("", touched, fresh[index], self.precision.slope).excess <= 1:
                    detail = "The buffer holds the fresh gradient, and its old content is lost."
                    self.failures[position] = dataclasses.replace(
                        failure, cause=causes.OVERWRITE, detail=detail
                    )
                    self.results[-1] = ChainResult(1, chain, "fail", causes.OVERWRITE)


def _is_drowned(difference: Difference) -> bool:
    """Whether rounding alone changes the reference about as much as its own size."""
    if not isinstance(difference, Accuracy) or largest(difference.error) <= _VISIBLE:
        return False
    return bool((difference.allowed - difference.slack > difference.expected.abs()).all())


def numbers(subject: Subject) -> dict[str, Tensor]:
    """Return the latest result's tensors that have elements, with other numbers as tensors too."""
    leaves = {name: _as_tensor(leaf) for name, leaf in subject.results}
    return {name: t for name, t in leaves.items() if isinstance(t, Tensor) and t.numel()}


def mismatch(candidate: Subject, reference: Subject) -> str:
    """Say how the two latest results differ in form, if they do."""
    for name, leaf in candidate.results:
        if isinstance(leaf, Unmatched):
            return (
                f"The candidate's {name} has the keys {leaf.keys}, and the reference's has others."
            )
    got, expected = (
        ", ".join(_describe(_as_tensor(leaf)) for _, leaf in side.results) or "nothing"
        for side in (candidate, reference)
    )
    return "" if got == expected else f"The candidate returns {got}, and the reference {expected}."


def _as_tensor(leaf: Any) -> Any:
    is_numeric = isinstance(leaf, (bool, int, float, complex, np.generic, np.ndarray))
    return (
        torch.from_numpy(array)
        if is_numeric and (array := np.array(leaf)).dtype.kind in "biufc"
        else leaf
    )


def _describe(leaf: Any) -> str:
    if not isinstance(leaf, Tensor):
        return (
            leaf.kind
            if isinstance(leaf, Opaque)
            else repr(leaf)
            if isinstance(leaf, str | bytes | None)
            else type(leaf).__name__
        )
    kind = "complex" if leaf.is_complex() else "real" if is_continuous(leaf) else "integer"
    return f"{kind} {tuple(leaf.shape)}"
