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
    coarsest,
    is_refusal,
    refusal,
    shaped,
    summary,
    typical,
    wide,
)
from nthgrad.check._calling.randomness import Stream
from nthgrad.check._calling.subject import Subject, cast
from nthgrad.check._calling.tree import Opaque, Unmatched
from nthgrad.check._comparing.compare import Difference
from nthgrad.check._measuring.lines import bands
from nthgrad.check._reports import causes
from nthgrad.check._reports.causes import Finding
from nthgrad.check._reports.records import ChainResult, Comparison, Failure, Status

Pair = tuple[Map, Map]  # The candidate, then the reference.

_ROUNDS = 12  # Pairs of rounded inputs, tried only while mismatches remain.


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
        self.eps = coarsest(tensors).eps if tensors else 0.0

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
        differences = [
            Difference(name, mine, other, self.eps, *self.tolerances)
            for name, mine, other in zip(names, actual, expected or reference(point), strict=True)
        ]
        for round in range(3 * _ROUNDS):
            left = sum(difference.mismatches for difference in differences)
            # The last few may be where kinks cross, on a side that has not come up yet.
            if not left or (round >= _ROUNDS and left > 8):
                break
            with suppress(Exception):  # Outside the domain.
                sides = [reference(moved) for moved in self._rounded(point, round)]
                for difference, above, below in zip(differences, *sides, strict=True):
                    difference.widen(above, below)
        failures = []
        for difference in differences:
            comparison = difference.comparison(order, chain)
            self.comparisons.append(comparison)
            if comparison.mismatches:
                failures.append(difference.failure(comparison))
        self.failures += failures
        if failures:
            self._mark(order, chain, "fail", failures[0].cause)
        elif drowned := [difference.slot.name for difference in differences if difference.drowned]:
            self._mark(order, chain, "inconclusive", f"rounding alone changes all of {drowned[0]}")
        else:
            sensitivity = max(difference.sensitivity for difference in differences)
            self.results.append(ChainResult(order, chain, "pass", "", sensitivity, sensitivity))

    def _rounded(self, point: Tensors, round: int) -> tuple[list[Tensor], list[Tensor]]:
        """Return two points on opposite sides of `point`, about a rounding error away."""
        half = self.eps > 1e-5
        above, below = [], []
        for tensor in point:
            vector = wide(tensor)
            sizes = vector.abs().nan_to_num_(0.0, 0.0)
            # A small element is often added to a larger number, and rounded as that is.
            if not bands(vector):
                sizes += typical(sizes)
            sizes *= self.eps * (0.51 if half else 2.0)
            if round:
                sizes *= self.stream.signs(sizes.shape)
            above.append(shaped(vector + sizes, tensor))
            below.append(shaped(vector - sizes, tensor))
        return above, below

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
                plain = Difference("", actual[index], fresh[index], self.eps, None, None)
                if (plain.error <= 100 * plain.allowed)[wide(fresh[index]) != 0].all():
                    detail = "The buffer holds the fresh gradient, and its old content is lost."
                    self.failures[position] = dataclasses.replace(
                        failure, cause=causes.OVERWRITE, detail=detail
                    )
                    self.results[-1] = ChainResult(1, chain, "fail", causes.OVERWRITE)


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
