"""Private names that version 0.1 left in users' files."""

import functools
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from types import ModuleType

from nthgrad._core import pickling

# Its pickles name the module that defined each function and class. These are those modules, under
# the public one that exports their contents. The list is complete, whatever moves.
_DEFINED_IN = {
    "nthgrad": """
        _core.backends attention._function deformable._attention.function
        deformable._convolution.function filtering._activation.function filtering._filtered_lrelu
        filtering._fir.function integrations._any_order integrations._torch
        integrations._transformers sampling._affine sampling._deformable.function sampling._extras
        sampling._grid sampling._resample sampling._resize sampling._sample.function sampling._warp
    """,
    "nthgrad.check": """
        check._assertions check._case check._derivatives check._gradcheck check._json check._kernel
        check._parity check._replay check._report check._reports.json check._reports.report
        check._sweep
    """,
    "nthgrad.compat.mmcv2": """
        compat._mmcv compat._mmcv.attention compat._mmcv.convolution compat._mmcv.extension
    """,
    "nthgrad.compat.stylegan": "compat.stylegan._convolution compat.stylegan._operators",
    "nthgrad.compat.torchdiffeq": "compat.torchdiffeq._odeint",
    "nthgrad.compat.xitorch": """
        compat.xitorch._modules compat.xitorch._operator compat.xitorch._packer
    """,
    "nthgrad.compat.xitorch.integrate": "compat.xitorch._sampled",
    "nthgrad.compat.xitorch.interpolate": "compat.xitorch._sampled",
    "nthgrad.copula": "copula._copula copula._generators copula._inverse",
    "nthgrad.flow": "flow._maps flow._measures",
    "nthgrad.integrate": """
        _solvers.control integrate._ivp integrate._monte_carlo integrate._ode.event
        integrate._ode.gradient integrate._ode.ivp integrate._quad integrate._squad
    """,
    "nthgrad.interpolate": "interpolate._interp1d",
    "nthgrad.linalg": """
        linalg._basis_check linalg._entries linalg._jacobians linalg._matrix_function
        linalg._operator linalg._solve linalg._svd linalg._symeig
    """,
    "nthgrad.ndimage": "ndimage._filters ndimage._transforms",
    "nthgrad.nn": "nn._activation nn._attention nn._convolution nn._tacotron",
    "nthgrad.optimize": "optimize._api",
    "nthgrad.special": "special._elliptic.function special._integrals",
}


def restore_modules() -> None:
    """Let each of those modules be imported, and find elsewhere the names that it lacks."""
    heirs = defaultdict(list)
    for public, modules in _DEFINED_IN.items():
        for old in modules.split():
            heirs[f"nthgrad.{old}"].append(sys.modules[public])
    for old, found in heirs.items():
        vars(_module(old))["__getattr__"] = functools.partial(_find, old, found)


def _module(name: str) -> ModuleType:
    if name not in sys.modules:
        _module(name.rpartition(".")[0])
        sys.modules[name] = ModuleType(name)
    return sys.modules[name]


def _find(old: str, heirs: Sequence[ModuleType], name: str) -> object:
    for module in heirs:
        if name in module.__all__:
            return getattr(module, name)
    if name.startswith("__") or not hasattr(pickling.parts, name):
        raise AttributeError(f"module {old!r} has no attribute {name!r}")
    return getattr(pickling.parts, name)


def operand(name: str) -> str:
    """Return the operand that an exported program means. Files spell directions in three ways."""
    if old := re.fullmatch(r"([a-z]+)\.?(\d+)", name):
        return f"{'position' if old[1] == 'direction' else old[1]}:{old[2]}"
    return name
