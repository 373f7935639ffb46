"""Random calls of the deformable attention kernels."""

import torch

import nthgrad
from tests.deformable import attention_cases as cases
from tests.fuzz import draws


def case(rng):
    dims, modes, dtype = rng.choice([2, 2, 3]), rng.choice(draws.MODES), rng.choice(draws.DTYPES)
    most = 4 if dtype == torch.float16 else 40 if dims == 2 else 9  # Powers must stay in range.
    levels = [[draws.length(rng, most) for _ in range(dims)] for _ in range(rng.randint(1, 5))]
    counts = [draws.length(rng, 20) for _ in levels] if rng.random() < 0.4 else None
    method = rng.choice(["default", "default", "discrete"])
    shapes = torch.tensor(levels) if rng.random() < 0.5 else levels
    batch, queries = (draws.maybe_empty(rng, draws.length(rng, most)) for most in (3, 70))
    heads, channels = draws.length(rng, 5), draws.length(rng, 130)
    value, locations, weights = cases.inputs(
        levels, batch, queries, heads, channels, counts or draws.length(rng, 9)
    )
    steps = rng.choice([8, 1024, 1024])  # Exact pixel positions, so rounding picks no cell.
    locations = (locations * steps).round() / steps
    wide = rng.choice([dtype, torch.promote_types(dtype, torch.float32)])
    arguments = value.to(dtype), draws.with_hostile(rng, locations.to(wide)), (weights / 8).to(wide)

    def function(value, locations, weights):
        return nthgrad.ms_deform_attn(
            value, shapes, locations, weights, num_points_list=counts, method=method
        )

    def composed(value, locations, weights):
        sampler = cases.discrete_sampler if method == "discrete" else cases.textbook_sampler
        return cases.compose(value, levels, locations, weights, counts, sampler)

    reference = draws.if_affordable(composed, weights.numel() * channels * 2**dims, modes)
    draws.compare(rng, function, arguments, modes, reference=reference)
