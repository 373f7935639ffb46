"""Checks on the tensors that solvers take."""

import torch
from torch import Tensor

from nthgrad._core.arguments import check_dense

DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)


RANDOM = "fcn gives other values at the same point. Draw its random numbers beforehand."


def check_dtype(function: str, name: str, dtype: object) -> None:
    if dtype not in DTYPES:
        raise TypeError(
            f"{function}: {name} must have dtype float32, float64, complex64 or complex128, "
            f"got {dtype}."
        )


def check_tensor(function: str, name: str, value: object) -> Tensor:
    """Require a dense real or complex tensor in single or double precision."""
    tensor = check_dense(function, name, value)
    check_dtype(function, name, tensor.dtype)
    return tensor


def check_params(function: str, params: object) -> None:
    if not isinstance(params, (tuple, list)):
        raise TypeError(
            f"{function}: params must be a tuple or a list, got {type(params).__name__}. "
            "Write a single one as (value,)."
        )


def check_finite(function: str, name: str, value: Tensor) -> None:
    """For plain tensors only."""
    # A sum is much the quicker test, but can overflow.
    if not (value.sum().isfinite() or value.isfinite().all()):
        raise ValueError(f"{function}: {name} must be finite, got a NaN or an infinity.")
