"""Cutting the pieces around features that are too narrow for the scan."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from nthgrad._solvers.vectors import OUTSIDE_DOMAIN
from nthgrad._switches.crossings import Array, uneven
from nthgrad.integrate._features.arguments import Table
from nthgrad.integrate._features.found import NONE, Features, on_host
from nthgrad.integrate._features.interludes import interludes
from nthgrad.integrate._features.poles import poles_at
from nthgrad.integrate._features.search import Search
from nthgrad.integrate._quadrature.integrand import Domain, Integrand, Located, decades
from nthgrad.integrate._quadrature.scan import between, overlaid

_POINTS, _FEWEST = 24, 6  # On either half of the range, and of each of many parts.
_REACH = 0.6  # Each side looks past the middle, so that a feature there lies within its line.
_CROSSINGS = 128  # Of switches that are too many to be cuts, so many stand for the rest.
# Places in a feature's widths, and the weights that give its height above a parabola.
_BESIDE, _ABOVE = np.array([[-8, -3, 0, 2], [0.12, -0.64, 1, -0.48]])
_PASSED = 64  # A piece that is so many times a feature's width may have no node on it.
_BRIEF = 8  # An interlude that is so many times shorter than the next may have none either.


def narrow_features(integrand: Integrand) -> Features:
    """Each side is a line, and a place is a distance from its end."""
    if (arguments := integrand.arguments) is None:
        return NONE
    domain, table = integrand.domain, Table(has_switches=integrand.lacks_cuts)
    epsilon, samples = torch.finfo(domain.ends.dtype).eps, list[Features]()

    def read(side: Array, distance: Array) -> Tensor:
        return rows(_located(domain, side, distance).x)

    def rows(x: Tensor) -> Tensor:
        """A point at which fcn itself raises, as `math.exp` does far out, has a row of NaN."""
        try:
            return arguments(table, x)
        except OUTSIDE_DOMAIN:
            if len(x) > 1:
                return table.joined([*map(rows, x.chunk(2))])
            try:
                integrand.function(x)
            except OUTSIDE_DOMAIN:
                return x.new_zeros(*x.shape, 0)
            raise

    def visit(sides: Array, distances: Array, u: Tensor) -> None:
        for side, x, own in zip(sides, distances, u, strict=True):
            along = partial(read_side, side)
            found = interludes(table, along, x, own, _CROSSINGS, 4 * epsilon * x[-1])
            # Nodes fall on the longer ones, which then show in the error.
            widths = np.pad(found.width, 1)
            found = found.at(_BRIEF * found.width < np.maximum(widths[2:], widths[:-2]))
            many = found.stands_for.clip(1)
            samples.append(found._replace(line=found.line + side, stands_for=many))

    def values(side: Array, distance: Array) -> Array:
        groups = np.array_split(np.arange(len(side)), -(-len(side) // at_once))
        found = (integrand.function(_located(domain, side[n], distance[n]).x) for n in groups)
        return np.concatenate([on_host(f.flatten(1)) for f in found])

    def read_side(side: int, distance: Array) -> Tensor:
        return read(np.full(len(distance), side), distance)

    middle = _REACH * uneven(max(_FEWEST, _POINTS // domain.parts), 0.3)[1:]
    at_once = min(integrand.points_at_once, 4096 if integrand.is_cheap else 128)
    search = Search(table, read, at_once, epsilon, visit)
    # An infinite range has no unit of length, so it gets points in every decade.
    powers = np.arange(decades(domain.ends), 0, -0.5 if domain.is_unbounded else -2.5)
    found = search.run(np.tile(np.union1d(10.0**-powers, middle), (2 * domain.parts, 1)))
    zeros = search.zeros(_CROSSINGS, integrand.tensors)
    poles = poles_at(zeros, values, np.array([10.0 ** -powers[0], _REACH]))
    return Features.joined([found, poles, *samples])


def cut_around(pieces: Tensor, features: Features) -> Tensor:
    """Return pieces that shrink towards each feature, or the same tensor if they resolve all."""
    features, lengths = _passed_over(pieces, features.at(~features.is_sample))
    added = []
    for side in np.unique(features.line).tolist():
        is_own = features.line == side
        cuts = np.unique(features.at(is_own).ladders(lengths[is_own])[0])
        if len(cuts := cuts[(cuts > 0) & (cuts < 0.5)]):
            added.append(between(pieces, side, [0, *cuts.tolist()]))
    return overlaid(pieces, torch.cat(added)) if added else pieces


def overlooked(integrand: Integrand, pieces: Tensor, features: Features) -> Tensor:
    """Return the area of all that the unresolved samples stand for, `(batch, size)`."""
    samples, _ = _passed_over(pieces, features.at(features.is_sample))
    total, at_once = pieces.new_zeros(()), max(1, integrand.points_at_once // len(_BESIDE))
    for start in range(0, len(samples.line), at_once):
        side, place, width, _, many = samples.at(slice(start, start + at_once))
        around = (place + width.clip(max=place / 9) * _BESIDE[:, None]).ravel()
        f = integrand.on_unit_interval(
            _located(integrand.domain, np.tile(side, len(_BESIDE)), around)
        )
        height = torch.tensordot(f.new_tensor(_ABOVE), f.unflatten(0, (len(_BESIDE), -1)), 1)
        total = total + torch.tensordot(f.new_tensor(width * many), height.abs().nan_to_num(0), 1)
    return total


def _passed_over(pieces: Tensor, features: Features) -> tuple[Features, Array]:
    """Return the features whose pieces are too long for them, and those lengths."""
    lengths = np.zeros(len(features.line))
    table = pieces.cpu().double().numpy() if len(lengths) else lengths
    for side in np.unique(features.line).tolist():
        centre, half = table[table[:, 0] == side, 1:].T
        ends, is_own = np.append(0, np.sort(centre + half)), features.line == side
        lengths[is_own] = np.diff(ends)[ends[1:-1].searchsorted(features.place[is_own])]
    is_passed = lengths > _PASSED * features.width
    return features.at(is_passed), lengths[is_passed]


def _located(domain: Domain, side: Array, distance: Array) -> Located:
    sides = torch.from_numpy(side).to(domain.ends.device)
    return domain.locate(sides, domain.ends.new_tensor(distance[:, None]))
