"""Drawing the same random numbers again."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.private import layers, observing


class RandomState:
    """Of the CPU, of the arguments' devices, and of the generators among the arguments."""

    def __init__(self, arguments: Any) -> None:
        self._generators, self.devices = [torch.default_generator], list[torch.device]()
        self._find_sources(arguments)
        # While a CUDA graph is being captured, asking for the state raises.
        self._readable = [
            device
            for device in self.devices
            if not (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
        ]
        self._states = self._get()

    def _find_sources(self, arguments: Any) -> None:
        for each in arguments.values() if isinstance(arguments, dict) else arguments:
            if isinstance(each, Tensor):
                if each.device.type not in ("cpu", "meta") and each.device not in self.devices:
                    self.devices.append(each.device)
            elif isinstance(each, (list, tuple, dict)):
                self._find_sources(each)
            elif type(each) is torch.Generator:
                self._generators.append(each)

    def _get(self) -> list[Tensor]:
        states = [generator.get_state() for generator in self._generators]
        return states + [torch.get_device_module(d).get_rng_state(d) for d in self._readable]

    def _set(self, states: list[Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=False):
            generator.set_state(state)
        for device, state in zip(self._readable, states[len(self._generators) :], strict=True):
            torch.get_device_module(device).set_rng_state(state, device)

    def has_moved(self) -> bool:
        """Whether the next numbers are no longer those that it would have given."""
        with layers.outside(), observing.without_function_modes():
            return not all(map(torch.equal, self._states, self._get()))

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
