"""How far two runs of one operator may differ, if they must agree."""

import functools
from collections.abc import Callable, Sequence

from torch import Tensor

from nthgrad.check._calling.maps import ArgumentSlot, Map, Tensors, as_real, typical, wide
from nthgrad.check._calling.randomness import Stream
from nthgrad.check._calling.subject import same_values
from nthgrad.check._comparing import rounding
from nthgrad.check._comparing.accuracy import Accuracy
from nthgrad.check._comparing.difference import Sides, allow_for_rounding, rms
from nthgrad.check._reports.causes import Finding

_BOTH = 2.0  # Each of the two runs has errors of its own.
_WIDEST = 0.05  # No relative slack is wider.


def located(slot: ArgumentSlot, tensor: Tensor, flat: int) -> tuple[str, tuple[int, ...]]:
    paired = ArgumentSlot(slot.name, slot.paired or tensor.is_complex())
    return paired.element(as_real(tensor.detach()).shape, flat)


class Yardstick:
    """The results of one way of running, and how far another way may stray from them.

    The operator's own rounding decides that. So one that is merely inaccurate breaks no contract.
    """

    def __init__(
        self,
        map: Map,
        run: Callable[[Tensors], Tensors],
        slots: Sequence[ArgumentSlot],
        stream: Stream,
    ) -> None:
        self.results, self.slots, self.of_inputs = run(map.point), slots, slots is map.inputs
        self.vectors = [wide(result) for result in self.results]
        self._point, self._run, self._stream = map.point, run, stream
        self._dtype = rounding.coarsest_dtype([*map.point, *map.values])
        self._precision = rounding.precision([*map.point, *map.values])
        self._trial = functools.cache(self._rounded)

    def compare(
        self,
        results: Tensors,
        cause: str,
        detail: str,
        *,
        leeway: float = 1.0,
        against: Tensors | None = None,
    ) -> Finding | None:
        """`against` replaces the yardstick's own results, by others of about their size."""
        expected = self.results if against is None else against
        rtol = min(leeway * self._precision.slope / 2, _WIDEST)
        judged = {}
        for index, (got, wanted) in enumerate(zip(results, expected, strict=True)):
            if not same_values(got, wanted):
                atol = rtol * rms(wide(wanted).nan_to_num_(0.0, 0.0, 0.0)) + self._floors[index]
                judged[index] = Accuracy("", got, wanted, self._dtype, rtol, atol)

        def trial(turn: int) -> Sides | None:
            if not (sides := self._trial(turn)):
                return None
            above, below = (
                [b + (a - own) for a, own, b in zip(side, self.results, expected, strict=True)]
                for side in sides
            )
            return above, below

        allow_for_rounding(judged, trial, _BOTH)
        for index, each in judged.items():
            if each.excess > _BOTH:
                element = each.element(flat := int(each.error.argmax()))
                finding = self.finding(index, flat, cause, detail, element.actual)
                return finding._replace(expected=element.expected)
        return None

    def finding(self, index: int, flat: int, cause: str, detail: str, actual: float) -> Finding:
        name, place = located(self.slots[index], self.results[index], flat)
        finding = Finding(cause, detail, actual=actual, expected=float(self.vectors[index][flat]))
        if self.of_inputs:
            return finding._replace(input=name, input_index=place)
        return finding._replace(output=name, output_index=place)

    @functools.cached_property
    def _floors(self) -> list[float]:
        """A result that is all rounding error is judged by the others, and by the inputs."""
        size, unit = typical(wide(self._point[0])) or 1.0, self._precision.inner
        return [each + unit * min(size, 1 / size) for each in rounding.residues(self.results, unit)]

    def _rounded(self, _turn: int) -> Sides | None:
        above, below = rounding.nudged(self._point, self._precision.unit, self._stream)
        try:
            sides = self._run(above), self._run(below)
        except Exception:  # Outside the domain.
            return None
        shapes = [[each.shape for each in side] for side in (self.results, *sides)]
        return sides if shapes[0] == shapes[1] == shapes[2] else None
