"""Where PyTorch hands over the calls that this folder treats."""

from typing import Any

import torch

from nthgrad._catalogue.foreign import checkpointing, choices, control, flex, functions, operators
from nthgrad._catalogue.foreign import scripts as scripted
from nthgrad._core.private import checkpoints, diversion, observing, scripts, sharding, transforms


def install() -> None:
    diversion.divert_apply(functions.handle, choices.are_in_force)
    for kind in observing.OPERATOR_TYPES:
        diversion.divert_method(kind, "__call__", operators.handle, operators.applies)
    for kind in scripts.TYPES:
        diversion.divert_method(kind, "__call__", scripted.handle, scripted.applies)
    checkpoints.divert(checkpointing.handle, choices.are_in_force)
    checkpoints.carry_into_hooks(lambda: choices.current().again, choices.are_in_force)
    sharding.install(choices.are_in_force)
    for original, handle in (torch.cond, control.cond), (torch.while_loop, control.while_loop):
        diversion.divert(original, handle, control.applies, is_compilable=True)
    diversion.once_imported("torch.nn.attention.flex_attention", _divert_flex_attention)


def _divert_flex_attention(module: Any) -> None:
    def applies() -> bool:
        return choices.are_in_force() and transforms.derivatives_are_possible()

    diversion.divert(module.flex_attention, flex.handle, applies, is_compilable=True)
