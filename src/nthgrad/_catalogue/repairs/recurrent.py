"""Recurrent layers, which oneDNN, cuDNN and MPS run as one kernel, and CUDA's fused cells."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nthgrad._catalogue import routing, switch
from nthgrad._core import fork
from nthgrad._core.private import diversion, internals, transforms
from nthgrad._core.private.dispatcher import Operator
from nthgrad._core.private.layers import outside

# Takes the input's and the hidden state's products with their weights, and then the states.
Cell = Callable[..., tuple[Tensor, ...]]


def lstm_cell(from_input: Tensor, from_hidden: Tensor, _: object, cell: Tensor) -> Any:
    enter, keep, new, leave = (from_input + from_hidden).chunk(4, 1)
    cell = keep.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell


def gru_cell(from_input: Tensor, from_hidden: Tensor, hidden: Tensor) -> tuple[Tensor]:
    (a, b, c), (d, e, recalled) = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
    new = (c + (a + d).sigmoid() * recalled).tanh()
    return (new + (b + e).sigmoid() * (hidden - new),)


def simple_cell(activation: Callable[[Tensor], Tensor]) -> Cell:
    return lambda from_input, from_hidden, _: (activation(from_input + from_hidden),)


def fused_lstm_cell(from_input: Tensor, from_hidden: Tensor, cell: Tensor, *biases: Any) -> Any:
    return lstm_cell(*_biased(from_input, from_hidden, *biases), None, cell)


def fused_gru_cell(from_input: Tensor, from_hidden: Tensor, hidden: Tensor, *biases: Any) -> Any:
    return gru_cell(*_biased(from_input, from_hidden, *biases), hidden)


def _biased(a: Tensor, b: Tensor, of_a: Any = None, of_b: Any = None) -> tuple[Tensor, Tensor]:
    return a if of_a is None else a + of_a, b if of_b is None else b + of_b


class _Layers(NamedTuple):
    """The arguments of both overloads. With `sizes`, `x` is a packed sequence."""

    x: Tensor
    sizes: Tensor | None
    start: Sequence[Tensor]
    parameters: Sequence[Tensor]
    has_biases: bool
    depth: int
    dropout: float
    is_training: bool
    is_bidirectional: bool
    is_batch_first: bool = False

    @classmethod
    def of(cls, arguments: Sequence[Any]) -> "_Layers":
        is_packed = not isinstance(arguments[3], bool)
        layers = cls(*arguments) if is_packed else cls(arguments[0], None, *arguments[1:])
        return layers._replace(start=fork.as_tuple(layers.start))

    def arguments(self) -> tuple[Any, ...]:
        start = [*self.start] if len(self.start) > 1 else self.start[0]
        if self.sizes is None:
            return self.x, start, *self[3:]
        return self.x, self.sizes, start, *self[3:-1]


def has_dropout(*arguments: Any) -> bool:
    given = _Layers.of(arguments)
    return bool(given.dropout and given.is_training and given.depth > 1)


def layers(cell: Cell, operator: Operator, *arguments: Any) -> Any:
    """Under `torch.func`, PyTorch's own take neither a batch nor a packed sequence."""
    given = _Layers.of(arguments)
    if not has_dropout(*arguments):
        given = given._replace(dropout=0.0)
    if routing.may_run_forward():
        results = routing.evaluated(functools.partial(_unrolled, cell), given.arguments(), {})
        return (*map(Tensor.to, results, _dtypes(operator, given)),)
    if not given.dropout:
        return _with_kernel(cell, operator, given)
    # A kernel's masks cannot be had again, so it gets one layer at a time.
    x, ends = given.x.transpose(0, 1) if given.is_batch_first else given.x, []
    width, count = 1 + given.is_bidirectional, len(given.parameters) // given.depth
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
        for n in range(given.depth):
            layer = given._replace(
                x=F.dropout(x, given.dropout) if n else x,
                start=[state[n * width : (n + 1) * width] for state in given.start],
                parameters=given.parameters[n * count : (n + 1) * count],
                depth=1,
                dropout=0.0,
                is_batch_first=False,
            )
            x, *end = _with_kernel(cell, operator, layer)
            ends.append(end)
    return x.transpose(0, 1) if given.is_batch_first else x, *map(
        torch.cat, zip(*ends, strict=True)
    )


def _with_kernel(cell: Cell, operator: Operator, given: _Layers) -> Any:
    # cuDNN has a backward only in training, which with no dropout is the same function.
    arguments = (given._replace(is_training=True) if given.x.is_cuda else given).arguments()
    evaluate = functools.partial(routing.evaluated, functools.partial(_unrolled, cell))
    return fork.with_derivatives_of(evaluate, operator(*arguments), arguments, {})


def _dtypes(operator: Operator, given: _Layers) -> list[torch.dtype]:
    """Under autocast, they depend on the library that PyTorch picks."""
    if not internals.autocast_is_on(given.x):
        return [given.x.dtype] * (1 + len(given.start))
    plain = fork.mapped(transforms.first_entry, given._replace(dropout=0.0).arguments())
    with outside():
        return [result.dtype for result in operator(*plain)]


def _unrolled(cell: Cell, *arguments: Any) -> tuple[Tensor, ...]:
    given = _Layers.of(arguments)
    if given.sizes is not None:
        return _packed(cell, given, given.x, _listed(given.sizes))
    x = given.x.transpose(0, 1) if given.is_batch_first else given.x
    output, *ends = _packed(cell, given, x.flatten(0, 1), [x.shape[1]] * len(x))
    output = output.unflatten(0, x.shape[:2])
    return output.transpose(0, 1) if given.is_batch_first else output, *ends


def _listed(sizes: Tensor) -> list[int]:
    with outside():
        return transforms.first_entry(sizes).tolist()


def _packed(cell: Cell, given: _Layers, x: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
    """`x` has the rows of each step in turn. Those of a step belong to the first sequences."""
    width, ends = 1 + given.is_bidirectional, []
    count = len(given.parameters) // (given.depth * width)
    for layer in range(given.depth):
        x, outputs = F.dropout(x, given.dropout) if layer else x, []
        for n in range(layer * width, (layer + 1) * width):
            across, recurrent, *rest = given.parameters[n * count : (n + 1) * count]
            biases, order = rest[:2] if given.has_biases else [None] * 2, -1 if n % width else 1
            states, steps = [state[n] for state in given.start], []
            for from_input in F.linear(x, across, biases[0]).split(sizes)[::order]:
                rows = len(from_input)
                old = [state[:rows] for state in states]
                hidden, *others = cell(from_input, F.linear(old[0], recurrent, biases[1]), *old)
                steps.append(hidden @ rest[-1].T if len(rest) % 2 else hidden)  # With `proj_size`.
                pairs = zip([steps[-1], *others], states, strict=True)
                states = [torch.cat([new, state[rows:]]) for new, state in pairs]
            outputs.append(torch.cat(steps[::order]))
            ends.append(states)
        x = torch.cat(outputs, 1)
    return x, *map(torch.stack, zip(*ends, strict=True))


def pack(operator: Operator, x: Tensor, lengths: Tensor, is_batch_first: bool) -> Any:
    """Under `torch.func`, PyTorch cannot read the sizes of a packed sequence's steps."""
    with outside():
        _, sizes = operator(*map(transforms.first_entry, (x, lengths)), is_batch_first)
    steps = x.unbind(int(is_batch_first))
    return torch.cat(
        [step[:rows] for step, rows in zip(steps, _listed(sizes), strict=False)]
    ), sizes


def unpack(operator: Operator, x: Tensor, sizes: Tensor, is_batch_first: bool, *rest: Any) -> Any:
    with outside():
        model, lengths = operator(*map(transforms.first_entry, (x, sizes)), False, *rest)
    blank = x.new_full(model.shape[1:], rest[0])
    steps = [torch.cat([step, blank[len(step) :]]) for step in x.split(_listed(sizes))]
    steps += [blank] * (len(model) - len(steps))
    output = torch.stack(steps)
    return output.transpose(0, 1) if is_batch_first else output, lengths


def spare_transformed_weights() -> None:
    """On CUDA, a module moves new weights into one buffer. Those of a transform have no memory."""

    def applies() -> bool:
        return switch.is_on() and (transforms.active() or transforms.tangents_flow())

    diversion.divert(torch.nn.RNNBase.flatten_parameters, lambda *_: None, applies)
