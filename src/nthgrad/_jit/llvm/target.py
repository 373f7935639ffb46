"""The processor that kernels are compiled for."""

import functools
from typing import NamedTuple

from llvmlite import binding

from nthgrad._jit.numbers import Element


class Target(NamedTuple):
    cpu: str
    features: str
    vector_bits: int
    converts_half: bool
    gathers: bool = False  # Whether its gather instructions beat loading lane by lane.

    def lanes(self, element: Element) -> int:
        return self.vector_bits // element.bits

    @property
    def has_masks(self) -> bool:
        """Whether any load, store or arithmetic can leave out lanes at no cost, as in AVX-512."""
        return self.vector_bits == 512

    @property
    def picks(self) -> bool:
        """Whether it has the instruction behind `Value.pick`."""
        return self.vector_bits == 512 and "+avx512f" in self.features

    def native_half(self) -> Element:
        # Without the instructions, LLVM calls a helper that a Python process may not have.
        if not self.converts_half:
            raise NotImplementedError("this processor has no float16 conversion")
        return Element("half", "half", 16, True)


@functools.cache
def host() -> Target:
    features = binding.get_host_cpu_features()
    bits = 512 if features.get("avx512bw") else 256 if features.get("avx") else 128
    # Gathers pay only on Intel's AVX-512 cores since Sapphire Rapids, which SERIALIZE marks out.
    # A security fix slowed the earlier ones', and AMD's are microcoded.
    gathers = bits == 512 and features.get("serialize", False)
    name, converts_half = binding.get_host_cpu_name(), features.get("f16c", True)
    return Target(name, features.flatten(), bits, converts_half, gathers)
