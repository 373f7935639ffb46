"""Faults that show only on other inputs than those given."""

import math

import pytest
import torch
import torch.nn.functional as F

from nthgrad import check
from tests.check.corpus.edge_kernels import EDGE_KERNELS, variance
from tests.check.corpus.entry import custom
from tests.check.corpus.kernel_entry import DTYPES, run_kernel
from tests.check.corpus.kernels import attention, plain_attention, randn


def found(report):
    return [(failure.range, failure.cause) for failure in report.failures]


def population_variance(x):
    return x.var(-1, correction=0)


@pytest.mark.parametrize("name", EDGE_KERNELS)
def test_correct_kernels_pass_in_every_dtype(name):
    for variant in EDGE_KERNELS[name].correct:
        for dtype in DTYPES:
            report = run_kernel(EDGE_KERNELS[name], variant, dtype, 0)
            assert report, str(report)


@pytest.mark.parametrize(
    ("name", "variant", "range", "cause"),
    [
        ("binary cross-entropy", "from probabilities", "large", "overflow"),
        ("soft cap", "cubic", "", "wrong value"),
        ("fake quantisation", "large epsilon", "", "wrong value"),
        ("batch norm", "one pass", "offset", "cancellation"),
        ("distances", "by a product", "offset", "cancellation"),
        ("max pool", "padded with zeros", "offset", "wrong at the end of an axis"),
        ("binary cross-entropy", "slopes of the pieces", "zeros", "wrong value"),
        ("transmittance", "divides", "zeros", "non-finite derivative"),
        ("distances", "equal points", "zeros", "non-finite derivative"),
        ("max pool", "ties counted twice", "ties", "slope at a kink that no side has"),
        ("masked mean", "empty rows", "masked", "non-finite derivative"),
        ("masked mean", "empty rows in the backward", "masked", "non-finite derivative"),
    ],
)
def test_a_fault_is_found_in_its_range(name, variant, range, cause):
    assert found(run_kernel(EDGE_KERNELS[name], variant, torch.float32, 0))[0] == (range, cause)


@pytest.mark.parametrize("order", [0, 1])
def test_an_epsilon_outside_the_root(order):
    def outside(x, w):
        return (x.float() / (x.float().square().mean(-1, True).sqrt() + 1e-5) * w).to(x.dtype)

    def inside(x, w):
        return (x.float() * (x.float().square().mean(-1, True) + 1e-5).rsqrt() * w).to(x.dtype)

    inputs = torch.randn(16, 64).bfloat16(), 1 + torch.rand(64).bfloat16()
    assert check.kernel(outside, inside, inputs, order=order).failures[0].range == "small"
    assert check.kernel(outside, inside, inputs, order=order, ranges="large")


class TestCancellation:
    def test_is_named_on_ordinary_inputs_and_on_offset_ones(self):
        x = torch.randn(30, 48)
        one_pass = variance("one pass")
        assert found(check.kernel(one_pass, population_variance, x)) == [("offset", "cancellation")]
        assert found(check.kernel(one_pass, population_variance, x + 1000)) == [
            ("", "cancellation")
        ]
        assert check.kernel(variance("plain"), population_variance, x + 1000)

    def test_is_not_a_wrong_formula_that_grows_with_the_offset(self):
        def padded(x):
            return population_variance(x) + (x.mean(-1) / 2000) ** 4

        report = check.kernel(padded, population_variance, torch.randn(30, 48) + 1000, order=0)
        assert found(report) == [("", "wrong value")]


class TestWithSizes:
    @staticmethod
    def inputs(batch=2, length=40):
        return randn(torch.float32, (batch, length, 8))

    @staticmethod
    def short_ones_overflow(x):
        return x.exp() / x.exp().sum(-1, True) if x.shape[1] < 16 else x.softmax(-1)

    def test_a_fault_that_needs_both_is_found_shrunk_and_replayed(self, tmp_path):
        functions = self.short_ones_overflow, lambda x: x.softmax(-1)
        assert check.kernel(*functions, self.inputs())
        report = check.kernel(*functions, self.inputs)
        assert report.failures[0].cause == "overflow"
        assert dict(report.sizes) == {"batch": 1, "length": 1}
        report.save_reproducer(path := tmp_path / "failure.pt")
        assert found(check.replay(path, *functions)) == found(report)
        assert not self.short_ones_overflow(torch.load(path)["point"]["x"]).isfinite().all()

    def test_allowing_overflow_leaves_out_the_far_ranges(self):
        x = self.inputs(length=4)
        assert check.kernel(self.short_ones_overflow, lambda x: x.softmax(-1), x, allow="overflow")

    @pytest.mark.parametrize("variant", ["plain", "PyTorch's"])
    def test_correct_attention_passes(self, variant):
        def inputs(length=20):
            return randn(torch.float32, *[(1, 2, length, 64)] * 3, scale=3)

        sizes = {"length": [1, 2, 3, 20]}
        assert check.kernel(attention(variant), plain_attention, inputs, sizes=sizes)


def test_a_masked_row_of_an_additive_mask():
    def guarded(x, mask):
        is_empty = mask.isinf().all(-1, True)
        return (x + mask.masked_fill(is_empty, 0)).softmax(-1) * ~is_empty

    def unguarded(x, mask):
        return (x + mask).softmax(-1)

    inputs = torch.randn(6, 6, requires_grad=True), torch.full((6, 6), -math.inf).triu(1)
    assert check.kernel(unguarded, guarded, inputs).failures[0].range == "masked"
    report = check.kernel(guarded, unguarded, inputs)
    assert report
    assert "the reference has no finite result" in report.notes[0]


@pytest.mark.parametrize(
    ("make", "holds"),
    [
        (lambda: torch.rand(5, 6), lambda t: ((t >= 0) & (t <= 1)).all()),
        (lambda: -torch.rand(5, 6), lambda t: (t <= 0).all()),
        (lambda: torch.randn(5, 6).softmax(-1), lambda t: (t.sum(-1) - 1).abs().max() < 1e-3),
        (lambda: F.normalize(torch.randn(5, 6)), lambda t: (t.norm(dim=1) - 1).abs().max() < 1e-3),
        (lambda: torch.randn(5, 6).sort().values, lambda t: (t.diff() > 0).all()),
        (lambda: (a := torch.randn(5, 5)) + a.T, lambda t: torch.equal(t, t.T)),
        (lambda: torch.randn(5, 5).tril(), lambda t: not t.triu(1).any()),
        (lambda: torch.arange(1.0, 7), lambda t: not t.frac().any()),
    ],
    ids=["share", "sign", "simplex", "unit", "sorted", "symmetric", "triangle", "count"],
)
def test_an_input_keeps_its_plain_traits(make, holds):
    """The kernel relies on the trait, and the reference does not."""

    def trusting(x, other):
        return x * other.sum() * bool(holds(other))

    inputs = torch.randn(9), make()
    assert check.kernel(trusting, lambda x, other: x * other.sum(), inputs, order=0)


def test_soft_targets_get_zeros_though_they_are_not_differentiated():
    inputs = torch.randn(6, 9, requires_grad=True), torch.randn(6, 9).softmax(-1)
    report = check.kernel(lambda x, p: x + p * p.log(), lambda x, p: x + p.xlogy(p), inputs)
    assert report.failures[0].range == "zeros"


def test_any_slope_at_a_kink_passes():
    x = torch.randn(8, 9)
    assert check.kernel(custom(torch.relu, lambda g, x: g * (x >= 0)), torch.relu, x)
    assert check.kernel(lambda x: x.amax(-1), lambda x: x.max(-1).values, x)
