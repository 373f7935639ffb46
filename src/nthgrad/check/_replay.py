"""Running a saved failure again."""

from collections.abc import Callable
from typing import Any

import torch

from nthgrad._core.arguments import check_callable
from nthgrad.check import _arguments
from nthgrad.check._calling.subject import Function, Subject
from nthgrad.check._derivatives import derivatives
from nthgrad.check._kernel import kernel
from nthgrad.check._parity import parity
from nthgrad.check._reports import reproducer
from nthgrad.check._reports.records import PathLike
from nthgrad.check._reports.report import Report
from nthgrad.check._rules.batched import with_batched

_CHECKS: dict[str, Callable[..., Report]] = {
    "derivatives": derivatives,
    "parity": parity,
    "kernel": kernel,
}


def replay(
    path: PathLike, fcn: Function, reference: Function | None = None, **options: Any
) -> Report:
    """Run a saved failure again, with its inputs, parameters, options and seed.

    Args:
        path: A reproducer.
        fcn: The function, or the candidate. Reproducers hold no code.
        reference: For a failure of `kernel` or `parity`. For the second, None means `fcn`.
        **options: Replace the saved ones. `accumulate` is never saved.
    """
    check_callable("replay", "fcn", fcn)
    if reference is not None:
        check_callable("replay", "reference", reference)
    saved = reproducer.read(path)
    if saved["unsaved"]:
        raise ValueError(
            "replay: the inputs must be tensors, numbers, strings, tuples, lists and dicts, got "
            f"{', '.join(saved['unsaved'])}. Rebuild them from the file's 'tensors' entry."
        )
    for name, tensor in saved["tensors"].items():
        if not _arguments.why_absent(device := torch.device(saved["devices"][name]), None):
            tensor.data = tensor.data.to(device)
    check = _CHECKS[saved["kind"]]
    if check is kernel and reference is None:
        raise TypeError("replay: reference must be callable for a failure of kernel, got None.")
    _check_options(path, check, saved["options"])
    functions = [fcn] if check is derivatives else [fcn, fcn if reference is None else reference]
    state = Subject("replay", fcn, (), 0).state
    swapped = {name: tensor.data for name, tensor in state.items() if name in saved["tensors"]}
    try:
        for name in swapped:
            state[name].data = saved["tensors"][name].data
        report = check(*functions, saved["inputs"], **saved["options"] | options)
        if report and "batched" in saved:
            return with_batched(
                report, Subject("gradcheck", fcn, saved["inputs"], 0), saved["batched"]
            )
        return report
    finally:
        for name, content in swapped.items():
            state[name].data = content


def _check_options(path: PathLike, check: Callable[..., Report], options: dict[str, Any]) -> None:
    """A check reads its options before it looks for its device, so an absent one ends it there."""
    functions = [print] * (1 if check is derivatives else 2)
    try:
        _arguments.as_device("replay", "device", options.get("device"))
        check(*functions, (), **options | {"device": "meta"})
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"replay: path must hold a reproducer, got {path}, with bad options ({error})"
        ) from None
