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
        return self._replace(function=_within(context, self.function))


def divert(handle: Callable[[Checkpoint], Any], applies: Callable[[], bool]) -> None:
    """While `applies()`, have `handle` get each call of `checkpoint`."""

    def take(original: Any, function: Any, args: Any, kwargs: Any, **options: Any) -> Any:
        is_reentrant = options.pop("use_reentrant", None)
        return handle(Checkpoint(original, function, args, kwargs, is_reentrant, options))

    def take_flat(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        options = {n: kwargs.pop(n) for n in ("use_reentrant", *_OPTIONS) if n in kwargs}
        return take(functools.partial(_flat, original), function, args, kwargs, **options)

    # PyTorch 2.11 saves the inputs in this Function, whose result is empty and lacks a tangent.
    if saver := getattr(torch.utils.checkpoint, "_NoopSaveInputs", None):
        saver.jvp = staticmethod(lambda *_: torch.empty(0))
        saver.vmap = staticmethod(lambda _, __, *args: (saver.apply(*args), None))
    if shared := getattr(torch.utils.checkpoint, "_checkpoint_impl", None):  # Since PyTorch 2.14.
        diversion.divert(shared, take, applies)
    else:
        diversion.divert(inspect.unwrap(torch.utils.checkpoint.checkpoint), take_flat, applies)


def _flat(original: Any, function: Any, args: Any, kwargs: Any, **options: Any) -> Any:
    return original(function, *args, **kwargs, **options)


def carry_into_hooks(capture: Callable[[], Context], applies: Callable[[], bool]) -> None:
    """The checkpoint of `torch.distributed` is a pair of hooks, and never calls `checkpoint`.

    Have its second run take place in the context that `capture` returns during its first. That run
    could not start a transform again, so under one the hooks do nothing.
    """
    name = "_checkpoint_without_reentrant_generator"
    generator = getattr(torch.utils.checkpoint, name + "_impl", None)  # Since PyTorch 2.14.
    generator = generator or getattr(torch.utils.checkpoint, name)
    signature = inspect.signature(generator)

    def start(original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(function, torch.nn.Module):  # `divert` has seen to this call.
            return original(function, *args, **kwargs)
        if transforms.active() or transforms.tangents_flow():
            return (None for _ in range(1))
        call = signature.bind(_within(capture(), function), *args, **kwargs)
        make = call.arguments.get("context_fn", torch.utils.checkpoint.noop_context_fn)

        def contexts() -> tuple[Any, Any]:
            first, later = make()
            return first, _Reusable(later) if hasattr(later, "_recreate_cm") else later

        if make is not torch.utils.checkpoint.noop_context_fn:
            call.arguments["context_fn"] = contexts
        return original(*call.args, **call.kwargs)

    diversion.divert(generator, start, applies)


class _Reusable:
    """Each backward pass runs the function again, but a generator's context works only once."""

    def __init__(self, context: Any) -> None:
        self._unused = context

    def __enter__(self) -> Any:
        self._entered = self._unused._recreate_cm()
        return self._entered.__enter__()

    def __exit__(self, *failure: object) -> Any:
        return self._entered.__exit__(*failure)


def _within(context: Context, function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with context():
            return function(*args, **kwargs)

    return run
