"""Two CUDA devices for a CPU-only PyTorch, in the host's memory: `pytest -p tests.gpu.standin`.

The dispatch keys, autocast, the branches for cuDNN, the derivative formulas and autograd's threads
are PyTorch's own. A kernel is the CPU's, or where only CUDA has one, a stand-in in this folder.
Their comments cite PyTorch's source, with paths from `aten/src/ATen/native`.
"""

from tests.gpu.standin.native import LIBRARY  # It must be loaded before PyTorch is.

# isort: split
from tests.gpu.standin import attention, kernels, layers, python_api, recurrent  # noqa: F401

kernels.borrow_the_others()
python_api.install()
LIBRARY.fill_stubs()
