"""A compiled solve, and its derivatives: each order's is the next order's kernel.

Results have the shape `(entries, times, partials, size)`. Each order multiplies the partials by the
number of elements that it is taken in. Entries that a kernel is unsure of go to the tensor path.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._compiled.program import Program, Wanted
from nthgrad._core.private import internals, peeling, proxies, transforms
from nthgrad._implicit.calculus import (
    alias,
    for_each,
    pullback,
    pushforward,
    recording_if_needed,
    restricted,
)
from nthgrad._solvers.control import Status

# Takes whether to return a status, and one entry's inputs, to its `(times, size)` and its status.
OnTensors = Callable[[bool, Sequence[Tensor]], tuple[Tensor, Status | None]]
# A larger table of derivatives must not be many times the solution, as a gradient is not.
_MOST_ELEMENTS, _MOST_FACTOR = 1 << 25, 16
ITERATIONS, RESIDUAL, CONVERGED, COMPILED = range(4)  # The columns of the notes.


class Declined(Exception):
    """The whole call must go to the tensor path."""


class KernelCall:
    """All but the tensors. Those that `varies` marks have a first axis for the entries."""

    wanted: Wanted = ()
    skipped: Tensor | None = None  # Entries whose derivatives have already gone to tensors.

    def __init__(
        self,
        program: Program,
        arguments: dict[str, Any],
        on_tensors: OnTensors,
        varies: Sequence[bool],
        shape: tuple[int, int, int],
        wants_status: bool,
    ) -> None:
        self.program, self.arguments, self.on_tensors = program, arguments, on_tensors
        self.varies, (self.entries, self.times, self.size) = varies, shape
        self.wants_status = wants_status
        self.unsure: list[Tensor] = []  # Gets a derivative's marks, from below every `vmap`.

    def changed(self, **changes: Any) -> KernelCall:
        call = KernelCall.__new__(KernelCall)
        call.__dict__ = self.__dict__ | changes
        return call

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        """Return the results and, for a value whose status is wanted, the notes."""
        if not (transforms.active() or internals.may_be_differentiated(inputs)):
            return self.run(inputs)
        results: Sequence[Tensor] = peeling.apply(_Solved, self, *inputs)
        return results

    def mapped(
        self, size: int, axes: Sequence[int | None], inputs: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        if not size:
            raise Declined
        flat, varies = [], []
        for tensor, axis, is_varying in zip(inputs, axes, self.varies, strict=True):
            if axis is not None:
                tensor = tensor.movedim(axis, 0) if axis else tensor
            elif is_varying:
                tensor = tensor.expand(size, *tensor.shape)
            if axis is not None and not is_varying and self.entries > 1:
                tensor = tensor.repeat_interleave(self.entries, 0)
            flat.append(tensor.flatten(0, 1) if is_varying else tensor)
            varies.append(is_varying or axis is not None)
        skipped = None if self.skipped is None else self.skipped.repeat(size)
        results = self.changed(varies=varies, entries=size * self.entries, skipped=skipped)(*flat)
        return [each.view(size, self.entries, *each.shape[1:]) for each in results]

    def run(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        kernel, dtype = self.program.kernel(self.wanted), inputs[0].dtype
        assert kernel
        shape = self.entries, self.times, kernel.partials, self.size
        partials = kernel.partials if kernel.picks is None else len(kernel.picks)
        if partials > _MOST_FACTOR and partials * shape[0] * shape[1] * shape[3] > _MOST_ELEMENTS:
            raise Declined
        has_notes = self.wants_status and not self.wanted
        notes = (
            torch.empty(self.entries, 2, dtype=torch.float64, device="cpu") if has_notes else None
        )
        out, has_unsure = self.program.run(
            kernel, self.arguments, inputs, self.varies, shape, notes
        )
        if notes is not None:
            notes = torch.cat([notes, torch.ones_like(notes)], 1)
        if has_unsure:
            unsure = out[:, 0, 0, 0].isnan()
            if unsure.all():
                raise Declined
            out[unsure] = 0
            if self.wanted:
                self.unsure.append(unsure)
            else:
                self._mend(out, notes, unsure.nonzero()[:, 0], inputs)
        out = out if kernel.picks is None else out.index_select(2, kernel.picks)
        out = out if dtype is torch.float64 else out.to(dtype)
        return (out,) if notes is None else (out, notes)

    def _mend(
        self, out: Tensor, notes: Tensor | None, entries: Tensor, inputs: Sequence[Tensor]
    ) -> None:
        """Where the caller wants an error, the whole call must come again to word it."""
        with torch.no_grad():
            try:
                found, status = self._mapped(lambda *x: self.on_tensors(True, x), entries, inputs)
            except (RuntimeError, ValueError):
                raise Declined from None
        if not (self.wants_status or status.converged.all()):
            raise Declined
        out[entries, :, 0] = found.double()
        if notes is not None:
            columns = status.iterations, status.residual, status.converged, status.compiled
            notes[entries] = torch.stack([each.double() for each in columns], 1)

    def _mapped(
        self, function: Callable[..., Any], entries: Tensor | None, inputs: Sequence[Tensor]
    ) -> Any:
        pairs = zip(inputs, self.varies, strict=True)
        given = [t[entries] if varies and entries is not None else t for t, varies in pairs]
        if not any(self.varies):
            return function(*given)[None]
        return torch.func.vmap(function, (*(0 if each else None for each in self.varies),))(*given)

    def by_tensors(self, entries: Tensor | None, *inputs: Tensor) -> Tensor:
        """Return this call's results for some entries, from the tensor path."""

        def value(*inputs: Tensor) -> Tensor:
            return self.on_tensors(self.wants_status, inputs)[0][:, None]

        function = value
        for places in self.wanted:
            function = functools.partial(_table, function, places)
        result: Tensor = self._mapped(function, entries, inputs)
        return result

    def slopes(
        self, places: Sequence[int], inputs: Sequence[Tensor], solution: Tensor
    ) -> tuple[Tensor | None, Tensor | None]:
        """Return the derivative in these inputs, and the entries for which it is not known.

        Its shape is `(entries, times, partials, elements, size)`. If nothing is known it is None,
        and so are the entries if that means all.
        """
        call = self.changed(wanted=(*self.wanted, (*places,)), unsure=[])
        if self.program.solver.needs_solution and not self.wanted:
            inputs, call.varies = [*inputs, solution.detach()], [*self.varies, self.entries > 1]
        try:
            table = call(*inputs)[0] if self.program.kernel(call.wanted) else None
        except Declined:
            table = None
        if table is None:
            return None, None if self.skipped is None else _places(~self.skipped)
        table = table.view(self.entries, self.times, solution.shape[2], -1, self.size)
        if not call.unsure:
            return table, None
        with proxies.Isolated():
            unsure = call.unsure[0].view(-1, self.entries).any(0)
            entries = _places(unsure if self.skipped is None else unsure & ~self.skipped)
        call.unsure[0] = unsure
        return table.masked_fill(unsure.view(-1, 1, 1, 1, 1), 0), entries


def _places(mask: Tensor) -> Tensor:
    return mask.nonzero()[:, 0]


def _table(function: Callable[..., Tensor], places: Sequence[int], *inputs: Tensor) -> Tensor:
    """Differentiate one entry's `(times, partials, size)` in each element of some inputs."""
    free = [inputs[place] for place in places]
    sizes = [tensor.numel() for tensor in free]

    def column(seed: Tensor) -> Tensor:
        seeds = [
            part.reshape(x.shape).to(x.dtype)
            for part, x in zip(seed.split(sizes), free, strict=True)
        ]
        return pushforward(restricted(function, inputs, places), free, seeds)[0]

    basis = torch.eye(sum(sizes), dtype=free[0].dtype, device="cpu")
    return for_each(column, basis).permute(1, 2, 0, 3).flatten(1, 2)


class _Solved(torch.autograd.Function):
    is_pure = True

    @staticmethod
    def forward(call: KernelCall, *inputs: Tensor) -> tuple[Tensor, ...]:
        return call.run(inputs)

    @staticmethod
    def setup_context(ctx: Any, arguments: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.call, saved = arguments[0], (output[0], *arguments[1:])
        internals.save(ctx, saved, saved)
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    @transforms.isolated
    def backward(ctx: Any, cotangent: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
        needed, (solution, *inputs) = ctx.needs_input_grad[1:], ctx.saved_tensors
        links = enumerate(ctx.next_functions)
        places = [n for n, (node, _) in links if needed[n] and internals.gradient_is_used(node)]
        gradients: list[Tensor | None] = [None] * len(inputs)
        if cotangent is None or not places:
            return None, *gradients
        call: KernelCall = _with_skipped(ctx.call)
        table, entries = call.slopes(places, inputs, solution)
        if table is not None:
            rows = (table * cotangent.unsqueeze(3)).sum((1, 2, 4))
            sizes = [inputs[n].numel() // (call.entries if call.varies[n] else 1) for n in places]
            for n, part in zip(places, rows.split_with_sizes(sizes, 1), strict=True):
                is_summed = call.entries > 1 and not call.varies[n]
                gradients[n] = (part.sum(0) if is_summed else part).reshape(inputs[n].shape)
        if table is None if entries is None else len(entries):
            inputs = [*map(alias, inputs)]  # Drops the wrappers of transforms that have ended.
            function = restricted(functools.partial(call.by_tensors, entries), inputs, places)
            pull = pullback(function, *(inputs[n] for n in places))[1]
            parts = pull(cotangent if entries is None else cotangent[entries])
            for n, part in zip(places, parts, strict=True):
                gradients[n] = part if (known := gradients[n]) is None else known + part
        return None, *gradients

    @staticmethod
    @transforms.isolated
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        call, given = (
            _with_skipped(ctx.call),
            {n: t for n, t in enumerate(tangents) if t is not None},
        )
        with internals.nested_forward_mode():
            solution, *inputs = map(internals.primal, ctx.saved_tensors)
            total, places = torch.zeros_like(solution), [*given]
            table, entries = call.slopes(places, inputs, solution) if given else (None, None)
            if table is not None:
                rows = [
                    t.reshape(call.entries if call.varies[n] else 1, -1) for n, t in given.items()
                ]
                seeds = torch.cat([row.expand(call.entries, -1).to(total.dtype) for row in rows], 1)
                total = (table * seeds[:, None, None, :, None]).sum(3)
            if given and (table is None if entries is None else len(entries)):
                function = restricted(functools.partial(call.by_tensors, entries), inputs, places)
                moves = [tangent.to(inputs[n].dtype) for n, tangent in given.items()]
                with recording_if_needed(*inputs, *moves):
                    (part,) = pushforward(function, [inputs[n] for n in places], moves)
                total = part if entries is None else total.index_add(0, entries, part)
        return (total, None) if call.wants_status and not call.wanted else (total,)

    @staticmethod
    def vmap(
        info: Any, axes: tuple[Any, ...], call: KernelCall, *inputs: Tensor
    ) -> tuple[Any, int]:
        return (*call.mapped(info.batch_size, axes[1:], inputs),), 0


def _with_skipped(call: KernelCall) -> KernelCall:
    """Add the entries that this call was unsure of, which `slopes` has masked."""
    if not call.unsure:
        return call
    with proxies.Isolated():
        unsure = call.unsure[0].repeat(call.entries // len(call.unsure[0]))
        return call.changed(skipped=unsure if call.skipped is None else unsure | call.skipped)
