"""Train a small StyleGAN2-style discriminator with an R1 penalty.

It learns to tell patches of real photographs, from scikit-image, from noisy ones. The penalty
is on a gradient, so each step takes second derivatives of the blur and the activation.
"""

import itertools
import timeit
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import nthgrad
from examples import plain_operators

FUSED = SimpleNamespace(
    upfirdn2d=nthgrad.upfirdn2d, bias_lrelu=lambda x, bias: nthgrad.bias_act(x, bias, act="lrelu")
)
_TAPS = torch.tensor([1.0, 3.0, 3.0, 1.0]) / 8
_BLUR = _TAPS.outer(_TAPS)
_PATCH, _BATCH, _R1_WEIGHT = 32, 16, 0.1


class Layer(nn.Module):
    """A convolution whose weights are scaled as they are used, with a bias and a leaky ReLU."""

    def __init__(self, inputs: int, outputs: int, size: int, *, halves: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, size, size))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.halves = halves

    def forward(self, x: Tensor, operators: Any) -> Tensor:
        weight, margin = self.weight / self.weight[0].numel() ** 0.5, self.weight.shape[-1] // 2
        if not self.halves:
            x = F.conv2d(x, weight, padding=margin)
        elif margin:
            x = F.conv2d(operators.upfirdn2d(x, _BLUR, padding=(1 + margin,) * 4), weight, stride=2)
        else:
            x = F.conv2d(operators.upfirdn2d(x, _BLUR, down=2, padding=(1,) * 4), weight)
        return operators.bias_lrelu(x, self.bias)


class Discriminator(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (16, 32, 32, 64)) -> None:
        super().__init__()
        self.from_colours = Layer(3, widths[0], 1)
        self.blocks = nn.ModuleList(
            nn.ModuleList(
                [Layer(a, a, 3), Layer(a, b, 3, halves=True), Layer(a, b, 1, halves=True)]
            )
            for a, b in itertools.pairwise(widths)
        )
        self.score = nn.Linear(widths[-1], 1)

    def forward(self, images: Tensor, operators: Any) -> Tensor:
        x = self.from_colours(images, operators)
        for first, second, skip in self.blocks:
            x = (second(first(x, operators), operators) + skip(x, operators)) / 2**0.5
        return self.score(x.mean((2, 3)))


def backpropagate(model: Discriminator, real: Tensor, fake: Tensor, operators: Any) -> list[float]:
    """Set the gradients, and return the logistic loss and the R1 penalty."""
    real = real.detach().requires_grad_()
    real_scores = model(real, operators)
    (slopes,) = torch.autograd.grad(real_scores.sum(), real, create_graph=True)
    loss = (F.softplus(-real_scores) + F.softplus(model(fake, operators))).mean()
    penalty = slopes.square().sum() / len(real)
    model.zero_grad()
    (loss + _R1_WEIGHT / 2 * penalty).backward()
    return [loss.item(), penalty.item()]


def draw_batch(photographs: list[Tensor]) -> tuple[Tensor, Tensor]:
    patches = []
    for choice in torch.randint(len(photographs), (_BATCH,)):
        photograph = photographs[choice]
        top, left = (torch.randint(length - _PATCH, ()) for length in photograph.shape[1:])
        patches.append(photograph[:, top : top + _PATCH, left : left + _PATCH])
    real = torch.stack(patches)
    return real, real + 0.5 * torch.randn_like(real)


def main() -> None:
    from rich.progress import track
    from skimage import data

    torch.manual_seed(0)
    pictures = data.astronaut(), data.chelsea(), data.coffee()
    photographs = [torch.tensor(picture).permute(2, 0, 1) / 127.5 - 1 for picture in pictures]
    model = Discriminator()
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01, betas=(0.0, 0.99))
    history = []
    for _ in track(range(500), "Training"):
        history.append(backpropagate(model, *draw_batch(photographs), FUSED))
        optimiser.step()
    for name, steps in (("First", history[:10]), ("Last", history[-10:])):
        loss, penalty = torch.tensor(steps).mean(0)
        print(f"{name} ten steps: loss {loss:.3f}, R1 penalty {penalty:.3f}")

    batch = draw_batch(photographs)
    ours, plain = (
        min(timeit.repeat(lambda o=o: backpropagate(model, *batch, o), number=1, repeat=5))
        for o in (FUSED, plain_operators)
    )
    print(
        f"One step: {ours * 1e3:.0f} ms; plain PyTorch {plain * 1e3:.0f} ms ({plain / ours:.1f}×)"
    )


if __name__ == "__main__":
    main()
