"""cuDNN's recurrent layers, and the fused cells of cuda/RNN.cu."""

import torch

from tests.gpu.standin.kernels import aten, gradients, kernel, on_host

kernel("_cudnn_rnn_flatten_weight")(lambda weights, *_: weights[0].new_empty(0))


def _layers(x, start, weights, per_layer, options):
    """The CPU's layers in float64, which oneDNN leaves to plain operators."""
    mode, _, _, count, is_batch_first, dropout, is_training, is_bidirectional, sizes = options[:9]
    if dropout and is_training:
        raise NotImplementedError("The stand-in has no dropout between cuDNN's layers.")
    run = torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru
    start, weights = ([tensor.double() for tensor in each] for each in (start, weights))
    given = start if len(start) > 1 else start[0], weights, per_layer > 3, count, 0.0, True
    if sizes:
        results = run[mode](x.double(), torch.tensor(sizes), *given, is_bidirectional)
    else:
        results = run[mode](x.double(), *given, is_bidirectional, is_batch_first)
    return [result.to(x.dtype) for result in results]


@kernel("_cudnn_rnn")
@on_host
def _forward(x, weights, per_layer, _buffer, hidden, cell, *options):
    results = _layers(x, [hidden] if cell is None else [hidden, cell], weights, per_layer, options)
    return *results, *(x.new_empty(0) for _ in range(5 - len(results)))


@kernel("_cudnn_rnn", "AutocastCUDA")
def _forward_under_autocast(x, weights, per_layer, buffer, hidden, cell, *options):
    """../cudnn/AutocastRNN.cpp: all goes to float16, whatever dtype autocast was given."""

    def narrowed(tensor):
        return tensor if tensor is None or tensor.dtype == torch.float64 else tensor.half()

    with torch.autocast("cuda", enabled=False):
        x, hidden, cell, *weights = map(narrowed, [x, hidden, cell, *weights])
        return aten._cudnn_rnn(x, weights, per_layer, buffer, hidden, cell, *options)


@kernel("_cudnn_rnn_backward")
@on_host
def _backward(x, weights, per_layer, _buffer, hidden, cell, _output, *rest):
    """cudnn/RNN.cpp: it needs training mode. stubs.cpp has the case of no cotangents."""
    cotangents, options = rest[:3], rest[3:]
    if not options[6]:
        raise RuntimeError("cudnn RNN backward can only be called in training mode")
    count = 1 if cell is None else 2

    def run(x, *others):
        return _layers(x, others[:count], others[count:], per_layer, options)

    of_x, *found = gradients(run, [x, *[hidden, cell][:count], *weights], cotangents)
    return of_x, found[0], None if cell is None else found[1], found[count:]


def _lstm_step(gates, cell):
    """`gates` have been through their activations."""
    enter, keep, new, leave = gates.chunk(4, 1)
    cell = keep * cell + enter * new
    return leave * cell.tanh(), cell


def _is_tanh(gates):
    return torch.arange(gates.shape[1]) * 4 // gates.shape[1] == 2


@kernel("_thnn_fused_lstm_cell")
@on_host
def _lstm_cell(from_input, from_hidden, cell, *biases):
    sums = from_input + from_hidden + sum(bias for bias in biases if bias is not None)
    gates = sums.tanh().where(_is_tanh(sums), sums.sigmoid())
    return *_lstm_step(gates, cell), gates


@kernel("_thnn_fused_lstm_cell_backward_impl")
@on_host
def _lstm_cell_backward(of_hidden, of_cell, cell, _new_cell, gates, has_bias):
    if of_hidden is None and of_cell is None:
        return None, None, None
    of_gates, of_cell = gradients(_lstm_step, [gates, cell], [of_hidden, of_cell])
    of_sums = of_gates * (1 - gates**2).where(_is_tanh(gates), gates * (1 - gates))
    return of_sums, of_cell, of_sums.sum(0) if has_bias else None


@kernel("_thnn_fused_gru_cell")
@on_host
def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        from_input, from_hidden = from_input + input_bias, from_hidden + hidden_bias
    reset, update, _ = (from_input + from_hidden).sigmoid().chunk(3, 1)
    recalled = from_hidden.chunk(3, 1)[2]
    new = (from_input.chunk(3, 1)[2] + reset * recalled).tanh()
    return torch.lerp(new, hidden, update), torch.cat([reset, update, new, hidden, recalled], 1)


@kernel("_thnn_fused_gru_cell_backward")
@on_host
def _gru_cell_backward(cotangent, workspace, has_bias):
    reset, update, new, hidden, recalled = workspace.chunk(5, 1)
    of_new = cotangent * (1 - update) * (1 - new**2)
    shared = [
        of_new * recalled * reset * (1 - reset),
        cotangent * (hidden - new) * update * (1 - update),
    ]
    sums = torch.cat([*shared, of_new], 1), torch.cat([*shared, of_new * reset], 1)
    return *sums, cotangent * update, *(each.sum(0) if has_bias else None for each in sums)
