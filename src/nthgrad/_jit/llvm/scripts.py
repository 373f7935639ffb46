"""Running a list of kernels on one block of data after another, in a single launch.

What one kernel writes is then still in the cache when the next one reads it.
"""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nthgrad._jit.llvm import launch
from nthgrad._jit.llvm.builder import Builder, Variable
from nthgrad._jit.llvm.compiler import Kernel, compiled
from nthgrad._jit.llvm.target import Target
from nthgrad._jit.numbers import I64

_MOST_ARGUMENTS = 64


class Address(NamedTuple):
    """A place in one of a run's tensors. The lengths are in bytes."""

    tensor: str
    offset: int = 0
    per_block: int = 0
    per_thread: int = 0

    def moved(self, length: int) -> "Address":
        return self._replace(offset=self.offset + length)


class ScriptStep(NamedTuple):
    """A kernel and its arguments, of which a tensor is a constant. In a script it has one task."""

    kernel: Kernel
    arguments: Mapping[str, int | Address | Tensor]

    def alone(self) -> tuple[launch.Launch, dict[str, Tensor]]:
        """Return a launch with a thread for each task, and its constants."""
        integers = {name: a for name, a in self.arguments.items() if isinstance(a, int)}
        constants = {name: a for name, a in self.arguments.items() if isinstance(a, Tensor)}
        return launch.Launch(self.kernel, integers, integers["tasks"], integers["tasks"]), constants


def write_script(builder: Builder, _: None) -> None:
    """A script is each step's kernel, its count of arguments, and an `Address` for each."""
    words, bases = builder.array(I64, _MOST_ARGUMENTS), builder.appended("bases", I64)
    blocks = builder.integer("blocks")
    with builder.tasks() as task, builder.share(task, blocks) as block:
        usual, last = (builder.pointer(name, I64) for name in ("usual", "last"))
        script, at = usual.where(block + 1 < blocks, last), Variable(builder.index(0))
        with builder.loop(0, builder.integer("steps")):
            step = script + at.value
            with builder.loop(0, step[1]) as n:
                own = step + (n * 4 + 2)
                words[n] = bases[own[0]] + own[1] + own[2] * block + own[3] * task
            at.value += step[1] * 4 + 2
            builder.call_kernel(step[0], builder.index(0), builder.index(1), words)


class Script:
    """The steps for each block, and as many for the last one, which may be shorter."""

    def __init__(
        self,
        usual: Sequence[ScriptStep],
        last: Sequence[ScriptStep],
        blocks: int,
        threads: int,
        host: Target,
    ) -> None:
        self._steps, self._threads = (*usual, *last), threads  # They own the constants.
        given = (a for step in self._steps for a in step.arguments.values())
        self.names = [*{a.tensor: None for a in given if isinstance(a, Address)}]
        self._kernel = compiled(write_script, None, host)
        self._tables = {"usual": self._table(usual), "last": self._table(last)}
        numbers = {name: table.data_ptr() for name, table in self._tables.items()}
        numbers |= {"blocks": blocks, "tasks": threads, "steps": len(last)}
        numbers["bases"] = len(self._kernel.arguments)
        self._head = launch.packed(self._kernel, numbers) + bytes(8)  # A number's base is zero.
        self._pack: Callable[..., bytes] = struct.Struct(f"{len(self.names)}q").pack

    def _table(self, steps: Sequence[ScriptStep]) -> Tensor:
        words = []
        for kernel, arguments in steps:
            assert len(kernel.arguments) <= _MOST_ARGUMENTS
            words += [kernel.address, len(kernel.arguments)]
            for given in map(arguments.__getitem__, kernel.arguments):
                if isinstance(given, Address):
                    words += [self.names.index(given.tensor) + 1, *given[1:]]
                else:
                    words += [0, given.data_ptr() if isinstance(given, Tensor) else given, 0, 0]
        return torch.tensor(words, dtype=torch.int64, device="cpu")

    def __call__(self, tensors: Mapping[str, Tensor]) -> None:
        addresses = self._pack(*[tensors[name].data_ptr() for name in self.names])
        launch.start(self._kernel, self._head + addresses, self._threads)
