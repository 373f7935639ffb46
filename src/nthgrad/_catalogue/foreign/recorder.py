"""Writing a tape while other people's code runs, and noticing what the tape would miss."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from nthgrad._catalogue.foreign import memory, tape
from nthgrad._catalogue.foreign.memory import Alias, Memory, Root, Viewing
from nthgrad._catalogue.foreign.tape import ForeignStep, Value
from nthgrad._core.private import observing, transforms
from nthgrad._core.randomness import RandomState

KERNEL = "it runs compiled code or NumPy"
NUMBERS = "it reads a tensor's values into Python numbers"
# Their results do not move with their arguments.
_SAMPLERS = "rand", "bernoulli", "multinomial", "poisson", "binomial"
_TO_NUMBERS = {"tolist", "numpy", "__array__", "__float__", "__complex__"}


class Recorder(observing.OperationMode):
    """Records one pass of some code. A later pass may go on with the same `Memory`.

    Attributes:
        obstacle: Why the tape does not show all that this pass computed, if it does not.
        reads_numbers: Whether a value with a derivative has become a Python number.
        decisions: The other values that Python has read, and may have branched on.
        draws: The random values.
        strangers: The tensors from outside that a kernel may in truth have made.
        made: The roots that this pass made or overwrote, with their storages still alive.
    """

    def __init__(self, memory: Memory, doubt: str = "") -> None:
        """`doubt` is why a tensor that the tape does not know may yet have a derivative."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.obstacle, self.reads_numbers = "", False
        self.decisions: list[Value] = []
        self.draws: list[Value] = []
        self.strangers: list[Value] = []
        self.made: dict[Root, Tensor] = {}
        self._memory, self._doubt = memory, doubt
        self._sealed: set[UntypedStorage] = set()
        self._old_values: dict[Root, Value] = {}
        self._old_contents: list[tuple[Root, Tensor, Tensor]] = []

    def give(self, tensor: Tensor, moves: bool) -> Value:
        """Declare an input. It must have memory to itself."""
        value = Value(moves)
        self._memory.note(tensor, Alias(Root(tensor, value, is_outside=False)))
        return value

    def trust(self, tensor: Tensor) -> None:
        """Declare a constant."""
        self._memory.note(tensor, Alias(Root(tensor, Value.of(tensor), is_outside=True)))

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        self._seal(self._memory.storages())
        was_caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # A cast from the cache is no operation.
        try:
            with _PythonWatch(self), self:
                yield
        finally:
            torch.set_autocast_cache_enabled(was_caching)
            self._unseal([*self._sealed])

    def undo_writes(self, outside_too: bool, on_tape_too: bool) -> None:
        """Put back what this pass overwrote of the tensors that were there before it."""
        for root, tensor, contents in reversed(self._old_contents):
            if outside_too if root.is_outside else on_tape_too:
                tensor.data.copy_(contents)
        for root, value in self._old_values.items():
            if root.is_outside or on_tape_too:
                root.value = value

    def has_overwritten(self, outside: bool) -> bool:
        return any(root.is_outside == outside for root in self._old_values)

    def stumble(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle

    def read_by_python(self, tensors: Any) -> None:
        for value in map(self.value_of, tape.leaves(Tensor, tensors)):
            self.reads_numbers |= value.moves
            if value.moves:
                self.stumble(NUMBERS)
            self.decisions.append(value)

    def value_of(self, tensor: Tensor) -> Value:
        return self._alias_of(tensor).value()

    def _alias_of(self, tensor: Tensor) -> Alias:
        if alias := self._memory.find(tensor):
            return alias
        value = Value.of(tensor)
        neighbours = self._memory.on_storage_of(tensor).values()
        if any(not each.root.is_outside or each.root in self._old_values for each in neighbours):
            value.obstacle, value.moves = KERNEL, True  # No operation made this view.
        elif transforms.is_wrapped(tensor):
            value.obstacle, value.moves = "it uses a tensor that is not among its arguments", True
        elif tape.is_inexact(tensor) and tensor.numel() and not tensor.requires_grad:
            value.obstacle, value.moves = self._doubt, bool(self._doubt)
            self.strangers.append(value)
        return self._memory.note(tensor, Alias(Root(tensor, value, is_outside=True)))

    def on_operation(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = observing.base_name(operator)
        if operator.namespace == "profiler":
            return operator(*args, **kwargs)
        if operator.namespace != "aten" and not observing.has_backward(operator):
            self.stumble(f"it calls {operator.name()}, which has no derivative")
        with self._opened((args, kwargs)):
            if torch.Tag.inplace_view in operator.tags:
                return self._reshape_in_place(operator, args, kwargs)
            if targets := observing.written_by(operator, args, kwargs):
                return self._write(operator, targets, args, kwargs)
            step = ForeignStep(_repeatable(operator, args, kwargs), *self._values((args, kwargs)))
            results = operator(*args, **kwargs)
            if operator.is_view or name == "_unsafe_view":
                self._note_views(operator, args, kwargs, results)
            elif name.startswith("new_") or name.endswith("_like") or not step.inputs:
                self._note_results(operator, ForeignStep(operator, *_shapes(args, kwargs)), results)
            elif isinstance(results, int | float | complex) and not name.startswith(("is_", "sym")):
                self.read_by_python(args)
            else:
                self._note_results(operator, step, results)
            return results

    def on_function(self, apply: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Take the call of another Function as one step, so that its own rules stay in force."""
        with observing.unobserved(), self._opened((args, kwargs)):
            step = ForeignStep(_from_this_random_state(apply, args), *self._values((args, kwargs)))
            given = [*tape.leaves(Tensor, (args, kwargs))]
            versions, results = [*map(observing.version, given)], apply(*args, **kwargs)
            if versions != [*map(observing.version, given)]:
                self.stumble("it calls a Function that works in place")
            results = tape.replaced(
                Tensor, lambda t: t.clone() if self._memory.on_storage_of(t) else t, results
            )
            for place, result in enumerate(tape.leaves(Tensor, results)):
                self._note_root(result, _result(step, place, result))
                if result.grad_fn:  # What that Function saved is not on the tape.
                    reason = "it calls autograd on another Function"
                    result.grad_fn.register_prehook(lambda _, r=reason: self.stumble(r))
            return results

    def _values(self, tree: Any) -> Any:
        return tape.replaced(Tensor, self.value_of, tree)

    def _note_root(self, tensor: Tensor, value: Value) -> None:
        root = Root(tensor, value, is_outside=False)
        if self._memory.note(tensor, Alias(root)).root is root:
            self.made[root] = tensor
            self._seal(_storages(tensor))

    def _note_results(self, operator: Any, step: ForeignStep, results: Any, start: int = 0) -> None:
        for place, result in enumerate(tape.leaves(Tensor, results), start):
            self._note_root(result, self._drawn(operator, _result(step, place, result), result))

    def _drawn(self, operator: Any, value: Value, tensor: Tensor) -> Value:
        is_sampler = observing.base_name(operator).startswith(_SAMPLERS)
        if _is_random(operator) and (is_sampler or not value.moves):
            value.constant, value.moves = tensor.clone(), False
            self.draws.append(value)
        return value

    def _note_views(self, operator: Any, args: Any, kwargs: Any, results: Any) -> None:
        alias = self._alias_of(args[0])
        for place, view in enumerate(tape.leaves(Tensor, results)):
            is_same = operator is torch.ops.aten.detach.default
            viewing = Viewing(operator, args[1:], kwargs, place)
            self._memory.note(view, alias if is_same else alias.further(viewing))

    def _reshape_in_place(self, operator: Any, args: Any, kwargs: Any) -> Any:
        alias, name = self._alias_of(args[0]), observing.base_name(operator)
        result = operator(*args, **kwargs)
        if name in ("squeeze_", "unsqueeze_", "transpose_", "t_", "as_strided_", "detach_"):
            viewing = Viewing(getattr(torch.ops.aten, name[:-1]), args[1:], kwargs, 0)
            self._memory.note(result, alias.further(viewing))
        elif self._memory.find(result) is not alias:
            self.stumble(f"it calls {name}")
        return result

    def _write(self, operator: Any, targets: Sequence[Tensor], args: Any, kwargs: Any) -> Any:
        aliases = {id(target): self._alias_of(target) for target in targets}
        for target in targets:
            self._back_up(target, aliases[id(target)].root)
        given = tape.replaced(
            Tensor, lambda t: aliases.get(id(t)) or self.value_of(t), (args, kwargs)
        )
        roots = [*{alias.root: None for alias in aliases.values()}]
        function = _repeatable(operator, args, kwargs, memory.writing(operator, roots))
        step = ForeignStep(function, ([root.value for root in roots], *given))
        results = operator(*args, **kwargs)
        if any(self._memory.find(target) is not aliases[id(target)] for target in targets):
            # An empty `out` has been given its shape.
            options = {k: v for k, v in given[1].items() if not isinstance(v, Alias)}
            self._note_results(
                operator, ForeignStep(operator.overloadpacket, given[0], options), results
            )
            return results
        for place, root in enumerate(roots):
            root.value = Value(step.moves and root.is_inexact, step, place)
            target = next(t for t in targets if aliases[id(t)].root is root)
            if root.layout == (target.shape, target.stride()):
                self._drawn(operator, root.value, target)
            self.made.setdefault(root, target)
        self._note_results(operator, step, results, len(roots))
        return results

    def _back_up(self, target: Tensor, root: Root) -> None:
        if root in self.made and root not in self._old_values:
            return
        if any(each.root is not root for each in self._memory.on_storage_of(target).values()):
            self.stumble("it overwrites memory that two tensors from outside it share")
        if root not in self._old_values and root.value.constant is not None:
            root.value.constant = root.value.constant.clone()
        self._old_values.setdefault(root, root.value)
        self._old_contents.append((root, target.data, target.clone()))

    @contextlib.contextmanager
    def _opened(self, arguments: Any) -> Iterator[None]:
        """Let an operation that is on the tape have its arguments' memory."""
        storages = self._sealed.intersection(_storages(arguments))
        self._unseal(storages)
        try:
            yield
        finally:
            self._seal(storages)

    def _seal(self, storages: Any) -> None:
        self._sealed.update(filter(observing.seal, storages))

    def _unseal(self, storages: Any) -> None:
        self._sealed.difference_update(storages)
        if not all([*map(observing.unseal, storages)]):
            self.stumble(KERNEL)


class _PythonWatch(TorchFunctionMode):
    """Sees the ways out of PyTorch that are no operation of ATen."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _TO_NUMBERS:
            self._recorder.read_by_python(args[0])
        elif name in ("tensor", "as_tensor", "new_tensor", "asarray"):
            lists = [each for each in (*args, *kwargs.values()) if isinstance(each, list | tuple)]
            self._recorder.read_by_python(lists)
        elif func in (Tensor.backward, torch.autograd.backward):
            raise tape.Unfollowable("it calls backward(), which adds to the gradients of others")
        elif func is torch.autograd.grad:  # The pass may be recorded more than once.
            kwargs = kwargs | {"retain_graph": True}
        return func(*args, **kwargs)


def _storages(tree: Any) -> list[UntypedStorage]:
    return [t.untyped_storage() for t in tape.leaves(Tensor, tree) if observing.has_own_memory(t)]


def _result(step: ForeignStep, place: int, tensor: Tensor) -> Value:
    return Value(step.moves and tape.is_inexact(tensor), step, place)


def _shapes(args: Any, kwargs: Any) -> Any:
    """Stand in for the tensors of which an operation reads no element."""

    def stand_in(tensor: Tensor) -> Value:
        if not observing.has_own_memory(tensor):
            return Value.of(tensor)
        layout = tensor.shape, tensor.stride()
        options = {"dtype": tensor.dtype, "device": tensor.device}
        return Value(False, ForeignStep(torch.empty_strided, layout, options))

    return tape.replaced(Tensor, stand_in, (args, kwargs))


def _is_random(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags


def _repeatable(operator: Any, args: Any, kwargs: Any, function: Any = None) -> Any:
    """Return `function`, or else the operator, such that it draws what the coming call draws."""
    if _is_random(operator) or operator.namespace != "aten":
        return _from_this_random_state(function or operator, (args, kwargs))
    return function or operator


def _from_this_random_state(function: Callable[..., Any], arguments: Any) -> Callable[..., Any]:
    state = RandomState(arguments)

    def run(*args: Any, **kwargs: Any) -> Any:
        with state.again():
            return function(*args, **kwargs)

    return run
