"""Attention's fused kernels, called by name, as in a graph from `make_fx`."""

from typing import Any

from nthgrad._catalogue import routing
from nthgrad._catalogue.refusals import refuse
from nthgrad._catalogue.routing import OperatorCall, is_dense
from nthgrad._core.private import dispatcher, layers, observing
from nthgrad.attention import _fused
from nthgrad.attention._call import AttentionCall

KERNELS = (
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_fused_attention_overrideable",
)


def fused_kernel(call: OperatorCall) -> Any:
    name, (query, key, value) = observing.base_name(call.operator), call.args[:3]
    named = observing.arguments_by_name(call.operator, call.args, call.kwargs)
    mask_name = "attn_mask" if "attn_mask" in named else "attn_bias"
    dropout, is_causal = named.get("dropout_p", 0.0), named.get("is_causal", False)
    if not all(map(is_dense, call.tensors)) or (dropout and layers.any_is_vmap()):
        return refuse(call)
    if (
        query.ndim != 4
        or dispatcher.is_symbolic(query)
        or not all(tensor.numel() for tensor in call.tensors)
    ):
        return call.proceed()
    # This kernel's diagonal ends in the last corner, and that of the others starts in the first.
    if is_causal and name.endswith("flash_attention") and query.shape[2] != key.shape[2]:
        return refuse(call)
    others = {word: each for word, each in named.items() if word not in ("query", "key", "value")}
    mask, scale = others.get(mask_name), named.get("scale")
    others |= {} if mask is None else {mask_name: None}  # Only autograd may hold the tensors.
    operator = call.operator

    def kernel(given: AttentionCall) -> Any:
        with dispatcher.passing():
            masks = {} if given.mask is None else {mask_name: given.mask}
            return operator(given.query, given.key, given.value, **others | masks)

    given = AttentionCall(
        (*query.shape[:2],), query, key, value, mask, dropout, is_causal, scale, True
    )
    with dispatcher.passing():
        is_plain = not routing.may_run_forward() and not _fused.needs_tiles(given)
        return _fused.with_every_order(kernel, given, is_plain)
