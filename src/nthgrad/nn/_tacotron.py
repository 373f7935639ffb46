"""Tacotron 2's training loss."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nthgrad._core.arguments import check_device, check_floating, check_shape
from nthgrad._core.arrays import holds

_NAME = "Tacotron2Loss"
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class Tacotron2Loss(nn.Module):
    """The mean squared errors of two spectrograms, and the stop gate's cross-entropy with logits.

    Differentiable to any order in the outputs and the targets, at a logit of 0 too.

    >>> mel, gate = torch.ones(2, 80, 5), torch.zeros(2, 5)
    >>> nthgrad.nn.Tacotron2Loss()((mel, 2 * mel, gate), (0 * mel, gate), lengths=[5, 3])
    (tensor(1.), tensor(4.), tensor(0.6931))
    """

    def forward(
        self,
        model_outputs: Sequence[Tensor],
        targets: Sequence[Tensor],
        lengths: Tensor | Sequence[int] | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the three means: `(mel_loss, mel_postnet_loss, gate_loss)`.

        Half-precision inputs give float32 losses.

        Args:
            model_outputs: `(mel, mel_postnet, gate)`. The spectrograms have shape
                `(batch, n_mels, time)`, and the gate's logits `(batch, time)`.
            targets: `(mel_target, gate_target)`, of the same shapes.
            lengths: Each entry's number of frames. Later frames count in no mean and get a zero
                gradient, whatever they hold. With no frame left, the losses are 0.
        """
        outputs = _read("model_outputs", model_outputs, ("mel", "mel_postnet", "gate"))
        tensors = outputs | _read("targets", targets, ("mel_target", "gate_target"))
        mel = tensors["mel"]
        for name, tensor in tensors.items():
            check_device(_NAME, name, tensor, "mel", mel)
            check_shape(_NAME, name, tensor, tensors[name.split("_")[0]].shape)
        valid = None if lengths is None else _valid_frames(lengths, mel, tensors["gate"])
        per_bin = None if valid is None else valid.unsqueeze(1)
        mel, postnet, gate, mel_target, gate_target = (
            _masked(tensor, valid if name.startswith("gate") else per_bin)
            for name, tensor in tensors.items()
        )
        return (
            _mean((mel - mel_target).square(), per_bin),
            _mean((postnet - mel_target).square(), per_bin),
            _mean(_masked(_cross_entropy(gate, gate_target), valid), valid),
        )


def _read(argument: str, given: Sequence[Tensor], names: Sequence[str]) -> dict[str, Tensor]:
    if not isinstance(given, (tuple, list)) or len(given) != len(names):
        got = f"{len(given)} items" if isinstance(given, (tuple, list)) else type(given).__name__
        raise TypeError(f"{_NAME}: {argument} must be ({', '.join(names)}), got {got}.")
    return {name: check_floating(_NAME, name, t) for name, t in zip(names, given, strict=True)}


def _valid_frames(lengths: Tensor | Sequence[int], mel: Tensor, gate: Tensor) -> Tensor:
    check_shape(_NAME, "mel", mel, ("batch", "n_mels", "time"))
    batch, _, time = mel.shape
    check_shape(_NAME, "gate", gate, (batch, time))
    counts = torch.as_tensor(lengths)
    if counts.dtype not in _INTEGERS and counts.numel():
        raise TypeError(f"{_NAME}: lengths must hold integers, got {counts.dtype}.")
    check_shape(_NAME, "lengths", counts, (batch,))
    counts = counts.long()
    if not holds((counts >= 0) & (counts <= time), f"{_NAME}: lengths must fit in mel's time."):
        raise ValueError(f"{_NAME}: lengths must be from 0 to {time}, got {lengths}.")
    return torch.arange(time, device=mel.device) < counts.to(mel.device).unsqueeze(1)


def _masked(tensor: Tensor, valid: Tensor | None) -> Tensor:
    """Select the padding away before any arithmetic, since 0 · NaN would reach the gradient."""
    tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    return tensor if valid is None else torch.where(valid, tensor, 0)


def _mean(terms: Tensor, valid: Tensor | None) -> Tensor:
    if valid is None:
        return terms.sum() / max(terms.numel(), 1)
    bins = terms.shape[1] if terms.ndim == 3 else 1
    return terms.sum() / (valid.sum() * bins).clamp(min=1)


def _cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """log(1 + eˣ) − x y, which is also log(1 + e⁻ˣ) + x (1 − y).

    Each form is smooth through 0. `abs` and `relu` would put a kink there.
    """
    is_positive = logits > 0
    low = torch.where(is_positive, -logits, logits)
    return low.exp().log1p() - low * torch.where(is_positive, 1 - target, target)
