"""What the search for a culprit adds to the report on a whole model."""

import dataclasses
import functools
from collections.abc import Iterator
from contextlib import ExitStack

import torch

from nthgrad.check._arguments import Chain, chain_name
from nthgrad.check._calling.subject import Subject, name_of
from nthgrad.check._comparing.rounding import precision
from nthgrad.check._narrowing.culprits import Check, Search
from nthgrad.check._reports import causes
from nthgrad.check._reports.records import ChainResult, Failure
from nthgrad.check._reports.report import Report

_WRONG = "The model's derivative disagrees with differences of its values."
_BLURRED = "The model's own differences are too noisy to tell, but a part's derivative is wrong."


class Narrowing:
    """It searches in float64, where differences see most, and then in the model's own dtype.

    A kernel may serve only that one, and leave the others to plain PyTorch.
    """

    def __init__(
        self,
        stack: ExitStack,
        subject: Subject,
        chains: list[Chain],
        check: Check,
        rtol: float | None,
    ) -> None:
        self._subject, self._chains = subject, chains
        self._open = functools.cache(lambda dtype: Search(stack, subject, check, rtol, dtype))

    def first_fault(self) -> Report | None:
        """A large model's failure is confirmed on the part at fault, at a fraction of the cost."""
        cleared: dict[Chain, Search] = {}
        searches: list[Search] = []
        for search in self._searches():
            searches.append(search)
            for chain, look in search.looks(self._chains):
                if look == "right":
                    cleared[chain] = search
                    continue
                found = search.culprit(chain) if look == "wrong" else search.foreign_culprit(chain)
                # An operator for one dtype may raise, or break a contract, in another.
                if not found or (search.is_cast and causes.kind(found.cause) != causes.VALUE):
                    continue
                if look == "blurred" and chain in cleared:
                    harmless = cleared[chain].foreign_culprit(
                        chain
                    )  # As one of a pair that cancel.
                    if harmless and harmless.source == found.source:
                        continue
                detail = _WRONG if look == "wrong" else _BLURRED
                failure = Failure(len(chain), chain_name(chain), found.cause, detail, culprit=found)
                return self._report(failure, sum(each.calls for each in searches))
        return None

    def with_culprits(self, report: Report) -> Report:
        """Narrow down each chain's first failure. One of the value is sought with reverse mode."""
        by_name, failures = {chain_name(chain): chain for chain in self._chains}, [*report.failures]
        for place, failure in enumerate(failures):
            if all(other.chain != failure.chain for other in failures[:place]):
                chain = by_name.get(failure.chain, self._chains[0])
                found = (search.culprit(chain, failure.cause) for search in self._searches())
                failures[place] = dataclasses.replace(
                    failure, culprit=next(filter(None, found), None)
                )
        return dataclasses.replace(report, failures=tuple(failures))

    def _searches(self) -> Iterator[Search]:
        is_double = precision(self._subject.point).is_double
        first = self._open(self._subject.dtype if is_double else torch.float64)
        yield first
        if first.is_cast:
            yield self._open(self._subject.dtype)

    def _report(self, failure: Failure, calls: int) -> Report:
        rows = (
            ChainResult(failure.order, failure.chain, "fail", failure.cause)
            if chain_name(chain) == failure.chain
            else ChainResult(len(chain), chain_name(chain), "skipped")
            for chain in self._chains
        )
        return Report(
            "derivatives",
            name_of(self._subject.fn),
            "fail",
            max(map(len, self._chains)),
            self._subject.seed,
            tuple(rows),
            (failure,),
            notes=("The check of a large model ends at its first fault.",),
            calls=calls,
            **self._subject.described(),
        )
