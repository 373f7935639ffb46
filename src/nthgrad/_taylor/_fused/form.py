"""The scalar whose gradients are a function f of jets, and all its derivatives:

    T = Σ value · f(input, other)

Only a product has `other`. A derivative along a direction is f again, in an algebra with twice the
parts, so one formula for f and one for its gradients serve every order.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nthgrad._core.family import Family
from nthgrad._core.operands import Declaration, Operand, declared_as, direction_of, directions
from nthgrad._graphs.graph import Graph, Term, needed_for
from nthgrad._taylor._fused.formulas import functions
from nthgrad._taylor.algebra import parsed, with_direction

_POINTS = "input", "other"


class Form(NamedTuple):
    function: str
    algebra: str  # Its `text`.
    numbers: tuple[str, ...]  # As `float.hex` writes them.

    @staticmethod
    def of(function: str, algebra: str, numbers: Iterable[float]) -> "Form":
        return Form(function, algebra, (*(float(number).hex() for number in numbers),))

    def floats(self) -> list[float]:
        return [float.fromhex(number) for number in self.numbers]


class Sizes(NamedTuple):
    rows: int
    lines: int
    length: int  # Of the axis that layer norm and softmax act along. Otherwise it is 1.


_DECLARED = Declaration(
    dict.fromkeys(_POINTS, Operand("point", Sizes._fields))
    | {"value": Operand("linear", Sizes._fields, ("input",))},
    stacks=("lines",),
)
fused = Family("jet", Form, Sizes, lambda _: _DECLARED)


class Program:
    """What one call computes: each part of each wanted gradient."""

    def __init__(self, algebra: str, outputs: dict[str, list[Term]]) -> None:
        self.algebra, self.outputs = parsed(algebra), outputs
        self.nodes = needed_for(itertools.chain(*outputs.values()), lambda _: False)

    def stores(self) -> Iterator[tuple[str, int, Term]]:
        return ((name, *part) for name, parts in self.outputs.items() for part in enumerate(parts))

    def place(self, part: int) -> tuple[int, int]:
        """Count the narrow parts before this one, and the wide ones."""
        return self.algebra.wide[:part].count(False), self.algebra.wide[:part].count(True)


def program_for(form: Form, names: tuple[str, ...], wanted: tuple[str, ...]) -> Program:
    return _program(form.function, form.algebra, len(form.numbers), names, wanted)


@functools.lru_cache(maxsize=512)
def _program(
    function: str, text: str, count: int, names: tuple[str, ...], wanted: tuple[str, ...]
) -> Program:
    graph, own, numbered = Graph(), parsed(text), directions(names)
    size, blocks, algebra = len(own.wide), 2 ** len(numbered), own
    for _ in numbered:
        algebra = with_direction(algebra)

    def block_of(name: str) -> slice:
        """Bit i of a block's number says whether it is a derivative along direction i."""
        direction = direction_of(name)
        block = (
            blocks - 1 if name == "value" else 2 ** numbered.index(direction) if direction else 0
        )
        return slice(block * size, (block + 1) * size)

    jets: dict[str, list[Term]] = {}
    for name in names:
        parts = jets.setdefault(declared_as(name), [0] * (blocks * size))
        parts[block_of(name)] = [graph.load(name, *each) for each in enumerate(own.wide)]
    points, numbers = [jets[n] for n in _POINTS if n in jets], [*map(graph.number, range(count))]
    if function in functions.OTHERS:
        result, pull = functions.OTHERS[function](algebra, *points, numbers)
    else:
        result, pull = functions.elementwise(function, algebra, points[0], numbers, size)
    found = {"value": result}
    if wanted != ("value",):
        found |= zip(_POINTS, pull(jets["value"]), strict=False)
    return Program(text, {name: found[declared_as(name)][block_of(name)] for name in wanted})
