"""Thinning a grid of test parameters to a few of its cases."""

import itertools


def axes_of(item):
    """Return a test's value on each axis. Names that are parametrised together are one axis."""
    values, axes = dict(item.callspec.params), []
    for mark in item.iter_markers("parametrize"):
        names = mark.args[0].split(",") if isinstance(mark.args[0], str) else mark.args[0]
        axes.append(tuple(id(values.pop(name.strip())) for name in names))
    return (*axes, *map(id, values.values()))


def covering(rows):
    """Return the places of a few rows that, between them, have each pair of values that any has."""
    pairs = [set(itertools.combinations(enumerate(row), 2)) for row in rows]
    missing, chosen = set().union(*pairs), set()
    while missing:
        best = max(range(len(rows)), key=lambda place: len(pairs[place] & missing))
        chosen.add(best)
        missing -= pairs[best]
    return chosen or set(range(len(rows)))


def thinned(places):
    """Keep two in five, by the golden ratio, whose pattern fits no axis of a grid."""
    return {place for n, place in enumerate(places) if n * (5**0.5 - 1) / 2 % 1 < 0.4}
