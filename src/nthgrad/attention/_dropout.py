"""Finding out which weights a fused kernel has dropped. No kernel returns its mask.

The mask depends only on the random state and the shapes. So the kernel runs again from that state,
with zeros for the queries and keys. All weights of a row are then equal, and with the values
1, 2, 4 and 8 for four keys, a channel of the output spells out which of those were kept.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from nthgrad._core.private import dispatcher, layers, transforms
from nthgrad._core.randomness import RandomState
from nthgrad.attention._call import AttentionCall, in_tiles
from nthgrad.attention._tiles import COLUMNS_PER_BYTE

Kernel = Callable[[AttentionCall], Tensor]


class Draw:
    """The mask of a kernel's coming call."""

    def __init__(self, kernel: Kernel, call: AttentionCall) -> None:
        self._kernel, self._state = kernel, RandomState(call.tensors)
        # PyTorch's choice of a kernel depends on these.
        self._needs_gradient = [t.requires_grad and torch.is_grad_enabled() for t in call.tensors]

    def in_tiles(self, call: AttentionCall, output: Tensor) -> Tensor:
        """Compute the kernel's `output` again, with the same mask."""
        with layers.outside(), layers.without_saving_hooks(), dispatcher.without_autocast():
            kept = self._read(call)
        result = in_tiles(call, kept)
        with layers.outside():
            ours, theirs = (transforms.first_entry(t).float() for t in (result, output))
            # Rounding shows in the last digits, and another mask in the first. TF32 is as float16.
            rounding = max(torch.finfo(output.dtype).eps, torch.finfo(torch.float16).eps)
            if (ours - theirs).norm() > rounding**0.5 * theirs.norm():
                raise NotImplementedError(
                    "nthgrad: this derivative of attention needs the dropout mask of PyTorch's "
                    "fused kernel, which did not repeat it. Call attention inside "
                    "`torch.nn.attention.sdpa_kernel(SDPBackend.MATH)`, where nthgrad draws its "
                    "own mask, and still stores no scores."
                )
        return result

    def _read(self, call: AttentionCall) -> Tensor:
        blanks = [torch.zeros_like(transforms.first_entry(tensor)) for tensor in call.tensors]
        if blanks[-1].dtype == torch.bool:
            blanks[-1].fill_(True)
        (keys, channels), device = call.value.shape[2:], call.value.device
        columns, rows = (torch.arange(n, device=device) for n in (keys, call.query.shape[2]))
        seen = (rows[:, None] + 1).clamp(max=keys) if call.is_causal else keys
        places, worth = columns[:, None] // COLUMNS_PER_BYTE, 1 << columns % COLUMNS_PER_BYTE
        parts = []
        for start in range(0, -(-keys // COLUMNS_PER_BYTE), channels):
            is_read = places == torch.arange(start, start + channels, device=device)
            blanks[2].copy_(is_read * worth[:, None])
            given = map(Tensor.requires_grad_, map(Tensor.detach, blanks), self._needs_gradient)
            with torch.enable_grad(), self._state.again():
                output = self._kernel(call.with_tensors(*given)).detach()
            parts.append((output.float() * seen * (1 - call.dropout)).round().to(torch.uint8))
        return torch.cat(parts, -1)
