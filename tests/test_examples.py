import torch
import torch.nn.functional as F

from examples import plain_operators
from examples.discriminator import FUSED, Discriminator, backpropagate
from examples.registration import deform, identity_grid, register


def test_registration_recovers_a_known_warp():
    moving = F.interpolate(torch.rand(1, 3, 12, 12), (64, 64), mode="bicubic")
    points = identity_grid(moving)
    truth = points + 0.06 * torch.sin(2 * points.flip(-1))
    fixed = F.grid_sample(moving, truth, padding_mode="border", align_corners=False)
    controls = torch.zeros(1, 2, 8, 8, requires_grad=True)
    losses = list(register(moving, fixed, controls, [(2, 60), (1, 60)]))
    assert losses[-1] < losses[0] / 20
    assert (deform(controls, points) - truth).abs().mean() < (points - truth).abs().mean() / 10


def test_the_discriminators_r1_step_matches_plain_pytorch():
    model, (real, fake) = Discriminator((4, 8, 8)), torch.randn(2, 2, 3, 16, 16)
    results = []
    for operators in (FUSED, plain_operators):
        losses = backpropagate(model, real, fake, operators)
        results.append(
            [torch.tensor(losses), *(parameter.grad for parameter in model.parameters())]
        )
    torch.testing.assert_close(*results)
