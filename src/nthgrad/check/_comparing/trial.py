"""A kernel's outputs and gradients on one set of inputs, against its reference in float64."""

import functools
import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad._core.private import inspection
from nthgrad._implicit.calculus import is_continuous
from nthgrad.check._arguments import REVERSE
from nthgrad.check._calling.maps import Map, Sparse, Tensors, gradients, largest, wide
from nthgrad.check._calling.randomness import Stream
from nthgrad.check._calling.subject import Function, Subject, cast
from nthgrad.check._comparing import agreement, rounding
from nthgrad.check._comparing.accuracy import Accuracy
from nthgrad.check._comparing.compare import Difference
from nthgrad.check._reports import causes
from nthgrad.check._reports.records import Comparison, Failure

_LARGER = 40  # Then exp overflows in every dtype, and a sum of squares does in float16.
_FEW = 16  # So few cotangents are kept exactly, as a loss's is.
_MOST_DRAWS, _BEYOND_DOUBT = 10, 3.0


class Side(NamedTuple):
    subject: Subject
    map: Map

    def run(
        self, point: Tensors, cotangents: Sparse | None, noise: rounding.Rounding | None = None
    ) -> list[Tensor]:
        """Return every output, and then the gradients. `cotangents` go by the outputs' places."""
        leaves = self.map.leaves(
            [cast(p, t.device, t.dtype) for p, t in zip(point, self.map.point, strict=True)]
        )
        self.map.call(leaves, False)
        outputs = [*agreement.numbers(self.subject).values()]
        results = [output.detach().clone() for output in outputs]
        if cotangents is None:
            return results
        seeds = {
            i: cast(c, outputs[i].device, outputs[i].dtype).clone() for i, c in cotangents.items()
        }
        if noise:
            seeds = {i: c if c.numel() < _FEW else noise.stored(c) for i, c in seeds.items()}
            noise.is_backward = True
        return results + gradients(outputs, leaves, seeds)


class Trial:
    """Both sides' maps stay open on `stack`."""

    def __init__(
        self, stack: ExitStack, candidate: Subject, exact: Side, order: int, rtol: float | None
    ) -> None:
        self._stack, self._order, self._rtol = stack, order, rtol or 0.0
        candidate.like = exact.subject.result
        self.exact, self.ours = exact, Side(candidate, stack.enter_context(candidate.as_map()))
        self._stream = Stream(candidate.seed)
        self.failures: list[Failure] = []
        self.comparisons: list[Comparison] = []
        self.sensitivities: dict[str, float] = {}  # By chain.
        self.noise: dict[str, float] = {}  # By the name of an output or a gradient.
        self.mismatch = agreement.mismatch(candidate, exact.subject)
        outputs = agreement.numbers(candidate)
        self._outputs = outputs = {n: t.detach() for n, t in outputs.items()}
        self._names = [
            *outputs,
            *(s.name for s in self.ours.map.derivative_slots(REVERSE)[1] if order),
        ]
        tensors = [t for t in candidate.held if is_continuous(t)] or [torch.empty(0)]
        self.dtype = max((t.dtype.to_real() for t in tensors), key=lambda d: torch.finfo(d).eps)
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
            return Side(subject, stack.enter_context(subject.as_map()))

        try:
            return in_dtype(torch.float64)
        except (RuntimeError, TypeError, AssertionError):
            return in_dtype(torch.float32)

    def compare(self, *, is_aligned: bool) -> None:
        """A cotangent that is aligned with the output makes sums grow, as random signs do not."""
        point, cotangents = self.ours.map.point, self._cotangents(is_aligned)
        actual = self.ours.run(point, cotangents)
        with inspection.watching_operations(self._count):
            exact = self.exact.run(point, cotangents)
        judged = self._judges(actual, exact)
        self._allow_for_rounding(judged, point, cotangents)
        for place, name in enumerate(self._names):
            order, chain = (0, "value") if name in self._outputs else (1, REVERSE)
            if place not in judged and actual[place].numel():
                difference = Difference(name, actual[place], exact[place], 0.0, 0.0, 0.0)
                if difference.mismatched and not self._is_a_tie(place, actual[place]):
                    self.comparisons.append(difference.comparison(order, chain))
                    self.failures.append(difference.failure(self.comparisons[-1]))
            elif place in judged:
                self._record(judged[place], order, chain, is_first=not is_aligned)

    def enlarge(self) -> None:
        """Look for overflow, with inputs so large that only gross errors count."""
        point = [tensor * _LARGER for tensor in self.ours.map.point]
        cotangents, words = self._cotangents(False), f"With inputs {_LARGER} times larger"
        try:
            exact = self.exact.run(point, cotangents)
            actual = self.ours.run(point, cotangents)
        except Exception:  # Outside the domain.
            return
        own = functools.cache(lambda: self._in_own_dtypes(point, cotangents))
        for place, (name, got, expected) in enumerate(zip(self._names, actual, exact, strict=True)):
            if not (
                is_continuous(got) and largest(wide(expected)) < torch.finfo(got.dtype).max / 8
            ):
                continue
            fault = self._gross_error(place, got, expected, point)
            if fault and not (own() and self._gross_error(place, own()[place], expected, point)):
                order, chain = (0, "value") if name in self._outputs else (1, REVERSE)
                detail = f"{words}, {name} {fault}, though the reference's is not."
                self.failures.append(Failure(order, chain, causes.OVERFLOW, detail, output=name))
                return  # What follows from it would only repeat it.

    def _gross_error(self, place: int, got: Tensor, expected: Tensor, point: Tensors) -> str:
        actual, exact = wide(got), wide(expected)
        if not exact.isfinite().all():
            return ""
        if not actual.isfinite().all():
            return "is not finite"
        error = (actual - exact).norm()
        if place >= len(self._outputs) or not error > 0.2 * exact.norm() > 0:
            return ""
        # Large inputs can amplify their own rounding, as they do in a softmax.
        noise, widened = rounding.Rounding(self.dtype, self._stream), self.exact.map.point
        for _ in range(_MOST_DRAWS):
            nearby = [noise.stored(p.to(t)) for p, t in zip(point, widened, strict=True)]
            if not error > 4 * (wide(self.exact.run(nearby, None)[place]) - exact).norm():
                return ""
        return "is far off"

    def _count(self, _name: str, run: Function, arguments: Sequence[object]) -> object:
        result = run(*arguments)
        self.work += result.numel() if isinstance(result, Tensor) else 0
        return result

    def _cotangents(self, is_aligned: bool) -> Sparse | None:
        checked = {slot.name for slot in self.ours.map.outputs}
        found = {}
        for place, (name, output) in enumerate(self._outputs.items()):
            if name in checked:
                drawn = cast(self._stream.like(output), None, self.dtype).to(output.dtype)
                is_flipped = (drawn.real * output.real < 0) & is_aligned
                found[place] = torch.where(is_flipped, -drawn, drawn) * output.isfinite()
        return found if self._order else None

    def _judges(self, actual: Tensors, exact: Tensors) -> dict[int, Accuracy]:
        sizes = {i: largest(wide(t)) for i, t in enumerate(exact) if is_continuous(t) and t.numel()}
        scale, fine = (
            max(sizes.values(), default=0.0),
            min(rounding.unit(self.dtype), rounding.SINGLE),
        )
        # A gradient that is zero throughout may be computed as a difference of large terms.
        floors = {i: fine * scale * (size < fine * scale) for i, size in sizes.items()}
        return {
            i: Accuracy(self._names[i], actual[i], exact[i], self.dtype, self._rtol, floor)
            for i, floor in floors.items()
        }

    def _allow_for_rounding(
        self, judged: dict[int, Accuracy], point: Tensors, cotangents: Sparse | None
    ) -> None:
        """Run the reference again only for as long as some tensor is in doubt."""
        doubtful = judged
        for turn in range(1 + _MOST_DRAWS):
            limit = _BEYOND_DOUBT if turn > 3 else math.inf
            doubtful = {i: each for i, each in doubtful.items() if 1 < each.excess < limit}
            if not doubtful:
                return
            results = (
                self._noisy(point, cotangents) if turn else self._in_own_dtypes(point, cotangents)
            )
            for place, each in doubtful.items() if results else ():
                (each.simulate if turn else each.admit)(results[place])

    def _noisy(self, point: Tensors, cotangents: Sparse | None) -> list[Tensor]:
        noise = rounding.Rounding(self.dtype, self._stream)
        pairs = zip(point, self.exact.map.point, strict=True)
        nudged = [noise.computed(cast(p, t.device, t.dtype)) for p, t in pairs]
        with inspection.watching_operations(noise):
            return self.exact.run(nudged, cotangents, noise)

    @functools.cached_property
    def _own(self) -> Side:
        ours = self.ours.subject
        given = (
            ours.function,
            self.exact.subject.fn,
            ours.inputs,
            ours.seed,
            ours.device,
            ours.dtype,
        )
        return Side(subject := Subject(*given), self._stack.enter_context(subject.as_map()))

    def _in_own_dtypes(self, point: Tensors, cotangents: Sparse | None) -> list[Tensor]:
        with suppress(Exception):  # Not every operator has half precision.
            return self._own.run(point, cotangents)
        return []

    def _is_a_tie(self, place: int, indices: Tensor) -> bool:
        """Whether an integer result is what rounding makes of the reference's."""
        own = self._in_own_dtypes(self.ours.map.point, None)
        return bool(own) and torch.equal(own[place].to(indices), indices)

    def _record(self, accuracy: Accuracy, order: int, chain: str, is_first: bool) -> None:
        name, difference = accuracy.name, accuracy.difference
        if any(failure.output == name for failure in self.failures):
            return
        self.noise.setdefault(name, accuracy.noise)
        if accuracy.excess > 1:
            explanation = accuracy.explain()
            self.comparisons = [each for each in self.comparisons if each.name != name]
            self.comparisons.append(difference.comparison(order, chain))
            self.failures.append(difference.failure(self.comparisons[-1], *explanation))
        elif is_first:
            accuracy.settle()
            self.comparisons.append(difference.comparison(order, chain))
            self.sensitivities[chain] = max(self.sensitivities.get(chain, 0), accuracy.sensitivity)
