"""The instructions that compute on a thread's own registers."""

from fractions import Fraction

import numpy as np
import torch

from tests.gpu.emulator.ptx import members
from tests.gpu.emulator.threads import dtype_of, instruction

_INTEGER, _BITS, _REAL = r"[us](?:16|32|64)", r"b(?:16|32|64)|pred", r"f(?:16|32|64)"


def _quotient(a, b):
    """Round towards zero. Dividing by zero gives some number, as on a GPU."""
    return (a - np.fmod(a, b)) // b


# Those whose operands and result all have the opcode's last word as their type.
_UNIFORM = {
    rf"add(?:\.rn)?\.({_INTEGER}|{_REAL})": np.add,
    rf"sub(?:\.rn)?\.({_INTEGER}|{_REAL})": np.subtract,
    rf"mul(?:\.rn)?\.({_REAL})": np.multiply,
    rf"mul\.lo\.({_INTEGER})": np.multiply,
    rf"mad\.lo\.({_INTEGER})": lambda a, b, c: a * b + c,
    r"div\.rn\.(f32|f64)": np.divide,
    r"rcp\.rn\.(f32|f64)": np.reciprocal,
    r"sqrt\.rn\.(f32|f64)": np.sqrt,
    rf"div\.({_INTEGER})": _quotient,
    rf"rem\.({_INTEGER})": np.fmod,
    rf"neg\.({_INTEGER}|{_REAL})": np.negative,
    rf"abs\.({_INTEGER}|{_REAL})": np.abs,
    r"copysign\.(f32|f64)": lambda sign, size: np.copysign(size, sign),
    rf"max\.({_INTEGER}|{_REAL})": np.fmax,
    rf"min\.({_INTEGER}|{_REAL})": np.fmin,
    rf"max\.NaN\.({_REAL})": np.maximum,
    rf"min\.NaN\.({_REAL})": np.minimum,
    rf"and\.({_BITS})": np.bitwise_and,
    rf"or\.({_BITS})": np.bitwise_or,
    rf"xor\.({_BITS})": np.bitwise_xor,
    rf"not\.({_BITS})": np.invert,
}
for _pattern, _function in _UNIFORM.items():

    @instruction(_pattern)
    def uniform(threads, type, result, *operands, function=_function):
        threads.write(result, function(*(threads.read(operand, type) for operand in operands)))


@instruction(r"(neg|abs)\.(?:bf16|bf16x2|f16x2)")
def change_signs(threads, verb, result, value):
    bits, signs = threads.read(value, "b32"), np.uint32(0x8000_8000)
    threads.write(result, bits ^ signs if verb == "neg" else bits & ~signs)


@instruction(r"fma\.rn\.(f32|f64)")
def fused_multiply_add(threads, type, result, *operands):
    a, b, c = (threads.read(operand, type) for operand in operands)
    values = a.astype(np.float64) * b + c
    for thread in np.flatnonzero(np.isfinite(values) & threads.active) if type == "f64" else ():
        values[thread] = Fraction(a[thread]) * Fraction(b[thread]) + Fraction(c[thread])
    threads.write(result, values.astype(a.dtype))


@instruction(r"fma\.rn\.(bf16)")
def fused_multiply_add_in_bfloat16(threads, type, result, *operands):
    a, b, c = (_read_number(threads, operand, type) for operand in operands)
    threads.write(result, _rounded(a.astype(np.float64) * b + c, type))


@instruction(r"(?:mul|mad)\.wide\.([us])(16|32)")
def multiply_widening(threads, sign, bits, result, a, b, addend="0"):
    narrow, wide = f"{sign}{bits}", f"{sign}{2 * int(bits)}"
    product = threads.read(a, narrow).astype(dtype_of(wide)) * threads.read(b, narrow)
    threads.write(result, product + threads.read(addend, wide))


@instruction(rf"mul\.hi\.({_INTEGER})")
def multiply_high(threads, type, result, a, b):
    product = threads.read(a, type).astype(object) * threads.read(b, type).astype(object)
    threads.write(result, (product >> int(type[1:])).astype(dtype_of(type)))


@instruction(r"(shl|shr)\.([bus]\d+)")
def shift(threads, direction, type, result, value, amount):
    """NumPy, like PTX, shifts everything out if the amount is the width or more."""
    values = threads.read(value, type)
    amounts = np.minimum(threads.read(amount, "u32"), 64).astype(values.dtype)
    threads.write(result, values << amounts if direction == "shl" else values >> amounts)


@instruction(r"bfe\.([us](?:32|64))")
def extract_bits(threads, type, result, value, start, length):
    width, start, length = int(type[1:]), int(start), int(length)
    threads.write(result, threads.read(value, type) << (width - start - length) >> (width - length))


@instruction(r"bfi\.(b32|b64)")
def insert_bits(threads, type, result, field, base, start, length):
    mask = dtype_of(type).type(((1 << int(length)) - 1) << int(start))
    inserted = threads.read(field, type) << int(start)
    threads.write(result, inserted & mask | threads.read(base, type) & ~mask)


@instruction(r"prmt\.b32")
def permute_bytes(threads, result, low, high, selector):
    """Each four bits of the selector pick a byte, or if the highest is set, its sign."""
    source = np.stack([threads.read(low, "b32"), threads.read(high, "b32")], 1).view(np.int8)
    choices = threads.read(selector, "b32")[:, None] >> np.arange(0, 16, 4)
    picked = np.take_along_axis(source, choices & 7, 1)
    threads.write(result, np.where(choices & 8, picked >> 7, picked).view(np.uint32)[:, 0])


@instruction(r"selp\.([busf]\d+)")
def select(threads, type, result, if_true, if_false, condition):
    choices = threads.read(if_true, type), threads.read(if_false, type)
    threads.write(result, np.where(threads.read(condition, "pred"), *choices))


_ORDERS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
_ORDERS |= {"gt": np.greater, "ge": np.greater_equal}


@instruction(rf"setp\.(eq|ne|lt|le|gt|ge|num|nan)(u?)\.({_INTEGER}|{_BITS}|{_REAL}|bf16)")
def compare(threads, order, is_unordered, type, result, *operands):
    """An ordered comparison with NaN is false, and an unordered one true."""
    a, b = (_read_number(threads, operand, type) for operand in operands)
    has_nan = (a != a) | (b != b)
    if order in _ORDERS:
        threads.write(result, np.where(has_nan, bool(is_unordered), _ORDERS[order](a, b)))
    else:
        threads.write(result, has_nan == (order == "nan"))


@instruction(r"mov\.([busf]\d+|pred)")
def move(threads, type, results, values):
    """A vector on either side packs or unpacks, its lowest part first."""
    results, values = members(results), members(values)
    if len(results) == len(values) == 1:
        return threads.write(results[0], threads.read(values[0], type))
    bits = int(type[1:])
    parts = np.stack([threads.read(value, f"b{bits // len(values)}") for value in values], 1)
    for register, part in zip(results, parts.view(f"u{bits // len(results) // 8}").T, strict=True):
        threads.write(register, part)
    return None


def _read_number(threads, operand, type):
    if type == "bf16":
        return (threads.read(operand, "b16").astype(np.uint32) << 16).view(np.float32)
    return threads.read(operand, type)


def _rounded(values, type):
    if type == "bf16":
        return torch.from_numpy(values).bfloat16().view(torch.uint16).numpy()
    return values.astype(dtype_of(type))


_TO_WHOLE = {None: np.asarray, "m": np.floor, "p": np.ceil, "z": np.trunc, "n": np.rint}


@instruction(rf"cvt(?:\.rn|\.r([mpzn])i)?(\.ftz)?\.([us]\d+|{_REAL}|bf16)\.([us]\d+|{_REAL}|bf16)")
def convert(threads, rounding, flushes, target, source, result, value):
    values = _read_number(threads, value, source)
    if flushes:
        values = values * ~(np.abs(values) < np.finfo(values.dtype).tiny)
    values = _TO_WHOLE[rounding](values)
    if values.dtype.kind == "f" and target[0] in "us":  # NaN gives 0, and the rest saturates.
        limits, whole = np.iinfo(dtype_of(target)), np.nan_to_num(values.astype(np.float64))
        inside = whole.clip(limits.min, None).astype(limits.dtype)
        values = np.where(whole >= limits.max, limits.dtype.type(limits.max), inside)
    threads.write(result, _rounded(values, target))


@instruction(r"cvt\.rn\.(f16|bf16)x2\.f32")
def convert_pair(threads, target, result, high, low):
    halves = [_rounded(threads.read(operand, "f32"), target) for operand in (low, high)]
    threads.write(result, np.stack(halves, 1).view(np.uint32)[:, 0])
