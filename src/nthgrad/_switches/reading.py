"""Reading, and holding, the switches in one call of a user's function.

A *switch* is one element of a piecewise operation, such as `x < a`. Its *gap* is the operand less
the nearest level, here x − a. The function can have a jump or a kink only where a gap is zero,
and the gap says how that place moves with the tensors.
"""

import collections
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Hashable, Iterable
from types import CodeType, FrameType
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nthgrad._core.private import transforms
from nthgrad._implicit import operations, watch
from nthgrad._implicit.watch import name_of, written_by
from nthgrad._switches.rules import KINK, Switch, rule_for

_ROUNDING = 4  # Units in the last place of a level, within which a gap may be only rounding.
_WATCHING = watch.__file__, operations.__file__  # Their lines differ between calls.


class Site(NamedTuple):
    """One piecewise operation, as the same in every call: also on another path through the code."""

    where: Hashable  # The lines that lead to it, and how often they have run before.
    size: int
    smoothness: int
    epsilon: float


class Columns:
    """Gives the switches of a function consecutive numbers."""

    def __init__(self, sites: Iterable[Site] = ()) -> None:
        self.spans: dict[Site, slice] = {}
        self.count = 0
        for site in sites:
            self.add(site)

    def add(self, site: Site) -> slice:
        if site not in self.spans:
            self.spans[site] = slice(self.count, self.count + site.size)
            self.count += site.size
        return self.spans[site]


class Switches(TorchFunctionMode):
    """Collects the switches of a call.

    `sides` has −1, 0 or 1 for each of `columns`. It holds an operand just below or just above its
    nearest level, whatever rounding would say, and leaves its derivatives as they are.
    """

    def __init__(self, columns: Columns | None = None, sides: Tensor | None = None) -> None:
        super().__init__()
        self.smoothest = KINK  # Smoother operations pass unnoticed.
        self.found: dict[Site, list[Tensor]] = {}  # Regions, gaps and levels.
        self._spans, self._sides = columns.spans if columns else {}, sides

    def __enter__(self) -> Self:
        self.found = {}
        self._runs: collections.Counter[Hashable] = collections.Counter()
        self._entry: FrameType | None = sys._getframe(1)
        self._level = transforms.current_level()
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: object) -> None:
        self._entry = None
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    def reading(self, like: Tensor) -> Tensor:
        """Return the regions and the gaps' sizes as two rows, in the order of `found`.

        A gap that may be only rounding gets a minus sign.
        """
        rows = [like.new_zeros(2, 0)]
        for site, (region, gap, level) in self.found.items():
            size = gap.abs()
            size = torch.where(size <= _ROUNDING * site.epsilon * level.abs(), -size, size)
            rows.append(torch.stack([region.to(like), size.to(like)]))
        return torch.cat(rows, -1)

    def gaps(self, like: Tensor) -> Tensor:
        """Return a gap for each of the columns, and NaN for those that this call did not reach."""
        return self._spread(lambda _, gap, __: gap, like)

    def moving(self) -> set[Site]:
        """Return the sites whose gaps autograd follows."""
        gaps = ((site, transforms.unwrapped_to(parts[1], 0)) for site, parts in self.found.items())
        return {site for site, gap in gaps if gap.requires_grad}

    def _spread(self, read: Callable[..., Tensor], like: Tensor) -> Tensor:
        parts = [
            read(*self.found[site]).to(like)
            if site in self.found
            else torch.full((site.size,), torch.nan, dtype=like.dtype, device=like.device)
            for site in self._spans
        ]
        return torch.cat(parts) if parts else like.new_zeros(0)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        options = (args[-1].dtype,) if name == "type_as" and not kwargs else kwargs.values()
        rule = rule_for(name, (*args, *options))
        if rule is None or rule.smoothness > self.smoothest or (lines := self._lines()) is None:
            return func(*args, **kwargs)
        call = dict(zip(rule.parameters, args, strict=False)) | kwargs
        if "input" not in call or (switch := rule.switch(call)) is None:
            return func(*args, **kwargs)
        gap = switch.gap
        # Inside the function's own `vmap`, each entry has a switch.
        parts = [
            transforms.with_batches_first(part, gap, self._level)
            for part in (switch.region, gap, switch.level)
        ]
        self._runs[lines] += 1
        epsilon = torch.finfo(gap.dtype).eps
        site = Site((lines, self._runs[lines]), parts[0].numel(), rule.smoothness, epsilon)
        self.found[site] = [transforms.unwrapped_to(part.flatten(), self._level) for part in parts]
        if (holds := self._holds(site)) is not None:
            sides, is_held = (
                transforms.batched_like(part.reshape(parts[0].shape), gap, self._level)
                for part in holds
            )
            held = _held(switch, sides, is_held)
            if any(target is call["input"] for target in written_by(name, args, kwargs)):
                call["input"].copy_(held)
            elif "input" in kwargs:
                kwargs = kwargs | {"input": held}
            else:
                place = rule.parameters.index("input")
                args = (*args[:place], held, *args[place + 1 :])
        if rule.sharpened:
            return rule.sharpened(kwargs["input"] if "input" in kwargs else args[0])
        return func(*args, **kwargs)

    def _holds(self, site: Site) -> tuple[Tensor, Tensor] | None:
        """Return each switch's side of its nearest level, and whether to hold it there."""
        if self._sides is None or site not in self._spans:
            return None
        sides = self._sides[self._spans[site]]
        return sides, sides != 0

    def _lines(self) -> Hashable | None:
        """Say where in the user's code the call is. An `autograd.Function` has its own rules."""
        lines, frame = [], sys._getframe(2)
        while frame is not self._entry and frame.f_back:
            if _is_custom_forward(frame.f_code) and transforms.inside_custom_forward():
                return None
            # A subclass's own frame would give a site another name than this class does.
            is_mode = frame.f_code.co_name == "__torch_function__"
            if frame.f_code.co_filename not in _WATCHING and not is_mode:
                lines.append(_position(frame.f_code, frame.f_lasti))
            frame = frame.f_back
        return tuple(lines)


@functools.lru_cache(maxsize=4096)
def _is_custom_forward(code: CodeType) -> bool:
    """Whether this is some `autograd.Function`'s `forward`. Its `apply` may leave no frame."""
    classes: list[Any] = [torch.autograd.Function]
    for each in classes:
        classes += each.__subclasses__()
    return any(getattr(inspect.unwrap(c.forward), "__code__", None) == code for c in classes)


@functools.lru_cache(maxsize=4096)
def _position(code: CodeType, offset: int) -> Hashable:
    """Return an instruction's place in the source. Its offset changes as Python optimises it."""
    return code.co_filename, next(itertools.islice(code.co_positions(), offset // 2, None))


def _held(switch: Switch, sides: Tensor, is_held: Tensor) -> Tensor:
    operand, level = switch.operand, switch.level.detach()
    relative, absolute = _margins(operand.dtype)
    target = level + sides * (relative * level.abs() + absolute)
    new = torch.where(is_held, target + (operand - operand.detach()), operand)
    return switch.restore(new, is_held)


@functools.cache
def _margins(dtype: torch.dtype) -> tuple[float, float]:
    """The absolute one is for a level of 0. Its square and its cube must not underflow."""
    limits = torch.finfo(dtype)
    return 2 * limits.eps, limits.tiny ** (1 / 3)
