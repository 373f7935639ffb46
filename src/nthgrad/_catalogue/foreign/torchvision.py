"""torchvision's operators on regions of interest. Their backwards give the boxes no gradient.

Three of them are linear in the image, so the kernel and its backward are all their derivatives.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nthgrad._catalogue.foreign import choices
from nthgrad._core.private import internals, layers, transforms

Map = Callable[[Tensor, Tensor], Tensor]  # Of a tensor in which it is linear, and the boxes.


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(map: Map, adjoint: Map, x: Tensor, boxes: Tensor) -> Tensor:
        return map(x, boxes)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.map, ctx.adjoint, _, boxes = inputs
        ctx.save_for_backward(boxes)
        ctx.save_for_forward(boxes)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        gradient = transforms.apply(_Linear, ctx.adjoint, ctx.map, cotangent, *ctx.saved_tensors)
        return None, None, gradient, None

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, tangent: Tensor, ___: Any) -> Tensor:
        with internals.nested_forward_mode():
            boxes = ctx.saved_tensors[0].detach()
            result: Tensor = transforms.apply(_Linear, ctx.map, ctx.adjoint, tangent, boxes)
        return result

    @staticmethod
    def vmap(info: Any, axes: Any, map: Map, adjoint: Map, *tensors: Tensor) -> tuple[Tensor, int]:
        def entry(index: int) -> list[Tensor]:
            pairs = zip(tensors, axes[2:], strict=True)
            return [t if axis is None else t.select(axis, index) for t, axis in pairs]

        entries = (entry(index) for index in range(info.batch_size))
        return torch.stack([transforms.apply(_Linear, map, adjoint, *e) for e in entries]), 0


def _linear(
    kernel: Callable[..., Any], image: Tensor, boxes: Tensor, *options: Any, unread: int = 0
) -> Tensor:
    """The kernel never reads the last `unread` rows and columns."""
    dtype, device = image.dtype, image.device
    shape = *image.shape[:2], *(length - unread for length in image.shape[2:])

    def pool(image: Tensor, boxes: Tensor) -> Tensor:
        with choices.suspended():
            results = kernel(image, boxes, *options)
        pooled: Tensor = results if isinstance(results, Tensor) else results[0]
        return pooled

    def spread(cotangent: Tensor, boxes: Tensor) -> Tensor:
        with torch.enable_grad(), layers.without_saving_hooks():
            image = torch.zeros(shape, dtype=dtype, device=device, requires_grad=True)
            pooled = pool(image, boxes.to(dtype))
        (gradient,) = torch.autograd.grad(pooled, image, cotangent.to(pooled.dtype))
        return F.pad(gradient, (0, unread, 0, unread)) if unread else gradient

    result: Tensor = transforms.apply(_Linear, pool, spread, image, boxes.detach())
    return result


def _indices(kernel: Callable[..., Any], image: Tensor, boxes: Tensor, *options: Any) -> Tensor:
    with torch.no_grad(), transforms.without_tangents():
        indices: Tensor = kernel(image.detach(), boxes.detach(), *options)[1]
    return indices


def _position_sensitive(kernel: Callable[..., Any], *args: Any) -> tuple[Tensor, Tensor]:
    return _linear(kernel, *args), _indices(kernel, *args)


def _position_sensitive_mean(
    kernel: Callable[..., Any], image: Tensor, *others: Any
) -> tuple[Tensor, Tensor]:
    """This kernel cuts its bins one pixel short of the image's far edges, and its backward does
    not. On an image without those pixels, the backward cuts them in the same place.
    """
    with layers.outside(), choices.suspended():
        corner = torch.tensor([[[[0.0, 0.0], [0.0, 1.0]]]], device=image.device)
        box = torch.tensor([[0.0, 0.0, 0.0, 4.0, 4.0]], device=image.device)
        is_short = not kernel(corner, box, 1.0, 1, 1)[0].any()
    return _linear(kernel, image, *others, unread=int(is_short)), _indices(kernel, image, *others)


def _largest(
    kernel: Callable[..., Any], image: Tensor, boxes: Tensor, *options: Any
) -> tuple[Tensor, Tensor]:
    """The kernel also returns where in its plane each maximum lies, or −1 for an empty bin."""
    places = _indices(kernel, image, boxes, *options)
    entries = boxes[:, 0].long()[:, None, None, None]
    channels = torch.arange(image.shape[1], device=image.device)[:, None, None]
    pooled = image.flatten(2)[entries, channels, places.clamp(min=0).long()]
    return pooled.where(places >= 0, 0), places


RULES: dict[str, Callable[..., Any]] = {
    "torchvision::roi_align": _linear,
    "torchvision::ps_roi_align": _position_sensitive,
    "torchvision::ps_roi_pool": _position_sensitive_mean,
    "torchvision::roi_pool": _largest,
}
