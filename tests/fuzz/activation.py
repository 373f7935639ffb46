"""Random calls of the bias and activation kernels."""

from functools import partial

import torch

import nthgrad
from tests.filtering import reference
from tests.fuzz import draws

ACTIVATIONS = ["linear", "relu", "lrelu", "tanh", "sigmoid", "elu", "selu", "softplus", "swish"]


def _in_steps(tensor):
    """Sums of such numbers are exact, so rounding carries none across a kink."""
    return (tensor * 64).round() / 64


def case(rng):
    rank, dtype, modes = rng.randint(1, 5), rng.choice(draws.DTYPES), rng.choice(draws.MODES)
    shape = [draws.maybe_empty(rng, draws.length(rng, int(3e5 ** (1 / rank)))) for _ in range(rank)]
    dim = rng.randrange(-rank, rank)
    image = _in_steps(torch.randn(shape) * rng.choice([1, 1, 30])).to(dtype)
    if rng.random() < 0.3:
        image = draws.with_hostile(rng, image)
    arguments = [image, _in_steps(torch.randn(shape[dim])).to(dtype)][: rng.choice([1, 2, 2])]
    options = {"act": rng.choice(ACTIVATIONS), "gain": rng.choice([None, 0.75, -1])}
    options |= {"dim": dim, "clamp": rng.choice([None, 2.51])}
    expected = partial(reference.bias_act, **options)
    draws.compare(rng, partial(nthgrad.bias_act, **options), arguments, modes, reference=expected)
