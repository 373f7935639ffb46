"""Showing that the rows of x are separate points.

All rows move at once, so a result is right only if none depends on another. Most functions show
that by their operators alone. Element e of a tensor, counted in order, then belongs to point
(e // run) % count, and only the length of a *run* has to be followed. Where that is lost, the
function's gradients decide.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._catalogue.entries import spelled_out
from nthgrad._core.arrays import require
from nthgrad._core.private.lowering import Geometry
from nthgrad.sampling._sample.form import sample

Shape = tuple[int, ...]

INTERACTION = "the rows of x must be separate points"
NO_POINT = 0  # In the place of a run, for a tensor that depends on none. None is for a lost run.
_SCALES = 1, -1, 2, -2, 4, -4, 8, -8  # Multiplying by these rounds nothing.
_ELEMENTWISE = {*spelled_out("clone _to_copy copy where masked_fill fill zero tril triu complex")}
_ELEMENTWISE |= {*spelled_out("log_sigmoid_forward _prelu_kernel")}
_ELEMENTWISE |= {"gelu", "hardswish", "polar", "_conj", "nthgrad::elliptic"}
_ALONG_DIM = {
    *spelled_out(
        """sum mean cumsum cumprod prod var var_mean amax amin max min sort topk median kthvalue
        logcumsumexp cat flip roll gather index_select index_add index_copy index_fill scatter
        scatter_add slice_scatter _softmax _safe_softmax linalg_cross _fft_r2c _fft_c2r _fft_c2c"""
    )
}
_KEEPS_FIRST = {
    *spelled_out(
        """convolution avg_pool# _adaptive_avg_pool# max_pool#_with_indices adaptive_max_pool#
        reflection_pad# replication_pad# upsample_nearest# upsample_linear1d upsample_bilinear2d
        upsample_trilinear3d upsample_bicubic2d im2col"""
    )
}
_ON_MATRICES = {"linalg_slogdet", "linalg_det", "linalg_inv", "linalg_cholesky_ex", "_linalg_eigh"}


def joined(runs: set[int | None]) -> int | None:
    first, *others = runs - {NO_POINT} or {NO_POINT}
    return None if others else first


def _steps(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


@functools.lru_cache(maxsize=4096)
def in_view(run: int, count: int, geometry: Geometry) -> int | None:
    """Return a view's run, from the run in its memory."""
    (shape, strides, offset), period = geometry, run * count
    pieces, reach = [], offset % period  # How far the other axes move within one run.
    for length, stride, step in zip(shape, strides, _steps(shape), strict=True):
        for bound in run, period, 0:  # An axis that crosses a bound is cut there.
            is_cut = 0 < stride < bound < stride * length
            if is_cut and (bound % stride or stride * length % bound):
                return None
            own = bound // stride if is_cut else 1 if bound else length
            if own > 1 and stride % period:
                if stride < run:
                    reach += (own - 1) * stride
                else:
                    pieces.append((stride, own, step))
            length, stride, step = length // own, stride * own, step * own
    pieces.sort()
    if reach >= run or not pieces:
        return None
    covered, first = run, pieces[0][2]
    for stride, length, step in pieces:
        if stride != covered or step * run != first * stride:
            return None
        covered *= length
    return first if covered == period else None


def in_memory(run: int, count: int, geometry: Geometry) -> int | None:
    """The inverse of `in_view`."""
    shape, strides, _ = geometry
    for length, stride, step in zip(shape, strides, _steps(shape), strict=True):
        if step <= run < step * length and (guess := stride * run // step):
            return guess if in_view(guess, count, geometry) == run else None
    return None


@functools.lru_cache(maxsize=4096)
def _carried_over(
    run: int, count: int, shape: Shape, result: Shape, mixed: Shape, is_left: bool
) -> int | None:
    """The axes that are not `mixed` keep their places, counted from the left or the right."""
    steps, rank = _steps(shape), len(shape)
    axes = [a for a in range(rank) if steps[a] < run * count and steps[a] * shape[a] > run]
    if not axes or any(axes[0] <= axis % rank <= axes[-1] for axis in mixed):
        return None
    first, last = axes[0], axes[-1]
    if run % steps[last] or steps[first] * shape[first] % (run * count):
        return None
    shift = 0 if is_left else len(result) - rank
    if is_left and rank != len(result) and any(axis % rank < first for axis in mixed):
        if any(axis % rank > last for axis in mixed):
            return None
        shift = len(result) - rank
    if first + shift < 0 or result[first + shift : last + shift + 1] != shape[first : last + 1]:
        return None
    return run // steps[last] * math.prod(result[last + shift + 1 :])


def after(
    name: str,
    is_pointwise: bool,
    named: dict[str, Any],
    argument: str,
    run: int,
    count: int,
    shape: Shape,
    result: Shape,
) -> int | None:
    """Return the run of an operator's result, going by one argument that has this shape."""

    def keep(mixed: Iterable[int], is_left: bool) -> int | None:
        return _carried_over(run, count, shape, result, (*mixed,), is_left)

    rank = len(shape)
    if is_pointwise or name in _ELEMENTWISE or (name, argument) == ("addmm", "self"):
        return keep((), False)
    if name in _ALONG_DIM:
        axes = named.get("dim", named.get("dims"))
        axes = [axes] if isinstance(axes, int) else axes
        return keep(axes, True) if axes else None
    if name == "stack":
        at = named["dim"] % len(result)
        return _carried_over(run, count, (*shape[:at], 1, *shape[at:]), result, (at,), True)
    if name in ("matmul", "mm", "bmm", "mv", "addmm"):
        if argument in ("self", "mat1"):
            return keep([-1], len(result) < rank)
        return keep([-2], False) if min(rank, named.get("mat1", named["self"]).ndim) > 1 else None
    if (name, argument) in (("linear", "input"), ("view_as_complex", "self")):
        return keep([-1], True)
    if name == "view_as_real":
        return keep((), True)
    if name == "layer_norm" and argument == "input":
        return keep(range(-len(named["normalized_shape"]), 0), True)
    if name == "constant_pad_nd":
        return keep(range(-len(named["pad"]) // 2, 0), True)
    if name in _KEEPS_FIRST and argument in ("self", "input"):
        return keep(range(1, rank), True)
    if name in _ON_MATRICES:
        return keep([-2, -1], True)
    if name == "linalg_solve" and len(result) == rank > 2 and named["B"].ndim == named["A"].ndim:
        return keep([-2, -1], True)
    if name == "nthgrad::sample":
        return _sampled(named, run, count, shape, result)
    if name == "index":
        return _indexed(keep, named["indices"])
    return None


def _sampled(named: dict[str, Any], run: int, count: int, grid: Shape, result: Shape) -> int | None:
    call, operands = sample.unpacked(named["operands"], named["header"], named["sizes"])
    moving = [name for name, operand in operands.items() if not isinstance(operand, Tensor)]
    if (call.form.source, call.wanted, moving) != ("grid", ("value",), ["position"]):
        return None
    if run % math.prod(grid[1:]):
        return (
            _carried_over(run, count, grid, (*result, grid[-1]), (0, -1), False) and run // grid[-1]
        )
    return run // grid[-1] * result[1]


def _indexed(keep: Callable[..., int | None], indices: Sequence[Tensor | None]) -> int | None:
    given = [axis for axis, index in enumerate(indices) if index is not None]
    is_mask = any(index is not None and index.dtype == torch.bool for index in indices)
    return None if is_mask or given[-1] - given[0] >= len(given) else keep(given, True)


def patternless(like: Tensor) -> Tensor:
    """Return numbers between 1 and 2. Unlike a random draw, they can be traced."""
    found = torch.arange(like.numel(), dtype=torch.float64, device="cpu").pow(1.5).sin()
    return (1.5 + found / 2).view(like.shape).to(like.device, like.dtype)


def require_separate(caller: str, y: Tensor, x: Tensor, pull: Callable[[Tensor], Tensor]) -> None:
    """Raise unless scaling one row's cotangent scales that row's gradient, and no other's.

    Any two rows get different scales in some round. `pull` gives x's gradient from y's.
    """
    batch, count = x.shape[:-1], int(x.shape[:-1].numel())
    cotangent = patternless(y)
    gradient = pull(cotangent).detach().nan_to_num(0, 0, 0)
    precision = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    # Rounding may come from any row, but one large row must not hide what the others lose.
    sizes = gradient.abs().amax(-1, True)
    allowed = math.sqrt(precision) * sizes.maximum(sizes.flatten().sort()[0][count // 2])
    allowed = allowed + precision * sizes.max()
    places = torch.arange(count, device=x.device).view(batch)
    message = (
        f"{caller}: {INTERACTION}, got a function in which one "
        "row's result depends on another row. Batch norm does that in training: call "
        "eval(). If the rows are parts of one point, flatten them into the last axis."
    )
    for digit in range(math.ceil(math.log(count, len(_SCALES)))):
        scales = torch.tensor(_SCALES, device=x.device)[
            places // len(_SCALES) ** digit % len(_SCALES)
        ]
        found = pull(cotangent * scales.view(*batch, *[1] * (y.ndim - len(batch)))).detach()
        leak = (found / scales[..., None] - gradient).nan_to_num(0, 0, 0).abs()
        require(~(leak > allowed), message)
