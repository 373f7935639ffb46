"""Masks of lanes, held as the bits of an integer."""

from nthgrad._jit.numbers import BOOL, I32
from nthgrad._jit.values import Value


def pack(mask: Value) -> Value:
    """Return an integer whose bit i is lane i."""
    builder, narrow = mask.builder, f"i{mask.width}"
    bits = builder.assign(f"bitcast {mask} to {narrow}")
    return builder.emit(I32, None, f"zext {narrow} {bits} to i32")


def unpack(bits: Value, lanes: int) -> Value:
    narrow = bits.builder.assign(f"trunc {bits} to i{lanes}")
    return bits.builder.emit(BOOL, lanes, f"bitcast i{lanes} {narrow} to {BOOL.of(lanes)}")


def count(bits: Value) -> Value:
    return bits.builder.call("llvm.ctpop.i32", I32, None, bits)


def lowest(bits: Value) -> Value:
    """Return the lowest lane that is set. There must be one."""
    return bits.builder.call("llvm.cttz.i32", I32, None, bits, bits.builder.constant(1, BOOL))
