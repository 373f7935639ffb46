"""Telling TorchScript what a function stands for."""

import inspect
from typing import Any

import torch


def compile_as(stand_in: Any, module: Any, name: str) -> None:
    """Have TorchScript take `stand_in` for what `module` has under `name` now."""
    original = vars(module).get(name)
    if inspect.isfunction(original):
        stand_in.__prepare_scriptable__ = lambda: original
    elif builtins := getattr(torch.jit, "_builtins", None):
        # The first entry also fills the table, which must see the originals.
        builtins._register_builtin(
            stand_in, f"{'aten' if module is torch else module.name}::{name}"
        )
