"""The emulator itself, on hand-written PTX with known results."""

import math

import pytest
import torch

from tests.gpu.emulator import arithmetic, memory, ptx  # noqa: F401, it registers instructions
from tests.gpu.emulator.threads import Fault, Threads

# Thread t gets element t in %r1, and its address in %rd1. What it leaves in %r1 is stored.
TEMPLATE = """
.visible .entry test(.param .u64 test_param_0) {
    ld.param.u64 %rd0, [test_param_0];
    mov.u32 %r0, %tid.x;
    mad.wide.u32 %rd1, %r0, 4, %rd0;
    ld.global.b32 %r1, [%rd1];
    BODY
    st.global.b32 [%rd1], %r1;
    ret;
}
"""


def run(body, data):
    memories = memory.GlobalMemory([data]), memory.SharedMemory(1, 128)
    threads = Threads((1, 1, 1), 32, {"test_param_0": data.data_ptr()}, *memories)
    threads.run(ptx.parse(TEMPLATE.replace("BODY", body)))
    return threads.counts


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("div.s32 %r1, %r1, 5;", lambda n: int(n / 5)),
        ("shr.s32 %r1, %r1, 40;", lambda n: -(n < 0)),
        ("shr.u32 %r1, %r1, 40;", lambda n: 0),
        ("bfe.s32 %r1, %r1, 1, 2;", lambda n: [0, 1, -2, -1][n >> 1 & 3]),
        ("shfl.sync.bfly.b32 %r1, %r1, 31, 31, -1;", lambda n: -1 - n),
        (
            "$up: add.s32 %r1, %r1, 7; setp.lt.s32 %p, %r1, 20; @%p bra $up;",
            lambda n: 20 + (n - 20) % 7 if n < 20 else n + 7,
        ),
        (
            "cvt.rn.f32.s32 %r1, %r1; mul.rn.f32 %r1, %r1, 0f7F000000; cvt.rzi.s32.f32 %r1, %r1;",
            lambda n: n and (2**31 - 1 if n > 0 else -(2**31)),
        ),
    ],
)
def test_instructions(body, expected):
    data = torch.arange(-16, 16, dtype=torch.int32)
    run(body, data)
    assert data.tolist() == [*map(expected, range(-16, 16))]


def test_an_unwritten_register_is_nan():
    run("add.rn.f32 %r1, %r1, %r9;", data := torch.zeros(32))
    assert all(map(math.isnan, data.tolist()))


def test_sectors_are_counted_for_each_warp():
    counts = run("ld.global.b32 %r2, [%rd0]; bar.sync 0;", torch.zeros(32))
    assert (counts["loaded sectors"], counts["stored sectors"], counts["barriers"]) == (5, 4, 1)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("ex2.approx.f32 %r1, %r1;", "lacks the instruction ex2"),
        ("add.sat.s32 %r1, %r1, 1;", "lacks the instruction add.sat"),
        ("ld.global.b32 %r1, [%rd1+4];", "outside the kernel's tensors"),
        ("ld.global.b32 %r1, [%rd1+-4];", "outside the kernel's tensors"),
        ("ld.global.v2.b32 {%r1, %r2}, [%rd1];", "not aligned"),
        ("st.shared.b32 [global_smem+128], %r1;", "outside shared memory"),
        ("setp.eq.s32 %p, %r0, 0; @%p bar.sync 0;", "Only some of 32 threads"),
    ],
)
def test_faults(body, words):
    with pytest.raises(Fault, match=words):
        run(body, torch.zeros(32))
