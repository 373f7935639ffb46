"""The CPU kernels, compiled for systems that the tests do not run on.

A kernel is linked inside the running Python, so it may use only symbols that are certainly there.
"""

import lief
import pytest
import torch
from llvmlite import binding

from nthgrad import flow, ndimage, special
from nthgrad._jit.llvm import compiler, target
from nthgrad._jit.numbers import F32, F64
from nthgrad.integrate import solve_ivp
from nthgrad.optimize import least_squares
from tests.compiled.kernels import at_once
from tests.derivatives import value_and_gradients
from tests.gpu import cases
from tests.jit.test_elementary import Spec, write_all

_AVX2 = "+avx,+avx2,+fma,+f16c"
# On Windows, llvmlite makes ELF objects too.
SYSTEMS = {
    "arm64-apple-darwin": target.Target("apple-m1", "", 128, True),
    "x86_64-pc-windows-msvc-elf": target.Target("haswell", _AVX2, 256, True),
}
# The C library's, and for large stack frames on Windows, that of kernel32 and ntdll.
ALWAYS_LOADED = {"memcpy", "memset", "bzero", "__chkstk"}


@pytest.mark.parametrize("triple", SYSTEMS)
def test_kernels_need_only_symbols_that_every_process_has(triple, monkeypatch):
    sources = []

    def keep_source(builder, _name, is_quick=False):
        sources.append((builder.source(), is_quick))
        return compiler.Kernel(0, tuple(builder.arguments), None)

    monkeypatch.setattr(target, "host", lambda: SYSTEMS[triple])
    monkeypatch.setattr(compiler, "_kernel", keep_source)
    monkeypatch.setattr(compiler, "_kernels", {})
    monkeypatch.setattr("nthgrad._jit.llvm.launch.Launch.__init__", lambda *_, **__: None)
    monkeypatch.setattr("nthgrad._jit.llvm.launch.Launch.by_place", lambda *_: len)
    monkeypatch.setattr("nthgrad._jit.llvm.launch.start", lambda *_: None)
    ndimage.rotate(torch.ones(20, 20, dtype=torch.uint8), 10, mode="mirror")
    flow.invert(torch.zeros(1, 2, 4, 4))
    for name in cases.CASES:
        ours, _, arguments = cases.make(name)
        value_and_gradients(ours, *arguments)
    for dtype in (torch.float32, torch.float64):
        value_and_gradients(special.ellipeinc, *torch.rand(2, 9, dtype=dtype))
    with at_once():
        solve_ivp(lambda t, y: (t % 1 < y) * y.sin(), [0, 1], torch.ones(2), method="stiff")
        least_squares(lambda y: y**1.3 - 2, torch.ones(5))
    assert sum(is_quick for _, is_quick in sources) == 2
    for real in (F32, F64):
        compiler.compiled(write_all, Spec(real, SYSTEMS[triple].lanes(real)), SYSTEMS[triple])

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    monkeypatch.setattr(binding, "get_process_triple", lambda: triple)
    needed = set()
    for source, is_quick in sources:
        code = lief.parse(compiler._compile(source, SYSTEMS[triple], None, is_quick))
        names = {symbol.name for symbol in code.symbols if symbol.name and not _is_defined(symbol)}
        needed |= {name.removeprefix("_") if "apple" in triple else name for name in names}
    assert len(sources) >= 2 * len(cases.CASES)
    assert needed - ALWAYS_LOADED == set()


def _is_defined(symbol):
    return symbol.numberof_sections if hasattr(symbol, "numberof_sections") else symbol.shndx
