"""Recording one call of a user's function.

The function gets *proxies*: tensors with a shape and a dtype, but no values. So nothing that reads
a value, from `item` and `if` to NumPy and a C++ extension, can pass unnoticed. Operations on other
tensors alone run as usual, and what they hand to a proxy is an *input* of the kernel, as Python's
numbers are. A call that repeats an earlier one finds each step, with its proxies, in a dictionary.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._catalogue.foreign import choices
from nthgrad._compiled import operators, tape
from nthgrad._compiled.tape import GIVEN, INPUT, NUMBER, RETURN, Layout, Player, TapeStep
from nthgrad._core.private import internals, proxies, transforms
from nthgrad._core.private.census import Interceptor
from nthgrad._core.private.eager import uncompiled
from nthgrad._graphs.scalars import Refusal, require_small
from nthgrad._implicit.operations import exports_values
from nthgrad._implicit.watch import name_of, written_by

_MOST_STEPS = 1000  # Of one call.
_MOST_KEPT = 20_000  # Steps in a thread's tree. Beyond that it starts anew, and frees its kernels.
_MOST_INDICES = 1024
_DESCRIPTIONS = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "layout"),
    *("dtype", "element_size", "result_type", "is_complex", "is_floating_point"),
    *("device", "is_cpu", "is_cuda", "is_mps", "is_meta", "is_sparse", "is_nested"),
}
_INDEXING = {"getitem", "setitem", "index_select", "gather", "take", "scatter", "scatter_add"}
_INDEXING |= {"index_add", "index_copy", "index_fill", "index_put"}
_BINARY = "add", "sub", "mul", "truediv", "mod", "floordiv"
# These take a tensor wherever they take a number.
_TAKE_NUMBERS = {
    *(start + name for name in _BINARY for start in ("", "r", "i")),
    *("div", "divide", "true_divide", "multiply", "subtract", "floor_divide", "remainder", "fmod"),
    *("lt", "le", "gt", "ge", "eq", "ne", "where", "masked_fill", "fill", "rpow"),
    *("clamp", "clip", "clamp_min", "clamp_max"),
}
_POWERS = {"pow", "ipow"}
_RANDOM = "rand", "normal", "uniform", "bernoulli", "multinomial", "poisson", "dropout", "gumbel"
_PLAIN = {type(None), bool, int, float, str, type(...), torch.dtype, torch.device}
_PLAIN |= {torch.layout, torch.memory_format}
_REFERENCES = 2  # To a proxy that nobody has kept: its step's, and that of the question itself.


class _Thread(threading.local):
    recorder: Recorder | None = None

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.root, self.count = TapeStep(None, (None, ())), 0


thread = _Thread()


def _active() -> Recorder:
    if thread.recorder is None:
        raise Refusal("it hands its tensors to another thread")
    return thread.recorder


class Proxy(Tensor):
    place: int  # Among the results of its call.

    __hash__ = Tensor.__hash__

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _active().__torch_function__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        _active().give_up(Refusal("it calls TorchScript, an extension or an autograd.Function"))
        return Kept.__torch_function__(func, types, args, kwargs)

    # The commonest operations skip PyTorch's search for overrides, which takes most of the time.
    def __getitem__(self, index: Any) -> Any:
        return _item(self, index) if type(index) is int else Tensor.__getitem__(self, index)


def _quickly(function: Callable[..., Any], takes_number: bool) -> Callable[..., Any]:
    def method(self: Proxy, *others: Any) -> Any:
        recorder = _active()
        try:
            codes = [recorder.code(other, takes_number) for other in others]
            return recorder.step((function, (), self.place, *codes))
        except Exception as reason:
            recorder.give_up(reason)
        return function(self, *others)

    return method


_item = _quickly(Tensor.__getitem__, False)
for _name in ("__neg__", *(f"__{start}{name}__" for name in _BINARY for start in ("", "r"))):
    setattr(Proxy, _name, _quickly(getattr(Tensor, "neg" if _name == "__neg__" else _name), True))


class Kept(Tensor):
    """What becomes of a proxy when recording has given up. It acts as its `value`."""

    value: Tensor | None = None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found, structure = transforms.flatten((args, kwargs or {}))
        plain = (each.value if isinstance(each, Kept) else each for each in found)
        args, kwargs = transforms.unflatten(plain, structure)
        return func(*args, **kwargs)

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]


class Recorder:
    """Records one call. Afterwards `last` is the step that ends its tape."""

    def __init__(self) -> None:
        if thread.count > _MOST_KEPT:
            thread.forget()
        self.last, self.steps = thread.root, list[TapeStep]()
        self.inputs, self.numbers = list[Tensor](), list[float]()
        self._codes: dict[int, Any] = {}
        self._versions: list[tuple[Tensor, int]] = []
        self._level = proxies.innermost_level()
        self.is_inside = False  # Whether an inner solver's function is running.
        self.refusal = ""  # Why it has given up.
        self._made: dict[int, Tensor] = {}  # Since then.
        # `no_grad` turns the first off, and an autograd.Function both.
        self._is_tracked: Callable[[], bool] = torch.is_grad_enabled
        if not self._is_tracked():
            is_forward = proxies.tangents_are_enabled()
            self._is_tracked = proxies.tangents_are_enabled if is_forward else lambda: True

    def record(
        self,
        function: Callable[..., Sequence[Any]],
        layouts: tuple[Layout, ...],
        example: Callable[[], Sequence[Tensor]],
    ) -> None:
        """`function` returns a sequence of tensors. `example` gives real arguments for it."""
        thread.recorder, self._example = self, example
        proxies.push_mode(self)
        try:
            with choices.current().again(), uncompiled():
                code = self.code(function(*self.given(layouts)))
            if not self.refusal:
                self.step((RETURN, (), code))
        except Exception as reason:  # If the fault is the function's, it comes again.
            self.give_up(reason)
        finally:
            proxies.pop_mode()
            thread.recorder = None
        if not self.refusal and any(map(_is_held, self.steps)):
            self.give_up(Refusal("it keeps its tensors, as for a log"))
        if any(internals.version(tensor) != version for tensor, version in self._versions):
            self.give_up(Refusal("it overwrites a tensor that it has read"))
        if self.refusal:
            raise Refusal(self.refusal)

    def given(self, layouts: tuple[Layout, ...]) -> Sequence[Tensor]:
        """Return the arguments of a function whose steps come next."""
        key = GIVEN, (), (Layout, layouts), (torch.dtype, torch.get_default_dtype())
        results: Sequence[Tensor] = self.step(key, layouts)
        return results

    def give_up(self, reason: BaseException) -> None:
        """Give the proxies values, so that the function can run to its end.

        Stopped midway, it might leave a hook in place or a module in another mode.
        """
        if not self.refusal:
            is_own = isinstance(reason, Refusal)
            self.refusal = str(reason) if is_own else f"it raises {type(reason).__name__}"
            thread.recorder = None
            with proxies.without_modes():
                self._fill_in(self._example())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if not self.refusal:
            try:
                return self._recorded(func, name, types, args, kwargs)
            except Exception as reason:
                self.give_up(reason)
        # This call is an extra one, so it must leave the tensors from outside as they were.
        written = [t for t in written_by(name, args, kwargs) if not isinstance(t, Kept)]
        if any(id(transforms.base_of(tensor)) not in self._made for tensor in written):
            return written[0]
        if isinstance(result := func(*args, **kwargs), Tensor) and all(
            result is not x for x in args
        ):
            self._made[id(result)] = result
        return result

    def _recorded(self, func: Any, name: str, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in _DESCRIPTIONS:
            with proxies.without_modes():
                return func(*args, **kwargs)
        if proxies.innermost_level() != self._level:
            raise Refusal("it calls a transform of torch.func")
        if Proxy in types or name.removeprefix("new_").removesuffix("_like") in tape.FACTORIES:
            return self.add(func, args, kwargs)
        if written_by(name, args, kwargs):
            raise Refusal(f"it calls {name} on a tensor from outside")
        if exports_values(name, args) and _loses_derivative(args):
            raise Refusal(f"it calls {name} on a tensor that has a derivative")
        if any(word in name for word in _RANDOM) and kwargs.get("training", True):
            raise Refusal(f"it calls {name}, which is random")
        if torch.is_grad_enabled():  # Autograd may save these, and NumPy then overwrite them.
            args = [_own(each) if type(each) is Tensor else each for each in args]
        return func(*args, **kwargs)

    def add(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, code = tape.name_of(function), self.code
        if name == "getitem" and type(args[1]) is Proxy:
            if args[1].dtype == torch.bool:
                raise Refusal("it indexes with a mask that depends on its arguments")
            if not args[1].ndim:  # PyTorch would read its value.
                return self.add(function, (args[0], args[1][None]), {})[0]
        if name in _INDEXING:
            last = len(args) - 1 if name == "setitem" else -1
            codes = [code(a, n == last, 0 < n != last) for n, a in enumerate(args)]
        elif name in _POWERS:  # Whole and half powers have quicker formulas.
            codes = [
                code(a, not n or (type(a) is float and a % 0.5 > 0)) for n, a in enumerate(args)
            ]
        else:
            takes_numbers = name in _TAKE_NUMBERS
            codes = [code(each, takes_numbers) for each in args]
        codes += [code(v, k in ("min", "max"), k == "index") for k, v in kwargs.items()]
        return self.step((function, (*kwargs,), *codes))

    def code(self, value: Any, takes_number: bool = False, is_index: bool = False) -> Any:
        kind = type(value)
        if kind is Proxy:
            return value.place
        if takes_number and (kind is int or isinstance(value, float)):
            self.numbers.append(value)
            return NUMBER, len(self.numbers) - 1, kind is int
        if kind in _PLAIN:
            return kind, value
        if isinstance(value, Tensor):
            return self._codes.get(id(value)) or self._input(value, is_index)
        if isinstance(value, (tuple, list)):
            form = list if kind is list else tuple
            return form, *[self.code(each, False, is_index) for each in value]
        if kind is slice:
            return tape.SLICE, *(
                self.code(n, False, True) for n in (value.start, value.stop, value.step)
            )
        raise Refusal(f"it gives PyTorch a {kind.__name__}")

    def step(self, key: tuple[Any, ...], layouts: Sequence[Layout] | None = None) -> Any:
        """Return the step's proxies. Without their `layouts`, a trial finds them."""
        if not self._is_tracked():
            raise Refusal("it uses no_grad or an autograd.Function")
        step = self.last = self.last.following.get(key) or self._new_step(key, layouts)
        self.steps.append(step)
        return step.results[0] if step.is_single else (*step.results,)

    def _input(self, tensor: Tensor, is_index: bool) -> Any:
        with proxies.without_modes():
            if not is_ordinary(tensor) or tensor.is_complex():
                raise Refusal("it uses a tensor that is not a dense, real one on the CPU")
            if is_index and not tensor.is_floating_point():
                if transforms.is_wrapped(tensor := transforms.without_gradient_wrappers(tensor)):
                    raise Refusal("it uses indices that differ between the entries of a vmap")
                require_small(tensor.numel(), _MOST_INDICES)
                with proxies.Isolated():
                    return tape.TENSOR, tensor.shape, tensor.dtype, (*tensor.flatten().tolist(),)
            code = self._codes[id(tensor)] = INPUT, len(self.inputs), tensor.shape, tensor.dtype
            # NumPy may overwrite its memory before a derivative is taken, and autograd not notice.
            self.inputs.append(_own(tensor))
            self._versions.append((tensor, internals.version(tensor)))
        return code

    def _new_step(self, key: tuple[Any, ...], layouts: Sequence[Layout] | None) -> TapeStep:
        require_small(len(self.steps), _MOST_STEPS)
        step = TapeStep(self.last, key)
        with proxies.Isolated():
            if layouts is None and step.function != RETURN:
                found = self._trial(step)
                step.is_single = isinstance(found, Tensor)
                layouts = [(t.shape, t.dtype) for t in ([found] if step.is_single else found or ())]
        step.layouts = [*(layouts or ())]
        step.end += len(step.layouts)
        _renew(step)
        self.last.following[key] = step
        thread.count += 1
        return step

    def _trial(self, step: TapeStep) -> Any:
        """Call it on ones, or zeros for indices, to learn its shapes and what it is made of."""
        name, layouts = name_of(step.function), [each for s in self.steps for each in s.layouts]

        def leaf(code: Any) -> Any:
            if type(code) is int or code[0] == INPUT:
                shape, dtype = layouts[code] if type(code) is int else code[2:]
                given.append(torch.full(shape, dtype != torch.int64, dtype=dtype, device="cpu"))
                return given[-1]
            return code[1] if code[0] is int else self.numbers[code[1]]

        given: list[Tensor] = []
        args, kwargs = step.arguments(lambda code: tape.decoded(code, leaf))
        if not operators.is_pytorchs(step.function, name, args) or kwargs.get("requires_grad"):
            raise Refusal(f"it calls {name}")
        if written_by(name, args, kwargs) and type(step.codes[0]) is not int:
            raise Refusal(f"it calls {name} on a tensor from outside")
        shapes = [tensor.shape for tensor in given]
        with Interceptor(operators.checked):
            result = step.function(*args, **kwargs)
        found = [result] if isinstance(result, Tensor) else result
        if result is None and name == "__setitem__":
            found = []
        is_plain = type(found) in (tuple, list) and all(
            type(t) is Tensor and t.is_cpu for t in found
        )
        if not is_plain or shapes != [tensor.shape for tensor in given]:
            raise Refusal(f"it calls {name}")
        return result

    def _fill_in(self, arguments: Sequence[Tensor]) -> None:
        player = Player([tensor.clone() for tensor in self.inputs], self.numbers, {}, [])
        for step in self.steps:
            if step is self.steps[0]:
                values = player.keep(step, [each.clone() for each in arguments])
            elif callable(step.function):
                try:
                    values = player.call(step)
                except (RuntimeError, IndexError):  # The solve itself will say what is wrong.
                    values = _blank(player, step)
            else:
                values = _blank(player, step)
            for proxy, value in zip(step.results, values, strict=True):
                proxy.__class__ = Kept
                proxy.value = value
            _renew(step)


def _blank(player: Player, step: TapeStep) -> list[Tensor]:
    values = [torch.ones(shape, dtype=dtype, device="cpu") for shape, dtype in step.layouts]
    player.values.extend(values)
    return values


def _renew(step: TapeStep) -> None:
    with proxies.Isolated():
        step.results = [proxies.hollow(Proxy, *layout) for layout in step.layouts]
    for place, proxy in enumerate(step.results, step.end - len(step.layouts)):
        proxy.place = place


def _own(tensor: Tensor) -> Tensor:
    return tensor.clone() if proxies.is_lent(tensor) else tensor


def _loses_derivative(args: Any) -> bool:
    tensors = (each for each in transforms.flatten(args)[0] if isinstance(each, Tensor))
    with proxies.without_modes():
        return transforms.derivatives_are_possible() and any(
            map(transforms.carries_derivative, tensors)
        )


def _is_held(step: TapeStep) -> bool:
    return sum(map(sys.getrefcount, step.results)) > _REFERENCES * len(step.results)


def is_ordinary(tensor: object) -> bool:
    """Whether it is a dense tensor on the CPU, of no class that changes what operations mean."""
    if type(tensor) is not Tensor and type(tensor) is not torch.nn.Parameter:
        return False
    return tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested
