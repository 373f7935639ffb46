"""Reaching into `torch.utils.checkpoint`."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from nthgrad._core.private import transforms


def recompute_within(context: Callable[[], AbstractContextManager[Any]]) -> None:
    """If this runs under `checkpoint`, have its second run take place in `context` too."""
    hooks = transforms.saving_hooks()
    if hooks and getattr(hooks[0], "__qualname__", "").startswith("_checkpoint_hook."):
        frame = inspect.getclosurevars(hooks[0]).nonlocals["frame"]
        if getattr(run := frame.recompute_fn, "context", None) is not context:

            def run_within(*args: Any) -> None:
                with context():
                    run(*args)

            frame.recompute_fn = run_within
            frame.recompute_fn.context = context
