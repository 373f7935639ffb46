import math

import pytest
import scipy.integrate
import torch
from torch.testing import assert_close

from examples import bouncing_ball as ball
from examples import reaction_rates


def test_the_fit_recovers_the_rates():
    data = reaction_rates.measure(torch.Generator().manual_seed(0))
    assert_close(reaction_rates.fit(data, 3), reaction_rates.TRUE_RATES, rtol=0.05, atol=0)


def test_scipy_lands_the_aimed_ball_in_the_cup():
    def ground(t, y):
        return y[1]

    def motion(t, y):
        return ball.motion(t, torch.from_numpy(y)).numpy()

    ground.terminal, ground.direction, angle = True, -1, ball.aim().item()
    y = [0, 1, ball.SPEED * math.cos(angle), ball.SPEED * math.sin(angle)]
    for _ in range(ball.FLIGHTS):
        y = scipy.integrate.solve_ivp(motion, [0, 10], y, events=ground, rtol=1e-10, atol=1e-12).y[
            :, -1
        ]
        y[3] *= -ball.RESTITUTION
    assert y[0] == pytest.approx(ball.CUP, abs=1e-5)
