"""Loops that can end early."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nthgrad._jit.llvm.builder import Builder
from nthgrad._jit.llvm.values import Value


@contextmanager
def loop_with_exit(builder: Builder, most: int) -> Iterator[tuple[Value, Callable[[Value], None]]]:
    """Repeat at most `most` times. Yields the count, and a function that leaves unless true."""
    after = builder._label()
    with builder.loop(0, most) as count:
        yield count, lambda condition: builder._branch(condition, after)
    builder._jump(after, after)
