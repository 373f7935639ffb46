"""Reports as one page."""

import math
from typing import Any

import jinja2

from nthgrad.check._reports import tables
from nthgrad.check._reports.report import SweepReport


def _colour(excess: float) -> str:
    """Blues up to the tolerance and reds beyond it, each darker by decades."""
    if excess <= 0:
        return "#f4f6f8"
    decades = math.log10(excess)
    if excess <= 1:
        return f"hsl(210 60% {72 - 7 * max(decades, -3):.0f}%)"
    return f"hsl(8 85% {62 - 5 * min(decades, 6):.0f}%)"


def render(report: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nthgrad.check", "_reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html.jinja").render(
        report=report, is_sweep=isinstance(report, SweepReport), tables=tables, colour=_colour
    )
