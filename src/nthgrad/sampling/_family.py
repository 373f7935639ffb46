"""The derivative, batching and sharding rules of the sampling form."""

from collections.abc import Collection, Iterator, Sequence

from torch import Tensor

from nthgrad._core.family import Call, Family, Layout, Operands, with_batch_axis
from nthgrad._core.shards import is_distributed, on_shards
from nthgrad._core.shortcuts import Prepared
from nthgrad.sampling import _portable, _standard, _triton
from nthgrad.sampling._cpu import plan
from nthgrad.sampling._form import JET, Form, Sizes, is_positional, output_layouts, perturbed

_POSITION_NAMES = {"grid": "grid", "affine": "theta", "flow": "flow"}


class _Sampling(Family[Form]):
    name = "sample"
    form_type = Form

    def layouts(self, call: Call[Form], operands: Operands) -> list[Layout]:
        return output_layouts(call, operands)

    def along(
        self, operands: Operands, deltas: Operands
    ) -> Iterator[tuple[Operands, Collection[str]]]:
        # T is linear in the jet as a whole.
        if jet := {name: delta for name, delta in deltas.items() if name in JET}:
            yield {name: value for name, value in operands.items() if name not in JET} | jet, JET
        for name, delta in deltas.items():
            if name not in JET:
                yield perturbed(operands, name, delta)

    def batch(
        self, call: Call[Form], operands: Operands, batched: Collection[str], size: int
    ) -> list[tuple[Tensor, int]]:
        if call.form.source != "grid" or "field" in batched or "field" in call.wanted:
            return super().batch(call, operands, batched, size)

        # The entries share a field, so they become more points, and it is not copied.
        def first_point_axis(name: str) -> int:
            return 2 if name in JET else 1

        moved = {
            name: with_batch_axis(tensor, name in batched, size).movedim(0, first_point_axis(name))
            for name, tensor in operands.items()
            if name != "field"
        }
        sizes = Sizes.of(call)
        sizes = sizes._replace(points=(size, *sizes.points))
        outputs = self(call._replace(sizes=sizes.flat()), operands | moved)
        return list(zip(outputs, map(first_point_axis, call.wanted), strict=True))


sample = _Sampling(
    {"cpu": plan.run, "triton": _triton.run, "portable": _portable.run}, _standard.run
)


def prepared(function: str, call: Call[Form], operands: Operands) -> Prepared[Sequence[Tensor]]:
    """Return what runs the checked call of a public function. Its operands may be DTensors."""
    if is_distributed(*operands.values()):
        return _on_shards, (function, call, operands)
    return sample.bound(call, operands), (*operands.values(),)


def _on_shards(function: str, call: Call[Form], operands: Operands) -> Sequence[Tensor]:
    sizes, source = Sizes.of(call), call.form.source
    points = "ijk"[: len(sizes.points)] if source == "grid" else ""
    labels = {"field": "nc", "position": "n" + points} | dict.fromkeys(JET, "nc" + points)
    public = {"field": "input", "value": "values", "position": _POSITION_NAMES[source]}
    names = sorted(operands, key=is_positional)  # The data's sharding comes first.

    def run(*parts: Tensor) -> Sequence[Tensor]:
        data, position = parts[0], parts[-1]
        local = sizes._replace(batch=data.shape[0], channels=data.shape[1])
        local = local._replace(points=position.shape[1:-1]) if points else local
        given = {"position": position} | dict(zip(names, parts, strict=True))
        return sample(call._replace(sizes=local.flat()), given)

    inputs = {public[name]: (operands[name], labels[name]) for name in names}
    return on_shards(function, run, inputs, [labels[name] for name in call.wanted])
