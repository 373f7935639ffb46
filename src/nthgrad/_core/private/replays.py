"""Making the same choices in both runs of a function under `torch.utils.checkpoint`.

The second run must save the same tensors in the same order. PyTorch checks only their shapes.
"""

import inspect
from typing import Any


def as_in_first_run(hooks: Any, choice: bool) -> bool:
    """In a first run, keep `choice`. In a second, return what was kept at this point, or False."""
    pack = hooks[0]
    name = getattr(pack, "__qualname__", "")
    if name.startswith("_checkpoint_hook."):
        if not hasattr(pack, "choices"):
            pack.choices = vars(_captured(pack)["frame"]).setdefault("nthgrad_choices", [])
        pack.choices.append(choice)
    elif name.startswith("_recomputation_hook."):
        if not hasattr(pack, "choices"):
            frame = _captured(pack)["target_frame_ref"]()
            pack.choices = iter(getattr(frame, "nthgrad_choices", ()))
        return next(pack.choices, False)
    return choice


def _captured(function: Any) -> Any:
    return inspect.getclosurevars(inspect.unwrap(function)).nonlocals
