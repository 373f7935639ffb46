"""A cache that is bounded in bytes."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from nthgrad._core.fork import tensors_in
from nthgrad._core.private import internals

_Result = TypeVar("_Result")
MOST_BYTES = 16 << 20
_ENTRY_BYTES, _NUMBER_BYTES = 1024, 32  # What Python's own objects take, roughly.

_entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
_lock, _total = threading.Lock(), 0


def _bytes(value: Any) -> int:
    if isinstance(value, tuple):
        return _NUMBER_BYTES + sum(map(_bytes, value))
    return _NUMBER_BYTES + sum(t.untyped_storage().nbytes() for t in tensors_in([value]))


def kept(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Keep the latest results of all such functions, which are tensors in tuples."""

    @functools.wraps(function)
    def find(*arguments: Hashable) -> _Result:
        global _total
        if torch.compiler.is_dynamo_compiling() or internals.anything_intercepts():
            return function(*arguments)  # Its tensors may be stand-ins.
        with _lock:
            if (key := (function, arguments)) in _entries:
                _entries.move_to_end(key)
                known: _Result = _entries[key][0]
                return known
        result = function(*arguments)
        size = _ENTRY_BYTES + _bytes((arguments, result))
        with _lock:
            if size <= MOST_BYTES and key not in _entries:
                _entries[key], _total = (result, size), _total + size
            while _total > MOST_BYTES:
                _total -= _entries.popitem(last=False)[1][1]
        return result

    return find
