"""Collecting linear layers and activations, which are most of a network's calls.

Such a call only lengthens the chain, and its result has no jet yet. The chain runs before any
other call on a jet. It holds copies of the weights, which the function may overwrite meanwhile.
"""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import has_torch_function

from nthgrad._taylor.chains import function
from nthgrad._taylor.chains.blocks import LINEAR, Layer
from nthgrad._taylor.jet import Jet
from nthgrad._taylor.memory import Memory, Place, dense

# A fused function and its numbers, from a call's other arguments. None is for an unusual call.
_Activation = tuple[str, *tuple[Any, ...]] | None


def _named(name: str) -> Callable[..., _Activation]:
    return lambda: (name,)


def _unless_in_place(name: str) -> Callable[..., _Activation]:
    return lambda inplace=False: None if inplace else (name,)


def _gelu(*, approximate: str = "none") -> _Activation:
    return {"none": ("gelu",), "tanh": ("tanh gelu",)}.get(approximate)


_ACTIVATIONS: dict[Any, Callable[..., _Activation]] = {
    F.silu: _unless_in_place("silu"),
    F.mish: _unless_in_place("mish"),
    F.gelu: _gelu,
    F.softplus: lambda beta=1, threshold=20: ("softplus", beta, threshold),
    F.elu: lambda alpha=1, inplace=False: None if inplace else ("elu", alpha, 1, 1),
    **dict.fromkeys([torch.mul, Tensor.mul, Tensor.__rmul__], lambda other: ("scale", other)),
    **{
        getattr(owner, name): _named(name)
        for name in ("tanh", "sigmoid", "sin", "cos", "exp")
        for owner in (torch, Tensor)
    },
}
_MOST_COPIED = 1 << 18  # A larger weight would not stay in the cache.
CALLS = {F.linear, F.dropout, *_ACTIVATIONS}


def _is_number(value: object) -> bool:
    return type(value) in (int, float) and math.isfinite(value)  # type: ignore[arg-type]


def _is_like(tensor: Any, shape: tuple[int, ...], x: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and (tensor.shape, tensor.dtype, tensor.device) == (shape, x.dtype, x.device)


def _layer(func: Any, given: Any, width: int, x: Tensor) -> tuple[Layer, list[Tensor]] | None:
    args, kwargs = given
    if func is F.dropout:
        return None
    if func is not F.linear:
        try:
            found = _ACTIVATIONS[func](*args, **kwargs)
        except TypeError:
            return None
        is_usual = found and all(map(_is_number, found[1:]))
        return (Layer(found[0], width, found[1:]), []) if found and is_usual else None
    if kwargs or not (args and isinstance(args[0], Tensor) and args[0].ndim == 2):
        return None
    tensors, outputs = [each for each in args if each is not None], args[0].shape[0]
    if not (outputs and all(map(_is_like, tensors, [(outputs, width), (outputs,)], [x, x]))):
        return None
    return Layer(LINEAR, outputs, (), len(tensors) > 1), tensors


def leaves_alone(func: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call returns its argument, as dropout does outside training."""
    share: Any = kwargs.get("p")
    return func is F.dropout and _is_number(share) and 0 <= share <= (not kwargs["training"])


class Pending:
    """The chain that has yet to run."""

    def __init__(self, is_recording: bool) -> None:
        self._is_recording = is_recording
        self._source: Jet
        self._layers: list[Layer] = []
        self._weights: list[Tensor] = []
        self._results: list[weakref.ref[Memory]] = []

    def __bool__(self) -> bool:
        return bool(self._layers)

    def ends_in(self, source: Place) -> bool:
        return bool(self._results) and self._results[-1]() is source.memory

    def extend(
        self, func: Any, source: Place, run: int | None, given: Any
    ) -> tuple[Place, list[Tensor], bool] | None:
        """Return a call's result and weights, and whether it may wait, unless the call is unusual.

        The chain must be empty, or end in `source`. `run` is as in `points`, and `given` has the
        other arguments. If the call may wait, the weights are copies.
        """
        shape = source.view.shape
        is_dense = source.view == dense(shape)  # An activation would keep other strides.
        if not (shape and shape[-1] and (is_dense or func is F.linear)) or (run or 0) % shape[-1]:
            return None
        if not self._layers:
            self._source = source.jet
        like = self._source.stack
        if not (like.is_floating_point() and (found := _layer(func, given, shape[-1], like))):
            return None
        layer, weights = found
        layout = dense((*shape[:-1], layer.width))
        memory = Memory(None, layout, run and run // shape[-1] * layer.width)
        self._layers.append(layer)
        self._results.append(weakref.ref(memory))
        # An enclosing solver or walk must see the call now, and only small layers gain by waiting.
        can_wait = like.is_cpu and not has_torch_function((like,))
        if can_wait := can_wait and not (weights and weights[0].numel() > _MOST_COPIED):
            weights = [*map(Tensor.clone, weights)]
        self._weights += weights
        return Place(memory, layout), weights, can_wait

    def run(self) -> None:
        """Give a jet to each result that the function still holds."""
        held = {i: memory for i, ref in enumerate(self._results, 1) if (memory := ref())}
        layers, weights = (*self._layers[: max(held, default=0)],), self._weights
        self._layers, self._weights, self._results = [], [], []
        count = sum(1 + layer.has_bias for layer in layers if layer.function == LINEAR)
        stacks = function.run(self._source, layers, weights[:count], (*held,)) if held else ()
        for memory, stack in zip(held.values(), stacks, strict=True):
            memory.jet = self._source.of(stack)
        del self._source
