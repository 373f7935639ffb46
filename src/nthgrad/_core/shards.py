"""Running an operator on the local parts of DTensors.

A string labels the leading axes of each tensor, as in `einsum`. The operator may be split along
any letter, and "." marks an axis that it needs whole. Along each axis of the mesh, one letter is
split: tensors that have it are sharded, inputs that lack it are replicated, and results that
lack it are partial sums.

Taking the local part and assembling parts are each other's adjoints, so no order runs out.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nthgrad._core.calls import Call, Form, Operands, Run, Sizes
from nthgrad._core.memory import dense_strides, is_channels_last
from nthgrad._core.operands import Declaration

Labelled = Mapping[str, tuple[Tensor, str]]


def is_distributed(*tensors: object) -> bool:
    """Whether any is a DTensor. Importing that class to ask would take a second."""
    for tensor in tensors:  # noqa: SIM110, a generator would slow down small calls
        if hasattr(tensor, "device_mesh"):
            return True
    return False


def replicated_like(tensor: Tensor, like: Any) -> Tensor:
    """Return a tensor that every process holds, as a DTensor if `like` is one."""
    if is_distributed(tensor) or not is_distributed(like):
        return tensor
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(tensor, like.device_mesh)


def on_shards(
    function: str, run: Callable[..., Sequence[Tensor]], inputs: Labelled, results: Sequence[str]
) -> list[Tensor]:
    """Call `run` on the local parts of checked `inputs`, and assemble its `results`.

    The first input's sharding wins, and so does its memory format. Inputs without labels may be
    plain tensors if they need no gradient.
    """
    mesh = _common_mesh(function, inputs)
    letters = [_split_letter(inputs, axis) for axis in range(mesh.ndim)]
    lengths = {
        letter: length
        for tensor, labels in inputs.values()
        for letter, length in zip(labels, tensor.shape, strict=False)
        if letter in letters
    }
    parts = [
        _Local.apply(tensor, _Split(mesh, letters, labels, tensor.shape, _channels_last(tensor)))  # type: ignore[no-untyped-call]
        if is_distributed(tensor)
        else tensor
        for tensor, labels in inputs.values()
    ]
    sources = [tensor for tensor, _ in inputs.values()]
    outputs = []
    for part, labels in zip(run(*parts), results, strict=True):
        shape = [*map(lengths.get, labels, part.shape), *part.shape[len(labels) :]]
        channels_last = part.ndim == sources[0].ndim and _channels_last(sources[0])
        split = _Split(mesh, letters, labels, shape, channels_last)
        outputs.append(_Whole.apply(part, split, sources))  # type: ignore[no-untyped-call]
    return outputs


def call_on_shards(
    function: str,
    declared: Declaration,
    run: Run[Form, Sizes],
    call: Call[Form, Sizes],
    operands: Operands,
    public: Mapping[str, str],
) -> list[Tensor]:
    """Do as `on_shards` does, with the labels that a family's declaration implies.

    `public` gives the operands' names in `function`, and the order in which their shardings win.
    """
    letters: dict[object, str] = {}

    def axes(name: str) -> list[tuple[Any, int]]:
        pairs = zip(declared[name].axes, declared.lengths(name, call.sizes), strict=True)
        return [(size, part) for size, lengths in pairs for part in range(len(lengths))]

    def labels(name: str) -> str:
        return "".join(
            letters.setdefault(axis, chr(97 + len(letters))) if axis[0] in declared.splits else "."
            for axis in axes(name)
        ).rstrip(".")

    def locally(*parts: Tensor) -> Sequence[Tensor]:
        given = dict(zip(names, parts, strict=True))
        found = {
            a: n for name in names for a, n in zip(axes(name), given[name].shape, strict=False)
        }
        sizes: Any = call.sizes
        for size in declared.splits:
            lengths = tuple(length for axis, length in found.items() if axis[0] == size)
            is_one = not isinstance(getattr(sizes, size), tuple)
            sizes = sizes._replace(**{size: lengths[0] if is_one else lengths})
        return run(call._replace(sizes=sizes), {name: given[name] for name in operands})

    names = [name for name in public if name in operands]
    inputs = {public[name]: (operands[name], labels(name)) for name in names}
    return on_shards(function, locally, inputs, [*map(labels, call.wanted)])


def _common_mesh(function: str, inputs: Labelled) -> Any:
    meshes = {name: getattr(tensor, "device_mesh", None) for name, (tensor, _) in inputs.items()}
    owner, mesh = next((name, mesh) for name, mesh in meshes.items() if mesh is not None)
    for name, (tensor, labels) in inputs.items():
        if meshes[name] is None and (labels or tensor.requires_grad):
            raise TypeError(
                f"{function}: {name} must be a DTensor, as {owner} is, got a plain tensor. "
                "Wrap it with DTensor.from_local or distribute_tensor."
            )
        if meshes[name] is not None and meshes[name] != mesh:
            raise ValueError(
                f"{function}: {name} must be on the mesh of {owner}, {mesh}, got {meshes[name]}."
            )
    return mesh


def _split_letter(inputs: Mapping[str, tuple[Any, str]], mesh_axis: int) -> str | None:
    from torch.distributed.tensor import Shard

    for tensor, labels in inputs.values():
        placement = tensor.placements[mesh_axis] if is_distributed(tensor) else None
        if type(placement) is Shard and labels[placement.dim : placement.dim + 1].isalpha():
            return labels[placement.dim]
    return None


def _channels_last(tensor: Tensor) -> bool:
    return tensor.ndim > 2 and is_channels_last(tensor)


@dataclass
class _Split:
    """How one tensor, and its cotangent, lie on the mesh."""

    mesh: Any
    letters: Sequence[str | None]  # What is split along each axis of the mesh.
    labels: str
    shape: Sequence[int]
    channels_last: bool

    def placements(self, *, summed: bool) -> list[Any]:
        from torch.distributed.tensor import Partial, Replicate, Shard

        unlabelled = Partial() if summed else Replicate()
        shards = {letter: Shard(axis) for axis, letter in enumerate(self.labels)}
        return [
            shards.get(letter, unlabelled) if letter else Replicate() for letter in self.letters
        ]


class _Local(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Any, split: _Split) -> Tensor:
        ctx.split = split
        ctx.set_materialize_grads(False)
        part: Tensor = whole.redistribute(split.mesh, split.placements(summed=False)).to_local()
        return part.detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, None]:
        return None if cotangent is None else _Whole.apply(cotangent, ctx.split, []), None  # type: ignore[no-untyped-call]


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, split: _Split, sources: list[Tensor]) -> Tensor:
        from torch.distributed.tensor import DTensor

        ctx.save_for_backward(*sources)
        ctx.split = split
        ctx.set_materialize_grads(False)
        # All processes must declare the same strides, which an empty part would not reveal.
        axes = list(range(part.ndim))
        nesting = [0, *axes[2:], 1] if split.channels_last else axes
        part = part.permute(nesting).contiguous().permute([nesting.index(axis) for axis in axes])
        return DTensor.from_local(
            part.detach(),
            split.mesh,
            split.placements(summed=True),
            shape=torch.Size(split.shape),
            stride=dense_strides(split.shape, nesting),
        )

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, None, None]:
        _ = ctx.saved_tensors  # Raises if one changed in place, which its local part does not show.
        return None if cotangent is None else _Local.apply(cotangent, ctx.split), None, None  # type: ignore[no-untyped-call]
