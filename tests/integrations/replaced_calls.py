"""Calls that reach every operator that `any_order` replaces, with each of its options."""

import math

import torch
import torch.nn.functional as F
from torch import linalg, nn
from torch.nn.functional import scaled_dot_product_attention as imported_attention

from tests.memory import channels_last

ints = torch.tensor


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def regular(*shape):
    return normal(*shape) + 3 * torch.eye(shape[-1])


def of_rank(rank, size):
    return normal(size, rank) @ normal(rank, size)


def run(layer, dtype, x, **options):
    """Call a layer with constant parameters of this dtype."""
    parameters = {name: p.detach().to(dtype) for name, p in layer.named_parameters()}
    return torch.func.functional_call(layer, parameters, (x,), options)


def lstm(is_packed=False, **options):
    layer = nn.LSTM(2, 3, **options)

    def call(x):
        torch.manual_seed(1)
        steps = nn.utils.rnn.PackedSequence(x, ints([2, 1, 1])) if is_packed else x
        output, state = run(layer, x.dtype, steps)
        return output.data if is_packed else output, *state

    return call


def encoder():
    layer = nn.TransformerEncoderLayer(4, 2, 4, activation="gelu", batch_first=True).eval()
    return lambda x: run(layer, x.dtype, x, src_key_padding_mask=ints([[False, False, True]]))


def weight_norm(dim):
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(3, 2, False), dim=dim)
    return lambda v, g: layer.parametrizations.weight[0](g, v)


def bags(mode, **options):
    def call(weight, scales=None):
        indices, offsets = ints([0, 2, 1, 2, 3]), ints([0, 2, 2, 5])
        return F.embedding_bag(
            indices, weight, offsets, mode=mode, per_sample_weights=scales, **options
        )

    return call


def segments(reduce, **options):
    return lambda x: torch.segment_reduce(x, reduce, **options)


def indexed(reduce, **options):
    return lambda base, source: base.index_reduce(1, ints([2, 0, 2, 2]), source, reduce, **options)


def ctc(targets, frames, lengths, **options):
    return lambda x: F.ctc_loss(x, ints(targets), frames, lengths, **options)


def with_zeros(tensor):
    return tensor * (torch.arange(tensor.numel()).view(tensor.shape) % 3 > 0)


def calls():
    """Return each function with its tensors."""
    pair = normal(3, 4), normal(3, 4)
    return {
        "attention": (lambda *t: imported_attention(*t, is_causal=True), *normal(3, 1, 2, 3, 2)),
        "attention, masked": (imported_attention, *normal(3, 1, 2, 3, 2), normal(3, 3)),
        "attention, heads last": (
            lambda x: imported_attention(*[x.transpose(1, 2)] * 3),
            normal(1, 3, 2, 2),
        ),
        "encoder layer": (encoder(), normal(1, 3, 4)),
        "grid_sampler": (
            lambda x, g: torch.ops.aten.grid_sampler(x, g, 2, 0, False),
            normal(1, 1, 3, 3),
            normal(1, 2, 1, 2) / 2,
        ),
        "layer_norm": (
            lambda x, w, b: F.layer_norm(x, (2, 3), w, b, 0.1),
            normal(2, 2, 3),
            *normal(2, 2, 3),
        ),
        "layer_norm, of one tensor": (lambda x: F.layer_norm(x, (4,), x, x.sin()), normal(4)),
        "batch_norm": (
            lambda x, w: F.batch_norm(x, None, None, w, None, True).relu_(),
            channels_last(normal(2, 2, 2, 2)),
            normal(2),
        ),
        "instance_norm": (
            lambda x, b: F.instance_norm(x, bias=b, eps=0.1),
            normal(2, 2, 4),
            normal(2),
        ),
        "group_norm": (
            lambda x, w: F.group_norm(x, 2, w),
            channels_last(normal(1, 4, 2, 2)),
            normal(4),
        ),
        "weight_norm": (weight_norm(0), normal(2, 3), normal(2, 1)),
        "weight_norm, by columns": (weight_norm(1), normal(2, 3), normal(1, 3)),
        "weight_norm, whole": (weight_norm(None), normal(2, 3), normal()),
        "det": (torch.det, normal(2, 3, 3)),
        "det, singular": (linalg.det, of_rank(3, 5)),
        "det, complex": (lambda a, b: linalg.det(torch.complex(a, b)), *normal(2, 4, 4)),
        "slogdet": (lambda a: linalg.slogdet(a)[1], regular(2, 3, 3)),
        "slogdet, complex": (
            lambda a, b: linalg.slogdet(torch.complex(a, b))[:],
            *regular(2, 2, 2),
        ),
        "logdet": (lambda a: (a @ a.mT).logdet(), regular(3, 3)),
        "solve": (linalg.solve, regular(2, 3, 3), normal(3, 2)),
        "solve, vectors": (linalg.solve, regular(2, 3, 3), normal(2, 3)),
        "solve, on the right": (
            lambda a, b: linalg.solve(a, b, left=False),
            regular(3, 3),
            normal(2, 3),
        ),
        **{
            f"cdist, p={p}": (lambda a, b, p=p: torch.cdist(a, b, p), normal(2, 2, 3), normal(3, 3))
            for p in (0.5, 1, 2, math.inf)
        },
        "cdist, by a product": (lambda a: torch.cdist(a, a[:2] + 1), normal(26, 2)),
        "pdist": (lambda a: F.pdist(a, 3), normal(4, 2)),
        "pairwise_distance": (F.pairwise_distance, normal(2, 3), normal(2, 3).cos()),
        "cosine_embedding_loss": (
            lambda a, b: F.cosine_embedding_loss(a, b, torch.tensor([1, -1]), -0.9),
            normal(2, 3),
            normal(2, 3).cos(),
        ),
        "mse_loss": (F.mse_loss, *pair),
        "huber_loss": (lambda a, b: F.huber_loss(a, b, "none", 0.7), *pair),
        "soft_margin_loss": (
            lambda a: F.soft_margin_loss(a, pair[1].sign().to(a.dtype), reduction="sum"),
            pair[0],
        ),
        "multi_margin_loss": (
            lambda a: F.multi_margin_loss(a, ints([0, 3, 1]), 2, 0.5, a.new_tensor([1, 2, 3, 4])),
            pair[0],
        ),
        "multilabel_margin_loss": (
            lambda a: F.multilabel_margin_loss(a.sin(), ints([3, 0, -1, 1]), reduction="none"),
            normal(4),
        ),
        "hardsigmoid": (lambda x: F.hardsigmoid(x) * F.hardsigmoid(3 * x, inplace=True), normal(9)),
        "glu": (lambda x: F.glu(x, 0), normal(4, 2)),
        "ctc_loss": (ctc([[1, 1], [2, 0]], (4, 3), (2, 1)), normal(4, 2, 3)),
        "ctc_loss, joined": (
            ctc(
                [1, 1, 0],
                ints([2, 3, 3]),
                ints([2, 0, 1]),
                blank=2,
                reduction="none",
                zero_infinity=True,
            ),
            normal(3, 3, 3),
        ),
        "ctc_loss, one sequence": (ctc([2, 1], ints(3), ints(2), reduction="sum"), normal(3, 3)),
        "lstm": (lstm(num_layers=2, bidirectional=True), normal(2, 1, 2)),
        "lstm, packed": (lstm(True, bidirectional=True, proj_size=2), normal(4, 2)),
        "lstm, with dropout": (
            lstm(num_layers=2, dropout=0.3, batch_first=True, bias=False),
            normal(2, 2, 2),
        ),
        "softmax": (lambda x: (x.softmax(0), x.log_softmax(1)), normal(2, 3)),
        "max_unpool": (
            lambda x: F.max_unpool1d(*F.max_pool1d(x, 3, 1, return_indices=True), 3, 1),
            normal(1, 6),
        ),
        "vector_norm": (lambda x: (F.normalize(x), linalg.vector_norm(x, 3)), normal(2, 3)),
        "eigh": (lambda a: linalg.eigh(a + a.mT, "U")[1].square(), normal(2, 3, 3)),
        "eigvalsh": (lambda a: linalg.eigvalsh(a + a.mT), normal(3, 3)),
        "householder_product": (linalg.householder_product, normal(2, 3, 2), normal(2, 2)),
        "lstsq": (lambda a, b: linalg.lstsq(a, b, driver="gels")[:2], normal(4, 2), normal(4, 1)),
        "logsumexp": (lambda x: x.logsumexp((0, 2)), normal(2, 2, 2)),
        "embedding_bag, sum": (bags("sum"), normal(4, 2), normal(5)),
        "embedding_bag, mean": (bags("mean", padding_idx=-3), normal(4, 2)),
        "embedding_bag, max": (bags("max", include_last_offset=True), normal(4, 2)),
        "segment_reduce, mean": (
            segments("mean", lengths=ints([[1, 3], [2, 2]]), axis=1),
            normal(2, 4),
        ),
        "segment_reduce, max": (
            segments("max", offsets=ints([0, 2, 2, 4]), initial=0.1),
            normal(4, 2),
        ),
        "segment_reduce, prod": (segments("prod", lengths=ints([3, 1])), with_zeros(normal(4, 2))),
        "index_reduce, prod": (indexed("prod"), normal(2, 3), with_zeros(normal(2, 4))),
        "index_reduce, mean": (indexed("mean", include_self=False), normal(2, 3), normal(2, 4)),
        "index_reduce_": (
            lambda b, s: b.clone().index_reduce_(0, ints([1, 1]), s, "amin"),
            normal(2),
            normal(2),
        ),
        "scatter_reduce": (
            lambda b, s: b.scatter_reduce(0, ints([1, 1, 1]), s, "prod", include_self=False),
            normal(2),
            with_zeros(normal(3)),
        ),
    }
