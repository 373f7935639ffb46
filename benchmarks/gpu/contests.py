"""What is timed on a GPU. Most are the CPU's workloads, at 8 times the batch."""

import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import nthgrad
from benchmarks import attention, convolution, filtering, measure, models, sampling, taylor
from benchmarks.measure import Job, Operator, Passes

DEVICE = "cuda"
_SCALE = 8


class Contest(NamedTuple):
    stage: str
    ours: Job
    theirs: Job
    peer: str
    touched: int = 0  # The bytes of the inputs and the results, if memory is the limit.


def _checked(
    stage: str, ours: Job, theirs: Job, peer: str, given: Sequence[Tensor] = ()
) -> Contest:
    results = ours()
    if results[0].dtype != torch.float16:  # PyTorch finds half-precision cells in half precision.
        measure.require_agreement(results, theirs())
    touched = measure.total_bytes([*given, *results]) if given else 0
    return Contest(stage, ours, theirs, peer, touched)


def _passes(
    inputs: Sequence[Tensor], ours: Operator, theirs: Operator, has_second: bool = False
) -> Iterator[Contest]:
    passes = Passes(inputs, ours(*inputs), len(inputs[:2]) - 1)
    for stage in ("forward", "step", "second")[: 3 if has_second else 2]:
        run, peer, label = getattr(passes, stage), theirs, "PyTorch"
        try:
            run(peer)
        except RuntimeError as error:
            if "not implemented" not in str(error):
                raise
            peer, label = nthgrad.backend("portable")(ours), "portable"
        yield _checked(stage, partial(run, ours), partial(run, peer), label, passes.given(stage))


def _sampling(workload: sampling.Workload, dtype: torch.dtype = torch.float32) -> Iterator[Contest]:
    inputs = [torch.cat([tensor.to(DEVICE, dtype)] * _SCALE) for tensor in workload.inputs()]
    return _passes(inputs, *workload.operators(), workload.has_second)


def _attention(
    levels: attention.Levels, batch: int, queries: int | None, dtype: torch.dtype = torch.float32
) -> Iterator[Contest]:
    inputs = [tensor.to(DEVICE, dtype) for tensor in attention.make_inputs(levels, batch, queries)]
    return _passes(inputs, *attention.operators(levels), True)


def _filtering(name: str) -> Iterator[Contest]:
    return _passes(*filtering.contestants(name, _SCALE, DEVICE))


def _resizing(shape: Sequence[int], size: Sequence[int], **options: object) -> Iterator[Contest]:
    functions = (partial(f, size=size, **options) for f in (nthgrad.resize, F.interpolate))
    return _passes([torch.randn(shape, device=DEVICE)], *functions)


def _convolution(channels: int, height: int, width: int, filters: int) -> Iterator[Contest]:
    from torchvision.ops import deform_conv2d

    randn = partial(torch.randn, device=DEVICE)
    inputs = [randn(_SCALE, channels, height, width), randn(filters, channels, 3, 3) / 30]
    inputs += [2 * randn(_SCALE, 18, height, width), randn(_SCALE, 9, height, width).sigmoid()]
    ours, theirs = (convolution.masked(f, 1) for f in (nthgrad.deform_conv2d, deform_conv2d))
    for contest in _passes(inputs, ours, theirs):
        yield contest._replace(peer="torchvision", touched=0)


def _softmax_attention(heads: int, length: int, dtype: torch.dtype) -> Iterator[Contest]:
    passes = models.AttentionPasses(heads * _SCALE, length, device=DEVICE, dtype=dtype)
    for stage, run, theirs, peer in (
        ("step", passes.step, F.scaled_dot_product_attention, "fused kernel"),
        ("JVP", passes.jvp, models.composed, "math kernel"),
        ("H v", passes.product, models.composed, "math kernel"),
    ):
        ours = partial(run, nthgrad.scaled_dot_product_attention)
        yield _checked(stage, ours, partial(run, theirs), peer)


def _taylor(workload: taylor.Workload) -> Iterator[Contest]:
    torch.manual_seed(0)
    (batch, width), model = workload.shape, workload.model().to(DEVICE)
    x = torch.rand(batch * _SCALE, width, device=DEVICE) * 1.8 - 0.9
    ours, nested = (
        partial(taylor.step, partial(way, workload, model, x), model)
        for way in (taylor.by_taylor_mode, taylor.by_nesting)
    )
    yield _checked("step", ours, nested, "nested")


def _training(name: str) -> Iterator[Contest]:
    model, x = next(built for built in models.built() if built[0] == name)[1:]
    step = partial(models.training_step, model.to(DEVICE), torch.cat([x.to(DEVICE)] * _SCALE))
    yield Contest("step", nthgrad.any_order()(step), step, "outside")


def _neural_ode(batch: int, width: int) -> Iterator[Contest]:
    import torchdiffeq

    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(width, 256), nn.Tanh(), nn.Linear(256, width)).to(DEVICE)
    start, times = torch.randn(batch, width, device=DEVICE), torch.tensor([0.0, 1.0], device=DEVICE)

    def step(odeint: Operator) -> Sequence[Tensor]:
        end = odeint(lambda t, y: net(y), start, times, rtol=1e-5, atol=1e-6)[-1]
        return torch.autograd.grad(end.square().mean(), [*net.parameters()])

    ours = importlib.import_module("nthgrad.compat.torchdiffeq").odeint
    yield _checked("step", partial(step, ours), partial(step, torchdiffeq.odeint), "torchdiffeq")


@functools.cache
def contests() -> dict[str, Callable[[], Iterator[Contest]]]:
    found = {w.name: partial(_sampling, w) for w in sampling.WORKLOADS + sampling.EVERYDAY}
    for name, (levels, batch, queries, _) in attention.WORKLOADS.items():
        found[name] = partial(_attention, levels, batch * _SCALE, queries)
    for name in "float32", "float16":
        few = partial(_attention, attention.ENCODER, 4, 300, getattr(torch, name))
        found[f"attention, 4×300 queries, {name}"] = few
    found |= {n: partial(_filtering, n) for n in (*filtering.WORKLOADS, filtering.ACTIVATION)}
    found |= {
        "resize, up": partial(_resizing, (16, 64, 128, 128), (256, 256), mode="bilinear"),
        "resize, down": partial(
            _resizing, (64, 3, 512, 683), (224, 224), mode="bicubic", antialias=True
        ),
        "resize, volume": partial(
            _resizing, (8, 1, 96, 160, 160), (160, 224, 224), mode="trilinear"
        ),
    }
    if importlib.util.find_spec("torchvision"):
        for sizes in (128, 100, 168, 128), (67, 57, 91, 45):
            found[f"deformable convolution, {sizes[0]} channels"] = partial(_convolution, *sizes)
    for heads, length in (48, 197), (12, 1024):
        for name in "float32", "bfloat16":
            softmax = partial(_softmax_attention, heads, length, getattr(torch, name))
            found[f"softmax attention, length {length}, {name}"] = softmax
    for name, workload in taylor.WORKLOADS.items():
        if not name.endswith(("SiLU", "GELU", "sine")):
            found[name] = partial(_taylor, workload)
    for name in "ViT", "ResNet-18", "Llama":
        found[f"any_order, {name}"] = partial(_training, name)
    if importlib.util.find_spec("torchdiffeq"):
        found["neural ODE"] = partial(_neural_ode, 4096, 64)
    return found
