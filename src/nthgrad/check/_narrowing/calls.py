"""Recording one run of a model as a tree of calls: its modules, Functions and operators."""

import functools
import inspect
import linecache
import os
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nthgrad._core.private import inspection
from nthgrad.check._calling import tree
from nthgrad.check._calling.maps import Map
from nthgrad.check._calling.subject import Function, Subject, name_of
from nthgrad.check._reports.records import Kind

_PYTORCH = f"{Path(torch.__file__).parent}{os.sep}"
_CHECKER = f"{Path(__file__).parents[1]}{os.sep}"
_NTHGRAD = f"{Path(__file__).parents[2]}{os.sep}"
_PLUMBING = inspect.getfile(contextmanager), inspect.getfile(TorchFunctionMode)
_DETACHING = {"detach", "data"}


@dataclass(eq=False)
class PartCall:
    """One call, with the arguments that it got."""

    kind: Kind
    name: str
    function: Function
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    module: str  # The path of the module that it is, or that made the call.
    source: str
    code: str
    inner: list["PartCall"] = field(default_factory=list)

    @property
    def detaches(self) -> bool:
        return self.kind == "operator" and self.name in _DETACHING

    @property
    def is_foreign(self) -> bool:
        """Whether its derivative was written outside PyTorch."""
        return self.kind == "Function" or "::" in self.name

    def subject(self, parent: Subject) -> Subject:
        """Return this call alone, as a function of the tensors that carried derivatives."""
        given = [leaf for _, leaf in tree.leaves((self.arguments, self.keywords), "")]
        live = {id(t): t for t in given if isinstance(t, Tensor) and t.requires_grad}

        def alone(*inputs: Any) -> Any:
            tensors = dict(zip(live, inputs, strict=False))

            def renewed(leaf: Any) -> Any:
                is_fixed = isinstance(leaf, Tensor) and id(leaf) not in live
                return leaf.clone() if is_fixed else tensors.get(id(leaf), leaf)

            arguments, keywords = tree.mapped(renewed, (self.arguments, self.keywords))
            result = self.function(*arguments, **keywords)
            return arguments[0] if self.name == "__setitem__" else result

        alone.__name__ = self.name
        is_module = self.kind == "module"
        # A module has its own parameters back by now, in their own dtype and place.
        place = (parent.device, parent.dtype) if is_module else (None, None)
        inputs = (*live.values(), *[self.function] * is_module)
        return Subject("derivatives", alone, inputs, parent.seed, *place)


def record(subject: Subject, map: Map) -> list[PartCall]:
    """Return the outermost calls that `subject` makes at its point."""
    kinds = inspection.custom_functions(map.call(map.leaves(map.point), False))
    leaves, recorder = map.leaves(map.point), _Recorder(subject)
    with ExitStack() as stack:
        for kind in kinds:
            stack.enter_context(_wrapped(kind, "forward", recorder.forward_of(kind)))
        stack.enter_context(_wrapped(nn.Module, "__call__", recorder.module))
        subject.around = lambda: recorder
        try:
            map.call(leaves, False)
        finally:
            subject.around = None
    return recorder.outermost


class Attaching(TorchFunctionMode):
    """Within this block, the line that made `call` does not detach."""

    def __init__(self, call: PartCall) -> None:
        super().__init__()
        self._source = call.source

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _name(func) in _DETACHING and _line_of_call()[0] == self._source:
            return args[0]
        return func(*args, **(kwargs or {}))


class _Recorder(TorchFunctionMode):
    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self.outermost: list[PartCall] = []
        self._open: list[PartCall] = []
        self._thread, self._is_on = threading.get_ident(), False
        self._paths = {
            id(module): path
            for prefix, root in subject.modules
            for path, module in root.named_modules(prefix=prefix.removesuffix("."))
        }

    def __enter__(self) -> "_Recorder":
        self._is_on = True
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        self._is_on = False
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (self._listens and torch.is_grad_enabled()):
            return func(*args, **kwargs)
        with self._entered("operator", _name(func), func, args, kwargs) as siblings:
            result = func(*args, **kwargs)
            results = tree.leaves(args[0] if _name(func) == "__setitem__" else result, "")
            if siblings and not any(isinstance(leaf, Tensor) for _, leaf in results):
                siblings.pop()  # It only asked for a size or the like.
        return result

    def module(self, original: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not (self._listens and torch.is_grad_enabled()):
            return original(module, *args, **kwargs)
        if id(module) not in self._paths:  # The function closes over it.
            named = module.named_modules(prefix=type(module).__name__)
            self._paths = {id(each): path for path, each in named} | self._paths
        with self._entered("module", type(module).__name__, module, args, kwargs):
            return original(module, *args, **kwargs)

    def forward_of(self, kind: Any) -> Function:
        has_context = kind.setup_context is torch.autograd.Function.setup_context

        def forward(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            if not self._listens:
                return original(*args, **kwargs)
            with self._entered("Function", kind.__name__, kind.apply, args[has_context:], kwargs):
                return original(*args, **kwargs)

        return forward

    @property
    def _listens(self) -> bool:
        is_inside = bool(self._open) and self._open[-1].kind != "module"
        return self._is_on and not is_inside and threading.get_ident() == self._thread

    @contextmanager
    def _entered(
        self, kind: Kind, name: str, function: Function, arguments: Any, keywords: Any
    ) -> Iterator[list[PartCall]]:
        """Yields the list that the call has joined, or an empty one if it carries no derivative."""
        siblings = self._open[-1].inner if self._open else self.outermost
        path = self._paths.get(id(function), self._open[-1].module if self._open else "")
        copies: dict[int, Tensor] = {}

        def kept(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            if id(leaf) not in copies:
                is_constant = leaf.is_leaf and leaf.requires_grad  # Autograd forbids writes to it.
                copy = leaf.detach() if is_constant else leaf.detach().clone()
                copies[id(leaf)] = copy.requires_grad_(leaf.requires_grad)
            return copies[id(leaf)]

        self._is_on = False
        source = _line_of_forward(function) if isinstance(function, nn.Module) else _line_of_call()
        arguments, keywords = tree.mapped(kept, (arguments, keywords))
        call = PartCall(kind, name, function, arguments, keywords, path, *source)
        is_live = kind == "module" or any(copy.requires_grad for copy in copies.values())
        self._is_on = True
        siblings += [call] * is_live
        self._open.append(call)
        try:
            yield siblings if is_live else []
        finally:
            self._open.pop()


@contextmanager
def _wrapped(owner: type, name: str, handle: Function) -> Iterator[None]:
    """Within this block, `handle(original, *args, **kwargs)` stands in for a class's function."""
    original, own = getattr(owner, name), vars(owner).get(name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return handle(original, *args, **kwargs)

    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(wrapper) if is_static else wrapper)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


def _name(operator: Callable[..., Any]) -> str:
    if name_of(operator) == "__get__":  # A tensor's attribute.
        return name_of(getattr(operator, "__self__", operator))
    return inspection.custom_operator_name(operator) or name_of(operator)


def _line_of_call() -> tuple[str, str]:
    """Return the innermost line of the caller's code, or a library's if the model has no other."""
    lines = []
    for frame, number in traceback.walk_stack(inspect.currentframe()):
        if (file := frame.f_code.co_filename) == Subject.call.__code__.co_filename:
            break
        if not file.startswith((_CHECKER, *_PLUMBING)):
            lines.append((file, number))
    own = (line for line in lines if not line[0].startswith((_PYTORCH, _NTHGRAD)))
    return _line(*next(own, lines[0])) if lines else ("", "")


def _line_of_forward(module: nn.Module) -> tuple[str, str]:
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    return _line(code.co_filename, code.co_firstlineno) if code else ("", "")


def _line(file: str, number: int) -> tuple[str, str]:
    return f"{file}:{number}", linecache.getline(file, number).strip()
