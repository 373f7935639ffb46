"""Reports as JSON. Later releases may add fields, and must keep reading every version."""

import dataclasses
import json
import math
import types
import typing
from pathlib import Path
from typing import Any

from nthgrad.check._reports.report import PathLike, Report, SweepReport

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
    if value is None:
        return None
    if isinstance(kind, types.UnionType):
        return _decode(value, typing.get_args(kind)[0])
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        names = [name for name in _fields(kind) if name in value]
        return kind(**{name: _decode(value[name], hints[name]) for name in names})
    if typing.get_origin(kind) is tuple:
        return tuple(_decode(item, typing.get_args(kind)[0]) for item in value)
    return float(value) if kind is float else value


def dumps(report: Any) -> str:
    head = {"format": FORMAT, "version": VERSION, "kind": "sweep", "verdict": report.verdict}
    return json.dumps(head | _encode(report), allow_nan=False) + "\n"


def load(path: PathLike) -> Report | SweepReport:
    """Read a report that `save_json` or `nthgrad check --json` wrote, in any release so far."""
    try:
        saved = json.loads(Path(path).read_bytes())
        if not isinstance(saved, dict) or saved.get("format") != FORMAT:
            raise ValueError(f"its format is not {FORMAT!r}")
        if saved["version"] > VERSION:
            raise ValueError(f"its version is {saved['version']}, above {VERSION}; upgrade nthgrad")
        report: Report | SweepReport = _decode(
            saved, SweepReport if saved["kind"] == "sweep" else Report
        )
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"load: path must hold a saved report, got {path}: {error}.") from None
    return report
