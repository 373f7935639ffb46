"""Showing that a long check is alive, if the error stream is a terminal."""

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

_QUIET_SECONDS = 2.0

_Item = TypeVar("_Item")


class _State(threading.local):
    tick: Callable[[], None] | None = None  # Set while something already shows progress.


_state = _State()


def count_call() -> None:
    if _state.tick:
        _state.tick()


@contextmanager
def _owning(tick: Callable[[], None]) -> Iterator[None]:
    outer, _state.tick = _state.tick, _state.tick or tick
    try:
        yield
    finally:
        _state.tick = outer


@contextmanager
def hidden() -> Iterator[None]:
    with _owning(lambda: None):
        yield


@contextmanager
def counting_calls() -> Iterator[None]:
    """After a quiet start, keep one line up to date with the operator's calls so far."""
    start = time.monotonic()
    due, calls, line = start + _QUIET_SECONDS, 0, ""

    def tick() -> None:
        nonlocal due, calls, line
        calls += 1
        if (now := time.monotonic()) >= due and sys.stderr.isatty():
            due, line = now + 0.25, f"Checking: {calls:,} calls in {now - start:.0f} s"
            print(f"\r{line}", end="", file=sys.stderr, flush=True)

    try:
        with _owning(tick):
            yield
    finally:
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)


def tracked(items: Iterable[_Item], count: int) -> Iterator[_Item]:
    """Show a bar over `items`."""
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    is_off = not (console.is_terminal or console.is_jupyter)
    with hidden():
        yield from track(items, "Checking", count, console=console, transient=True, disable=is_off)
