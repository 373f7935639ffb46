"""Softmax attention beside PyTorch's, and what `any_order` costs a plain training step."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import nthgrad
from benchmarks.measure import (
    Operator,
    best_times,
    milliseconds,
    print_table,
    race,
    ratio,
)
from tests.memory import peak_bytes

_SHAPES = [(48, 197), (12, 1024), (4, 4096)]  # Heads and length.


def composed(*tensors: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*tensors)


class AttentionPasses:
    def __init__(self, heads: int, length: int, **options: Any) -> None:
        self._inputs, self._directions = (
            (*each,) for each in torch.randn(2, 3, 1, heads, length, 64, **options)
        )
        self._leaves = [tensor.clone().requires_grad_() for tensor in self._inputs]

    def step(self, attend: Operator) -> Sequence[Tensor]:
        return torch.autograd.grad(attend(*self._leaves), self._leaves, self._directions[0])

    def jvp(self, attend: Operator) -> Sequence[Tensor]:
        return torch.func.jvp(attend, self._inputs, self._directions)

    def product(self, attend: Operator) -> Sequence[Tensor]:
        loss = attend(*self._leaves).square().sum()
        slopes = torch.autograd.grad(loss, self._leaves, create_graph=True)
        return torch.autograd.grad(slopes, self._leaves, self._directions)


def _attention() -> None:
    rows, ours = [], nthgrad.scaled_dot_product_attention
    for shape in _SHAPES:
        passes = AttentionPasses(*shape)
        row = race(passes.step, ours, F.scaled_dot_product_attention)
        row += race(passes.jvp, ours, composed)
        row += race(passes.product, ours, composed)
        mine, other = (peak_bytes(lambda f=f, p=passes: p.product(f)) for f in (ours, composed))
        rows.append([" × ".join(map(str, shape)), *row, ratio(other / mine)])
    header = ["heads × length", "step, ms", "× fused", "JVP, ms", "× math", "H v, ms", "× math"]
    print_table("Softmax attention", [*header, "H v, × less memory"], rows)


def built() -> Iterator[tuple[str, nn.Module, Tensor]]:
    import transformers

    def model(name: str, **options: Any) -> nn.Module:
        made: nn.Module = getattr(transformers, f"{name}Model")(
            getattr(transformers, f"{name}Config")(**options)
        )
        return made.train()

    layers = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
    layers |= {"intermediate_size": 1024}
    tokens = {"vocab_size": 1000, "bos_token_id": 0, "eos_token_id": 0}
    words, images = torch.randint(1000, (4, 128)), torch.randn(4, 3, 128, 128)
    yield "ViT", model("ViT", image_size=128, **layers), images
    yield "ViT, one image of 32²", model("ViT", image_size=32, **layers), images[:1, :, :32, :32]
    resnet = {"hidden_sizes": [64, 128, 256, 512], "depths": [2] * 4, "layer_type": "basic"}
    yield "ResNet-18", model("ResNet", **resnet), images
    yield "MobileNetV2", model("MobileNetV2"), images
    yield "ConvNeXt", model("ConvNext", depths=[2] * 4), images
    bit = model("Bit", depths=[1] * 4).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    yield "BiT, channels-last", bit, images.contiguous(memory_format=torch.channels_last)
    yield "Swin V2", model("Swinv2", image_size=128, window_size=4, depths=[2] * 4), images
    yield "BERT", model("Bert", **tokens, **layers), words
    yield "GPT-2", model("GPT2", n_embd=256, n_layer=4, n_head=4, **tokens), words
    yield "Llama", model("Llama", **tokens, **layers), words
    speech = model("Wav2Vec2", conv_dim=[128] * 7, layerdrop=0.0, mask_time_prob=0.0, **layers)
    yield "Wav2Vec2", speech, torch.randn(4, 16000)


def training_step(model: nn.Module, x: Tensor) -> None:
    model(x).last_hidden_state.sin().mean().backward()


def _training() -> None:
    rows = []
    for name, model, x in built():
        step = partial(training_step, model, x)
        jobs = {"plain": step, "inside": nthgrad.any_order()(step)}
        plain, inside = best_times(jobs, rounds=10).values()
        rows.append([name, milliseconds(plain), f"{inside / plain:.2f}"])
    print_table("A training step", ["model", "plain, ms", "inside any_order, × that"], rows)


def run(wanted: Callable[[str], bool]) -> None:
    if wanted("softmax attention"):
        _attention()
    if wanted("training step"):
        _training()
