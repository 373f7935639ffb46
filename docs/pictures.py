"""Draw the manual's pictures into docs/images. The checker's report needs Chromium."""

import re
import subprocess
import tempfile
from pathlib import Path

import matplotlib
import torch
from matplotlib.figure import Figure
from torch.nn.attention import SDPBackend, sdpa_kernel

import nthgrad

DOCS = Path(__file__).parent
BLUE, ORANGE, GREEN, GREY = "#1b6ca8", "#e08a1e", "#5a9e5a", "#e8e8e8"
PASSES = {"forward": BLUE, "step": ORANGE, "second": GREEN}
# The rows of benchmarks.md that the chart shows.
WORKLOADS = {
    "digits": "grid_sample, 28×28 digits",
    "image": "grid_sample, colour images",
    "registration": "grid_sample, 3D registration",
    "attention, encoder": "deformable attention",
    "up by 2": "upfirdn2d, up by 2",
}

DERIVATIVES = [
    "Laplacian in 3D",
    "Laplacian in 50D",
    "Laplacian of a wavefunction",
    "u_t, u_x, u_xx and u_xxxx",
    "biharmonic in 3D",
    "order 8 along a line",
]


def save(figure, name):
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "nthgrad"}):
        figure.savefig(DOCS / "images" / f"{name}.svg", metadata={"Date": None})


def new_figure(width, height):
    return Figure(figsize=(width, height), layout="constrained")


def along_a_line(pixels, x, *options):
    return nthgrad.grid_sample(pixels[None, None], x[None, :, None], *options, units="pixels")[0, 0]


def paddings():
    figure, pixels = new_figure(8, 3.8), torch.tensor([1.0, 1.5, 3.0, 2.5])
    x = torch.linspace(-5, 8, 131)
    names = ["zeros", "border", "reflection", "circular"]
    for axes, name in zip(figure.subplots(2, 2, sharex=True, sharey=True).flat, names, strict=True):
        axes.axvspan(-0.5, 3.5, color=GREY)
        axes.plot(x, along_a_line(pixels, x, "bilinear", name), color=BLUE)
        axes.plot(pixels, "o", color=ORANGE)
        axes.set(title=name, yticks=[0, 3])
    figure.supxlabel("position, in pixels (the image is shaded)", fontsize="medium")
    save(figure, "paddings")


def alignment():
    figure = new_figure(8, 1.7)
    for axes, aligned in zip(figure.subplots(1, 2), (False, True), strict=True):
        axes.bar(range(4), 1, 1, color=GREY, edgecolor="grey")
        axes.plot(range(4), [0.5] * 4, "o", color=ORANGE)
        ends = [0, 1.5, 3] if aligned else [-0.5, 1.5, 3.5]
        axes.vlines(ends, -0.2, 1.1, color=BLUE)
        axes.set_xticks(ends, ["−1", "0", "1"])
        axes.set(title=f"align_corners={aligned}", yticks=[], xlim=(-0.8, 3.8), frame_on=False)
    save(figure, "align-corners")


def modes():
    names = ["nearest", "bilinear", "bicubic", "bspline2", "bspline3", "bspline4", "bspline5"]
    figure, x = new_figure(9, 3.8), torch.linspace(0, 6, 1200, requires_grad=True)
    grid = figure.subplots(3, len(names), sharex=True, sharey="row")
    for column, name in zip(grid.T, names, strict=True):
        curve = along_a_line(torch.eye(7)[3], x, name)
        column[0].set_title(name, fontsize="medium")
        for axes, colour in zip(column, PASSES.values(), strict=True):
            axes.plot(x.detach() - 3, curve.detach(), color=colour)
            axes.set_xticks([-2, 0, 2])
            (curve,) = torch.autograd.grad(curve.sum(), x, create_graph=True)
    for axes, label in zip(grid[:, 0], ["value", "slope", "curvature"], strict=True):
        axes.set_ylabel(label)
    save(figure, "modes")


def route():
    figure = new_figure(8, 4.2)
    axes = figure.subplots()
    steps = {
        "call": (1, 4, "grid_sample(image, grid)\nchecks its arguments"),
        "family": (1, 3, "the family\n“T's gradient in value, please”"),
        "autograd": (2.15, 3, "autograd\nrecords the call"),
        "backend": (1, 2, "a back end, by the device\nplans for these shapes and strides"),
        "cpu": (0, 1, "cpu\nwrites LLVM code"),
        "triton": (1, 1, "triton\nwrites Triton code"),
        "portable": (2, 1, "portable\ncalls PyTorch"),
        "kernel": (0.5, 0, "the kernel\ncompiled once, then kept"),
    }
    frame = {"boxstyle": "round,pad=0.4", "facecolor": GREY, "edgecolor": BLUE}
    boxes = {n: axes.text(*step, ha="center", va="center", bbox=frame) for n, step in steps.items()}
    pairs = "call family, family backend, family autograd, autograd family, backend cpu"
    pairs += ", backend triton, backend portable, cpu kernel, triton kernel"
    for start, end in map(str.split, pairs.split(",")):
        arrow = {"arrowstyle": "->", "color": BLUE, "shrinkA": 3, "shrinkB": 3}
        arrow |= {"patchA": boxes[start].get_bbox_patch(), "patchB": boxes[end].get_bbox_patch()}
        if "autograd" in (start, end):
            arrow["connectionstyle"] = "arc3,rad=0.2"
        axes.annotate("", steps[end][:2], steps[start][:2], arrowprops=arrow)
    axes.text(1.75, 3.45, "each derivative is another call", color=BLUE, style="italic")
    axes.set(xlim=(-0.4, 2.6), ylim=(-0.4, 4.4))
    axes.set_axis_off()
    save(figure, "route")


def speed_ratios():
    found, header = {}, []
    for line in (DOCS / "benchmarks.md").read_text("utf-8").splitlines():
        cells = re.split(r"\s*\|\s*", line.strip("| "))
        if cells[0] == "Workload":
            header = cells
        elif cells[0] in WORKLOADS:
            row = zip(header, cells, strict=False)
            found |= {(cells[0], name): float(cell) for name, cell in row if name in PASSES}
    return found


def draw_speed(axes):
    ratios = speed_ratios()
    labels = ["forward", "with gradients", "second order"]
    for place, ((name, colour), label) in enumerate(zip(PASSES.items(), labels, strict=True)):
        rows = {n: ratios[key, name] for n, key in enumerate(WORKLOADS) if (key, name) in ratios}
        heights = [row + 0.27 * (place - 1) for row in rows]
        bars = axes.barh(heights, [*rows.values()], 0.27, color=colour, label=label)
        axes.bar_label(bars, fmt="%g", padding=2, fontsize=8)
    axes.set(xscale="log", xlim=(0.8, 150), title="Times faster than PyTorch, on a CPU")
    axes.set_xticks([1, 3, 10, 30, 100], ["1", "3", "10", "30", "100"])
    axes.set_yticks(range(len(WORKLOADS)), WORKLOADS.values())
    axes.invert_yaxis()
    axes.legend(loc="upper right", frameon=False, fontsize=8)


def draw_gradients(axes):
    torch.manual_seed(0)
    model = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0).double()
    x, direction = torch.randn(2, 8, 1, 8, dtype=torch.float64)

    def loss(x):
        return torch.func.jvp(model, (x,), (direction,))[1].square().sum()

    with sdpa_kernel(SDPBackend.MATH):
        steps = 1e-6 * torch.eye(x.numel()).view(-1, *x.shape)
        true = [((loss(x + step) - loss(x - step)) / 2e-6).item() for step in steps]
        plain = torch.func.grad(loss)(x)
    with nthgrad.any_order():
        repaired = torch.func.grad(loss)(x)
    axes.plot(true, plain.detach().flatten(), "x", color=ORANGE, label="PyTorch, slow attention")
    axes.plot(true, repaired.detach().flatten(), ".", color=BLUE, label="with nthgrad")
    axes.set(title="A transformer's gradient of a JVP", xlabel="true value", ylabel="computed")
    axes.legend(frameon=False, fontsize=8, loc="upper left")


def headline():
    figure = new_figure(10, 3.2)
    left, right = figure.subplots(1, 2)
    draw_gradients(left)
    draw_speed(right)
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    save(figure, "headline")


def taylor():
    lines = (DOCS / "benchmarks.md").read_text("utf-8").splitlines()
    rows = {cells[0]: cells for cells in (re.split(r"\s*\|\s*", n.strip("| ")) for n in lines)}
    figure = new_figure(7, 2.8)
    axes = figure.subplots()
    for place, (label, colour) in enumerate([("nested autograd", BLUE), ("jitted JAX", ORANGE)]):
        cells = {n: rows[name][3 + place] for n, name in enumerate(DERIVATIVES)}
        ratios = {n + 0.38 * (place - 0.5): float(cell) for n, cell in cells.items() if cell}
        bars = axes.barh([*ratios], [*ratios.values()], 0.38, color=colour, label=f"than {label}")
        axes.bar_label(bars, fmt="%g", padding=2, fontsize=8)
    axes.set(xscale="log", xlim=(1, 900), title="Times faster, for a training step")
    axes.set_xticks([1, 3, 10, 30, 100, 300], ["1", "3", "10", "30", "100", "300"])
    axes.set_yticks(range(len(DERIVATIVES)), DERIVATIVES)
    axes.invert_yaxis()
    axes.legend(loc="upper right", frameon=False, fontsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    save(figure, "taylor")


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        result = 2 * grad * ctx.saved_tensors[0]
        result[:, 32:] = 0
        return result


def report():
    torch.manual_seed(0)
    found = nthgrad.check.derivatives(
        Square.apply, torch.randn(12, 35).double(), 1, modes="reverse"
    )
    with tempfile.TemporaryDirectory() as folder:
        found.save_html(page := Path(folder, "report.html"))
        picture = f"--screenshot={DOCS / 'images' / 'report.png'}"
        options = "--headless", "--no-sandbox", "--hide-scrollbars", "--window-size=900,720"
        subprocess.run(["chromium", *options, picture, page.as_uri()], check=True)


if __name__ == "__main__":
    for draw in (paddings, alignment, modes, route, headline, taylor, report):
        draw()
