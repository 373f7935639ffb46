"""Handing generated source to Triton, and launching it."""

import functools
import linecache
import math
import operator
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nthgrad._core.backends import reporting_failure
from nthgrad._core.operands import Layout
from nthgrad._jit.numbers import ELEMENTS, I32, I64, Element
from nthgrad._jit.triton.backend import interprets
from nthgrad._jit.triton.source import RECIPROCAL, Program, reciprocal

THREADS = 128  # Of a program.
# Fused multiply-adds would round pixel positions unlike the other back ends.
_OPTIONS = {"num_warps": THREADS // 32, "enable_fp_fusion": False}


class _Kernel(NamedTuple):
    function: Any
    pointers: tuple[str, ...]
    integers: tuple[tuple[str, int], ...]
    reals: tuple[tuple[str, Element], ...]


@functools.lru_cache(maxsize=1024)
def _kernel(
    write: Callable[[Program, Any], None],
    spec: Hashable,
    tensors: tuple[tuple[str, Element], ...],
    index: Element,
    ones: frozenset[str],
) -> _Kernel:
    import triton

    program = Program(dict(tensors), index, ones, interprets())
    write(program, spec)
    name = write.__name__.removeprefix("write_")
    source = program.source(name)
    file = f"{name}-{hash(source):x}.py"
    if folder := os.environ.get("NTHGRAD_DUMP"):
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, file).write_text(source)
    # Triton reads a function's source back through `inspect`.
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    scope = {"tl": triton.language, "__name__": __name__}
    exec(compile(source, file, "exec", dont_inherit=True), scope)
    numbers = [*program.integers.values(), *program.reals.values()]
    function = triton.jit(scope[name], do_not_specialize=numbers)
    return _Kernel(function, (*program.pointers,), (*program.integers,), (*program.reals,))


class Launch:
    """`write(program, spec)` with its numbers bound, waiting for tensors of these layouts.

    Each tensor's strides are the integers "<name>.0", "<name>.1" and so on. Those named in
    `often_one` are compiled in where they are 1. The integer "reach" need not be
    used: like any large one, it makes all of them 64 bits wide.
    """

    def __init__(
        self,
        write: Callable[[Program, Any], None],
        spec: Hashable,
        tensors: Mapping[str, Layout],
        integers: Mapping[str, int],
        programs: int,
        reals: Mapping[str, float] | None = None,
        often_one: Iterable[str] = (),
    ) -> None:
        integers = dict(integers)
        reach = max(map(abs, integers.values()))
        for name, (shape, strides, _) in tensors.items():
            integers |= {f"{name}.{axis}": stride for axis, stride in enumerate(strides)}
            reach = max(reach, math.prod(shape), sum(map(operator.mul, shape, strides)) // 2)
        elements = tuple((name, ELEMENTS[given.dtype]) for name, given in tensors.items())
        ones = frozenset(name for name in often_one if integers.get(name) == 1)
        self.kernel = _kernel(write, spec, elements, I32 if reach < 1 << 30 else I64, ones)
        for name, _ in self.kernel.integers:
            if name not in integers:
                divisor, _, part = name.rpartition(" ")
                integers[name] = reciprocal(max(1, integers[divisor]))[RECIPROCAL.index(part)]
        self._numbers = [integers[name] // multiple for name, multiple in self.kernel.integers]
        self._numbers += [_bits((reals or {})[name], real) for name, real in self.kernel.reals]
        self._grid = programs, 1, 1

    def by_place(self, names: Sequence[str]) -> Callable[[list[Tensor]], None]:
        """Return this launch as a function of a list of tensors, which have these names.

        Triton takes far longer to find a compiled kernel than to start it, so it is asked once
        for each device, and for each way in which the tensors are aligned.
        """
        import triton

        places, numbers = [*map(names.index, self.kernel.pointers)], self._numbers
        if interprets():
            return lambda tensors: self._interpret([tensors[place] for place in places])
        driver = triton.runtime.driver.active
        starters: dict[tuple[int, ...], Callable[..., None]] = {}

        def launch(tensors: list[Tensor]) -> None:
            if (device := tensors[places[0]].get_device()) != driver.get_current_device():
                with torch.cuda.device(device):
                    return launch(tensors)
            addresses = [tensors[place].data_ptr() for place in places]
            key = device, *[address % 16 == 0 for address in addresses]
            try:
                if start := starters.get(key):
                    start(*addresses, *numbers, stream=driver.get_current_stream(device))
                else:
                    starters[key] = self._through_triton([tensors[p] for p in places])[self._grid]
            except Exception:
                with reporting_failure("triton"):
                    raise
            return None

        return launch

    def _through_triton(self, tensors: Sequence[Tensor]) -> Any:
        """Launch, and return the compiled kernel."""
        return self.kernel.function[self._grid](*tensors, *self._numbers, **_OPTIONS)

    def _interpret(self, tensors: Sequence[Tensor]) -> None:
        with reporting_failure("triton"), np.errstate(all="ignore"):  # NumPy warns about NaN.
            self._through_triton(tensors)


def _bits(number: float, real: Element) -> int:
    with np.errstate(over="ignore"):
        return int(np.array(number, f"f{real.bits // 8}").view(f"i{real.bits // 8}"))


def common_multiple(lengths: Iterable[int]) -> int:
    """Return 8 if it divides all these lengths, else 1. That decides the width of loads."""
    return 1 if any(length % 8 for length in lengths) else 8
