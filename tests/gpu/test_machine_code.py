"""The Triton kernels, compiled and executed. This catches what only the interpreter accepts."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.cases import CASES


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["80", "90"])
def test_compiled_kernels_are_right_and_keep_their_budgets(architecture):
    is_old = pytest.importorskip("triton").__version__.startswith("3.6")
    command = [sys.executable, "-m", "tests.gpu.machine_code", architecture]
    report = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    assert all(len(report[name]) >= 2 for name in CASES)
    for fault in ("spilled bytes", "approximate divisions"):
        assert [name for name, kernels in report.items() if any(k[fault] for k in kernels)] == []
    widths = {"attention": 128, "lrelu": 128, "softplus": 128, "channels-last": 64}
    for name, bits in widths.items():
        assert min(kernel["widest load"] for kernel in report[name]) >= bits

    backward = report["detector"][-1]
    assert backward["registers"] <= (96 if is_old else 80)  # Each compiler has its own budget.
    assert backward["instructions"] <= 2400
    assert backward.get("barriers", 0) == 0
    assert 0 < backward["atomic sectors"] <= 16 * 4 * 4  # Points, taps, and 32 floats' sectors.
    # 1,024 elements, at eight for each thread.
    assert [kernel["threads"] for kernel in report["small maps"]] == [128, 128]
