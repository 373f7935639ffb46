"""The derivative rule of the activation form."""

from collections.abc import Collection, Iterator

from nthgrad._core.family import Call, Family, Layout, Operands
from nthgrad.filtering._activation import cpu, portable, standard, triton
from nthgrad.filtering._activation.form import Form, directions, factor_of, output_layouts


class _Activation(Family[Form]):
    name = "activate"
    form_type = Form

    def layouts(self, call: Call[Form], operands: Operands) -> list[Layout]:
        return output_layouts(call, operands)

    def along(
        self, operands: Operands, deltas: Operands
    ) -> Iterator[tuple[Operands, Collection[str]]]:
        for factor in dict.fromkeys(map(factor_of, deltas)):
            parts = {name: delta for name, delta in deltas.items() if factor_of(name) == factor}
            if factor == "":
                number = len(directions(operands))
                yield operands | {f"{name}{number}": delta for name, delta in parts.items()}, ()
            else:  # T is linear in the factor as a whole.
                others = {name: t for name, t in operands.items() if factor_of(name) != factor}
                yield others | parts, (factor, f"input{factor}", f"bias{factor}")


activate = _Activation(
    {"cpu": cpu.run, "triton": triton.run, "portable": portable.run}, standard.run
)
