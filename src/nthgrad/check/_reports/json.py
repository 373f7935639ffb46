"""Reports as JSON. Later releases may add fields, and must keep reading every version."""

import dataclasses
import json
import math
import types
import typing
from pathlib import Path
from typing import Any

from nthgrad.check._reports.records import HeatMap, PathLike, Results

FORMAT = "nthgrad.check.report"
VERSION = 1


def _fields(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if not field.name.startswith("_")]


def _encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {name: _encode(getattr(value, name)) for name in _fields(value)}
    if isinstance(value, tuple):
        return [_encode(item) for item in value]
    # JSON has no such numbers, so they go as "nan", "inf" and "-inf".
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _decode(value: Any, kind: Any) -> Any:
    """Rebuild a value of this type, or raise if it is not one."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _decode(value, parts[0])
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and type(value) is dict:
        hints = typing.get_type_hints(kind)
        names = [name for name in _fields(kind) if name in value]
        return _consistent(kind(**{name: _decode(value[name], hints[name]) for name in names}))
    if origin is tuple and type(value) is list:
        kinds = parts[:1] * len(value) if parts[-1] is ... else parts
        return tuple(_decode(*pair) for pair in zip(value, kinds, strict=True))
    if origin is dict and type(value) is dict:
        return {key: _decode(item, parts[1]) for key, item in value.items()}
    if kind is float and (type(value) in (int, float) or value in ("nan", "inf", "-inf")):
        return float(value)
    if type(value) is kind or (origin is typing.Literal and value in parts):
        return value
    raise ValueError(
        f"it has {value!r:.40} in place of {getattr(kind, '__name__', kind)}{[*parts] or ''}"
    )


def _consistent(value: Any) -> Any:
    if isinstance(value, Results) and value.verdict != "fail":
        statuses = {chain.status for chain in value.chains}
        if value.failures or "fail" in statuses or (value and statuses.isdisjoint({"pass"})):
            raise ValueError(f"its verdict {value.verdict!r} contradicts its results")
    if isinstance(value, HeatMap):
        lengths = [len(value.cells), *{len(row) for row in value.cells}]
        has_axes = len(value.axes) <= 2 and all(0 <= axis < len(value.shape) for axis in value.axes)
        if len(lengths) != 2 or 0 in lengths or not has_axes:
            raise ValueError("a heat map has no cells, ragged rows or an unknown axis")
    return value


def dumps(report: Any) -> str:
    head = {"format": FORMAT, "version": VERSION, "kind": "sweep", "verdict": report.verdict}
    return json.dumps(head | _encode(report), allow_nan=False) + "\n"


def read(path: PathLike, single: type, sweep: type) -> Any:
    """Return the file's report, as an instance of one of the two dataclasses."""
    try:
        saved = json.loads(Path(path).read_bytes())
        if not isinstance(saved, dict) or saved.get("format") != FORMAT:
            raise ValueError(f"its format is not {FORMAT!r}")
        if _decode(saved["version"], int) > VERSION:
            raise ValueError(f"its version is {saved['version']}, above {VERSION}; upgrade nthgrad")
        report = _decode(saved, sweep if saved["kind"] == "sweep" else single)
        if report.verdict != saved["verdict"]:
            raise ValueError(f"its verdict {saved['verdict']!r} contradicts its rows")
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"load: path must hold a saved report, got {path}: {error}.") from None
    return report
