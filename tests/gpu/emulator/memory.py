"""Memory, and the instructions that move values between it and threads."""

import ctypes

import numpy as np

from tests.gpu.emulator.ptx import members
from tests.gpu.emulator.threads import WARP, Fault, dtype_of, instruction

_SECTOR = 32  # A GPU moves global memory in pieces of so many bytes.
_ACCESS = r"(global|shared)(?:::cta)?(?:\.nc)?(?:\.v[248])?\.([busf]\d+)"


class GlobalMemory:
    """The bytes of a launch's tensors, from each one's first element to its last."""

    def __init__(self, tensors):
        self._spans = []
        for tensor in (tensor for tensor in tensors if tensor.numel()):
            last = sum(
                (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            content = ctypes.c_uint8 * ((last + 1) * tensor.element_size())
            start = tensor.data_ptr()
            self._spans.append((start, np.ctypeslib.as_array(content.from_address(start))))

    def locate(self, addresses, size, _blocks):
        """Yield some bytes, the accesses that fall in them, and their offsets there."""
        left = np.ones(len(addresses), bool)
        for start, content in self._spans:
            inside = left & (addresses >= start) & (addresses <= start + len(content) - size)
            if inside.any():
                left &= ~inside
                yield content, inside, addresses[inside] - start
        if left.any():
            raise Fault("An access lies outside the kernel's tensors")


class SharedMemory:
    """Each block's own bytes."""

    def __init__(self, blocks, size):
        self._size, self._content = size, np.full(blocks * size, 0xFF, np.uint8)

    def locate(self, addresses, size, blocks):
        if ((addresses < 0) | (addresses + size > self._size)).any():
            raise Fault("An access lies outside shared memory")
        yield self._content, slice(None), addresses + blocks * self._size


def _addresses(threads, space, operand):
    base, _, offset = operand.strip("[]").partition("+")
    type = "u64" if space == "global" else "u32"
    return threads.read(base.strip(), type).astype(np.int64) + int(offset or 0)


def _locate(threads, space, addresses, size, kind):
    addresses, numbers = addresses[threads.active], threads.number[threads.active]
    if (addresses % size).any():
        raise Fault(f"An access of {size} bytes is not aligned")
    if space == "global":  # A warp's accesses to one sector are merged.
        sectors = np.unique(np.stack([numbers // WARP, addresses // _SECTOR]), axis=1)
        threads.counts[f"{kind} sectors"] += sectors.shape[1]
    memory = threads.global_memory if space == "global" else threads.shared_memory
    return [*memory.locate(addresses, size, numbers // threads.block)]


def _load(threads, space, addresses, dtype, count):
    """Return `count` consecutive values for each thread."""
    size, loaded = dtype.itemsize * count, np.zeros((threads.count, count), dtype)
    places = np.flatnonzero(threads.active)
    for content, some, offsets in _locate(threads, space, addresses, size, "loaded"):
        loaded[places[some]] = content[offsets[:, None] + np.arange(size)].view(dtype)
    return loaded


def _store(threads, space, addresses, values):
    stored = np.ascontiguousarray(values[threads.active]).view(np.uint8)
    for content, some, offsets in _locate(threads, space, addresses, stored.shape[1], "stored"):
        content[offsets[:, None] + np.arange(stored.shape[1])] = stored[some]


def _vectors(threads, operand, type):
    return np.stack([threads.read(member, type) for member in members(operand)], 1)


@instruction(r"ld\.param(?:::entry)?\.([busf]\d+)")
def load_parameter(threads, type, result, name):
    bits = np.full(threads.count, threads.parameters[name.strip("[]")], np.uint64)
    threads.write(result, bits.astype(f"u{dtype_of(type).itemsize}").view(dtype_of(type)))


@instruction(rf"ld\.{_ACCESS}")
def load(threads, space, type, results, address):
    registers, addresses = members(results), _addresses(threads, space, address)
    loaded = _load(threads, space, addresses, dtype_of(type), len(registers))
    for register, values in zip(registers, loaded.T, strict=True):
        threads.write(register, values)


@instruction(rf"st\.{_ACCESS}")
def store(threads, space, type, address, values):
    _store(threads, space, _addresses(threads, space, address), _vectors(threads, values, type))


@instruction(r"(?:red|atom)\.global\.gpu\.relaxed\.(add|max)(?:\.v[24])?\.([us]\d+|f32|f64)")
def atomic(threads, verb, type, *operands):
    """The old values that `atom` returns are left unwritten, since no kernel reads them."""
    address, values = operands[-2:]
    terms, dtype = _vectors(threads, values, type)[threads.active], dtype_of(type)
    if type == "f32":  # The hardware drops subnormal terms.
        terms[np.abs(terms) < np.finfo(dtype).tiny] = 0
    addresses, width = _addresses(threads, "global", address), terms.shape[1]
    located = _locate(threads, "global", addresses, width * dtype.itemsize, "atomic")
    for content, some, offsets in located:
        places = offsets[:, None] // dtype.itemsize + np.arange(width)
        (np.add if verb == "add" else np.maximum).at(content.view(dtype), places, terms[some])


def _matrix_places(threads, address, matrix, is_transposed):
    """Return the addresses of each thread's two elements of an 8×8 matrix of 16-bit values.

    Eight threads give its rows' addresses. Thread t has row t // 4, from column 2 · (t % 4) on.
    """
    threads.require_together(WARP)
    rows, lane = _addresses(threads, "shared", address), threads.number % WARP
    first = threads.number - lane + 8 * matrix
    pairs = [(lane // 4, 2 * (lane % 4) + half) for half in range(2)]
    pairs = [pair[::-1] for pair in pairs] if is_transposed else pairs
    return [rows[first + row] + 2 * column for row, column in pairs]


_MATRICES = r"matrix\.sync\.aligned\.m8n8\.x[124](\.trans)?\.shared(?:::cta)?\.b16"


@instruction(f"ld{_MATRICES}")
def load_matrices(threads, is_transposed, results, address):
    loaded = []
    for matrix in range(len(members(results))):
        places = _matrix_places(threads, address, matrix, is_transposed)
        loaded.append(np.hstack([_load(threads, "shared", p, dtype_of("b16"), 1) for p in places]))
    for register, halves in zip(members(results), loaded, strict=True):
        threads.write(register, halves.view(np.uint32)[:, 0])


@instruction(f"st{_MATRICES}")
def store_matrices(threads, is_transposed, address, values):
    for matrix, register in enumerate(members(values)):
        halves = threads.read(register, "b32").view(np.uint16).reshape(-1, 2)
        for half, places in enumerate(_matrix_places(threads, address, matrix, is_transposed)):
            _store(threads, "shared", places, halves[:, [half]])


@instruction(r"shfl\.sync\.(bfly|idx)\.b32")
def shuffle(threads, mode, result, value, lane, limit, _participants):
    threads.require_together(WARP)
    if (threads.read(limit, "b32") != WARP - 1).any():
        raise Fault("The emulator lacks shuffles within a part of a warp")
    own, given = threads.number % WARP, threads.read(lane, "s32") % WARP
    source = threads.number - own + (own ^ given if mode == "bfly" else given)
    threads.write(result, threads.read(value, "b32")[source])


@instruction(r"redux\.sync\.add\.s32")
def sum_over_warp(threads, result, value, _participants):
    threads.require_together(WARP)
    sums = threads.read(value, "s32").reshape(-1, WARP).sum(1, dtype=np.int32)
    threads.write(result, sums.repeat(WARP))


@instruction(r"bar\.(warp\.)?sync")
def barrier(threads, is_within_warp, _number):
    """In lockstep there is nothing to wait for."""
    threads.require_together(WARP if is_within_warp else threads.block)
    if not is_within_warp:
        threads.count_warps("barriers")
