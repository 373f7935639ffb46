import pytest
import torch
from torch.testing import assert_close
from transformers import DeformableDetrConfig
from transformers.models.deformable_detr import modeling_deformable_detr as hugging_face

from nthgrad.nn import MSDeformAttn

LEVELS = [(5, 7), (3, 4)]


def layer_inputs(coordinates):
    return torch.randn(2, 6, 16), torch.rand(2, 6, 2, coordinates), torch.randn(2, 47, 16)


@pytest.mark.parametrize("coordinates", [2, 4])
def test_another_implementations_weights_give_its_output(coordinates):
    config = DeformableDetrConfig(
        d_model=16, num_feature_levels=2, backbone_config={"model_type": "resnet"}
    )
    theirs = hugging_face.DeformableDetrMultiscaleDeformableAttention(config, 4, 3)
    ours = MSDeformAttn(16, 2, 4, 3)
    ours.load_state_dict(theirs.state_dict())
    query, anchors, pixels = layer_inputs(coordinates)
    shapes, starts, padding = torch.tensor(LEVELS), torch.tensor([0, 35]), torch.rand(2, 47) < 0.3
    expected, _ = theirs(
        query,
        attention_mask=~padding,
        encoder_hidden_states=pixels,
        reference_points=anchors,
        spatial_shapes=shapes,
        spatial_shapes_list=LEVELS,
        level_start_index=starts,
    )
    assert_close(ours(query, anchors, pixels, shapes, starts, padding), expected)


def test_the_saved_format():
    assert {name: tuple(tensor.shape) for name, tensor in MSDeformAttn().state_dict().items()} == {
        "sampling_offsets.weight": (256, 256),
        "sampling_offsets.bias": (256,),
        "attention_weights.weight": (128, 256),
        "attention_weights.bias": (128,),
        "value_proj.weight": (256, 256),
        "value_proj.bias": (256,),
        "output_proj.weight": (256, 256),
        "output_proj.bias": (256,),
    }


def test_initialisation_follows_the_paper():
    layer = MSDeformAttn()
    compass = torch.tensor([(1, 0), (1, 1), (0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1)])
    expected = torch.stack([compass * k for k in (1.0, 2.0, 3.0, 4.0)], 1)[:, None].expand(
        8, 4, 4, 2
    )
    assert_close(layer.sampling_offsets.bias.view(8, 4, 4, 2), expected)
    assert not layer.sampling_offsets.weight.any()
    assert not any(parameter.any() for parameter in layer.attention_weights.parameters())
    assert 0.1 < layer.value_proj.weight.abs().max() <= (6 / 512) ** 0.5


def test_half_precision_and_autocast_stay_close_to_float32():
    layer, arguments = MSDeformAttn(16, 2, 4), layer_inputs(2)
    expected = layer(*arguments, LEVELS)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(layer(*arguments, LEVELS).float(), expected, rtol=0, atol=0.03)
    halves = [argument.half() for argument in arguments]
    assert_close(layer.half()(*halves, LEVELS).float(), expected, rtol=0, atol=0.01)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="d_model must be a multiple of n_heads, 8, got 30"):
        MSDeformAttn(30)
    with pytest.raises(ValueError, match="n_points must be at least 1, got 0"):
        MSDeformAttn(n_points=0)
    with pytest.raises(ValueError, match=r"reference_points must have shape \(2, 6, 2, 2 or 4\)"):
        MSDeformAttn(16, 2, 4)(*layer_inputs(3), LEVELS)
