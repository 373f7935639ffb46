"""Small operations on stacks of vectors, which lie along the last axis."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Product = Callable[[Tensor], Tensor]  # Applies a linear map.

# Plain iteration that shrinks the residual by this factor beats any costlier method.
FAST_RATE = 0.6
_KEPT_NOISE = 2**16
OUTSIDE_DOMAIN = ArithmeticError, RuntimeError, ValueError  # What a function may raise far away.


def steps_to_skip(excess: float, rate: float) -> int:
    """Return how many steps can go unmeasured, if each takes `rate` of an `excess` above 1."""
    return min(5, int(math.log(excess) / -math.log(rate) / 2)) if excess > 1 > rate > 0 else 0


def norm(x: Tensor) -> Tensor:
    """Return the Euclidean norms, keeping the axis."""
    result: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return result


def largest(x: Tensor) -> Tensor:
    """Return the maximum norms, which neither overflow nor underflow, keeping the axis."""
    return x.abs().amax(-1, keepdim=True)


def or_one(x: Tensor) -> Tensor:
    """Return x with 1 for each 0, as a divisor or a unit."""
    return x.masked_fill(x == 0, 1)


def typical(x: Tensor) -> Tensor:
    """Return each element's size. A zero has none, and borrows that of the largest in its row."""
    return torch.where(x == 0, or_one(largest(x)), x.abs())


def power_of_two(x: Tensor) -> Tensor:
    """Return the nearest, by which dividing adds no rounding error. Zero gets 1."""
    return x.log2().round().nan_to_num(0, 0, 0).exp2()


def length(x: Tensor) -> Tensor:
    """Return Euclidean norms, also where the squares leave the dtype's range."""
    if x.is_cpu and x.numel():  # Here a look at the plain norms waits for nothing.
        result = norm(x)
        low, high = (result, result) if result.numel() == 1 else torch.aminmax(result)
        if low.item() > 1e-15 and high.item() < 1e15:
            return result
    scale = largest(x).clamp_(min=torch.finfo(x.dtype).tiny)
    return norm(x / scale).mul_(scale)


def dot(x: Tensor, y: Tensor) -> Tensor:
    """Return xᴴy, keeping the axis."""
    return (x.conj() * y).sum(-1, keepdim=True)


def quotient(numerator: Tensor | float, denominator: Tensor) -> Tensor:
    """Divide, with 0 where that fails: a problem that has finished must not spoil the others."""
    return torch.nan_to_num(numerator / denominator, 0.0, 0.0, 0.0)


def epsilon(like: Tensor) -> float:
    return torch.finfo(like.dtype).eps


def probe(shape: Sequence[int], like: Tensor, seed: int = 0) -> Tensor:
    """Return fixed numbers in (−1, 1) with no pattern, without touching a random generator.

    Drawing from one is an error inside `vmap`.
    """
    count = math.prod(shape)
    numbers = (_kept_noise if count <= _KEPT_NOISE else _noise)(count, seed)
    return torch.tensor(numbers, dtype=like.dtype, device=like.device).reshape(tuple(shape))


def signs(like: Tensor, seed: int = 0) -> Tensor:
    """Return fixed numbers of either sign and of size 1 to 1.5, for the last axis."""
    noise = probe(like.shape[-1:], like.real, 100 + seed)
    return noise.sign().add_(noise, alpha=0.5).to(like.dtype)


def _noise(count: int, seed: int) -> NDArray[np.float64]:
    prime = 2**31 - 1
    state = np.arange(count, dtype=np.int64) + (12345 + 7654321 * seed) % prime
    for _ in range(3):
        state = (state % prime * 48271 % prime) ** 2 % prime + 1
    return state * (2 / prime) - 1


_kept_noise = functools.lru_cache(maxsize=32)(_noise)
