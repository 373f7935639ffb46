"""Covering an axis with a few vectors at a time."""

from collections.abc import Iterator
from typing import NamedTuple

from nthgrad._jit.llvm.builder import Builder
from nthgrad._jit.llvm.values import Value

CHUNK_VECTORS = 4

Spans = list[tuple[int, int]]  # Each vector's start within its chunk, and its width.


class Chunks(NamedTuple):
    """What a kernel must know about a length. The number of whole chunks may vary."""

    any_whole: bool
    rest: int

    @staticmethod
    def of(length: int, width: int) -> "Chunks":
        whole, rest = divmod(length, CHUNK_VECTORS * width)
        return Chunks(whole > 0, rest)

    def loop(self, builder: Builder, length: Value, width: int) -> Iterator[tuple[Value, Spans]]:
        """Yield each chunk's start and vectors."""
        whole_end = builder.index(0)
        if self.any_whole:
            whole_end = length - self.rest
            with builder.loop(0, whole_end, CHUNK_VECTORS * width) as start:
                yield start, spans(CHUNK_VECTORS * width, width)
        if self.rest:
            yield whole_end, spans(self.rest, width)


def spans(length: int, width: int) -> Spans:
    return [(start, min(width, length - start)) for start in range(0, length, width)]
