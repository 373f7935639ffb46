"""Values that autograd's threads inherit from the thread that started their backward pass."""

import ctypes
import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_C: Any = torch._C
_is_set = _C._is_key_in_tls


def get(key: str) -> Any:
    """Return None if it is not set."""
    return _C._get_obj_in_tls(key) if _is_set(key) else None


@contextmanager
def setting(key: str, value: object) -> Iterator[None]:
    previous = get(key)
    _stash(key, value)
    try:
        yield
    finally:
        if previous is None and hasattr(_C, "_remove_obj_from_tls"):  # PyTorch 2.11 lacks it.
            _C._remove_obj_from_tls(key)
        else:
            _stash(key, previous)


def _stash(key: str, value: object) -> None:
    if _steals_references():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    _C._stash_obj_in_tls(key, value)


@functools.cache
def _steals_references() -> bool:
    """PyTorch 2.11 drops a reference that it never took, which in the end frees a live object."""
    trial = object()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(trial))
    count = sys.getrefcount(trial)
    _C._stash_obj_in_tls("nthgrad trial", trial)
    return sys.getrefcount(trial) == count
