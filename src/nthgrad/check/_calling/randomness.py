"""The checker's private random stream, and its care of the global ones."""

import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor


class Stream:
    """Random float64 tensors on the CPU, drawn apart from the global generators."""

    def __init__(self, seed: int) -> None:
        self._generator = np.random.default_rng(seed)

    def uniform(self, shape: Sequence[int], low: float = 0.0, high: float = 1.0) -> Tensor:
        return torch.from_numpy(self._generator.uniform(low, high, tuple(shape)))

    def seed(self) -> int:
        return int(self._generator.integers(1 << 32))

    def signs(self, shape: Sequence[int]) -> Tensor:
        return self.uniform(shape, -1.0, 1.0).sign_()

    def signed(self, shape: Sequence[int]) -> Tensor:
        """Return values of either sign, from 0.5 to 1 in size, so that no element is left out."""
        values = self.uniform(shape, -0.5, 0.5)
        return values.add_(values.sign(), alpha=0.5)

    def like(self, tensor: Tensor) -> Tensor:
        """Return `signed` values with the shape, dtype and device of `tensor`."""
        if tensor.is_complex():
            values = torch.view_as_complex(self.signed((*tensor.shape, 2)))
        else:
            values = self.signed(tensor.shape)
        return values.to(tensor.dtype).to(tensor.device)


def seed_globals(seed: int, devices: Iterable[torch.device] = ()) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if any(device.type != "cpu" for device in devices):
        torch.manual_seed(seed)


@contextmanager
def globals_kept(devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """Restore the global random state of Python, NumPy and PyTorch after the block."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    accelerated = any(device.type != "cpu" for device in devices)
    try:
        with torch.random.fork_rng(range(torch.accelerator.device_count() if accelerated else 0)):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
