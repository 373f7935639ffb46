"""The textbook reference, with what docs/sampling.md says of ties and of non-finite numbers."""

from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F

from tests.sampling import reference

FAR = 2.0**14  # Outside every image that is drawn, in pixels too.
REPEATING = ("reflection", "circular")
_at_pixels = reference.at_pixels


def without_position(coordinates, size, padding, aligned):
    """Mark the points that count as NaN. Coordinates come last, x first."""
    flat = torch.tensor([aligned and length == 1 for length in reversed(size)])
    return (coordinates.isnan() | (coordinates.isinf() & (flat | (padding in REPEATING)))).any(-1)


def tame(position):
    """Replace NaN, whose points are masked, and bring huge numbers to where indices can follow."""
    return position.nan_to_num(0).clamp(-FAR, FAR)


def _move_inside(x, length, padding, aligned):
    """Pad as PyTorch does for "nearest" and "bilinear": by moving the point into the image."""
    moved, slope = x.detach(), torch.ones_like(x)
    if padding == "reflection" and length > 1:
        edge, span = (0, length - 1) if aligned else (-0.5, length)
        phase = (moved - edge) % (2 * span)
        moved, slope = edge + span - (phase - span).abs(), (span - phase).sign()
    slope = slope * ((moved > 0) & (moved < length - 1))
    return moved.clamp(0, length - 1) + slope * (x - x.detach())


def _documented(image, pixels, mode, padding, aligned, *, lost, tracing):
    size = image.shape[2:]
    if mode in ("nearest", "bilinear") and padding in ("border", "reflection"):
        # Moving the point differs from padding its taps only at ties, and in taps of weight zero.
        pixels = [
            _move_inside(x, length, padding, aligned).where((x.detach() % 0.5 == 0) | tracing, x)
            for x, length in zip(pixels, size, strict=True)
        ]
    if tracing and padding == "zeros":  # Real zeros, since a weight of zero would let NaN through.
        # An even shift, so that ties still go to the same pixel.
        image, pixels, padding = F.pad(image, [2, 2] * len(size)), [x + 2 for x in pixels], "border"
    return _at_pixels(image, pixels, mode, padding, aligned).where(~lost[:, None], 0)


def operator(name, options, lost, *, tracing=False):
    """Return the reference's function `name`, in which the `lost` points contribute nothing.

    With `tracing`, a NaN in the data reaches every tap of its stencils and nothing else.
    """

    def function(data, position):
        at_pixels = partial(_documented, lost=lost, tracing=tracing)
        with mock.patch.object(reference, "at_pixels", at_pixels):
            return getattr(reference, name)(data, position, *options)

    return function
