"""SciPy's ways to continue an axis beyond its ends, as formulas for tensors and kernels."""

from nthgrad._jit.formulas import T


def modulo(x: T, period: T) -> T:
    return x - (x / period).floor() * period


def mirrored(x: T, length: T, boundary: str) -> T:
    """Fold positions back in SciPy's own steps, which decide the way a tie falls."""
    margin = 0.5 * (boundary == "reflect")
    span = length + (2 * margin - 1)
    folded = modulo((x + margin).abs(), (span * 2).clamp_min(1))
    is_back = (folded > span) & ((x < 0) | (folded - margin >= length))
    moved = (span * 2 - folded).where(is_back, folded) - margin
    return x.where((x >= 0) & (x <= length - 1), moved) * span.clamp_max(1)


def wrapped(x: T, length: T) -> tuple[T, T]:
    """Return the positions and their turns in "wrap", where the first and last pixel coincide."""
    period = (length - 1).clamp_min(1)
    turns = (x.abs() / period).floor()
    turns = turns.where(x > period, 0) - (turns + 1).where(x < 0, 0)
    return (x - turns * period) * (length - 1).clamp_max(1), turns


def pixel_at(place: T, length: T, boundary: str) -> T:
    """Return the pixel that a whole position stands for, or −1 for the constant outside."""
    if boundary == "grid-constant":
        return place.where((place >= 0) & (place < length), -1)
    if boundary == "grid-wrap":
        place = modulo(place, length)
    elif boundary != "nearest":
        place = mirrored(place, length, boundary)
    return place.clamp_min(0).clamp_max(length - 1)
