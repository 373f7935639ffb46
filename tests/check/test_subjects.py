"""The kinds of functions and arguments that the checker takes, and what it leaves alone."""

import copy
import dataclasses
import random
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nthgrad import check
from tests.check.corpus.entry import custom, normal

RIGHT_AND_WRONG = pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (2, "fail")])


def sine(factor):
    return custom(torch.sin, lambda g, x: factor * g * x.cos())


class Pair(NamedTuple):
    first: torch.Tensor
    second: list


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    content: torch.Tensor
    label: str


class Wrapper:
    def __init__(self, tensor):
        self.tensor = tensor

    def __getattr__(self, name):
        return getattr(self.tensor, name)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return cls(func(*(a.tensor if isinstance(a, cls) else a for a in args), **kwargs or {}))


class Tagged(torch.Tensor):
    pass


class Layer(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.weight, self.sine = nn.Parameter(normal(3)), sine(factor)

    def forward(self, x):
        return x * self.sine(self.weight)


def test_nested_arguments_and_outputs_are_named():
    def fn(data, power, *, box):
        pair = data["pair"]
        return {"a": [pair.first**power, None], "b": Box(sine(2)(pair.second[1]) * box.content, "")}

    data = {"pair": Pair(normal(2), [torch.arange(2), normal(2)]), "name": "text"}
    (failure,) = check.derivatives(
        fn, {"data": data, "power": 3, "box": Box(normal(2), "")}
    ).failures
    assert (failure.input, failure.output) == ("data['pair'].second[1]", "output['b'].content")


@RIGHT_AND_WRONG
def test_tensor_likes_arrive_as_themselves(factor, verdict):
    def wrapped(a, b):
        return torch.add(Wrapper(sine(factor)(a.tensor)), b)

    def tagged(x):
        assert (type(x), x.tag) == (Tagged, "kept")
        return sine(factor)(x)

    subclassed = normal(3).as_subclass(Tagged)
    subclassed.tag = "kept"
    assert check.derivatives(wrapped, (Wrapper(normal(3)), Wrapper(normal(3)))).verdict == verdict
    assert check.derivatives(tagged, subclassed).verdict == verdict


@RIGHT_AND_WRONG
def test_parameters_are_checked_however_they_are_reached(factor, verdict):
    layer, x = Layer(factor), normal(3)
    before, address = layer.weight.detach().clone(), layer.weight.data_ptr()
    assert check.derivatives(layer, x).verdict == verdict
    assert check.derivatives(layer.forward, x).verdict == verdict
    assert check.derivatives(lambda module, x: module(x), (layer, x)).verdict == verdict
    assert check.derivatives(lambda _: layer(x), layer.weight).verdict == verdict
    assert torch.equal(layer.weight, before)
    assert (layer.weight.data_ptr(), layer.weight.grad) == (address, None)


def test_requires_grad_selects_the_inputs():
    def fn(a, b):
        return a * sine(2)(b)

    assert check.derivatives(fn, (normal(2).requires_grad_(), normal(2)))
    assert not check.derivatives(fn, (normal(2), normal(2)))


def test_a_tensor_passed_twice_stays_one_tensor():
    x = normal(3)
    assert check.derivatives(lambda a, b: a * b if a is b else a.detach(), (x, x), modes="reverse")


def test_an_output_marked_non_differentiable_is_left_out():
    class WithMean(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_non_differentiable(mean := x.mean())
            return 2 * x, mean

        @staticmethod
        def backward(ctx, g, _):
            return 2 * g

    report = check.derivatives(WithMean.apply, normal(3))
    assert report.verdict == "pass"
    assert "output[1] is declared not differentiable" in str(report)


@pytest.mark.parametrize("run", [check.derivatives, lambda f, x, **o: check.parity(f, f, x, **o)])
def test_the_callers_state_is_kept(run):
    model = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(3), nn.Dropout()).double()
    model.register_forward_hook(lambda m, i, y: y * random.random() * np.random.rand())
    x = normal(6, 3).requires_grad_()
    x.grad = torch.ones_like(x)

    def state():
        tensors = [x.detach(), x.grad, *model.state_dict().values(), torch.get_rng_state()]
        plain = x._version, random.getstate(), np.random.get_state()[1].tolist()
        return copy.deepcopy(([tensor.tolist() for tensor in tensors], plain))

    before = state()
    assert run(model, x, modes="reverse").verdict == "pass"
    assert state() == before
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_mutating_operator_reaches_only_copies():
    x, index = normal(3), torch.arange(3)
    before = x.clone()
    assert not check.derivatives(lambda x: x.data.mul_(2) + x, x)
    (failure,) = check.derivatives(lambda x, i: x[i.zero_()], (x, index)).failures
    assert (failure.cause, failure.input) == ("mutated argument", "i")
    assert torch.equal(x, before)
    assert index.tolist() == [0, 1, 2]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_does_not_matter(mode):
    with mode():
        assert check.derivatives(sine(1), normal(3))
        assert not check.derivatives(sine(2), normal(3))


def test_scalars_empty_tensors_and_random_masks():
    assert check.derivatives(lambda a, b: (a.exp() + b.sum(), b), (normal(), normal(0)))
    assert check.derivatives(F.dropout, normal(4, 5))


def test_a_seed_repeats_its_report():
    x = normal(5)
    assert check.derivatives(sine(2), x, seed=3) == check.derivatives(sine(2), x, seed=3)


def test_an_empty_dict_means_no_keywords():
    class Constant(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.randn(3, dtype=torch.float64))

        def forward(self):
            return self.weight.sin()

    assert check.derivatives(Constant(), {}, order=1).verdict == "pass"
