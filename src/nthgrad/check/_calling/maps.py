"""A function from tensors to tensors, whose derivative in either mode is another such map.

The derivative takes its cotangents or tangents as further inputs. So checking order k is
checking order 1 of a map that is k − 1 modes deep.
"""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.autograd import forward_ad

from nthgrad._core.private import inspection
from nthgrad.check._arguments import FORWARD, REVERSE, Chain

Tensors = Sequence[Tensor]
Sparse = Mapping[int, Tensor]  # Tensors by position; the rest are zero.

_REFUSAL = re.compile(
    r"not (yet |currently )?(implemented|supported)|unsupported|(does not|doesn't|do not) "
    r"(currently |yet )?support|must (implement|override)|once_differentiable|incompatible with"
    r"|no autograd formula|can't call numpy\(\)|donated buffers|not differentiable",
    re.IGNORECASE,
)
# Python's own words for a plain mistake, such as arithmetic on None.
_MISTAKE = re.compile(r"unsupported (operand|format)|not supported between|object does not support")


def is_refusal(error: Exception, chain: Chain) -> bool:
    """Whether `error` says that a mode is not offered, as opposed to being broken."""
    # Above order 1, PyTorch's forward mode turns operators away in many words, its own included.
    if (len(chain) > 1 and FORWARD in chain) or isinstance(error, NotImplementedError):
        return True
    return bool(_REFUSAL.search(str(error)) and not _MISTAKE.search(str(error)))


def refusal(error: Exception) -> str:
    """Say why a mode is not offered. Most custom Functions have no `jvp`: two words will do."""
    return "no jvp" if "implement the jvp function" in str(error) else summary(error)


def summary(error: BaseException) -> str:
    sentence = re.split(r"\n|(?<=[a-z)]\.) ", str(error).strip())[0]
    return f"{type(error).__name__}: {sentence[:200]}".removesuffix(": ")


@dataclass(frozen=True)
class ArgumentSlot:
    """An input or output of a map."""

    name: str
    paired: bool = False  # A complex tensor, held with a last axis of two real numbers.
    linear: bool = False  # A cotangent or tangent.

    def element(self, shape: Sequence[int], flat: int) -> tuple[str, tuple[int, ...]]:
        """Return the name and index of an element, as the caller knows it."""
        index = []
        for length in reversed(shape):
            flat, position = divmod(flat, length)
            index.append(position)
        if self.paired:
            return f"{self.name}.{('real', 'imag')[index[0]]}", tuple(index[:0:-1])
        return self.name, tuple(index[::-1])


@dataclass
class Map:
    # The flag asks for torch.func, which alone can nest forward mode but takes fewer operators.
    call: Callable[[Tensors, bool], list[Tensor]]
    point: list[Tensor]
    inputs: list[ArgumentSlot]
    outputs: list[ArgumentSlot]
    chain: Chain = ()
    # The caller's own tensors, where the function reads them through a closure.
    pinned: Sparse = field(default_factory=dict)
    overwritten: frozenset[int] = frozenset()  # The inputs that it is meant to write to.
    is_large: bool = False  # It stands for so many inputs that kinks lie close to every point.

    @cached_property
    def values(self) -> list[Tensor]:
        return self.evaluate(self.point)

    def leaves(self, point: Tensors) -> list[Tensor]:
        """Return copies of `point` that require gradients."""
        copies = [tensor.detach().clone().requires_grad_() for tensor in point]
        for index, original in self.pinned.items():
            original.data, copies[index] = copies[index].detach(), original
        return copies

    def evaluate(self, point: Tensors) -> list[Tensor]:
        return [output.detach().clone() for output in self.call(self.leaves(point), False)]

    def pull(self, point: Tensors, cotangents: Sparse) -> list[Tensor]:
        """Return each input's gradient."""
        leaves = self.leaves(point)
        copies = {index: cotangent.clone() for index, cotangent in cotangents.items()}
        return gradients(self.call(leaves, False), leaves, copies)

    def push(self, point: Tensors, tangents: Sparse) -> list[Tensor]:
        """Return each output's tangent."""
        nested = FORWARD in self.chain
        primals = [tensor.clone() for tensor in point] if nested else self.leaves(point)
        copies = {index: tangent.clone() for index, tangent in tangents.items()}
        return [tangent.detach() for tangent in self.tangents(primals, copies, nested)]

    def tangents(self, primals: Tensors, tangents: Sparse, functional: bool) -> list[Tensor]:
        if self.pinned:
            raise NotImplementedError("a tangent cannot reach a tensor held by a closure")
        if functional:

            def call(*moving: Tensor) -> list[Tensor]:
                return self.call(replaced(primals, dict(zip(tangents, moving, strict=True))), True)

            moving = tuple(primals[index] for index in tangents)
            return list(torch.func.jvp(call, moving, tuple(tangents.values()))[1])
        with forward_ad.dual_level():
            duals = {
                index: forward_ad.make_dual(primals[index], t) for index, t in tangents.items()
            }
            pairs = map(forward_ad.unpack_dual, self.call(replaced(primals, duals), False))
            return [torch.zeros_like(y) if tangent is None else tangent for y, tangent in pairs]

    def derivative(self, mode: str, seeds: Tensors) -> "Map":
        """Return the derivative in `mode`, as a map of the inputs and of these (co)tangents."""
        count = len(self.point)

        def reverse(tensors: Tensors, functional: bool) -> list[Tensor]:
            primals, cotangents = tensors[:count], tensors[count:]
            if functional:
                pull = torch.func.vjp(lambda *moving: self.call(moving, True), *primals)[1]
                return list(pull(list(cotangents)))
            outputs = self.call(primals, False)
            copies = {index: cotangent.clone() for index, cotangent in enumerate(cotangents)}
            return gradients(outputs, primals, copies, create_graph=True)

        def forward(tensors: Tensors, functional: bool) -> list[Tensor]:
            tangents = {index: tangent.clone() for index, tangent in enumerate(tensors[count:])}
            return self.tangents(tensors[:count], tangents, functional)

        chain = (*self.chain, mode)
        nested = chain.count(FORWARD) > 1
        rule = reverse if mode == REVERSE else forward
        seeded, results = self.derivative_slots(mode)
        return Map(
            lambda tensors, functional: rule(tensors, functional or nested),
            [*self.point, *seeds],
            [*self.inputs, *seeded],
            results,
            chain,
            self.pinned,
            is_large=self.is_large,
        )

    def derivative_slots(self, mode: str) -> tuple[list[ArgumentSlot], list[ArgumentSlot]]:
        """Name the further inputs of a derivative, and its outputs."""
        primes = "′" * len(self.chain)
        if mode == REVERSE:
            seed, sources, result, targets = "cotangent", self.outputs, "grad", self.inputs
        else:
            seed, sources, result, targets = "tangent", self.inputs, "jvp", self.outputs
        return (
            [ArgumentSlot(f"{seed}{primes}({slot.name})", slot.paired, True) for slot in sources],
            [ArgumentSlot(f"{result}{primes}({slot.name})", slot.paired) for slot in targets],
        )

    def over_reals(self) -> "Map":
        """Return this map with each complex number as two real ones."""
        inputs = _paired(self.inputs, self.point)

        def call(tensors: Tensors, functional: bool) -> list[Tensor]:
            native = [
                torch.complex(*tensor.unbind(-1)) if slot.paired else tensor
                for tensor, slot in zip(tensors, inputs, strict=True)
            ]
            return [as_real(output) for output in self.call(native, functional)]

        point = [as_real(tensor) for tensor in self.point]
        outputs = _paired(self.outputs, self.values)
        return Map(call, point, inputs, outputs, (), self.pinned, is_large=self.is_large)


def _paired(slots: Sequence[ArgumentSlot], tensors: Tensors) -> list[ArgumentSlot]:
    pairs = zip(slots, tensors, strict=True)
    return [dataclasses.replace(slot, paired=tensor.is_complex()) for slot, tensor in pairs]


def dense(tensor: Tensor) -> Tensor:
    # In PyTorch 2.14, `to_dense` of a dense tensor drops nested tangents.
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def gradients(
    outputs: Tensors, inputs: Tensors, cotangents: Sparse, **options: bool
) -> list[Tensor]:
    """`autograd.grad`, with zeros for what the graph leaves out."""
    live = {index: value for index, value in cotangents.items() if outputs[index].requires_grad}
    roots = [outputs[index] for index in live]
    if inspection.is_once_differentiable(outputs):
        raise NotImplementedError("the backward is marked once_differentiable")
    found: Sequence[Tensor | None] = [None] * len(inputs)
    if roots:
        found = torch.autograd.grad(roots, inputs, [*live.values()], allow_unused=True, **options)
    return [
        torch.zeros_like(tensor) if gradient is None else dense(gradient)
        for tensor, gradient in zip(inputs, found, strict=True)
    ]


def replaced(tensors: Tensors, changes: Sparse) -> list[Tensor]:
    return [changes.get(index, tensor) for index, tensor in enumerate(tensors)]


def as_real(tensor: Tensor) -> Tensor:
    return torch.stack([tensor.real, tensor.imag], -1) if tensor.is_complex() else tensor


def wide(tensor: Tensor) -> Tensor:
    """Return the elements as one float64 vector on the CPU, where all judging is done."""
    return as_real(tensor.detach()).cpu().to(torch.float64, copy=True).reshape(-1)


def shaped(vector: Tensor, like: Tensor) -> Tensor:
    """The inverse of `wide`."""
    if like.is_complex():
        vector = torch.complex(*vector.view(-1, 2).unbind(-1))
    return vector.view(like.shape).to(like.dtype).to(like.device)


def typical(vector: Tensor) -> float:
    """Return the median size of the finite, non-zero elements, or 0 if there is none."""
    if len(vector) > 1 << 15 and (estimate := typical(vector[:: (len(vector) >> 13) | 1])):
        return estimate
    sizes = vector.abs()
    sizes = sizes[(sizes > 0) & (sizes < torch.inf)]
    return float(sizes.median()) if len(sizes) else 0.0


def bands(vector: Tensor) -> list[Tensor]:
    """Where sizes span many decades, return masks that each select about two of them."""
    sizes = vector.abs().nan_to_num_(0.0, 0.0)
    sample = sizes[:: len(sizes) >> 13 | 1]
    decades: list[float] = sample[sample > 0].log10().sort().values.tolist()
    tenth = len(decades) // 10
    if not decades or decades[-1 - tenth] - decades[tenth] < 3:
        return []
    width = max(2.0, (decades[-1] - decades[0]) / 8)
    levels = ((sizes.log10() - decades[0]) / width).floor_().clamp_(0, 8)
    return [(levels == level) & (sizes > 0) for level in levels.unique()]


def largest(vector: Tensor) -> float:
    """Return the largest finite size."""
    return float(vector.abs().nan_to_num_(0.0, 0.0).max()) if vector.numel() else 0.0
