"""The processor that kernels are compiled for."""

import functools
from typing import NamedTuple

from nthgrad._jit.numbers import Element


class Target(NamedTuple):
    cpu: str
    features: str
    vector_bits: int
    converts_half: bool

    def lanes(self, element: Element) -> int:
        return self.vector_bits // element.bits

    def native_half(self) -> Element:
        # Without the instructions, LLVM calls a helper that a Python process may not have.
        if not self.converts_half:
            raise NotImplementedError("this processor has no float16 conversion")
        return Element("half", "half", 16, True)


@functools.cache
def host() -> Target:
    from llvmlite import binding

    features = binding.get_host_cpu_features()
    bits = 512 if features.get("avx512bw") else 256 if features.get("avx") else 128
    return Target(binding.get_host_cpu_name(), features.flatten(), bits, features.get("f16c", True))
