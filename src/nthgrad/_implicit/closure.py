"""Any callable as a pure function of its arguments and of the tensors that it uses."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import has_torch_function

from nthgrad._core import internals, transforms
from nthgrad._implicit.calculus import alias, is_continuous, pullback, restricted
from nthgrad._implicit.values import Values, compute
from nthgrad._implicit.watch import CallsAutograd, Use, Watch


class _Misplaced(Exception):
    """This call does not use tensors in the order of the observed one."""


def changed(caller: str, what: str) -> RuntimeError:
    return RuntimeError(
        f"{caller}: the function has changed since it was solved ({what}), so its derivative "
        "would be wrong. Pass what changes, such as a loop variable, in params or bind it with "
        "functools.partial, and keep the function free of randomness."
    )


class Closure:
    """`function(*arguments, *params)`, with the tensors in `params` and those that it captures.

    Call `observe` first. `tensors` then lists both kinds, and `now` and `later` evaluate
    the function with others in their places.
    """

    def __init__(self, caller: str, function: Callable[..., Any], params: Sequence[Any] = ()):
        self.caller = caller
        self._function = function
        self._leaves, self._structure = transforms.flatten(tuple(params))
        self._slots = [i for i, leaf in enumerate(self._leaves) if isinstance(leaf, Tensor)]
        self._flat = all(a is b for a, b in zip(self._leaves, params, strict=False))
        self._flat &= len(self._leaves) == len(params)
        self._params: list[Tensor] = [self._leaves[slot] for slot in self._slots]
        self._captured: list[Tensor] = []
        self._uses: list[Use] = []
        self._places: dict[int, int] = {}  # From a captured tensor's id to its index.
        self._signatures: list[tuple[Any, ...]] = []
        self._numbers: list[complex] = []
        self._shapes: list[torch.Size] = []
        self._tracked: list[bool] = []
        self._calls_autograd = False
        self._reads_values = False
        self._is_constant = False  # Whether no derivative reached the observed result.
        self._intact = True  # Whether the function still refers to the tensors it captured.
        self._is_rebound = False  # Whether it is known to refer to others in their places.

    @property
    def tensors(self) -> list[Tensor]:
        return [*self._params, *self._captured]

    def observe(self, *arguments: Tensor) -> Any:
        """Find the tensors that the function uses at these arguments. Returns its result."""
        # A tensor from `from_numpy` or `torch.func` looks captured too, but is new each time.
        buried: dict[int, Tensor] = {}
        for _ in range(2):
            earlier = {id(use.tensor): use for use in self._uses}
            watch, result = self._discover(arguments)
            # Inside another solver these may be stale tensors, which that one replaces.
            if buried.keys() & watch.buried.keys() and not has_torch_function(arguments):
                raise self._hidden()
            self._uses, buried = watch.uses, watch.buried
            outside = {id(use.tensor): use.tensor for use in watch.uses}
            self._captured = [tensor for key, tensor in outside.items() if key in earlier]
            if len(self._captured) == len(outside):
                break
        self._places = {id(tensor): index for index, tensor in enumerate(self._captured)}
        self._signatures = [_signature(use) for use in self._uses]
        self._numbers, self._shapes = watch.numbers, [tensor.shape for tensor in arguments]
        self._tracked = [tensor.requires_grad for tensor in self.tensors]
        self._reads_values = watch.reads_values
        is_plain = not (
            transforms.active() or transforms.tangents_flow() or has_torch_function(arguments)
        )
        self._is_constant = is_plain and isinstance(result, Tensor) and not result.requires_grad
        return result

    def require_substitution(self, *arguments: Tensor) -> None:
        """Raise if a derivative reaches the result by a way that no stand-in can replace."""
        if self._is_constant:
            return
        count = len(arguments)

        def job(values: Values) -> list[Tensor]:
            evaluate = values.lift(lambda _, *given: self.later(given[:count], given[count:]))
            with torch.enable_grad(), internals.nested_forward_mode():
                try:
                    result = evaluate(values.expanded(0))
                except RuntimeError as error:
                    # PyTorch's words for a transform's tensor that is used below the transform.
                    if not any(word in str(error) for word in ("escaped", "INTERNAL ASSERT")):
                        raise
                    raise self._hidden() from error
                if any(map(_carries_derivative, transforms.flatten(result)[0])):
                    raise self._hidden()
            return []

        compute(job, *arguments, *self.tensors)

    def _hidden(self) -> RuntimeError:
        return RuntimeError(
            f"{self.caller}: the function uses a tensor whose derivative would be lost, as it goes "
            "straight into an autograd.Function, a torch.func transform, TorchScript or an "
            "extension. Pass that tensor in params."
        )

    def now(self, arguments: Sequence[Tensor], tensors: Sequence[Tensor]) -> Any:
        """Evaluate at any arguments, during the call that observed the function."""
        if self._needs_no_watch(tensors):
            return self._call(arguments, tensors[: len(self._params)])
        return self._replay(arguments, tensors, self._by_identity)[1]

    def later(self, arguments: Sequence[Tensor], tensors: Sequence[Tensor]) -> Any:
        """Evaluate on the observed branch, even if the function's variables were since rebound.

        Loops and `functional_call` rebind them, so stand-ins go by order of use.
        """
        if self._needs_no_watch(tensors):
            return self._call(arguments, tensors[: len(self._params)])
        try:
            watch, result = self._replay(arguments, tensors, self._by_position)
            if len(watch.uses) != len(self._uses):
                raise _Misplaced
            self._intact = self._refers_to_observed(watch)
            self._is_rebound = not self._intact
        except _Misplaced:  # What is visible differs between autograd and `torch.func`.
            self._intact = False
            watch, result = self._replay(arguments, tensors, self._by_identity)
            used = {id(use.tensor) for use in watch.uses}
            observed = (use.tensor for use in self._uses if id(use.tensor) in self._places)
            if any(is_continuous(tensor) and id(tensor) not in used for tensor in observed):
                raise changed(self.caller, "it uses other tensors") from None
        comparable = [tensor.shape for tensor in arguments] == self._shapes
        if comparable and len(watch.numbers) == len(self._numbers):
            for old, new in zip(self._numbers, watch.numbers, strict=True):
                if abs(new - old) > 1e-12 * abs(old):
                    raise changed(self.caller, f"a number in it went from {old} to {new}")
        return result

    def _refers_to_observed(self, watch: Watch) -> bool:
        return all(
            new.tensor is old.tensor or id(old.tensor) not in self._places
            for new, old in zip(watch.uses, self._uses, strict=True)
        )

    def _needs_no_watch(self, tensors: Sequence[Tensor]) -> bool:
        """Whether only values matter, and the function already refers to these."""
        if torch.is_grad_enabled() or self._calls_autograd or not self._intact:
            return False
        if transforms.active() or transforms.tangents_flow() or has_torch_function(tensors):
            return False
        return all(
            old.layout == torch.strided and not transforms.is_wrapped(old) and new.is_set_to(old)
            for new, old in zip(tensors[len(self._params) :], self._captured, strict=True)
        )

    def _by_identity(self, captured: Sequence[Tensor], _: int, use: Use) -> Tensor:
        if id(use.tensor) in self._places:
            return captured[self._places[id(use.tensor)]]
        if transforms.active():
            return use.tensor
        # On a branch that was not observed, below the transform that the tensor belongs to.
        return transforms.without_gradient_wrappers(use.tensor)

    def _by_position(self, captured: Sequence[Tensor], position: int, use: Use) -> Tensor:
        if position >= len(self._uses) or _signature(use) != self._signatures[position]:
            raise _Misplaced
        place = self._places.get(id(self._uses[position].tensor))
        return use.tensor if place is None else captured[place]

    def _call(self, arguments: Sequence[Tensor], params: Sequence[Tensor]) -> Any:
        leaves = list(self._leaves)
        for slot, tensor in zip(self._slots, params, strict=True):
            leaves[slot] = tensor
        rest = leaves if self._flat else transforms.unflatten(leaves, self._structure)
        return self._function(*arguments, *rest)

    def _discover(self, arguments: Sequence[Tensor]) -> tuple[Watch, Any]:
        self._tracked = [tensor.requires_grad for tensor in self._params]
        detached = [tensor.detach() for tensor in arguments], [t.detach() for t in self._params]
        try:
            return self._replay(*detached, lambda _, __, use: use.tensor, discovering=True)
        except CallsAutograd:
            self._calls_autograd = True
        return self._discover(arguments)

    def _replay(
        self,
        arguments: Sequence[Tensor],
        tensors: Sequence[Tensor],
        choose: Callable[[Sequence[Tensor], int, Use], Tensor],
        discovering: bool = False,
    ) -> tuple[Watch, Any]:
        first, last = len(arguments), len(arguments) + len(self._params)
        tracked = self._calls_autograd or (None if discovering else False)
        watches = []

        def run(*given: Tensor) -> Any:
            captured = given[last:]
            watches.append(Watch(given, lambda *use: choose(captured, *use), tracked))
            with watches[0] as watch:
                result = self._call(given[:first], given[first:last])
            return watch.stand_in(result)

        # Aliases tell a parameter from the same tensor in the closure.
        inputs = [alias(tensor) for tensor in (*arguments, *tensors)]
        if not tracked:
            result = run(*inputs)
            return watches[0], result
        flags = [*map(is_continuous, arguments), *self._tracked]
        free = [index for index, flag in enumerate(flags) if flag]
        result, _ = pullback(restricted(run, inputs, free), *(inputs[index] for index in free))
        if not transforms.active() and not _carries_gradient(result, inputs, watches[0]):
            # The graph leads only to leaves that were made for the function's own use.
            leaves, structure = transforms.flatten(result)
            result = transforms.unflatten(map(_without_graph, leaves), structure)
        return watches[0], result


def _signature(use: Use) -> tuple[Any, ...]:
    return use.operation, use.tensor.shape  # `functional_call` may have lent another dtype.


def _carries_derivative(tensor: Tensor) -> bool:
    return (
        tensor.requires_grad
        or transforms.is_wrapped(tensor)
        or forward_ad.unpack_dual(tensor).tangent is not None
    )


def _carries_gradient(result: Any, inputs: Sequence[Tensor], watch: Watch) -> bool:
    if not torch.is_grad_enabled():
        return False
    if any(tensor.requires_grad for tensor in inputs):
        return True
    nodes = transforms.graph_nodes(transforms.flatten(result)[0])
    return any(not watch.made(node.variable) for node in nodes if hasattr(node, "variable"))


def _without_graph(tensor: Tensor) -> Tensor:
    with torch.no_grad():  # Unlike `detach`, this keeps a tangent.
        return tensor.clone()
