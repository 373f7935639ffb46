"""Any function of jets, by Faà di Bruno's sum of nested JVPs."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.private import internals, lowering, observing
from nthgrad._implicit.calculus import is_continuous
from nthgrad._taylor.algebra import Algebra
from nthgrad._taylor.carried import found_in, replaced
from nthgrad._taylor.jet import Jet, Unfollowable

MOST_ORDER = 10
_AT_ONCE = 64  # Terms. Each holds a copy of the function's intermediates.

_Tensors = tuple[Tensor, ...]


def depth(function: object, algebra: Algebra, most: int | None) -> int:
    """Return how many JVPs to nest, for a function with no derivatives past the order `most`."""
    if (order := min(algebra.order, most or algebra.order)) > MOST_ORDER:
        raise Unfollowable(f"{function} has no rule past order {MOST_ORDER}")
    return order


def along(function: Callable[..., Any], point: _Tensors, *directions: Sequence[Tensor]) -> Any:
    """Return a derivative of `function` along each of the directions in turn."""
    if not directions:
        return function(*point)

    def inner(*moved: Tensor) -> Any:
        return along(function, moved, *directions[1:])

    return torch.func.jvp(inner, point, (*directions[0],))[1]


@functools.lru_cache(maxsize=64)
def _terms(algebra: Algebra, rows: int, most: int) -> list[list[tuple[int, float, list[int]]]]:
    """For each order of derivative, list its terms: a row, a weight, and the rows to go along.

    They follow from y′ = f′(x) x′, where ′ multiplies a row by its degree. The directions
    keep their order, since a rule such as `pinv`'s is only symmetric along the path that is taken.
    """
    words, degrees = [Counter[tuple[int, ...]]({(): 1})], algebra.degrees
    for k in range(1, len(degrees)):
        words.append(Counter())
        for i, j, weight in (term for term in algebra.table[k] if term[0]):
            for word, count in words[j].items():
                if len(word) < most:
                    words[k][(*word, i)] += count * weight * degrees[i] / degrees[k]  # type: ignore[assignment]
    sizes = algebra.sizes(rows)
    starts = [sum(sizes[:k]) for k in range(len(sizes))]
    terms: list[list[tuple[int, float, list[int]]]] = [[] for _ in range(most)]
    for k in range(1, len(degrees)):
        for word, weight in words[k].items():
            for axis in range(max(sizes[i] for i in word)):
                row, *others = (starts[i] + axis * algebra.wide[i] for i in (k, *word))
                terms[len(word) - 1].append((row, weight, others))
    return terms


def by_jvps(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return up_to(None, function, *args, **kwargs)


def up_to(most: int | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`function` has no derivatives of a higher order than `most`."""
    jets: list[Jet] = [*{id(jet): jet for jet in found_in((args, kwargs), Jet)}.values()]
    first, places = jets[0], {id(jet): place for place, jet in enumerate(jets)}

    def call(*values: Tensor) -> Any:
        given, named = replaced((args, kwargs), Jet, lambda jet: values[places[id(jet)]])
        return function(*given, **named)

    def moving(*values: Tensor) -> _Tensors:
        return (*filter(is_continuous, found_in(call(*values), Tensor)),)

    point = (*(jet.value.clone(memory_format=torch.contiguous_format) for jet in jets),)
    undo = _Effects(function, found_in((args, kwargs), Tensor), point[0].device)
    results = call(*point)
    if undo() or any(map(internals.version, point)):
        raise Unfollowable(f"{function} is random, or writes to an argument")
    values = [*filter(is_continuous, found_in(results, Tensor))]
    stacks = [first.stack_for(value) for value in values]
    order = depth(function, first.algebra, most) if values else 0
    for terms in filter(None, _terms(first.algebra, first.rows, order) if order else ()):
        for start in range(0, len(terms), _AT_ONCE):
            rows, weights, words = zip(*terms[start : start + _AT_ONCE], strict=True)
            directions = [[jet.stack[[*own]] for jet in jets] for own in zip(*words, strict=True)]
            index = torch.tensor(rows, device=first.stack.device)
            for place, found in enumerate(_for_each(moving, point, directions)):
                scale = torch.tensor(weights, dtype=found.dtype, device=found.device)
                found = found * scale.view(-1, *[1] * (found.ndim - 1))
                stacks[place] = stacks[place].index_add(0, index, found.to(stacks[place].dtype))
    remaining = iter(stacks)
    return replaced(results, Tensor, lambda t: first.of(next(remaining)) if is_continuous(t) else t)


class _Effects:
    """What a call may change. Calling this undoes that, and returns whether there was any."""

    def __init__(self, function: object, constants: list[Tensor], device: torch.device) -> None:
        self._device = None if device.type in ("cpu", "meta") else device
        self._random = self._random_state()
        is_declared = isinstance(function, observing.OPERATOR_TYPES[0]) and not (
            lowering.schema_of(function).written
        )
        self._before = [
            (t, internals.version(t), t.detach().clone()) for t in constants if not is_declared
        ]

    def _random_state(self) -> Tensor:
        with lowering.unseen():
            if not self._device:
                return torch.get_rng_state()
            state: Tensor = torch.get_device_module(self._device).get_rng_state(self._device)
            return state

    def __call__(self) -> bool:
        written = [(t, copy) for t, then, copy in self._before if internals.version(t) != then]
        for tensor, copy in written:
            tensor.detach().copy_(copy)
        with lowering.unseen():
            if self._random.numpy().tobytes() == self._random_state().numpy().tobytes():
                return bool(written)
            if self._device:
                torch.get_device_module(self._device).set_rng_state(self._random, self._device)
            else:
                torch.set_rng_state(self._random)
        return True


def _for_each(
    function: Callable[..., _Tensors], point: _Tensors, directions: list[list[Tensor]]
) -> Sequence[Tensor]:
    def one(*own: Sequence[Tensor]) -> _Tensors:
        found: _Tensors = along(function, point, *own)
        return found

    if (count := len(directions[0][0])) > 1:
        try:
            batched: _Tensors = torch.func.vmap(one)(*directions)
            return batched
        except RuntimeError:  # If batching was not the cause, the loop raises again.
            pass
    entries = [one(*([t[n] for t in own] for own in directions)) for n in range(count)]
    return [torch.stack(each) for each in zip(*entries, strict=True)]
