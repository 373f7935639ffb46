"""Tensors in awkward places, and the memory that a job takes."""

import ctypes
import itertools
import math
import mmap
import sys
from functools import partial

import pytest
import torch

from nthgrad._jit import plan

HOSTILE = [
    math.nan,
    math.inf,
    -math.inf,
    3e38,
    -3e38,
    1e30,
    -1e19,
    2**31,
    -(2**31),
    1e9,
    16777217,
    1e-45,
]


def peak_bytes(job):
    """Return the most that `job` holds at once from PyTorch's allocator."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        job()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def saved_bytes(job):
    """Return the memory that autograd keeps for the graphs that `job` builds."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        job()
    return sum(storage.nbytes() for storage in storages.values())


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def reversed_axes(tensor):
    order = list(reversed(range(tensor.ndim)))
    return tensor.permute(order).contiguous().permute(order)


def spaced(tensor):
    """Return a copy with NaN between its elements along every axis."""
    room = tensor.new_full([2 * length + 1 for length in tensor.shape], torch.nan)
    return room[(slice(1, None, 2),) * tensor.ndim].copy_(tensor)


def expanded(tensor):
    return tensor[:1, :1].expand_as(tensor)


def guarded(shape, strides, dtype, *, at_end):
    """Return a dense tensor that starts or ends at a page whose use crashes the process.

    It holds NaN, or a huge integer, so that an element left unwritten shows.
    """
    if sys.platform == "win32":
        pytest.skip("guard pages need mprotect")
    count, page = torch.Size(shape).numel(), mmap.PAGESIZE
    length = -(-count * dtype.itemsize // page) * page
    region = mmap.mmap(-1, length + 2 * page)
    start = ctypes.addressof(ctypes.c_char.from_buffer(region))
    for guard in (start, start + page + length):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), page, 0) == 0
    offset = page + (length - count * dtype.itemsize if at_end else 0)
    flat = torch.frombuffer(region, dtype=dtype, count=count, offset=offset)
    is_whole = not dtype.is_floating_point
    flat.fill_(dtype == torch.bool or torch.iinfo(dtype).max // 16 if is_whole else math.nan)
    return flat.as_strided(shape, strides)


def behind_guards(monkeypatch, tensors, *, at_end):
    """Return guarded copies, and guard whatever the CPU kernels allocate from now on."""
    allocate = partial(guarded, at_end=at_end)
    monkeypatch.setattr(plan, "empty_cpu", allocate)
    return [allocate(t.shape, t.stride(), t.dtype).copy_(t) for t in tensors]
