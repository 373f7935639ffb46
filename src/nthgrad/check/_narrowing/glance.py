"""A quick look at a map's derivatives, with all its inputs moving along one line."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Literal

from nthgrad.check._arguments import REVERSE, Chain
from nthgrad.check._calling.maps import Map, is_refusal, typical, wide
from nthgrad.check._calling.randomness import Stream
from nthgrad.check._measuring.condensing import condensed
from nthgrad.check._measuring.lines import Line
from nthgrad.check._measuring.screen import Measured, measure, sum_threshold, weighted_error

Look = Literal["right", "wrong", "blurred"]

_SHARP = 0.01  # A larger error, relative to the slope, may hide one part's fault.


def looks(root: Map, chains: Iterable[Chain], rtol: float | None) -> Iterator[tuple[Chain, Look]]:
    """Yield how each chain that is offered looks. Each takes some 20 calls, and none is proof."""
    stream = Stream(0)
    whole = condensed(root, [i for i in range(len(root.point)) if i not in root.pinned], stream)

    @functools.cache
    def map_of(chain: Chain) -> Map:
        if not chain:
            return whole
        below = map_of(chain[:-1])
        sources = below.values if chain[-1] == REVERSE else below.point
        return below.derivative(chain[-1], [stream.like(s) * s.isfinite() for s in sources])

    @functools.cache
    def measured(chain: Chain) -> list[tuple[Line, list[Measured]]]:
        map, lines = map_of(chain), []
        for input in range(len(whole.point)):
            direction = stream.signed([map.point[input].numel()])
            lines.append(Line(map, map.point, map.values, input, direction))
        return [(line, measure(line, line.short_ladder)) for line in lines]

    ended: set[Chain] = set()
    for chain in chains:
        if any(chain[:length] in ended for length in range(len(chain))):
            continue
        try:
            lines = measured(chain[:-1])
            is_wrong = any(_looks_wrong(*each, chain[-1], rtol, stream) for each in lines)
        except Exception as error:
            ended.add(chain)
            if not is_refusal(error, chain):
                yield chain, "wrong"
            continue
        if is_wrong:
            ended.add(chain)
            yield chain, "wrong"
        else:
            entries = (entry for _, each in lines for entry in each)
            is_blurred = any(typical(e.noise) > _SHARP * typical(e.slope) for e in entries)
            yield chain, "blurred" if is_blurred else "right"


def _looks_wrong(
    line: Line, measured: list[Measured], mode: str, rtol: float | None, stream: Stream
) -> bool:
    allowed = [entry.allowed(line.precision.slope if rtol is None else rtol) for entry in measured]
    is_finite = all(wide(value).isfinite().all() for value in line.values)
    if mode != REVERSE:
        triples = zip(line.tangents(), measured, allowed, strict=True)
        return any(
            ((tangent - entry.slope).abs() > limit).any() or (is_finite and tangent.isnan().any())
            for tangent, entry, limit in triples
        )
    weights = {i: stream.signs(limit.shape) / limit for i, limit in enumerate(allowed)}
    ones = {i: weight.sign() for i, weight in weights.items()}
    if is_finite and not math.isfinite(line.claimed(mode, ones)):
        return True
    return any(
        weighted_error(line, mode, {i: weights[i]}, measured) > sum_threshold(entry, allowed[i])
        for i, entry in enumerate(measured)
    )
