"""The Triton kernels, compiled ahead of time. This catches what only the interpreter accepts."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.cases import CASES


@pytest.mark.parametrize("architecture", [pytest.param("80", marks=pytest.mark.slow), "90"])
def test_kernels_build_with_no_spills_exact_positions_and_wide_loads(architecture, tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.gpu.machine_code", architecture]
    report = json.loads(
        subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2])
    )
    assert all(len(report[name]) >= 2 for name in CASES)
    for fault in ("spilled bytes", "fused multiply-adds", "approximate divisions"):
        assert [name for name, kernels in report.items() if any(k[fault] for k in kernels)] == []
    for name, bits in {
        "attention": 128,
        "lrelu": 128,
        "softplus": 128,
        "channels-last": 64,
    }.items():
        assert min(kernel["widest load"] for kernel in report[name]) >= bits
