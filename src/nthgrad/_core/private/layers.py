"""Taking tensors and code out of `torch.func`'s transforms and forward mode, and back in."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch._functorch import eager_transforms, pyfunctorch
from torch._functorch.vmap import vmap_increment_nesting
from torch.autograd import forward_ad

from nthgrad._core.private import internals, transforms

_C: Any = torch._C
_functorch = _C._functorch
_GRAD, _JVP, _VMAP = (getattr(_functorch.TransformType, name) for name in ("Grad", "Jvp", "Vmap"))
# Whether a tensor belongs to a transform that is over.
has_ended: Callable[[Tensor], bool] = _functorch.is_dead_tensor_wrapper


def _innermost() -> Any:
    return pyfunctorch.retrieve_current_functorch_interpreter() if transforms.active() else None


def _running() -> list[Any]:
    """Return the running transforms, outermost first."""
    return [*pyfunctorch.retrieve_all_functorch_interpreters()]


def innermost_is_vmap() -> bool:
    return transforms.active() and _innermost().key() == _VMAP


def any_is_reverse() -> bool:
    return any(each.key() == _GRAD for each in _running())


def any_is_vmap() -> bool:
    return transforms.active() and any(each.key() == _VMAP for each in _running())


def is_batched(tensor: Tensor) -> bool:
    layers = [*transforms.layers(tensor)]
    return any(map(_functorch.is_batchedtensor, layers)) or transforms.is_legacy_batched(layers[-1])


def moves(tensor: Tensor) -> bool:
    """Whether autograd, forward mode or a transform follows this very tensor."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return False
    if any(layer.requires_grad for layer in transforms.layers(tensor)):
        return True
    return has_tangent(tensor)


def has_tangent(tensor: Tensor) -> bool:
    """Whether forward mode follows this very tensor, at any level."""
    if forward_ad._current_level < 0:
        return False
    transform, tensor = _innermost(), alive(tensor)
    is_own = transform is None or transforms.level_of(tensor) == transform.level()
    may_have_one = is_own and (transform is None or transform.key() == _JVP)
    if may_have_one and _tangent(tensor) is not None:
        return True
    if transform is None:
        return False
    with transform.lower():
        return has_tangent(_functorch.get_unwrapped(tensor) if is_own else tensor)


def primal(tensor: Tensor) -> Tensor:
    """Drop the tangent that a `jvp` rule is working on, even if a `vmap` has started inside it."""
    if not innermost_is_vmap():
        return internals.primal(tensor)
    transform = _innermost()
    inside, axis = _functorch._unwrap_batched(tensor, level := transform.level())
    with transform.lower():
        inside = primal(inside)
    return inside if axis is None else cast(Tensor, _functorch._add_batch_dim(inside, axis, level))


def alive(tensor: Tensor) -> Tensor:
    """Remove the wrappers of transforms that have ended."""
    while has_ended(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def _tangent(tensor: Tensor) -> Tensor | None:
    if tensor.layout != torch.strided or transforms.is_legacy_batched(tensor):
        return None
    with forward_ad._set_fwd_grad_enabled(True):
        tangent: Tensor | None = forward_ad.unpack_dual(tensor).tangent
    return tangent


@contextmanager
def outside() -> Iterator[None]:
    """Run code as if no transform had started, and with no tangents."""
    with (
        pyfunctorch.temporarily_clear_interpreter_stack(),
        transforms.outside_legacy_vmap(),
        transforms.without_tangents(),
    ):
        yield


def innermost_values(tensor: Tensor) -> Tensor:
    """Return the plain tensor within, or the first entry of a batch. Call this `outside`."""
    if not is_batched(tensor):
        *_, plain = transforms.layers(tensor)
        return plain
    while transforms.is_legacy_batched(tensor):
        stacks = (torch._remove_batch_dim(tensor, level, 0, 0) for level in range(1, 64))
        tensor = next(stack for stack in stacks if len(stack))[0]
    return transforms.first_entry(tensor)


@contextmanager
def without_saving_hooks() -> Iterator[None]:
    """Hide the hooks that autograd saves tensors with, which `torch.func.vjp` refuses."""
    hidden = []
    while hooks := transforms.saving_hooks():
        hidden.append(hooks)
        _C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(hidden):
            _C._autograd._push_saved_tensors_default_hooks(*hooks)


class _Parts(NamedTuple):
    """What one level adds to a tensor. `primal` and `tangent` are plain, or parts again."""

    depth: int  # How many transforms run at that level. Plain forward mode has none.
    primal: Any
    tangent: Any = None
    batch_axis: int | None = None


def take_apart(tensor: Tensor) -> Any:
    """Return a tensor's plain values and tangents. No `grad` may be running."""
    transform, depth, tensor = _innermost(), len(_running()), alive(tensor)
    tangent = axis = None
    is_own = transform is None or transforms.level_of(tensor) == transform.level()
    if is_own and transform is not None and transform.key() == _VMAP:
        axis = _functorch.maybe_get_bdim(tensor)
    elif is_own and forward_ad._current_level >= 0:
        tangent = _tangent(tensor)
    if transform is None:
        return tensor if tangent is None else _Parts(0, forward_ad.unpack_dual(tensor)[0], tangent)
    level = transform.level()
    with transform.lower():
        primal, tangent = (
            t if t is None else take_apart(transforms.unwrapped_to(t, level - 1))
            for t in (tensor, tangent)
        )
    return _Parts(depth, primal, tangent, axis) if is_own else primal


def _put_together(parts: Any) -> Any:
    """Undo `take_apart` while the same transforms run."""
    if not isinstance(parts, _Parts):
        return parts
    if (transform := _innermost()) is None:
        return _joined(parts, 0, 0)
    depth = len(_running())
    with transform.lower():
        if parts.depth < depth:
            return _put_together(parts)
        parts = parts._replace(primal=_put_together(parts[1]), tangent=_put_together(parts[2]))
    return _joined(parts, depth, transform.level())


def on_plain_parts(change: Callable[[Any], Any], tree: Any) -> Any:
    """Have `change` replace a tuple of the plain values and tangents in a tree of tensors."""
    leaves, structure = transforms.flatten(tree)
    apart = [take_apart(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    parts, places = transforms.flatten(apart)
    with outside():
        parts = change((*parts,))
    return transforms.unflatten(map(_put_together, transforms.unflatten(parts, places)), structure)


def jvp(function: Callable[..., Any], primals: Sequence[Tensor], tangents: Sequence[Tensor]) -> Any:
    """Return the tangents of `torch.func.jvp`, which refuses to start within plain forward mode."""
    with ExitStack() as stack:
        if forward_ad._current_level >= 0:
            eager_transforms.JVP_NESTING += 1
            stack.callback(
                setattr, eager_transforms, "JVP_NESTING", eager_transforms.JVP_NESTING - 1
            )
        return torch.func.jvp(function, (*map(Tensor.clone, primals),), (*tangents,))[1]


class ForwardScope:
    """The running `jvp`s, `vmap`s and forward mode, to be started again after they have ended."""

    def __init__(self) -> None:
        self._has_duals = forward_ad._current_level >= 0
        self._starts: list[Callable[[], Any]] = [
            _vmap_like(each) if each.key() == _VMAP else eager_transforms.jvp_increment_nesting
            for each in _running()
        ]

    @staticmethod
    def is_possible() -> bool:
        return all(each.key() in (_JVP, _VMAP) for each in _running())

    @contextmanager
    def restarted(self, parts: Sequence[Any]) -> Iterator[list[Tensor]]:
        """Start the transforms again, and put the tensors together in them."""
        with ExitStack() as stack:
            stack.enter_context(outside())
            stack.enter_context(forward_ad._set_fwd_grad_enabled(True))
            if self._has_duals and forward_ad._current_level < 0:
                stack.enter_context(forward_ad.dual_level())
            built = [_joined(each, 0, 0) for each in parts]
            for depth, start in enumerate(self._starts, 1):
                level = stack.enter_context(start())
                built = [_joined(each, depth, level) for each in built]
            yield built


def _vmap_like(transform: Any) -> Callable[[], Any]:
    size, randomness = transform.batch_size(), transform.randomness()
    return lambda: vmap_increment_nesting(size, randomness)


def _joined(parts: Any, depth: int, level: int) -> Any:
    """Put together what belongs to the transform that has just started."""
    if not isinstance(parts, _Parts):
        return parts
    if parts.depth > depth:
        primal, tangent = (_joined(each, depth, level) for each in parts[1:3])
        return parts._replace(primal=primal, tangent=tangent)
    if parts.batch_axis is not None:
        return _functorch._add_batch_dim(parts.primal, parts.batch_axis, level)
    if parts.tangent is None:
        return _functorch._wrap_for_grad(parts.primal, level)
    return forward_ad.make_dual(parts.primal, parts.tangent)
