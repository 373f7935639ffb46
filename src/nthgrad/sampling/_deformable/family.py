"""The derivative and batching rules of the attention form."""

from collections.abc import Collection, Iterator

from torch import Tensor

from nthgrad._core.family import Call, Family, Layout, Operands, with_batch_axis
from nthgrad.sampling._deformable import cpu_plan, portable, standard, triton
from nthgrad.sampling._deformable.form import SHAPES, STARTS, Form, output_layouts
from nthgrad.sampling._form import perturbed

_SHARED = ("field", SHAPES, STARTS)


class _Attention(Family[Form]):
    name = "attend"
    form_type = Form

    def layouts(self, call: Call[Form], operands: Operands) -> list[Layout]:
        return output_layouts(call, operands)

    def along(
        self, operands: Operands, deltas: Operands
    ) -> Iterator[tuple[Operands, Collection[str]]]:
        return (perturbed(operands, name, delta) for name, delta in deltas.items())

    def batch(
        self, call: Call[Form], operands: Operands, batched: Collection[str], size: int
    ) -> list[tuple[Tensor, int]]:
        if any(name in _SHARED for name in (*batched, *call.wanted)):
            return super().batch(call, operands, batched, size)

        # The entries share a field, so they become more queries, and it is not copied.
        batch, queries, *others = call.sizes
        folded = dict(operands)
        for name in operands.keys() - _SHARED:
            tensor = with_batch_axis(operands[name], name in batched, size).transpose(0, 1)
            folded[name] = tensor.reshape(batch, size * queries, *tensor.shape[3:])
        outputs = self(call._replace(sizes=(batch, size * queries, *others)), folded)
        return [(output.view(batch, size, queries, *output.shape[2:]), 1) for output in outputs]


attend = _Attention(
    {"cpu": cpu_plan.run, "triton": triton.run, "portable": portable.run}, standard.run
)
