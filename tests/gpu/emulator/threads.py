"""All the threads of a launch, in lockstep. A register is an array with an entry for each."""

import functools
import re
from collections import Counter

import numpy as np

WARP = 32
_FINISHED = 1 << 40
_UNWRITTEN = 0x7FF5_7FA5_7FA5_7FA5  # A NaN in every floating type, and a large integer.
_INSTRUCTIONS = []


class Fault(Exception):
    """The kernel did what a GPU would refuse, or what this emulator cannot do."""


def instruction(pattern):
    """Register `function(threads, *the pattern's groups, *operands)` for whole opcodes."""

    def register(function):
        _INSTRUCTIONS.append((re.compile(pattern), function))
        return function

    return register


@functools.cache
def _decode(opcode):
    for pattern, function in _INSTRUCTIONS:
        if match := pattern.fullmatch(opcode):
            return function, match.groups()
    raise Fault(f"The emulator lacks the instruction {opcode}")


@functools.cache
def dtype_of(type):
    """Return the NumPy dtype of a PTX type, such as "s32"."""
    kind = {"b": "u", "u": "u", "s": "i", "f": "f"}.get(type[0])
    return np.dtype(bool if type == "pred" else f"{kind}{int(type[1:]) // 8}")


def _literal(text):
    if text[:2].lower() in ("0f", "0d"):  # The bits of a float.
        return int(text[2:], 16)
    return int(text.removesuffix("U"), 0) % 2**64


class Threads:
    def __init__(self, grid, block, parameters, global_memory, shared_memory):
        """`grid` has the blocks along three axes, and `block` is the threads in each."""
        self.count, self.block = int(np.prod(grid)) * block, block
        self.number, self.parameters = np.arange(self.count), parameters
        self.global_memory, self.shared_memory = global_memory, shared_memory
        self.active = np.ones(self.count, bool)  # Those that run the current instruction.
        self.counts = Counter()  # Of what warps did.
        special = {"%tid.x": self.number % block, "%laneid": self.number % WARP}
        places = np.unravel_index(self.number // block, grid, order="F")
        for axis, place, length in zip("xyz", places, grid, strict=True):
            special |= {f"%ctaid.{axis}": place, f"%nctaid.{axis}": np.full(self.count, length)}
        special["global_smem"] = np.zeros(self.count)  # The start of shared memory.
        self._registers = {name: values.astype(np.uint64) for name, values in special.items()}

    def read(self, operand, type):
        if operand.startswith("!"):
            return ~self.read(operand[1:], type)
        if operand not in self._registers:
            is_literal = operand[0] in "-0123456789"
            bits = _literal(operand) if is_literal else _UNWRITTEN
            self._registers[operand] = np.full(self.count, bits, np.uint64)
        bits, dtype = self._registers[operand], dtype_of(type)
        return bits != 0 if type == "pred" else bits.astype(f"u{dtype.itemsize}").view(dtype)

    def write(self, register, values):
        """Signed integers extend their sign, as they do in a wider register."""
        values = np.ascontiguousarray(values)
        bits = values.view(f"u{values.itemsize}") if values.dtype.kind == "f" else values
        bits = bits.astype(np.uint64)
        if not self.active.all():
            bits = np.where(self.active, bits, self._registers.get(register, np.uint64(_UNWRITTEN)))
        self._registers[register] = bits

    def count_warps(self, name):
        self.counts[name] += int(self.active.reshape(-1, WARP).any(1).sum())

    def require_together(self, group):
        """Each group of so many threads must be all here, or all elsewhere."""
        groups = self.active.reshape(-1, group)
        if (groups.any(1) != groups.all(1)).any():
            raise Fault(f"Only some of {group} threads reached an instruction that needs them all")

    def run(self, kernel):
        """Always run the earliest instruction that a thread waits at, so that branches rejoin."""
        places = np.zeros(self.count, np.int64)
        while (place := int(places.min())) != _FINISHED:
            here = self.active = places == place
            guard, opcode, operands = current = kernel.instructions[place]
            self.count_warps("instructions")
            self.active = here & self.read(guard, "pred") if guard else here
            places[here] += 1
            if opcode in ("bra", "bra.uni", "ret"):
                places[self.active] = kernel.labels[operands[0]] if operands else _FINISHED
                continue
            try:
                function, modifiers = _decode(opcode)
                with np.errstate(all="ignore"):
                    function(self, *modifiers, *operands)
            except Fault as fault:
                raise Fault(f"{fault}, at `{current}`.") from None
