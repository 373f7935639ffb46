"""Reading PTX, the assembly language that Triton compiles to."""

import re
from typing import NamedTuple

_STATEMENT = re.compile(r"(?:@(!?%?\w+)\s+)?(\S+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^]]*\]|[^,\s]+")
_LABEL = re.compile(r"[\s{}]*([$\w]+):(?!:)")


class Instruction(NamedTuple):
    guard: str | None  # The predicate under which it runs, perhaps after a "!".
    opcode: str  # With all its modifiers, as in "ld.global.v4.b32".
    operands: list[str]

    def __str__(self):
        return f"{self.opcode} {', '.join(self.operands)}"


class Kernel(NamedTuple):
    parameters: dict[str, int]  # The bits of each, by name.
    instructions: list[Instruction]
    labels: dict[str, int]


def parse(text):
    """Read a module with one entry point."""
    text = re.sub(r"//.*|^\s*\.(loc|file|pragma)\s.*", "", text, flags=re.MULTILINE)
    header, _, body = text.partition(".entry")[2].partition("{")
    declared = re.findall(r"\.param \.[a-z](\d+)\b.*?(\w+_param_\d+)", header)
    kernel = Kernel({name: int(bits) for bits, name in declared}, [], {})
    for statement in body.partition(".section")[0].split(";"):
        while label := _LABEL.match(statement):
            kernel.labels[label[1]], statement = len(kernel.instructions), statement[label.end() :]
        # Braces before a statement only open and close scopes, and a dot starts a declaration.
        statement = statement.lstrip("{} \t\n").rstrip()
        if statement and not statement.startswith("."):
            guard, opcode, operands = _STATEMENT.fullmatch(statement).groups()
            kernel.instructions.append(Instruction(guard, opcode, _OPERAND.findall(operands)))
    return kernel


def members(operand):
    """Return the registers of a vector such as "{%r1, %r2}", or the one register."""
    return [member.strip() for member in operand.strip("{}").split(",")]
