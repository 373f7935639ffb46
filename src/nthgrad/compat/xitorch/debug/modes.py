"""`xitorch.debug.modes`. In debug mode, solvers first check their operators and methods."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

__all__ = ["disable_debug", "enable_debug", "is_debug_enabled", "set_debug_mode"]

_is_enabled = False


def is_debug_enabled() -> bool:
    return _is_enabled


def set_debug_mode(mode: bool) -> None:
    global _is_enabled
    _is_enabled = bool(mode)


def enable_debug() -> AbstractContextManager[None]:
    return _using(True)


def disable_debug() -> AbstractContextManager[None]:
    return _using(False)


@contextmanager
def _using(mode: bool) -> Iterator[None]:
    previous = is_debug_enabled()
    set_debug_mode(mode)
    try:
        yield
    finally:
        set_debug_mode(previous)
