import math
import re

import pytest
import torch
from torch.testing import assert_close

import nthgrad
from nthgrad._jit.llvm import target
from nthgrad._stencils import tensors
from tests.contract import Contract
from tests.deformable import attention_cases as cases
from tests.deformable.attention_cases import LEVELS, pytorchs_sampler
from tests.derivatives import assert_matches_float64, assert_same_derivatives, value_and_gradients
from tests.memory import HOSTILE, behind_guards

VOLUMES = [(3, 4, 5), (2, 1, 3)]


class TestContract(Contract):
    @pytest.fixture
    def case(self):
        return cases.case([(3, 4), (2, 1)], as_tensor=True, queries=2, heads=2, channels=3)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"as_tensor": True, "batch": 154, "queries": 1}, marks=pytest.mark.large),
        pytest.param({"points": [3, 0, 18], "queries": 140}, marks=pytest.mark.large),
        {"points": [3, 0, 6], "queries": 2},
        {"points": 50, "heads": 1, "batch": 1},
        {"channels": 1, "heads": 1},
        {"channels": 71},
        pytest.param({"channels": 1024, "queries": 2}, marks=pytest.mark.large),
        {"levels": [(1, 1)], "points": 1},
        {"levels": VOLUMES, "channels": 9},
        {"method": "discrete", "points": [3, 6, 3]},
        {"method": "discrete", "levels": VOLUMES},
    ],
    ids=str,
)
@pytest.mark.thinned
def test_value_and_gradients_match_the_composition(backend, options):
    assert_matches_float64(*cases.case(sampler=pytorchs_sampler, **options))


@pytest.mark.parametrize("options", [{"levels": VOLUMES}, {"method": "discrete"}], ids=str)
@pytest.mark.parametrize("modes", [pytest.param("fff", marks=pytest.mark.large), "rrr"])
@pytest.mark.pairwise
def test_orders_that_reach_the_degree(backend, options, modes):
    assert_same_derivatives(*cases.case(queries=1, heads=2, **options), modes)


@pytest.mark.large
def test_locations_on_pixel_centres_and_borders(backend):
    ours, composed, (value, locations, weights) = cases.case(
        [(4, 8), (2, 1)], sampler=pytorchs_sampler, queries=60
    )
    assert_matches_float64(ours, composed, (value, (locations * 16).round() / 16, weights))


@pytest.mark.parametrize("bits", [128, 256, 512])
def test_other_vector_widths(monkeypatch, bits):
    forced = target.host()._replace(vector_bits=bits)
    monkeypatch.setattr(target, "host", lambda: forced)
    ours, composed, arguments = cases.case(points=7, channels=70)
    assert_matches_float64(ours, composed, [argument.float() for argument in arguments])


def test_the_portable_back_end_in_pieces(monkeypatch):
    monkeypatch.setattr(tensors, "_PIECE_ELEMENTS", 3000)
    with nthgrad.backend("portable"):
        assert_matches_float64(*cases.case())


@pytest.mark.parametrize("heads", [1, 4])
def test_any_number_of_threads_gives_the_same_bits(set_threads, heads):
    ours, composed, arguments = cases.case(batch=1, heads=heads, queries=700, channels=16)
    results = []
    for threads in (1, 2, 3, 7):
        set_threads(threads)
        results.append(value_and_gradients(ours, *arguments))
    assert_close(results[0], value_and_gradients(composed, *arguments))
    assert_close(results[1:], [results[0]] * 3, rtol=0, atol=0)


@pytest.mark.parametrize(
    "sizes", [{"batch": 0}, {"queries": 0}, {"channels": 0}, {"points": 0}], ids=str
)
def test_empty_tensors(backend, sizes):
    ours, _, (value, locations, weights) = cases.case(**sizes)
    output, *gradients = value_and_gradients(ours, value, locations, weights)
    assert_close(output, value.new_zeros(*locations.shape[:2], 3 * value.shape[3]))
    assert_close(gradients, [torch.zeros_like(tensor) for tensor in (value, locations, weights)])


def test_offsets_past_2_to_the_31(backend):
    ours, composed, (value, locations, weights) = cases.case([(1, 2)], batch=1)
    wide = torch.empty_strided(value.shape, (0, 2**31 + 64, 4, 1), dtype=torch.float16).copy_(value)
    assert_matches_float64(ours, composed, (wide, locations.float(), weights.float()))


def test_autocast_computes_in_float32():
    ours, composed, (value, locations, weights) = cases.case()
    arguments = value.bfloat16(), locations.float(), weights.bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(ours(*arguments), composed(*(a.double() for a in arguments)).float())


@pytest.mark.parametrize("method", ["default", "discrete"])
def test_a_nan_location_spoils_only_its_own_head(backend, method):
    ours, _, (value, locations, weights) = cases.case(method=method, points=[1, 0, 0])
    expected = ours(value, locations, weights)
    locations[1, 2, 0, 0, 1] = expected[1, 2, :4] = math.nan
    output, pull = torch.func.vjp(ours, value, locations, weights)
    assert_close(output, expected, equal_nan=True)
    value_gradient, location_gradient, weight_gradient = pull(output.isnan().double())
    assert not value_gradient.any()
    assert location_gradient.isnan().nonzero().tolist() == [[1, 2, 0, 0, 0], [1, 2, 0, 0, 1]]
    assert weight_gradient.isnan().nonzero().tolist() == [[1, 2, 0, 0]]


@pytest.mark.parametrize("far", [math.inf, -3e38, 2.0])
def test_far_locations_read_nothing_from_infinite_pixels(backend, far):
    ours, _, (value, locations, weights) = cases.case([(5, 7)])
    results = value_and_gradients(ours, value.fill_(math.inf), locations.fill_(far), weights)
    assert not any(result.any() for result in results)


@pytest.mark.parametrize("options", [{}, {"method": "discrete"}, {"levels": VOLUMES}], ids=str)
def test_hostile_locations_stay_inside_guard_pages(monkeypatch, options):
    ours, _, (value, locations, weights) = cases.case(queries=40, channels=5, **options)
    hostile = torch.tensor(HOSTILE).double()[torch.randint(len(HOSTILE), locations.shape)]
    arguments = value, locations.where(torch.rand_like(locations) < 0.8, hostile), weights
    with nthgrad.backend("portable"):
        expected = value_and_gradients(ours, *arguments)
    for at_end in (False, True):
        copies = behind_guards(monkeypatch, arguments, at_end=at_end)
        assert_close(value_and_gradients(ours, *copies), expected, equal_nan=True)


def test_a_list_of_shapes_compiles_and_follows_new_sizes():
    compiled = torch.compile(nthgrad.ms_deform_attn, fullgraph=True, backend="aot_eager")
    for levels in ([(5, 7), (3, 4)], [(6, 9), (2, 5)], [(8, 3), (4, 2)]):
        value, *points = cases.inputs(levels)
        assert_close(compiled(value, levels, *points), cases.compose(value, levels, *points))


def test_shapes_made_inside_a_transform():
    value, locations, weights = cases.inputs()
    got = torch.func.grad(
        lambda v: nthgrad.ms_deform_attn(v, torch.tensor(LEVELS), locations, weights).sum()
    )
    assert_close(
        got(value),
        torch.func.grad(lambda v: cases.compose(v, LEVELS, locations, weights).sum())(value),
    )


VALUE, LOCATIONS, WEIGHTS = (
    torch.ones(2, 49, 3, 4),
    torch.ones(2, 5, 3, 3, 2, 2),
    torch.ones(2, 5, 3, 3, 2),
)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"value": VALUE[:, 1:]}, ValueError, "add up to the 48 pixels of value"),
        ({"value": VALUE[0]}, ValueError, "value must have shape (N, S, heads, channels)"),
        ({"spatial_shapes": torch.tensor([(5, 7), (3, 4), (9, 9)])}, ValueError, "which has 128"),
        ({"spatial_shapes": torch.tensor([(5, 7), (3, 4), (-1, -2)])}, ValueError, "1 or more"),
        ({"spatial_shapes": [(7, 7), (3, 0), (0, 2)]}, ValueError, "1 or more"),
        ({"spatial_shapes": [(5, 7), (3, 4), (1, 1, 2)]}, ValueError, "all (H, W) or all"),
        ({"spatial_shapes": []}, ValueError, "one or more levels"),
        ({"spatial_shapes": None}, TypeError, "a list or a tensor, got None"),
        ({"spatial_shapes": torch.tensor(LEVELS).float()}, TypeError, "int64, got torch.float32"),
        ({"spatial_shapes": [(7, 7)]}, ValueError, "(2, Q, 3, 1, P, 2), got (2, 5, 3, 3, 2, 2)"),
        ({"level_start_index": torch.tensor([0, 35, 48])}, ValueError, "must be [0, 35, 47]"),
        ({"level_start_index": [0, 35]}, ValueError, "must be [0, 35, 47]"),
        ({"level_start_index": torch.tensor([0])}, ValueError, "must have shape (3), got (1,)"),
        ({"attention_weights": WEIGHTS[:, 1:]}, ValueError, "attention_weights must have shape"),
        ({"attention_weights": WEIGHTS.double()}, TypeError, "the dtype of value"),
        ({"sampling_locations": LOCATIONS.to("meta")}, ValueError, "device of value"),
        ({"num_points_list": [2, 4]}, ValueError, "each of the 3 levels, got (2, 4)"),
        ({"num_points_list": [2, 2, 2]}, ValueError, "(2, Q, 3, 6, 2)"),
        ({"method": "nearest"}, ValueError, "'default', 'discrete', got 'nearest'"),
        (
            {
                "sampling_locations": torch.ones(2, 1, 3, 3, 400, 2),
                "attention_weights": torch.ones(2, 1, 3, 3, 400),
            },
            ValueError,
            "at most 1024 points",
        ),
    ],
)
def test_bad_input_is_named(backend, changes, error, message):
    arguments = {
        "value": VALUE,
        "spatial_shapes": LEVELS,
        "sampling_locations": LOCATIONS,
        "attention_weights": WEIGHTS,
    }
    with pytest.raises(error, match=f"^ms_deform_attn: .*{re.escape(message)}"):
        nthgrad.ms_deform_attn(**arguments | changes)
