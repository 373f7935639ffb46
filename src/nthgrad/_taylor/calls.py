"""Python calls that mean more than the operators which they run."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nthgrad._core.private import dispatcher, entrances, lowering, observing
from nthgrad._implicit import attachment, root, values, watch
from nthgrad._taylor.carried import Carried, found_in, replaced
from nthgrad._taylor.jet import GIVEN_UP, Jet
from nthgrad._taylor.rules import fallback, roots, solutions
from nthgrad.attention._function import scaled_dot_product_attention

if TYPE_CHECKING:
    from nthgrad._taylor.walk import Walk

Taker = Callable[["Walk", Any, Any, Any], Any]


def _getter(name: str) -> Any:
    return getattr(Tensor, name).__get__


METADATA = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.is_floating_point}
METADATA |= {Tensor.__len__, *map(_getter, ["shape", "ndim", "dtype", "device", "layout"])}
RESHAPES = {Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.squeeze, Tensor.unsqueeze}
RESHAPES |= {torch.reshape, torch.flatten, torch.squeeze, torch.unsqueeze}
_CHANGING = {"__set__", "requires_grad_", "numpy", "__array__", "__dlpack__"}
# These families' public functions lead straight to their operators.
_LOWERED = "nthgrad.sampling.", "nthgrad.filtering.", "nthgrad.deformable.", "nthgrad.special."


def _on_values(walk: "Walk", func: Any, args: Any, kwargs: Any) -> Any:
    return walk.on_values(func, args, kwargs)


def _by(rule: Callable[..., Any]) -> Taker:
    def take(walk: "Walk", func: Any, args: Any, kwargs: Any) -> Any:
        def follow() -> Any:
            with torch.set_grad_enabled(walk.is_recording):
                results = rule(walk, func, *replaced((args, kwargs), Tensor, walk.operators.result))
            return replaced(results, Jet, lambda j: Carried.of(walk.operators.fresh(j, None), walk))

        if not torch.is_grad_enabled():
            return _refuse(walk, func)
        return walk.step(_with_autocast(func, args, kwargs), args, kwargs, True, follow)

    return take


def _with_autocast(func: Any, args: Any, kwargs: Any) -> Any:
    kind = found_in((args, kwargs), Tensor)[0].device.type
    if not (torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)):
        return func
    return torch.autocast(kind, torch.get_autocast_dtype(kind))(func)


def _of_root(walk: "Walk", attach: Any, args: Any, _: Any) -> Jet:
    def follow(function: Callable[..., Tensor], *jets: Jet | Tensor) -> Jet | Tensor:
        given = replaced(jets, Jet, lambda jet: Carried.of(walk.operators.fresh(jet, None), walk))
        with torch.enable_grad(), dispatcher.without_autocast():
            return walk.operators.result(walk.compose(function, given, {}))

    return roots.root(follow, attach, *args)


def _refuse(walk: "Walk", func: Any, *_: Any) -> Any:
    walk.give_up(f"it calls {getattr(func, '__name__', func)}")
    return GIVEN_UP


def _as(function: Callable[..., Any]) -> Taker:
    return lambda walk, _, args, kwargs: walk.compose(function, args, kwargs)


def _keep_tracking(walk: "Walk", func: Any, args: Any, kwargs: Any) -> Any:
    return args[0] if all((*args[1:], *kwargs.values())) else _refuse(walk, func)


def _linspace(start: Any, end: Any, steps: int, **options: Any) -> Tensor:
    ends = [each.detach() if isinstance(each, Tensor) else each for each in (start, end)]
    values = torch.linspace(ends[0], ends[1], steps, **options)
    if not values.is_floating_point():
        return values
    shares = torch.linspace(0, 1, steps, dtype=values.dtype, device=values.device)
    for given, fixed, share in zip((start, end), ends, (1 - shares, shares), strict=True):
        if isinstance(given, Tensor) and given.is_floating_point():
            values = values + (given - fixed).to(values) * share
    return values


def _logspace(start: Any, end: Any, steps: int, base: float = 10, **options: Any) -> Tensor:
    return torch.pow(base, _linspace(start, end, steps, **options))


# PyTorch takes tensors for their ends, and drops the derivatives.
FORMULAS: dict[Any, Callable[..., Tensor]] = {torch.linspace: _linspace, torch.logspace: _logspace}
_BY_JVPS = _by(lambda _, func, args, kwargs: fallback.by_jvps(func, *args, **kwargs))
_TAKERS: dict[Any, Taker] = {
    **dict.fromkeys(
        [Tensor.__repr__, Tensor.__format__, Tensor.tolist, values.compute], _on_values
    ),
    **dict.fromkeys([Tensor.requires_grad_, Tensor.requires_grad.__set__], _keep_tracking),  # type: ignore[attr-defined]
    **dict.fromkeys(
        [
            *(torch.autograd.grad, torch.autograd.backward, Tensor.backward, Tensor.register_hook),
            *(Tensor.retain_grad, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__),
            *(Tensor.data_ptr, Tensor.untyped_storage, Tensor.__deepcopy__, Tensor.__reduce_ex__),
            *(Tensor.data.__set__, *map(_getter, ["grad", "grad_fn"])),  # type: ignore[attr-defined]
        ],
        _refuse,
    ),
    **{function: _as(formula) for function, formula in FORMULAS.items()},
    _getter("requires_grad"): lambda *_: True,
    _getter("is_leaf"): lambda *_: False,
    _getter("data"): _as(Tensor.detach),
    scaled_dot_product_attention: _as(F.scaled_dot_product_attention),
    root._attach: _by(_of_root),
    attachment._attach: _by(solutions.attached),
}


def changed_by(func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> list[Tensor]:
    """Return those of a call's tensors that may not be the same afterwards."""
    name = getattr(func, "__name__", "")
    if name in _CHANGING:
        return tensors[:1]
    if name.endswith(("batch_norm", "instance_norm")):  # The running statistics.
        return [tensor for tensor in tensors if tensor.ndim == 1]
    return written_by(func, args, kwargs)


def written_by(func: Any, args: Any, kwargs: Any) -> list[Tensor]:
    return watch.written_by(getattr(func, "__name__", "").partition(".")[0], args, kwargs)


def hides_jets(func: Any, tensors: list[Tensor]) -> bool:
    """Whether a custom operator gets jets inside batches. Its own rule for those would run."""
    is_custom = isinstance(func, observing.OPERATOR_TYPES) and taken_whole(func) is _BY_JVPS
    return is_custom and any(isinstance(entrances.unbatched(t), Carried) for t in tensors)


def makes_buffers(operator: Any) -> bool:
    name = lowering.schema_of(operator).name
    return name.endswith("_like") or name.startswith("new_")


def taken_whole(func: Any) -> Taker | None:
    if func in _TAKERS:
        return _TAKERS[func]
    if isinstance(func, observing.OPERATOR_TYPES):
        return None if observing.namespace(func) in ("aten", "nthgrad") else _BY_JVPS
    if isinstance(getattr(func, "__self__", None), type) and func.__name__ == "apply":
        return _BY_JVPS
    home = getattr(func, "__globals__", {}).get("__name__", "torch.")
    return None if home.startswith(("torch.", *_LOWERED)) else _BY_JVPS
