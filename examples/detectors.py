"""Two second-order losses through Deformable DETR and RT-DETR: MAML, and a penalty on a JVP.

It downloads both models. With --random, it builds them with random weights instead.
"""

import sys

import torch
from torch import Tensor, nn
from torch.func import functional_call

import nthgrad

Weights = dict[str, Tensor]


def box_loss(model: nn.Module, weights: Weights, image: Tensor) -> Tensor:
    """A stand-in for a task's loss: it draws every box towards the image's centre."""
    return (functional_call(model, weights, image).pred_boxes - 0.5).square().mean()


def loss_after_a_step(model: nn.Module, weights: Weights, images: Tensor) -> Tensor:
    """MAML's loss: adapt to the first image by one gradient step, and judge on the second."""
    slopes = torch.func.grad(box_loss, 1)(model, weights, images[:1])
    adapted = {name: weight - 0.01 * slopes[name] for name, weight in weights.items()}
    return box_loss(model, adapted, images[1:])


def jitter(model: nn.Module, weights: Weights, images: Tensor) -> Tensor:
    """How much the first image's boxes move when a little of the second is mixed in."""
    _, motion = torch.func.jvp(
        lambda image: functional_call(model, weights, image).pred_boxes,
        (images[:1],),
        (images[1:],),
    )
    return motion.square().mean()


def jitter_in_reverse(model: nn.Module, images: Tensor) -> Tensor:
    """The same number with no forward mode, from the gradient of a gradient."""
    _, motion = torch.autograd.functional.jvp(lambda x: model(x).pred_boxes, images[:1], images[1:])
    return motion.square().mean()


@torch.no_grad()
def randomise(model: nn.Module) -> None:
    """The library's first weights are zero in places, or so small that the image fades away."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.BatchNorm2d):
            module.reset_parameters()
    for parameter in model.parameters():
        parameter += 1e-3 * torch.randn_like(parameter)


def main() -> None:
    import transformers

    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(out_features=["stage2", "stage3", "stage4"])
    configurations = {
        "SenseTime/deformable-detr": transformers.DeformableDetrConfig(backbone_config=backbone),
        "PekingU/rtdetr_r50vd": transformers.RTDetrConfig(),
    }
    kind, images = transformers.AutoModelForObjectDetection, torch.rand(2, 3, 256, 256)
    for name, configuration in configurations.items():
        is_random = "--random" in sys.argv
        model = (
            kind.from_config(configuration) if is_random else kind.from_pretrained(name)
        ).eval()
        if is_random:
            randomise(model)
        nthgrad.patch_transformers(model)  # Only for speed.
        weights = {n: p for n, p in model.named_parameters() if p.requires_grad}
        for objective in (loss_after_a_step, jitter):
            with nthgrad.any_order():
                loss = objective(model, weights, images)
            slopes = torch.autograd.grad(loss, [*weights.values()], materialize_grads=True)
            size = nn.utils.get_total_norm(slopes)
            print(f"{name}, {objective.__name__}: {loss.item():.3g}, gradient of size {size:.3g}")
        with nthgrad.any_order():
            print(f"{name}, jitter in reverse mode: {jitter_in_reverse(model, images):.3g}")


if __name__ == "__main__":
    main()
