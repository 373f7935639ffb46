"""Stiff problems with their published end values.

They are from the Test Set for IVP Solvers of the University of Bari, by Mazzia and Magherini.
"""

import torch


def robertson(t, y, rates=(0.04, 3e7, 1e4)):
    a, b, c = y.unbind(-1)
    slow, fast, back = rates[0] * a, rates[1] * b * b, rates[2] * b * c
    return torch.stack([back - slow, slow - back - fast, fast], -1)


def hires(t, y):
    a, b, c, d, e, f, g, h = y
    return torch.stack(
        [
            -1.71 * a + 0.43 * b + 8.32 * c + 0.0007,
            1.71 * a - 8.75 * b,
            -10.03 * c + 0.43 * d + 0.035 * e,
            8.32 * b + 1.71 * c - 1.12 * d,
            -1.745 * e + 0.43 * f + 0.43 * g,
            -280 * f * h + 0.69 * d + 1.71 * e - 0.43 * f + 0.69 * g,
            280 * f * h - 1.81 * g,
            -280 * f * h + 1.81 * g,
        ]
    )


def oregonator(t, y):
    a, b, c = y
    return torch.stack(
        [77.27 * (b + a * (1 - 8.375e-6 * a - b)), (c - (1 + a) * b) / 77.27, 0.161 * (a - c)]
    )


def van_der_pol(t, y):
    x, v = y
    return torch.stack([v, ((1 - x * x) * v - x) / 1e-6])


# The function, the last time, the first state and the last.
PUBLISHED = {
    "ROBER": (
        robertson,
        1e11,
        [1, 0, 0],
        [0.2083340149701255e-7, 0.8333360770334713e-13, 0.9999999791665050],
    ),
    "HIRES": (
        hires,
        321.8122,
        [1, 0, 0, 0, 0, 0, 0, 0.0057],
        [
            *(0.7371312573325668e-3, 0.1442485726316185e-3, 0.5888729740967575e-4),
            *(0.1175651343283149e-2, 0.2386356198831331e-2, 0.6238968252742796e-2),
            *(0.2849998395185769e-2, 0.2850001604814231e-2),
        ],
    ),
    "OREGO": (
        oregonator,
        360,
        [1, 2, 3],
        [0.1000814870318523e1, 0.1228178521549917e4, 0.1320554942846706e3],
    ),
    "Van der Pol": (van_der_pol, 2, [2, 0], [1.706167732170483, -0.8928097010247975]),
}
