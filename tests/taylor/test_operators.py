"""PyTorch's own samples of its operators, against nested JVPs."""

import itertools
import logging
import re
import warnings

import pytest
import torch
from torch.testing import assert_close

import nthgrad
from nthgrad._taylor import points, push
from nthgrad._taylor.carried import found_in
from tests.catalogue import samples

# One for each kind of rule. `make test-slow` takes them all.
QUICK = """add rsub div.no_rounding_mode pow atan2 lgamma clamp matmul addmm baddbmm cat index_put
    masked_fill constant_pad_nd diagonal unfold split as_strided sort cumprod var logsumexp softmax
    linalg.solve linalg.det linalg.cholesky linalg.pinv.singular
    exp2 fft.ifft fft.rfft nn.functional.conv1d nn.functional.layer_norm
    nn.functional.softplus nn.functional.bilinear nn.functional.linear"""

# These write twice or oddly, or have lengths of zero.
_NESTED = "_batch_norm|rrelu|polygamma|masked.norm|subgradients_at_zero"


def compare(function, tensors, order=3, gives_up=False):
    tensors = [t.to(torch.promote_types(t.dtype, torch.float64)) for t in tensors]
    directions = [torch.randn_like(t) for t in tensors]

    def along(t, call=function):
        torch.manual_seed(0)
        moved = (
            x + t * v + t * t * v.flip([*range(v.ndim)])
            for x, v in zip(tensors, directions, strict=True)
        )
        results = [
            y.to_dense()
            for y in found_in(call(*moved), torch.Tensor)
            if y.is_floating_point() or y.is_complex()
        ]
        results = [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in results]
        return torch.cat([t.new_zeros(2), *(y.flatten().double() for y in results)])

    def derivative(n, t, call):
        if not n:
            return along(t, call)
        return torch.func.jvp(lambda s: derivative(n - 1, s, call), (t,), (torch.ones(()),))[1]

    for call in filter(None, [function, function.in_place]):
        try:
            with nthgrad.any_order():
                expected = torch.stack(
                    [derivative(n, torch.zeros(()), call) for n in range(order + 1)]
                )
        except (NotImplementedError, RuntimeError):
            continue  # It is refused, or has no forward mode to compare with.

        def model(t, call=call):
            y = along(t, call)
            return y + 0 * t.data_ptr() if gives_up else y

        got = nthgrad.taylor(model, torch.zeros(()), torch.ones(()), order)
        is_known = expected.isfinite().all(0)
        for ours, theirs in zip(got[:, is_known], expected[:, is_known], strict=True):
            scale = max(1, theirs.abs().max().item())
            assert_close(ours, theirs, rtol=1e-6, atol=1e-6 * scale)
        yield call


def check(name, count, **options):
    with warnings.catch_warnings(action="ignore"):
        calls = samples.calls(name, torch.float64, count)
        return sum(len([*compare(*call, **options)]) for call in calls)


@pytest.mark.parametrize("name", QUICK.split())
@pytest.mark.usefixtures("one_pass")
@pytest.mark.thinned
def test_each_kind_of_rule(name):
    assert check(name, 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n in samples.ENTRIES if samples.dtypes(n, [torch.float64])])
def test_every_operator(name, caplog):
    with caplog.at_level(logging.INFO, "nthgrad"):
        check(name, 4)
    assert not caplog.text or re.search(_NESTED, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n in samples.ENTRIES if samples.dtypes(n, [torch.float64])])
def test_every_operator_is_replayed(name):
    check(name, 2, order=2, gives_up=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n in samples.ENTRIES if samples.dtypes(n, [torch.float64])])
def test_rows_are_never_taken_for_separate_when_they_interact(name, monkeypatch):
    """Each axis of the first tensor in turn holds the points, and each of the result's."""
    monkeypatch.setattr(push, "_require_separate", _give_up)
    with warnings.catch_warnings(action="ignore"):
        for function, (first, *others) in samples.calls(name, torch.float64, 4):
            for axis, out in itertools.product(range(first.ndim), range(4)):
                moved = first.movedim(axis, 0)

                def rows(
                    x, function=function, others=others, axis=axis, out=out, shape=moved.shape
                ):
                    torch.manual_seed(0)
                    y = function(x.view(shape).movedim(0, axis), *others)
                    return found_in(y, torch.Tensor)[0].movedim(out, 0)

                x = moved.reshape(len(moved), -1).contiguous()
                try:
                    y, pull = torch.func.vjp(rows, x)
                    if len(x) < 2 or y.shape[:1] != x.shape[:1]:
                        continue
                    nthgrad.partials(rows, x, (0,))
                except (_GaveUp, IndexError, NotImplementedError, RuntimeError):
                    continue
                points.require_separate(name, y, x, lambda seed, pull=pull: pull(seed)[0])


class _GaveUp(Exception):
    pass


def _give_up(*_):
    raise _GaveUp
