"""The public elliptic integrals."""

from torch import Tensor

from nthgrad.special._family import Input, evaluate


def elliprc(x: Input, y: Input) -> Tensor:
    """Carlson's degenerate integral RC(x, y) = ½ ∫₀^∞ (t + x)^(−½) (t + y)^(−1) dt.

    Args:
        x: At least 0, or complex.
        y: Any. A negative one gives the Cauchy principal value, and 0 is a pole.

    >>> nthgrad.special.elliprc(0.0, 0.25)
    tensor(3.1416)
    """
    return evaluate(elliprc, x, y)


def elliprd(x: Input, y: Input, z: Input) -> Tensor:
    """Carlson's integral of the second kind, RD(x, y, z) = RJ(x, y, z, z).

    Args:
        x: At least 0, or complex.
        y: Likewise. With x and y both 0, the result is infinite.
        z: Likewise, and 0 is a pole.

    >>> nthgrad.special.elliprd(0.0, 2.0, 1.0)
    tensor(1.7972)
    """
    return evaluate(elliprd, x, y, z)


def elliprf(x: Input, y: Input, z: Input) -> Tensor:
    """Carlson's integral of the first kind, RF = ½ ∫₀^∞ ((t + x)(t + y)(t + z))^(−½) dt.

    Args:
        x: At least 0, or complex.
        y: Likewise.
        z: Likewise. With two of the three at 0, the result is infinite.

    >>> nthgrad.special.elliprf(1.0, 2.0, 0.0)
    tensor(1.3110)
    """
    return evaluate(elliprf, x, y, z)


def elliprg(x: Input, y: Input, z: Input) -> Tensor:
    """Carlson's symmetric integral of the second kind: the mean of √(xu² + yv² + zw²) on a sphere.

    Args:
        x: At least 0, or complex.
        y: Likewise.
        z: Likewise.

    >>> nthgrad.special.elliprg(0.0, 16.0, 16.0)
    tensor(3.1416)
    """
    return evaluate(elliprg, x, y, z)


def elliprj(x: Input, y: Input, z: Input, p: Input) -> Tensor:
    """Carlson's integral of the third kind, (3/2) ∫₀^∞ ((t + x)(t + y)(t + z))^(−½) / (t + p) dt.

    Args:
        x: At least 0, or complex.
        y: Likewise.
        z: Likewise. With two of the three at 0, the result is infinite.
        p: Any. A negative one gives the Cauchy principal value, and 0 is a pole.

    >>> nthgrad.special.elliprj(2.0, 3.0, 4.0, -0.5)
    tensor(0.2472)
    """
    return evaluate(elliprj, x, y, z, p)


def ellipk(m: Input) -> Tensor:
    """The complete integral of the first kind, K(m) = F(π/2, m).

    Args:
        m: The parameter k². At most 1, which is a pole, or complex.

    >>> nthgrad.special.ellipk(0.5)
    tensor(1.8541)
    """
    return evaluate(ellipk, m)


def ellipe(m: Input) -> Tensor:
    """The complete integral of the second kind, E(m) = E(π/2, m).

    Args:
        m: The parameter k². At most 1, or complex.

    >>> nthgrad.special.ellipe(0.5)
    tensor(1.3506)
    """
    return evaluate(ellipe, m)


def ellipd(m: Input) -> Tensor:
    """The complete integral D(m) = D(π/2, m), which is (K − E) / m without its cancellation.

    Args:
        m: The parameter k². At most 1, which is a pole, or complex.

    >>> nthgrad.special.ellipd(0.0)
    tensor(0.7854)
    """
    return evaluate(ellipd, m)


def ellippi(n: Input, m: Input) -> Tensor:
    """The complete integral of the third kind, Π(n, m) = Π(n, π/2, m).

    Args:
        n: The characteristic. 1 is a pole, and above it the result is a Cauchy principal value.
        m: The parameter k². At most 1, which is a pole, or complex.

    >>> nthgrad.special.ellippi(0.5, 0.5)
    tensor(2.7013)
    """
    return evaluate(ellippi, n, m)


def ellipkinc(phi: Input, m: Input) -> Tensor:
    """The integral of the first kind, F(φ, m) = ∫₀^φ (1 − m sin²θ)^(−½) dθ.

    Args:
        phi: The amplitude, of any size and sign.
        m: The parameter k². A real result needs m sin²θ ≤ 1 all the way to φ.

    >>> nthgrad.special.ellipkinc(1.0, 0.5)
    tensor(1.0832)
    """
    return evaluate(ellipkinc, phi, m)


def ellipeinc(phi: Input, m: Input) -> Tensor:
    """The integral of the second kind, E(φ, m) = ∫₀^φ (1 − m sin²θ)^½ dθ.

    Args:
        phi: The amplitude, of any size and sign.
        m: The parameter k². A real result needs m sin²θ ≤ 1 all the way to φ.

    >>> nthgrad.special.ellipeinc(1.0, 0.5)
    tensor(0.9273)
    """
    return evaluate(ellipeinc, phi, m)


def ellipdinc(phi: Input, m: Input) -> Tensor:
    """The integral D(φ, m) = ∫₀^φ sin²θ (1 − m sin²θ)^(−½) dθ.

    Args:
        phi: The amplitude, of any size and sign.
        m: The parameter k². A real result needs m sin²θ ≤ 1 all the way to φ.

    >>> nthgrad.special.ellipdinc(1.0, 0.5)
    tensor(0.3118)
    """
    return evaluate(ellipdinc, phi, m)


def ellippiinc(n: Input, phi: Input, m: Input) -> Tensor:
    """The integral of the third kind, Π(n, φ, m) = ∫₀^φ (1 − m sin²θ)^(−½) / (1 − n sin²θ) dθ.

    Args:
        n: The characteristic. Past n sin²θ = 1, the result is a Cauchy principal value.
        phi: The amplitude, of any size and sign.
        m: The parameter k². A real result needs m sin²θ ≤ 1 all the way to φ.

    >>> nthgrad.special.ellippiinc(0.3, 1.0, 0.5)
    tensor(1.1923)
    """
    return evaluate(ellippiinc, n, phi, m)
