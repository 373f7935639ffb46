"""The Python time of a call on the Triton back end, with a driver that does nothing."""

import torch

import nthgrad
from benchmarks.measure import best_times, print_table
from nthgrad._jit.triton.launch import Launch
from tests.gpu.emulator.device import Device


def main() -> None:
    device = Device(80)
    device.set_executing(False)
    Launch.by_place = device.unwatched
    image, grid = torch.randn(2, 3, 16, 16), torch.rand(2, 8, 8, 2)
    filter, bias, levels = torch.ones(4, 4), torch.ones(3), [(16, 16), (8, 8)]
    value, points = torch.randn(1, 320, 8, 32), torch.rand(1, 4, 8, 2, 4, 2)
    weights = torch.rand(points.shape[:-1])
    calls = {
        "grid_sample": lambda: nthgrad.grid_sample(image, grid),
        "ms_deform_attn": lambda: nthgrad.ms_deform_attn(value, levels, points, weights),
        "upfirdn2d": lambda: nthgrad.upfirdn2d(image, filter, up=2),
        "bias_act": lambda: nthgrad.bias_act(image, bias, act="lrelu"),
    }
    with nthgrad.backend("triton"):
        best = best_times(calls, rounds=10)
    rows = [[name, f"{seconds * 1e6:.0f}"] for name, seconds in best.items()]
    print_table("One forward call", ["operator", "µs"], rows)


if __name__ == "__main__":
    main()
