"""Handing generated source to Triton, and launching it."""

import functools
import linecache
import math
import operator
import os
from collections.abc import Callable, Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nthgrad._core.backends import reporting_failure
from nthgrad._core.operands import Layout
from nthgrad._jit.numbers import ELEMENTS, I32, I64, Element
from nthgrad._jit.triton.backend import interprets
from nthgrad._jit.triton.source import Program

# Fused multiply-adds would round pixel positions unlike the other back ends.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}


class _Kernel(NamedTuple):
    function: Any
    pointers: tuple[str, ...]
    integers: tuple[tuple[str, int], ...]


@functools.cache
def _kernel(
    write: Callable[[Program, Any], None],
    spec: Hashable,
    tensors: tuple[tuple[str, Element], ...],
    index: Element,
) -> _Kernel:
    import triton

    program = Program(dict(tensors), index, interprets())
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
    function = triton.jit(scope[name], do_not_specialize=list(program.integers.values()))
    return _Kernel(function, tuple(program.pointers), tuple(program.integers))


class Launch:
    """`write(program, spec)` with its integers bound, waiting for tensors of these layouts.

    Each tensor's strides are the integers "<name>.0", "<name>.1" and so on.
    """

    def __init__(
        self,
        write: Callable[[Program, Any], None],
        spec: Hashable,
        tensors: Mapping[str, Layout],
        integers: Mapping[str, int],
        programs: int,
    ) -> None:
        integers = dict(integers)
        reach = max(map(abs, integers.values()))
        for name, (shape, strides, _) in tensors.items():
            integers |= {f"{name}.{axis}": stride for axis, stride in enumerate(strides)}
            reach = max(reach, math.prod(shape), sum(map(operator.mul, shape, strides)) // 2)
        elements = tuple((name, ELEMENTS[given.dtype]) for name, given in tensors.items())
        self.kernel = _kernel(write, spec, elements, I32 if reach < 1 << 30 else I64)
        self.integers = [integers[name] // multiple for name, multiple in self.kernel.integers]
        self._programs = programs

    def __call__(self, tensors: Mapping[str, Tensor]) -> None:
        pointers = [tensors[name] for name in self.kernel.pointers]
        # The interpreter computes in NumPy, which warns about NaN.
        place = (
            np.errstate(all="ignore")
            if pointers[0].is_cpu
            else torch.cuda.device(pointers[0].device)
        )
        with reporting_failure("triton"), place:
            self.kernel.function[(self._programs,)](*pointers, *self.integers, **OPTIONS)


def common_multiple(lengths: Iterable[int]) -> int:
    """Return 8 if it divides all these lengths, else 1. That decides the width of loads."""
    return 1 if any(length % 8 for length in lengths) else 8
