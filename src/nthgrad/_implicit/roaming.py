"""A closure that derivatives evaluate all over its domain, not only at one solution.

A function that reads no tensor's value runs the same operations everywhere, so one observation
finds all that it uses. One that does read a value may branch, and is watched at every evaluation.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._core import transforms
from nthgrad._implicit.calculus import is_continuous
from nthgrad._implicit.closure import Closure, changed
from nthgrad._implicit.root import wants_derivatives
from nthgrad._implicit.values import Values, compute
from nthgrad._implicit.watch import CallsAutograd, Use, Watch


class _Restart(Exception):
    """A batched tensor has turned up, which cannot be used below its `vmap`."""


class RoamingClosure(Closure):
    """Call `observe`. Then either `directly`, or `explore` with a task that calls `anywhere`."""

    def __init__(self, caller: str, function: Callable[..., Any], params: Sequence[Any] = ()):
        super().__init__(caller, function, params)
        self._found: dict[int, Tensor] | None = None  # New tensors, while exploring.
        self._is_differentiable = False
        self._has_one_branch = True  # As far as its uses of tensors show.
        self._witness: tuple[Values, list[Tensor]] | None = None  # A point, and the result there.

    def directly(self, *arguments: Tensor) -> Any:
        """Evaluate with its own tensors, for autograd to follow."""
        if self._calls_autograd:
            return self.now(arguments, self.tensors)
        return self._call(arguments, self._params)

    def explore(self, task: Callable[[list[Tensor]], Tensor], *observed: Tensor) -> Tensor:
        """Return `task(tensors)`, run again for as long as it finds more tensors."""
        self._is_differentiable = wants_derivatives(observed[0])
        if self._is_differentiable:
            self.require_substitution(*observed)
        while True:
            found = self._found = {}
            try:
                result = task(self.tensors)
            except (RuntimeError, _Restart):
                if not found:
                    raise
            finally:
                self._found = None
            if not found:
                break
            self._places |= {key: len(self._captured) + i for i, key in enumerate(found)}
            self._captured += found.values()
            self._tracked += [tensor.requires_grad for tensor in found.values()]
        if self._is_differentiable:
            compute(self._remember, *observed, *self.tensors)
        return result

    def anywhere(self, arguments: Sequence[Tensor], tensors: Sequence[Tensor]) -> Any:
        if not self._reads_values:
            if self._captured or self._calls_autograd:
                return self.later(arguments, tensors)
            return self._call(arguments, tensors)
        if self._is_rebound:
            return self._replay(arguments, tensors, self._by_position)[1]
        if torch.is_grad_enabled() or transforms.active() or transforms.tangents_flow():
            return self._on_any_branch(arguments, tensors)
        # Only values matter, so any graph behind the result leads to a tensor that was missed.
        with torch.enable_grad():
            result = self._on_any_branch(*([t.detach() for t in ts] for ts in (arguments, tensors)))
        leaves, structure = transforms.flatten(result)
        if not any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves):
            return result
        if self._is_differentiable and not self._found:
            raise self._hidden()
        detached = [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        return transforms.unflatten(detached, structure)

    def require_unchanged(self) -> None:
        """Evaluate at the observed point again, allowing for another order of rounding."""
        if self._witness is None:
            return
        point, expected = self._witness

        def job(_: Values) -> list[Tensor]:
            self._intact = False  # This call is then watched.
            results = self._at_observed(point)
            if self._is_rebound and not self._has_one_branch:
                raise changed(self.caller, "it uses other tensors")
            for new, old in zip(results, expected, strict=True):
                if is_continuous(old) and old.numel():
                    slack = torch.finfo(old.dtype).eps ** 0.5 * old.abs().nan_to_num(0, 0).amax()
                    if ((new - old).abs() > slack).any():
                        raise changed(self.caller, "its value is different")
            return []

        compute(job, torch.empty(0))

    def _remember(self, point: Values) -> list[Tensor]:
        self._witness = point, self._at_observed(point)
        return []

    def _at_observed(self, point: Values) -> list[Tensor]:
        count = len(self._shapes)
        lifted = point.lift(lambda _, *given: self.later(given[:count], given[count:]))
        return transforms.flatten(lifted(point.expanded(0)))[0]

    def _on_any_branch(self, arguments: Sequence[Tensor], tensors: Sequence[Tensor]) -> Any:
        strangers: dict[int, Tensor] = {}
        try:
            watch, result = self._attempt(arguments, tensors, strangers)
        finally:  # A stranger that belongs to a transform fails below it.
            if strangers:
                self._meet(strangers, arguments, tensors)
        if self._found is not None:
            self._has_one_branch &= len(watch.uses) == len(self._uses)
            self._has_one_branch = self._has_one_branch and self._refers_to_observed(watch)
        return result

    def _attempt(
        self, arguments: Sequence[Tensor], tensors: Sequence[Tensor], strangers: dict[int, Tensor]
    ) -> tuple[Watch, Any]:
        """Evaluate, and note the outside tensors that are not known yet."""

        def choose(captured: Sequence[Tensor], position: int, use: Use) -> Tensor:
            key = id(use.tensor)
            if key not in self._places and key not in (self._found or ()):
                strangers[key] = use.tensor
            return self._by_identity(captured, position, use)

        try:
            return self._replay(arguments, tensors, choose, discovering=True)
        except CallsAutograd:
            self._calls_autograd = True
        return self._replay(arguments, tensors, choose)

    def _meet(
        self, strangers: dict[int, Tensor], arguments: Sequence[Tensor], tensors: Sequence[Tensor]
    ) -> None:
        again: dict[
            int, Tensor
        ] = {}  # A tensor from `from_numpy` or `torch.func` is new each time.
        with contextlib.suppress(RuntimeError):
            self._attempt(arguments, tensors, again)
        lasting = {key: tensor for key, tensor in strangers.items() if key in again}
        if self._found is not None:
            self._found |= lasting
            cores = map(transforms.without_gradient_wrappers, lasting.values())
            if any(map(transforms.is_wrapped, cores)):
                raise _Restart
        elif any(map(is_continuous, lasting.values())):
            raise RuntimeError(
                f"{self.caller}: a derivative reached a branch of the function that uses a tensor "
                "which the value did not use. Pass that tensor in params."
            )
