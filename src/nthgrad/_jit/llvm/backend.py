"""The "cpu" back end. Its plans depend on the number of threads and on the processor."""

from nthgrad._core.backends import Backend, register
from nthgrad._jit.llvm import target
from nthgrad._jit.llvm.launch import available_threads

# Waking another thread costs about as much as this many multiply-adds from memory.
_THREAD_WORK = 1 << 15

CPU = register(Backend("cpu", "cpu", "the CPU", lambda: (available_threads(), target.host())))


def threads_for(work: int, available: int) -> int:
    return max(1, min(available, work // _THREAD_WORK))


def is_even(items: int, parts: int) -> bool:
    """Whether dealing out `items` leaves `parts` nearly as busy as each other."""
    return items >= 0.85 * parts * -(-items // parts)


def fewest_parts(items: int, threads: int) -> int:
    """Return the fewest parts to cut each item into, for all threads to have like shares."""
    return next(parts for parts in range(1, threads + 1) if is_even(items * parts, threads))
