"""Where each of PyTorch's piecewise operations passes from one piece to the next.

`relu(z)` changes its formula where z crosses 0, and `floor(z)` wherever z crosses an integer.
Here z is the *operand*, those numbers are its *levels*, and the pieces are numbered *regions*.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

Call = Mapping[str, Any]  # An operation's arguments, by name.
JUMP, KINK = 0, 1  # How many derivatives of the result exist without the term of a switch.
_MOST_RIVALS = 32  # A maximum or a sort is followed among so many numbers.


class Switch(NamedTuple):
    """Three tensors of one shape, for the elements of one operation."""

    operand: Tensor
    region: Tensor  # The number of each element's piece, which rises with the operand.
    level: Tensor  # The nearest value at which the piece changes.
    # Turns a new operand, and the mask of its changed elements, into the operation's argument.
    restore: Callable[[Tensor, Tensor], Tensor] = lambda operand, _: operand
    periods: Tensor | None = None  # The operand over the levels' spacing, if that is even.

    @property
    def gap(self) -> Tensor:
        return self.operand - self.level


class Rule(NamedTuple):
    parameters: Sequence[str]  # The operand is the one named "input".
    switch: Callable[[Call], Switch | None]
    smoothness: int = JUMP
    # For an operation that is usually smooth: whether its constant arguments make it piecewise.
    applies: Callable[[Sequence[Any]], bool] = lambda _: True
    is_partial: bool = False  # Whether it has switches that `switch` does not return.
    # What stands in for an operation that climbs its jump by a ramp too short for any step.
    sharpened: Callable[[Tensor], Tensor] | None = None

    @property
    def has_one_level(self) -> bool:
        return self.switch in (_zero, _other)


def _as_real_tensors(*values: Any) -> Sequence[Tensor]:
    """Broadcast tensors and numbers in the dtype of an operation on them, if that is real."""
    first = next(value for value in values if isinstance(value, Tensor))
    dtypes = (torch.result_type(values[0], other) for other in values[1:])
    dtype = functools.reduce(torch.promote_types, dtypes)
    if not dtype.is_floating_point or first.layout != torch.strided:
        return ()
    return torch.broadcast_tensors(  # type: ignore[no-any-return]
        *(
            value.to(first.device, dtype)
            if isinstance(value, Tensor)
            else torch.full((), value, dtype=dtype, device=first.device)
            for value in values
        )
    )


def _nearer(operand: Tensor, one: Tensor, other: Tensor) -> Tensor:
    return torch.where((operand - other).abs() < (operand - one).abs(), other, one)


def _at(levels: Callable[[Call], Sequence[Any]]) -> Callable[[Call], Switch | None]:
    """For an operation with a few levels, of which some may be None."""

    def switch(call: Call) -> Switch | None:
        given = [level for level in levels(call) if level is not None]
        if not given or not (tensors := _as_real_tensors(call["input"], *given)):
            return None
        operand, *others = tensors
        region = functools.reduce(torch.add, [(operand > level).long() for level in others])
        return Switch(
            operand, region, functools.reduce(functools.partial(_nearer, operand), others)
        )

    return switch


def _every(step: Callable[[Call], Any], offset: float = 0) -> Callable[[Call], Switch | None]:
    """For an operation with a level at each (n − offset) · step."""

    def switch(call: Call) -> Switch | None:
        if not (tensors := _as_real_tensors(call["input"], step(call))):
            return None
        operand, width = tensors[0], tensors[1].abs()
        count = (operand / width).detach() + offset
        nearest = count.round()
        level = (nearest - offset) * width
        return Switch(operand, nearest + (operand > level), level, periods=count)

    return switch


def _among_knots(call: Call) -> Switch | None:
    knots, operand = call.get("sorted_sequence", call.get("boundaries")), call["input"]
    if not isinstance(operand, Tensor) or call.get("sorter") is not None or not knots.numel():
        return None
    if not (dtype := torch.promote_types(knots.dtype, operand.dtype)).is_floating_point:
        return None
    knots, operand = knots.to(dtype).contiguous(), operand.to(dtype)
    rows = operand.reshape(*knots.shape[:-1], -1).contiguous()
    region = torch.searchsorted(knots, rows)
    around = (knots.gather(-1, i.clamp(0, knots.shape[-1] - 1)) for i in (region - 1, region))
    return Switch(operand, region.view_as(operand), _nearer(rows, *around).view_as(operand))


def _among_rivals(call: Call, default_axis: int | None = None) -> Switch | None:
    """For a maximum or a sort, which may change wherever two of its numbers cross."""
    values, axis = call["input"], call.get("dim", default_axis)
    if isinstance(rival := call.get("other", axis), Tensor):
        return _at(lambda _: [rival])(call)
    if isinstance(axis, (tuple, list)):
        axis = axis[0] if len(axis) == 1 else None
    moved = (
        values.movedim(axis, -1) if isinstance(axis, int) and values.ndim else values.reshape(-1)
    )
    if not (values.is_floating_point() and 1 < (count := moved.shape[-1]) <= _MOST_RIVALS):
        return None
    first, second = torch.triu_indices(count, count, 1, device=values.device)
    switch = _between(moved, first, second)

    def restore(operand: Tensor, changed: Tensor) -> Tensor:
        new = switch.restore(operand, changed)
        return new.movedim(-1, axis) if isinstance(axis, int) else new.view_as(values)

    return switch._replace(restore=restore)


def _in_windows(axes: int, call: Call) -> Switch | None:
    """For max pooling, whose rivals share a window. A window more does no harm."""
    values = call["input"]
    lengths, kernel = values.shape[-axes:], call["kernel_size"]
    options = kernel, call.get("stride") or kernel, call.get("padding", 0), call.get("dilation", 1)
    places = np.arange(lengths.numel()).reshape(lengths)
    for axis, (size, stride, padding, gap) in enumerate(
        np.array([np.broadcast_to(each, axes) for each in options]).T
    ):
        taps = np.arange(-padding, lengths[axis], stride)[:, None] + gap * np.arange(size)
        places = places.take(taps.clip(0, lengths[axis] - 1), 2 * axis)
    windows = places.transpose(*range(0, 2 * axes, 2), *range(1, 2 * axes, 2))
    windows = windows.reshape(-1, math.prod(places.shape[1::2]))
    if not (values.is_floating_point() and windows.shape[1] <= _MOST_RIVALS):
        return None
    first, second = (windows[:, side].ravel() for side in np.triu_indices(windows.shape[1], 1))
    pairs = np.unique(np.sort([first, second], 0)[:, first != second], axis=1)
    switch = _between(values.flatten(-axes), *torch.from_numpy(pairs).to(values.device))
    return switch._replace(restore=lambda *given: switch.restore(*given).view_as(values))


def _between(values: Tensor, first: Tensor, second: Tensor) -> Switch:
    """For pairs of places along the last axis."""

    def restore(operand: Tensor, changed: Tensor) -> Tensor:
        def total(parts: Tensor) -> Tensor:
            return parts.new_zeros(values.shape).index_add(-1, first, parts)

        votes = total(changed.to(values.dtype))
        mean = total(torch.where(changed, operand, 0)) / votes.clamp(min=1)
        return torch.where(votes > 0, mean, values)

    operand, level = values.index_select(-1, first), values.index_select(-1, second)
    return Switch(operand, operand > level, level, restore)


_zero = _at(lambda _: [0])
_other = _at(lambda call: [call["other"]])
_integers = _every(lambda _: 1)
_multiples = _every(lambda call: call["other"])
_along_last = functools.partial(_among_rivals, default_axis=-1)


def _of_norm(call: Call) -> Switch | None:
    """Other norms have a kink only where all their elements vanish at once."""
    return (
        _zero(call) if call.get("p", call.get("ord")) == 1 or call["input"].numel() == 1 else None
    )


def _of_direction(call: Call) -> Switch | None:
    """A vector of one element, divided by its length, is its sign."""
    values, axis = call["input"], call.get("dim", 1)
    is_sign = isinstance(axis, int) and (not values.ndim or values.shape[axis] == 1)
    return _zero(call) if is_sign and call.get("eps", 1e-12) <= 1e-12 else None


def _both_sides(name: str, default: float) -> Callable[[Call], Switch | None]:
    return _at(lambda c: [c.get("target", 0) + sign * c.get(name, default) for sign in (-1, 1)])


def _rounds(constants: Sequence[Any]) -> bool:
    return any(isinstance(c, str) and c in ("floor", "trunc") for c in constants)


def _makes_integers(constants: Sequence[Any]) -> bool:
    kinds = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
    return any(isinstance(c, torch.dtype) and c in kinds for c in constants)


_ONE, _TWO, _ALONG = ("input",), ("input", "other"), ("input", "dim")
_POOL = "input", "kernel_size", "stride", "padding", "dilation"
_FAMILIES = {
    "lt le gt ge less less_equal greater greater_equal": Rule(_TWO, _other),
    "maximum minimum fmax fmin": Rule(_TWO, _other, KINK),
    "sign sgn signbit heaviside atan2 arctan2": Rule(_ONE, _zero),
    "normalize": Rule(
        ("input", "p", "dim", "eps"), _of_direction, is_partial=True, sharpened=torch.sign
    ),
    "copysign": Rule(
        ("size", "input"), lambda c: _zero(c) if torch.is_tensor(c["input"]) else None
    ),
    "abs absolute relu leaky_relu prelu elu celu selu softsign": Rule(_ONE, _zero, KINK),
    "norm vector_norm linalg_norm linalg_vector_norm": Rule(
        ("input", "p"), _of_norm, KINK, is_partial=True
    ),
    "clamp clip clamp_min": Rule(
        ("input", "min", "max"), _at(lambda c: [c.get("min"), c.get("max")]), KINK
    ),
    "clamp_max": Rule(("input", "max"), _at(lambda c: [c["max"]]), KINK),
    "hardtanh": Rule(
        ("input", "min_val", "max_val"),
        _at(lambda c: [c.get("min_val", -1), c.get("max_val", 1)]),
        KINK,
    ),
    "relu6": Rule(_ONE, _at(lambda _: [0, 6]), KINK),
    "hardswish hardsigmoid": Rule(_ONE, _at(lambda _: [-3, 3]), KINK),
    "threshold": Rule(("input", "threshold"), _at(lambda c: [c["threshold"]])),
    "hardshrink softshrink": Rule(("input", "lambd"), _both_sides("lambd", 0.5)),
    "l1_loss": Rule(("input", "other"), _other, KINK),
    "smooth_l1_loss": Rule(("input", "target"), _both_sides("beta", 1), KINK),
    "huber_loss": Rule(("input", "target"), _both_sides("delta", 1), KINK),
    "margin_ranking_loss": Rule(
        ("input", "input2", "target", "margin"),
        _at(lambda c: [c["input2"] + c.get("margin", 0) / c["target"]]),
        KINK,
        is_partial=True,  # Its first argument may come under another name.
    ),
    "floor ceil trunc fix frac int long short": Rule(_ONE, _integers),
    "to type type_as": Rule(_ONE, _integers, applies=_makes_integers),
    "round": Rule(_ONE, _every(lambda c: 10.0 ** -c.get("decimals", 0), 0.5)),
    "remainder mod fmod floor_divide floordiv": Rule(_TWO, _multiples),
    "rmod rfloordiv": Rule(("other", "input"), _multiples),
    "div divide": Rule(_TWO, _multiples, applies=_rounds),
    "searchsorted": Rule(("sorted_sequence", "input"), _among_knots),
    "bucketize": Rule(("input", "boundaries"), _among_knots),
    "max min argmax argmin cummax cummin median": Rule(_ALONG, _among_rivals, is_partial=True),
    "amax amin aminmax": Rule(_ALONG, _among_rivals, KINK, is_partial=True),
    "sort argsort": Rule(_ALONG, _along_last, is_partial=True),
    "topk kthvalue": Rule(("input", "k", "dim"), _along_last, is_partial=True),
}
_RULES = {name: rule for names, rule in _FAMILIES.items() for name in names.split()}
_RULES |= {
    f"max_pool{axes}d": Rule(_POOL, functools.partial(_in_windows, axes), KINK, is_partial=True)
    for axes in (1, 2, 3)
}
_RULES |= {"imod": _RULES["mod"], "ifloordiv": _RULES["floordiv"]}


def rule_for(operation: str, constants: Sequence[Any]) -> Rule | None:
    """Return the rule of a piecewise operation. `relu_` and `__lt__` go by `relu` and `lt`."""
    rule = _RULES.get(operation.strip("_"))
    return rule if rule and rule.applies(constants) else None


def is_followed(operation: str, constants: Sequence[Any]) -> bool:
    """Whether a rule shows every place where this operation is not smooth."""
    rule = rule_for(operation, constants)
    return bool(rule and not rule.is_partial)
