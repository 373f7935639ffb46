"""Work that a function under `torch.func` hands to another thread.

A transform acts only in its own thread. Elsewhere its tensors pass for constants, and the results
keep no trace of them. So the other thread is watched from the moment that it gets the work,
and so is a tensor that goes into a queue.
"""

import functools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from nthgrad._catalogue import switch
from nthgrad._catalogue.routing import is_inexact
from nthgrad._core.fork import tensors_in
from nthgrad._core.private import diversion, observing, transforms


def _checked(func: Any, args: Any, kwargs: Any) -> Any:
    result = func(*args, **kwargs)
    name = getattr(func, "__name__", "")
    made = args[:1] if name == "__setitem__" else [result]
    if name != "detach" and any(map(is_inexact, tensors_in(made))):
        given = filter(is_inexact, tensors_in([*args, *kwargs.values()]))
        if any(map(transforms.is_of_another_thread, given)):
            raise RuntimeError(
                f"nthgrad: {name} got a tensor of a torch.func transform in another thread, "
                "where its derivative would be lost. Do this step in the transform's own "
                "thread, or use torch.autograd.grad or forward_ad, which work across threads."
            )
    return result


class _Watch(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _checked(func, args, kwargs or {})


class _Queued(Tensor):
    """A transform's tensor that any thread may now get. It carries its own watch."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with observing.without_subclasses():
            return _checked(func, args, kwargs or {})


class _Thread(threading.local):
    is_submitting = False


_thread = _Thread()


def _watched(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _Watch():
        return function(*args, **kwargs)


def _start(start: Callable[..., None], thread: Any) -> None:
    if not _thread.is_submitting:  # A pool's thread outlives the job, which has its own watch.
        thread.run = functools.partial(_watched, thread.run)
    start(thread)


def _submit(submit: Any, pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    _thread.is_submitting = True
    try:
        return submit(pool, functools.partial(_watched, function), *args, **kwargs)
    finally:
        _thread.is_submitting = False


def _put(put: Callable[..., None], channel: Any, item: Any, *args: Any, **kwargs: Any) -> None:
    for leaf in transforms.flatten(item)[0]:
        if type(leaf) is Tensor and transforms.is_wrapped(leaf):
            leaf.__class__ = _Queued
    put(channel, item, *args, **kwargs)


def install() -> None:
    def applies(_: object) -> bool:
        return switch.is_on() and transforms.active()

    diversion.divert_method(threading.Thread, "start", _start, applies)
    diversion.divert_method(ThreadPoolExecutor, "submit", _submit, applies)
    diversion.divert_method(queue.Queue, "put", _put, applies)
