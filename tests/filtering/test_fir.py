import math
import re
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy import signal
from torch.testing import assert_close

import nthgrad
from nthgrad._jit.llvm import target
from nthgrad._jit.llvm.compiler import compiled
from nthgrad.filtering._fir.cpu import plan
from tests.contract import Contract
from tests.derivatives import assert_matches_float64, value_and_gradients
from tests.filtering import reference
from tests.memory import behind_guards, channels_last

randn = partial(torch.randn, dtype=torch.float64)


def case(shape, taps, **options):
    functions = (partial(module.upfirdn2d, **options) for module in (nthgrad, reference))
    return *functions, (randn(shape), randn(taps) / 3)


class TestContract(Contract):
    @pytest.fixture(params=[(2, 3), (5,)], ids=["2D", "separable"])
    def case(self, request):
        return case((2, 2, 4, 5), request.param, up=(2, 1), down=(1, 2), padding=(2, -1, 1, 3))


@pytest.mark.parametrize(
    ("up", "down", "taps"), [(1, 1, 3), (2, 1, 4), (1, 2, 4), (3, 2, 7), (4, 6, 12), (5, 7, 2)]
)
def test_values_match_scipy(backend, up, down, taps):
    image, filter = randn(1, 2, 11, 37), randn(taps)
    expected = image.numpy()
    for axis in (2, 3):
        expected = signal.upfirdn(filter.numpy(), expected, up, down, axis)
    # SciPy returns the whole convolution, and puts no zeros after the last pixel.
    padding = (taps - 1, taps - up) * 2
    for form in (filter, filter.outer(filter)):
        assert_close(
            nthgrad.upfirdn2d(image, form, up, down, padding), torch.tensor(np.array(expected))
        )


pairs = partial(st.tuples, st.sampled_from([1, 1, 2, 2, 3, 4, 6]), st.sampled_from([1, 2, 3, 5]))


@settings(max_examples=60)
@given(
    shape=st.tuples(
        st.integers(1, 2), st.sampled_from([1, 3, 17]), st.integers(1, 40), st.integers(1, 70)
    ),
    taps=st.lists(st.integers(1, 9), min_size=1, max_size=2),
    up=pairs(),
    down=pairs(),
    padding=st.tuples(*[st.integers(-4, 12)] * 4),
    flip_filter=st.booleans(),
    layout=st.sampled_from([torch.clone, channels_last]),
)
def test_random_options(shape, taps, layout, **options):
    up, padding = options["up"], options["padding"]
    assume(shape[2] * up[1] + sum(padding[2:]) >= taps[0])
    assume(shape[3] * up[0] + sum(padding[:2]) >= taps[-1])
    ours, expected, (image, filter) = case(shape, taps, gain=1.5, **options)
    for name in ("cpu", "portable"):
        with nthgrad.backend(name):
            assert_matches_float64(ours, expected, (layout(image), filter))


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize(("up", "down"), [((1, 1), (1, 1)), ((2, 2), (1, 1)), ((3, 2), (2, 5))])
class TestManyTiles:
    @pytest.fixture
    def large(self, layout, up, down):
        ours, expected, (image, filter) = case(
            (1, 2, 45, 2301), (4, 5), up=up, down=down, padding=(3, 1, 2, 0)
        )
        return ours, expected, (layout(image), filter)

    def test_threads(self, set_threads, large):
        ours, expected, arguments = large
        for threads in (1, 3):
            set_threads(threads)
            first, second = (value_and_gradients(ours, *arguments) for _ in range(2))
            assert_close(first, second, rtol=0, atol=0)
            assert_close(first, value_and_gradients(expected, *arguments))

    @pytest.mark.parametrize("at_end", [False, True])
    def test_guard_pages(self, monkeypatch, large, at_end):
        ours, expected, arguments = large
        assert_matches_float64(ours, expected, behind_guards(monkeypatch, arguments, at_end=at_end))


@pytest.mark.parametrize("rows", [2, 3, 5, 6, 7, 8, 11, 12])
@pytest.mark.parametrize(("up", "down"), [(1, 1), (2, 1), (1, 2), (2, 3)])
def test_taps_of_a_column_share_loads(monkeypatch, rows, up, down):
    ours, expected, arguments = case(
        (1, 2, 211, 45), (rows, 3), up=(up, up), down=(down, down), padding=(1, 2, 4, 3)
    )
    assert_matches_float64(ours, expected, behind_guards(monkeypatch, arguments, at_end=True))


def force_vector_bits(monkeypatch, bits):
    forced = target.host()._replace(vector_bits=bits)
    monkeypatch.setattr(target, "host", lambda: forced)


# The kernel that the forward pass should take, with a layout, a shape, taps, up, down and padding.
KERNEL_CASES = [
    ("planes", torch.clone, (3, 15, 16, 16), (4, 4), (1, 1), (1, 1), (2, 2, 2, 2)),
    ("planes", torch.clone, (2, 31, 4, 4), (4, 4), (1, 1), (1, 1), (1, 1, 1, 1)),
    ("planes", torch.clone, (1, 47, 1, 1), (2, 3), (2, 2), (1, 1), (1, 2, 0, 1)),
    ("planes", torch.clone, (2, 23, 9, 21), (5, 7), (3, 2), (2, 3), (-2, 9, 8, -1)),
    ("rows", torch.clone, (3, 5, 17, 17), (4, 4), (1, 1), (1, 1), (1, 1, 1, 1)),
    ("rows", torch.clone, (1, 2, 150, 333), (7, 3), (1, 2), (1, 3), (40, -3, -2, 30)),
    ("rows", torch.clone, (1, 1, 5, 3), (3, 2), (2, 1), (2, 1), (1, 0, 0, 2)),
    ("rows", channels_last, (2, 3, 19, 35), (4, 4), (1, 1), (1, 1), (1, 1, 1, 1)),
    ("channels", channels_last, (2, 3, 20, 37), (4, 4), (1, 1), (2, 2), (1, 1, 1, 1)),
    ("channels", channels_last, (1, 24, 19, 11), (4, 4), (2, 2), (1, 1), (2, 1, 2, 1)),
    ("channels", channels_last, (1, 61, 35, 290), (3, 5), (1, 1), (1, 1), (2, 2, 1, 1)),
    ("channels", channels_last, (2, 7, 6, 23), (2, 2), (3, 3), (2, 1), (30, -4, -1, 7)),
    ("resample", channels_last, (1, 3, 2, 8200), (2, 3), (2, 1), (3, 1), (1, 1, 1, 0)),
    ("resample", torch.clone, (1, 2, 70, 30), (60, 2), (1, 1), (1, 1), (1, 0, 30, 29)),
]


@pytest.mark.parametrize("row", KERNEL_CASES, ids=lambda row: f"{row[0]}-{row[2]}")
class TestEachKernel:
    @pytest.fixture
    def example(self, row):
        _, layout, shape, taps, up, down, padding = row
        ours, expected, (image, filter) = case(shape, taps, up=up, down=down, padding=padding)
        return ours, expected, (layout(image), filter)

    @pytest.mark.parametrize(("bits", "dtype"), [(256, torch.float32), (512, torch.bfloat16)])
    def test_guard_pages(self, monkeypatch, row, example, bits, dtype):
        ours, expected, (image, filter) = example
        force_vector_bits(monkeypatch, bits)
        written = []

        def record(write, *settings):
            written.append(write.__name__)
            return compiled(write, *settings)

        monkeypatch.setattr(plan, "compiled", record)
        for at_end in (False, True):
            guarded = behind_guards(monkeypatch, (image.to(dtype), filter.float()), at_end=at_end)
            assert_matches_float64(ours, expected, guarded)
        assert written[0] == f"write_{row[0]}"

    def test_an_infinite_pixel_reaches_only_its_own_results(self, example):
        ours, expected, (image, filter) = example
        marked = torch.rand(image.shape) < 0.02
        marked[0, 0, 0, 0] = marked[-1, -1, -1, -1] = True
        reached = expected(marked.double(), torch.ones_like(filter)) > 0
        output = ours(image.clone().masked_fill_(marked, math.inf), filter)
        assert torch.equal(~output.isfinite(), reached)
        assert_close(output[~reached], expected(image, filter)[~reached])

    def test_a_filter_for_each_image(self, example):
        ours, expected, (image, filter) = example
        images = torch.stack([image.movedim(1, -1), -image.movedim(1, -1)]).movedim(-1, 2)
        images = images.contiguous() if image.is_contiguous() else images
        filters = torch.stack([filter, filter.flip(0, 1)])
        assert_close(torch.vmap(ours)(images, filters), torch.vmap(expected)(images, filters))


@pytest.mark.parametrize(
    ("layout", "shape", "down"),
    [
        (torch.clone, (7, 99, 13, 13), 1),
        (torch.clone, (1, 2, 300, 200), 1),
        (channels_last, (1, 40, 50, 500), 2),
    ],
    ids=["planes", "rows", "channels"],
)
def test_threads_do_not_change_a_bit(set_threads, layout, shape, down):
    ours, expected, (image, filter) = case(shape, (4, 4), down=(down, down), padding=(1,) * 4)
    results = []
    for threads in (1, 3):
        set_threads(threads)
        results.append(value_and_gradients(partial(ours, filter=filter), layout(image)))
    assert_close(*results, rtol=0, atol=0)
    assert_close(results[0], value_and_gradients(partial(expected, filter=filter), image))


@pytest.mark.parametrize("shift", [2**30, -(2**30)])
def test_padding_that_moves_the_image_out_of_sight(monkeypatch, shift):
    # With four channels, this shift is 2**32 elements.
    force_vector_bits(monkeypatch, 256)
    arguments = channels_last(torch.ones(1, 4, 5, 9)), torch.ones(2, 2)
    image, filter = behind_guards(monkeypatch, arguments, at_end=True)
    output = nthgrad.upfirdn2d(image, filter, padding=(shift, -shift, 0, 0))
    assert_close(output, torch.zeros(1, 4, 4, 8))


@pytest.mark.parametrize("bits", [128, 256, 512])
def test_other_vector_widths(monkeypatch, bits):
    force_vector_bits(monkeypatch, bits)
    ours, expected, (image, filter) = case((1, 2, 9, 50), (3, 4), up=(3, 1), down=(2, 2))
    assert_matches_float64(ours, expected, (image.bfloat16(), filter.float()))


@pytest.mark.parametrize(
    "options",
    [
        {"up": (3, 4), "down": (2, 1), "padding": (-2, 5, -3, 1), "flip_filter": True},
        {"up": (1, 5), "down": (3, 2), "padding": (7, 0, -1, 9)},
        {"up": (2, 3), "down": (2, 3), "padding": (1, 1, 2, 2), "gain": -2},
    ],
    ids=str,
)
def test_awkward_factors_and_crops(backend, options):
    assert_matches_float64(*case((1, 2, 5, 9), (3, 4), **options))


def test_inserted_zeros_and_dropped_samples_take_no_part(backend):
    # An infinite tap that met an inserted zero would give NaN.
    taps = torch.tensor([[1.0, math.inf]])
    assert (
        nthgrad.upfirdn2d(torch.ones(1, 1, 1, 2), taps, (2, 1), 1, (1, 0, 0, 0)).flatten().tolist()
        == [1, math.inf] * 2
    )
    image = torch.tensor([1.0, math.inf, 2.0, math.nan]).view(1, 1, 1, 4)
    results = value_and_gradients(partial(nthgrad.upfirdn2d, down=2), image, torch.ones(1, 1))
    assert all(result.isfinite().all() for result in results)


def test_short_forms_of_the_options(backend):
    image, filter = randn(1, 1, 6, 7), randn(3, 2)
    assert_close(
        nthgrad.upfirdn2d(image, filter.float(), 2, 3, (1, 2)),
        reference.upfirdn2d(image, filter.float().double(), (2, 2), (3, 3), (1, 1, 2, 2)),
    )
    assert_close(nthgrad.upfirdn2d(image, None, padding=-1, gain=2), 2 * image[..., 1:-1, 1:-1])


def test_memory_format_and_empty_images(backend):
    output = nthgrad.upsample2d(channels_last(randn(2, 3, 4, 5)), randn(12))
    assert output.is_contiguous(memory_format=torch.channels_last)
    for shape, size in [((0, 3, 4, 5), (5, 6)), ((2, 0, 4, 5), (5, 6)), ((2, 3, 0, 5), (1, 6))]:
        results = value_and_gradients(
            partial(nthgrad.upfirdn2d, padding=1), torch.ones(shape), torch.ones(2)
        )
        assert_close(results, (torch.zeros(*shape[:2], *size), torch.zeros(shape), torch.zeros(2)))


def test_offsets_past_2_to_the_31():
    ours, expected, (image, filter) = case((1, 1, 2, 3), (2, 2), padding=(1,) * 4)
    wide = torch.empty_strided(image.shape, (0, 0, 2**31 + 8, 1), dtype=torch.float16).copy_(image)
    assert_matches_float64(ours, expected, (wide, filter.float()))


@pytest.mark.parametrize(
    ("function", "taps", "options", "size"),
    [
        (nthgrad.upsample2d, [1, 3, 3, 1], {}, (24, 48)),
        (nthgrad.upsample2d, [1, 2, 3, 2, 1], {"up": 3}, (36, 72)),
        (nthgrad.downsample2d, [1, 3, 3, 1], {}, (6, 12)),
        (nthgrad.downsample2d, [1, 2, 3, 2, 1], {"down": (3, 1)}, (12, 8)),
        (nthgrad.filter2d, [1, 2, 1], {}, (12, 24)),
    ],
)
def test_helpers_keep_the_image_aligned(backend, function, taps, options, size):
    def ramps(size):  # Each pixel holds its own coordinates.
        return nthgrad.affine_grid(torch.eye(2, 3)[None], size).movedim(-1, 1)

    filter = torch.tensor(taps) / sum(taps)
    output = function(ramps((12, 24)), filter, **options)
    assert_close(output[..., 2:-2, 2:-2], ramps(size)[..., 2:-2, 2:-2])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"input": torch.ones(4, 5)}, ValueError, "input must have shape (N, C, H, W), got (4, 5)"),
        ({"filter": [1, 1]}, TypeError, "filter must be a tensor, got list"),
        ({"filter": torch.ones(2, dtype=torch.int64)}, TypeError, "got torch.int64"),
        ({"filter": torch.ones(1, 2, 2)}, ValueError, "(taps) or (height, width)"),
        ({"filter": torch.ones(0)}, ValueError, "at least one tap, got (0,)"),
        ({"filter": torch.ones(2, device="meta")}, ValueError, "device of input"),
        ({"filter": torch.ones(5, 2)}, ValueError, "leaves 0×4 from 4×5 pixels"),
        ({"padding": (-3, 0)}, ValueError, "at least 1×1, got (-3, 0)"),
        ({"padding": (1, 1, 1)}, ValueError, "2 or 4 of them, got (1, 1, 1)"),
        ({"padding": 10**30}, ValueError, "padding must be an integer from"),
        ({"up": 0}, ValueError, "up must be an integer from 1 to 256, or 2 of them, got 0"),
        ({"down": (1, -2)}, ValueError, "down must be an integer from 1 to 256"),
        ({"up": 257}, ValueError, "from 1 to 256"),
        ({"up": 1.5}, TypeError, "integers, got (1.5, 1.5)"),
        ({"gain": torch.ones(())}, TypeError, "gain must be a number, got Tensor"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    with pytest.raises(error, match=f"^upfirdn2d: .*{re.escape(message)}"):
        nthgrad.upfirdn2d(**{"input": torch.ones(1, 1, 4, 5), "filter": torch.ones(2)} | changes)
