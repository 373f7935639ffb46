"""Where the repairs hold: in the whole process, or in one thread."""

import functools
import threading

import torch

from nthgrad._core.private import dispatcher


class _Thread(threading.local):
    depth = 0  # Of blocks that hold for this thread alone.


_thread, _lock, _holders = _Thread(), threading.RLock(), set[object]()
_has_fast_path = torch.backends.mha.get_fastpath_enabled


def is_on() -> bool:
    return len(_holders) > 0 or _thread.depth > 0  # PyTorch 2.11 cannot compile `bool` of a set.


def hold(owner: object) -> None:
    """Switch the repairs on in every thread, until each owner has been released."""
    with _lock:
        install()
        _holders.add(owner)


def release(owner: object) -> None:
    _holders.discard(owner)


class in_this_thread:
    """Within this block, the repairs hold."""

    def __enter__(self) -> None:
        with _lock:
            install()
        _thread.depth += 1

    def __exit__(self, *_: object) -> None:
        _thread.depth -= 1


@functools.cache
def install() -> None:
    """Put the repairs in place, for good. They do nothing where they are not on."""
    from nthgrad._catalogue import table, threads  # These import this module.
    from nthgrad._catalogue.foreign import hooks

    table.install()
    hooks.install()
    threads.install()
    torch.backends.mha.get_fastpath_enabled = _may_take_fast_path


def _may_take_fast_path() -> bool:
    return dispatcher.may_take_fast_path() if is_on() else _has_fast_path()
