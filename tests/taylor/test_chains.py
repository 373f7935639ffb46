"""Runs of linear layers and activations, which go by blocks of points."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nthgrad
from nthgrad._jit.llvm import scripts, target
from tests.taylor.oracle import assert_trains_alike, nested_laplacian

pytestmark = pytest.mark.usefixtures("one_pass")


@pytest.fixture
def launches(monkeypatch):
    found, launch = [], scripts.Script.__call__
    monkeypatch.setattr(scripts.Script, "__call__", lambda *given: found.append(launch(*given)))
    return found


def check_drawn(seed, activations=(torch.tanh, lambda h: 0.7 * h)):
    """Weights may be frozen, biases missing, and results kept or used again."""
    draw = random.Random(seed)
    x = torch.randn(draw.choice([1, 7, 333]), width := draw.choice([2, 19]))
    layers, weights = [], [x.requires_grad_()] * (draw.random() < 0.5)
    for _ in range(draw.randint(2, 7)):
        if draw.random() < 0.5:
            layers.append(draw.choice(activations))
            continue
        layers.append(nn.Linear(width, width := draw.choice([1, 19, 32]), draw.random() < 0.7))
        weights += [
            w
            for w in layers[-1].parameters()
            if w.requires_grad_(draw.random() < 0.7).requires_grad
        ]
    fates = draw.choices(["dropped", "kept", "used"], [3, 1, 1], k=len(layers))

    def model(h):
        held = []
        for layer, fate in zip(layers, fates, strict=True):
            h = layer(h)
            held += [(fate, h)] * (fate != "dropped")
        return sum((own.sum(1) for fate, own in held if fate == "used"), h.sum(1))

    assert_trains_alike(nthgrad.laplacian(model, x), nested_laplacian(model, x), weights)


@pytest.mark.parametrize(("threads", "bits"), [(1, None), (3, 128)])
def test_drawn_chains(threads, bits, launches, set_threads, monkeypatch):
    set_threads(threads)
    host = target.host()
    monkeypatch.setattr(target, "host", lambda: host._replace(vector_bits=bits or host.vector_bits))
    for seed in range(threads, 40, 4):
        check_drawn(seed)
    assert len(launches) > 8


@pytest.mark.slow
def test_many_drawn_chains():
    for seed in range(100, 400):
        check_drawn(seed, (torch.sin, F.silu, F.gelu, nn.ELU(0.5), nn.Softplus(3), nn.Dropout(0.0)))


@pytest.mark.parametrize("count", [1, 24, 50])
def test_a_wide_first_layer_takes_the_directions_once_for_a_block(count):
    model = nn.Sequential(nn.Linear(18, 19), nn.Tanh(), nn.Linear(19, 1))
    x = torch.randn(count, 18, requires_grad=True)
    weights = [x, *model.parameters()]
    assert_trains_alike(nthgrad.laplacian(model, x), nested_laplacian(model, x), weights)
    assert_close(nthgrad.partials(model, x, ())[0], model(x))


class TestNetwork:
    @pytest.fixture(autouse=True)
    def _network(self):
        self.first, self.second, self.x = nn.Linear(2, 19), nn.Linear(19, 19), torch.randn(7, 2)
        self.weights = [*self.first.parameters(), *self.second.parameters()]

    def hidden(self, x):
        return self.second(self.first(x).tanh()).tanh()

    def check(self, model):
        got = nthgrad.laplacian(model, self.x)
        assert_trains_alike(got, nested_laplacian(model, self.x), self.weights)

    def test_each_pass_is_one_launch(self, launches):
        self.check(lambda x: self.second(F.dropout(self.hidden(x), 0.5, False)).view(-1, 19, 1))
        assert len(launches) == 2

    def test_a_chain_that_runs_under_no_grad_still_trains(self):
        def model(x):
            h = self.hidden(x)
            with torch.no_grad():
                scale = h.exp()
            return h * scale

        self.check(model)

    def test_a_chain_that_runs_inside_a_transform_or_a_checkpoint(self):
        self.check(lambda x: torch.func.vmap(torch.cos)(self.hidden(x)))
        self.check(lambda x: checkpoint(self.second, self.hidden(x), use_reentrant=False))

    @pytest.mark.parametrize(
        "write", [lambda w: w.data.mul_(2), lambda w: w.detach().numpy().fill(0)]
    )
    def test_a_later_write_to_a_weight_does_not_reach_back(self, write):
        expected = nested_laplacian(self.hidden, self.x)

        def model(x):
            h = self.hidden(x)
            write(self.first.weight)
            return h

        assert_close(nthgrad.laplacian(model, self.x)[:], expected)

    def test_a_bias_that_is_filled_again_for_each_layer(self):
        def model(x):
            h, bias = self.first(x), torch.zeros(19)
            for step in range(3):
                h = F.linear(h, self.second.weight, bias.fill_(step)).tanh()
            return self.second(h)

        self.check(model)

    def test_a_large_layer_ends_its_chain(self):
        weight = torch.randn(14_000, 19) / 10
        self.check(lambda x: F.linear(self.hidden(x), weight).tanh().mean(1))

    def test_a_reshape_that_returns_its_argument(self):
        self.check(lambda x: ((h := self.hidden(x) + 1).flatten(1).unsqueeze_(1), h * h.ndim)[1])

    def test_gradients_of_gradients_with_tied_weights(self):
        def penalty(laplacian):
            y = laplacian(lambda x: self.second(self.hidden(x) + 1).tanh(), self.x)[2]
            slopes = torch.autograd.grad(y.square().sum(), self.weights, create_graph=True)
            return slopes, torch.autograd.grad(slopes[2].square().sum(), self.weights)

        assert_close(penalty(nthgrad.laplacian), penalty(nested_laplacian))

    def test_gradients_are_laid_out_as_their_weights(self):
        loss = nthgrad.laplacian(self.hidden, self.x).laplacian.sum()
        assert all(each.is_contiguous() for each in torch.autograd.grad(loss, self.weights))

    def test_batched_cotangents(self):
        seeds = torch.randn(3, 7, 19)
        got, expected = (
            torch.autograd.grad(
                f(self.hidden, self.x)[2], self.weights, seeds, is_grads_batched=True
            )
            for f in (nthgrad.laplacian, nested_laplacian)
        )
        assert_close(got, expected)

    def test_a_hook_that_hands_back_less_than_was_saved(self):
        nthgrad.laplacian(self.hidden, self.x).laplacian.sum().backward()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t[:2].clone()):
            loss = nthgrad.laplacian(self.hidden, self.x).laplacian.sum()
        with pytest.raises(RuntimeError, match="must keep the shape"):
            loss.backward()
