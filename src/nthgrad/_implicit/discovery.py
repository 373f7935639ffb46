"""The first calls of a user's function: which tensors it captures, and which it overwrites."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from nthgrad._core.private import transforms
from nthgrad._implicit.function import KEEPS, Function
from nthgrad._implicit.trace import Trace, exceeds_rounding
from nthgrad._implicit.values import Values, examine
from nthgrad._implicit.watch import Hooks, Use


class Discovery(NamedTuple):
    result: Any
    # Its own books, which get no stand-ins: what it overwrites without using, as a counter,
    # or overwrites under `no_grad`, as spectral normalisation does.
    notes: list[Tensor]


class _AboutToWrite(Exception):
    """Stops a call before it overwrites a tensor that is not its own. Holds that `Use`."""


def hidden_tensor(caller: str) -> RuntimeError:
    return RuntimeError(
        f"{caller}: the function uses a tensor whose derivative would be lost, as it goes "
        "straight into an autograd.Function, a torch.func transform, TorchScript or an "
        "extension. Pass that tensor in params. Or else " + KEEPS
    )


class _Call:
    """One call. It uses `copies` in place of the tensors that it is known to overwrite."""

    def __init__(
        self,
        function: Function,
        arguments: Sequence[Tensor],
        copies: dict[int, Tensor],
        stops: set[int],
    ) -> None:
        self.outside: dict[int, Tensor] = {}
        self.trace = Trace() if copies else None
        self.books: set[int] = set()  # The keys of the copies that it wrote under `no_grad`.
        self._copies, self._stops = copies, stops
        self._guarded = [Use(tensor, "", -1 - i) for i, tensor in enumerate(function.tensors)]
        hooks = Hooks(self._choose, self.trace, self._before_write)
        params = [copies.get(id(tensor), tensor).detach() for tensor in function.tensors]
        self._level = transforms.current_level()
        self._cores: list[Tensor] = []
        with torch.set_grad_enabled(torch.is_grad_enabled() or bool(copies)):
            watch, self.result = function.watch(arguments, params, lambda _: hooks)
        self.left = {key: copy.detach().clone() for key, copy in copies.items()}
        self.buried = {id(core): core for core in self._cores if not watch.made(core)}

    def _choose(self, use: Use) -> Tensor:
        # If the last call stopped here at another tensor, the function makes this one anew each
        # time.
        if id(use.tensor) not in self.outside and use.position not in self._stops:
            self._guarded.append(use)
        self.outside[id(use.tensor)] = use.tensor
        # A transform inside the function wraps its inputs, where no stand-in can follow.
        core = transforms.unwrapped_to(use.tensor, self._level)
        if core is not use.tensor and transforms.is_wrapped(core):
            self._cores.append(core)
        return self._copies.get(id(use.tensor), use.tensor)

    def _before_write(self, target: Tensor) -> None:
        for key, copy in self._copies.items():
            if transforms.share_memory(target, copy):
                self.books |= set() if torch.is_grad_enabled() else {key}
                return
        for use in self._guarded:
            if id(use.tensor) not in self._copies and transforms.share_memory(target, use.tensor):
                raise _AboutToWrite(use)


def discover(caller: str, function: Function, arguments: Sequence[Tensor]) -> Discovery:
    """Call `function` at `arguments`, and add to it the tensors that it captures."""
    arguments = [tensor.detach() for tensor in arguments]
    calls: list[_Call] = []
    written: list[Use] = []
    copies: dict[int, Tensor] = {}
    # A tensor from `from_numpy` or `torch.func` looks captured too, but is new at each call.
    while not calls or (len(calls) == 1 and (calls[0].outside or copies)):
        try:
            calls.append(_Call(function, arguments, copies, {use.position for use in written}))
        except _AboutToWrite as stop:
            written.append(use := stop.args[0])
            calls, copies[id(use.tensor)] = [], use.tensor.clone()
    first, last = calls[0], calls[-1]
    # An enclosing solver may give these stand-ins of its own.
    is_buried = first is not last and first.buried.keys() & last.buried.keys()
    if is_buried and not has_torch_function(arguments):
        raise hidden_tensor(caller)
    trace, notes = last.trace, [*copies.values()]
    for key, tensor in last.outside.items():
        if key in last.books or (
            key in copies and trace and not trace.feeds(copies[key], last.result)
        ):
            notes.append(tensor)
        # After `x += 1`, the variable x holds the copy that was written to.
        elif key in first.outside and key not in map(id, notes):
            function.capture(tensor)
    function.overwritten = {i for i, t in enumerate(function.tensors) if id(t) in copies}
    for key in (id(function.tensors[place]) for place in function.overwritten):
        examine(functools.partial(_require_same, caller), first.left[key], last.left[key])
    if not written:
        return Discovery(last.result, notes)
    leaves, structure = transforms.flatten(last.result)  # The copy has no autograd history.
    leaves = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    return Discovery(transforms.unflatten(leaves, structure), notes)


def _require_same(caller: str, values: Values) -> None:
    if exceeds_rounding(values.expanded(0), values.expanded(1)).any():
        raise RuntimeError(
            f"{caller}: the function overwrites a tensor that it also reads, so each call gives "
            "another result. Write a * 2 for a.mul_(2), and so on."
        )
