"""What a call depends on besides its arguments, kept so that it can run again in the same way."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from nthgrad._catalogue.foreign import tape
from nthgrad._core.private import layers


def _accelerators(arguments: Any) -> set[torch.device]:
    return {t.device for t in tape.leaves(Tensor, arguments) if not (t.is_cpu or t.is_meta)}


class RandomState:
    """Of the CPU, of the arguments' devices, and of the generators among the arguments."""

    def __init__(self, arguments: Any) -> None:
        self._generators = [torch.default_generator, *tape.leaves(torch.Generator, arguments)]
        self._devices = [*_accelerators(arguments)]
        self._states = self._get()

    def _get(self) -> list[Tensor]:
        states = [generator.get_state() for generator in self._generators]
        return states + [torch.get_device_module(d).get_rng_state(d) for d in self._devices]

    def _set(self, states: list[Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=False):
            generator.set_state(state)
        for device, state in zip(self._devices, states[len(self._generators) :], strict=True):
            torch.get_device_module(device).set_rng_state(state, device)

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """Draw the same numbers in this block, and afterwards go on as if it had drawn none."""
        with layers.outside():
            current = self._get()
            self._set(self._states)
        try:
            yield
        finally:
            with layers.outside():
                self._set(current)


class Setting:
    """The random state, and what autocast does."""

    def __init__(self, arguments: Any) -> None:
        self._random = RandomState(arguments)
        kinds = {"cpu", *(device.type for device in _accelerators(arguments))}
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
