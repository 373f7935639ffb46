"""A failure of a whole model is narrowed to the part whose own derivative is wrong."""

import linecache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nthgrad
from nthgrad import check
from tests.check.corpus.entry import custom, normal


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(x, power):
        return x**power

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.power = inputs[1]

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.power * ctx.saved_tensors[0] ** (ctx.power - 1), None


class Compiled(torch.autograd.Function):
    """Its backward leaves PyTorch, as a kernel's does."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * torch.from_numpy(ctx.saved_tensors[0].detach().numpy().copy()).cos()


class Saving(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.cos())
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


doubled, compiled = Doubled.apply, Compiled.apply


class Block(nn.Module):
    def __init__(self, step, width):
        super().__init__()
        self.linear, self.step = nn.Linear(width, width), step

    def forward(self, x):
        x = self.linear(x)
        x = (x - x.max().detach()).softmax(-1) + x.tanh()  # This detach is harmless.
        return self.step(x)


class Model(nn.Module):
    def __init__(self, *steps, width=3):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(step, width) for step in steps)).double()

    def forward(self, x):
        return self.blocks(x).square()


def cubed(x):
    return doubled(x, 3)


def scaled(x):
    size = x.norm().detach()
    return x * size


class ThroughNumbers(nn.Module):
    def forward(self, x):
        return x * x.sum().item()


def culprit_of(model, order=1, **options):
    report = check.derivatives(model, normal(2, 3), order, **options)
    assert report.verdict == "fail"
    return report.failures[0].culprit


def test_the_first_wrong_function_is_named_with_its_module_and_line():
    culprit = culprit_of(Model(torch.sin, cubed, cubed), modes="reverse")
    assert (culprit.kind, culprit.name, culprit.module) == ("Function", "Doubled", "blocks.1")
    assert (culprit.cause, culprit.remedy) == ("constant factor", "")
    file, _, line = culprit.source.rpartition(":")
    assert file == __file__
    assert linecache.getline(file, int(line)).strip() == culprit.code == "return doubled(x, 3)"


def test_a_function_is_judged_on_the_inputs_that_it_got():
    wrong_above_5 = custom(torch.sin, lambda g, x: g * x.cos() * (x < 5))
    model = Model(wrong_above_5, lambda x: wrong_above_5(x + 10))
    assert culprit_of(model, modes="reverse").module == "blocks.1"


def test_one_of_pytorchs_operators_is_repaired_by_any_order():
    model = Model(torch.sin, nn.LayerNorm(3))
    failures = check.derivatives(model, normal(2, 3), 2, modes="forward").failures
    if not failures:
        pytest.skip("this PyTorch differentiates layer_norm rightly")
    for culprit in (failure.culprit for failure in failures if failure.culprit):
        assert (culprit.kind, culprit.name) == ("operator", "layer_norm")
        assert (culprit.module, culprit.remedy) == ("blocks.1.step", "any_order")
    assert failures[0].culprit.code == "return self.step(x)"


def test_a_kernel_with_a_right_gradient_needs_a_reference():
    culprit = culprit_of(Model(torch.sin, compiled), 2, modes="reverse")
    assert (culprit.name, culprit.remedy) == ("Compiled", "reference")
    assert (culprit.chain, culprit.cause) == ("reverse over reverse", "detached backward")
    repaired = Model(torch.sin, nthgrad.with_reference(compiled, torch.sin))
    assert check.derivatives(repaired, normal(2, 3), modes="reverse")


def test_a_function_that_saves_an_intermediate_is_repaired_by_any_order():
    model = Model(Saving.apply)
    culprit = culprit_of(model, 2, modes="reverse")
    assert (culprit.name, culprit.remedy) == ("Saving", "any_order")
    with nthgrad.any_order():
        assert check.derivatives(model, normal(2, 3), modes="reverse")


def test_a_culprit_is_found_inside_any_order_too():
    with nthgrad.any_order():
        culprit = culprit_of(Model(torch.sin, cubed), modes="reverse")
    assert (culprit.name, culprit.module, culprit.remedy) == ("Doubled", "blocks.1", "")
    assert culprit.code == "return doubled(x, 3)"


def test_a_custom_operator():
    @torch.library.custom_op("culprits::square", mutates_args=())
    def square(x: torch.Tensor) -> torch.Tensor:
        return x * x

    square.register_autograd(lambda ctx, grad: grad)
    culprit = culprit_of(Model(square), modes="reverse")
    assert (culprit.kind, culprit.name, culprit.remedy) == ("operator", "culprits::square", "")


def test_only_the_detach_that_matters_is_blamed():
    culprit = culprit_of(Model(torch.sin, scaled))
    assert (culprit.name, culprit.module) == ("detach", "blocks.1")
    assert culprit.code == "size = x.norm().detach()"


def test_a_module_is_named_where_each_of_its_calls_is_right():
    culprit = culprit_of(Model(torch.sin, ThroughNumbers()))
    assert (culprit.kind, culprit.name) == ("module", "ThroughNumbers")
    assert culprit.module == "blocks.1.step"


@pytest.mark.parametrize(
    ("step", "name", "cause"),
    [
        (custom(torch.sin, lambda g, x: g.mul_(x.cos())), "Custom", "mutated argument"),
        (custom(torch.sin, lambda g, x: g.missing), "Custom", "raises an error"),
        (custom(torch.sin, lambda g, x: g * torch.nan), "Custom", "non-finite derivative"),
    ],
)
def test_faults_other_than_wrong_slopes(step, name, cause):
    culprit = culprit_of(lambda x: step(x.cos()), modes="reverse")
    assert (culprit.name, culprit.cause) == (name, cause)


def test_a_model_that_the_function_closes_over():
    model = Model(cubed)
    assert culprit_of(lambda x: model(x).sum(), modes="reverse").module == "Model.blocks.0"


def test_a_lone_function_has_no_culprit_and_nothing_stays_patched():
    before = nn.Module.__call__, vars(Doubled)["forward"]
    assert check.derivatives(doubled, (normal(3), 3)).failures[0].culprit is None
    culprit_of(Model(cubed))
    assert (nn.Module.__call__, vars(Doubled)["forward"]) == before


def test_the_culprit_is_shown_and_saved(tmp_path):
    model = Model(cubed)
    report = check.derivatives(model, normal(2, 3), 1)
    for text in (str(report), report.to_html()):
        assert "At fault: the Function Doubled in the module blocks.0" in text
    report.save_json(tmp_path / "report.json")
    assert check.load(tmp_path / "report.json") == report
    report.save_reproducer(tmp_path / "failure.pt")
    assert check.replay(tmp_path / "failure.pt", model).failures[0].culprit.name == "Doubled"


def in_float32(kernel):
    return lambda x: kernel(x) if x.dtype == torch.float32 else x.sin()


def with_slope(factor):
    return custom(torch.sin, lambda g, x: factor * g * x.cos())


def test_a_kernel_that_serves_only_float32():
    model = Model(torch.sin, in_float32(with_slope(2))).float()
    report = check.derivatives(model, torch.randn(2, 3), 1, modes="reverse")
    assert report.failures[0].culprit.module == "blocks.1"


class TestManyKinks:
    class Step(nn.Module):
        def __init__(self, step):
            super().__init__()
            self.step = step

        def forward(self, x):
            return self.step(x)

    def run(self, step, order):
        layers = [layer for _ in range(9) for layer in (nn.Linear(16, 16), nn.ReLU())]
        for layer in layers[::2]:
            nn.init.kaiming_normal_(layer.weight)
        model = nn.Sequential(*layers[:9], self.Step(step), *layers[9:])
        inputs = model, torch.randn(400, 16)
        return check.derivatives(lambda m, x: m(x).mean(0), inputs, order, modes="reverse")

    def test_a_second_derivative_is_seen_between_them(self):
        report = self.run(Saving.apply, 2)
        assert report.failures[0].culprit.module == "m.9"
        assert report.calls < 100

    def test_a_float32_kernel_is_found_though_they_blur_the_model(self):
        failure = self.run(in_float32(with_slope(1.005)), 1).failures[0]
        assert (failure.culprit.module, failure.cause) == ("m.9", "constant factor")
        assert "too noisy" in failure.detail

    def test_two_faults_that_cancel_are_none(self):
        halved, twice = (custom(torch.clone, lambda g, x, k=k: k * g) for k in (0.5, 2))
        assert self.run(lambda x: twice(halved(x)), 1)

    def test_a_right_model_passes_in_few_calls(self):
        report = self.run(torch.clone, 2)
        assert report
        assert report.calls < 700


class TestManyWeights:
    def test_calls_do_not_grow_with_the_tensors(self):
        x = normal(2, 3)
        few, many = (check.derivatives(Model(*[torch.sin] * n), x, 1) for n in (9, 18))
        assert few
        assert many
        assert many.calls < 1.5 * few.calls

    def test_a_fault_in_one_small_parameter_is_found(self, tmp_path):
        class Shift(nn.Module):
            def __init__(self):
                super().__init__()
                self.bias = nn.Parameter(torch.zeros(()))

            def forward(self, x):
                return x + custom(torch.sin, lambda g, b: 1.01 * g * b.cos())(self.bias)

        model = Model(F.gelu, Shift(), F.relu, width=400).float()
        report = check.derivatives(model, torch.randn(2, 400))
        assert report.failures[0].culprit.module == "blocks.1.step"
        assert report.calls < 50
        report.save_reproducer(tmp_path / "failure.pt")
        assert check.replay(tmp_path / "failure.pt", model).verdict == "fail"
