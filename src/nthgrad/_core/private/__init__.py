"""Every use of PyTorch's private API."""

import torch

try:
    from nthgrad._core.private import (  # noqa: F401
        checkpoints,
        dispatcher,
        functionalize,
        inspection,
        internals,
        levels,
        motion,
        replays,
        results,
        soundness,
        transforms,
    )
except (AttributeError, ImportError) as error:
    raise ImportError(
        f"nthgrad cannot run on PyTorch {torch.__version__}, which lacks something private that "
        f"it needs ({error}). Upgrade nthgrad, or install another version of PyTorch."
    ) from error
