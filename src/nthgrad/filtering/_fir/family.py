"""The derivative and batching rules of the FIR form."""

from collections.abc import Collection, Iterator

from nthgrad._core.family import Call, Family, Layout, Operands
from nthgrad.filtering._fir import cpu_plan, portable, standard, triton
from nthgrad.filtering._fir.form import Form, layout


class _Resampling(Family[Form]):
    name = "resample"
    form_type = Form

    def layouts(self, call: Call[Form], operands: Operands) -> list[Layout]:
        return [layout(call, name) for name in call.wanted]

    def along(
        self, operands: Operands, deltas: Operands
    ) -> Iterator[tuple[Operands, Collection[str]]]:
        return ((operands | {name: delta}, (name,)) for name, delta in deltas.items())


resample = _Resampling(
    {"cpu": cpu_plan.run, "triton": triton.run, "portable": portable.run}, standard.run
)
