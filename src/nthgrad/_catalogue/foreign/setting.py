"""What a call depends on besides its arguments, kept so that it can run again in the same way."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from nthgrad._core.randomness import RandomState


class Setting:
    """The random state, and what autocast does."""

    def __init__(self, arguments: Any) -> None:
        self._random = RandomState(arguments)
        kinds = ["cpu", *[device.type for device in self._random.devices]]
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in kinds
        ]

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        with self._random.again(), contextlib.ExitStack() as stack:
            for kind, dtype, is_enabled in self._autocast:
                stack.enter_context(torch.autocast(kind, dtype, is_enabled, cache_enabled=False))
            yield
