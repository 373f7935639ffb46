"""The quick way through a call that looks like an earlier one.

A small kernel takes a microsecond, and checking its arguments and planning it take twenty. That
work depends only on the options and on the tensors' types, shapes, strides and dtypes. So it ends
in a function of the tensors alone, which is kept, and found again by one dictionary lookup.
"""

import marshal
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from torch import Tensor, get_num_threads
from torch.compiler import is_compiling

from nthgrad._core.backends import choice
from nthgrad._core.private import internals

_Result = TypeVar("_Result")
# What finishes a call, and what to give it: the call's tensors, unless autocast has cast them.
Prepared = tuple[Callable[..., _Result], Sequence[Any]]

_MOST_KEYS, _MOST_LAYOUTS = 1024, 8
# Under each key, a test of the tensors and what was kept for those that pass it.
_kept: dict[Hashable, list[tuple[Callable[..., bool], Any]]] = {}
forget = _kept.clear

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=forget)  # Its plans count on threads that it lacks.


def find(subject: Hashable, tensors: Sequence[Any]) -> tuple[Hashable | None, Any]:
    """Return a key for `keep`, and what was kept for such tensors. Either may be None."""
    if internals.anything_intercepts():
        return None, None
    try:
        settings = get_num_threads(), internals.wants_repeatable_results()
        key = subject, settings, tensors[0].shape, tensors[-1].shape
        for fits, kept in _kept.get(key, ()):
            if fits(*tensors):
                return key, kept
    except (AttributeError, RuntimeError, TypeError):  # Not tensors of plain lengths.
        return None, None
    return key, None


def may_keep(tensors: Sequence[Tensor]) -> bool:
    return all(t.is_cpu or t.is_cuda for t in tensors) and internals.are_plain(tensors)


def keep(key: Hashable, tensors: Sequence[Tensor], kept: object) -> None:
    if len(_kept) >= _MOST_KEYS:
        forget()
    _kept[key] = [(internals.test_of_likeness(tensors), kept), *_kept.get(key, ())][:_MOST_LAYOUTS]


def shortcut(
    prepare: Callable[..., Prepared[_Result]],
) -> Callable[[Sequence[Any], tuple[Any, ...]], _Result]:
    """Turn `prepare(*tensors, *options)`, which checks a call, into a function that makes the call.

    A call that fails its checks is never kept, so it fails them every time. The last tensor may be
    None, and what finishes the call must then do without it.
    """

    def run(tensors: Sequence[Any], options: tuple[Any, ...]) -> _Result:
        if tensors[-1] is None:
            tensors, options = tensors[:-1], (None, *options)
        key = None
        if not is_compiling():
            try:  # As bytes, since 1, 1.0 and True are equal keys, and a list is no key.
                subject = prepare, choice.name, marshal.dumps(options, 2)
            except ValueError:
                pass
            else:
                key, kept = find(subject, tensors)
                if kept:
                    result: _Result = kept(*tensors)
                    return result
        finish, given = prepare(*tensors, *options)
        if key and _is_literal(options) and may_keep(tensors):
            keep(key, tensors, finish)
        return finish(*given)

    return run


def _is_literal(value: object) -> bool:
    if isinstance(value, (tuple, list)):
        return all(map(_is_literal, value))
    return value is None or type(value) in (bool, int, float, str)
