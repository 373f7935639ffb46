"""Families of kernels that are closed under differentiation, as PyTorch operators.

A family is a scalar T of named operands. A call returns the gradients of T in some of
those names. For a perturbation δ of the operands, the directional derivative T' = ∇T · δ is
a sum of members of the same family, and second derivatives are symmetric. So:

- forward mode is the same gradients of T', with δ the operands' tangents;
- reverse mode is the operands' gradients of T', with δ the outputs' cotangents.

Both are calls to the family, which is why no order runs out.
"""

import ast
import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from nthgrad._core import backends, internals, shortcuts
from nthgrad._core.shards import is_distributed

Form = TypeVar("Form", bound=tuple[Any, ...])
Operands = dict[str, Tensor]

_FEW_ELEMENTS = 1 << 14
_LIBRARY = torch.library.Library("nthgrad", "DEF")


class Call(NamedTuple, Generic[Form]):
    """All that a call takes besides tensors."""

    form: Form  # A named tuple of literals: the options.
    sizes: tuple[int, ...]  # The lengths that fix the outputs' shapes; may be symbolic.
    wanted: tuple[str, ...]  # The names whose gradients to return.
    backend: str


class Layout(NamedTuple):
    """How an output is allocated."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


Backend = Callable[[Call[Form], Operands], Sequence[Tensor]]
Kernels = Callable[..., Sequence[Tensor]]  # Of the operands, in order.


@dataclass(frozen=True)
class Planned(Generic[Form]):
    """A back end whose `plan` serves all operands with the same shapes, strides and dtypes."""

    plan: Callable[[Call[Form], Operands], Kernels]

    def __call__(self, call: Call[Form], operands: Operands) -> Sequence[Tensor]:
        return self.plan(call, operands)(*operands.values())


class Family(ABC, Generic[Form]):
    """A subclass gives the mathematics; an instance is the operator `torch.ops.nthgrad.<name>`."""

    name: ClassVar[str]
    form_type: ClassVar[Callable[..., Any]]

    @abstractmethod
    def layouts(self, call: Call[Form], operands: Operands) -> list[Layout]:
        """Describe each wanted output."""

    @abstractmethod
    def along(
        self, operands: Operands, deltas: Operands
    ) -> Iterator[tuple[Operands, Collection[str]]]:
        """Yield each term of ∇T · deltas: its operands, and the names it no longer depends on.

        It may only rearrange the operands and deltas, and must not look at them.
        """

    def batch(
        self, call: Call[Form], operands: Operands, batched: Collection[str], size: int
    ) -> list[tuple[Tensor, int]]:
        """Run `call` for each entry along the first axis of the `batched` operands.

        Returns each output with the place of that axis. The entries join the call's first size,
        which is every operand's first axis; integer operands describe the whole call.
        """
        batch, *others = call.sizes
        folded = dict(operands)
        for name, tensor in operands.items():
            if tensor.is_floating_point():
                tensor = with_batch_axis(tensor, name in batched, size)
                folded[name] = tensor.reshape(size * batch, *tensor.shape[2:])
            elif name in batched:
                raise ValueError(
                    f"nthgrad: {name} must be the same throughout a vmap, got a batch."
                )
        outputs = self(call._replace(sizes=(size * batch, *others)), folded)
        return [(output.view(size, batch, *output.shape[1:]), 0) for output in outputs]

    def __init__(
        self, kernels: dict[str, Backend[Form]], standard: Backend[Form] | None = None
    ) -> None:
        """`standard` computes a call with operators that ONNX has, and at symbolic sizes."""
        self._kernels, self._standard = kernels, standard
        _LIBRARY.define(f"{self.name}(Tensor[] operands, str header, SymInt[] sizes) -> Tensor[]")
        self._operator = getattr(torch.ops.nthgrad, self.name).default
        for key, kernel in {
            "FuncTorchDynamicLayerFrontMode": self._transformed,
            "Batched": self._legacy_batched,
            "Autograd": self._recorded,
            "CompositeExplicitAutograd": self._run,
        }.items():
            _LIBRARY.impl(self.name, self._unpacking(kernel), key)
        torch.library.register_fake(self._operator, self._unpacking(self._allocate), lib=_LIBRARY)

    def __call__(self, call: Call[Form], operands: Operands) -> Sequence[Tensor]:
        # The dispatcher would reach the same places, at several times a small kernel's cost.
        if torch.compiler.is_dynamo_compiling():
            return self._dispatch(call, operands)
        if node := self._shortcut(call, operands):
            return node.run(*operands.values())
        if not internals.are_plain(operands.values()):
            if internals.needs_standard_operators():
                return self._lowered(call, operands)
            return self._dispatch(call, operands)
        if internals.may_be_differentiated(operands.values()):
            return _record(_Node(self, call, (*operands,)), *operands.values())
        return self._run(call, operands)

    def bound(self, call: Call[Form], operands: Operands) -> Kernels:
        """Return this call as a function of its operands, for `shortcuts.shortcut` to keep."""
        if node := self._shortcut(call, operands):
            return node.run
        return _by_place(self, call, (*operands,))

    def _shortcut(self, call: Call[Form], operands: Operands) -> "_Node | None":
        """Return the call with its kernels found, if its operands are plain and on the CPU."""
        if torch.compiler.is_compiling():
            return None
        names, tensors = (*operands,), (*operands.values(),)
        node: _Node | None
        key, node = shortcuts.find((self, call, names), tensors)
        if key and not node and shortcuts.may_keep(tensors):
            name = backends.resolve(call.backend, tensors[0])
            backend = self._kernels[name]
            kernels = _by_place(backend, call, names)
            if name == "cpu" and isinstance(backend, Planned):
                kernels = backend.plan(call, operands)
            shapes = [t.shape for t in tensors] + [o.shape for o in self.layouts(call, operands)]
            node = _Node(self, call, names, kernels, sum(map(math.prod, shapes)) <= _FEW_ELEMENTS)
            shortcuts.keep(key, tensors, node)
        return node

    def _dispatch(self, call: Call[Form], operands: Operands) -> Sequence[Tensor]:
        header = str((tuple(call.form), tuple(operands), call.wanted, call.backend))
        outputs: list[Tensor] = self._operator(list(operands.values()), header, call.sizes)
        return outputs

    def _lowered(self, call: Call[Form], operands: Operands) -> Sequence[Tensor]:
        if self._standard is None:
            raise NotImplementedError(
                f"nthgrad: the operator {self.name!r} has no form in ONNX or TorchScript. "
                "Use torch.export."
            )
        return self._standard(call, operands)

    def _unpacking(self, kernel: Backend[Form]) -> Callable[..., list[Tensor]]:
        def unpack(tensors: list[Tensor], header: str, sizes: list[int]) -> list[Tensor]:
            options, names, wanted, backend = _parse(header)
            call = Call(type(self).form_type(*options), tuple(sizes), wanted, backend)
            return list(kernel(call, dict(zip(names, tensors, strict=True))))

        return unpack

    def _transformed(self, call: Call[Form], operands: Operands) -> Sequence[Tensor]:
        apply: Callable[..., Sequence[Tensor]] = _Gradients.apply
        return apply(_Node(self, call, (*operands,)), *operands.values())

    def _legacy_batched(self, call: Call[Form], operands: Operands) -> Sequence[Tensor]:
        tensors, axes, size, rebatch = internals.unbatch_legacy([*operands.values()])
        outputs = _Node(self, call, (*operands,)).batch(tensors, axes, size)
        return [rebatch(_outermost(output, axis)) for output, axis in outputs]

    def _recorded(self, call: Call[Form], operands: Operands) -> Sequence[Tensor]:
        if internals.needs_standard_operators() and not internals.are_plain(operands.values()):
            # A graph that already holds this operator, whose later views rely on its strides.
            pairs = zip(self._allocate(call, operands), self._lowered(call, operands), strict=True)
            return [output.copy_(result) for output, result in pairs]
        if internals.may_be_differentiated(operands.values()):
            return _record(_Node(self, call, (*operands,)), *operands.values())
        return self._unrecorded(call, operands)

    def _unrecorded(self, call: Call[Form], operands: Operands) -> Sequence[Tensor]:
        if internals.are_plain(operands.values()):
            return self._run(call, operands)
        if is_distributed(*operands.values()):
            raise NotImplementedError(
                "nthgrad: this call cannot take a DTensor. Sampling, attention and filtering do, "
                "outside torch.func; elsewhere, pass its to_local() or full_tensor()."
            )
        with internals.below_autograd():
            return self._dispatch(call, operands)

    def _run(self, call: Call[Form], operands: Operands) -> Sequence[Tensor]:
        backend = backends.resolve(call.backend, next(iter(operands.values())))
        return self._kernels[backend](call, operands)

    def _allocate(self, call: Call[Form], operands: Operands) -> Sequence[Tensor]:
        return allocate(self.layouts(call, operands), next(iter(operands.values())))


def _by_place(function: Backend[Form], call: Call[Form], names: Sequence[str]) -> Kernels:
    return lambda *tensors: function(call, dict(zip(names, tensors, strict=True)))


def allocate(layouts: Sequence[Layout], like: Tensor) -> list[Tensor]:
    """Return an uninitialised tensor for each layout, on the device of `like`."""
    return [
        like.new_empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in layouts
    ]


def require_plain_call(
    call: Call[Any], operands: Operands, known: Collection[str], wanted: Collection[str]
) -> None:
    """Refuse the members of a family that only derivatives call: they have no standard form."""
    if not (set(operands) <= set(known) and set(call.wanted) <= set(wanted)):
        raise NotImplementedError(
            "nthgrad: an operator's derivative has no form in ONNX or TorchScript. "
            "For slopes in the grid, export grid_sample_jet."
        )


def with_batch_axis(tensor: Tensor, has_one: bool, size: int) -> Tensor:
    return tensor if has_one else tensor.expand(size, *tensor.shape)


def _outermost(tensor: Tensor, axis: int) -> Tensor:
    """Move an axis to the front, in memory too: the older vmap's views need that."""
    moved = tensor.permute(axis, *(other for other in range(tensor.ndim) if other != axis))
    return moved.contiguous()


_parse = functools.lru_cache(maxsize=1024)(ast.literal_eval)


@dataclass(slots=True, eq=False)
class _Node:
    """A call as the autograd graph holds it. Not a tuple, which `torch.func` would unpack."""

    family: Family[Any]
    call: Call[Any]
    names: tuple[str, ...]
    kernels: Kernels | None = None  # Known where the operands' layouts are.
    is_small: bool = False

    def named(self, tensors: Sequence[Tensor]) -> Operands:
        return dict(zip(self.names, tensors, strict=True))

    def run(self, *tensors: Tensor) -> Sequence[Tensor]:
        if internals.may_be_differentiated(tensors):
            return _record(self, *tensors)
        assert self.kernels
        return self.kernels(*tensors)

    def differentiate(
        self, tensors: Sequence[Tensor], deltas: Operands, wanted: tuple[str, ...]
    ) -> Operands:
        """Return the gradients of ∇T · deltas in `wanted`, less those that vanish identically."""
        given, key, terms = (*tensors, *deltas.values()), None, None
        if self.kernels and not torch.compiler.is_compiling():
            key, terms = shortcuts.find((self, wanted, *deltas), given)
        if terms is None:
            terms = [*self._terms(given, deltas, wanted)]
            if key and shortcuts.may_keep(given):
                shortcuts.keep(key, given, terms)
        totals: Operands = {}
        for run, places, names in terms:
            for number, term in enumerate(run(*map(given.__getitem__, places))):
                name = names[number]
                totals[name] = totals[name] + term if name in totals else term
        return totals

    def _terms(
        self, given: Sequence[Tensor], deltas: Collection[str], wanted: Sequence[str]
    ) -> Iterator[tuple[Kernels, list[int], tuple[str, ...]]]:
        """Yield each term's call, its operands' places in `given`, and the names of its results."""
        # The rule only moves operands about, so their places can stand in for them.
        along: Any = self.family.along
        own = {name: place for place, name in enumerate(self.names)}
        others = {name: place for place, name in enumerate(deltas, len(own))}
        for places, constant in along(own, others):
            if names := tuple(name for name in wanted if name not in constant):
                operands = {name: given[place] for name, place in places.items()}
                call = self.call._replace(wanted=names)
                yield self.family.bound(call, operands), [*places.values()], names

    def batch(
        self, tensors: Sequence[Tensor], axes: Sequence[int | None], size: int
    ) -> list[tuple[Tensor, int]]:
        operands, batched = self.named(tensors), _present(self.names, axes)
        operands |= {name: operands[name].movedim(axis, 0) for name, axis in batched.items()}
        return self.family.batch(self.call, operands, batched, size)


_Item = TypeVar("_Item")


def _present(names: Sequence[str], items: Sequence[_Item | None]) -> dict[str, _Item]:
    return {names[number]: item for number, item in enumerate(items) if item is not None}


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(node: _Node, *tensors: Tensor) -> tuple[Tensor, ...]:
        if node.kernels:
            return tuple(node.kernels(*tensors))
        return tuple(node.family._unrecorded(node.call, node.named(tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.node = inputs[0]
        internals.save_for_both_modes(ctx, inputs[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        node: _Node = ctx.node
        needed = ctx.needs_input_grad[1:]
        if not node.is_small:  # Asking can take 20 microseconds, more than a small gradient does.
            edges = zip(needed, ctx.next_functions, strict=True)
            needed = [
                is_needed and internals.gradient_is_used(edge) for is_needed, (edge, _) in edges
            ]
        wanted = (*itertools.compress(node.names, needed),)
        deltas = _present(node.call.wanted, cotangents)
        gradients = node.differentiate(ctx.saved_tensors, deltas, wanted)
        return None, *map(gradients.get, node.names)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        node: _Node = ctx.node
        with internals.nested_forward_mode():
            tensors = [internals.primal(tensor) for tensor in ctx.saved_tensors]
            results = node.differentiate(tensors, _present(node.names, tangents), node.call.wanted)
            layouts = node.family.layouts(node.call, node.named(tensors))
            return tuple(
                results[name] if name in results else tensors[0].new_zeros(shape, dtype=dtype)
                for name, (shape, _strides, dtype) in zip(node.call.wanted, layouts, strict=True)
            )

    @staticmethod
    def vmap(
        info: Any, axes: tuple[int | None, ...], node: _Node, *tensors: Tensor
    ) -> tuple[tuple[Any, ...], ...]:
        return tuple(zip(*node.batch(tensors, axes[1:], info.batch_size), strict=True))


_record = internals.recorder(_Gradients)
