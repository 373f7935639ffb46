"""Random lengths, layouts and derivatives, and their comparison with a reference."""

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


def place(rng, tensor, *, overlapping=True, mostly_dense=False):
    """Copy a tensor to a random layout beside a guard page. Stride 0 changes its values."""
    axes = list(range(tensor.ndim))
    kind = rng.choice(["dense"] * 4 + ["channels last"] * 2 + ["permuted", "spaced", "expanded"])
    if mostly_dense and rng.random() < 0.9:
        kind = "dense"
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


class Derivative:
    """Nested derivatives in some of the arguments. `tensors` holds those, then the seeds.

    A tensor's space is the index of the argument that it is shaped like, or of the output,
    counting on from the arguments.
    """

    def __init__(self, rng, function, arguments, modes, *, overlapping=True, mostly_dense=False):
        overlapping = overlapping and "f" not in modes  # PyTorch has no such dual tensors.
        placed = partial(place, rng, overlapping=overlapping, mostly_dense=mostly_dense)
        self.tensors = [placed(argument) for argument in arguments]
        self.free = [i for i in range(len(arguments)) if rng.random() < 0.7] or [0]
        self._count, self._steps = len(arguments), []

        models = [*self.tensors, *as_tuple(function(*self.tensors))]
        variables, results = self.free, list(range(self._count, len(models)))
        self.tensor_spaces = list(range(self._count))
        for mode in modes:
            self._steps.append((len(variables), mode))
            seeded, results = (variables, results) if mode == "f" else (results, variables)
            variables = variables + seeded
            self.tensor_spaces += seeded
            self.tensors += [placed(torch.randn(models[i].shape).to(models[i])) for i in seeded]
        self.result_spaces = results

    def of(self, function, tensors):
        arguments, seeds = tensors[: self._count], tensors[self._count :]

        def current(*given):
            chosen = dict(zip(self.free, given, strict=True))
            return as_tuple(function(*(chosen.get(i, fixed) for i, fixed in enumerate(arguments))))

        for count, mode in self._steps:
            current = differentiate(current, count, mode)
        return current(*(arguments[i] for i in self.free), *seeds)

    def tolerance(self, expected, floor):
        """`floor` is the size of the terms of a result that may cancel to nothing."""
        epsilon = max(torch.finfo(tensor.dtype).eps for tensor in self.tensors[: self._count])
        # Half precision is summed in float32, and rounded once for each term of a derivative.
        roundings = 2 ** (len(self._steps) + 1) if epsilon > 1e-4 else 500
        finite = expected[expected.isfinite()].abs()
        return roundings * epsilon * max(floor, finite.max().item() if finite.numel() else 0)


def assert_within(got, expected, tolerance):
    assert_close(got, expected, rtol=0, atol=tolerance, equal_nan=True)


def compare(rng, function, arguments, modes, floor=1.0, reference=None, **layouts):
    """Take derivatives in some of the arguments, and hold them to `reference` in float64.

    No reference says what becomes of hostile numbers, so those must do as on the portable back end.
    """
    derivative = Derivative(rng, function, arguments, modes, **layouts)
    got, tensors = derivative.of(function, derivative.tensors), derivative.tensors
    if reference and all(t.numel() and t.abs().max() < 1e4 for t in tensors):
        expected = derivative.of(reference, [t.double().contiguous() for t in tensors])
    else:
        with nthgrad.backend("portable"):
            expected = derivative.of(function, tensors)
    for mine, other in zip(got, expected, strict=True):
        assert_within(mine.double(), other.double(), derivative.tolerance(other, floor))


def if_affordable(reference, products, modes):
    """A reference keeps all its products in memory, and each derivative triples them."""
    return reference if products * 3 ** len(modes) < 1e8 else None
