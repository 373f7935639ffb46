"""StyleGAN's operators from their definitions, in PyTorch's own differentiable operators."""

import torch
import torch.nn.functional as F


def _elu(x, alpha=1):
    """At 0 every derivative is the left one. PyTorch's own changes sides at order 2."""
    return x.where(x > 0, alpha * x.masked_fill(x > 0, 0).expm1())


ACTIVATIONS = {
    "linear": (lambda x: x * 1, 1),
    "relu": (F.relu, 2**0.5),
    "lrelu": (lambda x: F.leaky_relu(x, 0.2), 2**0.5),
    "tanh": (torch.tanh, 1),
    "sigmoid": (torch.sigmoid, 1),
    "elu": (_elu, 1),
    "selu": (lambda x: 1.0507009873554805 * _elu(x, 1.6732632423543772), 1),
    "softplus": (lambda x: F.softplus(x, threshold=50), 1),
    "swish": (lambda x: x * torch.sigmoid(x), 2**0.5),
}


def upfirdn2d(image, filter, up=(1, 1), down=(1, 1), padding=(0,) * 4, flip_filter=False, gain=1):
    """Takes each option in its longest form."""
    batch, channels, height, width = image.shape
    filter = filter.outer(filter) if filter.ndim == 1 else filter
    spread = F.pad(image[:, :, :, None, :, None], (0, up[0] - 1, 0, 0, 0, up[1] - 1))
    planes = spread.reshape(batch * channels, 1, height * up[1], width * up[0])
    planes = F.pad(F.pad(planes, [max(p, 0) for p in padding]), [min(p, 0) for p in padding])
    weight = (filter if flip_filter else filter.flip(0, 1))[None, None] * gain
    return F.conv2d(planes, weight, stride=down[::-1]).unflatten(0, (batch, channels))[:, :, 0]


def bias_act(x, bias=None, dim=1, act="linear", gain=None, clamp=None):
    function, default_gain = ACTIVATIONS[act]
    if bias is not None:
        x = (x.movedim(dim, -1) + bias).movedim(-1, dim)
    y = function(x) * (default_gain if gain is None else gain)
    return y if clamp is None else y.clamp(-clamp, clamp)
