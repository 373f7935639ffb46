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
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from nthgrad._core import backends, internals
from nthgrad._core.shards import is_distributed

Form = TypeVar("Form", bound=tuple[Any, ...])
Operands = dict[str, Tensor]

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
        """Yield each term of ∇T · deltas: its operands, and the names it no longer depends on."""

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
        if not internals.are_plain(operands.values()):
            if internals.needs_standard_operators():
                return self._lowered(call, operands)
            return self._dispatch(call, operands)
        if internals.may_be_differentiated(operands.values()):
            return internals.record(_Gradients, _Node(self, call, (*operands,)), *operands.values())
        return self._run(call, operands)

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
            return internals.record(_Gradients, _Node(self, call, (*operands,)), *operands.values())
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


@dataclass(slots=True)
class _Node:
    """A call as the autograd graph holds it. Not a tuple, which `torch.func` would unpack."""

    family: Family[Any]
    call: Call[Any]
    names: tuple[str, ...]

    def named(self, tensors: Sequence[Tensor]) -> Operands:
        return dict(zip(self.names, tensors, strict=True))

    def differentiate(
        self, tensors: Sequence[Tensor], deltas: Operands, wanted: Sequence[str]
    ) -> Operands:
        """Return the gradients of ∇T · deltas in `wanted`, less those that vanish identically."""
        totals: Operands = {}
        for operands, constant in self.family.along(self.named(tensors), deltas):
            if names := tuple(name for name in wanted if name not in constant):
                terms = self.family(self.call._replace(wanted=names), operands)
                for name, term in zip(names, terms, strict=True):
                    totals[name] = totals[name] + term if name in totals else term
        return totals

    def batch(
        self, tensors: Sequence[Tensor], axes: Sequence[int | None], size: int
    ) -> list[tuple[Tensor, int]]:
        operands, batched = self.named(tensors), _present(self.names, axes)
        operands |= {name: operands[name].movedim(axis, 0) for name, axis in batched.items()}
        return self.family.batch(self.call, operands, batched, size)


_Item = TypeVar("_Item")


def _present(names: Sequence[str], items: Sequence[_Item | None]) -> dict[str, _Item]:
    return {name: item for name, item in zip(names, items, strict=True) if item is not None}


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(node: _Node, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(node.family._unrecorded(node.call, node.named(tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.node, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        node: _Node = ctx.node
        edges = zip(node.names, ctx.needs_input_grad[1:], ctx.next_functions, strict=True)
        wanted = [
            name for name, needed, (edge, _) in edges if needed and internals.gradient_is_used(edge)
        ]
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
