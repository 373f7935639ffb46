"""SciPy's `ndimage` interpolation, with its arguments, and differentiable to any order.

Tensors give tensors, and NumPy arrays give arrays. Coordinates are in pixels, first axis first.
"""

import dis
import inspect
from typing import NoReturn

from nthgrad.ndimage._filters import (
    gaussian_filter,
    gaussian_filter1d,
    spline_filter,
    spline_filter1d,
)
from nthgrad.ndimage._transforms import affine_transform, map_coordinates, rotate, shift, zoom

__all__ = [
    "affine_transform",
    "gaussian_filter",
    "gaussian_filter1d",
    "map_coordinates",
    "rotate",
    "shift",
    "spline_filter",
    "spline_filter1d",
    "zoom",
]


def __getattr__(name: str) -> NoReturn:
    message = f"nthgrad.ndimage has no {name!r}. For SciPy's other names, import scipy.ndimage."
    caller = inspect.currentframe().f_back  # type: ignore[union-attr]
    # `from … import` would replace the words of an AttributeError with its own.
    if caller and caller.f_code.co_code[caller.f_lasti] == dis.opmap["IMPORT_FROM"]:
        raise ImportError(message)
    raise AttributeError(message)
