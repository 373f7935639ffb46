"""Going down a model's calls to the first whose own derivative is wrong."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property

import torch

from nthgrad._catalogue import switch
from nthgrad.check._arguments import REVERSE, Chain, chain_name
from nthgrad.check._calling.subject import Subject
from nthgrad.check._narrowing.calls import Attaching, PartCall, record
from nthgrad.check._narrowing.glance import Look, looks
from nthgrad.check._reports import causes
from nthgrad.check._reports.records import Culprit, Failure, Remedy, Results

Check = Callable[[Subject, list[Chain]], Results]

# A glance cannot see these, so each Function and custom operator gets a whole check.
_UNSEEN = (*causes.CONTRACTS, causes.KINK, causes.REQUIRED)


class Search:
    """It runs the model in `dtype` where it can."""

    def __init__(
        self,
        stack: ExitStack,
        subject: Subject,
        check: Check,
        rtol: float | None,
        dtype: torch.dtype | None,
    ) -> None:
        self._check, self._rtol = check, rtol
        given = subject.function, subject.fn, subject.inputs, subject.seed
        try:
            self._subject = Subject(*given, subject.device, dtype, subject.dtype)
            self._map = stack.enter_context(self._subject.as_map())
        except Exception:
            self._subject = Subject(*given, subject.device, subject.dtype)
            self._map = stack.enter_context(self._subject.as_map())
        self.is_cast = self._subject.dtype != subject.dtype
        self._found: list[PartCall] = []

    @property
    def calls(self) -> int:
        return self._subject.calls

    def looks(self, chains: Sequence[Chain]) -> Iterator[tuple[Chain, Look]]:
        return looks(self._map.over_reals(), chains, self._rtol)

    def culprit(self, chain: Chain, cause: str = "") -> Culprit | None:
        """Return the call that makes the model fail in `chain`."""
        if [(call.function, call.inner) for call in self._calls] == [(self._subject.fn, [])]:
            return None  # It has no parts.
        # One fault often fails several chains.
        found = self._first(self._found, chain, cause) or self._first(self._calls, chain, cause)
        if found := found or self._detach(None, self._calls, chain):
            return self._blame(*found, chain)
        return None if cause in _UNSEEN else self.foreign_culprit(chain)

    def foreign_culprit(self, chain: Chain) -> Culprit | None:
        """Look at each Function and custom operator, as noise may hide them in their modules."""
        found = self._first([*_foreign(self._calls)], chain, "")
        return self._blame(*found, chain) if found else None

    @cached_property
    def _calls(self) -> list[PartCall]:
        with suppress(Exception):  # The model's own failure stands, whatever goes wrong here.
            return record(self._subject, self._map)
        return []

    def _blame(self, call: PartCall, failure: Failure, chain: Chain) -> Culprit:
        self._found += [call] * (call.kind != "module" and not call.detaches)
        where = call.kind, call.name, call.module, call.source, call.code
        return Culprit(*where, failure.chain, failure.cause, self._remedy(call, chain))

    def _first(
        self, calls: list[PartCall], chain: Chain, cause: str
    ) -> tuple[PartCall, Failure] | None:
        for call in calls:
            if call.kind == "module":
                if cause not in _UNSEEN and self._looks_right(call, chain):
                    continue
                inner = self._first(call.inner, chain, cause)
                if found := inner or (cause not in _UNSEEN and self._whole(call, chain)):
                    return found
            elif not call.detaches:
                is_due = call.is_foreign if cause in _UNSEEN else not self._looks_right(call, chain)
                if is_due and (failure := self._failure(call, chain, cause)):
                    return call, failure
        return None

    def _whole(self, module: PartCall, chain: Chain) -> tuple[PartCall, Failure] | None:
        """Each of its calls is right, so it is what lies between them that drops a derivative."""
        if found := self._detach(module, module.inner, chain):
            return found
        failure = self._failure(module, chain)
        return (module, failure) if failure else None

    def _detach(
        self, module: PartCall | None, calls: list[PartCall], chain: Chain
    ) -> tuple[PartCall, Failure] | None:
        """Many a `detach` is harmless. The one at fault is that without which all is right."""
        for call in (call for call in calls if call.detaches):
            if not self._looks_right(module, chain, call) or self._looks_right(module, chain):
                continue
            if failure := self._failure(call, chain):
                return call, failure
        return None

    def _looks_right(
        self, call: PartCall | None, chain: Chain, attached: PartCall | None = None
    ) -> bool:
        """With no `call`, look at the whole model."""
        with suppress(Exception), ExitStack() as stack:
            subject, map = self._subject, self._map
            if call:
                subject = call.subject(self._subject)
                map = stack.enter_context(subject.as_map())
            if attached:
                subject.around = lambda: Attaching(attached)
                stack.callback(setattr, subject, "around", None)
            if not (map.point and map.outputs):
                return True
            found = looks(map.over_reals(), _within(chain), self._rtol)
            return all(look != "wrong" for _, look in found)
        return False

    def _failure(self, call: PartCall, chain: Chain, cause: str = "") -> Failure | None:
        with suppress(Exception):
            results = self._check(call.subject(self._subject), _within(chain))
            is_alike = (f for f in results.failures if (f.cause in _UNSEEN) == (cause in _UNSEEN))
            return next(is_alike, None)
        return None

    def _remedy(self, call: PartCall, chain: Chain) -> Remedy:
        """Check the call again as `any_order` would run it."""
        if call.detaches:
            return ""
        with suppress(Exception):
            if not switch.is_on():
                with switch.in_this_thread():
                    results = self._check(call.subject(self._subject), _within(chain))
                needed = {chain_name(each) for each in _within(chain)}
                if all(row.status == "pass" for row in results.chains if row.chain in needed):
                    return "any_order"
            # With a reference, a kernel still gives the value and the plain gradient.
            if call.is_foreign and self._check(call.subject(self._subject), [(REVERSE,)]):
                return "reference"
        return ""


def _foreign(calls: list[PartCall]) -> Iterator[PartCall]:
    for call in calls:
        yield from [call] if call.is_foreign else _foreign(call.inner)


def _within(chain: Chain) -> list[Chain]:
    """A model's derivative in a chain needs its parts' in these, shortest first."""
    parts = (itertools.combinations(chain, length) for length in range(1, len(chain) + 1))
    return [*dict.fromkeys(itertools.chain(*parts))]
