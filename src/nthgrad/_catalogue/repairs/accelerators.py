"""Operators that PyTorch picks only on a GPU, but for recurrent layers and attention."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nthgrad._catalogue import routing
from nthgrad._catalogue.repairs import norms
from nthgrad._catalogue.routing import OperatorCall
from nthgrad._core import fork
from nthgrad._core.private.dispatcher import Operator


def is_on_accelerator(x: Tensor, *_: object, **__: object) -> bool:
    return not x.is_cpu


def rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None) -> Any:
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    inverse = ((x * x).mean([*range(-len(shape), 0)], True) + eps).rsqrt()
    return x * inverse if weight is None else x * inverse * weight, inverse


def batch_norm_backward(x: Tensor, cotangent: Tensor, weight: Tensor, *rest: Any) -> Any:
    """That of cuDNN and MIOpen, which serves only training."""
    return norms.batch_norm_backward(cotangent, x, weight, *rest[:4], True, rest[4])


def native_dropout(call: OperatorCall) -> Any:
    """Its plain backward takes no tangents, and forgets the scale if `train` is None."""
    _, share, is_training = call.args
    if is_training is not None and not routing.has_tangents():
        return call.proceed()
    return _masked(call, 1 if is_training is False else 1 - share)


def fused_dropout(call: OperatorCall) -> Any:
    return _masked(call, call.args[1]) if routing.has_tangents() else call.proceed()


def _masked(call: OperatorCall, kept: float) -> Any:
    output, mask = call.values()
    result = dropout_backward(call.args[0], mask, 1 / kept if kept else 0)
    return fork.with_values_of(output, result), mask


def dropout_backward(cotangent: Tensor, mask: Tensor, scale: float) -> Tensor:
    return cotangent * mask * scale


def affine_grid(theta: Tensor, *size: int) -> Tensor:
    return F.affine_grid(theta, [*size], align_corners=True)


def max_pool2d(_: Operator, *args: Any) -> Any:
    """The kernel of MPS saves no indices, and has only a plain backward."""
    return torch.ops.aten.max_pool2d_with_indices(*args)[0]
