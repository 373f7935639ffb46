"""A call to a family of kernels, as its back ends see it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from nthgrad._core.operands import Layout

Form = TypeVar("Form", bound=tuple[Any, ...])
Sizes = TypeVar("Sizes", bound=tuple[Any, ...])
Operands = dict[str, Tensor]


class Call(NamedTuple, Generic[Form, Sizes]):
    """All that a call takes besides tensors."""

    form: Form  # A named tuple of literals: the options.
    sizes: Sizes  # A named tuple of lengths, or of tuples of them. They may be symbolic.
    wanted: tuple[str, ...]  # The names whose gradients to return.
    backend: str


Run = Callable[[Call[Form, Sizes], Operands], Sequence[Tensor]]
Kernels = Callable[..., Sequence[Tensor]]  # Of the operands, in order.


@dataclass(frozen=True)
class Planned(Generic[Form, Sizes]):
    """A back end whose `plan` serves all operands with the same shapes, strides and dtypes."""

    plan: Callable[[Call[Form, Sizes], Operands], Kernels]

    def __call__(self, call: Call[Form, Sizes], operands: Operands) -> Sequence[Tensor]:
        return self.plan(call, operands)(*operands.values())


def flattened(sizes: Iterable[Any]) -> Iterator[int]:
    for size in sizes:
        yield from flattened(size) if isinstance(size, tuple) else (size,)


def allocate(layouts: Iterable[Layout], like: Tensor) -> list[Tensor]:
    """Return an uninitialised tensor for each layout, on the device of `like`."""
    return [
        like.new_empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in layouts
    ]


def require_plain_call(
    call: Call[Any, Any], operands: Operands, known: Iterable[str], wanted: Iterable[str]
) -> None:
    """Refuse the members of a family that only derivatives call: they have no standard form."""
    if not (set(operands) <= set(known) and set(call.wanted) <= set(wanted)):
        raise NotImplementedError(
            "nthgrad: an operator's derivative has no form in ONNX or TorchScript. "
            "For slopes in the grid, export grid_sample_jet."
        )
