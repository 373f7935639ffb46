"""Checks on the checker's own arguments."""

import itertools
from collections.abc import Iterable

import torch

from nthgrad._core.arguments import check_choice, check_integer
from nthgrad._solvers.options import check_option
from nthgrad.check._reports import causes

REVERSE, FORWARD = "reverse", "forward"
MODES = (REVERSE, FORWARD)
RANGES = ("large", "small", "offset", "zeros", "ties", "masked")
MAX_ORDER = 6  # Each order doubles the number of chains.
MAX_SEED = 2**32 - 1

Chain = tuple[str, ...]  # Modes in the order of their application.


def chain_name(chain: Chain) -> str:
    return " over ".join(reversed(chain))


def chains(modes: Iterable[str], order: int) -> list[Chain]:
    """Return every chain of `modes` up to `order`, each after the one that it extends."""
    modes = tuple(modes)
    return [chain for n in range(1, order + 1) for chain in itertools.product(modes, repeat=n)]


def check_order(function: str, order: object, lowest: int = 1) -> int:
    return check_integer(function, "order", order, lowest, MAX_ORDER)


def check_seed(function: str, seed: object) -> int:
    return check_integer(function, "seed", seed, 0, MAX_SEED)


def as_tolerance(function: str, name: str, value: float | None) -> float | None:
    """Return a plain number, which a reproducer can hold."""
    tolerance: float | None = check_option(function, name, value)
    return tolerance


def as_names(function: str, name: str, value: str | Iterable[str]) -> tuple[str, ...]:
    if not isinstance(value, Iterable):
        raise TypeError(f"{function}: {name} must be a name or several, got {value!r}.")
    return (value,) if isinstance(value, str) else tuple(value)


def as_modes(function: str, value: str | Iterable[str]) -> tuple[str, ...]:
    names = as_names(function, "modes", value)
    for name in names or [None]:
        check_choice(function, "each of modes", name, MODES)
    return tuple(mode for mode in MODES if mode in names)


def as_required(function: str, value: str | Iterable[str], among: list[Chain]) -> set[Chain]:
    """Read `require`: "all", a mode alone at every order, or a chain by its name."""
    choices = {chain_name(chain): {chain} for chain in among}
    for mode in MODES:
        if mode in choices:
            choices[mode] = {chain for chain in among if set(chain) == {mode}}
    choices["all"] = set(among)
    required: set[Chain] = set()
    for name in as_names(function, "require", value):
        check_choice(function, "each of require", name, choices)
        required |= choices[name]
    return required


def as_allowed(function: str, value: str | Iterable[str]) -> frozenset[str]:
    names = as_names(function, "allow", value)
    for name in names:
        check_choice(function, "each of allow", name, causes.CONTRACTS)
    return frozenset(names)


def as_ranges(function: str, value: str | Iterable[str]) -> tuple[str, ...]:
    names = as_names(function, "ranges", value)
    for name in names:
        check_choice(function, "each of ranges", name, RANGES)
    return names


def as_device(function: str, name: str, value: str | torch.device | None) -> torch.device | None:
    try:
        return None if value is None else torch.device(value)
    except (RuntimeError, TypeError):
        raise ValueError(
            f"{function}: {name} must name a device, such as 'cpu', 'cuda:0' or 'mps', "
            f"got {value!r}."
        ) from None


def check_dtype(function: str, name: str, value: object) -> None:
    if value is not None and not (
        isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex)
    ):
        raise TypeError(
            f"{function}: {name} must be a floating-point dtype, such as torch.float32, "
            f"got {value!r}."
        )


def why_absent(device: torch.device | None, dtype: torch.dtype | None) -> str | None:
    """Say why this machine cannot compute there in that dtype, if it cannot."""
    if device is None or device.type == "cpu":
        return None
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if (
        accelerator is None
        or accelerator.type != device.type
        or (device.index or 0) >= torch.accelerator.device_count()
    ):
        return f"This machine has no {device} device."
    if device.type == "mps" and dtype is not None and dtype.to_real() == torch.float64:
        return "MPS has no float64."
    return None
