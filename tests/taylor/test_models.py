"""Unmodified code means what it means under nested autograd."""

import copy
import logging
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nthgrad
from nthgrad._taylor import points
from tests.taylor.oracle import assert_right, nested_laplacian
from tests.versions import HAS_TORCHSCRIPT


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(square := x * x)
        return square * x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, cotangent):
        return 3 * ctx.saved_tensors[0] * cotangent


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent


def in_place(h):
    y = h * 2
    view = y[:, 1:3]
    y += h.sin()
    view.mul_(h[:, :2]).neg_()
    y[:, 0] = 1.5
    y[:, 4:] *= h[:, :1]
    return torch.cat([F.silu(y, inplace=True), view], 1)


def in_a_buffer(h):
    out = torch.ones(len(h), 2, 3)
    earlier = out[:, 1]
    out[:, 0] = h[:, :3].sin()
    for column in range(2):
        out[:, 1, column] += h[:, column] * h[:, 5]
    return out.exp().sum(1) * earlier


def accumulated(h):
    total = h.new_zeros(len(h))
    for column in h.unbind(1):
        total += column.cos() * (total + 1).sin()
    return total


def with_no_grad(h):
    with torch.no_grad():
        scale = h.exp()
    return scale * h.sin()


def with_constants(h):
    y = h * 2
    y[:, 0], y[:, 1] = torch.arange(3), torch.ones(3)
    return y.exp()


def reshaped_in_place(h):
    y = h.sin()
    y.unsqueeze_(1).transpose_(1, 2)
    return y * h[:, None]


def transposed_copy(h):
    y = h.T.sin()
    y.contiguous().add_(1)
    return y.T


def written_if_contiguous(y):
    y.contiguous().mul_(2)
    return y.sin()


def distances(h):
    particles = h.view(-1, 3, 2)
    return (particles[:, None] - particles[:, :, None]).norm(dim=-1).neg().exp().sum(1)


def attention(h, function=F.scaled_dot_product_attention, **options):
    tokens = h.view(-1, 1, 3, 2)
    return function(tokens, tokens.sin(), tokens.cos(), **options)


def matrix(h):
    return h[:, :4].view(-1, 2, 2) + 3 * torch.eye(2)


def field(h, mode):
    features = torch.arange(98.0).view(1, 2, 7, 7).sin()
    return nthgrad.grid_sample(features, h[None, :, :2].tanh() / 2, mode)[0].T


def warped(h, function, shape, moves_image=False):
    image = torch.arange(40.0).view(1, 2, 4, 5).sin().expand(len(h), -1, -1, -1)
    position = (h @ torch.arange(6.0 * math.prod(shape)).view(6, -1).cos() / 3).view(-1, *shape)
    return function(image * h[:, :5].view(-1, 1, 1, 5).cos() if moves_image else image, position)


def rotated(image, theta):
    return nthgrad.warp_affine(image, theta, (3, 2), mode="bspline3")


def kepler(h):
    return nthgrad.optimize.rootfinder(lambda y: y - y.sin() / 2 - h, torch.zeros(h.shape))


WEIGHT = torch.arange(6.0, dtype=torch.float64, requires_grad=True)
BLIND = torch.tensor([[True, False, True], [False] * 3, [True] * 3])
# Their operators alone show that the rows are separate.
PLAIN = {
    "in place": in_place,
    "buffer": in_a_buffer,
    "accumulated": accumulated,
    "no_grad": with_no_grad,
    "reshaped in place": reshaped_in_place,
    "transposed copy": transposed_copy,
    "layout of a product": lambda h: written_if_contiguous(torch.ones(6, 3) * h.T).T,
    "layout of a flip": lambda h: written_if_contiguous(h.T.flip(0)).T,
    "layout of an inverse": lambda h: written_if_contiguous(torch.linalg.inv(matrix(h))),
    "layout of a draw": lambda h: F.dropout(h.T.sin(), 0.5).T,
    "detach": lambda h: h.detach() * h.sin() + h.data.cos(),
    "branch": lambda h: h.sin() if h.sum() > 0 and h[0, 0].item() < 99 else h.cos(),
    "where": lambda h: torch.where(h > 0, h.sin(), 2.0) * h.masked_fill(h < -0.2, 3.0),
    "dropout": lambda h: F.dropout(h.sin(), 0.5) * h,
    "distances": distances,
    "indices": lambda h: h[:, [0, 0, 3]] * h[:, 1::2].flip(1),
    "stack": lambda h: torch.stack([h, h * h], -1).mean(1),
    "einsum": lambda h: torch.einsum("ni,nj->nij", h, h.sin()),
    "attention": attention,
    "causal attention": partial(attention, is_causal=True),
    "masked attention": partial(attention, attn_mask=BLIND),
    "our attention": partial(attention, function=nthgrad.scaled_dot_product_attention),
    "slogdet": lambda h: matrix(h).slogdet()[1],
    "det": lambda h: matrix(h).det(),
    "inverse": lambda h: matrix(h).inverse(),
    "solve": lambda h: torch.linalg.solve(matrix(h), h[:, 4:, None]),
    "cosine": lambda h: F.cosine_similarity(h, h.sin()),
    "prod": lambda h: (1 - h**2).prod(1),
    "max": lambda h: h.sin().max(1).values * h.sort(1).values[:, 1],
    "complex": lambda h: (h * 1j).exp().mul(h).real,
    "float32 constant": lambda h: h * torch.tensor(0.5, dtype=torch.float32) + h.argmax(1, True),
    "checkpoint": lambda h: checkpoint(lambda y: (y * y).sin(), h, use_reentrant=False),
    "b-spline": partial(field, mode="bspline3"),
    "elliptic": lambda h: nthgrad.special.ellipkinc(h, h.sigmoid()),
    "integers joined": lambda h: torch.cat([h, torch.ones(3, 1, dtype=torch.long)], 1).softmax(1),
    "booleans stacked": lambda h: torch.stack([h, h > 0], 1).sum(1).exp(),
    "where an integer": lambda h: torch.where(h > 0, h, torch.tensor(2)).exp(),
    "constants written": with_constants,
    "elu at zero": lambda h: F.selu(h - h.detach()),
    "kink at zero": lambda h: (h - h.detach()).abs() * h.exp(),
    "constant": lambda h: torch.ones(len(h), 2),
}
CHECKED = {
    "mask": lambda h: h.sin().masked_scatter(h > 0, h[h > 0] ** 2),
    "loop over rows": lambda h: torch.stack([row.sin().prod() for row in h]),
    "inner vmap": torch.func.vmap(lambda row: row.sin().outer(row)),
    "inner vmap of a repair": torch.func.vmap(lambda row: F.layer_norm(row, [6], WEIGHT)),
    "inner jvp": lambda h: torch.func.jvp(lambda y: y.sin() * 2, (h,), (h,))[1],
    "sparse": lambda h: (torch.ones(6, 6).tril().to_sparse() @ h.T).T.sin(),
    "minimum": lambda h: nthgrad.optimize.minimize(
        lambda y: ((y - h) ** 2 + y**4).sum(), torch.zeros(3, 6)
    ),
    "inner grad": torch.func.grad(lambda h: (h.sin() * h.roll(1, 1)).sum()),
    "script": lambda h: torch.jit.trace(lambda y: y.sin() * y, torch.ones(1))(h),
    "function": lambda h: Cube.apply(h),
    "straight through": lambda h: StraightThrough.apply(h * 3).sin(),
    "bias_act": lambda h: nthgrad.bias_act(h, torch.ones(6), act="swish"),
    "resize": lambda h: nthgrad.resize(h[:, None].sin(), (9,)),
    "affine": partial(warped, function=rotated, shape=(2, 3)),
    "flow": partial(warped, function=partial(nthgrad.warp_flow, mode="bicubic"), shape=(2, 4, 5)),
    "image and grid": partial(warped, function=nthgrad.grid_sample, shape=(3, 2), moves_image=True),
    "root": kepler,
    "own laplacian": lambda h: nthgrad.laplacian(lambda y: y.sin().prod(1), h[:, :2]).laplacian,
    "integral": lambda h: nthgrad.integrate.quad(lambda t: (t * h[:, 0]).sin(), 0.0, 1.0),
}
if not HAS_TORCHSCRIPT:
    del CHECKED["script"]


def own_gradient(h):
    return torch.autograd.grad(h.sin().prod(1).sum(), h, create_graph=True)[0]


def clamped_data(h):
    y = h * 2
    y.data.clamp_(-0.5, 0.5)
    return y.sin()


def stale_alias(h):
    y = h * 2
    alias = y.detach()
    y += 1
    return alias * y.sin()


def swallowing(h):
    try:
        return own_gradient(h)
    except Exception:
        return h


NESTED = {
    "own gradient": own_gradient,
    "clamped data": clamped_data,
    "stale alias": stale_alias,
    "swallowed": swallowing,
    "padded sequences": lambda h: nn.utils.rnn.pad_sequence([h.T.sin(), h.T[:2]]).transpose(0, 2),
    "one padded sequence": lambda h: nn.utils.rnn.pad_sequence([h.sin()], True)[0],
    "foreach": lambda h: torch._foreach_mul_([y := h * 1], [h.sin()]) and y,
    "square of a zero size": lambda h: (h - h.detach()).abs() ** 2,
    "square of a zero modulus": lambda h: (size := ((h - h.detach()) * 1j).abs()) * size,
    "square of a zero length": lambda h: (h - h.detach()).norm(dim=1) ** 2,
}


def check(function, order=3):
    first = nn.Linear(2, 6)

    def model(x):
        y = function(first(x)).reshape(len(x), -1)
        return y @ torch.arange(1.0, y.shape[1] + 1).sin()

    assert_right(model, torch.randn(3, 2), first.parameters(), order, 1e-7)


@pytest.fixture
def no_second_call(monkeypatch):
    monkeypatch.setattr(points, "require_separate", lambda *_: pytest.fail("the points were lost"))


@pytest.mark.parametrize("name", PLAIN)
@pytest.mark.usefixtures("one_pass", "no_second_call")
def test_one_call_is_enough(name):
    check(PLAIN[name])


@pytest.mark.parametrize("name", CHECKED)
@pytest.mark.usefixtures("one_pass")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.thinned
def test_jets_are_carried(name):
    check(CHECKED[name], 2 if name in ("root", "minimum", "integral", "own laplacian") else 3)


@pytest.mark.parametrize("name", NESTED)
def test_the_rest_goes_to_nested_autograd(name, caplog):
    with caplog.at_level(logging.INFO, "nthgrad"):
        check(NESTED[name], 2)
    assert "using nested autograd" in caplog.text


@pytest.mark.parametrize("order", [1, 2, 4])
@pytest.mark.parametrize("move", [lambda x: x, lambda x: x.flip(1) * 0.7 + 0.1, lambda x: x * 0])
@pytest.mark.usefixtures("one_pass")
@pytest.mark.thinned
def test_a_field_whose_points_all_move_alike(move, order):
    features = torch.randn(1, 3, 7, 7, requires_grad=True)

    def model(x):
        return nthgrad.grid_sample(features, move(x)[None], "bspline3")[0].T.sin()

    assert_right(model, torch.rand(5, 2) - 0.5, [features], order)


@pytest.mark.parametrize("gives_up", [False, True])
def test_the_ends_of_a_range(gives_up):
    def model(t):
        t = t * bool(t.data_ptr()) if gives_up else t
        return torch.linspace(t, t.exp(), 5)[1] + torch.logspace(0, t, 3, base=2)[1]

    got = nthgrad.taylor(model, torch.zeros(()), torch.ones(()), 2)
    assert_close(got, torch.tensor([1.25, 1 + math.log(2) / 2, (1 + math.log(2) ** 2) / 4]))


def test_prelu_has_the_slope_of_its_backward_at_zero():
    (slope,) = nthgrad.partials(nn.PReLU(init=0.1), torch.zeros(2, 1), (0,))
    assert_close(slope, torch.full((2, 1), 0.1))


def _encoder():
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, "gelu", batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (3, 4)), layer, nn.Flatten(), nn.Linear(12, 1))


def _convolutions():
    layers = nn.Conv2d(2, 4, 2, padding=1), nn.GroupNorm(2, 4), nn.Mish(), nn.AvgPool2d(2)
    norm = nn.BatchNorm2d(4).eval()
    return nn.Sequential(nn.Unflatten(1, (2, 2, 3)), *layers, norm, nn.ConvTranspose2d(4, 1, 1))


MODULES = {
    "encoder": _encoder,
    "encoder in eval": lambda: _encoder().eval(),
    "convolutions": _convolutions,
    "norms": lambda: nn.Sequential(nn.RMSNorm(12), nn.GLU(), nn.LogSoftmax(1), nn.PReLU()),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(12, 2)),
    "cell": lambda: nn.GRUCell(12, 2),
}


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.usefixtures("one_pass", "no_second_call")
def test_modules(name):
    model = nn.Sequential(
        nn.Linear(2, 12), nn.Tanh(), MODULES[name](), nn.Flatten(), nn.LazyLinear(1)
    )
    model(torch.randn(3, 2))
    assert_right(model, torch.randn(3, 2), model.parameters(), 2)


@pytest.mark.usefixtures("one_pass")
def test_what_a_model_keeps_is_its_value_afterwards():
    kept, buffer, x = [], torch.zeros(3, 2), torch.randn(3, 2)

    def model(x):
        kept.append(x.sin())
        buffer[:, :1] = x[:, :1] * 2
        return kept[0] + buffer

    nthgrad.laplacian(model, x)
    assert_close(kept[0] + 0, x.sin())
    assert_close(buffer, x * torch.tensor([2, 0]))
    assert_close(nthgrad.laplacian(lambda y: y * kept[0], x).laplacian, torch.zeros(3, 2))


@pytest.mark.usefixtures("one_pass")
def test_batch_norm_in_training_has_a_series_and_updates_once():
    ours, x, direction = nn.BatchNorm1d(2), torch.randn(5, 2), torch.randn(5, 2)
    theirs = copy.deepcopy(ours)
    expected = nested_laplacian(lambda t: theirs(x + t * direction), torch.zeros(1))[2]
    assert_close(nthgrad.taylor(ours, x, direction, 2)[2], expected)
    assert_close(ours.state_dict(), theirs.state_dict())


def _one_pair(x):
    y = x.sin()
    y[64] += x[0]
    return y


MIXING = {
    "batch norm": lambda x: F.batch_norm(x, None, None, training=True),
    "mean": lambda x: x - x.mean(0),
    "roll": lambda x: x * x.roll(1, 0),
    "flip": lambda x: x.flip(0),
    "one pair": _one_pair,
    "softmax": lambda x: x.softmax(0),
    "gram": lambda x: x @ x.T,
    "reshape": lambda x: x.T.reshape(x.shape),
    "first row": lambda x: x * x[:1],
    "shifted": lambda x: F.pad(x[1:], (0, 0, 0, 1)),
    "attention": lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None])[0],
    "nested": lambda x: own_gradient(x) + x.sum(0),
}


@pytest.mark.parametrize("name", MIXING)
def test_rows_that_interact_raise(name):
    x = torch.randn(70, 2)
    for call in nthgrad.laplacian, lambda *given: nthgrad.partials(*given, (0,)):
        with pytest.raises(ValueError, match="rows of x must be separate"):
            call(MIXING[name], x)


def _springs(x):
    return (x - x.roll(1, 0)).square()


HIDDEN = {
    "at rest": (_springs, torch.ones(5, 2)),
    "at rest, nested": (lambda x: _springs(x) + 0 * x.data_ptr(), torch.ones(5, 2)),
    "at the origin": (lambda x: x * x.roll(1, 0), torch.zeros(5, 2)),
    "by a large row": (lambda x: 1 / x + x.roll(1, 0) * x, torch.tensor([[1e-3], [1], [2], [3]])),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_an_interaction_is_not_hidden(name):
    with pytest.raises(ValueError, match="rows of x must be separate"):
        nthgrad.laplacian(*HIDDEN[name])


LENGTHS = {
    "norm": lambda x: x.norm(dim=-1),
    "root": lambda x: x.square().sum(-1).sqrt(),
    "hypot": lambda x: torch.hypot(*x.unbind(-1)),
    "modulus": lambda x: torch.complex(*x.unbind(-1)).abs(),
    "cdist": lambda x: torch.cdist(x, torch.zeros(1, 2))[..., 0],
}


@pytest.mark.parametrize("name", LENGTHS)
@pytest.mark.parametrize("around", [lambda call: call, torch.func.vmap])
def test_a_length_that_leaves_zero_is_right_or_raises(name, around):
    length, x = LENGTHS[name], torch.tensor([[[0.0, 0], [1, 2]]])
    got = around(lambda x: nthgrad.laplacian(lambda y: length(y) ** 2, x).laplacian)(x)
    assert_close(got, torch.full((1, 2), 4.0))
    got = around(lambda x: nthgrad.laplacian(lambda y: length(y) ** 3, x).laplacian)(x)
    assert_close(got, 9 * x.norm(dim=-1))
    with pytest.raises(ValueError, match="a length is zero"):
        around(lambda x: nthgrad.laplacian(lambda y: length(y).cos(), x).laplacian)(x)


def test_a_power_of_a_square_that_leaves_zero():
    x = torch.zeros(1, 2)
    assert nthgrad.laplacian(lambda y: y.square().sum(1) ** 1.5, x).laplacian == 0
    with pytest.raises(ValueError, match="a length is zero"):
        nthgrad.laplacian(lambda y: (y.square().sum(1) ** 0.5).cos(), x)


@pytest.mark.parametrize("count", [3, 30])
def test_a_length_that_stays_zero_is_right(count):
    def total(x):
        return torch.cdist(*[x.view(1, count, 2)] * 2).sum((1, 2))

    particles = torch.randn(count, 2)
    expected = 4 * (1 / torch.pdist(particles)).sum()  # In the plane, ∇²r is 1 / r.
    assert_close(nthgrad.laplacian(total, particles.view(1, -1)).laplacian[0], expected)
