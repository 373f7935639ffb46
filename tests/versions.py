"""What only some of the supported versions of PyTorch have."""

import pytest
import torch

HAS_TORCHSCRIPT = hasattr(torch.jit, "trace")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this PyTorch has dropped it")
