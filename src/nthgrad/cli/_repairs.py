"""The operators that PyTorch picks only on a GPU, inside `any_order`, as cases."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import nthgrad
from nthgrad.check import Case, _arguments
from nthgrad.check._calling import randomness

PREFIX = "any_order: "
_Check = Literal["derivatives", "parity"]
_HEADS = [(1, 2, 5, 8)] * 3


def _attention(first: SDPBackend, share: float = 0.0) -> Callable[..., Tensor]:
    """A GPU that lacks the first kernel goes on to the others."""

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        order = dict.fromkeys([first, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
        with sdpa_kernel([*order], set_priority=True):
            return F.scaled_dot_product_attention(query, key, value, None, share, is_causal=True)

    return attend


def _written_out(query: Tensor, key: Tensor, value: Tensor, kept: Tensor | float = 1) -> Tensor:
    weights: Tensor = (query @ key.mT / query.shape[-1] ** 0.5).exp().tril()
    return (weights / weights.sum(-1, True) * kept) @ value


def _with_dropout(first: SDPBackend) -> Callable[..., Tensor]:
    """Return attention as if nothing were dropped, if every order has the kernel's own mask.

    The values' first channels are an identity, so those of the output show that mask.
    """

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        length = key.shape[2]
        identity = torch.eye(length, dtype=value.dtype, device=value.device)
        shown = torch.cat([identity.expand(1, 2, -1, -1), value[..., length:]], -1)
        output = _attention(first, 0.5)(query, key, shown)
        missing = 1 - 2 * (output[..., :length] > 0).float()
        rest = _written_out(query.float(), key.float(), shown.float(), missing)
        return (output + rest).to(output.dtype)[..., length:]

    return attend


def _without_dropout(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return _written_out(query, key, value)[..., key.shape[2] :]


def _layer(run: Callable[..., Any], states: int) -> Callable[..., Any]:
    def layer(x: Tensor, start: Tensor, *weights: Tensor) -> Any:
        with warnings.catch_warnings(action="ignore"):  # The weights are not in one buffer.
            begin = start if states == 1 else (start, start.cos())
            return run(x, begin, weights, False, 1, 0.0, True, False, False)

    return layer


def _ctc_loss(scores: Tensor) -> Tensor:
    """These lengths and targets are of the kind that cuDNN takes."""
    targets: Any = torch.tensor([1, 2, 1], dtype=torch.int32, device="cpu")
    lengths: Any = (3, 3), (2, 1)
    return F.ctc_loss(scores.log_softmax(2), targets, *lengths)


# The function and its inputs' shapes. Differences judge these, in the widest dtype.
_BY_DIFFERENCES: dict[str, tuple[Callable[..., Any], list[tuple[int, ...]]]] = {
    "LSTM": (_layer(torch.lstm, 2), [(2, 1, 2), (1, 1, 2), (8, 2), (8, 2)]),
    "GRU": (_layer(torch.gru, 1), [(2, 1, 2), (1, 1, 2), (6, 2), (6, 2)]),
    "LSTMCell": (lambda x, a, b: torch.lstm_cell(x, (x, x.cos()), a, b), [(1, 2), (8, 2), (8, 2)]),
    "GRUCell": (lambda x, a, b: torch.gru_cell(x, x.cos(), a, b), [(1, 2), (6, 2), (6, 2)]),
    "batch_norm": (
        lambda x, weight, bias: F.batch_norm(x, None, None, weight, bias, training=True),
        [(3, 2, 2), (2,), (2,)],
    ),
    "layer_norm": (lambda x, weight: F.layer_norm(x, (4,), weight), [(2, 4), (4,)]),
    "rms_norm": (lambda x, weight: F.rms_norm(x, (4,), weight), [(2, 4), (4,)]),
    "dropout": (lambda x: F.dropout(x.sin()), [(8,)]),
    "ctc_loss": (_ctc_loss, [(3, 2, 3)]),
}
# No fused kernel takes float64, so a reference on the CPU judges these.
_KERNELS = {
    "cuDNN's attention": (SDPBackend.CUDNN_ATTENTION, torch.bfloat16),
    "flash attention": (SDPBackend.FLASH_ATTENTION, torch.float16),
    "efficient attention": (SDPBackend.EFFICIENT_ATTENTION, torch.float32),
}
_DROPOUT = ", with dropout"


def cases(seed: int) -> dict[str, Case]:
    def case(function: Callable[..., Any], shapes: Any, reference: Any = None) -> Case:
        randomness.seed_globals(seed)
        inputs = (*(torch.randn(shape, dtype=torch.float64) for shape in shapes),)
        repaired = nthgrad.any_order()(function)
        return Case(repaired, inputs, reference=reference, require="all")

    found = {name: case(*entry) for name, entry in _BY_DIFFERENCES.items()}
    for name, (kernel, _) in _KERNELS.items():
        found[name] = case(_attention(kernel), _HEADS, _written_out)
        found[name + _DROPOUT] = case(_with_dropout(kernel), _HEADS, _without_dropout)
    return {PREFIX + name: each for name, each in found.items()}


def cells(
    name: str, devices: Iterable[torch.device | None]
) -> Iterator[tuple[_Check, torch.device, torch.dtype]]:
    """The CPU has none, since the tests run there."""
    name = name.removeprefix(PREFIX).removesuffix(_DROPOUT)
    for device in (each for each in devices if each and each.type != "cpu"):
        if name in _KERNELS:
            yield "parity", device, _KERNELS[name][1]
        elif name == "ctc_loss" or _arguments.why_absent(device, torch.float64):
            yield "derivatives", device, torch.float32  # For CTC, cuDNN takes no other.
        else:
            yield "derivatives", device, torch.float64
