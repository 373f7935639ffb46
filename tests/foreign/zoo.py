"""Hand-written derivatives, each beside the plain function that has the derivatives it means."""

import ctypes

import numpy as np
import torch
from torch.autograd.function import once_differentiable


def function(name, forward, backward, **others):
    rules = {"forward": forward, "backward": backward, **others}
    members = {key: staticmethod(rule) if callable(rule) else rule for key, rule in rules.items()}
    return type(name, (torch.autograd.Function,), members | {"__module__": __name__})


def saving(save, result):
    def forward(ctx, x):
        ctx.save_for_backward(save(x))
        return result(x)

    return forward


def times_saved(ctx, g):
    return g * ctx.saved_tensors[0]


Sine = function("Sine", saving(torch.cos, torch.sin), times_saved)
Marked = function("Marked", saving(torch.cos, torch.sin), once_differentiable(times_saved))
Detaching = function("Detaching", saving(lambda x: x.data.cos().detach(), torch.sin), times_saved)
StraightThrough = function("StraightThrough", lambda ctx, x: x.round(), lambda ctx, g: g)
Reversal = function("Reversal", lambda ctx, x, by=2.0: x.view_as(x), lambda ctx, g: -2.0 * g)


class OnContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.state = {"slope": x.cos()}
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.state["slope"]


class SavesOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.tanh())
        return y

    @staticmethod
    def backward(ctx, g):
        return g * (1 - ctx.saved_tensors[0] ** 2)


class ReturnsIntermediate(torch.autograd.Function):
    """The newer style can save only inputs and outputs, so it returns what it needs."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x, scale=1.0):
        return scale * x.sin(), scale * x.cos()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output[1])

    @staticmethod
    def backward(ctx, g, _):
        return g * ctx.saved_tensors[0], None


class TwoOutputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, label, w):
        ctx.save_for_backward(sine := (x * w).sin(), cosine := (x * w).cos(), x, w)
        ctx.mark_non_differentiable(signs := x.sign())
        return sine, label, cosine, signs

    @staticmethod
    def backward(ctx, g, _, h, __):
        sine, cosine, x, w = ctx.saved_tensors
        inner = g * cosine - h * sine
        return inner * w, None, inner * x  # Autograd sums the last one.


def two_outputs(x):
    sine, label, cosine, signs = TwoOutputs.apply(x, "label", x.sum())
    assert label == "label"
    return sine + signs * cosine**2


class InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.cos())
        ctx.mark_dirty(x)
        return x.sin_()

    backward = staticmethod(times_saved)


def in_place(x):
    InPlace.apply(y := 1 * x)
    return y


class Thrifty(torch.autograd.Function):
    """Swish, in ways that autograd itself would refuse."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sigmoid().mul_(x)

    @staticmethod
    @once_differentiable
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        s = torch.sigmoid(x, out=x.new_empty(0))
        slope = torch.empty_like(x)
        torch.mul(x, 1 - s, out=slope)
        slope[:1] += 1
        slope[1:].unsqueeze_(0).add_(1)
        return s.mul_(slope).mul(g)


class CallsAutograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        with torch.enable_grad():
            ctx.leaf = x.detach().requires_grad_()
            ctx.result = ctx.leaf.sin().exp()
        return ctx.result.detach()

    @staticmethod
    def backward(ctx, g):
        return torch.autograd.grad(ctx.result, ctx.leaf, g, retain_graph=True)


class OwnJvp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(slope := x.cos())
        ctx.save_for_forward(slope)
        return x.sin()

    backward = jvp = staticmethod(times_saved)


def by_numpy(compute, *tensors):
    return torch.from_numpy(compute(*(tensor.detach().numpy() for tensor in tensors)))


def by_pointer(tensor):
    """Copy as a compiled kernel would, into memory that PyTorch has filled with zeros."""
    tensor, copy = tensor.contiguous(), torch.zeros(tensor.shape, dtype=tensor.dtype)
    ctypes.memmove(copy.data_ptr(), tensor.data_ptr(), tensor.nbytes)
    return copy


class Product(torch.autograd.Function):
    """A kernel whose backward calls the kernel, as StyleGAN's do."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return by_numpy(lambda a, b: a * b, a, b)

    @staticmethod
    def backward(ctx, g):
        a, b = ctx.saved_tensors
        return Product.apply(g, b), Product.apply(g, a)


@torch.library.custom_op("zoo::exp", mutates_args=())
def exp(x: torch.Tensor, *, rate: float = 1.0) -> torch.Tensor:
    return by_pointer((rate * x).exp())


def _save_output(ctx, inputs, keyword_only_inputs, output):
    ctx.save_for_backward(output)
    ctx.rate = keyword_only_inputs["rate"]


exp.register_autograd(lambda ctx, g: ctx.rate * times_saved(ctx, g), setup_context=_save_output)


@torch.library.custom_op("zoo::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    return by_pointer(x * x)


square.register_autograd(
    times_saved, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(2 * inputs[0])
)

# Its derivative is a kernel for autograd's key, as that of an operator written in C++ is.
_library = torch.library.Library("zoo", "FRAGMENT")
_library.define("cube(Tensor x) -> Tensor")
_library.impl("cube", lambda x: by_pointer(x**3), "CompositeExplicitAutograd")


def _cube_below_autograd(x):
    with torch._C._AutoDispatchBelowAutograd():
        return torch.ops.zoo.cube(x)


_Cube = function("Cube", saving(lambda x: 3 * x * x, _cube_below_autograd), times_saved)
_library.impl("cube", super(torch.autograd.Function, _Cube).apply, "Autograd")


@torch.library.custom_op("zoo::products", mutates_args=())
def products(power: int, factors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [factors[0] * factors[1], factors[1] ** power]


def _save_slopes(ctx, inputs, output):
    power, (a, b) = inputs
    ctx.save_for_backward(a, b, power * b ** (power - 1))


def _products_backward(ctx, cotangents):
    (a, b, slope), (g, h) = ctx.saved_tensors, cotangents
    return None, [g * b, g * a + h * slope]


products.register_autograd(_products_backward, setup_context=_save_slopes)


@torch.library.custom_op("zoo::power", mutates_args=())
def power(base: torch.Tensor, exponent: torch.Tensor) -> torch.Tensor:
    return base**exponent


def _power_backward(ctx, cotangent):
    base, exponent = ctx.saved_tensors
    scaled = cotangent * base**exponent
    return scaled * exponent / base, scaled * base.log()


power.register_autograd(
    _power_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)
sine = Sine.apply  # Bound before any block.

FOLLOWED = {
    "saves an intermediate": (sine, torch.sin),
    "once_differentiable": (Marked.apply, torch.sin),
    "detaches": (Detaching.apply, torch.sin),
    "keeps it on ctx": (OnContext.apply, torch.sin),
    "saves its output": (SavesOutput.apply, torch.tanh),
    "returns an intermediate": (lambda x: ReturnsIntermediate.apply(x)[0], torch.sin),
    "two outputs": (
        two_outputs,
        lambda x: (x * x.sum()).sin() + x.sign() * (x * x.sum()).cos() ** 2,
    ),
    "in place": (in_place, torch.sin),
    "overwrites its intermediates": (Thrifty.apply, lambda x: x * x.sigmoid()),
    "calls autograd": (CallsAutograd.apply, lambda x: x.sin().exp()),
    "has a jvp": (OwnJvp.apply, torch.sin),
    "straight-through": (StraightThrough.apply, lambda x: x + (x.round() - x).detach()),
    "reversal": (Reversal.apply, lambda x: 3 * x.detach() - 2 * x),
    "a kernel that is its own backward, with no batch": (
        lambda x: Product.apply(x, x.cos()),
        lambda x: x * x.cos(),
    ),
    "an operator that saves its output": (lambda x: exp(x, rate=0.5), lambda x: (x / 2).exp()),
    "an operator with a kernel for autograd, with no batch": (torch.ops.zoo.cube, lambda x: x**3),
    "an operator with its tensors by name": (
        lambda x: power(exponent=x.sin(), base=x.exp()),
        lambda x: (x * x.sin()).exp(),
    ),
    "an operator with one tensor twice": (
        lambda x: power(y := x.exp(), y),
        lambda x: (x * x.exp()).exp(),
    ),
    "an operator on lists, with no batch": (
        lambda x: sum(products(3, [x.detach(), x.sin()])),
        lambda x: x.detach() * x.sin() + x.sin() ** 3,
    ),
    "an operator that saves an intermediate": (torch.ops.zoo.square, torch.square),
}


def _keep_number(ctx, x):
    ctx.slopes = x.cos().tolist()
    return x.sin()


@torch.library.custom_op("zoo::sine", mutates_args=())
def sine_and_slope(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x.sin(), x.cos()


sine_and_slope.register_autograd(
    lambda ctx, g, _: times_saved(ctx, g),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1]),
)


@torch.library.custom_op("zoo::times_cosine", mutates_args=())
def times_cosine(g: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return g * x.cos()


@torch.library.custom_op("zoo::fused_sine", mutates_args=())
def fused_sine(x: torch.Tensor) -> torch.Tensor:
    return x.sin()


fused_sine.register_autograd(
    lambda ctx, g: times_cosine(g, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def _overwrite_saved(ctx, g):
    (x,) = ctx.saved_tensors
    x.detach().numpy()[...] = (g * x.cos()).detach().numpy()
    return x


def _overwrite_input(ctx, x):
    result = x.sin()
    x.detach().numpy()[...] = x.cos().numpy()
    ctx.save_for_backward(x.detach())
    return result


_keep_input = saving(lambda x: x, torch.sin)
# Each is a sine with a right first derivative, and no way to a second.
KERNELS = {
    kernel.__name__: kernel
    for kernel in (
        function("SavesByPointer", saving(lambda x: by_pointer(x.cos()), torch.sin), times_saved),
        function("SavesByNumpy", saving(lambda x: by_numpy(np.cos, x), torch.sin), times_saved),
        function("Fused", _keep_input, lambda ctx, g: by_pointer(g * ctx.saved_tensors[0].cos())),
        function("KeepsNumbers", _keep_number, lambda ctx, g: g * g.new_tensor(ctx.slopes)),
        function("OverwritesSaved", _keep_input, _overwrite_saved),
    )
} | {"zoo.sine": sine_and_slope, "zoo.fused_sine": fused_sine}
OverwritesInput = function("OverwritesInput", _overwrite_input, times_saved)


def caller_of(kernel):
    if isinstance(kernel, type):
        return lambda x: kernel.apply(1 * x)
    return (lambda x: kernel(x)[0]) if kernel is sine_and_slope else kernel
