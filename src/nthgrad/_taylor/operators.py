"""What becomes of one ATen operator on jets: a view, a write, a constant or a rule's result."""

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nthgrad._catalogue import squares
from nthgrad._catalogue.repairs import constants
from nthgrad._core.private import dispatcher, lowering, observing, transforms
from nthgrad._core.private.lowering import Schema
from nthgrad._implicit.calculus import is_continuous
from nthgrad._taylor import layouts, points
from nthgrad._taylor.carried import Carried, found_in, replaced
from nthgrad._taylor.jet import GIVEN_UP, Jet, Unfollowable, value_of
from nthgrad._taylor.lengths import Lengths
from nthgrad._taylor.memory import Buffers, Detached, Memory, Place, dense, nested_as
from nthgrad._taylor.rules import linear, table

if TYPE_CHECKING:
    from nthgrad._taylor.walk import Walk

_RETYPING = {"view_as_real", "view_as_complex", "_conj", "_neg_view"}


class Operators:
    def __init__(self, walk: "Walk", count: int, looks_aside: bool) -> None:
        self._walk, self._count = walk, count
        self.buffers, self.detached = Buffers(), Detached()
        self.lengths = Lengths(looks_aside)
        self.effects = 0  # Draws and writes that the tape cannot undo.

    def fresh(self, jet: Jet, run: int | None, strides: tuple[int, ...] = ()) -> Place:
        layout = dense(jet.shape, strides)
        if jet.dtype.is_complex or jet.stack.is_neg():  # The layout has no such flags.
            jet = jet.of(jet.stack.resolve_conj().resolve_neg())
        if run and strides:
            run = points.in_memory(run, self._count, layout)
        return Place(Memory(jet, layout, run), layout, jet)

    def held(self, tensor: Tensor) -> Place | Tensor:
        held = tensor.held if isinstance(tensor, Carried) else tensor
        if self._walk.nesting and isinstance(held, Tensor):
            return self._walk.nesting.ordinary(held)
        is_buffer = self.buffers and isinstance(held, Tensor) and self.buffers.holds(held)
        return self.buffers.place(held) if is_buffer else held  # type: ignore[arg-type]

    def result(self, tensor: Tensor) -> Jet | Tensor:
        return held.jet if isinstance(held := self.held(tensor), Place) else held

    def keeps_points_apart(self, tensor: Tensor) -> bool:
        """Whether the operators have shown that each row depends on its own point alone."""
        if self._count <= 1 or not isinstance(place := self.held(tensor), Place):
            return True
        return self.run_of(place) in (points.NO_POINT, place.jet.shape.numel() // self._count)

    def run_of(self, place: Place) -> int | None:
        if self._count <= 1 or 0 in place.view.shape:
            return points.NO_POINT
        run = place.memory.run
        return run and points.in_view(run, self._count, place.view)

    def run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Take and return hollow tensors."""
        schema, walk = lowering.schema_of(operator), self._walk
        tensors, is_on = found_in((args, kwargs), Tensor), torch.is_grad_enabled()
        has_jets = any(isinstance(getattr(each, "held", None), Place) for each in tensors)
        has_jets = has_jets or bool(self.buffers and any(map(self._is_buffer, tensors)))
        if (
            has_jets
            and schema.is_composite
            and not (is_on and table.takes_whole(schema, args, kwargs))
        ):
            return lowering.decompose(operator, args, kwargs)
        formula = has_jets and is_on and table.composition(schema, args, kwargs)
        is_recording = is_on and bool(formula or walk.is_recording)
        # A repair that sent this call has switched the repairs off, and a rule needs them.
        with walk.surroundings.brought_back(is_recording), dispatcher.passing(False):
            result = self._result(operator, schema, args, kwargs, has_jets, formula, is_on)
        if result is GIVEN_UP:
            return self.run(operator, args, kwargs)
        self.effects += _has_effect(operator)
        if schema.written and not formula and schema.written == schema.arguments[:1]:
            if torch.Tag.inplace_view in operator.tags and isinstance(args[0], Carried):
                args[0].held = result
                view = result.view if isinstance(result, Place) else lowering.geometry_of(result)
                lowering.reshape_hollow(args[0], view)
            return args[0] if isinstance(args[0], Tensor) else None  # A list is not returned.
        return replaced(result, (Place, Tensor), self.hollow)

    def _result(
        self,
        operator: Any,
        schema: Schema,
        args: Any,
        kwargs: Any,
        has_jets: bool,
        formula: Any,
        is_on: bool,
    ) -> Any:
        walk, has_effects = self._walk, formula and table.has_effects(schema, args, kwargs)

        def follow() -> Any:
            if formula:
                result = walk.compose(formula, args, kwargs)
                return result if has_effects else self._as_pytorch(result, operator, args, kwargs)
            given, named = replaced((args, kwargs), Tensor, self.held)
            act = self._on_jets if has_jets else _on_constants
            return act(operator, schema, given, named, is_on)

        if schema.written and is_on and (has_jets or walk.nesting):
            written = observing.written_by(operator, args, kwargs)
            walk.before_buffering([t for t in written if type(t) is Tensor and is_continuous(t)])
        if schema.written and not walk.nesting:
            targets = [*map(self.held, observing.written_by(operator, args, kwargs))]
            plain = [each for each in targets if isinstance(each, Tensor)]
            # A tensor that becomes a buffer keeps what it held before.
            becomes_buffer = has_jets and is_on and all(map(is_continuous, plain))
            if not becomes_buffer or any(map(self.detached.holds, plain)):
                walk.before_writing(plain)
            if walk.nesting:
                return GIVEN_UP
        # What a formula draws or updates stays off the tape, so only its operators are steps.
        if not has_jets or has_effects:
            return follow()
        return walk.step(operator, args, kwargs, is_on, follow)

    def _as_pytorch(self, result: Tensor, operator: Any, args: Any, kwargs: Any) -> Place | Tensor:
        """Give a formula's result the layout of the operator's."""
        if not isinstance(place := self.held(result), Place):
            return place
        strides = layouts.of_results(operator, *replaced((args, kwargs), Tensor, self.held))
        return self.fresh(place.jet, self.run_of(place), *strides[:1])

    def _is_buffer(self, tensor: Tensor) -> bool:
        return self.buffers.holds(getattr(tensor, "held", tensor))

    def hollow(self, held: Place | Tensor) -> Tensor:
        """ATen reads some integer tensors' memory without an operator, so those stay whole."""
        if isinstance(held, Carried):
            return held
        if isinstance(held, Tensor):
            is_held = is_continuous(held) or transforms.is_wrapped(held)
            if not is_held or held.layout != torch.strided:
                return held
        return Carried.of(held, self._walk)

    def _on_jets(self, operator: Any, schema: Schema, args: Any, kwargs: Any, is_on: bool) -> Any:
        if schema.written:
            return (self._write if is_on else self._write_value)(operator, schema, args, kwargs)
        if is_on and (cause := self._lost_slope(schema, args)):
            raise Unfollowable(cause)
        if not is_on or table.is_constant(schema):
            return self._on_values(operator, schema, args, kwargs)
        if schema.is_view and schema.name not in _RETYPING:
            return _view(operator, args, kwargs)
        results = self._by_rule(operator, schema, args, kwargs)
        if schema.is_view:
            args[0].memory.aliases.append(weakref.ref(results.memory))
            results.memory.aliases.append(weakref.ref(args[0].memory))
        return results

    def _lost_slope(self, schema: Schema, args: Any) -> str | None:
        """These operators are constants to a jet, but for the uses that this words."""
        if schema.name == "_local_scalar_dense":
            name = getattr(self._walk.lowered, "__name__", "").partition(".")[0]
            return (
                f"it gives {name} a tensor for a number" if dispatcher.takes_numbers(name) else None
            )
        if (schema.name, schema.overload) == ("view", "dtype"):
            is_kept = constants.keeps_numbers(args[0].jet.stack, args[1])
            return "it views a tensor with a dtype" if is_kept else None
        return None

    def _on_values(self, operator: Any, schema: Schema, args: Any, kwargs: Any) -> Any:
        source = args[0]
        args, kwargs = replaced((args, kwargs), Place, _laid_out)
        if not schema.is_view:
            return replaced(operator(*args, **kwargs), Tensor, _off_the_graph)
        copy = args[0].clone().detach() if schema.name == "detach" else args[0].clone()
        self.detached.note(copy, source)
        return copy if schema.name == "detach" else operator(copy, *args[1:], **kwargs)

    def _by_rule(self, operator: Any, schema: Schema, args: Any, kwargs: Any) -> Any:
        jets, named_jets = replaced((args, kwargs), Place, lambda place: place.jet)
        results = table.rule_for(operator)(operator, *jets, **named_jets)
        self.lengths.check(schema.name, jets, results)
        named = dict(zip(schema.arguments, schema.defaults, strict=True))
        named |= dict(zip(schema.arguments, jets, strict=False)) | named_jets
        sources = [
            (name, place)
            for name, argument in (*zip(schema.arguments, args, strict=False), *kwargs.items())
            for place in found_in(argument, Place)
        ]
        is_pointwise = torch.Tag.pointwise in operator.tags
        strides = iter(layouts.of_results(operator, args, kwargs))

        def placed(jet: Jet) -> Place:
            runs = {
                (run := self.run_of(place))
                and points.after(
                    schema.name,
                    is_pointwise,
                    named,
                    name,
                    run,
                    self._count,
                    (*place.jet.shape,),
                    (*jet.shape,),
                )
                for name, place in sources
            }
            return self.fresh(jet, points.joined(runs), next(strides, ()))

        return replaced(results, Jet, placed)

    def _write(self, operator: Any, schema: Schema, args: Any, kwargs: Any) -> Place | Tensor:
        twin = _functional_twin(operator)
        if twin is None or schema.written != schema.arguments[:1] or schema.name[-1] != "_":
            raise Unfollowable(f"it writes by {operator}")
        target, own = args[0], lowering.schema_of(twin)
        if torch.Tag.inplace_view in operator.tags:
            if not own.is_view or own.is_composite or table.is_constant(own):
                raise Unfollowable(f"it changes a tensor by {operator}")
            place: Place = _view(twin, args, kwargs)
            return place
        if isinstance(target, Tensor):
            if not is_continuous(target):
                self._on_values(operator, schema, args, kwargs)
                return target
            like = found_in((args, kwargs), Place)[0].jet
            args = replaced(
                args, Tensor, lambda t: t.clone() if t is target else t
            )  # A rule may save it.
        else:
            like = target.jet
        new = self._functional(twin, own, args, kwargs)
        run = self.run_of(new) if isinstance(new, Place) else points.NO_POINT
        place = target if isinstance(target, Place) else self.buffers.take(target, like)
        shape, dtype = place.view.shape, place.memory.jet.dtype
        stack = like.stack_for(new.jet if isinstance(new, Place) else new)
        if stack.shape[1:] != shape or not torch.can_cast(stack.dtype, dtype):
            raise Unfollowable(f"the result of {operator} does not fit its target")
        place.write(like.of(stack.to(dtype)))
        run = run and points.in_memory(run, self._count, place.view)
        place.memory.run = points.joined({run, place.memory.run})
        return place

    def _write_value(self, operator: Any, schema: Schema, args: Any, kwargs: Any) -> Place | Tensor:
        """Under `no_grad`, a write changes a tensor's value and leaves its derivatives."""
        if schema.written != schema.arguments[:1] or torch.Tag.inplace_view in operator.tags:
            raise Unfollowable(f"it writes by {operator} under no_grad")
        target: Place | Tensor = args[0]
        if isinstance(target, Tensor):
            self._on_values(operator, schema, args, kwargs)
            return target
        with torch.set_grad_enabled(self._walk.is_recording):
            value = target.jet.value.clone()
        self._on_values(operator, schema, (value, *args[1:]), kwargs)
        with torch.set_grad_enabled(self._walk.is_recording):
            target.write(target.jet.with_value(value))
        return target

    def _functional(self, twin: Any, schema: Schema, args: Any, kwargs: Any) -> Place | Tensor:
        """Return what an operator in place leaves in its target."""
        if schema.name in ("copy", "fill"):  # The target's old points do not count.
            args = (_value_of(args[0]), *args[1:])
        if not found_in((args, kwargs), Place):
            if schema.name == "copy":  # Its functional form has no derivative.
                return linear.copy(twin, *args)  # type: ignore[return-value]
            return twin(*args, **kwargs)  # type: ignore[no-any-return]
        if schema.is_composite or table.has_composition(schema):
            with torch.enable_grad():
                given = replaced((args, kwargs), Place, self.hollow)
                return self.held(self._walk.compose(twin, *given))
        return self._on_jets(twin, schema, args, kwargs, True)  # type: ignore[no-any-return]


@functools.cache
def _has_effect(operator: Any) -> bool:
    return not {torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view}.isdisjoint(operator.tags)


@functools.cache
def _functional_twin(operator: Any) -> Any:
    return next(iter(dispatcher.twins(operator, lowering.schema_of(operator).name[:-1])), None)


def _value_of(held: Place | Tensor) -> Tensor:
    return value_of(held.jet if isinstance(held, Place) else held)  # type: ignore[no-any-return]


def _laid_out(place: Place) -> Tensor:
    value, strides = place.jet.value, place.view.strides
    return nested_as(value, strides) if all(strides) else value.contiguous()


def _off_the_graph(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def _on_constants(
    operator: Callable[..., Any], schema: Schema, args: Any, kwargs: Any, _: bool
) -> Any:
    results = squares.as_sign(operator, args, kwargs)(*args, **kwargs)
    # A recurrent cell writes jets into such pieces, which do not know that they share memory.
    is_split = schema.name.startswith(("unsafe_chunk", "unsafe_split"))
    return [piece.clone() for piece in results] if is_split else results


def _view(operator: Any, args: Any, kwargs: Any) -> Any:
    source, *others = args
    views = lowering.geometry_after(operator, source.memory.layout, source.view, others, kwargs)
    jets = linear.viewed(operator, source.jet, views, *others, **kwargs)
    if not isinstance(views, list):
        return Place(source.memory, views, jets)
    return [Place(source.memory, *pair) for pair in zip(views, jets, strict=True)]
