"""How fast DINOv2's features change when an image shifts, and the gradient that slows them.

The speed is a JVP, so its gradient is a second derivative. The first run downloads the model.
"""

import torch
from torch import Tensor, nn

import nthgrad


def speed(model: nn.Module, image: Tensor) -> Tensor:
    """Return the squared change of the features for each pixel of a shift to the right."""
    motion = -torch.gradient(image, dim=-1)[0]
    _, change = torch.func.jvp(lambda x: model(x).pooler_output, (image,), (motion,))
    return change.square().mean()


@torch.no_grad()
def speed_by_differences(model: nn.Module, image: Tensor, shift: float = 0.01) -> Tensor:
    step = -shift * torch.gradient(image, dim=-1)[0]
    change = model(image + step).pooler_output - model(image - step).pooler_output
    return (change / (2 * shift)).square().mean()


@nthgrad.any_order()
def main() -> None:
    from skimage import data
    from transformers import AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    image = torch.tensor(data.astronaut()[32:256, 112:336]).permute(2, 0, 1)[None] / 58 - 2
    optimiser = torch.optim.Adam(model.parameters(), 2e-6)
    for step in range(5):
        loss = speed(model, image)
        print(f"step {step}: {loss:.4f}, by differences {speed_by_differences(model, image):.4f}")
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()


if __name__ == "__main__":
    main()
