"""Draw the manual's chart from the tables of docs/benchmarks.md."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_DOCS = Path(__file__).parent.parent / "docs"
_PASSES = {"forward": "#1b6ca8", "step": "#e08a1e", "second": "#5a9e5a"}
_LABELS = {
    "digits": "grid_sample, digits",
    "augmentation": "grid_sample, augmentation",
    "volume": "grid_sample, volume",
    "registration": "grid_sample, registration",
    "image": "grid_sample, image",
    "image, bicubic": "grid_sample, bicubic",
    "features": "grid_sample, features",
    "triplane": "grid_sample, triplane",
    "warp_affine, image": "warp_affine, image",
    "attention, encoder": "ms_deform_attn, encoder",
    "attention, decoder": "ms_deform_attn, decoder",
    "up by 2": "upfirdn2d, up by 2",
    "down by 2": "upfirdn2d, down by 2",
    "bias and leaky ReLU": "bias_act, leaky ReLU",
}


def _ratios(page: str) -> dict[tuple[str, str], float]:
    """Return each workload's ratio in each pass."""
    found, header = {}, []
    for line in page.splitlines():
        cells = [cell.strip() for cell in line.strip("|").split("|")]
        if cells[0] == "Workload":
            header = cells
        elif cells[0] in _LABELS:
            for name, cell in zip(header, cells, strict=True):
                if name in _PASSES and cell:
                    found[cells[0], name] = float(cell)
    return found


def main() -> None:
    ratios = _ratios((_DOCS / "benchmarks.md").read_text("utf-8"))
    figure = Figure(figsize=(8, 6.5), layout="constrained")
    axes = figure.subplots()
    for place, (name, colour) in enumerate(_PASSES.items()):
        rows = {row: ratios[key, name] for row, key in enumerate(_LABELS) if (key, name) in ratios}
        heights = [row + 0.27 * (place - 1) for row in rows]
        bars = axes.barh(heights, [*rows.values()], 0.27, color=colour, label=name)
        axes.bar_label(bars, fmt="%g", padding=2, fontsize=7)
    axes.set(xscale="log", xlim=(1, 100), xlabel="Times faster than plain PyTorch, on two cores")
    axes.set_xticks([1, 3, 10, 30, 100], ["1", "3", "10", "30", "100"])
    axes.set_yticks(range(len(_LABELS)), _LABELS.values())
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "nthgrad"}):
        figure.savefig(_DOCS / "images" / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
