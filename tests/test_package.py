import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_wheel_runs_outside_the_checkout_without_a_compiler(tmp_path):
    source, installed = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True)
    (wheel,) = source.glob("dist/*-py3-none-any.whl")
    shutil.unpack_archive(wheel, installed, "zip")

    program = """
import torch, nthgrad
print(nthgrad.__file__, nthgrad.grid_sample(torch.tensor([[[2.0, 4.0]]]), torch.zeros(1, 1, 1)))
"""
    environment = os.environ | {"PYTHONPATH": str(installed), "PATH": ""}
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment)
    assert output.decode().split() == [str(installed / "nthgrad/__init__.py"), "tensor([[[3.]]])"]
    for data in ("py.typed", "check/_reports/report.html.jinja"):
        assert (installed / "nthgrad" / data).exists()
