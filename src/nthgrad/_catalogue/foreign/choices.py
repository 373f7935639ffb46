"""What the blocks around a call have chosen, kept for the code that runs later on its behalf.

That code may run after the blocks have ended, and on a GPU it runs on a thread of autograd's.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from nthgrad._catalogue import switch
from nthgrad._core import backends

# By a Function's class, or an operator's name.
References = Mapping[object, Callable[..., Any]]


class _Thread(threading.local):
    references: References = {}  # noqa: RUF012  It is replaced, and never changed.
    is_suspended = False


_thread, _lock = _Thread(), threading.Lock()
_NOTHING = contextlib.nullcontext()
_held: dict[object, References] = {}
_everywhere: References = {}


def hold(owner: object, references: References) -> None:
    """Use these references in every thread, until their owner is released."""
    global _everywhere
    with _lock:
        _held[owner] = references
        _everywhere = {key: each for held in _held.values() for key, each in held.items()}


def release(owner: object) -> None:
    hold(owner, {})
    with _lock:
        _held.pop(owner, None)


def reference_for(key: object) -> Callable[..., Any] | None:
    return _thread.references.get(key) or _everywhere.get(key)


def are_in_force() -> bool:
    return switch.is_on() and not _thread.is_suspended


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Within this block, Functions and custom operators are as PyTorch has them."""
    previous, _thread.is_suspended = _thread.is_suspended, True
    try:
        yield
    finally:
        _thread.is_suspended = previous


class Choices(NamedTuple):
    backend: str
    references: References

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """Within this block, this thread has these choices, and the repairs."""
        previous, _thread.references = _thread.references, self.references
        is_same = self.backend == backends.choice.name
        try:
            with switch.in_this_thread(), _NOTHING if is_same else backends.backend(self.backend):
                yield
        finally:
            _thread.references = previous


def current() -> Choices:
    references = {**_everywhere, **_thread.references} if _thread.references else _everywhere
    return Choices(backends.choice.name, references)
