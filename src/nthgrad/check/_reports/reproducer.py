"""Failed checks as files of tensors and plain values, which load without running any code."""

import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from nthgrad.check._calling.subject import Subject, plain_tensor
from nthgrad.check._reports.records import PathLike

FORMAT = "nthgrad.check.reproducer"
VERSION = 1

_PLAIN = (bool, int, float, complex, str, type(None), torch.dtype, torch.device, torch.Size)
# A test of each entry, which may look at the whole file.
_ENTRIES: dict[str, Callable[[Any, Any], object]] = {
    "version": lambda version, _: type(version) is int and version > 0,
    "kind": lambda kind, _: kind in ("derivatives", "parity", "kernel"),
    "inputs": lambda inputs, _: type(inputs) in (tuple, dict),
    "tensors": lambda tensors, _: all(isinstance(t, Tensor) for t in tensors.values()),
    "devices": lambda devices, saved: all(torch.device(devices[n]) for n in saved["tensors"]),
    "unsaved": lambda names, _: type(names) is list and all(type(n) is str for n in names),
    "options": lambda options, saved: (
        type(options) is dict
        and "order" in options
        and {*saved.get("batched", ())} <= {"reverse", "forward"}
    ),
}


def describe(kind: str, name: str, subject: Subject, options: Mapping[str, Any]) -> dict[str, Any]:
    unsaved: list[str] = []
    copies: dict[int, Tensor] = {}

    def plain(value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in copies:
                copy = plain_tensor(value).detach().to("cpu", copy=True)
                copies[id(value)] = copy.requires_grad_(value.requires_grad)
            return copies[id(value)]
        if type(value) in (tuple, list):
            return type(value)(map(plain, value))
        if type(value) is dict:
            return {plain(key): plain(item) for key, item in value.items()}
        if type(value) in _PLAIN:
            return value
        unsaved.append(type(value).__name__)
        return f"<{type(value).__name__}>"

    return {
        "format": FORMAT,
        "version": VERSION,
        "kind": kind,
        "name": name,
        "inputs": plain(subject.keywords or subject.arguments),
        "tensors": {label: plain(tensor) for label, tensor in subject.tensors.items()},
        "devices": {label: str(tensor.device) for label, tensor in subject.tensors.items()},
        "unsaved": unsaved,
        "options": dict(options),
    }


def read(path: PathLike) -> dict[str, Any]:
    saved = None
    # PyTorch's loader meets a damaged file with errors of many types.
    with open(path, "rb") as file, suppress(Exception):
        if zipfile.is_zipfile(file):
            saved = torch.load(path, weights_only=True)
    if (
        not isinstance(saved, dict)
        or not isinstance(saved.get("format"), str)
        or saved["format"] != FORMAT
    ):
        raise ValueError(f"replay: path must hold a reproducer, got another file, {path}.")
    if type(saved.get("version")) is int and saved["version"] > VERSION:
        raise ValueError(
            f"replay: the reproducer must have version {VERSION} or lower, got "
            f"{saved['version']}. Upgrade nthgrad."
        )
    for name, is_sound in _ENTRIES.items():
        try:
            is_whole = is_sound(saved[name], saved)
        except (KeyError, TypeError, AttributeError, RuntimeError):
            is_whole = False
        if not is_whole:
            raise ValueError(
                f"replay: path must hold a reproducer, got {path}, whose {name!r} is damaged."
            )
    return saved
