"""A convolution between an upsampling and a downsampling."""

from torch import Tensor

from nthgrad._core.arguments import check_count, check_floating, check_shape
from nthgrad.compat.stylegan.conv2d_gradfix import conv2d, conv_transpose2d
from nthgrad.filtering._fir.function import PerAxis, filter_size, read_sides, upfirdn2d

_NAME = "conv2d_resample"


def conv2d_resample(
    x: Tensor,
    w: Tensor,
    f: Tensor | None = None,
    up: int = 1,
    down: int = 1,
    padding: PerAxis = 0,
    groups: int = 1,
    flip_weight: bool = True,
    flip_filter: bool = False,
) -> Tensor:
    """Upsample with the filter `f`, convolve with `w`, and downsample with `f`.

    Args:
        padding: As in `upfirdn2d`, in pixels of the upsampled image. The filter's own is added.
        flip_weight: True correlates, as `conv2d` does.
    """
    for name, tensor in (("x", x), ("w", w)):
        check_shape(
            _NAME, name, check_floating(_NAME, name, tensor), "NCHW" if name == "x" else "OIHW"
        )
    for name, count in (("up", up), ("down", down), ("groups", groups)):
        check_count(_NAME, name, count)
    sides, kernel = [*read_sides(_NAME, padding)], w.shape[:1:-1]
    for axis, taps in enumerate(filter_size(_NAME, "f", f, x)[::-1]):
        sides[2 * axis] += (up > 1) * ((taps + up - 1) // 2) + (down > 1) * ((taps - down + 1) // 2)
        sides[2 * axis + 1] += (up > 1) * ((taps - up) // 2) + (down > 1) * ((taps - down) // 2)
    w = w if flip_weight else w.flip(2, 3)

    def filtered(
        x: Tensor, up: int = 1, down: int = 1, padding: PerAxis = 0, gain: int = 1
    ) -> Tensor:
        return upfirdn2d(x, f, up, down, padding, flip_filter, gain)

    # The filter and the convolution commute, so the convolution runs on the smaller image.
    if up == down == 1:
        if sides[::2] == sides[1::2] and min(sides) >= 0:
            return conv2d(x, w, padding=sides[2::-2], groups=groups)
        return conv2d(upfirdn2d(x, None, padding=sides), w, groups=groups)
    if up == 1 and kernel == (1, 1):
        return conv2d(filtered(x, 1, down, sides), w, groups=groups)
    if up == 1:
        return conv2d(filtered(x, padding=sides), w, stride=down, groups=groups)
    if kernel == (1, 1):
        x = filtered(conv2d(x, w, groups=groups), up, 1, sides, up**2)
    else:
        # A transposed convolution pads by its kernel less one, and omits the last pixel's zeros.
        swapped = w.flip(2, 3).unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
        rest = [n - kernel[side // 2] + (up if side % 2 else 1) for side, n in enumerate(sides)]
        x = filtered(conv_transpose2d(x, swapped, stride=up, groups=groups), 1, 1, rest, up**2)
    return filtered(x, 1, down) if down > 1 else x


def fma(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Return a · b + c."""
    return c.addcmul(a, b)
