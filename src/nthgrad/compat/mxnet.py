"""MXNet's `BilinearSampler`."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from nthgrad._core.arguments import check_choice, check_device, check_floating, check_shape
from nthgrad.sampling._sample.function import grid_gradient, grid_sample, grid_splat

__all__ = ["bilinear_sampler", "bilinear_sampler_backward"]


def bilinear_sampler(data: Tensor, grid: Tensor, cudnn_off: bool | None = None) -> Tensor:
    """Sample `data` `(N, C, H, W)` at `grid` `(N, 2, H_out, W_out)`, x first.

    ±1 are the centres of the outermost pixels, and taps outside are zero. Differentiable to
    any order. cuDNN is never used, so both values of `cudnn_off` give the same result.

    >>> data = torch.tensor([[[[0.0, 4.0]]]])
    >>> nthgrad.compat.mxnet.bilinear_sampler(data, torch.tensor([[[[0.5]], [[0.0]]]]))
    tensor([[[[3.]]]])
    """
    _check("bilinear_sampler", data, grid)
    return grid_sample(data, grid.permute(0, 2, 3, 1), align_corners=True)


def bilinear_sampler_backward(
    out_grad: Tensor,
    data: Tensor,
    grid: Tensor,
    data_grad: Tensor | None,
    grid_grad: Tensor | None,
    grad_req: str | Sequence[str] | Mapping[str, str] = "write",
) -> None:
    """Put `bilinear_sampler`'s gradients into the caller's buffers, outside autograd.

    Args:
        out_grad: The output's gradient, `(N, C, H_out, W_out)`.
        data_grad: A buffer like `data`; may be None if its request is "null".
        grid_grad: A buffer like `grid`; likewise.
        grad_req: "write", "add" or "null". One request serves both buffers; a pair, or a
            mapping from "data" and "grid", gives each its own.
    """
    function = "bilinear_sampler_backward"
    _check(function, data, grid)
    _check_like(function, "out_grad", out_grad, "data", data, (*data.shape[:2], *grid.shape[2:]))
    requests = _requests(function, grad_req)
    buffers = {}
    for name, like, buffer in (("data", data, data_grad), ("grid", grid, grid_grad)):
        if requests[name] != "null":
            buffers[name] = _check_like(function, f"{name}_grad", buffer, name, like, like.shape)
            _check_writable(function, f"{name}_grad", buffers[name])

    options = "bilinear", "zeros", True
    with torch.no_grad():
        points, gradients = grid.permute(0, 2, 3, 1), {}
        if "data" in buffers:
            gradients["data"] = grid_splat(out_grad, points, data.shape, *options)
        if "grid" in buffers:
            gradients["grid"] = grid_gradient(out_grad, data, points, options).permute(0, 3, 1, 2)
        for name, buffer in buffers.items():
            (buffer.add_ if requests[name] == "add" else buffer.copy_)(gradients[name])


def _check(function: str, data: Tensor, grid: Tensor) -> None:
    check_floating(function, "data", data)
    check_floating(function, "grid", grid)
    check_shape(function, "data", data, "NCHW")
    check_shape(function, "grid", grid, (data.shape[0], 2, "H_out", "W_out"))


def _check_like(
    function: str, name: str, value: Tensor | None, owner: str, like: Tensor, shape: Sequence[int]
) -> Tensor:
    tensor = check_floating(function, name, value)
    check_device(function, name, tensor, owner, like)
    check_shape(function, name, tensor, shape)
    if tensor.dtype != like.dtype:
        raise TypeError(
            f"{function}: {name} must have the dtype of {owner}, {like.dtype}, got {tensor.dtype}."
        )
    return tensor


def _check_writable(function: str, name: str, buffer: Tensor) -> None:
    axes = zip(buffer.shape, buffer.stride(), strict=True)
    if buffer.numel() and any(length > 1 and stride == 0 for length, stride in axes):
        raise ValueError(
            f"{function}: {name} must have memory for each element, "
            f"got an expanded tensor with strides {buffer.stride()}."
        )


def _requests(function: str, grad_req: str | Sequence[str] | Mapping[str, str]) -> dict[str, str]:
    names = ("data", "grid")
    if isinstance(grad_req, Mapping):
        for name in grad_req:
            check_choice(function, "each key of grad_req", name, names)
        requests = [grad_req.get(name, "null") for name in names]
    elif isinstance(grad_req, str) or not isinstance(grad_req, Sequence) or len(grad_req) != 2:
        requests = [grad_req] * 2  # type: ignore[list-item]
    else:
        requests = list(grad_req)
    for request in requests:
        check_choice(function, "grad_req", request, ("write", "add", "null"))
    return dict(zip(names, requests, strict=True))
