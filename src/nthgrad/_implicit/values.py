"""Running a numerical algorithm on plain tensors, below autograd and every transform."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from nthgrad._core.private import transforms
from nthgrad._implicit.calculus import restricted

_Result = TypeVar("_Result")


class Level(NamedTuple):
    """One `vmap` around the call."""

    size: int
    batched: tuple[bool, ...]  # For each tensor.


@dataclass(frozen=True)
class Values:
    """Plain tensors. Each has a leading axis for every level that batches it, outermost first."""

    tensors: tuple[Tensor, ...]
    levels: tuple[Level, ...] = ()

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(level.size for level in self.levels)

    def expanded(self, index: int) -> Tensor:
        """Return one tensor with an axis for every level."""
        tensor = self.tensors[index]
        for axis, level in enumerate(self.levels):
            if not level.batched[index]:
                tensor = tensor.unsqueeze(axis)
        return tensor.expand((*self.sizes, *tensor.shape[len(self.levels) :]))

    def lift(self, function: Callable[..., Any]) -> Callable[[Tensor], Any]:
        """Turn `function(x, *tensors)` into a function of an x with an axis for every level."""
        for level in reversed(self.levels):
            axes = (0, *(0 if batched else None for batched in level.batched))
            function = torch.func.vmap(function, axes)
        return lambda x: function(x, *self.tensors)

    def evaluate(self, function: Callable[..., Tensor]) -> Tensor:
        """Return `function(*tensors)` with an axis for every level, more quickly than `lift`."""
        for level in reversed(self.levels):
            function = functools.partial(_across, level, function)
        return function(*self.tensors)

    def only(self, places: slice) -> "Values":
        """Keep some of the tensors, and every level."""
        levels = (Level(size, batched[places]) for size, batched in self.levels)
        return Values(self.tensors[places], (*levels,))

    def without_first(self) -> tuple["Values", list[int]]:
        """Drop the first tensor, and the levels that batched it alone. Also return their axes."""
        levels = self.only(slice(1, None)).levels
        dropped = [axis for axis, level in enumerate(levels) if not any(level.batched)]
        kept = tuple(level for level in levels if any(level.batched))
        return Values(self.tensors[1:], kept), dropped

    def is_batched(self, index: int) -> bool:
        return any(level.batched[index] for level in self.levels)

    def varying(self, replacements: Mapping[int, Tensor]) -> "Values":
        """Replace some tensors by ones that have an axis for every level."""
        levels = (
            Level(size, tuple(flag or i in replacements for i, flag in enumerate(batched)))
            for size, batched in self.levels
        )
        return Values(
            tuple(replacements.get(*pair) for pair in enumerate(self.tensors)), (*levels,)
        )

    def require_single(self) -> None:
        """Make `together_or_apart` go on entry by entry, so that a failure spoils only its own."""
        if self.levels:
            raise RuntimeError("nthgrad: an entry of the batch has failed.")

    def first(self) -> tuple[Tensor, ...]:
        """Return the tensors of the first entry of every level."""
        return next(self.singles())

    def entries(self) -> Iterator["Values"]:
        """Yield each entry of the outermost level."""
        (size, batched), *rest = self.levels
        for entry in range(size):
            pairs = zip(self.tensors, batched, strict=True)
            yield Values(tuple(t[entry] if varies else t for t, varies in pairs), tuple(rest))

    def singles(self) -> Iterator[tuple[Tensor, ...]]:
        """Yield the tensors of each entry of all levels."""
        if not self.levels:
            yield self.tensors
        else:
            for entry in self.entries():
                yield from entry.singles()


def _across(level: Level, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    places = [place for place, batched in enumerate(level.batched) if batched]
    stacks = (tensors[place] for place in places)
    return transforms.map_first_axis(restricted(function, tensors, places), *stacks)


Job = Callable[[Values], Sequence[Tensor]]


def entry_by_entry(job: Job, values: Values) -> list[Tensor]:
    results = [job(entry) for entry in values.entries()]
    return [torch.stack(parts) for parts in zip(*results, strict=True)]


def together_or_apart(job: Job, values: Values) -> Sequence[Tensor]:
    """Run `job` on a whole batch or, if the user's code cannot be batched, on each entry."""
    try:
        return job(values)
    except RuntimeError:  # If batching was not the cause, the loop below raises again.
        if not values.levels:
            raise
    return entry_by_entry(functools.partial(together_or_apart, job), values)


def compute(job: Job, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Run `job`, which may branch on data. Its results have an axis for every level.

    They carry no derivatives: `attach` gives them those.
    """
    if has_torch_function(tensors):
        results: tuple[Tensor, ...] = handle_torch_function(compute, tensors, job, *tensors)
        return results
    detached = [tensor.detach() for tensor in tensors]
    if transforms.active():
        return tuple(transforms.apply(_Compute, job, *detached))
    return _run(job, detached)


def examine(look: Callable[[Values], _Result], *tensors: Tensor) -> _Result:
    """Return what `look` makes of the plain tensors: a verdict, say, or nothing but an error."""
    found = []

    def job(values: Values) -> list[Tensor]:
        found.append(look(values))
        return []

    compute(job, *(tensors or [torch.empty(0)]))
    return found[0]


def examine_first(look: Callable[..., _Result], *tensors: Tensor) -> _Result | None:
    """Return `look(*tensors)` for the first entry of every `vmap`, unless one is empty."""
    return examine(lambda values: look(*values.first()) if all(values.sizes) else None, *tensors)


def _run(job: Job, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    # Newton's method needs autograd, which inference mode and its tensors refuse.
    with torch.inference_mode(False), torch.no_grad(), transforms.without_tangents():
        return tuple(job(Values(tuple(t.clone() if t.is_inference() else t for t in tensors))))


def _inside(level: Level, job: Job, values: Values) -> Sequence[Tensor]:
    return job(replace(values, levels=(*values.levels, level)))


class _Compute(torch.autograd.Function):
    @staticmethod
    def forward(job: Job, *tensors: Tensor) -> tuple[Tensor, ...]:
        return _run(job, tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        pass

    @staticmethod
    def vmap(
        info: Any, axes: tuple[int | None, ...], job: Job, *tensors: Tensor
    ) -> tuple[tuple[Tensor, ...], int]:
        level = Level(info.batch_size, tuple(axis is not None for axis in axes[1:]))
        moved = [
            tensor if axis is None else tensor.movedim(axis, 0)
            for tensor, axis in zip(tensors, axes[1:], strict=True)
        ]
        return compute(functools.partial(_inside, level, job), *moved), 0
