"""Running the Triton kernels of a test on CPU tensors on a real GPU.

Each launch gets copies of its tensors, with the same strides and alignment. Around each copy lie
bytes that read as NaN, and that must not change.
"""

import torch

from nthgrad._core import backends
from nthgrad._jit.triton.backend import TRITON
from nthgrad._jit.triton.launch import Launch

_MARGIN, _FILLING = 4096, 0xFF


def _bytes(tensor):
    """Return all the memory from a tensor's first element to its last."""
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data.as_strided((span if tensor.numel() else 0,), (1,)).view(torch.uint8)


class _Copy:
    def __init__(self, tensor):
        self._host, self._start = _bytes(tensor), _MARGIN + tensor.data_ptr() % 16
        self._end = self._start + len(self._host)
        self._before = self._host.new_full((self._end + _MARGIN,), _FILLING)
        self._before[self._start : self._end] = self._host
        self._memory = self._before.cuda()
        inside = self._memory[self._start : self._end].view(tensor.dtype)
        self.tensor = inside.as_strided(tensor.shape, tensor.stride())

    def bring_back(self):
        after = self._memory.cpu()
        if not torch.equal(after, self._before):
            margins = torch.cat([after[: self._start], after[self._end :]])
            assert (margins == _FILLING).all(), "a kernel wrote outside its tensor"
            self._host.copy_(after[self._start : self._end])


def install():
    bind = Launch.by_place

    def by_place(launch, names):
        start, places = bind(launch, names), [*map(names.index, launch.kernel.pointers)]

        def mirrored(tensors):
            copies = {place: _Copy(tensors[place]) for place in places if tensors[place].is_cpu}
            start([copies[n].tensor if n in copies else t for n, t in enumerate(tensors)])
            for copy in copies.values():
                copy.bring_back()

        return mirrored

    Launch.by_place = by_place
    backends.register(TRITON._replace(is_emulated=lambda: True))
