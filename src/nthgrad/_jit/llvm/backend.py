"""The "cpu" back end. Its plans depend on the number of threads and on the processor."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from nthgrad._core import backends
from nthgrad._core.backends import Backend, register
from nthgrad._core.private import internals
from nthgrad._jit.llvm import target
from nthgrad._jit.llvm.builder import Builder
from nthgrad._jit.llvm.compiler import Kernel, compiled
from nthgrad._jit.llvm.launch import available_threads

# Waking another thread costs about as much as this many multiply-adds from memory.
_THREAD_WORK = 1 << 15

CPU = register(Backend("cpu", "cpu", "the CPU", lambda: (available_threads(), target.host())))


def serves_values_of(*tensors: Tensor) -> bool:
    """Whether a call on these tensors comes to this back end, and nothing asks for more of it."""
    if torch.compiler.is_dynamo_compiling() or not internals.are_plain(tensors):
        return False
    for tensor in tensors:
        if not tensor.is_cpu:
            return False
    return (
        not internals.may_be_differentiated(tensors)
        and not has_torch_function(tensors)
        and backends.choice.name in (backends.AUTO, CPU.name)
    )


@functools.cache
def kernel_for(
    write: Callable[[Builder, Any], None], spec: Hashable, host: target.Target
) -> Kernel:
    """For a call that has no plan to keep its kernel."""
    with backends.reporting_failure(CPU.name):
        return compiled(write, spec, host)


def threads_for(work: int, available: int) -> int:
    return 1 if available == 1 else max(1, min(available, work // _THREAD_WORK))


def is_even(items: int, parts: int) -> bool:
    """Whether dealing out `items` leaves `parts` nearly as busy as each other."""
    return items >= 0.85 * parts * -(-items // parts)


def fewest_parts(items: int, threads: int) -> int:
    """Return the fewest parts to cut each item into, for all threads to have like shares."""
    return next(parts for parts in range(1, threads + 1) if is_even(items * parts, threads))
