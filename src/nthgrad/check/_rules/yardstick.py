"""How far two runs of one operator may differ, if they must agree."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress

from torch import Tensor

from nthgrad.check._calling.maps import (
    Map,
    Slot,
    Tensors,
    as_real,
    coarsest,
    largest,
    typical,
    wide,
)
from nthgrad.check._calling.randomness import Stream
from nthgrad.check._measuring.lines import jittered
from nthgrad.check._reports.causes import Finding


def located(slot: Slot, tensor: Tensor, flat: int) -> tuple[str, tuple[int, ...]]:
    paired = Slot(slot.name, slot.paired or tensor.is_complex())
    return paired.element(as_real(tensor.detach()).shape, flat)


class Yardstick:
    """The results of one way of running, and how far another way may stray from them."""

    def __init__(
        self,
        map: Map,
        run: Callable[[Tensors], Tensors],
        slots: Sequence[Slot],
        stream: Stream,
        noise: Sequence[float] | None = None,
    ) -> None:
        """`noise` has each result's typical rounding error, if a reference has shown it."""
        self.results, self.slots, self.of_inputs = run(map.point), slots, slots is map.inputs
        self.vectors = [wide(result) for result in self.results]
        self._eps = eps = coarsest([*map.point, *map.values]).eps
        # Limits on the largest difference, and on their root mean square.
        self._limits = [math.inf] * len(self.vectors)
        self._means = [8 * each for each in noise or self._limits]
        if noise:
            return
        changes: list[list[Tensor]] = [[] for _ in self.vectors]
        for _ in range(2):
            with suppress(Exception):  # Outside the domain.
                for index, other in enumerate(run(jittered(map.point, stream, 4 * eps))):
                    changes[index].append(wide(other) - self.vectors[index])
        # A result that is all rounding error is judged by the others, and by the inputs.
        size = typical(wide(map.point[0])) or 1.0
        floor, greatest = (
            4 * eps * min(size, 1 / size),
            max(largest(vector) for vector in self.vectors),
        )
        for index, own in enumerate(changes):
            self._limits[index] = max(eps**0.4, 16 * eps) * largest(self.vectors[index])
            self._limits[index] += 8 * sum(largest(c) for c in own) + 64 * eps * greatest + floor
            if eps > 1e-5:  # That limit is then about as large as the results.
                shared = 2 * eps * max(_rms(vector) for vector in self.vectors)
                self._means[index] = sum(_rms(change) for change in own) + shared + floor

    def compare(
        self,
        results: Tensors,
        cause: str,
        detail: str,
        *,
        slack: float = 1.0,
        against: Tensors | None = None,
    ) -> Finding | None:
        """`against` replaces the yardstick's own results, by others of about their size."""
        for index, result in enumerate(results):
            actual = wide(result)
            expected = self.vectors[index] if against is None else wide(against[index])
            errors = (actual - expected).abs_().nan_to_num_(math.inf, math.inf)
            error, flat = errors.masked_fill_(~expected.isfinite(), 0.0).max(0)
            mean = min(slack, 2) * self._means[index] + max(4 * self._eps, 1e-4) * _rms(expected)
            if error == math.inf or error > slack * self._limits[index] or _rms(errors) > mean:
                finding = self.finding(index, int(flat), cause, detail, float(actual[flat]))
                return finding._replace(expected=float(expected[flat]))
        return None

    def finding(self, index: int, flat: int, cause: str, detail: str, actual: float) -> Finding:
        name, place = located(self.slots[index], self.results[index], flat)
        finding = Finding(cause, detail, actual=actual, expected=float(self.vectors[index][flat]))
        if self.of_inputs:
            return finding._replace(input=name, input_index=place)
        return finding._replace(output=name, output_index=place)


def _rms(vector: Tensor) -> float:
    return float(vector.nan_to_num(0.0, 0.0, 0.0).norm()) / math.sqrt(max(1, len(vector)))
