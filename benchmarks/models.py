"""Softmax attention beside PyTorch's, and what `any_order` costs a plain training step."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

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


def _composed(*tensors: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*tensors)


class _Passes:
    def __init__(self, heads: int, length: int) -> None:
        self._inputs, self._directions = (
            (*each,) for each in torch.randn(2, 3, 1, heads, length, 64)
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
        passes = _Passes(*shape)
        row = race(passes.step, ours, F.scaled_dot_product_attention)
        row += race(passes.jvp, ours, _composed)
        row += race(passes.product, ours, _composed)
        mine, other = (peak_bytes(lambda f=f, p=passes: p.product(f)) for f in (ours, _composed))
        rows.append([" × ".join(map(str, shape)), *row, ratio(other / mine)])
    header = ["heads × length", "step, ms", "× fused", "JVP, ms", "× math", "H v, ms", "× math"]
    print_table("Softmax attention", [*header, "H v, × less memory"], rows)


def _models() -> dict[str, tuple[nn.Module, Tensor]]:
    import transformers

    sizes = {"hidden_size": 192, "num_hidden_layers": 6, "num_attention_heads": 3}
    vit = transformers.ViTConfig(image_size=32, patch_size=4, intermediate_size=768, **sizes)
    widths = [64, 128, 256, 512]
    resnet = transformers.ResNetConfig(hidden_sizes=widths, depths=[2] * 4, layer_type="basic")
    return {
        "ViT, 6 layers, 16 × 32²": (transformers.ViTModel(vit), torch.randn(16, 3, 32, 32)),
        "ViT, 6 layers, 1 × 32²": (transformers.ViTModel(vit), torch.randn(1, 3, 32, 32)),
        "ResNet-18, 8 × 128²": (transformers.ResNetModel(resnet), torch.randn(8, 3, 128, 128)),
    }


def _training() -> None:
    rows = []
    for name, (model, images) in _models().items():

        def step(
            block: Callable[..., object], model: nn.Module = model, x: Tensor = images
        ) -> None:
            with block():
                model(x).pooler_output.square().mean().backward()

        jobs = {"plain": lambda: step(nullcontext), "inside": lambda: step(nthgrad.any_order)}
        plain, inside = best_times(jobs, rounds=10).values()
        rows.append([name, milliseconds(plain), f"{inside / plain:.2f}"])
    print_table("A training step", ["model", "plain, ms", "inside any_order, × that"], rows)


def run(wanted: Callable[[str], bool]) -> None:
    if wanted("softmax attention"):
        _attention()
    if wanted("training step"):
        _training()
