"""Reaching into `torch.utils.checkpoint`."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch.utils.checkpoint

from nthgrad._core.private import diversion, transforms

Context = Callable[[], AbstractContextManager[Any]]
_OPTIONS = "preserve_rng_state", "context_fn", "determinism_check", "debug", "early_stop"


class Checkpoint(NamedTuple):
    """A call of `checkpoint`."""

    original: Callable[..., Any]
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_reentrant: bool | None
    options: dict[str, Any]

    def proceed(self) -> Any:
        """Go on as PyTorch does."""
        options = {"use_reentrant": self.is_reentrant, **self.options}
        return self.original(self.function, self.args, self.kwargs, **options)

    def within(self, context: Context) -> "Checkpoint":
        """Return the call with each run of its function in `context`."""
        function = self.function

        def run(*args: Any, **kwargs: Any) -> Any:
            with context():
                return function(*args, **kwargs)

        return self._replace(function=run)


def divert(handle: Callable[[Checkpoint], Any], applies: Callable[[], bool]) -> None:
    """While `applies()`, have `handle` get each call of `checkpoint`."""

    def take(original: Any, function: Any, args: Any, kwargs: Any, **options: Any) -> Any:
        is_reentrant = options.pop("use_reentrant", None)
        return handle(Checkpoint(original, function, args, kwargs, is_reentrant, options))

    def take_flat(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        options = {n: kwargs.pop(n) for n in ("use_reentrant", *_OPTIONS) if n in kwargs}
        return take(functools.partial(_flat, original), function, args, kwargs, **options)

    if shared := getattr(torch.utils.checkpoint, "_checkpoint_impl", None):  # Since PyTorch 2.14.
        diversion.divert(shared, take, applies)
    else:
        diversion.divert(inspect.unwrap(torch.utils.checkpoint.checkpoint), take_flat, applies)


def _flat(original: Any, function: Any, args: Any, kwargs: Any, **options: Any) -> Any:
    return original(function, *args, **kwargs, **options)


def recompute_within(context: Context) -> None:
    """If this runs under `checkpoint`, have its second run take place in `context` too."""
    hooks = transforms.saving_hooks()
    if hooks and getattr(hooks[0], "__qualname__", "").startswith("_checkpoint_hook."):
        frame = inspect.getclosurevars(hooks[0]).nonlocals["frame"]
        run, kind = frame.recompute_fn, getattr(context, "__func__", context)
        if kind not in (kinds := getattr(run, "kinds", ())):

            def run_within(*args: Any) -> None:
                with context():
                    run(*args)

            frame.recompute_fn = run_within
            frame.recompute_fn.kinds = (*kinds, kind)
