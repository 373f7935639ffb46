"""Operators with one planted fault each, of the kinds that kernels really have."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tests.check.corpus.entry import (
    Entry,
    Operator,
    custom,
    exactly,
    fixed_point,
    normal,
    raw_memory,
    uniform,
)

F32, C128 = torch.float32, torch.complex128
SECOND = "reverse over reverse"


def _gelu_tanh_slope(x: Tensor) -> Tensor:
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    slope = math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * x**2)
    return (1 + inner.tanh()) / 2 + x * (1 - inner.tanh() ** 2) * slope / 2


def _blur(x: Tensor, mode: str) -> Tensor:
    return F.avg_pool2d(F.pad(x, (1, 1, 1, 1), mode), 3, 1)


def _layer_norm_without_variance_term(g: Tensor, x: Tensor) -> Tensor:
    return (g - g.mean(-1, True)) / (x.var(-1, False, True) + 1e-5).sqrt()


def _skipping_tail(g: Tensor, x: Tensor) -> Tensor:
    return g * x.cos() * (torch.arange(len(x)) < len(x) // 8 * 8)


def _one_bad_element(g: Tensor, x: Tensor) -> Tensor:
    return g * x.exp() * (1 + (torch.arange(len(x)) == 777))


def _unwritten_gradient(g: Tensor, x: Tensor) -> Tensor:
    gradient = torch.empty_like(x)
    gradient[::2] = g
    return gradient


def _sampler_with_xy_swapped(image: Tensor) -> Operator:
    def sample(grid: Tensor) -> Tensor:
        return F.grid_sample(image, grid, align_corners=True)

    return custom(sample, lambda g, grid: torch.func.vjp(sample, grid)[1](g)[0].flip(-1))


def _with_scratch() -> Operator:
    scratch = {}

    def forward(x: Tensor) -> Tensor:
        scratch["cos"] = x.cos()
        return x.sin()

    return custom(forward, lambda g, x: g * scratch["cos"])


def _with_unzeroed_workspace() -> Operator:
    workspace = torch.zeros(6, dtype=torch.float64)
    return custom(torch.sin, lambda g, x: workspace.add_((g * x.cos()).detach()).clone())


def _with_reused_output() -> Operator:
    buffer = torch.zeros(6, dtype=torch.float64)
    return custom(lambda x: torch.sin(x, out=buffer).detach(), lambda g, x: g * x.cos())


def _dropout_with_fresh_mask() -> Operator:
    return custom(lambda x: F.dropout(x, 0.5), lambda g, x: F.dropout(g, 0.5))


def _equilibrium_without_inverse() -> Operator:
    return custom(lambda x: fixed_point(x, 1e-9), lambda g, x: g * (1 - fixed_point(x, 1e-9) ** 2))


class _SavesIntermediate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.gate = x.sigmoid()
        return F.softplus(x)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Tensor:
        return g * ctx.gate


class _ConsumesSavedState(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Tensor:
        return ctx.slope.mul_(g.detach()).clone()


class _WrongNeedsIndex(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        return (g * b, g * a) if ctx.needs_input_grad[0] else (None, None)


class FourthPower(torch.autograd.Function):
    """Right in every line, yet PyTorch drops the outer tangent inside its `jvp`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x**4

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Tensor:
        return 4 * ctx.saved_tensors[0] ** 3 * g

    jvp = backward


_INDEX = torch.tensor([0, 2, 2, 4, 1, 0])
_WRONG_COSINE = custom(torch.cos, lambda g, x: g * x.sin())

# fmt: off
FAULTS = {
    "cube without its 3": Entry(
        lambda: (custom(lambda x: x**3, lambda g, x: g * x**2), normal(6)), "constant factor"),
    "mean divided by n - 1": Entry(
        lambda: (custom(torch.mean, lambda g, x: g.expand_as(x) / 199), normal(200)),
        "constant factor"),
    "erf with 1.128 for its constant": Entry(
        lambda: (custom(torch.erf, lambda g, x: g * 1.128 * (-x * x).exp()), normal(6)),
        "constant factor"),
    "log2 as log, in float32": Entry(
        lambda: (custom(torch.log2, lambda g, x: g / x), uniform(0.5, 2, 6, dtype=F32)),
        "constant factor"),
    "square of tiny inputs, halved": Entry(
        lambda: (custom(torch.square, lambda g, x: g * x), 1e-6 * normal(6)), "constant factor"),
    "log of huge inputs, doubled": Entry(
        lambda: (custom(torch.log, lambda g, x: 2 * g / x), uniform(5e5, 2e6, 6)),
        "constant factor"),
    "cosine without its minus": Entry(lambda: (_WRONG_COSINE, normal(6)), "wrong sign"),
    "quotient without its minus": Entry(
        lambda: (custom(torch.div, lambda g, a, b: (g / b, g * a / b**2)),
                 normal(4), uniform(1, 2, 4)), "wrong sign"),
    "matmul gradient transposed": Entry(
        lambda: (custom(torch.mm, lambda g, a, b: (g @ b.T, g.T @ a)), normal(4, 4), normal(4, 4)),
        "swapped axes"),
    "transpose undone by reshape": Entry(
        lambda: (custom(lambda x: x.T.clone(), lambda g, x: g.reshape(x.shape)), normal(3, 5)),
        "swapped axes"),
    "sampler with x and y swapped": Entry(
        lambda: (_sampler_with_xy_swapped(normal(1, 2, 5, 5)), uniform(-1, 1, 1, 3, 4, 2)),
        "swapped axes"),
    "cumsum not reversed": Entry(
        lambda: (custom(lambda x: x.cumsum(0), lambda g, x: g.cumsum(0)), normal(7)),
        "swapped axes"),
    "blur with the wrong padding": Entry(
        lambda: (custom(lambda x: _blur(x, "replicate"), lambda g, x: _blur(g, "constant")),
                 normal(1, 1, 8, 9)), "border only"),
    "vector loop without its tail": Entry(
        lambda: (custom(torch.sin, _skipping_tail), uniform(-1, 1, 65)), "border only"),
    "gather that overwrites": Entry(
        lambda: (custom(lambda x: x[_INDEX],
                        lambda g, x: torch.zeros_like(x).index_put((_INDEX,), g)), normal(5)),
        "overwrite in place of add"),
    "broadcast not summed": Entry(
        lambda: (custom(torch.add, lambda g, x, bias: (g, g[-1])), normal(4, 3), normal(3)),
        "overwrite in place of add"),
    "complex product unconjugated": Entry(
        lambda: (custom(torch.mul, lambda g, a, b: (g * b, g * a)),
                 normal(4, dtype=C128), normal(4, dtype=C128)), "missing conjugate"),
    "squared modulus conjugated": Entry(
        lambda: (custom(lambda z: z.abs() ** 2, lambda g, z: 2 * g * z.conj()),
                 normal(4, dtype=torch.complex64)), "missing conjugate"),
    "backward on a detached input": Entry(
        lambda: (custom(torch.sin, lambda g, x: g * x.detach().cos()), normal(6)),
        "detached backward", SECOND),
    "backward on a saved intermediate": Entry(
        lambda: (_SavesIntermediate.apply, normal(6)), "detached backward", SECOND),
    "backward through NumPy": Entry(
        lambda: (custom(torch.exp, lambda g, x: torch.from_numpy((g * x.exp()).detach().numpy())),
                 normal(6)), "detached backward", SECOND),
    "backward half detached": Entry(
        lambda: (custom(lambda x: x**3, lambda g, x: 3 * g * x * x.detach()), normal(6)),
        "constant factor", SECOND),
    "wrong double backward": Entry(
        lambda: (custom(torch.sin, lambda g, x: g * _WRONG_COSINE(x)), normal(6)),
        "wrong sign", SECOND),
    "weight's gradient left out": Entry(
        lambda: (custom(torch.mul, lambda g, x, w: (g * w, None)), normal(4), normal(4)),
        "missing derivative"),
    "output detached": Entry(
        lambda: (lambda x: (x.sin(), x.detach().cos()), normal(4)), "missing derivative"),
    "nested jvp": Entry(
        lambda: (FourthPower.apply, exactly(3.0)), "missing derivative", "forward over forward"),
    "jvp without the product rule": Entry(
        lambda: (custom(torch.mul, lambda g, a, b: (g * b, g * a), lambda da, db, a, b: da * b),
                 normal(4), normal(4)), "missing derivative", "forward"),
    "cotangent assumed contiguous": Entry(
        lambda: (custom(torch.sin, lambda g, x: raw_memory(g) * x.cos()), normal(4, 5)),
        "assumed strides"),
    "cotangent viewed flat": Entry(
        lambda: (custom(lambda x: 2 * x, lambda g, x: (2 * g.view(-1)).view(x.shape)),
                 normal(4, 5)), "assumed strides"),
    "input assumed contiguous": Entry(
        lambda: (custom(lambda x: raw_memory(x).sin(), lambda g, x: g * x.cos()), normal(4, 5)),
        "assumed strides", "value"),
    "forward scales its input": Entry(
        lambda: (custom(lambda x: x.data.mul_(2).clone(), lambda g, x: 2 * g), normal(6)),
        "mutated argument", "value"),
    "backward scales its cotangent": Entry(
        lambda: (custom(lambda x: 3 * x, lambda g, x: g.mul_(3)), normal(6)), "mutated argument"),
    "backward reuses its input": Entry(
        lambda: (custom(torch.square, lambda g, x: x.data.mul_(2) * g), normal(6)),
        "mutated argument"),
    "gradient partly unwritten": Entry(
        lambda: (custom(lambda x: x[::2].clone(), _unwritten_gradient), normal(8)),
        "uninitialised memory"),
    "output never zeroed": Entry(
        lambda: (custom(lambda x: torch.empty_like(x).mul_(0).add_(x), lambda g, x: g), normal(8)),
        "uninitialised memory", "value"),
    "global scratch": Entry(lambda: (_with_scratch(), normal(6)), "state shared between calls"),
    "workspace never cleared": Entry(
        lambda: (_with_unzeroed_workspace(), normal(6)), "state shared between calls"),
    "output buffer reused": Entry(
        lambda: (_with_reused_output(), normal(6)), "state shared between calls", "value"),
    "saved state consumed": Entry(
        lambda: (_ConsumesSavedState.apply, normal(6)), "overwritten saved tensor"),
    "dropout with a fresh mask": Entry(
        lambda: (_dropout_with_fresh_mask(), normal(40)), "state shared between calls"),
    "tied maximum counted twice": Entry(
        lambda: (custom(torch.max, lambda g, x: g * (x == x.max())), exactly(1, 3, 3, 2)),
        "slope at a kink that no side has"),
    "tie across inputs dropped": Entry(
        lambda: (custom(torch.maximum, lambda g, a, b: (g * (a > b), g * (b > a))),
                 exactly(1, 2, 5), exactly(0, 2, 7)), "slope at a kink that no side has"),
    "leaky ReLU with both slopes at 0": Entry(
        lambda: (custom(lambda x: F.leaky_relu(x, 0.2),
                        lambda g, x: g * ((x >= 0) + 0.2 * (x <= 0))), exactly(-1, 0, 2)),
        "slope at a kink that no side has"),
    "expm1(x) / x patched at 0": Entry(
        lambda: (lambda x: torch.where(x == 0, 1, x.expm1() / torch.where(x == 0, 1, x)),
                 exactly(0, 0.5)), "slope at a kink that no side has"),
    "NaN through where": Entry(
        lambda: (lambda x: torch.where(x > 0, x.sqrt(), 0), exactly(-1, 2, 3)),
        "non-finite derivative"),
    "norm by sqrt at 0": Entry(
        lambda: (lambda x: x.square().sum(-1).sqrt(), exactly([0, 0], [3, 4])),
        "non-finite derivative"),
    "cotangent clipped": Entry(
        lambda: (custom(torch.clone, lambda g, x: g.clamp(-10, 10)), normal(6)),
        "not linear in the cotangent or tangent"),
    "loss ignores its cotangent": Entry(
        lambda: (custom(lambda x: x.square().sum(), lambda g, x: 2 * x), normal(6)),
        "not linear in the cotangent or tangent"),
    "needs_input_grad misread": Entry(
        lambda: (_WrongNeedsIndex.apply, normal(4), normal(4)),
        "depends on what is differentiated"),
    "GELU with the tanh form's slope": Entry(
        lambda: (custom(F.gelu, lambda g, x: g * _gelu_tanh_slope(x)), normal(20)), "wrong value"),
    "layer norm without a term": Entry(
        lambda: (custom(lambda x: F.layer_norm(x, (8,)), _layer_norm_without_variance_term),
                 normal(3, 8, dtype=F32)), "wrong value"),
    "softmax's diagonal only": Entry(
        lambda: (custom(lambda x: x.softmax(0), lambda g, x: g * x.softmax(0) * (1 - x.softmax(0))),
                 normal(5)), "wrong value"),
    "clamp open at the top": Entry(
        lambda: (custom(lambda x: x.clamp(-1, 1), lambda g, x: g * (x > -1)),
                 exactly(-2, 1.5, 0.3, -0.4)), "wrong value"),
    "epsilon in the backward only": Entry(
        lambda: (custom(torch.sqrt, lambda g, x: g / (2 * (x + 1e-8).sqrt())),
                 exactly(1e-6, 1e-3, 1, 10)), "wrong value"),
    "one element in 1000": Entry(
        lambda: (custom(torch.exp, _one_bad_element), uniform(-1, 1, 1000)), "wrong value"),
    "equilibrium without the inverse": Entry(
        lambda: (_equilibrium_without_inverse(), normal(5)), "wrong value"),
}
# fmt: on
