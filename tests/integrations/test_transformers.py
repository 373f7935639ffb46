import copy
import pickle

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import nthgrad
from nthgrad.deformable._attention.form import attend


def backbone(first_stage=2, kind=transformers.ResNetConfig):
    stages = [f"stage{number}" for number in range(first_stage, 5)]
    return kind(
        embedding_size=8,
        hidden_sizes=[8, 8, 16, 16],
        depths=[1] * 4,
        layer_type="basic",
        out_features=stages,
    )


def deformable_detr():
    config = transformers.DeformableDetrConfig(
        backbone_config=backbone(),
        d_model=32,
        encoder_layers=1,
        decoder_layers=2,
        encoder_ffn_dim=16,
        decoder_ffn_dim=16,
        num_queries=6,
    )
    return transformers.DeformableDetrModel(config)


def real_time(config, model, **options):
    sizes = {"d_model": 32, "encoder_hidden_dim": 32, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    channels = {"encoder_in_channels": [8, 16, 16], "decoder_in_channels": [32] * 3}
    body = backbone(kind=transformers.RTDetrResNetConfig)
    return model(
        config(
            backbone_config=body, decoder_layers=2, num_queries=6, **sizes, **channels, **options
        )
    )


def mask2former():
    config = transformers.Mask2FormerConfig(
        backbone_config=backbone(1),
        feature_size=32,
        mask_feature_size=32,
        hidden_dim=32,
        encoder_layers=2,
        decoder_layers=2,
        encoder_feedforward_dim=16,
        dim_feedforward=16,
        num_queries=6,
    )
    return transformers.Mask2FormerModel(config)


RT_DETR_V2 = transformers.RTDetrV2Config, transformers.RTDetrV2Model
MODELS = {
    "Deformable DETR": (deformable_detr, 3),
    "RT-DETRv2": (lambda: real_time(*RT_DETR_V2), 2),
    "RT-DETRv2, discrete": (lambda: real_time(*RT_DETR_V2, decoder_method="discrete"), 2),
    "D-FINE": (
        lambda: real_time(
            transformers.DFineConfig, transformers.DFineModel, decoder_n_points=[3, 6, 3]
        ),
        2,
    ),
    "Mask2Former": (mask2former, 2),
}


@pytest.fixture(params=MODELS)
def models(request):
    """A model, its patched copy, and their number of deformable layers."""
    build, layers = MODELS[request.param]
    plain = build().double().eval()
    with torch.no_grad():  # Some layers start at zero, which would hide the attention.
        for parameter in plain.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    patched = copy.deepcopy(plain)
    assert nthgrad.patch_transformers(patched) == layers
    return plain, patched, layers


@pytest.fixture
def calls(monkeypatch):
    made, kernel = [], attend._backends["cpu"]
    monkeypatch.setitem(attend._backends, "cpu", lambda *a: made.append(a) or kernel(*a))
    return made


IMAGE = torch.randn(2, 3, 64, 96, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def loss(model):
    outputs = model(IMAGE)
    states = outputs.get("last_hidden_state", outputs.get("transformer_decoder_last_hidden_state"))
    return states.sin().sum()


def gradients(value, model, **options):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.autograd.grad(value, parameters, materialize_grads=True, **options)


def test_outputs_and_gradients_match(models, calls):
    plain, patched, layers = models
    expected = loss(plain)
    assert not calls
    got = loss(patched)
    assert len(calls) == layers
    assert_close((got, gradients(got, patched)), (expected, gradients(expected, plain)))
    assert_close(patched.state_dict(), plain.state_dict())


def test_a_hessian_vector_product(models):
    def product(model):
        torch.manual_seed(1)
        with sdpa_kernel(SDPBackend.MATH):  # The fused kernels have no second derivative.
            slopes = gradients(loss(model), model, create_graph=True)
        along = sum((slope * torch.randn(slope.shape, dtype=slope.dtype)).sum() for slope in slopes)
        return gradients(along, model)

    plain, patched, _ = models
    with nthgrad.patch():  # Older versions of PyTorch's sampler have no second derivative.
        expected = product(plain)
    assert_close(product(patched), expected)


def test_copies_stay_patched(models, calls):
    _, patched, layers = models
    for clone in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        loss(clone)
    assert len(calls) == 2 * layers
    assert nthgrad.patch_transformers(patched) == 0


def test_a_patched_layer_compiles(calls):
    model = mask2former().eval()
    nthgrad.patch_transformers(model)
    expected = model(IMAGE.float()).pixel_decoder_last_hidden_state
    for layer in model.pixel_level_module.decoder.encoder.layers:
        layer.self_attn.compile(fullgraph=True, backend="aot_eager")
    assert_close(model(IMAGE.float()).pixel_decoder_last_hidden_state, expected)
    assert len(calls) == 4


def test_a_model_without_deformable_attention_is_an_error():
    with pytest.raises(ValueError, match="got a Linear without any"):
        nthgrad.patch_transformers(torch.nn.Linear(2, 2))
