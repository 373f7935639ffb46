"""PyTorch's fused kernel for the value and the plain gradient, and the tiles for the rest."""

import functools
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from nthgrad._core import fork
from nthgrad._core.memory import laid_out
from nthgrad._core.private import dispatcher, layers, transforms
from nthgrad.attention._call import AttentionCall, in_tiles
from nthgrad.attention._dropout import Draw

# Their sources do not check for an undefined cotangent. cuDNN's then returns uninitialised memory.
_UNGUARDED = (
    "_scaled_dot_product_cudnn_attention_backward",
    "_scaled_dot_product_fused_attention_overrideable_backward",
)


def attend(call: AttentionCall) -> Tensor:
    query, is_forward = call.query, transforms.active() or transforms.tangents_flow()
    asked = call.with_tensors(*map(transforms.first_entry, call.tensors)) if is_forward else call
    if (choice := _choice(asked)) == SDPBackend.MATH:  # PyTorch would store the matrix.
        return in_tiles(call).contiguous()
    # In the plainest case on the CPU, `_rules` itself calls the fused kernels.
    is_plainest = call.mask is None and not call.is_grouped and query.element_size() > 2
    if query.is_cpu and not (is_forward or _moves(call)):
        return _pytorchs(choice, call)[0]
    if (query.is_cpu and (is_plainest or is_forward)) or layers.any_is_vmap() or needs_tiles(call):
        return _laid_out(in_tiles(call), query, choice)
    return with_every_order(functools.partial(_pytorchs, choice), call)[0]  # type: ignore[no-any-return]


def _choice(call: AttentionCall) -> SDPBackend:
    if call.query.ndim != 4:
        return SDPBackend.MATH
    return dispatcher.attention_kernel(*call[1:7], scale=call.scale, enable_gqa=call.is_grouped)


def _pytorchs(choice: SDPBackend, call: AttentionCall) -> tuple[Tensor]:
    # A mask may be read after the caller's `sdpa_kernel` block.
    is_changed = call.dropout and _choice(call) != choice
    with dispatcher.passing(), sdpa_kernel(choice) if is_changed else nullcontext():
        options = {"scale": call.scale, "enable_gqa": call.is_grouped}
        return (F.scaled_dot_product_attention(*call[1:7], **options),)  # type: ignore[arg-type]


def with_every_order(
    kernel: Callable[[AttentionCall], Any], call: AttentionCall, has_gradient: bool = True
) -> tuple[Any, ...]:
    """Return the results of a fused `kernel`. The first is attention, with every derivative."""
    if not _moves(call):
        return (*kernel(call),)
    is_plain = has_gradient and not (transforms.active() or transforms.tangents_flow())
    given = call if is_plain else call.with_tensors(*map(Tensor.detach, call.tensors))
    draw = Draw(lambda probe: kernel(probe)[0], given) if call.dropout else None
    blank = call.with_tensors(*[fork.BLANK] * 3)  # Only autograd may hold the tensors.

    def evaluate(tensors: Any, known: Any) -> Tensor:
        again = blank.with_tensors(*tensors)
        return draw.in_tiles(again, **known) if draw else in_tiles(again)

    output, *others = kernel(given)
    known = {"output": output.detach()} if draw else {}
    if not is_plain:
        return fork.with_values_of(output, evaluate(call.tensors, known)), *others
    if not call.query.is_cpu:
        dispatcher.skip_without_cotangent(_UNGUARDED)
    return fork.with_derivatives_of(evaluate, output, call.tensors, known), *others


def _moves(call: AttentionCall) -> bool:
    is_possible = transforms.derivatives_are_possible()
    return is_possible and (call.query.requires_grad or any(map(layers.moves, call.tensors)))


def needs_tiles(call: AttentionCall) -> bool:
    """Whether a fused kernel's plain gradient would be wrong, or its mask beyond reach.

    Its backward rebuilds the weights from each row's log-sum-exp, which it saves as one number.
    Where a mask shifts a whole row by −10⁹, nothing is left of the logarithm of the sum.
    """
    query, mask = call.query, call.mask
    has_shifts = mask is not None and mask.is_floating_point()
    if not (call.dropout or (has_shifts and _moves(call))):  # One seed must give one mask.
        return False
    if call.dropout == 1 or not dispatcher.has_values(query):  # Nor has it a random state.
        return True
    if mask is None or not has_shifts:
        return False
    # A shift within the range of `exp` costs no more digits than the scores themselves may.
    reach = -math.log(torch.finfo(torch.promote_types(query.dtype, torch.float32)).tiny)
    shifts = mask.detach().amax(-1).abs()
    return bool(((shifts > reach) & shifts.isfinite()).any())


def _laid_out(output: Tensor, query: Tensor, choice: SDPBackend) -> Tensor:
    """Give the layout of PyTorch's kernel, on which a caller's `view` may rely."""
    if choice == SDPBackend.EFFICIENT_ATTENTION:
        order = [0, 2, 1, 3]
    else:
        order = sorted(range(4), key=lambda axis: -query.stride()[axis])
        if output.stride() == query.stride() or order[3] != 3:
            return output
    return laid_out(output, order)
