"""What one call of a user's function did, as steps that can be played again on other tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from nthgrad._graphs.scalars import Refusal, Scalar

Layout = tuple[torch.Size, torch.dtype]
# An argument is coded as the place of an earlier result, or as a tuple that starts with one of
# these, or with the type of a constant.
INPUT, NUMBER, SLICE, TENSOR = "input", "number", "slice", "tensor"
# Steps that are no call of PyTorch's.
GIVEN = "given"  # Makes the arguments of a function, whose steps follow.
RETURN = "return"


class Inner(Protocol):
    """A solver that the function calls. Its own function's steps lie between GIVEN and this."""

    def on_tensors(self, function: Callable[..., Sequence[Tensor]], *given: Any) -> Any: ...

    def on_scalars(
        self, arguments: Sequence[Scalar], results: Sequence[Scalar], *given: Any
    ) -> Sequence[Any]: ...


class TapeStep:
    """One operation. Calls that begin alike share their first steps, which so form a tree."""

    def __init__(self, before: TapeStep | None, key: tuple[Any, ...]) -> None:
        """`key` is the function, the names of its last arguments, and a code for each argument."""
        self.before, (self.function, self.names, *self.codes) = before, key
        self.end: int = before.end if before else 0  # How many results there have been.
        self.following: dict[Hashable, TapeStep] = {}
        self.layouts: list[Layout] = []
        self.results: list[Any] = []
        self.is_single = False  # Whether it gives a tensor, and not a tuple of them.
        self.programs: dict[Any, Any] = {}  # What has been made of a tape that ends here.

    def history(self) -> list[TapeStep]:
        steps, step = [], self
        while step.before:
            steps.append(step)
            step = step.before
        return steps[::-1]

    def arguments(self, decode: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any]]:
        values, count = [*map(decode, self.codes)], len(self.codes) - len(self.names)
        return values[:count], dict(zip(self.names, values[count:], strict=True))


def decoded(code: Any, leaf: Callable[[Any], Any]) -> Any:
    """`leaf` gets the codes of results, inputs, numbers and integers."""
    if type(code) is int or code[0] in (INPUT, NUMBER, int):
        return leaf(code)
    if code[0] in (tuple, list):
        return code[0](decoded(each, leaf) for each in code[1:])
    if code[0] == SLICE:
        return slice(*(decoded(each, leaf) for each in code[1:]))
    if code[0] == TENSOR:
        return torch.tensor(code[3], dtype=code[2], device="cpu").view(code[1])
    return code[1]


def leaves(code: Any) -> Iterator[Any]:
    if type(code) is int or code[0] in (INPUT, NUMBER, int):
        yield code
    elif code[0] in (tuple, list, SLICE):
        for each in code[1:]:
            yield from leaves(each)


def name_of(function: Any) -> str:
    """Return "mul" for `torch.mul`, `Tensor.__mul__` and `Tensor.mul_` alike."""
    name = getattr(function, "__name__", "")
    return (getattr(function.__self__, "__name__", "") if name == "__get__" else name).strip("_")


FACTORIES = {"zeros", "ones", "empty", "full"}
_TAKE_SHAPES = {"view", "reshape", "expand", "broadcast_to", "repeat", "unflatten", *FACTORIES}
_TAKE_SHAPES |= {f"new_{name}" for name in FACTORIES}


class Player(NamedTuple):
    """Plays steps on tensors. `lengths` replaces the batch's lengths in the shapes of views."""

    inputs: Sequence[Tensor]
    numbers: list[Any]
    lengths: dict[int, int]
    values: list[Any]  # The results so far.

    def decode(self, step: TapeStep, code: Any) -> Any:
        def leaf(code: Any) -> Any:
            if type(code) is int:
                return self.values[code]
            if code[0] is not int:
                return (self.inputs if code[0] == INPUT else self.numbers)[code[1]]
            is_length = name_of(step.function) in _TAKE_SHAPES
            return self.lengths.get(code[1], code[1]) if is_length else code[1]

        return decoded(code, leaf)

    def call(self, step: TapeStep) -> list[Tensor]:
        """Return its results, and add them to `values`."""
        args, kwargs = step.arguments(lambda code: self.decode(step, code))
        return self.keep(step, step.function(*args, **kwargs))

    def keep(self, step: TapeStep, result: Any) -> list[Tensor]:
        results = [result] if step.is_single else [*(result or ())]
        self.values.extend(results)
        return results

    def play(self, steps: Sequence[TapeStep], arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        """Play a function: its steps start with GIVEN, and its results are the last one's first."""
        own = self._replace(values=[*self.values, *arguments])
        place = 1
        while place < len(steps) - 1:
            if steps[place].function == GIVEN:
                inner = steps[place : (place := end_of_inner(steps, place)) + 1]
                own._solve(inner)
            elif name_of(steps[place].function) in FACTORIES:
                # Under `vmap`, only a tensor that has the batch can be written to.
                (made,) = own.call(steps[place])
                own.values[-1] = arguments[-1].new_zeros(made.shape, dtype=made.dtype) + made
            else:
                own.call(steps[place])
            place += 1
        results: Sequence[Tensor] = own.decode(steps[-1], steps[-1].codes[0])
        return results

    def _solve(self, steps: Sequence[TapeStep]) -> None:
        before, last = self._replace(values=[*self.values]), steps[-1]
        given = [self.decode(last, code) for code in last.codes[1:]]
        self.values.extend([None] * (last.end - len(last.layouts) - len(self.values)))
        self.keep(last, last.function.on_tensors(lambda *x: before.play(steps, x), *given))


def result_layouts(steps: Sequence[TapeStep]) -> list[Layout]:
    layouts, codes = [each for step in steps for each in step.layouts], steps[-1].codes[0][1:]
    if not all(type(code) is int or code[0] == INPUT for code in codes):
        raise Refusal("it returns something that is no tensor")
    return [layouts[code] if type(code) is int else code[2:] for code in codes]


def is_inner(step: TapeStep) -> bool:
    return hasattr(step.function, "on_scalars")


def end_of_inner(steps: Sequence[TapeStep], start: int) -> int:
    return next(place for place in range(start, len(steps)) if is_inner(steps[place]))
