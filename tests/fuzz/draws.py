"""Random lengths, layouts and derivatives, and the comparison with the portable back end."""

from functools import partial

import torch
from torch.testing import assert_close

import nthgrad
from tests.derivatives import as_tuple, differentiate
from tests.memory import HOSTILE, guarded

DTYPES = [torch.float32] * 3 + [torch.float64] * 2 + [torch.float16, torch.bfloat16]
MODES = ["", "r", "r", "r", "f", "rr", "rf", "fr", "ff", "rrr", "frf"]
_AWKWARD = [1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 129, 255, 257, 2049]


def length(rng, most, least=1):
    """Favour short lengths, and those around the sizes of vectors, blocks and runs."""
    if rng.random() < 0.4:
        return rng.choice([n for n in _AWKWARD if least <= n <= most] or [least])
    return max(least, int((most + 1) ** rng.random()))


def maybe_empty(rng, count):
    return 0 if rng.random() < 0.01 else count


def with_hostile(rng, tensor, values=HOSTILE):
    share = rng.choice([0, 0, 0.02, 0.3])
    hostile = torch.tensor(values, dtype=torch.float64)[torch.randint(len(values), tensor.shape)]
    return tensor.where(torch.rand(tensor.shape) >= share, hostile.to(tensor.dtype))


def poisoned(rng, shape, strides, dtype):
    """Return a dense tensor of NaN, or of a huge integer, that touches a guard page."""
    if 0 in shape:
        return torch.empty_strided(shape, strides, dtype=dtype)
    return guarded(shape, strides, dtype, at_end=rng.random() < 0.6)


def place(rng, tensor, *, overlapping=True):
    """Copy a tensor to a random layout beside a guard page. Stride 0 changes its values."""
    axes = list(range(tensor.ndim))
    kind = rng.choice(["dense"] * 4 + ["channels last"] * 2 + ["permuted", "spaced", "expanded"])
    if kind == "channels last":
        axes = axes[:1] + axes[2:] + axes[1:2]
    elif kind != "dense" and rng.random() < 0.7:
        rng.shuffle(axes)
    strides, span = [0] * tensor.ndim, 1
    for axis in reversed(axes):
        if kind == "expanded" and overlapping and rng.random() < 0.4:
            tensor = tensor.narrow(axis, 0, min(1, tensor.shape[axis])).expand(tensor.shape)
            continue
        strides[axis] = span + (rng.choice([0, 1, span]) if kind == "spaced" else 0)
        span += strides[axis] * max(0, tensor.shape[axis] - 1)
    placed = poisoned(rng, (span,), (1,), tensor.dtype).as_strided(tensor.shape, strides)
    once = tuple(slice(None if stride else 1) for stride in strides)
    placed[once] = tensor[once]
    return placed


def compare(rng, function, arguments, modes, floor=1.0):
    """Take derivatives in some of the arguments on both back ends, and require agreement.

    `floor` is the size of the terms of a result that may cancel to nothing.
    """
    placed = partial(place, rng, overlapping="f" not in modes)  # PyTorch has no such dual tensors.
    arguments = [placed(argument) for argument in arguments]
    free = [i for i in range(len(arguments)) if rng.random() < 0.7] or [0]

    def current(*given):
        chosen = dict(zip(free, given, strict=True))
        return as_tuple(function(*(chosen.get(i, fixed) for i, fixed in enumerate(arguments))))

    variables = tuple(arguments[i] for i in free)
    outputs = current(*variables)
    for mode in modes:
        current = differentiate(current, len(variables), mode)
        seeded, outputs = (variables, outputs) if mode == "f" else (outputs, variables)
        variables += tuple(placed(torch.randn(t.shape).to(t.dtype)) for t in seeded)
    got = current(*variables)
    with nthgrad.backend("portable"):
        expected = current(*variables)

    epsilon = max(torch.finfo(argument.dtype).eps for argument in arguments)
    # Half precision is summed in float32, and rounded once for each term of a derivative.
    roundings = 2 ** (len(modes) + 1) if epsilon > 1e-4 else 500
    for mine, other in zip(got, expected, strict=True):
        finite = other[other.isfinite()].abs()
        scale = max(floor, finite.max().item() if finite.numel() else 0)
        assert_close(mine, other, rtol=0, atol=roundings * epsilon * scale, equal_nan=True)
