"""Control flow, arguments and stack storage of a kernel under construction."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from nthgrad._jit.llvm.target import Target
from nthgrad._jit.llvm.values import Index, Operand, Pointer, Value
from nthgrad._jit.numbers import F64, I64, Element

REAL = "real "  # Marks the name of an argument that is a float64.


class Variable:
    """A value that loops and branches may change. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._like = initial
        self._slot = initial.builder.array(initial.element, initial.width)
        self._slot.store(initial)

    @property
    def value(self) -> Value:
        return self._slot.load(self._like.lanes)

    @value.setter
    def value(self, new: Operand) -> None:
        self._slot.store(self._like.like(new))


def _struct(values: Sequence[Value]) -> str:
    return "{" + ", ".join(value.type for value in values) + "}"


class Builder:
    """Writes `void kernel(i64 begin, i64 end, ptr arguments)`, which runs a range of tasks.

    Arguments are 64-bit integers and addresses, each declared by its first use.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.arguments: dict[str, Value] = {}
        self.float_flags = " contract"
        # For a kernel that LLVM only tidies: how many more calls of `function` to inline, and the
        # earlier ones whose results are at hand.
        self.inlines: float = 0
        self.calls: dict[str, str] | None = None
        self._numbers = itertools.count()
        self._declarations: dict[str, None] = {}
        self._functions: dict[str, tuple[str, Sequence[Value]]] = {}
        self._entry: list[str] = []
        self._body: list[str] = []

    def source(self) -> str:
        kernel = self._definition("void @kernel(i64 %begin, i64 %end, ptr %arguments)", "void")
        declarations = (f"declare {declaration}" for declaration in self._declarations)
        return "\n".join([kernel, *(text for text, _ in self._functions.values()), *declarations])

    def _definition(self, header: str, result: str) -> str:
        bits = self.target.vector_bits
        widths = f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
        lines = f"define {header} nounwind {widths} {{", *self._entry, *self._body
        return "\n".join([*lines, f"ret {result}\n}}"])

    def function(
        self, write: Callable[..., Sequence[Value]], *arguments: Value, is_rare: bool = False
    ) -> list[Value]:
        """Return `write(*arguments)`, which must depend on nothing else, and is written only once.

        LLVM merges calls with equal arguments, and then inlines those that are short and not rare.
        """
        name = f'@"{write.__name__} {" ".join(each.type for each in arguments)}"'
        if name not in self._functions:
            inner = Builder(self.target)
            inner._declarations, inner._functions = self._declarations, self._functions
            inner.inlines = math.inf if self.calls is not None else 0
            given = [Value(inner, a.element, a.lanes, f"%a{n}") for n, a in enumerate(arguments)]
            results, packed = write(*given), "poison"
            for n, result in enumerate(results):
                packed = inner.assign(f"insertvalue {_struct(results)} {packed}, {result}, {n}")
            hint = "cold noinline" if is_rare else "inlinehint"
            header = f"internal {_struct(results)} {name}({', '.join(map(str, given))}) {hint}"
            header += " memory(none) willreturn"
            text = inner._definition(header, f"{_struct(results)} {packed}")
            self._functions[name] = text, results
        _, results = self._functions[name]
        text = f"call {_struct(results)} {name}({', '.join(map(str, arguments))})"
        if (call := (calls := {} if self.calls is None else self.calls).get(text)) is None:
            call = calls[text] = self.assign(
                text + " alwaysinline" * (self.inlines > 0 and not is_rare)
            )
            self.inlines -= 1
        return [
            self.emit(result.element, result.lanes, f"extractvalue {_struct(results)} {call}, {n}")
            for n, result in enumerate(results)
        ]

    def append(self, line: str) -> None:
        self._body.append(line)

    def assign(self, instruction: str, *, at_entry: bool = False) -> str:
        ref = f"%v{next(self._numbers)}"
        (self._entry if at_entry else self._body).append(f"{ref} = {instruction}")
        return ref

    def emit(self, element: Element, lanes: int | None, instruction: str) -> Value:
        return Value(self, element, lanes, self.assign(instruction))

    def _call(self, callee: str, arguments: Sequence[Value]) -> str:
        self._declarations[f"{callee}({', '.join(argument.type for argument in arguments)})"] = None
        return f"call {callee}({', '.join(map(str, arguments))})"

    def call(self, name: str, element: Element, lanes: int | None, *arguments: Value) -> Value:
        return self.emit(element, lanes, self._call(f"{element.of(lanes)} @{name}", arguments))

    def call_void(self, name: str, *arguments: Value) -> None:
        self.append(self._call(f"void @{name}", arguments))

    def constant(self, number: float, element: Element, lanes: int | None = None) -> Value:
        if lanes is None:
            return Value(self, element, None, element.literal(number))
        return self.vector([number] * lanes, element)

    def vector(self, numbers: Sequence[float], element: Element) -> Value:
        lanes = ", ".join(f"{element.ir} {element.literal(number)}" for number in numbers)
        return Value(self, element, len(numbers), f"<{lanes}>")

    def index(self, number: Index) -> Value:
        return number if isinstance(number, Value) else self.constant(number, I64)

    def integer(self, name: str) -> Value:
        """Return the integer argument `name`."""
        if name not in self.arguments:
            slot = f"getelementptr i64, ptr %arguments, i64 {len(self.arguments)}"
            ref = self.assign(f"load i64, ptr {self.assign(slot, at_entry=True)}", at_entry=True)
            self.arguments[name] = Value(self, I64, None, ref)
        return self.arguments[name]

    def real(self, name: str) -> Value:
        """Return the float64 argument `name`."""
        return self.integer(REAL + name).view(F64)

    def arguments_from(self, word: Index) -> Pointer:
        return Pointer(self, I64, "%arguments") + word

    def appended(self, name: str, element: Element) -> Pointer:
        """Return the address of data that follow the arguments, as many words on as `name` says."""
        return Pointer(self, element, self.arguments_from(self.integer(name)).ref)

    def bounds(self) -> tuple[Value, Value]:
        """Return the kernel's `begin` and `end`."""
        return Value(self, I64, None, "%begin"), Value(self, I64, None, "%end")

    def call_kernel(self, address: Value, begin: Value, end: Value, arguments: Pointer) -> None:
        callee = Pointer.at(address, I64).ref
        self.append(f"call void {callee}({begin}, {end}, ptr {arguments.ref})")

    def pointer(self, name: str, element: Element) -> Pointer:
        """Return the address argument `name`."""
        ref = self.assign(f"inttoptr {self.integer(name)} to ptr", at_entry=True)
        return Pointer(self, element, ref)

    def array(self, element: Element, length: int) -> Pointer:
        """Reserve uninitialised storage on the stack."""
        ref = self.assign(f"alloca [{length} x {element.ir}], align 64", at_entry=True)
        return Pointer(self, element, ref)

    @contextmanager
    def exact(self) -> Iterator[None]:
        """Round every operation in this block on its own, as separate PyTorch operators do."""
        previous, self.float_flags = self.float_flags, ""
        yield
        self.float_flags = previous

    def _label(self) -> str:
        return f"block{next(self._numbers)}"

    def _jump(self, destination: str, following: str) -> None:
        self.append(f"br label %{destination}\n{following}:")

    def _branch(self, condition: Value, otherwise: str) -> None:
        taken = self._label()
        self.append(f"br {condition}, label %{taken}, label %{otherwise}\n{taken}:")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        after = self._label()
        self._branch(condition, after)
        yield
        self._jump(after, after)

    def either(self, condition: Value, then: Callable[[], Value] | None = None) -> Iterator[bool]:
        """Yield True inside the branch where `condition` holds, then False inside the other.

        `then` gives a second condition, which is only worked out where the first holds.
        """
        otherwise, after = self._label(), self._label()
        self._branch(condition, otherwise)
        if then:
            self._branch(then(), otherwise)
        yield True
        self._jump(after, otherwise)
        yield False
        self._jump(after, after)

    @contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
        counter = Variable(self.index(start))
        head, after = self._label(), self._label()
        self._jump(head, head)
        index = counter.value
        self._branch(index < stop, after)
        yield index
        counter.value = index + step
        self._jump(head, after)

    def each(self, count: int, *, unrolled: bool) -> Iterator[Index]:
        """Count from zero, by repeating the code or in a loop at run time."""
        if unrolled:
            yield from range(count)
        else:
            with self.loop(0, count) as index:
                yield index

    @contextmanager
    def tasks(self) -> Iterator[Value]:
        """Loop over the tasks that this thread was given."""
        with self.loop(*self.bounds()) as task:
            yield task

    def share(self, task: Value, count: Value) -> AbstractContextManager[Value]:
        """Loop over one task's share of `count` items. The argument "tasks" is their number."""
        tasks = self.integer("tasks")
        return self.loop(task * count // tasks, (task + 1) * count // tasks)
