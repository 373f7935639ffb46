import sys

import pytest
import torch
from torch.testing import assert_close

from nthgrad.compat import deformable_detr, mmcv1, mmcv2
from tests.deformable.attention_cases import LEVELS, case, pytorchs_sampler
from tests.derivatives import value_and_gradients

SHAPES, STARTS = torch.tensor(LEVELS), torch.tensor([0, 35, 47])


@pytest.mark.parametrize(
    ("function", "starts", "step"),
    [
        (deformable_detr.MSDeformAttnFunction.apply, [STARTS], [64]),
        (deformable_detr.MSDeformAttnFunction.apply, [], [64]),
        (deformable_detr.ms_deform_attn_core_pytorch, [], []),
        *((mmcv.MultiScaleDeformableAttnFunction.apply, [STARTS], [64]) for mmcv in (mmcv1, mmcv2)),
        *((mmcv.multi_scale_deformable_attn_pytorch, [], []) for mmcv in (mmcv1, mmcv2)),
    ],
)
def test_each_signature_with_a_batch_that_the_step_does_not_divide(function, starts, step):
    _, composed, arguments = case(sampler=pytorchs_sampler, batch=154, queries=1)
    assert_close(
        value_and_gradients(
            lambda v, *points: function(v, SHAPES, *starts, *points, *step), *arguments
        ),
        value_and_gradients(composed, *arguments),
    )


def test_mmcv_takes_mixed_dtypes():
    _, composed, (value, locations, weights) = case()
    points = locations.float(), weights.half()
    got = mmcv2.MultiScaleDeformableAttnFunction.apply(value, SHAPES, STARTS, *points, 64)
    assert_close(got, composed(value, *(tensor.double() for tensor in points)))


@pytest.mark.parametrize("starts", [[STARTS], []])
def test_a_repositorys_own_function_runs_on_the_installed_extension(monkeypatch, starts):
    monkeypatch.setitem(sys.modules, "MultiScaleDeformableAttention", None)
    deformable_detr.install()
    import MultiScaleDeformableAttention as extension

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value, *points):
            ctx.arguments = value, SHAPES, *starts, *points
            return extension.ms_deform_attn_forward(*ctx.arguments, 64)

        @staticmethod
        def backward(ctx, cotangent):
            return tuple(extension.ms_deform_attn_backward(*ctx.arguments, cotangent, 64))

    _, composed, arguments = case(sampler=pytorchs_sampler)
    assert_close(
        value_and_gradients(Attention.apply, *arguments), value_and_gradients(composed, *arguments)
    )


def test_bad_input_is_named():
    value, *points = case().arguments
    with pytest.raises(TypeError, match="takes 6 arguments, or 5"):
        deformable_detr.MSDeformAttnFunction.apply(value, SHAPES, *points)
    with pytest.raises(TypeError, match="im2col_step, must be an integer, got Tensor"):
        deformable_detr.MSDeformAttnFunction.apply(value, SHAPES, STARTS, *points)
    with pytest.raises(ValueError, match="level_start_index must be"):
        deformable_detr.MSDeformAttnFunction.apply(value, SHAPES, STARTS + 1, *points, 64)
    with pytest.raises(ValueError, match=r"grad_output must have shape \(2, 5, 12\)"):
        deformable_detr.ms_deform_attn_backward(value, SHAPES, STARTS, *points, value, 64)
