"""Moving data across lanes: transposes, interleaving, sums and partial vectors."""

from collections.abc import Iterator, Sequence

from nthgrad._jit.numbers import I32, total
from nthgrad._jit.values import Index, Pointer, Value

# Shuffles are cheapest inside blocks of this many bits.
_BLOCK_BITS = 128


def concatenate(parts: Sequence[Value]) -> Value:
    if len(parts) == 1:
        return parts[0] if parts[0].lanes else parts[0].broadcast(1)
    middle = (len(parts) + 1) // 2
    left, right = concatenate(parts[:middle]), concatenate(parts[middle:])
    width = max(left.width, right.width)
    picks = [*range(left.width), *range(width, width + right.width)]
    return resize(left, width).shuffle(picks, resize(right, width))


def resize(vector: Value, lanes: int) -> Value:
    """Keep the first lanes, or add lanes that repeat the first."""
    if lanes == vector.lanes:
        return vector
    return vector.shuffle([lane if lane < vector.width else 0 for lane in range(lanes)])


def _pick(vectors: Sequence[Value], picks: Sequence[int]) -> Value:
    """Shuffle lanes out of several vectors. LLVM would take a longer vector apart lane by lane."""
    lanes = vectors[0].width
    first, *others = sorted({pick // lanes for pick in picks})
    result, held = vectors[first], [pick % lanes for pick in picks]
    for part in others:
        taken = zip(picks, held, strict=True)
        merged = [lanes + pick % lanes if pick // lanes == part else old for pick, old in taken]
        result, held = result.shuffle(merged, vectors[part]), [*range(lanes)]
    return result if others else result.shuffle(held)


def interleave(vectors: Sequence[Value]) -> list[Value]:
    """Return lane 0 of every vector, then lane 1, and so on, cut into as many vectors."""
    lanes = vectors[0].width
    picks = [part * lanes + lane for lane in range(lanes) for part in range(len(vectors))]
    return [_pick(vectors, picks[start : start + lanes]) for start in range(0, len(picks), lanes)]


def deinterleave(vectors: Sequence[Value]) -> list[Value]:
    """The inverse of `interleave`."""
    parts, lanes = len(vectors), vectors[0].width
    return [_pick(vectors, range(part, parts * lanes, parts)) for part in range(parts)]


def sum_each(vectors: Sequence[Value]) -> Value:
    """Return a vector whose lane i is the sum of `vectors[i]`. Widths are powers of two."""
    folded = list(vectors)
    while (width := folded[0].width) * folded[0].element.bits > _BLOCK_BITS:
        low, high = range(width // 2), range(width // 2, width)
        folded = [vector.shuffle(low) + vector.shuffle(high) for vector in folded]
    total = concatenate(folded)
    while total.width > len(vectors):
        even, odd = (total.shuffle(range(parity, total.width, 2)) for parity in (0, 1))
        total = even + odd
    return total


def multiply_and_fold(left: Sequence[Value], right: Sequence[Value]) -> Value:
    """Return a vector for `sum_each`, whose lanes add up to the dot product of two vector lists."""
    width = 1 << (left[0].width - 1).bit_length()
    return total([_pad(a, width) * _pad(b, width) for a, b in zip(left, right, strict=True)])


def _pad(vector: Value, lanes: int) -> Value:
    if lanes == vector.width:
        return vector
    return vector.shuffle([min(lane, vector.width) for lane in range(lanes)], vector.like(0))


def first(count: Value, lanes: int) -> Value:
    """Return a mask of the first `count` lanes."""
    return count.builder.vector(range(lanes), I32) < count.clamp_min(0).clamp_max(lanes).to(I32)


def _pieces(columns: int, block: int) -> Iterator[tuple[int, int]]:
    """Cut columns into (start, length) pieces, each a power of two that fits in a block."""
    start = 0
    while start < columns:
        length = min(block, 1 << ((columns - start).bit_length() - 1))
        yield start, length
        start += length


def _rows_held(rows: int, block: int, length: int) -> list[list[int]]:
    """Deal the rows of a piece to `length` vectors, so that a transpose stays inside blocks."""
    share = block // length
    return [
        [start + part * share + row for start in range(0, rows, block) for row in range(share)]
        for part in range(length)
    ]


def _in_blocks(pattern: Sequence[int], left: Value, right: Value) -> Value:
    """Apply a shuffle of two blocks to each pair of blocks."""
    block, lanes = len(pattern), left.width
    picks = [
        start + pick % block + lanes * (pick // block)
        for start in range(0, lanes, block)
        for pick in pattern
    ]
    return left.shuffle(picks, right)


def load_columns(rows: Sequence[Pointer], columns: int) -> list[Value]:
    """Read `columns` adjacent elements at each row. Lane r of result c is `rows[r][c]`."""
    block = min(len(rows), _BLOCK_BITS // rows[0].element.bits)
    results = []
    for start, length in _pieces(columns, block):
        vectors = [
            concatenate([(rows[row] + start).load(length) for row in held])
            for held in _rows_held(len(rows), block, length)
        ]
        for _ in range(length.bit_length() - 1):
            vectors = [
                _in_blocks(range(parity, 2 * block, 2), left, right)
                for parity in (0, 1)
                for left, right in zip(vectors[::2], vectors[1::2], strict=True)
            ]
        results += vectors
    return results


def store_columns(rows: Sequence[Pointer], columns: Sequence[Value]) -> None:
    """The inverse of `load_columns`."""
    block = min(len(rows), _BLOCK_BITS // rows[0].element.bits)
    zipped = [lane // 2 + block * (lane % 2) for lane in range(2 * block)]
    for start, length in _pieces(len(columns), block):
        vectors = [column.to(rows[0].element) for column in columns[start : start + length]]
        for _ in range(length.bit_length() - 1):
            vectors = [
                _in_blocks(pattern, left, right)
                for left, right in zip(vectors[: length // 2], vectors[length // 2 :], strict=True)
                for pattern in (zipped[:block], zipped[block:])
            ]
        for vector, held in zip(vectors, _rows_held(len(rows), block, length), strict=True):
            for place, row in enumerate(held):
                piece = vector.shuffle(range(place * length, (place + 1) * length))
                (rows[row] + start).store(piece)


def load_interleaved(
    source: Pointer, low: Value, high: Value, lanes: int, parts: int
) -> list[Value]:
    """Deal the elements from `low` up to `high` to `parts` vectors, and touch no others.

    The other lanes are zero.
    """
    pieces = {
        at: source.builder.array(source.element, lanes) for at in range(0, lanes * parts, lanes)
    }
    for whole in source.builder.either((low <= 0) & (high >= lanes * parts)):
        for at, piece in pieces.items():
            if whole:
                piece.store((source + at).load(lanes))
            else:
                mask = first(high - at, lanes) & ~first(low - at, lanes)
                piece.store((source + at).load_masked(mask))
    return deinterleave([piece.load(lanes) for piece in pieces.values()])


def load_first(source: Pointer, count: Value, lanes: int, stride: Index = 1) -> Value:
    """Read the first `count` of `lanes` strided elements, and nothing after. The rest are zero."""
    builder = source.builder
    if isinstance(stride, int) and stride == 1:
        return load_interleaved(source, builder.index(0), count, lanes, 1)[0]
    spare, result = (builder.array(source.element, lanes) for _ in range(2))
    for whole in builder.either(count >= lanes):
        if whole:
            result.store(concatenate([source[stride * lane] for lane in range(lanes)]))
        else:
            spare.clear(lanes)
            with builder.loop(0, count) as lane:
                spare[lane] = source[lane * stride]
            result.store(spare.load(lanes))
    return result.load(lanes)


def store_interleaved(destination: Pointer, vectors: Sequence[Value], count: Index) -> None:
    """Write the first `count` elements of the interleaved vectors, and nothing after."""
    lanes, mixed = vectors[0].width, interleave(vectors)
    pieces = {part * lanes: piece.to(destination.element) for part, piece in enumerate(mixed)}
    if isinstance(count, int):
        for at in range(0, count, lanes):
            (destination + at).store(resize(pieces[at], min(lanes, count - at)))
        return
    for whole in destination.builder.either(count >= lanes * len(pieces)):
        for at, piece in pieces.items():
            if whole:
                (destination + at).store(piece)
            else:
                (destination + at).store_masked(piece, first(count - at, lanes))


def store_first(destination: Pointer, vector: Value, count: Value) -> None:
    """Write the first `count` lanes, and nothing after."""
    store_interleaved(destination, [vector], count)
