"""Running other folders' tests on CUDA, as a plugin of pytest's. The stand-in's goes first.

The tensors that a test or a module makes go to the device. Those that nthgrad makes go where it
says, so one that it leaves on the CPU still shows. `torch.set_default_device` would hide that.
"""

import ctypes
import functools
import re
import sys

import numpy as np
import pytest
import torch

_FACTORIES = """tensor as_tensor zeros ones empty full eye arange linspace logspace rand randn
    randint randperm"""


def _is_called_by_a_test():
    return (
        sys._getframe(2).f_globals.get("__name__", "").startswith(("tests.", "torch.nn.modules."))
    )


def _on_device(factory):
    @functools.wraps(factory)
    def make(*args, **kwargs):
        result = factory(*args, **kwargs)  # On the CPU, so a seed gives the same inputs.
        if kwargs.get("device") or not _is_called_by_a_test():
            return result
        if result.is_leaf and result.requires_grad and result is not args[0]:
            return result.detach().cuda().requires_grad_()
        return result.cuda()

    return make


def _from_numpy(array, original=torch.from_numpy):
    return original(array).cuda() if _is_called_by_a_test() else original(array)


def _numpy(tensor, *, force=False, original=torch.Tensor.numpy):
    """A test's array shares the stand-in's memory, as a kernel's pointer does."""
    if tensor.is_cpu or sys._getframe(1).f_globals.get("__name__", "").startswith("nthgrad"):
        return original(tensor, force=force)
    if force or torch.version.cuda or tensor.requires_grad or not tensor.numel():
        return original(tensor.cpu(), force=force)
    storage, size = tensor.untyped_storage(), tensor.element_size()
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    memory.owner, strides = storage, [size * stride for stride in tensor.stride()]
    dtype = str(tensor.dtype).removeprefix("torch.")
    return np.ndarray(tensor.shape, dtype, memory, size * tensor.storage_offset(), strides)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except RuntimeError as error:
        if not torch.version.cuda and re.search(
            "Could not run '.*[sS]parse|Storage device not recognized", str(error)
        ):
            pytest.skip("The stand-in has no sparse tensors, and pickles none.")
        raise


for _name in _FACTORIES.split():
    setattr(torch, _name, _on_device(getattr(torch, _name)))
    torch.jit._builtins._register_builtin(getattr(torch, _name), f"aten::{_name}")
torch.from_numpy, torch.Tensor.numpy = _from_numpy, _numpy
