"""Values that autograd's threads inherit from the thread that started their backward pass."""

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
    _C._stash_obj_in_tls(key, value)
    try:
        yield
    finally:
        if previous is None and hasattr(_C, "_remove_obj_from_tls"):  # PyTorch 2.11 lacks it.
            _C._remove_obj_from_tls(key)
        else:
            _C._stash_obj_in_tls(key, previous)
