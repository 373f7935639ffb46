"""One entry of OpInfo inside the block and outside it. Nothing that works outside may change."""

from contextlib import nullcontext

import torch
from torch.utils import _pytree

import nthgrad
from tests.catalogue import explained, samples

_DTYPES = torch.float64, torch.float32, torch.bfloat16, torch.complex128


def _dense(results):
    found = [t for t in _pytree.tree_leaves(results) if isinstance(t, torch.Tensor)]
    return [t if t.layout == torch.strided else t.to_dense() for t in found]


def _leaves(point):
    return [t.detach().requires_grad_() for t in point]


def _values(function, point):
    return function(*_leaves(point))


def _values_under_jvp(function, point):
    point = [t.clone() for t in point]  # A primal may not overlap itself.
    return torch.func.jvp(lambda *t: _inexact(function(*t)), (*point,), (*point,))[0]


def _inexact(results):
    return [t for t in _dense(results) if t.is_floating_point() or t.is_complex()]


def _gradients(create_graph):
    def gradients(function, point):
        leaves = _leaves(point)
        outputs = [t for t in _dense(function(*leaves)) if t.requires_grad]
        seeds = [torch.arange(t.numel()).cos().view(t.shape).to(t.dtype) for t in outputs]
        options = {"create_graph": create_graph, "materialize_grads": True}
        return torch.autograd.grad(outputs, leaves, seeds, **options)

    return gradients


# What to compare, and whether it must be the same to the last bit.
_ASPECTS = {
    "values": (_values, True),
    "values under jvp": (_values_under_jvp, True),
    "gradient": (_gradients(False), False),
    "gradient with a graph": (_gradients(True), False),
}


def _outcome(block, run, *arguments):
    torch.manual_seed(0)
    try:
        with block():
            return _dense(run(*arguments))
    except Exception as error:
        return error


def _difference(got, expected, is_exact):
    if isinstance(got, Exception):
        return f"raises {str(got).splitlines()[0][:110]}"
    for a, b in zip(got, expected, strict=True):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return f"gives {a.dtype} {a.shape} for {b.dtype} {b.shape}"
        steps = zip(a.shape, a.stride(), b.stride(), strict=True)
        if is_exact and a.numel() and any(size > 1 and one != other for size, one, other in steps):
            return f"gives the strides {a.stride()} for {b.stride()}"
        is_whole = not (b.is_floating_point() or b.is_complex())
        if (is_exact or is_whole) and not torch.allclose(a, b, 0, 0, equal_nan=True):
            return "gives other values"
        if (
            not (is_exact or is_whole) and (counts := b.isfinite()).any()
        ):  # A gradient may become finite.
            slack = torch.finfo(b.dtype).eps ** 0.5 * b[counts].abs().max().clamp(min=1)
            if not (a - b)[counts].abs().max() <= slack:
                return "gives other values"
    return None


def findings(name, count):
    """Return {call: {aspect: difference}}."""
    found, aspects = {}, _ASPECTS
    if explained.has_wrong_gradient_outside(name):
        aspects = {aspect: pair for aspect, pair in aspects.items() if "gradient" not in aspect}
    if explained.agrees_only_to_rounding(name):
        aspects = {aspect: (run, False) for aspect, (run, _) in aspects.items()}
    for dtype in samples.dtypes(name, [d for d in _DTYPES if not explained.is_coarser(name, d)]):
        calls = samples.calls(name, dtype, count, False, not explained.draws_its_own_mask(name))
        for number, (function, point) in enumerate(calls):
            for variant in filter(None, (function, function.in_place)):
                label = f"{dtype} sample {number}{', in place' * (variant is not function)}"
                for aspect, (run, is_exact) in aspects.items():
                    expected = _outcome(nullcontext, run, variant, point)
                    if not isinstance(expected, Exception):
                        got = _outcome(nthgrad.any_order, run, variant, point)
                        if text := _difference(got, expected, is_exact):
                            found.setdefault(label, {})[aspect] = text
    for number, (function, point) in enumerate(samples.bad_calls(name)):
        expected, got = (
            _outcome(b, _values, function, point) for b in (nullcontext, nthgrad.any_order)
        )
        if isinstance(expected, Exception) and repr(got) != repr(expected):
            found[f"bad call {number}"] = {"error": f"gives {repr(got)[:110]}"}
    return found
