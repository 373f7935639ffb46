"""Several tensors, real or complex, as one real vector."""

import functools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


def widest_real(tensors: Iterable[Tensor]) -> torch.dtype:
    return functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors)).to_real()


class Packing:
    """Lays tensors shaped as `like` end to end, with a complex number as two real ones."""

    def __init__(
        self, like: Sequence[Tensor], dtype: torch.dtype, device: torch.device | None = None
    ) -> None:
        """With a `device`, the vector lies there, and the tensors may lie anywhere."""
        self.dtype = dtype
        is_spread = device is not None and any(tensor.device != device for tensor in like)
        self._device, self._devices = device, [t.device for t in like] if is_spread else []
        self._layouts = [(tensor.shape, tensor.dtype) for tensor in like]
        self.sizes = [tensor.numel() * (1 + tensor.is_complex()) for tensor in like]
        self.size = sum(self.sizes)
        self.epsilon = max(torch.finfo(kind).eps for kind in (dtype, *(t.dtype for t in like)))
        # An ODE packs at every stage, so the usual case costs no operation.
        self._is_identity = self._layouts == [((self.size,), dtype)] and not is_spread

    def pack(self, tensors: Sequence[Tensor], leading: Sequence[int] = ()) -> Tensor:
        """Return the vector, or one for each entry of the tensors' `leading` shape."""
        if self._is_identity and tensors[0].dtype == self.dtype:
            return tensors[0]
        parts = []
        for tensor, size, (_, dtype) in zip(tensors, self.sizes, self._layouts, strict=True):
            if dtype.is_complex:
                # Unlike `resolve_conj`, a copy resolves a lazily conjugated tangent too.
                whole = tensor.to(dtype).clone()
                # Not `view_as_real`, whose gradient cannot start at an odd place in the vector.
                tensor = torch.stack([whole.real, whole.imag], -1)
            elif tensor.is_complex():
                raise TypeError("nthgrad: the function is complex at some points, real at others.")
            parts.append(_cast(tensor.reshape(*leading, size), self.dtype))
        parts = [part.to(self._device) for part in parts] if self._devices else parts
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def unpack(self, vector: Tensor) -> list[Tensor]:
        """Undo `pack`, keeping any leading axes."""
        if self._is_identity:
            return [vector]
        parts = [vector] if len(self.sizes) == 1 else vector.split(self.sizes, -1)
        tensors = []
        for part, (shape, dtype) in zip(parts, self._layouts, strict=True):
            if dtype.is_complex:
                part = torch.complex(part[..., 0::2], part[..., 1::2])
            tensors.append(_cast(part.reshape((*vector.shape[:-1], *shape)), dtype))
        return [*map(Tensor.to, tensors, self._devices)] if self._devices else tensors


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)
