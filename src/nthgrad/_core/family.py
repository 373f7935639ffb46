"""A family of kernels that is closed under differentiation, as a PyTorch operator.

A family is a scalar T of named operands, and a call returns T's gradients in some of them.
`operands.py` says how a family declares itself, `gradients.py` differentiates its calls, and
this file leads each call to a back end.
"""

import ast
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from nthgrad._core import backends, batching, moved, shortcuts
from nthgrad._core.arguments import check_usable
from nthgrad._core.calls import (
    Call,
    Form,
    Kernels,
    Operands,
    Planned,
    Run,
    Sizes,
    allocate,
    flattened,
)
from nthgrad._core.gradients import Gradients, Node, record
from nthgrad._core.operands import Declaration, Layout
from nthgrad._core.private import internals, layers, peeling
from nthgrad._core.shards import is_distributed

STANDARD = "standard"  # Not a back end to choose: a call in operators that ONNX has.
_FEW_ELEMENTS = 1 << 14
_LIBRARY = torch.library.Library("nthgrad", "DEF")
FAMILIES: dict[str, "Family[Any, Any]"] = {}  # By name.


class Family(Generic[Form, Sizes]):
    """An instance is the operator `torch.ops.nthgrad.<name>`.

    Exported programs hold the name, the fields of the form and the sizes, and the operands' names.
    If the sizes have nested tuples, their `read(form, lengths)` must rebuild them.
    """

    def __init__(
        self,
        name: str,
        form: type[Form],
        sizes: type[Sizes],
        declare: Callable[[Form], Declaration],
    ) -> None:
        self.name, self.declare = name, functools.lru_cache(maxsize=256)(declare)
        FAMILIES[name] = self
        self._form: Any = form
        self._sizes: Any = sizes
        self._backends: dict[str, Run[Form, Sizes]] = {}
        self._is_empty = functools.lru_cache(maxsize=512)(self._has_no_terms)
        _LIBRARY.define(f"{name}(Tensor[] operands, str header, SymInt[] sizes) -> Tensor[]")
        self._operator = getattr(torch.ops.nthgrad, name).default
        kernels: dict[str, Run[Form, Sizes]] = {
            "FuncTorchDynamicLayerFrontMode": self._transformed,
            "Batched": functools.partial(batching.run_under_older_vmap, self),
            "Autograd": self._recorded,
            "CompositeExplicitAutograd": self._run,
        }
        for key, kernel in kernels.items():
            _LIBRARY.impl(name, self._unpacking(kernel), key)
        torch.library.register_fake(self._operator, self._unpacking(self.allocate), lib=_LIBRARY)

    def register(self, backend: str, run: Run[Form, Sizes]) -> None:
        """`run` returns the wanted gradients in their `layouts`, and never sees autograd.

        It gets only the operands that it needs, and no call whose sum is empty. A back end that
        is not registered falls back on "portable".
        """
        self._backends[backend] = run

    def layouts(
        self, call: Call[Form, Sizes], operands: Mapping[str, Tensor | Layout]
    ) -> list[Layout]:
        """Describe each wanted output."""
        declared = self.declare(call.form)
        unread = declared.unread((*operands,), call.wanted)
        given = {name: t.dtype for name, t in operands.items() if name not in unread}
        return [declared.layout(n, call.sizes, declared.dtype(n, given)) for n in call.wanted]

    def allocate(self, call: Call[Form, Sizes], operands: Operands) -> list[Tensor]:
        return allocate(self.layouts(call, operands), next(iter(operands.values())))

    def __call__(self, call: Call[Form, Sizes], operands: Operands) -> Sequence[Tensor]:
        # The dispatcher would reach the same places, at several times a small kernel's cost.
        if torch.compiler.is_dynamo_compiling():
            return self._dispatch(call, operands)
        if node := self._shortcut(call, operands):
            return node.run(*operands.values())
        if not internals.are_plain(operands.values()):
            if any(map(layers.has_ended, operands.values())):  # As in the pullback of a `vjp`.
                return self(call, {name: layers.alive(t) for name, t in operands.items()})
            if internals.needs_standard_operators():
                return self._lowered(call, operands)
            if peeling.is_possible() and not has_torch_function(tensors := (*operands.values(),)):
                return peeling.apply(Gradients, Node(self, call, (*operands,)), *tensors)  # type: ignore[no-any-return]
            return self._dispatch(call, operands)
        if internals.may_be_differentiated(operands.values()):
            return record(Node(self, call, (*operands,)), *operands.values())
        return self._run(call, operands)

    def bound(self, call: Call[Form, Sizes], operands: Operands) -> Kernels:
        """Return this call as a function of its operands, for `shortcuts.shortcut` to keep."""
        if node := self._shortcut(call, operands):
            return node.run
        return _by_place(self, call, (*operands,))

    def binding(self, call: Call[Form, Sizes], names: Sequence[str]) -> Kernels:
        """As `bound`, but from its first operands. Later ones must have the same layouts."""
        found: list[Kernels] = []

        def run(*tensors: Tensor) -> Sequence[Tensor]:
            if not found:
                found.append(self.bound(call, dict(zip(names, tensors, strict=True))))
            return found[0](*tensors)

        return run

    def unrecorded(self, call: Call[Form, Sizes], operands: Operands) -> Sequence[Tensor]:
        if (node := self._shortcut(call, operands)) and node.kernels:
            return node.kernels(*operands.values())
        if internals.are_plain(operands.values()):
            return self._run(call, operands)
        if is_distributed(*operands.values()):
            raise NotImplementedError(
                "nthgrad: this call cannot take a DTensor. Sampling, attention and filtering do, "
                "outside torch.func; elsewhere, pass its to_local() or full_tensor()."
            )
        with internals.below_autograd():
            return self._dispatch(call, operands)

    def _shortcut(self, call: Call[Form, Sizes], operands: Operands) -> Node | None:
        """Return the call with its kernels found, if its operands are plain."""
        if torch.compiler.is_compiling():
            return None
        names, tensors = (*operands,), (*operands.values(),)
        node: Node | None
        key, node = shortcuts.find((self, call, names), tensors)
        if key and not node and shortcuts.may_keep(tensors):
            shapes = [t.shape for t in tensors] + [o.shape for o in self.layouts(call, operands)]
            is_small = sum(map(math.prod, shapes)) <= _FEW_ELEMENTS
            node = Node(self, call, names, self._kernels(call, operands), is_small)
            shortcuts.keep(key, tensors, node)
        return node

    def _kernels(self, call: Call[Form, Sizes], operands: Operands) -> Kernels:
        run, read = self._choose(call, operands)
        if isinstance(run, Planned):  # It depends on nothing that `shortcuts` would not notice.
            kernels = run.plan(call, read)
        else:
            kernels = _by_place(run, call, (*read,))
        if len(read) == len(operands):
            return kernels
        places = [place for place, name in enumerate(operands) if name in read]
        return lambda *tensors: kernels(*map(tensors.__getitem__, places))

    def _choose(
        self, call: Call[Form, Sizes], operands: Operands
    ) -> tuple[Run[Form, Sizes], Operands]:
        """Return the back end's function for this call, and the operands to give it."""
        name = backends.resolve(call.backend, next(iter(operands.values())))
        unread = self.declare(call.form).unread((*operands,), call.wanted)
        read = {n: t for n, t in operands.items() if n not in unread} if unread else operands
        for operand, tensor in read.items():
            check_usable("nthgrad", operand, tensor)
        if self._is_empty(call, (*read,)):
            return self._zeros, read
        return self._backends.get(name) or self._backends[backends.PORTABLE], read

    def _has_no_terms(self, call: Call[Form, Sizes], names: tuple[str, ...]) -> bool:
        declared = self.declare(call.form)
        return 0 in flattened((*declared.lengths(n, call.sizes),) for n in names + call.wanted)

    def _zeros(self, call: Call[Form, Sizes], operands: Operands) -> Sequence[Tensor]:
        return [output.zero_() for output in self.allocate(call, operands)]

    def _run(self, call: Call[Form, Sizes], operands: Operands) -> Sequence[Tensor]:
        run, read = self._choose(call, operands)
        return run(call, read)

    def _dispatch(self, call: Call[Form, Sizes], operands: Operands) -> Sequence[Tensor]:
        header = str((tuple(call.form), tuple(operands), call.wanted, call.backend))
        lengths = list(flattened(call.sizes))
        outputs: list[Tensor] = self._operator(list(operands.values()), header, lengths)
        return outputs

    def unpacked(
        self, tensors: list[Tensor], header: str, lengths: list[int]
    ) -> tuple[Call[Form, Sizes], Operands]:
        """Read the operator's arguments."""
        options, names, wanted, backend = _parse(header)
        form, read = self._form(*options), getattr(self._sizes, "read", None)
        sizes = read(form, (*lengths,)) if read else self._sizes(*lengths)
        return Call(form, sizes, wanted, backend), dict(zip(names, tensors, strict=True))

    def _unpacking(self, kernel: Run[Form, Sizes]) -> Callable[..., list[Tensor]]:
        return lambda *arguments: list(kernel(*self.unpacked(*arguments)))

    def _lowered(self, call: Call[Form, Sizes], operands: Operands) -> Sequence[Tensor]:
        if STANDARD not in self._backends:
            raise NotImplementedError(
                f"nthgrad: the operator {self.name!r} has no form in ONNX or TorchScript. "
                "Use torch.export."
            )
        return self._backends[STANDARD](call, operands)

    def _transformed(self, call: Call[Form, Sizes], operands: Operands) -> Sequence[Tensor]:
        apply: Kernels = Gradients.apply
        return apply(Node(self, call, (*operands,)), *operands.values())

    def _recorded(self, call: Call[Form, Sizes], operands: Operands) -> Sequence[Tensor]:
        if internals.needs_standard_operators() and not internals.are_plain(operands.values()):
            # A graph that already holds this operator, whose later views rely on its strides.
            pairs = zip(self.allocate(call, operands), self._lowered(call, operands), strict=True)
            return [output.copy_(result) for output, result in pairs]
        if internals.may_be_differentiated(operands.values()):
            return record(Node(self, call, (*operands,)), *operands.values())
        return self.unrecorded(call, operands)


def _by_place(run: Run[Form, Sizes], call: Call[Form, Sizes], names: Sequence[str]) -> Kernels:
    return lambda *tensors: run(call, dict(zip(names, tensors, strict=True)))


@functools.lru_cache(maxsize=1024)
def _parse(header: str) -> tuple[Any, tuple[str, ...], tuple[str, ...], str]:
    options, names, wanted, backend = ast.literal_eval(header)
    return options, (*map(moved.operand, names),), (*map(moved.operand, wanted),), backend
