"""Running a saved failure again."""

from collections.abc import Callable
from typing import Any

import torch

from nthgrad._core.arguments import check_callable
from nthgrad.check import _arguments, _reproducer
from nthgrad.check._batched import with_batched
from nthgrad.check._derivatives import derivatives
from nthgrad.check._parity import parity
from nthgrad.check._report import PathLike, Report
from nthgrad.check._subject import Function, Subject


def replay(
    path: PathLike, fn: Function, reference: Function | None = None, **options: Any
) -> Report:
    """Run a saved failure again, with its inputs, parameters, options and seed.

    Args:
        path: A reproducer.
        fn: The function, or the candidate. Reproducers hold no code.
        reference: For a failure of `parity`. None means `fn`.
        **options: Replace the saved ones. `accumulate` is never saved.
    """
    check_callable("replay", "fn", fn)
    if reference is not None:
        check_callable("replay", "reference", reference)
    saved = _reproducer.read(path)
    if saved["unsaved"]:
        raise ValueError(
            "replay: the inputs must be tensors, numbers, strings, tuples, lists and dicts, got "
            f"{', '.join(saved['unsaved'])}. Rebuild them from the file's 'tensors' entry."
        )
    for name, tensor in saved["tensors"].items():
        if not _arguments.why_absent(device := torch.device(saved["devices"][name]), None):
            tensor.data = tensor.data.to(device)
    check: Callable[..., Report] = derivatives if saved["kind"] == "derivatives" else parity
    functions = [fn] if check is derivatives else [fn, fn if reference is None else reference]
    state = Subject("replay", fn, (), 0).state
    swapped = {name: tensor.data for name, tensor in state.items() if name in saved["tensors"]}
    try:
        for name in swapped:
            state[name].data = saved["tensors"][name].data
        report = check(*functions, saved["inputs"], **saved["options"] | options)
        if report and "batched" in saved:
            return with_batched(
                report, Subject("gradcheck", fn, saved["inputs"], 0), saved["batched"]
            )
        return report
    finally:
        for name, content in swapped.items():
            state[name].data = content
