"""SciPy's `ndimage` interpolation, with its arguments, and differentiable to any order.

Tensors give tensors, and NumPy arrays give arrays. Coordinates are in pixels, first axis first.
"""

from nthgrad.ndimage._filters import gaussian_filter, spline_filter, spline_filter1d
from nthgrad.ndimage._transforms import affine_transform, map_coordinates, rotate, shift, zoom

__all__ = [
    "affine_transform",
    "gaussian_filter",
    "map_coordinates",
    "rotate",
    "shift",
    "spline_filter",
    "spline_filter1d",
    "zoom",
]
