"""Random calls of the sampling kernels, against the textbook reference in float64."""

import math
from typing import NamedTuple

import torch

import nthgrad
from tests.fuzz import draws, oracle, scenes
from tests.memory import HOSTILE
from tests.sampling import reference
from tests.sampling.cases import OPERATORS

_NON_FINITE = [math.nan, math.inf, -math.inf]


class Call(NamedTuple):
    operator: str
    mode: str
    padding: str
    aligned: bool
    order: int  # Of a jet.
    modes: str  # The derivatives to take.
    dtype: torch.dtype
    scene: str
    batch: int
    channels: int
    size: list[int]
    points: list[int]
    is_everyday: bool  # 2D float32, with few channels in contiguous tensors.

    @property
    def options(self):
        extra = {"grid_splat": self.size, "warp_affine": self.points, "grid_sample_jet": self.order}
        first = [extra[self.operator]] if self.operator in extra else []
        return *first, self.mode, self.padding, self.aligned

    @property
    def gain(self):
        """What each derivative in the position multiplies a result by."""
        return 1 if self.operator == "warp_flow" else max(1, max(self.size) / 2)

    @property
    def is_affordable(self):
        """The reference takes a minute for the deepest derivatives of 27 or 64 taps."""
        is_short = len(self.size) < 3 or self.mode in ("nearest", "bilinear")
        return is_short or self.order + len(self.modes) < 4

    @property
    def layouts(self):
        # Stride 0 makes a sum's terms equal, so its rounding errors add up instead of cancelling.
        return {"overlapping": math.prod(self.points) <= 1000, "mostly_dense": self.is_everyday}

    def run(self, data, position):
        return getattr(nthgrad, self.operator)(data, position, *self.options)


def _draw_call(rng):
    if is_everyday := rng.random() < 0.5:
        operator, dims, dtype = rng.choice(["grid_sample"] * 7 + OPERATORS), 2, torch.float32
        mode = rng.choice(["bilinear", "bilinear", "nearest", "bicubic"])
        modes, channels = rng.choice(["", "r"] * 5 + draws.MODES), rng.randint(1, 8)
    else:
        operator, dims, dtype = rng.choice(OPERATORS), rng.randint(1, 3), rng.choice(draws.DTYPES)
        mode, modes = rng.choice(reference.MODES), rng.choice(draws.MODES)
        channels = draws.maybe_empty(rng, draws.length(rng, 70))
    padding, aligned = rng.choice(["zeros", *reference.PADDINGS]), rng.random() < 0.5
    order, scene = rng.randint(0, 2) * (operator == "grid_sample_jet"), rng.choice(scenes.KINDS)

    # The reference keeps every tap of every point, several times over for each derivative.
    depth = order + len(modes)
    most = (5000, 70, 17)[dims - 1] // (1 if channels < 10 else 2) // (1 if depth < 3 else 2)
    if dtype == torch.float16:  # Powers of the size must stay in range.
        most = min(most, int(2000 ** (1 / (1 + depth))))
    size = scenes.lengths(rng, dims, most, may_be_large=is_everyday and depth < 2)
    points = [draws.maybe_empty(rng, n) for n in scenes.point_counts(rng, scene, size, most)]
    if operator == "warp_flow":
        points = size
    elif operator == "warp_affine" and rng.random() < 0.6:  # The lattice is then exact.
        points = [2 ** (max(n, 1).bit_length() - 1) + aligned for n in points]
    is_small = max(math.prod(size), math.prod(points)) * channels < 2000
    batch = draws.maybe_empty(rng, draws.length(rng, 20 if is_small and depth < 3 else 3))
    shape = batch, channels, size, points
    return Call(operator, mode, padding, aligned, order, modes, dtype, scene, *shape, is_everyday)


def _draw_position(rng, call):
    if call.operator == "warp_affine":
        return scenes.transforms(rng, call.scene, call.batch, len(call.size))
    grid = scenes.grid(rng, call.scene, call.batch, call.size, call.points, call.aligned)
    if call.operator != "warp_flow":
        return grid
    pixels = reference.to_pixels(grid, call.size, call.aligned)
    indices = torch.meshgrid(*map(torch.arange, call.size), indexing="ij")
    return torch.stack([x - i for x, i in zip(pixels, indices, strict=True)][::-1], 1)


def _make_exact(call, position):
    """Drop the bits that could be rounded on the way to a pixel, by any order of operations."""
    largest = position.abs().max().item() if position.numel() else 0
    bits = 40 if call.dtype == torch.float64 else 23
    if call.operator == "warp_affine":
        largest *= len(call.size) + 1
        bits -= max(call.points).bit_length() - 1
    longest = max(call.size)
    reach = largest + longest if call.operator == "warp_flow" else (largest + 1) * longest
    unit = 2.0 ** (math.ceil(math.log2(reach + 8)) - bits)
    return (position / unit).round() * unit


def _is_decided(call, position):
    """Whether rounding cannot matter. An affine lattice in thirds, say, is never exact."""
    steps = [max(1, length - call.aligned) for length in call.points]
    if call.operator != "warp_affine" or all(n.bit_count() == 1 for n in steps):
        return True
    if 0 in (call.batch, *call.points):
        return False
    grid = reference.affine_grid(position.double(), call.points, call.aligned)
    halves = 2 * torch.stack(reference.to_pixels(grid, call.size, call.aligned))
    # Near the origin rounding is slight, and must only not carry a point into another cell.
    return bool(halves.abs().max() < 100 and (halves - halves.round()).abs().min() > 1e-4)


def _with_hostile(rng, call, position):
    """Add the hostile coordinates whose results do not depend on rounding."""
    huge = [] if call.padding in oracle.REPEATING else [x for x in HOSTILE if abs(x) > oracle.FAR]
    if call.operator != "warp_affine":
        return draws.with_hostile(rng, position, _NON_FINITE + huge)
    shifts = draws.with_hostile(rng, position[..., -1:], _NON_FINITE + huge)
    return torch.cat([position[..., :-1], shifts], -1)


def _lost_points(call, position):
    """Return the points without a position, and their entries in `position`."""
    if call.operator == "warp_flow":
        lost = oracle.without_position(position.movedim(1, -1), call.size, call.padding, False)
        return lost, lost[:, None]
    if call.operator != "warp_affine":
        lost = oracle.without_position(position, call.size, call.padding, call.aligned)
        return lost, lost[..., None]
    lost = oracle.without_position(position[..., -1], call.size, call.padding, call.aligned)
    return lost.view(-1, *[1] * len(call.size)), lost.view(-1, 1, 1) & (0 not in call.points)


def _spoil(rng, tensors):
    """Make a few entries of one tensor infinite or NaN."""
    tensor = rng.choice(tensors)
    for _ in range(rng.choice([1, 1, 3, 10]) * bool(tensor.numel())):
        # Corners and edges are what a clamped or masked tap would read.
        index = tuple(rng.choice([0, n - 1, rng.randrange(n)]) for n in tensor.shape)
        tensor[index] = rng.choice(_NON_FINITE)


def _expect(call, derivative, lost):
    """Yield each result with zeros for non-finite data, where those reach, and their effect."""
    data, position, *seeds = (tensor.double().contiguous() for tensor in derivative.tensors)
    tensors = data, oracle.tame(position), *seeds

    def evaluate(fill, tracing=False):
        function = oracle.operator(call.operator, call.options, lost, tracing=tracing)
        return derivative.of(function, [t.where(t.isfinite(), fill(t)) for t in tensors])

    clean = traced = moved = evaluate(lambda _: 0)
    if not all(tensor.isfinite().all() for tensor in tensors):
        traced, moved = evaluate(lambda _: math.nan, True), evaluate(torch.randn_like)
    for expected, reached, other in zip(clean, traced, moved, strict=True):
        yield expected, reached.isnan(), (other - expected).abs()


def _compare(rng, call, data, position):
    derivative = draws.Derivative(rng, call.run, [data, position], call.modes, **call.layouts)
    if rng.random() < 0.25:
        pairs = zip(derivative.tensors, derivative.tensor_spaces, strict=True)
        _spoil(rng, [tensor for tensor, space in pairs if space != 1])
    lost, lost_position = _lost_points(call, derivative.tensors[1])
    at_points, at_pixels = lost[:, None], torch.tensor(False)
    # For the data, the position, and each output.
    masks = [at_pixels, lost_position, at_points, at_points[..., None], at_points[..., None, None]]
    if call.operator == "grid_splat":
        masks = [at_points, lost_position, at_pixels]

    results = derivative.of(call.run, derivative.tensors), derivative.result_spaces
    for got, space, (expected, reached, moved) in zip(
        *results, _expect(call, derivative, lost), strict=True
    ):
        assert got.dtype == (position if space == 1 else data).dtype
        slopes = len(call.modes) - (call.modes.endswith("r") and space != 1)
        floor = call.gain ** (call.order + slopes * (1 in derivative.free))
        tolerance, is_lost = derivative.tolerance(expected, floor), masks[space].expand_as(got)
        if call.channels and len(call.modes) < 2:  # Beyond that, a result may have no terms at all.
            assert got[is_lost].isnan().all(), "a point without a position must give NaN"
        # A tap whose weight is zero may pass on a non-finite number or not. Any other must.
        is_excused = (is_lost | reached) & ~got.isfinite()
        assert is_excused[moved > tolerance].all(), "a non-finite number was lost"
        draws.assert_within(got.double().where(~is_excused, expected), expected, tolerance)


def case(rng):
    call = _draw_call(rng)
    shape = call.points if call.operator == "grid_splat" else call.size
    data = torch.randn(call.batch, call.channels, *shape, dtype=torch.float64).to(call.dtype)
    dtype = rng.choice([call.dtype, torch.promote_types(call.dtype, torch.float32)])
    position = _draw_position(rng, call)
    exact = _make_exact(call, position).to(dtype)
    try:
        if rng.random() < 0.9 and call.is_affordable and _is_decided(call, exact):
            _compare(rng, call, data, _with_hostile(rng, call, exact))
        else:  # Where rounding picks the cell, the promise is that all back ends pick the same.
            arguments = [data, draws.with_hostile(rng, position.to(dtype))]
            floor = call.gain ** (call.order + len(call.modes))
            draws.compare(rng, call.run, arguments, call.modes, floor, **call.layouts)
    except Exception as error:
        error.add_note(str(call))
        raise
