"""Linear operators, which act on each row alike."""

from typing import Any

import torch
from torch import Tensor

from nthgrad._catalogue.entries import spelled_out
from nthgrad._core.private import lowering, transforms
from nthgrad._implicit.calculus import is_continuous
from nthgrad._taylor.carried import found_in, replaced
from nthgrad._taylor.jet import Jet, Operand, jet_among, rank, total

# Each is linear in its tensors together, whatever their dtypes, and in a number called `value`.
ROW_BY_ROW = spelled_out("""
    neg deg2rad rad2deg complex _conj _conj_physical conj_physical _neg_view view_as_real
    view_as_complex where masked_fill cat stack block_diag diag_embed repeat flip roll rot90 tril
    triu slice_scatter select_scatter diagonal_scatter select_backward slice_backward gather take
    index _unsafe_index index_select scatter.src scatter.value scatter_add index_add index_copy
    index_fill index_put _unsafe_index_put sum mean cumsum trace _fft_r2c _fft_c2r _fft_c2c
    constant_pad_nd reflection_pad# replication_pad# pixel_shuffle pixel_unshuffle im2col
    avg_pool# _adaptive_avg_pool# upsample_nearest# upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d
""")
_CHOOSING = {"condition", "mask", "index", "indices"}  # The exceptions.
_MOST_SLICES = 64
_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias"}
_BY_VMAP = {"expand", "permute", "t", "transpose", "select", "slice", "diagonal", "unfold"}


def viewed(operator: Any, x: Jet, views: Any, *args: Any, **kwargs: Any) -> Any:
    """`views` are the results' layouts. None leaves a view to be read from its memory."""
    name = lowering.schema_of(operator).name
    if name in _RESHAPES or (name == "select" and x.shape[args[0]] == 1):
        return x.of(x.stack.reshape(x.rows, *views.shape))
    if name == "select" and x.shape[args[0]] <= _MOST_SLICES:
        axis = args[0] % x.ndim + 1
        if axis not in x.unbound:  # Each slice apart would fill a whole gradient.
            x.unbound[axis] = x.stack.unbind(axis)
        return x.of(x.unbound[axis][args[1]])
    if name in _BY_VMAP:
        return x.of(transforms.map_first_axis(lambda row: operator(row, *args, **kwargs), x.stack))
    if name in ("split", "unsafe_split", "split_with_sizes", "unbind"):
        return [*map(x.of, torch.func.vmap(lambda row: operator(row, *args, **kwargs))(x.stack))]
    return [None] * len(views) if isinstance(views, list) else None


def row_by_row(operator: Any, *args: Any, **kwargs: Any) -> Any:
    names = lowering.schema_of(operator).arguments
    named = dict(zip(names, args, strict=False)) | kwargs
    linear = [name for name in named if name not in _CHOOSING]
    operands = found_in([named[name] for name in linear], (Jet, Tensor))
    jet = jet_among(*operands)

    def on_rows(stacks: list[Tensor], named: dict[str, Any]) -> Tensor:
        def call(*rows: Tensor) -> Tensor:
            remaining = iter(rows)
            own = {n: replaced(named[n], (Jet, Tensor), lambda _: next(remaining)) for n in linear}
            given = named | own
            leading = [given.pop(name) for name in names[: len(args)]]
            result: Tensor = operator(*leading, **given)
            return result

        return transforms.map_first_axis(call, *stacks)

    stacks = [jet.stack_for(each) for each in operands]
    if isinstance(value := named.get("value"), (Jet, Tensor)) or not value:
        result = on_rows(stacks, named)
    else:
        rest = on_rows([stack[1:] for stack in stacks], named | {"value": 0})
        result = torch.cat([on_rows([stack[:1] for stack in stacks], named), rest])
    return jet.of(result) if is_continuous(result) else result[0]


def promoted(*operands: Any) -> list[Any]:
    """Convert to an elementwise result's dtype, which a stack's first axis would change."""
    if len({each.dtype for each in operands if isinstance(each, (Jet, Tensor))}) == 1 and not any(
        isinstance(each, complex) for each in operands
    ):
        return [*operands]
    a, b = (each.value if isinstance(each, Jet) else each for each in operands)
    dtype = torch.result_type(a, b)
    changed = replaced([*operands], Tensor, lambda tensor: tensor.to(dtype))
    return replaced(changed, Jet, lambda jet: jet.of(jet.stack.to(dtype)))  # type: ignore[no-any-return]


def add(_: Any, a: Operand, b: Operand, alpha: float = 1) -> Jet:
    a, b = promoted(a, b)
    return total(a, b, alpha)


def subtract(operator: Any, a: Operand, b: Operand, alpha: float = 1) -> Jet:
    return add(operator, a, b, -alpha)


def convert(operator: Any, x: Jet, **options: Any) -> Jet | Tensor:
    options.pop("memory_format", None)
    dtype, is_meta = options.get("dtype") or x.dtype, options.get("device") == torch.device("meta")
    if not (dtype.is_floating_point or dtype.is_complex) or is_meta > x.stack.is_meta:
        return operator(x.value, **options)  # type: ignore[no-any-return]
    return x.of(operator(x.stack, **options))


def copy(_: Any, target: Jet | Tensor, source: Jet | Tensor, *__: Any) -> Jet | Tensor:
    if isinstance(source, Tensor):
        return source.to(target.dtype).expand(target.shape).clone()
    stack = source.stack.reshape(source.rows, *source.shape[max(0, source.ndim - target.ndim) :])
    stack = source.of(stack).spread(rank(target)).expand(source.rows, *target.shape)
    return source.of(stack.to(target.stack if isinstance(target, Jet) else target))
