"""CUDA's own normalisations, dropout, softmax and CTC loss."""

import torch
from torch.backends import cudnn

from tests.gpu.standin.kernels import aten, gradients, kernel, on_host


def _rms_norm(x, shape, weight, eps):
    """cuda/layer_norm_kernel.cu: the sums, and the saved 1 / RMS, are at least float32."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean_square = wide.square().mean([*range(-len(shape), 0)], keepdim=True)
    inverse = (mean_square + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (wide * inverse * (1 if weight is None else weight)).to(x.dtype), inverse


kernel("_fused_rms_norm")(on_host(_rms_norm))


@kernel("_fused_rms_norm_backward")
@on_host
def _rms_norm_backward(cotangent, x, shape, inverse, weight, wanted):
    unit, seed = x * inverse, cotangent * (1 if weight is None else weight)
    along = (seed * unit).mean([*range(-len(shape), 0)], keepdim=True)
    of_weight = None if weight is None else (cotangent * unit).sum_to_size(shape).to(weight.dtype)
    return ((seed - unit * along) * inverse).to(x.dtype), of_weight


@kernel("cudnn_batch_norm")
def _batch_norm(x, *others):
    """cudnn/BatchNorm.cpp: it also returns a reserve space."""
    return *aten.native_batch_norm(x, *others), x.new_empty(0, dtype=torch.uint8)


@kernel("cudnn_batch_norm_backward")
def _batch_norm_backward(x, cotangent, *others):
    *tensors, eps, _reserve = others
    return aten.native_batch_norm_backward(cotangent, x, *tensors, True, eps, [True] * 3)


@kernel("_fused_dropout")
def _dropout(x, keep, generator=None):
    """cuda/Dropout.cu: the probability is that of keeping, and the mask has bytes."""
    mask = torch.rand(x.shape, device=x.device) < keep
    return x * mask / keep, mask.to(torch.uint8)


kernel("_masked_scale")(lambda x, mask, scale: x * mask * scale)

# cuda/SoftMax.cu: these can take half precision and give float32, which the CPU's refuse.
for _name in ("_softmax", "_log_softmax"):

    @kernel(_name)
    @on_host
    def _softmax(x, axis, is_widened, name=_name):
        return getattr(aten, name)(x.float() if is_widened else x, axis, False)

    @kernel(f"{_name}_backward_data")
    @on_host
    def _softmax_backward(cotangent, y, axis, dtype, name=_name):
        return getattr(aten, f"{name}_backward_data")(cotangent, y, axis, y.dtype).to(dtype)


def _suits_cudnn(scores, targets, frames, lengths, blank):
    is_packed = targets.ndim == 1 and targets.dtype == torch.int32 and targets.is_contiguous()
    fits = all(length < 256 and length <= n for length, n in zip(lengths, frames, strict=True))
    return is_packed and fits and blank == 0 and scores.dtype == torch.float32 and cudnn.enabled


@kernel("_use_cudnn_ctc_loss")
def _may_use_cudnn(scores, targets, frames, lengths, blank):
    """cudnn/LossCTC.cpp, as are the next two."""
    is_whole = {*frames} == {len(scores)}
    return is_whole and targets.is_cpu and _suits_cudnn(scores, targets, frames, lengths, blank)


@kernel("_use_cudnn_ctc_loss.Tensor")
def _may_use_cudnn_with_tensors(scores, targets, frames, lengths, blank):
    are_narrow = frames.dtype == lengths.dtype == torch.int32
    return are_narrow and _suits_cudnn(scores, targets, *map(_listed, (frames, lengths)), blank)


def _listed(lengths):
    return lengths.view(-1).tolist() if isinstance(lengths, torch.Tensor) else lengths


@kernel("_cudnn_ctc_loss")
@kernel("_cudnn_ctc_loss.Tensor")
@on_host
def _ctc_loss(scores, targets, frames, lengths, blank, is_deterministic, zero_infinity):
    """It asks for CUDNN_LOSS_NORMALIZATION_SOFTMAX, and returns the scores' gradient too."""
    counts = _listed(frames), _listed(lengths)

    def losses(scores):
        return [aten._ctc_loss(scores.log_softmax(2), targets, *counts, blank)[0]]

    return losses(scores)[0], *gradients(losses, [scores], [1])


for _name in ("_use_miopen_ctc_loss", "_use_miopen_ctc_loss.Tensor"):
    kernel(_name)(lambda *_: False)


@kernel("cudnn_affine_grid_generator")
def _affine_grid(theta, *size):
    """cudnn/AffineGridGenerator.cpp: the corners are aligned."""
    return aten.affine_grid_generator(theta, size, True)


@kernel("cudnn_affine_grid_generator_backward")
def _affine_grid_backward(cotangent, *size):
    return aten.affine_grid_generator_backward(cotangent, size, True)


@kernel("cudnn_grid_sampler")
@on_host
def _grid_sampler(image, grid):
    """GridSampler.cpp: it is chosen for bilinear samples, with zeros and aligned corners."""
    return aten.grid_sampler_2d(image, grid, 0, 0, True)


@kernel("cudnn_grid_sampler_backward")
@on_host
def _grid_sampler_backward(image, grid, cotangent):
    return aten.grid_sampler_2d_backward(cotangent, image, grid, 0, 0, True, [True, True])
