"""What some code computed, as a graph of ATen's operations that can run again under autograd.

Nothing in the graph is overwritten or detached, whatever the code did.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.private import dispatcher, transforms


class Unfollowable(Exception):
    """Autograd cannot follow what was computed. The message completes "since …"."""


class Value:
    """One tensor of the graph. It is given from outside, unless it has one of these attributes.

    Attributes:
        step: Computes it, as the result with this `place`.
        constant: Its elements. With a `step` as well, it was drawn at random.
        obstacle: Why it cannot be computed.
    """

    def __init__(self, moves: bool, step: "ForeignStep | None" = None, place: int = 0) -> None:
        self.moves, self.step, self.place = moves, step, place
        self.constant: Tensor | None = None
        self.obstacle = ""

    @classmethod
    def of(cls, tensor: Tensor) -> "Value":
        value = cls(moves=False)
        value.constant = tensor
        return value


_numbers = itertools.count()


class ForeignStep:
    """A call of `function`, with a `Value` for each tensor among its arguments."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any = None) -> None:
        self.number, self._function = next(_numbers), function
        self._arguments = args, kwargs or {}
        self.inputs: list[Value] = [*leaves(Value, self._arguments)]
        self.moves = any(value.moves for value in self.inputs)

    def run(self, tensor_for: Callable[[Value], Tensor]) -> list[Tensor]:
        args, kwargs = replaced(Value, tensor_for, self._arguments)
        return [*leaves(Tensor, self._function(*args, **kwargs))]


def leaves(kind: type, tree: Any) -> Iterator[Any]:
    if isinstance(tree, kind):
        yield tree
    elif isinstance(tree, (list, tuple, dict)):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(kind, branch)


def replaced(kind: type, change: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, kind):
        return change(tree)
    if type(tree) is dict:
        return {key: replaced(kind, change, branch) for key, branch in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(replaced(kind, change, branch) for branch in tree)
    return tree


def ancestors(targets: Iterable[Value], known: Mapping[Value, object]) -> set[Value]:
    """Return the targets and all that they are computed from, back to the `known` values."""
    found, pending = set[Value](), [*targets]
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            if value.step and value.constant is None and value not in known:
                pending += value.step.inputs
    return found


def evaluate(targets: Sequence[Value], known: Mapping[Value, Tensor | str]) -> list[Tensor]:
    """Compute the targets. A string among the `known` says why that value must not be used."""
    tensors: dict[Value, Tensor] = {}
    wanted: dict[ForeignStep, list[Value]] = {}
    for value in ancestors(targets, known):
        source = known.get(value, value.obstacle or value.constant)
        if isinstance(source, str):
            raise Unfollowable(source)
        if source is not None:
            tensors[value] = source
        elif value.step:
            wanted.setdefault(value.step, []).append(value)
    with dispatcher.without_autocast():  # Its casts are steps of their own.
        for step in sorted(wanted, key=lambda step: step.number):
            results = step.run(tensors.__getitem__)
            tensors |= {value: results[value.place] for value in wanted[step]}
    return [tensors[value] for value in targets]


def redraw(value: Value, known: dict[Value, Tensor | str], batched: Sequence[Tensor]) -> Tensor:
    """Draw a random value as the running `vmap` says, and make it `known`."""
    assert value.step
    inputs = dict(zip(value.step.inputs, evaluate(value.step.inputs, known), strict=True))
    for key, tensor in inputs.items():  # A draw in place differs only in a batched target.
        inputs[key] = blank(tensor.shape, torch.empty_like(tensor).stride(), tensor, batched)
        inputs[key].copy_(tensor)
    known[value] = drawn = value.step.run(inputs.__getitem__)[value.place]
    return drawn


def blank(shape: Sequence[int], strides: Sequence[int], like: Tensor, others: Any) -> Tensor:
    """Return an empty tensor that can take the values of all `others`, which `vmap` may batch."""
    carrier = like.new_zeros(())
    for other in leaves(Tensor, others):
        if transforms.is_wrapped(other) or transforms.is_legacy_batched(other):
            carrier = carrier + other.new_zeros((), dtype=like.dtype, device=like.device)
    return carrier.new_empty_strided(shape, strides)


def agree(one: Tensor, other: Tensor, precision: float) -> bool:
    """Whether two computations of one result differ by no more than rounding explains.

    A fault shows in the leading digits, and rounding in the last, so the line is drawn halfway.
    """
    if one.shape != other.shape:
        return False
    if one.layout != torch.strided or other.layout != torch.strided:
        one, other = one.to_dense(), other.to_dense()
    if one.is_meta or (one.dtype == other.dtype and torch.equal(one, other)):
        return True
    dtype = torch.promote_types(torch.promote_types(one.dtype, other.dtype), torch.float32)
    one, other = one.to(dtype), other.to(dtype)
    is_finite = one.isfinite() & other.isfinite()
    is_alike = (one == other) | (one.isnan() & other.isnan())
    one, other = one.where(is_finite, 0), other.where(is_finite, 0)
    size = torch.maximum(one.abs().max(), other.abs().max())
    return bool((is_finite | is_alike).all() & ((one - other).abs().max() <= precision**0.5 * size))


def precision_of(tensors: Iterable[Tensor]) -> float:
    """Return the rounding of the narrowest dtype that these tensors' arithmetic may use."""
    roundings = [0.0]
    for tensor in tensors:
        if is_inexact(tensor):
            may_use_tf32 = tensor.is_cuda and tensor.dtype == torch.float32
            roundings.append(torch.finfo(torch.float16 if may_use_tf32 else tensor.dtype).eps)
    return max(roundings)


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
