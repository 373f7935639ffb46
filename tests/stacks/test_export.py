"""`torch.export`, TorchScript, and ONNX as ONNX Runtime runs it."""

import io
import itertools
import subprocess
import sys

import onnx
import onnxruntime
import pytest
import torch
from torch.testing import assert_close

import nthgrad
from tests.deformable import attention_cases
from tests.derivatives import as_tuple, value_and_gradients
from tests.filtering import reference as filtering
from tests.sampling import reference as sampling
from tests.stacks.cases import (
    GRID,
    IMAGE,
    KERNELS,
    LEVELS,
    Case,
    Model,
    attention,
    quick_only,
    sampler,
)
from tests.versions import needs_torchscript

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)
slow = pytest.mark.slow

# The first sizes are the example's, and the others include a batch of one.
SIZES = [{}, {"n": 2, "h": 9, "w": 8, "q": 4, "r": 3}, {"n": 1, "h": 11, "w": 12, "q": 1, "r": 2}]
NATIVE = {
    "grid_sample": "GridSample",
    "warp_affine": "GridSample",
    "ms_deform_attn": "GridSample",
    "upfirdn2d": "ConvTranspose",
    "upsample2d": "ConvTranspose",
    "filter2d": "Conv",
    "downsample2d": "Conv",
}


def kernels(*quick):
    return quick_only(KERNELS, *quick)


def by_default(model, arguments, dynamic_shapes):
    return torch.onnx.export(model, arguments, dynamic_shapes=dynamic_shapes).model_proto


def from_a_program(model, arguments, dynamic_shapes):
    program = torch.export.export(model, arguments, dynamic_shapes=dynamic_shapes)
    return torch.onnx.export(program).model_proto


def by_torchscript(model, arguments, dynamic_shapes):
    axes = {f"x{place}": list(own) for place, own in enumerate(dynamic_shapes[0])}
    saved = io.BytesIO()
    torch.onnx.export(model, arguments, saved, dynamo=False, input_names=[*axes], dynamic_axes=axes)
    return onnx.load_from_string(saved.getvalue())


EXPORTERS = [by_torchscript, pytest.param(by_default, marks=slow)]


def run(graph, arguments):
    onnx.checker.check_model(graph)
    assert {node.domain for node in graph.graph.node} == {""}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        graph.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    feed = {given.name: t.numpy() for given, t in zip(session.get_inputs(), arguments, strict=True)}
    return [torch.from_numpy(output) for output in session.run(None, feed)]


def assert_within_float32(got, expected):
    for mine, exact in zip(got, as_tuple(expected), strict=True):
        assert mine.dtype == torch.float32
        slack = 128 * torch.finfo(torch.float32).eps * max(1, exact.abs().max().item())
        assert_close(mine.double(), exact, rtol=0, atol=slack)


def assert_reproduced(exporter, case, sizes=SIZES, prepare=lambda arguments: arguments):
    """Export at the first sizes, run at all, and return the graph's operators."""
    singles = [prepare(case.arguments(**own, dtype=torch.float32)) for own in sizes]
    graph = exporter(Model(case.ours).eval(), singles[0], case.dynamic_shapes())
    for arguments in singles:
        assert_within_float32(
            run(graph, arguments), case.reference(*(t.double() for t in arguments))
        )
    return {node.op_type for node in graph.graph.node}


def assert_standard(exporter, name):
    operators = assert_reproduced(exporter, KERNELS[name])
    assert name not in NATIVE or NATIVE[name] in operators


@pytest.mark.parametrize("name", kernels("grid_sample", "ms_deform_attn", "upfirdn2d"))
def test_onnx(name):
    assert_standard(by_default, name)


@pytest.mark.parametrize("name", kernels("warp_flow"))
def test_onnx_from_an_exported_program(name):
    assert_standard(from_a_program, name)


@pytest.mark.parametrize("name", KERNELS)
def test_onnx_by_torchscript(name):
    assert_standard(by_torchscript, name)


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("mode", sampling.MODES)
def test_onnx_with_every_padding(exporter, mode, dims):
    options = [*itertools.product(sampling.PADDINGS, [False, True])]
    if exporter is by_torchscript:  # Each mode meets every option, in one of its dimensions.
        options = options[dims - 1 :: 3]

    def bind(module):
        return lambda x, grid: tuple(module.grid_sample(x, grid * 3, mode, *o) for o in options)

    shapes = [("n", 2, *"qhw"[-dims:]), ("n", *[2, "q", "r"][-dims:], dims)]
    assert_reproduced(exporter, Case(bind(nthgrad), bind(sampling), shapes), SIZES[:2])


@pytest.mark.parametrize("padding", sampling.PADDINGS[:3])
@pytest.mark.parametrize("aligned", [False, True])
def test_onnx_breaks_ties_as_pytorch_does(padding, aligned):
    image = torch.randn(1, 1, 1, 4 + aligned)
    grid = torch.stack([torch.arange(-32, 33) / 8, torch.zeros(65)], -1)[None, None]
    model = Model(lambda *given: nthgrad.grid_sample(*given, "nearest", padding, aligned))
    (got,) = run(by_torchscript(model, (image, grid), [[[], []]]), (image, grid))
    assert_close(got, torch.nn.functional.grid_sample(image, grid, "nearest", padding, aligned))


def test_onnx_keeps_infinities_outside_and_undefined_points_apart():
    image, grid = torch.tensor([[[torch.inf, 1, 1, 1, 1]]]), torch.tensor([[[-9], [torch.nan]]])
    model = Model(lambda *given: nthgrad.grid_sample(*given, "bspline2"))
    (got,) = run(by_torchscript(model, (image, grid), [[[], []]]), (image, grid))
    assert_close(got, torch.tensor([[[0, torch.nan]]]), equal_nan=True)


def resampler(*options):
    def bind(module):
        return lambda image, filter: module.upfirdn2d(image, filter, *options)

    return Case(bind(nthgrad), bind(filtering), [IMAGE, (2, 3)])


def every_activation(module):
    return lambda x, b: tuple(module.bias_act(x * 40, b, -1, act) for act in filtering.ACTIVATIONS)


def in_three_dimensions():
    ours, reference, _ = attention_cases.case([(2, 3, 4), (1, 2, 1)])
    return Case(ours, reference, [("n", 26, 2, 3), ("n", "q", 2, 2, 3, 3), ("n", "q", 2, 2, 3)])


OPTIONS = {
    "correlating": resampler((1, 1), (2, 1), (1, 0, -1, 2), True, 3),
    "upsampling one axis": resampler((1, 3), (2, 2), (-1, 4, 2, -2), True),
    "cropping past the image": resampler((1, 1), (1, 1), (-14, 18, 16, -13)),
    "activations": Case(every_activation(nthgrad), every_activation(filtering), [("n", 5), (5,)]),
    "discrete attention": attention(LEVELS, "discrete", attention_cases.discrete_sampler),
    "attention in 3D": in_three_dimensions(),
    "a linear jet": sampler("grid_sample_jet", [IMAGE, GRID], 2, "bilinear", "reflection"),
    "a splat in 3D": sampler("grid_splat", [("n", 2, 2, "q", 3), ("n", 2, "q", 3, 3)], (2, 3, 4)),
}


@pytest.mark.parametrize("exporter", [*EXPORTERS, pytest.param(from_a_program, marks=slow)])
@pytest.mark.parametrize("name", OPTIONS)
def test_onnx_with_other_options(exporter, name):
    assert_reproduced(exporter, OPTIONS[name])


@pytest.mark.parametrize("exporter", [*EXPORTERS, pytest.param(from_a_program, marks=slow)])
@pytest.mark.parametrize("name", ["grid_sample", "filtered_lrelu"])
def test_onnx_from_channels_last(exporter, name):
    def prepare(arguments):
        return arguments[0].contiguous(memory_format=torch.channels_last), *arguments[1:]

    assert_reproduced(exporter, KERNELS[name], prepare=prepare)


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nthgrad.nn.MSDeformAttn(8, 2, 2, 3)
        self.activation = nthgrad.nn.FusedBiasLeakyReLU(8)
        for parameter in self.parameters():
            torch.nn.init.normal_(parameter, std=0.3)

    def forward(self, *inputs):
        return self.activation(self.attention(*inputs).transpose(1, 2))


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_onnx_of_modules_takes_the_levels_as_inputs(exporter):
    def inputs(batch, levels):
        areas = torch.tensor(levels).prod(1)
        pixels, starts = int(areas.sum()), areas.cumsum(0) - areas
        floats = [torch.rand(batch, *shape) for shape in [(5, 8), (5, 2, 2), (pixels, 8)]]
        return *floats, torch.tensor(levels), starts, torch.rand(batch, pixels) < 0.2

    model, other = Layers().eval(), inputs(4, [(3, 7), (6, 2)])
    axes = [
        dict.fromkeys(own, torch.export.Dim.DYNAMIC) for own in ([0], [0], [0, 1], [], [], [0, 1])
    ]
    graph = exporter(model, inputs(3, LEVELS), (tuple(axes),))
    fed = other if len(graph.graph.input) == len(other) else (*other[:4], other[5])
    assert_close(run(graph, fed)[0], model(*other))


def test_onnx_of_patched_pytorch():
    def plain(image, grid):
        return torch.nn.functional.grid_sample(image, grid, align_corners=False)

    with nthgrad.patch():
        case = Case(plain, sampling.grid_sample, [IMAGE, GRID])
        assert "GridSample" in assert_reproduced(by_torchscript, case)


def test_a_derivative_kernel_has_no_onnx_form():
    def backward(value, locations, weights):
        cotangent, extension = torch.ones(3, 5, 8), nthgrad.compat.deformable_detr
        return extension.ms_deform_attn_backward(value, LEVELS, locations, weights, cotangent, 1)

    arguments = KERNELS["ms_deform_attn"].arguments(dtype=torch.float32)
    with pytest.raises(NotImplementedError, match="derivative has no form in ONNX"):
        by_torchscript(Model(backward), arguments, [[[], [], []]])


@needs_torchscript
@pytest.mark.parametrize("name", kernels("warp_affine", "ms_deform_attn", "filtered_lrelu"))
def test_a_saved_trace_holds_only_pytorchs_operators(name):
    case, saved = KERNELS[name], io.BytesIO()
    traced = torch.jit.trace(Model(case.ours), case.arguments(), check_trace=False)
    assert "nthgrad::" not in str(traced.inlined_graph)
    torch.jit.save(traced, saved)
    loaded, arguments = torch.jit.load(io.BytesIO(saved.getvalue())), case.arguments(**SIZES[1])
    assert_close(
        value_and_gradients(loaded, *arguments), value_and_gradients(case.reference, *arguments)
    )


def assert_program_runs(program, case):
    for sizes in SIZES[:2]:
        arguments = case.arguments(**sizes)
        assert_close(
            value_and_gradients(program.module(), *arguments),
            value_and_gradients(case.reference, *arguments),
        )


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize("name", kernels("grid_sample", "ms_deform_attn", "upfirdn2d", "bias_act"))
def test_export(name, strict):
    case, saved = KERNELS[name], io.BytesIO()
    program = torch.export.export(
        Model(case.ours), case.arguments(), dynamic_shapes=case.dynamic_shapes(), strict=strict
    )
    torch.export.save(program, saved)
    loaded = torch.export.load(io.BytesIO(saved.getvalue()))
    assert_program_runs(loaded, case)
    assert_program_runs(loaded.run_decompositions(), case)


@slow
def test_a_saved_program_opens_in_another_process(tmp_path):
    case = KERNELS["grid_sample"]
    torch.export.save(torch.export.export(Model(case.ours), case.arguments()), tmp_path / "a.pt2")
    script = """
import sys, torch, nthgrad
program = torch.export.load(sys.argv[1])
given, _ = program.example_inputs
expected = torch.nn.functional.grid_sample(*given, align_corners=False)
torch.testing.assert_close(program.module()(*given), expected)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "a.pt2"], check=True)


def test_importing_nthgrad_imports_none_of_these_stacks():
    script = """
import sys, torch
before = set(sys.modules)
import nthgrad
with nthgrad.backend("portable"):
    torch.func.vmap(nthgrad.bias_act)(torch.ones(2, 2))
heavy = {"torch.distributed.tensor", "torch.onnx", "onnx", "onnxscript"}
assert not heavy & (sys.modules.keys() - before)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
