"""The functions of `torch.cuda` that PyTorch's Python code and nthgrad call."""

import ctypes
from types import SimpleNamespace

import torch
from torch.backends import cudnn

from tests.gpu.standin.native import LIBRARY

CAPABILITY = 9, 0  # An H100's.
LIBRARY.random_state_address.restype = ctypes.c_void_p
_STATE_BYTES = len(torch.get_rng_state())


def _get_random_state(device=None):
    content = ctypes.string_at(LIBRARY.random_state_address(), _STATE_BYTES)
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def _set_random_state(state, device=None):
    with torch._C.DisableTorchFunction():
        ctypes.memmove(LIBRARY.random_state_address(), state.const_data_ptr(), _STATE_BYTES)


def _seed(seed):
    _set_random_state(torch.Generator().manual_seed(seed + 1).get_state())


def _exchange_device(index):
    if index < 0:
        return -1
    previous = LIBRARY.selected_index()
    LIBRARY.select_index(index)
    return previous


def install():
    major, minor = CAPABILITY
    properties = SimpleNamespace(name="stand-in", major=major, minor=minor, total_memory=1 << 32)
    constants = {
        "_lazy_init": None,
        "synchronize": None,
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 2,
        "get_device_capability": CAPABILITY,
        "get_device_name": properties.name,
        "get_device_properties": properties,
    }
    for name, value in constants.items():
        setattr(torch.cuda, name, lambda *_, answer=value, **__: answer)
    torch.cuda._initialized = True
    cudnn.m.is_available = cudnn.m._init = lambda: True
    cudnn.rnn.get_cudnn_mode = ["RNN_RELU", "RNN_TANH", "LSTM", "GRU"].index
    torch.cuda.current_device = lambda: LIBRARY.selected_index()
    torch.cuda._exchange_device = _exchange_device
    torch.cuda._maybe_exchange_device = lambda index: _exchange_device(index)  # Dynamo needs two.
    torch.cuda.get_rng_state, torch.cuda.set_rng_state = _get_random_state, _set_random_state
    torch.cuda.manual_seed = torch.cuda.manual_seed_all = _seed
