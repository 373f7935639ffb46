"""Drawn calls of `ndimage`, and what SciPy makes of them where it has no fault."""

import numpy as np
import scipy.ndimage

from tests.fuzz import draws

MODES = [
    "reflect",
    "grid-mirror",
    "constant",
    "grid-constant",
    "nearest",
    "mirror",
    "grid-wrap",
    "wrap",
]


def drawn_call(name, rng, numbers, most_pixels=0):
    """Return the input's shape, the other arguments, and the options."""
    most = 3 if name in ("map_coordinates", "affine_transform") else 4
    dims = rng.randint(1 + (name == "rotate"), most)
    mode, order = rng.choice(MODES), rng.randint(0, 5)
    # On short axes, SciPy starts its recursive filter inexactly for these modes.
    least = (
        18 if mode in ("reflect", "grid-mirror") or ("filter" in name and mode == "nearest") else 1
    )
    dims = min(dims, 2) if least > 1 else dims
    shape = [rng.randint(least, least + (40 if dims == 1 else 7)) for _ in range(dims)]
    if most_pixels:
        shape = [
            draws.length(rng, max(least, int(most_pixels ** (1 / dims))), least) for _ in shape
        ]
    options = {
        "mode": mode,
        "order": order,
        "cval": rng.choice([0, -3.5]),
        "prefilter": rng.random() < 0.7,
    }
    if name == "map_coordinates":
        points = numbers.uniform(-2, 3, (dims, 40)) * np.array(shape)[:, None]
        return shape, [rng.choice([points, points / 4, np.round(points / 2) / 2])], options
    if name == "affine_transform":
        matrix = np.eye(dims) + numbers.normal(0, 0.4, (dims, dims))
        matrix = rng.choice([matrix, np.diag(np.diag(matrix)), np.round(matrix * 2) / 2])
        offset = rng.choice([0, numbers.normal(0, 3, dims)])
        return shape, [matrix, offset, rng.choice([None, [n + 2 for n in shape]])], options
    if name == "zoom":
        options["grid_mode"] = rng.random() < 0.5
        return shape, [[rng.choice([1, 2, rng.uniform(0.6, 2)]) for _ in shape]], options
    if name == "shift":
        return shape, [[rng.choice([0, 1, -0.5, rng.gauss(0, 5)]) for _ in shape]], options
    if name == "rotate":
        angle = rng.choice([90, -180, rng.uniform(-400, 400)])
        return shape, [angle, rng.sample(range(dims), 2), rng.random() < 0.5], options
    if name == "gaussian_filter1d":
        del options["prefilter"]
        options["order"] = rng.randint(0, 2)
        return shape, [rng.uniform(0.3, 9), rng.randrange(-dims, dims)], options
    if name == "gaussian_filter":
        del options["prefilter"]
        options["order"] = [rng.choice([0, 0, 1, 2, 3]) for _ in shape]
        return shape, [[rng.choice([0, rng.uniform(0.3, 4)]) for _ in shape]], options
    axis = [rng.randrange(-dims, dims)] if name.endswith("1d") else []
    return shape, [max(2, order), *axis], {"mode": mode}


def by_scipy(name, image, arguments, options):
    function, cval = getattr(scipy.ndimage, name), options.get("cval", 0)
    if name == "gaussian_filter" and options["mode"].endswith("constant") and cval:
        # SciPy takes the slope of the outside to be `cval` again in the next pass.
        margins = [int(4 * sigma + 0.5) for sigma in arguments[0]]
        padded = np.pad(image.astype(float), [(n, n) for n in margins], constant_values=cval)
        inner = (slice(n, n + length) for n, length in zip(margins, image.shape, strict=True))
        return function(padded, *arguments, **options)[(*inner,)]
    if name == "zoom" and options["mode"] == "constant" and not options["grid_mode"]:
        return function(image, *arguments, **options | {"mode": "mirror"})  # No pixel is outside.
    return function(image, *arguments, **options)
