import torch
import torch.nn.functional as F

from examples import conductivity, decay_fit, plain_operators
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


def test_a_robust_fit_ignores_its_outlier():
    seen = decay_fit.measurements()
    found, influence = decay_fit.fit_with_influence(seen, "cauchy")
    assert abs(found[1] - 0.7) < 0.05
    assert influence[decay_fit.OUTLIER].abs() < influence.abs().max() / 100
    moved, _ = decay_fit.fit_with_influence(seen + 1e-6 * seen.sin(), "cauchy")
    torch.testing.assert_close((moved - found)[1] / 1e-6, influence @ seen.sin(), rtol=1e-4, atol=0)


def test_newtons_method_recovers_a_conductivity():
    truth, steps = conductivity.hidden_conductivity(), []
    found = conductivity.recover(conductivity.temperatures(truth), lambda *step: steps.append(step))
    assert (found / truth - 1).abs().mean() < 0.03
    assert len(steps) < 25
