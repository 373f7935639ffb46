"""The weights of a Gaussian filter."""

import functools

import numpy as np

from nthgrad._core.private import internals


@functools.lru_cache(maxsize=4)  # The axes of one call often share theirs.
def _weights(sigma: float, order: int, radius: int) -> tuple[float, ...]:
    x = np.arange(-radius, radius + 1) / sigma
    bell = np.exp(x * x * -0.5)
    before, found = 0.0, bell / np.add.reduce(bell)
    for degree in range(order):
        before, found = found, (x * found - degree * before / sigma) / sigma
    return (*found.tolist(),)


@internals.constant_when_compiled
def gaussian(sigma: float, order: int, radius: int) -> tuple[float, ...]:
    """For a correlation. The nth derivative has the factor Heₙ(x / σ) / σⁿ."""
    return _weights(sigma, order, radius)
