"""Searching for the sizes at which a kernel fails, and then for the smallest such."""

import functools
import inspect
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from nthgrad._core.arguments import check_integer

Sizes = dict[str, int]

_MOST_VALUES = 1000  # For one size.
_ENOUGH_WORK = 1 << 21  # Once the reference makes so many elements, a size grows no further.
_MIXED = 10  # Trials in which all sizes vary at once.


class Outcome(NamedTuple):
    fails: bool
    work: int


Attempt = Callable[[Sizes], Outcome | None]  # None where the sizes are not valid.


def makes_inputs(inputs: object) -> bool:
    return inspect.isroutine(inputs) or isinstance(inputs, functools.partial)


class Search:
    def __init__(
        self, make: Callable[..., Any], allowed: Mapping[str, Iterable[int]] | None
    ) -> None:
        """Each parameter of `make` is a size, unless it has a default that is not an integer."""
        self._defaults = {
            name: parameter.default
            for name, parameter in inspect.signature(make).parameters.items()
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            and (parameter.default is parameter.empty or type(parameter.default) is int)
        }
        if not isinstance(allowed, Mapping | None):
            raise TypeError(f"kernel: sizes must be a dict, got {type(allowed).__name__}.")
        self._allowed = {name: self._read(name, values) for name, values in (allowed or {}).items()}
        self.tried = 0

    def starts(self) -> Iterator[Sizes]:
        """Yield sizes to begin with: odd ones, and then some that more operators take."""
        odd = min(37, int(2000 ** (1 / max(1, len(self._defaults)))) | 1)
        for wanted in (odd, 1 << (odd.bit_length() - 1), 64):
            yield {name: self._nearest(name, wanted) for name in self._defaults}

    def find_failure(self, start: Sizes, attempt: Attempt, seed: int) -> Sizes | None:
        """Vary each size in turn from 1 upwards, and then all of them together."""
        seen: dict[str, list[int]] = {name: [value] for name, value in start.items()}
        for name in start:
            for value in (value for value in self._values(name) if value != start[name]):
                if outcome := self._try(attempt, sizes := start | {name: value}):
                    if outcome.fails:
                        return sizes
                    seen[name] += [value] * (value <= 2 * start[name])
                    # The last of 2ⁿ − 1, 2ⁿ and 2ⁿ + 1 is the one that starts a new tile.
                    is_past = value > start[name] and (value - 1).bit_count() == 1
                    if is_past and outcome.work > _ENOUGH_WORK and name not in self._allowed:
                        break
        choose = random.Random(seed).choice
        for _ in range(_MIXED if len(start) > 1 else 0):
            sizes = {name: choose(values) for name, values in seen.items()}
            if (outcome := self._try(attempt, sizes)) and outcome.fails:
                return sizes
        return None

    def shrink(self, sizes: Sizes, attempt: Attempt) -> Sizes:
        """Lower each size for as long as the failure stays."""
        passed: list[Sizes] = []

        def fails(name: str, value: int) -> bool:
            if (smaller := sizes | {name: value}) in passed:
                return False
            if (outcome := self._try(attempt, smaller)) and outcome.fails:
                sizes[name] = value
                return True
            passed.append(smaller)
            return False

        sizes, before = dict(sizes), None
        while sizes != before:
            before = dict(sizes)
            for name in sizes:
                below = [value for value in self._values(name) if value < sizes[name]]
                low = 0
                for value in below:
                    if fails(name, value):
                        break
                    low = value
                while name not in self._allowed and sizes[name] - low > 1:  # Between those two.
                    if not fails(name, middle := (low + sizes[name]) // 2):
                        low = middle
        return sizes

    def _try(self, attempt: Attempt, sizes: Sizes) -> Outcome | None:
        outcome = attempt(sizes)
        self.tried += outcome is not None
        return outcome

    def _values(self, name: str) -> list[int]:
        if name in self._allowed:
            return self._allowed[name]
        default = self._defaults[name]
        bits = max(10, default.bit_length() if type(default) is int else 0)
        return sorted({2**bit + step for bit in range(1, bits + 1) for step in (-1, 0, 1)})

    def _nearest(self, name: str, wanted: int) -> int:
        wanted = default if type(default := self._defaults[name]) is int else wanted
        return min(self._allowed.get(name, [wanted]), key=lambda value: abs(value - wanted))

    def _read(self, name: str, values: Iterable[int]) -> list[int]:
        if name not in self._defaults:
            raise ValueError(
                f"kernel: each key of sizes must be one of {[*self._defaults]}, got {name!r}."
            )
        label = f"each of sizes[{name!r}]"
        listed = zip(
            values if isinstance(values, Iterable) else [values],
            range(_MOST_VALUES + 1),
            strict=False,
        )
        found = sorted({check_integer("kernel", label, value, 0) for value, _ in listed})
        if not 1 <= len(found) <= _MOST_VALUES:
            raise ValueError(
                f"kernel: sizes[{name!r}] must have 1 to {_MOST_VALUES} values, "
                f"got {'more' if found else 'none'}."
            )
        return found
