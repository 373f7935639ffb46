import tempfile

import pytest
import torch
import torch.nn.functional as F

from nthgrad import check
from tests.check.corpus.entry import custom, normal, raw_memory
from tests.check.corpus.kernel_entry import DTYPES, run_kernel, without_tail
from tests.check.corpus.kernels import KERNELS, randn

VARIANTS = [
    (name, variant)
    for name, kernel in KERNELS.items()
    for variant in kernel.correct + kernel.faulty
]


def causes(report):
    return [failure.cause for failure in report.failures]


def beyond(tensor, offset):
    """View the one element at `offset` from the tensor's start, where its storage has one."""
    place = tensor.storage_offset() + offset
    has_room = (place + 1) * tensor.element_size() <= tensor.untyped_storage().nbytes()
    return tensor.detach().as_strided((), (), place) if has_room else tensor.new_zeros(())


@pytest.mark.parametrize(("name", "variant"), VARIANTS)
@pytest.mark.thinned
def test_the_corpus_is_judged_right_in_every_dtype(name, variant):
    expected = "pass" if variant in KERNELS[name].correct else "fail"
    for dtype in DTYPES:
        assert run_kernel(KERNELS[name], variant, dtype, 0).verdict == expected, dtype


@pytest.mark.parametrize(
    ("name", "variant", "cause", "words"),
    [
        ("attention", "mask of the last tile", "wrong at the end of an axis", "dq, rows 48 to 49"),
        ("attention", "1% in dq", "constant factor", "dq: it is 1.01"),
        ("attention", "no maximum", "overflow", "40 times larger"),
        ("RMSNorm", "cotangent strides", "assumed strides", "cotangent is transposed"),
        ("scan", "first state", "wrong value", "dgates, row 0 of axis 0"),
    ],
)
def test_a_failure_says_why_and_where(name, variant, cause, words):
    (failure,) = run_kernel(KERNELS[name], variant, torch.bfloat16, 0).failures
    assert failure.cause == cause
    assert words in failure.detail


def test_every_wrong_gradient_is_named():
    report = run_kernel(KERNELS["attention"], "no delta", torch.bfloat16, 0)
    assert [failure.output for failure in report.failures] == ["grad(q)", "grad(k)"]


def test_a_module_lends_its_parameters_to_the_reference():
    ours, theirs = torch.nn.Linear(8, 5), torch.nn.Linear(8, 5)
    report = check.kernel(ours, theirs, torch.randn(9, 8))
    assert report
    assert "grad(weight)" in [row.name for row in report.comparisons]


def test_a_reference_may_lack_float64():
    def reference(x):
        return x @ torch.ones(6, 2)

    x = torch.randn(20, 6)
    assert check.kernel(lambda x: x.sum(1, True).expand(-1, 2), reference, x)
    assert not check.kernel(lambda x: x.sum(1, True).expand(-1, 2) * 1.01, reference, x)


def test_rtol_accepts_an_approximation():
    def rough(x):
        return x.exp() * 1.001

    assert not check.kernel(rough, torch.exp, normal(50))
    assert check.kernel(rough, torch.exp, normal(50), rtol=2e-3)


def test_order_0_needs_no_backward():
    def forward_only(x):
        return x.detach().sin()

    assert causes(check.kernel(forward_only, torch.sin, normal(9))) == ["missing derivative"]
    assert check.kernel(forward_only, torch.sin, normal(9), order=0)


class TestSizes:
    @staticmethod
    def inputs(rows=4, columns=32):
        return randn(torch.bfloat16, (rows, columns))

    def test_a_failing_shape_is_found_and_shrunk(self):
        def backward(g, x):
            return (without_tail(g, 16, 1) if x.shape[1] > 40 else g) * x.cos()

        report = check.kernel(custom(torch.sin, backward), torch.sin, self.inputs)
        assert dict(report.sizes) == {"rows": 1, "columns": 41}
        assert report.failures[0].where == "rows 32 to 40 of axis 1"

    def test_size_1_is_tried(self):
        report = check.kernel(lambda x: x.sin().squeeze(0), torch.sin, self.inputs)
        assert (causes(report), dict(report.sizes)["rows"]) == (["different outputs"], 1)

    def test_sizes_keep_to_the_values_given(self):
        seen = set()

        def sine(x):
            seen.add(x.shape)
            return x.sin()

        assert check.kernel(sine, torch.sin, self.inputs, sizes={"rows": [2], "columns": [16, 48]})
        assert seen == {(2, 16), (2, 48)}

    def test_a_refused_size_is_a_note(self):
        def even_only(x):
            assert x.shape[1] % 2 == 0, "an even width"
            return x.sin()

        report = check.kernel(even_only, torch.sin, self.inputs, sizes={"rows": [3]})
        assert report
        assert "an even width" in " ".join(report.notes)

    def test_a_kernel_that_refuses_every_size_fails(self):
        def never(x):
            raise NotImplementedError

        assert causes(check.kernel(never, torch.sin, self.inputs)) == ["raises an error"]

    def test_the_smallest_failure_replays(self, tmp_path, monkeypatch):
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
        with pytest.raises(check.CheckError, match="rows=1, columns=1"):
            check.assert_kernel(torch.cos, torch.sin, self.inputs)
        (path,) = tmp_path.glob("nthgrad-*.pt")
        assert check.replay(path, torch.cos, torch.sin).verdict == "fail"
        assert check.replay(path, torch.sin, torch.sin).verdict == "pass"


class TestMemory:
    def test_a_masked_read_past_the_end_is_found(self):
        report = check.kernel(lambda x: x + 0 * beyond(x, x.numel()), torch.clone, normal(8))
        assert causes(report) == ["out of bounds"]

    def test_a_write_past_the_end_is_found(self):
        def writes(x):
            if x.is_contiguous():
                beyond(x, x.numel()).data.zero_()
            return x.clone()

        assert causes(check.kernel(writes, torch.clone, normal(8))) == ["out of bounds"]

    def test_assumed_alignment_is_found(self):
        def aligned(x):
            return x.roll(x.contiguous().data_ptr() % 16 // x.element_size())

        report = check.kernel(aligned, torch.clone, normal(8))
        assert "unaligned" in report.failures[0].detail

    def test_the_strides_of_an_integer_input_count(self):
        def gather(x, index):
            return x[raw_memory(index)]

        report = check.kernel(
            gather, lambda x, i: x[i], (normal(12), torch.randperm(12).view(3, 4))
        )
        assert causes(report) == ["assumed strides"]


@pytest.mark.parametrize(
    "run",
    [
        lambda fn, **options: check.derivatives(fn, normal(9), 1, modes="reverse", **options),
        lambda fn, **options: check.kernel(fn, torch.sin, normal(9), **options),
    ],
)
def test_a_broken_contract_can_be_waived_and_hides_no_formula(run):
    def overwriting(factor):
        return custom(torch.sin, lambda g, x: g.mul_(factor * x.cos()))

    assert causes(run(overwriting(3))) == ["mutated argument", "constant factor"]
    assert causes(run(overwriting(3), allow="mutated argument")) == ["constant factor"]
    assert run(overwriting(1), allow=["mutated argument"])


def test_parity_takes_allow_too():
    strided = custom(torch.sin, lambda g, x: raw_memory(g) * x.cos())
    x = randn(torch.bfloat16, (6, 9))
    assert causes(check.parity(strided, torch.sin, x)) == ["assumed strides"]
    assert check.parity(strided, torch.sin, x, allow="assumed strides")


@pytest.mark.parametrize(
    ("name", "variant", "verdict"),
    [
        ("RMSNorm", "bfloat16 sum", "fail"),
        ("attention", "1% in dq", "fail"),
        ("attention", "plain", "pass"),
    ],
)
def test_parity_sees_through_bfloat16(name, variant, verdict):
    kernel = KERNELS[name]
    inputs = kernel.inputs(torch.bfloat16)
    report = check.parity(
        kernel.build(variant), kernel.reference, inputs, reference_dtype=torch.float64
    )
    assert report.verdict == verdict


def test_parity_passes_fused_attention_with_large_logits():
    def attention(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def larger(q, k, v):
        return attention(q, k, v) * 1.001

    inputs = randn(torch.float32, *[(1, 2, 170, 48)] * 3, scale=3.5)
    assert check.parity(attention, attention, inputs, reference_dtype=torch.float64)
    report = check.parity(larger, attention, inputs, reference_dtype=torch.float64)
    assert "1.001 times" in report.failures[0].detail


@pytest.mark.parametrize("run", [check.parity, check.kernel])
class TestOutputs:
    def test_are_matched_by_key(self, run):
        def reference(x):
            return {"a": x.sin(), "b": x.cos()}

        assert run(lambda x: {"b": x.cos(), "a": x.sin()}, reference, normal(9))
        assert run(lambda x: {"b": x.sin(), "a": x.cos()}, reference, normal(9)).verdict == "fail"
        assert run(lambda x: {"a": x.sin(), "c": x.cos()}, reference, normal(9)).verdict == "fail"

    def test_inside_objects_are_checked(self, run):
        def normal_around(mean):
            return lambda x: (x.sin(), torch.distributions.Normal(mean(x), 1.0))

        wrong, right = normal_around(lambda x: x * x.detach()), normal_around(torch.square)
        assert run(wrong, right, normal(9)).verdict == "fail"

    def test_out_of_sight_prevent_a_pass(self, run):
        def with_closure(x):
            return x.sin(), lambda: x

        assert run(with_closure, with_closure, normal(9)).verdict == "inconclusive"


def test_the_other_checks_point_to_this_one():
    only_half = custom(lambda x: x.bfloat16().sin(), lambda g, x: g * x.cos())
    assert "check.kernel" in str(check.derivatives(only_half, normal(9).bfloat16()))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"allow": "wrong value"}, ValueError, "allow"),
        ({"ranges": "huge"}, ValueError, "each of ranges"),
        ({"order": 2}, ValueError, "order"),
        ({"sizes": {"m": [1]}}, ValueError, "each key of sizes"),
        ({"sizes": {"n": []}}, ValueError, "1 to 1000 values"),
        ({"sizes": {"n": range(10**9)}}, ValueError, "1 to 1000 values"),
        ({"sizes": {"n": [1.5]}}, TypeError, "sizes"),
        ({"sizes": [1]}, TypeError, "sizes must be a dict"),
    ],
)
def test_bad_options_are_refused(options, error, words):
    with pytest.raises(error, match=words):
        check.kernel(torch.sin, torch.sin, lambda n: normal(n), **options)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_a_complex_half_output():
    assert check.kernel(lambda x: x.chalf(), lambda x: x + 0j, torch.randn(50).half())
