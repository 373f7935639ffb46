"""A sampler's call with a fill, labels or a prefilter, which its family does not have."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._core import arguments
from nthgrad._jit.llvm.backend import serves_values_of
from nthgrad.sampling import _checks, _outside
from nthgrad.sampling._extras import coefficients
from nthgrad.sampling._lookup.function import check_labels, look_up
from nthgrad.sampling._lookup.query import Query
from nthgrad.sampling._prefilter import needs_prefilter


def with_extras(
    function: str,
    run: Callable[[Sequence[Any], tuple[Any, ...]], Sequence[Tensor]],
    input: Tensor,
    position: Tensor,
    options: tuple[Any, ...],
    fill: float | Tensor | None,
    prefilter: bool,
    labels: bool = False,
) -> Sequence[Tensor]:
    """`options` end with the mode, the padding, the alignment and the units."""
    source, (mode, padding, aligned, _) = _checks.SOURCES[function], options[-4:]
    prefilter = arguments.as_flag(function, "prefilter", prefilter)
    input, position = _checks.check_tensors(
        function, "input", input, _checks.POSITION_NAMES[source], position
    )
    if fill is not None and padding != "zeros":
        raise ValueError(f"{function}: padding_mode must be 'zeros' with a fill, got {padding!r}.")
    form = _checks.read_form(function, source, input, input.ndim - 2, options[-4:])
    labels, fill = arguments.as_flag(function, "labels", labels), arguments.plain_number(fill)
    tensors = input, position, *([fill] if isinstance(fill, Tensor) else [])
    is_value = function != "grid_sample_jet" and not (prefilter and needs_prefilter(mode))
    if not labels and not (is_value and fill is not None and serves_values_of(*tensors)):
        return _composed(
            function,
            lambda field, at: run((at, field), options),
            input,
            position,
            (mode, padding, aligned),
            fill,
            prefilter,
        )
    dtype = input.dtype if labels or input.is_floating_point() else position.dtype
    real = torch.promote_types(position.dtype if labels else dtype, torch.float32)
    if labels:
        fill = check_labels(function, input, prefilter, 0 if fill is None else fill)
    elif isinstance(fill, Tensor):
        fill = _outside.read_fill(function, fill, position.new_empty(0, input.shape[1], dtype=real))
    else:
        fill = arguments.as_real(function, "fill", fill)
    points = _checks.read_points(function, input, position, options[0])
    query = Query(source, (form.mode,) * form.dims, padding, form.aligned, form.in_pixels, labels)
    return [look_up(query, input, position, points, dtype, real, fill)]


def _composed(
    function: str,
    sample: Callable[[Tensor, Tensor], Sequence[Tensor]],
    input: Tensor,
    position: Tensor,
    options: tuple[str, str, bool | None],
    fill: _outside.Fill | None,
    prefilter: bool,
) -> Sequence[Tensor]:
    """`sample` gives the value, and perhaps its derivatives, of a field at some positions."""
    dtype = input.dtype if input.is_floating_point() else position.dtype
    real = torch.promote_types(dtype, torch.float32)
    position, prefilter = position.to(real), prefilter and needs_prefilter(options[0])
    if fill is None:
        field = coefficients(function, input.to(real), *options) if prefilter else input
        return [entry.to(dtype) for entry in sample(field, position)]
    vector = _outside.read_fill(function, fill, position.new_empty(0, input.shape[1]))
    finite = _outside.finite_part(vector)
    input = input.to(real) if input.is_floating_point() else input  # To round only once.

    def spread(vector: Tensor, like: Tensor) -> Tensor:
        return vector.view(-1, *[1] * (like.ndim - 2))

    field = coefficients(function, input - spread(finite, input), *options) if prefilter else input
    value, *slopes = (entry.to(real) for entry in sample(field, position))
    inside, *changes = sample(position.new_ones(()).expand(1, 1, *input.shape[2:]), position)
    if prefilter:  # The spline of input − fill is zero outside.
        value = value + spread(finite, value)
    else:
        slopes = [s - spread(finite, s) * change for s, change in zip(slopes, changes, strict=True)]
    value = _outside.blended(value, inside, spread(vector, value), is_added=prefilter)
    return [entry.to(dtype) for entry in (value, *slopes)]
