"""Sharing a batch among threads, and letting Ctrl-C stop them.

Python runs a signal's handler only when asked. So the calling thread asks now and then, from inside
the kernel, and keeps what the handler raises for `Board.raise_if_stopped`.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from nthgrad._jit.llvm.builder import Builder, Variable
from nthgrad._jit.llvm.loops import loop_with_exit
from nthgrad._jit.llvm.values import Pointer, Value
from nthgrad._jit.numbers import I32, I64

_NEXT, _BUSY, _STOP, _UNSURE, _ERROR = range(5)  # The error takes three words.
_TICKS = 1 << 14  # Iterations between two questions.
_WAITS = 256  # Turns of an idle loop that count as one of those.
_FOREVER = 1 << 62
_NAMES = "PyGILState_Ensure", "PyErr_CheckSignals", "PyErr_Fetch", "PyGILState_Release"
FUNCTIONS = {n: ctypes.cast(ctypes.pythonapi[n], ctypes.c_void_p).value or 0 for n in _NAMES}


class Board(ctypes.c_int64 * (_ERROR + 3)):  # type: ignore[misc]
    """What the threads of one launch share."""

    @property
    def has_unsure(self) -> bool:
        return bool(self[_UNSURE])

    def raise_if_stopped(self) -> None:
        if self[_STOP]:
            ctypes.pythonapi["PyErr_Restore"](*map(ctypes.c_void_p, self[_ERROR:]))


class Watch:
    """The kernel's side of a `Board`."""

    def __init__(self, builder: Builder) -> None:
        self._builder, self._board = builder, builder.pointer("board", I64)
        self._ticks, self._is_caller = Variable(builder.index(0)), builder.bounds()[0].eq(0)

    def _load(self, word: int) -> Value:
        return (self._board + word).load(pinned=True)

    def _add(self, word: int, amount: Value | int) -> Value:
        address, amount = (self._board + word).ref, self._builder.index(amount)
        return self._builder.emit(I64, None, f"atomicrmw add ptr {address}, {amount} seq_cst")

    def _call(self, name: str, result: str, *arguments: object) -> str:
        callee = Pointer.at(self._builder.integer(name), I64).ref
        return f"call {result} {callee}({', '.join(map(str, arguments))}) cold"

    def note_unsure(self) -> None:
        self._add(_UNSURE, 1)

    def goes_on(self) -> Value:
        builder = self._builder
        self._ticks.value = ticks = self._ticks.value + 1
        with builder.when((ticks % _TICKS).eq(0) & self._is_caller):
            state = builder.emit(I32, None, self._call("PyGILState_Ensure", "i32"))
            with builder.when(builder.emit(I32, None, self._call("PyErr_CheckSignals", "i32")) < 0):
                slots = (f"ptr {(self._board + word).ref}" for word in range(_ERROR, _ERROR + 3))
                builder.append(self._call("PyErr_Fetch", "void", *slots))
                self._add(_STOP, 1)
            builder.append(self._call("PyGILState_Release", "void", state))
        return self._load(_STOP).eq(0)

    @contextmanager
    def shares(self, count: Value) -> Iterator[tuple[Value, Value]]:
        """Take ranges of entries until none is left. The caller then waits, and goes on asking."""
        builder, share = self._builder, self._builder.integer("grain")
        self._add(_BUSY, 1)
        with loop_with_exit(builder, _FOREVER) as (_, leave):
            first = self._add(_NEXT, share)
            leave((first < count) & self._load(_STOP).eq(0))
            yield first, (first + share).clamp_max(count)
        self._add(_BUSY, -1)
        with loop_with_exit(builder, _FOREVER) as (turn, leave):
            leave(self._is_caller & (self._load(_BUSY) > 0))
            with builder.when((turn % _WAITS).eq(0)):
                leave(self.goes_on())
