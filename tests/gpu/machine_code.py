"""Run the Triton kernels' compiled code with no GPU, and print what each one uses as JSON.

    python -m tests.gpu.machine_code 90

It must run without TRITON_INTERPRET, so the tests start it as a process of its own.
"""

import json
import re
import sys

import torch

import nthgrad
from nthgrad.deformable._attention import triton as attention
from tests.deformable import attention_cases
from tests.derivatives import assert_matches_float64
from tests.gpu import cases
from tests.gpu.emulator.device import Device
from tests.gpu.emulator.threads import WARP


def describe(record):
    """The counts are for one warp, on average."""
    loads = re.findall(r"ld\.global(?:\.v(\d))?\.[bfu](\d+)", record.ptx)
    return {
        **dict(zip(("registers", "spilled bytes"), record.resources(), strict=True)),
        "widest load": max(int(lanes or 1) * int(bits) for lanes, bits in loads),
        "approximate divisions": len(re.findall(r"\bdiv\.(full|approx)", record.ptx)),
        "threads": record.threads,
        **{name: count * WARP / record.threads for name, count in record.counts.items()},
    }


def detector():
    """Attention as Deformable DETR has it, with its levels on the device. A warp takes one row."""
    levels = [(16, 16), (8, 8), (4, 4), (2, 2)]
    _, composed, arguments = attention_cases.case(levels, queries=1, heads=8, channels=32, points=4)
    shapes = torch.tensor(levels)
    attention._stays_on_device = lambda _: True

    def ours(value, *points):
        return nthgrad.ms_deform_attn(value, shapes, *points)

    return ours, composed, [argument.float() for argument in arguments]


def main(architecture):
    device, report = Device(architecture), {}

    def run(name, ours, reference, arguments):
        device.last.clear()
        assert_matches_float64(ours, reference, arguments)
        report[name] = [*map(describe, {id(r.kernel): r for r in device.last}.values())]

    torch.manual_seed(0)
    for name in cases.CASES:
        run(name, *cases.make(name))
    run("detector", *detector())
    torch.use_deterministic_algorithms(True)
    for name in ("bilinear", "nearest", "attention"):
        run(f"{name}, deterministic", *cases.make(name))
    torch.use_deterministic_algorithms(False)

    wide = torch.empty_strided((2, 1, 4, 4), (2**32, 1, 4, 1), dtype=torch.float16)
    wide[0], wide[1] = 1, 2  # Only these pages are ever touched.
    assert nthgrad.grid_sample(wide, torch.zeros(2, 1, 1, 2)).flatten().tolist() == [1, 2]
    report["64-bit offsets"] = [describe(device.last[-1])]
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    with nthgrad.backend("triton"):
        main(int(sys.argv[1]))
