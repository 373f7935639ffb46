import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from nthgrad.compat.mxnet import bilinear_sampler, bilinear_sampler_backward


@pytest.fixture
def problem():
    """Returns out_grad, data and grid, then PyTorch's output and gradients."""
    data, grid = torch.randn(2, 9, 7, 5).double(), torch.randn(2, 2, 4, 6).double()
    output, pull = torch.func.vjp(
        lambda x, g: F.grid_sample(x, g.permute(0, 2, 3, 1), align_corners=True), data, grid
    )
    out_grad = torch.randn_like(output)
    return (out_grad, data, grid), output, pull(out_grad)


def test_forward(backend, problem):
    (_, data, grid), output, _ = problem
    assert_close(bilinear_sampler(data, grid), output)


@pytest.mark.parametrize(
    ("request_", "each"),
    [
        ("write", ("write", "write")),
        ("add", ("add", "add")),
        ("null", ("null", "null")),
        (["add", "write"], ("add", "write")),
        ({"grid": "add"}, ("null", "add")),
    ],
)
@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_backward_fills_the_buffers(problem, request_, each, context):
    inputs, _, gradients = problem
    before = [torch.randn_like(gradient) for gradient in gradients]
    with context():
        buffers = [old.clone() for old in before]
        bilinear_sampler_backward(*(tensor.clone() for tensor in inputs), *buffers, request_)
    for buffer, old, fresh, how in zip(buffers, before, gradients, each, strict=True):
        assert_close(buffer, {"write": fresh, "add": old + fresh, "null": old}[how])


def test_a_null_request_needs_no_buffer(problem):
    inputs, _, (expected, _) = problem
    buffer = torch.full_like(expected, torch.nan)
    bilinear_sampler_backward(*inputs, buffer, None, ("write", "null"))
    assert_close(buffer, expected)


@pytest.mark.parametrize(
    ("spoil", "request_", "message"),
    [
        (lambda buffer: buffer[:1], "write", "grid_grad must have shape"),
        (lambda buffer: buffer.float(), "write", "grid_grad must have the dtype of grid"),
        (lambda buffer: buffer[:1].expand_as(buffer), "add", "grid_grad must have memory"),
        (lambda buffer: None, "write", "grid_grad must be a tensor"),
        (lambda buffer: buffer, "append", "grad_req must be one of 'write', 'add', 'null'"),
        (lambda buffer: buffer, {"data": "add", "gird": "add"}, "got 'gird'"),
    ],
)
def test_a_refused_call_changes_nothing(problem, spoil, request_, message):
    inputs, _, gradients = problem
    data_grad, grid_grad = map(torch.zeros_like, gradients)
    with pytest.raises((TypeError, ValueError), match=message):
        bilinear_sampler_backward(*inputs, data_grad, spoil(grid_grad), request_)
    assert not data_grad.any()


def test_a_grid_with_coordinates_last_is_refused():
    with pytest.raises(ValueError, match=r"grid must have shape \(1, 2, H_out, W_out\)"):
        bilinear_sampler(torch.ones(1, 1, 3, 3), torch.zeros(1, 4, 4, 2))
