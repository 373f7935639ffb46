"""A recorded function with its solver, and its kernels: one for each choice of derivatives."""

import ctypes
import itertools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from nthgrad._compiled import interrupts, recording
from nthgrad._compiled.frame import WORD, Frame
from nthgrad._compiled.scalarising import Batch, Function, require_few, scalarised
from nthgrad._compiled.scope import Scope
from nthgrad._compiled.tape import Layout, TapeStep
from nthgrad._core import memory
from nthgrad._core.arguments import check_usable
from nthgrad._core.private import proxies
from nthgrad._graphs.scalars import Refusal, Scalar, behind, require_small
from nthgrad._graphs.slopes import Partial
from nthgrad._jit.llvm import compiler, launch, target
from nthgrad._jit.llvm.builder import Builder
from nthgrad._jit.llvm.values import LINE_BYTES
from nthgrad._jit.numbers import F64

Wanted = tuple[tuple[int, ...], ...]  # For each order of a derivative, the places of its inputs.
_MOST_PARTIALS = 4096
_STEPS_PER_KERNEL = 100  # What a kernel counts for, towards the most that a thread keeps.
_SHARES = 16  # For each thread, so that all end at about the same time.
_MOST_SHARE = 64  # Vectors.


class Solver(Protocol):
    """A solver with those options that shape its kernel. Equal ones share their kernels."""

    @property
    def name(self) -> str: ...

    @property
    def price(self) -> float:
        """About how many calls on tensors take as long as compiling."""

    @property
    def least_calls(self) -> float:
        """What even its quickest solve on tensors is worth."""

    @property
    def least_share(self) -> int:
        """How many entries are worth a thread."""

    @property
    def needs_solution(self) -> bool:
        """Whether a derivative starts from the solution. That is then the last input."""

    def check(self, steps: Sequence[TapeStep]) -> None:
        """Raise a `Refusal` unless the function's results are of the right form."""

    def sizes(self, steps: Sequence[TapeStep], function: Function) -> Sequence[int]:
        """Count the elements of each of its own inputs. Give 0 for one that it reads by itself."""

    def write(
        self,
        scope: Scope,
        function: Function,
        own: Sequence[Sequence[Scalar]],
        variables: Sequence[Scalar],
        partials: Sequence[Partial],
    ) -> None:
        """Deliver to the argument "out" these derivatives of the solution, at each of its times."""


class Kernel(NamedTuple):
    code: compiler.Kernel
    lanes: int
    words: int  # Of scratch memory, for each thread.
    partials: int  # How many it gives: one of each that differ only in their order.
    picks: Tensor | None  # Among those, for every order of the variables.


class Program:
    def __init__(
        self,
        name: str,
        solver: Solver,
        last: TapeStep,
        inputs: Sequence[Layout],
        numbers: int,
        shape: Sequence[int],
    ) -> None:
        self.name, self.solver, self.steps = name, solver, last.history()
        self.batch = Batch.of(shape, self.steps)
        solver.check(self.steps)
        require_few(self.steps, inputs, self.batch)
        self.varies = [self.batch.varies(shape) for shape, _ in inputs]
        self.credit = 0.0  # The work that tensors have done for it, in calls.
        self.trusted: set[object] = set()  # The functions that were seen to repeat themselves.
        self._layouts, self._numbers = inputs, numbers
        self._kernels: dict[Wanted, Kernel | None] = {}

    @property
    def is_compiled(self) -> bool:
        return () in self._kernels

    def kernel(self, wanted: Wanted) -> Kernel | None:
        if wanted not in self._kernels:
            recording.thread.count += _STEPS_PER_KERNEL
            try:
                self._kernels[wanted] = self._compiled(wanted)
            except Refusal as refusal:
                order = f", for a derivative of order {len(wanted)}" if wanted else ""
                explain(self.name + order, str(refusal))
                self._kernels[wanted] = None
        return self._kernels[wanted]

    def _compiled(self, wanted: Wanted) -> Kernel:
        try:
            function = scalarised(self.steps, self._layouts, self._numbers, self.batch)
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            raise Refusal(f"its steps cannot be taken apart: {error}") from None
        host = target.host()
        own = [function.graph.symbols(size) for size in self.solver.sizes(self.steps, function)]
        inputs = [*own, *function.inputs]
        if wanted and self.solver.needs_solution:
            inputs.append(function.graph.symbols(len(function.arguments)))
            own = [*own, inputs[-1]]
        variables, partials, picks = _partials(inputs, wanted)
        frame = Frame(Builder(host), host.lanes(F64))
        with frame.blocks():
            scope = Scope(frame)
            used = {*behind(function.results), *itertools.chain(*own)}
            for place, symbols in enumerate(inputs):
                if not used.isdisjoint(symbols):
                    scope = scope.given(
                        symbols, frame.fetch(frame.addresses(str(place)), len(symbols))
                    )
            numbers = [frame.setting(f"number {n}") for n in range(len(function.numbers))]
            scope = scope.given(function.numbers, numbers)
            self.solver.write(scope, function, own, variables, partials)
        code = compiler.unkept(frame.builder, f"{self.solver.name}-{id(frame):x}")
        return Kernel(code, frame.width, frame.words, len(partials), picks)

    def run(
        self,
        kernel: Kernel,
        arguments: dict[str, Any],
        inputs: Sequence[Tensor],
        varies: Sequence[bool],
        shape: tuple[int, int, int, int],
        notes: Tensor | None,
    ) -> tuple[Tensor, bool]:
        """Return the results in float64, and whether any entry is unsure."""
        entries, row, board = shape[0], shape[1] * shape[2] * shape[3], interrupts.Board()
        out = memory.empty_cpu(shape, (row, shape[2] * shape[3], shape[3], 1), torch.float64)
        threads = max(1, min(launch.available_threads(), entries // self.solver.least_share))
        scratch = ctypes.create_string_buffer(threads * kernel.words * WORD + LINE_BYTES)
        share = min(_MOST_SHARE, 1 + entries // (threads * _SHARES * kernel.lanes))
        arguments = {
            **arguments,
            **interrupts.FUNCTIONS,
            "entries": entries,
            "grain": share * kernel.lanes,
            "board": ctypes.addressof(board),
            "scratch": -(-ctypes.addressof(scratch) // LINE_BYTES) * LINE_BYTES,
            "words": kernel.words,
            "out": out.data_ptr(),
            "out stride": row * WORD,
            "notes": 0 if notes is None else notes.data_ptr(),
        }
        plain = [*map(_readable, inputs)]
        for place, (tensor, is_varying) in enumerate(zip(plain, varies, strict=True)):
            arguments[str(place)] = tensor.data_ptr()
            arguments[f"{place} stride"] = tensor.numel() // entries * WORD if is_varying else 0
        launch.start(kernel.code, launch.packed(kernel.code, arguments), threads)
        board.raise_if_stopped()
        return out, board.has_unsure


def _readable(tensor: Tensor) -> Tensor:
    if tensor.dtype is torch.float64 and proxies.is_flat_memory(tensor):
        return tensor
    check_usable("nthgrad", "a tensor of fcn", tensor)
    return torch.empty(tensor.shape, dtype=torch.float64, device="cpu").copy_(tensor)


def _partials(
    inputs: Sequence[Sequence[Scalar]], wanted: Wanted
) -> tuple[list[Scalar], list[Partial], Tensor | None]:
    places = sorted({*itertools.chain(*wanted)})
    if not all(inputs[place] for place in places):
        raise Refusal("it is taken in the times of the outputs")
    variables = [symbol for place in places for symbol in inputs[place]]
    numbers = {symbol: number for number, symbol in enumerate(variables)}
    axes = [[numbers[symbol] for place in each for symbol in inputs[place]] for each in wanted]
    require_small(math.prod(map(len, axes)), _MOST_PARTIALS)
    every = [(*sorted(partial),) for partial in itertools.product(*axes)]
    distinct = {partial: number for number, partial in enumerate(dict.fromkeys(every))}
    if len(distinct) == len(every):
        return variables, every, None
    return variables, [*distinct], torch.tensor([distinct[each] for each in every], device="cpu")


def explain(subject: str, reason: str) -> None:
    """Say why something is not compiled, if `NTHGRAD_DUMP` asks."""
    if folder := os.environ.get("NTHGRAD_DUMP"):
        Path(folder).mkdir(parents=True, exist_ok=True)
        with Path(folder, "not-compiled.txt").open("a", encoding="utf-8") as file:
            file.write(f"{subject}: {reason}.\n")
