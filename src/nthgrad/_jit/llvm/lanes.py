"""Moving data across lanes: interleaving, sums and partial vectors."""

from collections.abc import Sequence

from nthgrad._jit.llvm.values import Index, Pointer, Value
from nthgrad._jit.numbers import I32, total

# Shuffles are cheapest inside blocks of this many bits.
BLOCK_BITS = 128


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
    folded, part = list(vectors), vectors[0].width  # Each sum is spread over `part` lanes.
    while part * folded[0].element.bits > BLOCK_BITS:
        part //= 2
        # Two vectors share their shuffles where they can.
        paired = len(folded) % 2 == 0
        lanes = range(folded[0].width * (1 + paired))
        low, high = ([lane for lane in lanes if lane // part % 2 == half] for half in (0, 1))
        pairs = zip(folded[:: 1 + paired], folded[paired :: 1 + paired], strict=True)
        folded = [a.shuffle(low, b) + a.shuffle(high, b) for a, b in pairs]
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
