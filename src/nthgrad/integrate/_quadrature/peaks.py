"""Cutting the pieces around features that are too narrow for the scan."""

import numpy as np
import torch
from torch import Tensor

from nthgrad._solvers.vectors import OUTSIDE_DOMAIN
from nthgrad._switches.crossings import Array
from nthgrad.integrate._features.arguments import Table
from nthgrad.integrate._features.search import NONE, Features, Search
from nthgrad.integrate._quadrature.integrand import Domain, Integrand, Located, decades
from nthgrad.integrate._quadrature.scan import between, overlaid

_POINTS, _FEWEST = 24, 6  # On either half of the range, and of each of many parts.
_REACH = 0.6  # Each side looks past the middle, so that a feature there lies within its line.
_PASSED = 64  # A piece that is so many times a feature's width may have no node on it.


def narrow_features(integrand: Integrand) -> Features:
    """Each side is a line, and a place is a distance from its end."""
    if (arguments := integrand.arguments) is None:
        return NONE
    domain, table = integrand.domain, Table(has_kinks=False)  # Those are cuts.

    def read(side: Array, distance: Array) -> Tensor:
        return arguments(table, _located(domain, side, distance).x)

    steps = np.arange(1, (count := max(_FEWEST, _POINTS // domain.parts)) + 1)
    middle = _REACH * (steps + 0.3 * np.sin(steps * steps)) / count
    at_once = min(integrand.points_at_once, 4096 if integrand.is_cheap else 128)
    search = Search(table, read, at_once, torch.finfo(domain.ends.dtype).eps)
    # An infinite range has no unit of length, so it gets points in every decade.
    powers = np.arange(decades(domain.ends), 0, -0.5 if domain.is_unbounded else -2.5)
    for ladder in (10.0**-powers, [1e-3]):
        try:
            return search.run(np.tile(np.union1d(ladder, middle), (2 * domain.parts, 1)))
        except OUTSIDE_DOMAIN:  # No integral need come so close to an end.
            continue
    return NONE


def cut_around(pieces: Tensor, features: Features) -> Tensor:
    """Return pieces that shrink towards each feature, or the same tensor if they resolve all."""
    if not len(features.line):
        return pieces
    features = features.at(~features.is_sample)
    table, added = pieces.cpu().double().numpy(), []
    for side in np.unique(features.line).tolist():
        centre, half = table[table[:, 0] == side, 1:].T
        ends = np.append(0, np.sort(centre + half))
        own = features.at(features.line == side)
        lengths = np.diff(ends)[ends[1:-1].searchsorted(own.place)]
        is_passed = lengths > _PASSED * own.width
        cuts = np.unique(own.at(is_passed).ladders(lengths[is_passed])[0])
        if len(cuts := cuts[(cuts > 0) & (cuts < 0.5)]):
            added.append(between(pieces, side, [0, *cuts.tolist()]))
    return overlaid(pieces, torch.cat(added)) if added else pieces


def overlooked(integrand: Integrand, features: Features) -> Tensor:
    """Return the area of the peaks that are samples of many more, `(batch, size)`."""
    samples, ends = features.at(features.is_sample & features.is_dip), integrand.domain.ends
    total, at_once = ends.new_zeros(()), integrand.points_at_once
    for start in range(0, len(samples.line), at_once):
        side, place, width, *_ = samples.at(slice(start, start + at_once))
        f = integrand.on_unit_interval(_located(integrand.domain, side, place))
        total = total + (f.abs().nan_to_num(0) * ends.new_tensor(width)[:, None, None]).sum(0)
    return total


def _located(domain: Domain, side: Array, distance: Array) -> Located:
    sides = torch.from_numpy(side).to(domain.ends.device)
    return domain.locate(sides, domain.ends.new_tensor(distance[:, None]))
