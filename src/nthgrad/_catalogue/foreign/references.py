"""A kernel with a *reference*: the same function in plain PyTorch, which has every derivative."""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nthgrad._catalogue.foreign import choices, definition, enclosed, flat, tape
from nthgrad._catalogue.foreign.enclosed import Gradients
from nthgrad._catalogue.foreign.flat import Flat
from nthgrad._catalogue.foreign.recorder import Recorder
from nthgrad._catalogue.foreign.setting import Setting
from nthgrad._core.arguments import check_callable
from nthgrad._core.private import dispatcher, layers, nodes, observing, transforms
from nthgrad._core.randomness import RandomState


class _Writes(NamedTuple):
    places: list[int]  # Of the tensors that a kernel overwrites.
    returned: dict[int, int]  # For each result that is one of those, that tensor's place.


class Reference:
    """Called with a kernel and its arguments, it returns the kernel's results.

    The kernel gives the values and a plain backward pass, and `plain` every other derivative.
    """

    def __init__(self, name: str, plain: Callable[..., Any]) -> None:
        self._name, self._plain = name, plain
        self._compared: dict[Hashable, _Writes] = {}  # By the kind of call.

    def __call__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        tensors = flat.tensors_of((args, kwargs))
        is_batched = any(map(layers.is_batched, tensors))
        is_moving = transforms.derivatives_are_possible() and any(map(layers.moves, tensors))
        if not (is_moving or (tensors and transforms.active())):
            return function(*args, **kwargs)
        if dispatcher.is_symbolic(tensors[0]):
            is_plain = not (transforms.active() or transforms.tangents_flow())
            return (function if is_plain else self._plain)(*args, **kwargs)
        kernel = Flat(functools.partial(_as_it_is, function), args, kwargs)
        plain = Flat(functools.partial(_repaired, self._plain), args, kwargs)
        writes = self._compare_once(kernel, plain, tensors, _kind(args, kwargs))
        spared = _Sparing(kernel, writes.places)
        given = [t.clone() if n in writes.places else t for n, t in enumerate(tensors)]
        if is_batched:  # A kernel takes no batch.
            results = [*plain(*given)]
        elif transforms.active() or any(map(layers.has_tangent, tensors)):
            results = _with_values_of(spared, plain, given)
        else:
            recorded = functools.partial(self._gradients, plain, Setting(tensors))
            results = [*enclosed.call(self._name, spared, recorded, given)]
        for place, source in writes.returned.items():
            results[place] = tensors[source].copy_(results[place])
        for place in {*writes.places} - {*writes.returned.values()}:
            if not layers.moves(tensors[place]):  # A buffer. The others were only scratch memory.
                _overwrite(tensors[place], given[place] if is_batched else spared.written[place])
        return (plain if is_batched else kernel).results.filled(results)

    def _gradients(
        self,
        plain: Flat,
        setting: Setting,
        kept: Sequence[nodes.Kept],
        cotangents: Gradients,
        _: Any,
    ) -> Gradients:
        if any(each.has_changed() for each in kept):
            raise RuntimeError(
                f"nthgrad: an input of {self._name} was overwritten after the call, and its "
                "reference needs it for this derivative. Give the kernel a clone of that input."
            )
        is_recording = torch.is_grad_enabled()
        with torch.enable_grad(), setting.again():
            inputs = [each.get().clone() for each in kept]
            outputs = plain(*(tensor.clone() for tensor in inputs))
        seeds = [
            c if c is None else c.to(y.dtype) for c, y in zip(cotangents, outputs, strict=True)
        ]
        return definition.gradients(outputs, inputs, seeds, is_recording)

    def _compare_once(
        self, kernel: Flat, plain: Flat, tensors: Sequence[Tensor], kind: Hashable
    ) -> _Writes:
        moving = [*map(layers.moves, tensors)]
        if (key := (kind, *moving)) in self._compared:
            return self._compared[key]
        # A checkpoint must save the same tensors in both its runs, and only one of them compares.
        with layers.outside(), layers.without_saving_hooks(), observing.without_function_modes():
            values = [layers.innermost_values(tensor).detach() for tensor in tensors]
            got, writes = _trial(self._name, kernel, values, moving)
            expected, _ = _trial(self._name, plain, values, moving)
            precision = tape.precision_of([*values, *got.values()])
            for what in sorted({**got, **expected}):
                self._require_same(what, got.get(what), expected.get(what), precision)
            if any(tensor.any() for what, tensor in got.items() if "result" in what):
                self._compared[key] = writes  # Zeros would have shown little.
        return writes

    def _require_same(
        self, what: str, got: Tensor | None, expected: Tensor | None, precision: float
    ) -> None:
        if got is None or expected is None:
            fault = f"only one of them has {what}"
        elif got.shape != expected.shape:
            fault = f"{what} has shape {(*got.shape,)} in one and {(*expected.shape,)} in the other"
        elif tape.agree(got, expected, precision):
            return
        else:
            gap, size = ((got + 0.0 - (expected + 0.0)).abs().max(), (got + 0.0).abs().max())
            fault = f"{what} differs by {gap:.3g}, where the kernel's reaches {size:.3g}"
        raise ValueError(
            f"nthgrad: {self._name} and its reference disagree: {fault}. Correct one of them. "
            "nthgrad.check.kernel(kernel, reference, ...) shows where they differ."
        )


def _as_it_is(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with choices.suspended():
        return function(*args, **kwargs)


def _repaired(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with choices.current().again():
        return function(*args, **kwargs)


def _kind(args: Any, kwargs: Any) -> Hashable:
    """Dtypes, devices and options may each pick another kernel. Numbers and sizes are too many."""

    def describe(leaf: object) -> object:
        if isinstance(leaf, Tensor):
            return leaf.dtype, leaf.device.type, torch.is_autocast_enabled(leaf.device.type)
        return leaf if isinstance(leaf, bool | str | None) else type(leaf)

    return (*kwargs, *map(describe, transforms.flatten((args, kwargs))[0]))


def _trial(
    name: str, function: Flat, values: Sequence[Tensor], moving: Sequence[bool]
) -> tuple[dict[str, Tensor], _Writes]:
    """Return the results and the gradients, by the words for them."""
    with torch.enable_grad(), RandomState(values).again():
        pairs = zip(values, moving, strict=True)
        leaves = [nodes.new_start(tensor.detach().requires_grad_(moves)) for tensor, moves in pairs]
        given = [leaf.clone() for leaf in leaves]
        outputs = function(*given)
        enclosed.require_no_captures(name, outputs)
        found = {f"result {place}": t.detach().clone() for place, t in enumerate(outputs)}
        versions = enumerate(zip(given, values, strict=True))
        changed = [
            n for n, (t, old) in versions if observing.version(t) or not tape.agree(t, old, 0)
        ]
        returned = {k: n for k, output in enumerate(outputs) for n in changed if output is given[n]}
        generator = torch.Generator().manual_seed(0)
        seeds = [torch.randn(t.shape, generator=generator, device="cpu").to(t) for t in outputs]
        gradients = definition.gradients(outputs, leaves, seeds, create_graph=False)
    for place, (leaf, gradient) in enumerate(zip(leaves, gradients, strict=True)):
        if leaf.requires_grad:
            name = f"the gradient in tensor {place}"
            found[name] = torch.zeros_like(leaf) if gradient is None else gradient
    return found, _Writes(changed, returned)


class _Sparing:
    """Gives a kernel copies of the inputs that it overwrites, since the reference needs them."""

    def __init__(self, kernel: Flat, places: Sequence[int]) -> None:
        self._kernel, self._places = kernel, places
        self.written: dict[int, Tensor] = {}  # The copies of buffers, by their places.

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = [t.clone() if n in self._places else t for n, t in enumerate(tensors)]
        self.written = {n: given[n] for n in self._places if not given[n].requires_grad}
        return self._kernel(*given)


def _with_values_of(kernel: _Sparing, plain: Flat, tensors: Sequence[Tensor]) -> list[Tensor]:
    with layers.outside(), torch.no_grad(), RandomState(tensors).again():
        values = kernel(*(layers.innermost_values(tensor).detach() for tensor in tensors))
    pairs = zip(values, plain(*tensors), strict=True)
    return [_overwrite(torch.empty_like(value).copy_(result), value) for value, result in pairs]


def _overwrite(tensor: Tensor, values: Tensor) -> Tensor:
    """Change the elements, and none of the derivatives."""
    with layers.outside():
        *_, target = transforms.layers(tensor)
        *_, source = transforms.layers(values)
        target.data.copy_(source.data)
    return tensor


def table(caller: str, references: Mapping[Any, Callable[..., Any]]) -> choices.References:
    """Key the references as `choices` does."""
    if not isinstance(references, Mapping):
        raise TypeError(
            f"{caller}: references must map kernels to plain functions, "
            f"got {type(references).__name__}."
        )
    found: dict[object, Callable[..., Any]] = {}
    for kernel, plain in references.items():
        check_callable(caller, "each reference", plain)
        if (key := _function_of(kernel) or observing.operator_name(kernel)) is None:
            raise TypeError(
                f"{caller}: each key of references must be an autograd.Function or a custom "
                f"operator, got {kernel!r}. For any other function, use nthgrad.with_reference."
            )
        found[key] = _reference(_name_of(kernel), key, plain)
    return found


@functools.lru_cache(256)
def _reference(name: str, key: object, plain: Callable[..., Any]) -> Reference:
    """A block in a training loop starts anew at each step, and need not compare anew."""
    return Reference(name, plain)


def _function_of(kernel: object) -> Any:
    owner = kernel.__self__ if getattr(kernel, "__name__", "") == "apply" else kernel  # type: ignore[attr-defined]
    return owner if inspect.isclass(owner) and issubclass(owner, torch.autograd.Function) else None


def _name_of(kernel: Any) -> str:
    named = _function_of(kernel) or kernel
    return observing.operator_name(kernel) or getattr(named, "__name__", type(named).__name__)


class _WithReference:
    def __init__(self, kernel: Any, plain: Callable[..., Any]) -> None:
        function = _function_of(kernel)
        self._kernel = function.apply if function else kernel
        self.__name__ = _name_of(kernel)
        self._reference = Reference(self.__name__, plain)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # A compiled graph has one plain backward.
            return self._kernel(*args, **kwargs)
        if isinstance(recorder := observing.operation_mode(), Recorder):
            return recorder.on_function(self, args, kwargs)
        if mode := observing.own_function_mode():
            return observing.show(mode, self, args, kwargs)
        return self._reference(self._kernel, args, kwargs)


def with_reference(kernel: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    """Return `kernel` with the derivatives of `plain`, at every order and in both modes.

    The kernel still gives the value and a plain backward pass. The first call that is
    differentiated compares the two functions' results and gradients, and raises if they disagree.

    Args:
        kernel: A function with a backward of its own, an `autograd.Function` or a custom operator.
        plain: The same function in plain PyTorch. Both take all their tensors as arguments.

    >>> class Cube(torch.autograd.Function):
    ...     @staticmethod
    ...     def forward(ctx, x):
    ...         ctx.slope = 3 * x.detach().numpy() ** 2
    ...         return torch.from_numpy(x.detach().numpy() ** 3)
    ...
    ...     @staticmethod
    ...     def backward(ctx, cotangent):
    ...         return cotangent * torch.from_numpy(ctx.slope)
    >>> cube = nthgrad.with_reference(Cube, lambda x: x**3)
    >>> torch.func.hessian(cube)(torch.tensor([2.0]))
    tensor([[[12.]]])
    """
    check_callable("with_reference", "kernel", kernel)
    check_callable("with_reference", "plain", plain)
    return _WithReference(kernel, plain)
