"""Counting each operation's crossings, to stop following it when there are too many."""

import collections
import math
from dataclasses import dataclass

import numpy as np

from nthgrad._switches.crossings import Array
from nthgrad._switches.reading import Site
from nthgrad._switches.rules import JUMP
from nthgrad.integrate._ode.crossing import Crossing

_MOST = 1000  # Crossings of one operation that a derivative follows, for each entry of a batch.
_MOST_OPTIONAL = 100  # Those followed where no term depends on them.
_WIDE = 64  # An operation with more switches is judged by the rate of its first crossings,
_SAMPLE = 16  # which are so many.
_FEW = 3  # Crossings that show whether a comparison makes only kinks, as in a table lookup.
_RETURNS = 4  # A switch that turns back at once so many times is chattering.

CHATTER = "the solution chatters: both sides of a switch push it back."


class CannotFollow(Exception):
    """A derivative needs terms that are out of reach. Says why."""


@dataclass
class _Tally:
    stops: int = 0
    counts: Array = 0  # For each entry.
    latest: Array = -math.inf  # The progress at each switch's last crossing.
    returns: Array = 0
    matters: bool = False  # Whether a crossing had a term in the derivative.
    jumps: bool = False  # Whether fcn jumped at one of the first few.


class Ledger:
    """For a solve over `span`, made for a derivative of this `order`."""

    def __init__(self, order: int, span: tuple[float, float]) -> None:
        self.has_chattered = False
        self._order, self._span = order, span
        self._tallies: dict[Site, _Tally] = collections.defaultdict(_Tally)

    @property
    def has_terms(self) -> bool:
        return any(tally.matters for tally in self._tallies.values())

    def needs(self, site: Site) -> bool:
        return site.smoothness < self._order

    def is_too_wide(self, site: Site) -> bool:
        return site.size > _WIDE and not self.needs(site)

    def note(self, crossing: Crossing, may_matter: bool) -> list[Site]:
        """Count a crossing. Return the sites to leave to the error control from now on."""
        sites = crossing.sites
        is_known = all(self._tallies[site].matters for site in sites)
        matters = may_matter and (is_known or crossing.jumps(self._order, crossing.moving))
        return [site for site in sites if self._is_done(site, crossing, matters)]

    def _is_done(self, site: Site, crossing: Crossing, matters: bool) -> bool:
        tally, (first, end), changed = self._tallies[site], self._span, crossing.sites[site]
        is_soon = crossing.left - tally.latest <= 32 * (crossing.past - crossing.left)
        tally.returns = tally.returns + (changed & is_soon)
        tally.latest = np.where(changed, crossing.past, tally.latest)
        tally.stops, tally.counts = tally.stops + 1, tally.counts + changed.any(-1)
        tally.matters |= matters
        chatters, is_wide = tally.returns.max() >= _RETURNS, site.size > _WIDE
        self.has_chattered |= bool(chatters)
        scale = (end - first) / (crossing.past - first) if is_wide and tally.stops >= _SAMPLE else 1
        if tally.matters:
            if chatters:
                raise CannotFollow(CHATTER)
            # Crossings may come in a burst, so a forecast must be well beyond the limit.
            if tally.counts.max() > _MOST or tally.counts.max() * scale > 2 * _MOST:
                raise CannotFollow(
                    "this derivative needs each crossing of a jump or kink in fcn, and there "
                    f"would be over {_MOST:,}."
                )
            return False
        if tally.stops <= _FEW and site.smoothness == JUMP:
            tally.jumps = tally.jumps or crossing.jumps(1, changed)
        is_needed = self.needs(site) and not is_wide
        if tally.stops in (_FEW, _MOST_OPTIONAL) and not (self._order and crossing.moves(site)):
            if not tally.jumps:
                return True
            is_needed = False
        return bool(chatters or tally.stops * scale >= (_MOST if is_needed else _MOST_OPTIONAL))
