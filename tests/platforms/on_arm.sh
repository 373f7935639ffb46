#!/usr/bin/env bash
# Run the CPU kernels' value tests and a short fuzz on aarch64, under qemu.
# The one argument is a folder for the tools, which are installed on the first run.
set -euo pipefail
mkdir -p "$1"
root=$(cd "$1" && pwd)

if [ ! -e "$root/ready" ]; then
  micromamba create -qy -p "$root/host" -c conda-forge qemu-execve-aarch64 python=3.11 pip
  micromamba create -qy -p "$root/arm" -c conda-forge --platform linux-aarch64 python=3.11 libstdcxx
  platforms=$(printf -- '--platform manylinux_2_%s_aarch64 ' $(seq 17 28))
  "$root/host/bin/pip" install --quiet --upgrade --only-binary :all: $platforms \
    --platform manylinux2014_aarch64 --target "$root/arm/lib/python3.11/site-packages" \
    torch==2.11.0 llvmlite numpy jinja2 platformdirs rich typer \
    hypothesis mpmath pytest pytest-xdist scipy simpleitk
  touch "$root/ready"
fi

# This build of qemu also emulates the programs that an emulated one starts.
export QEMU_EXECVE=$root/host/bin/qemu-execve-aarch64 QEMU_CPU=neoverse-n1
export QEMU_LD_PREFIX=$root/host/aarch64-conda-linux-gnu/sysroot
export PYTHONPATH=src OMP_WAIT_POLICY=passive
python() { "$QEMU_EXECVE" "$root/arm/bin/python" "$@"; }

python -c 'import platform; assert platform.machine() == "aarch64"'
python -m pytest --numprocesses 2 tests/sampling tests/deformable tests/filtering tests/special \
  -k "(test_dtypes or test_strides or values) and not portable and not triton"
python -m pytest --numprocesses 2 tests/compiled -k "spring or bounces or cube_root or curved or interrupted"
python -m tests.fuzz.run sampling attention resampling activation special --minutes 3 --trials 12
