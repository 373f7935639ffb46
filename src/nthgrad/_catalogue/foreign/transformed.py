"""A Function or a custom operator in forward mode, or under `torch.func`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nthgrad._catalogue.foreign import choices, refusal, rehearsal, tape
from nthgrad._catalogue.foreign.definition import Definition, as_tuple
from nthgrad._catalogue.foreign.rehearsal import Pass, Rehearsal
from nthgrad._catalogue.foreign.tape import Unfollowable, Value
from nthgrad._core.private import dispatcher, internals, layers, nodes, transforms
from nthgrad._core.randomness import RandomState


def call(definition: Definition, args: Sequence[Any]) -> Any:
    """Raises `Unfollowable` for a batch that the forward's tape cannot take."""
    moving = [isinstance(each, Tensor) and layers.moves(each) for each in args]
    with layers.outside():
        run = Rehearsal(definition, args, moving, is_real=True)
    targets, args = args, [t.clone() if n in run.dirty.values() else t for n, t in enumerate(args)]
    state = _Call(run, args)
    tensors = [each for each, slot in zip(args, run.inputs, strict=True) if slot]
    with torch.no_grad(), transforms.without_tangents():
        values, draws = state.values(args)
    found = iter(values)
    results = [next(found) if isinstance(r, Tensor) else r for r in as_tuple(run.result)]
    if values := [results[place] for place in state.places]:
        attached = transforms.apply(_Attach, state, *values, *draws, *tensors)
        for place, result in zip(state.places, attached, strict=True):
            results[place] = result
    for place, source in run.dirty.items():
        results[place] = targets[source].copy_(results[place])
    is_tuple = isinstance(run.result, tuple)
    run.result = None
    return (*results,) if is_tuple else results[0]


class _Call:
    """What all the levels of one call share."""

    def __init__(self, run: Rehearsal, args: Sequence[Any]) -> None:
        self.run, self.choices = run, choices.current()
        self.is_batched = any(layers.is_batched(t) for t in args if isinstance(t, Tensor))
        self.draws = run.draws if self.is_batched else []
        self.places = [place for place, flag in enumerate(run.is_differentiable) if flag]
        saved = {run.value_of(t) for t in run.context.saved() if t is not None}
        self.saved_places = [n for n in self.places if run.outputs[n] in saved]
        self._probe: tuple[Pass, list[Any]] | None = None

    def values(self, args: Sequence[Any]) -> tuple[list[Tensor], list[Tensor]]:
        """Return the outputs' values, and for a batch the random values that went into them."""
        run = self.run
        if not self.is_batched:
            return [t.detach() for t in as_tuple(run.result) if isinstance(t, Tensor)], []
        if run.obstacle or run.writes_outside:
            raise Unfollowable(run.obstacle or "it overwrites a tensor that it does not return")
        known = rehearsal.given_to(run.inputs, args)
        rehearsal.require_unbatched(run.decisions, known)
        tensors = [each for each in args if isinstance(each, Tensor)]
        draws = [tape.redraw(value, known, tensors) for value in self.draws]
        return tape.evaluate([*filter(None, run.outputs)], known), draws

    def known(self, recorded: Pass, saved: Sequence[Tensor]) -> dict[Value, Tensor | str]:
        remaining = iter(saved)
        outputs = {place: next(remaining) for place in self.saved_places}
        draws: dict[Value, Tensor | str] = {value: next(remaining) for value in self.draws}
        args = [slot and next(remaining) for slot in self.run.inputs]
        return self.run.known(recorded, args, outputs) | draws

    def apply_rule(self, saved: Sequence[Tensor], seeds: Sequence[Any], is_forward: bool) -> Any:
        """Return what the Function's own `jvp` or `backward` gives, with all its derivatives."""
        run, recorded = self.run, None
        full = run.with_zeros_for_inputs(seeds) if is_forward else run.with_zeros(seeds)
        is_batched = self.is_batched or any(map(layers.is_batched, tape.leaves(Tensor, seeds)))
        try:
            with layers.outside():
                recorded = run.record(full, is_real=True, is_forward=is_forward)
            replayed = run.replay(recorded, self.known(recorded, saved), full)
            if not self.draws:  # A batch draws anew.
                run.require_same(replayed, recorded.results)
            return replayed
        except (Unfollowable, RuntimeError) as cause:
            failure = refusal.because_of(run.definition.name, cause)
            if self.is_batched or (recorded is None and not isinstance(cause, Unfollowable)):
                raise failure if self.is_batched else cause from None
        with torch.no_grad(), transforms.without_tangents():
            is_done = recorded is not None and not is_batched
            results = recorded.results if recorded and is_done else run.run(full, is_forward)
        return refusal.as_last_derivative(results, [*saved, *seeds], failure)

    def transpose(self, saved: Sequence[Tensor], tangents: Sequence[Any]) -> list[Tensor | None]:
        """The backward is linear in the cotangents, and its transpose is the forward mode."""
        run = self.run
        try:
            recorded, seeds = self._probe = self._probe or self._record_probe(saved)
            known, places = self.known(recorded, saved), self.places
            moved = [
                place
                for place, (value, tangent) in enumerate(
                    zip(recorded.values, tangents, strict=False)
                )
                if value and tangent is not None
            ]

            def pull(*cotangents: Tensor) -> list[Tensor]:
                given = dict(enumerate(seeds)) | dict(zip(places, cotangents, strict=True))
                found: list[Any] = run.replay(recorded, known, [*given.values()])
                return [_fitted(found[place], tangents[place]) for place in moved]

            results = [torch.zeros_like(seeds[place]) for place in places]
            if moved:
                with layers.without_saving_hooks():
                    _, push, *_ = torch.func.vjp(pull, *results)
                results = push([tangents[place] for place in moved])
        except (Unfollowable, RuntimeError) as cause:
            raise refusal.because_of(run.definition.name, cause)  # noqa: B904  It has its cause.
        return [*map(dict(zip(places, results, strict=True)).get, range(len(seeds)))]

    def _record_probe(self, saved: Sequence[Tensor]) -> tuple[Pass, list[Any]]:
        run = self.run
        with layers.outside(), dispatcher.without_autocast(), RandomState(saved).again():
            seeds = run.with_zeros([None] * len(run.outputs))
            for place in self.places:
                seeds[place].normal_()
            recorded = run.record(seeds, is_real=False)
            with torch.no_grad():
                known = self.known(recorded, [*map(layers.innermost_values, saved)])
                known = {value: t for value, t in known.items() if value not in self.draws}
                # Scaling by a power of two rounds nothing.
                found = run.replay(recorded, known, tape.replaced(Tensor, lambda t: -t / 2, seeds))
                scaled = tape.replaced(Tensor, lambda t: -2 * t, found)
            run.require_same(
                scaled, recorded.results, "its backward is not linear in the cotangent"
            )
        return recorded._replace(results=[]), seeds


def _fitted(gradient: Tensor, like: Tensor) -> Tensor:
    """Do what autograd does to a gradient that is broadcast, or has another dtype."""
    gradient = gradient if like.is_complex() else gradient.real
    return gradient.sum_to_size(like.shape).to(like.device, like.dtype)


class _Attach(torch.autograd.Function):
    """Takes the differentiable outputs' values, the draws and the inputs. Returns the first."""

    generate_vmap_rule = True

    @staticmethod
    def forward(state: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        return (*(value.detach() for value in tensors[: len(state.places)]),)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.state = state = inputs[0]
        outputs = dict(zip(state.places, output, strict=True))
        saved = [*map(outputs.get, state.saved_places), *inputs[1 + len(output) :]]
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, state = ctx.saved_tensors, ctx.state
        run = state.run
        seeds = [
            *map(dict(zip(state.places, cotangents, strict=True)).get, range(len(run.outputs)))
        ]
        with state.choices.again():
            if state.is_batched or transforms.active() or transforms.derivatives_are_possible():
                found = state.apply_rule(saved, seeds, is_forward=False)
            else:
                found = run.run(run.with_zeros(seeds))
        if not nodes.pass_keeps_graph():
            ctx.state = None
        own = [gradient for gradient, slot in zip(found, run.inputs, strict=False) if slot]
        return *[None] * (1 + len(state.places) + len(state.draws)), *own

    @staticmethod
    def jvp(ctx: Any, _: None, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        state = ctx.state
        remaining = iter(given[len(state.places) + len(state.draws) :])
        tangents = [slot and next(remaining) for slot in state.run.inputs]
        with internals.nested_forward_mode(), state.choices.again():
            saved = [*map(layers.primal, ctx.saved_tensors)]
            if state.run.definition.jvp:
                found = state.apply_rule(saved, tangents, is_forward=True)
            else:
                found = state.transpose(saved, tangents)
            return (*(found[place] for place in state.places),)
