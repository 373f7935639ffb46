"""`flex_attention` in ordinary operators. As PyTorch's does uncompiled, it stores the scores."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nthgrad._core.private import dispatcher, internals


def handle(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    bound = inspect.signature(original).bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    query, key, value, mask = (given[name] for name in ("query", "key", "value", "block_mask"))
    if not _fit(query, key, value, mask, given["enable_gqa"]) or dispatcher.is_symbolic(query):
        return original(*args, **kwargs)  # It words the error.
    if internals.autocast_is_on(query) and query.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    with dispatcher.without_autocast():
        key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
        scores = _scores(query, key, given["scale"], given["score_mod"], mask)
        largest = scores.detach().amax(-1, True)
        is_blind = largest == -math.inf  # Such a row gives zeros.
        weights = (scores - largest.masked_fill(is_blind, 0)).exp()
        total = weights.sum(-1, True).masked_fill(is_blind, 1)
        output = (weights / total).to(query.dtype) @ value
        logsumexp = (total.log() + largest)[..., 0]
    if request := given["return_aux"]:
        from torch.nn.attention.flex_attention import AuxOutput  # The caller has imported it.

        maxima = scores.amax(-1) if request.max_scores else None
        return output, AuxOutput(logsumexp if request.lse else None, maxima)
    return (output, logsumexp) if given["return_lse"] else output


def _fit(query: Any, key: Any, value: Any, mask: Any, is_grouped: bool) -> bool:
    tensors = query, key, value
    if not all(isinstance(t, Tensor) and not t.is_nested and t.ndim == 4 for t in tensors):
        return False
    heads, lengths = key.shape[1], (query.shape[2], key.shape[2])
    return bool(
        all(t.dtype == query.dtype and t.device == query.device for t in tensors)
        and (query.shape[1] % heads == 0 if is_grouped else query.shape[1] == heads)
        and len(key) in (1, len(query))
        and (key.shape[:3], key.shape[3]) == (value.shape[:3], query.shape[3])
        and (mask is None or (*mask.shape[-2:],) == lengths)
    )


def _scores(query: Tensor, key: Tensor, scale: float | None, modify: Any, mask: Any) -> Tensor:
    real = torch.promote_types(query.dtype, torch.float32)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = query.to(real) @ key.to(real).mT * scale

    def one(score: Tensor, *place: Tensor) -> Tensor:
        score = modify(score, *place).to(real) if modify else score
        return torch.where(mask.mask_mod(*place), score, -math.inf) if mask is not None else score

    for axis in reversed(range(4)):
        one = torch.func.vmap(one, (0, *(0 if other == axis else None for other in range(4))))
    with _IndexingByTensors():
        return one(scores, *(torch.arange(n, device=scores.device) for n in scores.shape))


class _IndexingByTensors(TorchFunctionMode):
    """`table[head]` would read `head` as a Python number, which `vmap` cannot do."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if indices and all(isinstance(index, Tensor) for index in indices):
                return torch.ops.aten.index(args[0], indices)
        return func(*args, **kwargs or {})
