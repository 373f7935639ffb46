"""The caller's function and arguments, as a map that cannot disturb them."""

import inspect
import platform
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nthgrad._core.private import inspection, transforms
from nthgrad._implicit.calculus import is_continuous
from nthgrad.check._calling import randomness, tree
from nthgrad.check._calling.maps import ArgumentSlot, Map, Tensors, dense
from nthgrad.check._reports import causes, progress
from nthgrad.check._reports.causes import Finding

Function = Callable[..., Any]


def cast(tensor: Tensor, device: torch.device | str | None, dtype: torch.dtype | None) -> Tensor:
    """Move `tensor`, and give it the precision of `dtype` if it is real or complex."""
    if dtype is not None and is_continuous(tensor):
        precision = dtype.to_real()
        widened = torch.promote_types(precision, torch.float32).to_complex()
        target = widened if tensor.is_complex() else precision
        # Some devices have no float64, so widen after the move and narrow before it.
        tensor = (tensor.to(device) if precision == torch.float64 else tensor).to(target)
    return tensor.to(device)


def name_of(fn: Function) -> str:
    if isinstance(fn, partial):
        return name_of(fn.func)
    owner = getattr(fn, "__self__", None)
    if isinstance(owner, type):  # `SomeFunction.apply`
        return owner.__name__
    return str(getattr(fn, "__name__", type(fn).__name__))


class _Caller(nn.Module):
    """Holds every module in sight, so that `functional_call` can swap their tensors."""

    def __init__(self, modules: list[nn.Module]) -> None:
        super().__init__()
        self.held = nn.ModuleList(modules)

    def forward(self, call: Callable[[], Any]) -> Any:
        return call()


class Subject:
    """Finds the tensors among the arguments and parameters, and calls `fn` on copies of them.

    The copies are rounded to the dtype `rounding`, and then moved to `device` and `dtype`.
    `namesake` lends its parameters' names if `fn` has none.
    """

    def __init__(
        self,
        function: str,
        fn: Function,
        inputs: Any,
        seed: int,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        rounding: torch.dtype | None = None,
        namesake: Function | None = None,
    ) -> None:
        # PyTorch's gradcheck takes an output without a graph, beside others, as meant.
        self.skips_untracked = function in ("gradcheck", "gradgradcheck")
        self.ignored: set[str] = set()  # Outputs that are not differentiable by design.
        self.fn, self.seed, self.calls, self.in_place = fn, seed, 0, False
        self.function, self.inputs, self.device, self.dtype = function, inputs, device, dtype
        self.arguments, self.keywords = _read_inputs(inputs)
        labels = _labels(fn, len(self.arguments))
        if namesake and labels[:1] == ["inputs[0]"]:
            labels = _labels(namesake, len(labels))
        labelled = dict(zip(labels, self.arguments, strict=True))
        found = [
            leaf
            for name, value in (labelled | self.keywords).items()
            for leaf in tree.leaves(value, name)
        ]
        self._find_state(
            [(f"{name}.", leaf) for name, leaf in found if isinstance(leaf, nn.Module)]
        )
        self._find_variables([(name, leaf) for name, leaf in found if isinstance(leaf, Tensor)])
        self._held = {}
        with torch.inference_mode(False):
            for key, tensor in self._originals.items():
                rounded = cast(plain_tensor(tensor).detach(), None, rounding)
                self._held[key] = cast(cast(rounded, None, tensor.dtype), device, dtype).clone()
        self.devices = {tensor.device for tensor in self._held.values()}
        self._copies: dict[int, Tensor] = {}
        self.results: list[tuple[str, Any]] = []  # Every leaf of the latest result.
        self.result: Any = None
        self._like: Any = None  # Another side's result, in whose order this one's keys are read.
        self.watched: dict[str, int] = {}  # The tensors that count as results, by those names.
        self.copy: Callable[[Tensor], Tensor] = Tensor.clone  # Of each tensor that is held fixed.
        self.around: Callable[[], AbstractContextManager[object]] | None = None  # Each call.

    def _find_state(self, modules: list[tuple[str, nn.Module]]) -> None:
        """Find the tensors of these modules, and of the one that `fn` is or belongs to."""
        inner = self.fn.func if isinstance(self.fn, partial) else self.fn
        if isinstance(owner := getattr(inner, "__self__", inner), nn.Module):
            modules.append(("", owner))
        self.modules = modules  # Each after the prefix of its tensors' names.
        self._caller = _Caller([module for _, module in modules])
        self._state = dict([*self._caller.named_parameters(), *self._caller.named_buffers()])
        self.state = {}  # The modules' tensors, by the names that reports use.
        for path, tensor in self._state.items():
            _, position, name = path.split(".", 2)
            self.state[modules[int(position)][0] + name] = tensor

    def _find_variables(self, given: list[tuple[str, Tensor]]) -> None:
        marked = any(tensor.requires_grad for _, tensor in given)
        chosen = {id(t) for _, t in given if not marked and is_continuous(t) and not _is_sparse(t)}
        self.names: dict[int, str] = {}
        self._originals: dict[int, Tensor] = {}
        for name, tensor in [*given, *self.state.items()]:
            self._check(name, tensor)
            self.names.setdefault(id(tensor), name)
            self._originals[id(tensor)] = tensor
        self._variables = [
            key
            for key, tensor in self._originals.items()
            if (tensor.requires_grad or key in chosen) and tensor.numel()
        ]

    def _check(self, name: str, tensor: Tensor) -> None:
        if tensor.is_meta or tensor.is_nested or (_is_sparse(tensor) and tensor.requires_grad):
            kind = "meta" if tensor.is_meta else "nested" if tensor.is_nested else "sparse"
            raise TypeError(
                f"{self.function}: {name} must be a dense tensor with values, got a {kind} one. "
                "Pass its values, and build it inside the function."
            )

    @property
    def point(self) -> list[Tensor]:
        return [self._held[key] for key in self._variables]

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The caller's tensors, by name."""
        return {self.names[key]: tensor for key, tensor in self._originals.items()}

    @property
    def held(self) -> list[Tensor]:
        """All the tensors, as the function gets them."""
        return [*self._held.values()]

    @property
    def weights(self) -> list[int]:
        """The places in `point` of the modules' parameters."""
        state = {*map(id, self.state.values())}
        return [place for place, key in enumerate(self._variables) if key in state]

    @property
    def unseen(self) -> str:
        """Say which output cannot be checked, if there is one."""
        opaque = ((name, leaf) for name, leaf in self.results if isinstance(leaf, tree.Opaque))
        return next(
            (f"cannot see into {n}, a {leaf.kind}; return tensors" for n, leaf in opaque), ""
        )

    def described(self) -> dict[str, Any]:
        """Return a report's `inputs` and `versions`."""
        inputs = tuple(
            f"{self.names[key]}: {str(t.dtype).removeprefix('torch.')} {[*t.shape]} on {t.device}"
            for key, t in self._held.items()
        )
        ours, python = sys.modules["nthgrad"].__version__, platform.python_version()
        versions = f"nthgrad {ours}, PyTorch {torch.__version__}, Python {python}"
        return {"inputs": inputs, "versions": versions}

    @property
    def fixed(self) -> dict[int, Tensor]:
        """The arguments that are not differentiated, under keys that every subject shares."""
        skipped = {*self._variables, *map(id, self.state.values())}
        return {key: tensor for key, tensor in self._held.items() if key not in skipped}

    @contextmanager
    def holding(self, fixed: Mapping[int, Tensor]) -> Iterator[None]:
        """Within the block, these replace some of `fixed`."""
        held = self._held
        self._held = held | {k: cast(t, held[k].device, held[k].dtype) for k, t in fixed.items()}
        try:
            yield
        finally:
            self._held = held

    def follow(self, reference: "Subject") -> None:
        """Give the results that `reference` does, in its order: those that it writes to as well."""
        self._like, keys = reference.result, reference.watched.values()
        self._watch({role for role, key in reference._roles.items() if key in keys})

    def before(self, name: str, point: Tensors, fixed: Mapping[int, Tensor]) -> Tensor:
        """Return what a watched tensor holds before a call."""
        given = {**self._held, **fixed, **dict(zip(self._variables, point, strict=True))}
        return given[self.watched[name]]

    @property
    def _roles(self) -> dict[str, int]:
        """The tensors' keys, under names that two subjects share and that sort alike."""
        state = {id(tensor): name for name, tensor in self.state.items()}
        return {
            f"{state.get(key, f' {place:08}')} {tensor.shape}": key
            for place, (key, tensor) in enumerate(self._held.items())
        }

    def _watch(self, roles: Collection[str]) -> None:
        keys = [self._roles[role] for role in sorted(roles)]
        self.watched = {f"{self.names[key]} afterwards": key for key in keys}

    def _written_roles(self) -> set[str]:
        """Leave out a result that autograd knows to be in place, as that of `relu_`."""
        return {
            role
            for role, key in self._roles.items()
            if self._is_written(key) and not (self._is_returned(key) and self._copies[key].grad_fn)
        }

    def _is_written(self, key: int) -> bool:
        before = self._held[key]
        return not (_is_sparse(before) or same_values(self._copies[key], before))

    def _is_returned(self, key: int) -> bool:
        return any(leaf is self._copies[key] for _, leaf in self.results)

    def written(self, allow: Collection[str], notes: list[str]) -> Iterator[Finding]:
        """Find the arguments, neither differentiated nor watched, that the latest call wrote to."""
        for key, before in self.fixed.items():
            if key in self.watched.values() or not self._is_written(key):
                continue
            name = self.names[key]
            # Only a reference can say whether numbers, such as running statistics, should change.
            is_meant = is_continuous(before) and (
                self.function != "kernel" or self._is_returned(key)
            )
            if is_meant or causes.MUTATED in allow:
                notes.append(f"The function writes to {name}. Each call was given a copy.")
            else:
                yield Finding(causes.MUTATED, f"The forward writes to {name}.", name)

    def bind(self, tensors: Tensors) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the arguments, with these tensors as the variables and copies of the others."""
        copies = dict(zip(self._variables, tensors, strict=True))
        copies |= {key: self.copy(held) for key, held in self._held.items() if key not in copies}
        self._copies = copies

        def swap(leaf: Any) -> Any:
            return _typed_like(copies[id(leaf)], leaf) if isinstance(leaf, Tensor) else leaf

        return tree.mapped(swap, self.arguments), tree.mapped(swap, self.keywords)

    def call(self, tensors: Tensors, functional: bool = False) -> list[Tensor]:
        """Run `fn` with these values for the variables, and return its floating-point outputs."""
        self.calls += 1
        progress.count_call()
        arguments, keywords = self.bind([t.clone() for t in tensors] if self.in_place else tensors)

        def run() -> Any:
            with self.around() if self.around else nullcontext():
                return self.fn(*arguments, **keywords)

        # Every call sees the same random numbers, so dropout is a function like any other.
        randomness.seed_globals(self.seed, self.devices)
        if self._state:
            state = {key: self._copies[id(tensor)] for key, tensor in self._state.items()}
            result = torch.func.functional_call(self._caller, state, (run,))
        else:
            result = run()
        self.result, self.results = (
            result,
            [
                (name, dense(plain_tensor(leaf)) if isinstance(leaf, Tensor) else leaf)
                for name, leaf in tree.leaves(result, "output", True, self._like)
            ],
        )
        self.results += [(n, self._copies[key].detach().clone()) for n, key in self.watched.items()]
        return list(self._outputs().values())

    def _outputs(self) -> dict[str, Tensor]:
        return {
            name: leaf
            for name, leaf in self.results
            if is_differentiable(leaf) and name not in self.ignored
        }

    @contextmanager
    def as_map(self, leading: "Subject | None" = None) -> Iterator[Map]:
        """Yield the map. Whatever happens in the block, the caller's state is kept.

        As the reference of the subject that it is `leading`, it watches what it writes to.
        """
        originals = [self._originals[key] for key in self._variables]
        contents = [tensor.data for tensor in originals]
        slots = [ArgumentSlot(self.names[key]) for key in self._variables]
        root = Map(self.call, self.point, slots, [])
        with (
            randomness.globals_kept(self.devices),
            torch.inference_mode(False),
            torch.enable_grad(),
        ):
            with inspection.declared_constants() as constants:
                outputs = self._first_call(root)
                if leading and (roles := self._written_roles() & leading._roles.keys()):
                    self._watch(roles)
                    outputs = self.call(root.leaves(root.point))
                nodes = set(transforms.graph_nodes(outputs))
            self.ignored = {
                name
                for name, output in self._outputs().items()
                if any(output is constant for constant in constants)
                or (self.skips_untracked and nodes and not output.requires_grad)
                or (self.function == "parity" and name in self.watched)
            }
            watched = self.watched.values()
            root.overwritten = frozenset(i for i, k in enumerate(self._variables) if k in watched)
            root.outputs = [*map(ArgumentSlot, self._outputs())]
            reached = {id(node.variable) for node in nodes if hasattr(node, "variable")}
            root.pinned = {
                index: tensor
                for index, tensor in enumerate(originals)
                if id(tensor) in reached or tensor.grad_fn in nodes
            }
            for index, tensor in root.pinned.items():
                if tensor.is_complex() or tensor.dtype != root.point[index].dtype:
                    raise ValueError(
                        f"{self.function}: the function reads {slots[index].name} through a "
                        "closure, which works only for real tensors in their own dtype. "
                        "Use the argument, or pass the module itself."
                    )
            try:
                with warnings.catch_warnings():
                    # The first call has given the warnings that concern the caller's inputs.
                    warnings.simplefilter("ignore")
                    yield root
            finally:
                for index, tensor in root.pinned.items():
                    tensor.data = contents[index]

    def is_random(self, root: Map) -> bool:
        """Whether the function draws from the global generators."""
        randomness.seed_globals(self.seed)
        unused = torch.get_rng_state()
        first, again = root.evaluate(root.point), root.evaluate(root.point)
        if not torch.equal(unused, torch.get_rng_state()):
            return True
        self.seed ^= 1
        other = root.evaluate(root.point)
        self.seed ^= 1
        return all(map(same_values, first, again)) and not all(map(same_values, first, other))

    def _first_call(self, root: Map) -> list[Tensor]:
        try:
            return self.call(root.leaves(root.point))
        except RuntimeError as error:
            if "leaf Variable" not in str(error):
                raise
        self.in_place = True
        return self.call(root.leaves(root.point))


def is_differentiable(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and is_continuous(leaf) and leaf.numel() > 0


def same_values(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    return bool(((first == second) | ((first != first) & (second != second))).all())


def _is_sparse(tensor: Tensor) -> bool:
    return tensor.layout != torch.strided


def plain_tensor(tensor: Tensor) -> Tensor:
    return tensor if type(tensor) in (Tensor, nn.Parameter) else tensor.as_subclass(Tensor)


def _typed_like(tensor: Tensor, original: Tensor) -> Tensor:
    if type(original) is Tensor or isinstance(original, nn.Parameter):
        return tensor
    typed = tensor.as_subclass(type(original))
    vars(typed).update(vars(original))
    return typed


def _read_inputs(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the positional arguments and the keywords."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return tuple(inputs) if type(inputs) in (tuple, list) else (inputs,), {}


def _labels(fn: Function, count: int) -> list[str]:
    """Name the positional arguments as the function does, where it has a signature."""
    owner = getattr(fn, "__self__", None)
    skipped = 0
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        fn, skipped = owner.forward, owner.setup_context is torch.autograd.Function.setup_context
    try:
        parameters = inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn).parameters
    except (TypeError, ValueError):
        return [f"inputs[{index}]" for index in range(count)]
    names = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD][skipped:]
    return [names[index] if index < len(names) else f"inputs[{index}]" for index in range(count)]
