"""The examples' losses on tiny random models, against differences in float64."""

import re

import pytest
import torch
import transformers
from torch.testing import assert_close

import nthgrad
from examples import detectors, mean_flow, sharpness, steady_features
from nthgrad import linalg
from tests.integrations.test_transformers import deformable_detr, real_time

_STEP = 1e-6


def prepared(model):
    with torch.no_grad():  # Some layers start at zero, which would hide the attention.
        for parameter in model.double().parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def assert_gradient_matches_differences(loss, tensors):
    directions = [torch.randn_like(tensor) for tensor in tensors]

    def shifted(step):
        with torch.no_grad():
            for tensor, direction in zip(tensors, directions, strict=True):
                tensor += step * direction
        return loss().item()

    with nthgrad.any_order():
        slopes = torch.autograd.grad(loss(), tensors, materialize_grads=True)
        measured = (shifted(_STEP / 100) - shifted(-_STEP / 50)) / (_STEP / 50)
    claimed = sum(
        (slope * direction).sum() for slope, direction in zip(slopes, directions, strict=True)
    )
    assert claimed.item() == pytest.approx(measured, rel=1e-5)
    assert abs(measured) > 1e-6


def test_the_top_of_a_language_models_hessian():
    config = transformers.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=2, n_inner=4)
    model, tokens = prepared(transformers.GPT2LMHeadModel(config)), torch.randint(9, (1, 6))
    parameters = [*model.transformer.h.parameters()]
    centre = torch.nn.utils.parameters_to_vector(parameters).detach()

    def gradient(point):
        torch.nn.utils.vector_to_parameters(point, parameters)
        loss = torch.nn.functional.cross_entropy(model(tokens).logits[0, :-1], tokens[0, 1:])
        return torch.cat([slope.flatten() for slope in torch.autograd.grad(loss, parameters)])

    with nthgrad.any_order():
        operator = sharpness.hessian(model, tokens, "transformer.h.")
        got, _ = linalg.symeig(operator, 2, "largest", method="lobpcg")
    steps = _STEP * torch.eye(len(centre), dtype=centre.dtype)
    rows = [(gradient(centre + step) - gradient(centre - step)) / (2 * _STEP) for step in steps]
    assert_close(
        got.sort().values, torch.linalg.eigvalsh(torch.stack(rows))[-2:], rtol=1e-6, atol=0
    )


def test_the_gradient_of_a_jvp_through_dinov2():
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = prepared(transformers.Dinov2Model(transformers.Dinov2Config(image_size=28, **sizes)))
    image = torch.randn(1, 3, 28, 28, dtype=torch.float64)
    assert_gradient_matches_differences(
        lambda: steady_features.speed(model, image), [*model.parameters()]
    )


def _deformable_detr():
    return transformers.DeformableDetrForObjectDetection(deformable_detr().config)


def _rt_detr():
    """It detaches each layer's boxes on purpose, so only the last layer's can be checked."""
    return real_time(transformers.RTDetrConfig, transformers.RTDetrForObjectDetection)


@pytest.mark.parametrize("objective", [detectors.loss_after_a_step, detectors.jitter])
@pytest.mark.parametrize(
    ("build", "part"), [(_deformable_detr, ""), (_rt_detr, r"(decoder\.layers|bbox_embed)\.1")]
)
def test_second_order_losses_through_detectors(build, part, objective):
    model, images = prepared(build()), torch.randn(2, 3, 64, 96, dtype=torch.float64)
    weights = {n: p for n, p in model.named_parameters() if p.requires_grad and re.search(part, n)}
    assert_gradient_matches_differences(
        lambda: objective(model, weights, images).log(), [*weights.values()]
    )


@pytest.mark.slow
def test_mean_flow_moves_noise_towards_the_data():
    network = mean_flow.Network(16)
    before = (mean_flow.sample(network, 500).norm(dim=1) - 2).abs().mean()
    for _ in mean_flow.train(network, 200, 128):
        pass
    assert (mean_flow.sample(network, 500).norm(dim=1) - 2).abs().mean() < 0.75 * before
