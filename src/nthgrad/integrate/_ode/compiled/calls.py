"""Offering a call of `solve_ivp` or `solve_event` to the compiler."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nthgrad._compiled import choice, recording
from nthgrad._compiled.choice import Candidate
from nthgrad._compiled.recording import Proxy, is_ordinary
from nthgrad._core.private import transforms
from nthgrad._graphs.scalars import Refusal, require_small
from nthgrad._solvers.control import Control, Status
from nthgrad.integrate._ode import options as known
from nthgrad.integrate._ode.compiled.solvers import Inner, Outermost, require_form
from nthgrad.integrate._ode.stepping.tableaus import FIXED

_MOST_STATES = 64
_SCALAR = torch.Size()
_PLAIN = {"rtol", "atol", "norm", "max_step", "maxiter", "on_failure"}


@functools.lru_cache(maxsize=64, typed=True)
def _read(
    dtype: torch.dtype,
    method: str = "rk45",
    adjoint: bool = False,
    return_status: bool = False,
    derivatives: str | None = None,
    **options: Any,
) -> tuple[str, dict[str, float]]:
    """Return the method, and the numbers that a kernel reads."""
    is_fixed = method in FIXED
    ways = (
        None,
        None if is_fixed else "equations",
        *(() if method == known.STIFF else ("steps", "auto")),
    )
    if derivatives not in ways or options.keys() - _PLAIN:
        raise Refusal("its method or options are only for tensors")
    settings = Control.for_integrator("", known.METHODS, method, **options)
    get, limits = settings.get, torch.finfo(dtype)
    usual = known.usual_rtol(limits.eps)
    rtol = get("rtol", usual)
    if 0 < rtol < limits.eps or not (type(adjoint) is type(return_status) is bool):
        raise ValueError
    return method, {
        "rtol": rtol,
        "share": known.floor_share(rtol, limits.eps),
        "minds lulls": float(known.has_usual_tolerance(settings)),
        "max_step": get("max_step", 0.0),
        "maxiter": get("maxiter", known.MOST_FIXED_STEPS if is_fixed else known.MOST_STEPS),
        "endless maxiter": get("maxiter", known.ENDLESS_STEPS),
        "epsilon": limits.eps,
        "largest": limits.max,
        "coarseness": limits.eps / max(rtol, usual),
        **({} if get("atol") is None else {"atol 0": get("atol")}),
    }


class _State(NamedTuple):
    """y₀, and the options that go with it."""

    leaves: list[Tensor]
    structure: Any  # None for a single tensor.
    layouts: tuple[tuple[torch.Size, torch.dtype], ...]  # Of t, and of each leaf.
    size: int
    method: str
    settings: dict[str, float]
    atols: int

    @classmethod
    def of(cls, y0: Any, params: object, options: Mapping[str, Any]) -> "_State":
        leaves, structure = ([y0], None) if isinstance(y0, Tensor) else transforms.flatten(y0)
        if not (leaves and all(map(_is_taken, leaves)) and isinstance(params, tuple | list)):
            raise Refusal("y0 is not made of dense tensors on the CPU")
        layouts = [(leaf.shape, leaf.dtype) for leaf in leaves]
        dtype, size = layouts[0][1], sum(shape.numel() for shape, _ in layouts)
        if dtype not in (torch.float32, torch.float64) or any(
            s.numel() == 0 or d != dtype for s, d in layouts
        ):
            raise Refusal("y0 is not all float32 or all float64")
        require_small(size, _MOST_STATES)
        given = {name: value for name, value in options.items() if value is not None}
        try:
            each = (
                _each_atol(given["atol"], y0)
                if isinstance(given.get("atol"), Tensor | list | tuple)
                else {}
            )
            method, settings = _read(dtype, **(given | {"atol": 1.0} if each else given))
        except (TypeError, ValueError, RuntimeError):
            raise Refusal("its options are not valid") from None
        atols = len(each) or int("atol 0" in settings)
        return cls(
            leaves, structure, ((_SCALAR, dtype), *layouts), size, method, settings | each, atols
        )

    def assemble(self, leaves: Sequence[Tensor]) -> Any:
        return leaves[0] if self.structure is None else transforms.unflatten(leaves, self.structure)

    def take_apart(self, value: Any) -> Sequence[Tensor]:
        if self.structure is None:
            return [value]
        leaves, structure = transforms.flatten(value)
        is_flat = isinstance(value, tuple | list) and isinstance(
            self.assemble(self.leaves), tuple | list
        )
        if structure != self.structure and not is_flat:
            raise Refusal("its result does not have the form of y0")
        return leaves

    def unpack(self, vector: Tensor, *leading: int) -> Any:
        shapes = [shape for shape, _ in self.layouts[1:]]
        parts = [vector] if len(shapes) == 1 else vector.split([s.numel() for s in shapes], -1)
        return self.assemble(
            [part.view((*leading, *s)) for part, s in zip(parts, shapes, strict=True)]
        )

    def joined(self, value: Any, count: int) -> Tensor:
        return torch.cat([leaf.reshape(count, -1) for leaf in self.take_apart(value)], 1)

    def example(self, t: Tensor) -> Sequence[Tensor]:
        return t.detach().to(self.layouts[0][1]).reshape(()), *(
            leaf.detach() for leaf in self.leaves
        )


def _is_taken(tensor: object) -> bool:
    return type(tensor) is Proxy or is_ordinary(tensor)


def _each_atol(atol: Any, y0: Any) -> dict[str, float]:
    if not isinstance(y0, Tensor):
        raise Refusal("it has an atol for each of several tensors")
    numbers = torch.as_tensor(atol, dtype=torch.float64).expand(y0.shape).flatten().tolist()
    if not all(0 < number < math.inf for number in numbers):
        raise ValueError
    return {f"atol {place}": number for place, number in enumerate(numbers)}


def _times(ts: Any, ndim: int) -> Tensor:
    if not isinstance(ts, Tensor):
        numbers = ts if ndim and isinstance(ts, tuple | list) else [ts]
        if not all(type(each) is int or isinstance(each, float) for each in numbers):
            raise Refusal("its times are neither a tensor nor plain numbers")
        ts = torch.tensor(ts, dtype=torch.float64, device="cpu")
    if not _is_taken(ts) or ts.is_complex() or ts.ndim != ndim or (ndim and ts.shape[0] < 2):
        raise Refusal("its times are not a real tensor on the CPU, with two or more")
    result: Tensor = ts
    return result


def _split(found: Any, wants_status: bool) -> tuple[Any, Status | None]:
    return (found[0], found[1]) if wants_status else (found, None)


def solve_ivp(
    on_tensors: Callable[..., Any], fcn: Any, ts: Any, y0: Any, params: Any, options: dict[str, Any]
) -> Any:
    """`on_tensors` takes the other arguments."""
    if recorder := recording.thread.recorder:
        try:
            return _record_inner(recorder, on_tensors, fcn, ts, y0, params, options)
        except Refusal as refusal:
            recorder.give_up(refusal)

    def describe() -> Candidate:
        state, times = _State.of(y0, params, options), _times(ts, 1)
        count = times.shape[0]

        def function(t: Tensor, *leaves: Tensor) -> Sequence[Tensor]:
            return state.take_apart(fcn(t, state.assemble(leaves), *params))

        def again(function: Any, wants_status: bool, own: Sequence[Tensor]) -> Any:
            found = _again(
                on_tensors,
                state,
                options | {"return_status": wants_status},
                function,
                own[:-1],
                own[-1],
            )
            states, status = _split(found, wants_status)
            return state.joined(states, count), status

        return Candidate(
            Outermost("solve_ivp", state.method, state.atols, options["derivatives"] == "steps"),
            function,
            state.layouts,
            lambda: state.example(times[0]),
            [*state.leaves, times],
            state.settings | {"times": count},
            again,
            lambda out: state.unpack(out, count),
            (count, state.size),
        )

    wants_status = options["return_status"] is True
    return choice.solve(
        fcn, describe, wants_status, lambda: on_tensors(fcn, ts, y0, params, options)
    )


def _again(
    on_tensors: Callable[..., Any],
    state: _State,
    options: dict[str, Any],
    function: choice.Function,
    leaves: Sequence[Tensor],
    ts: Tensor,
) -> Any:
    def fcn(t: Tensor, y: Any) -> Any:
        return state.assemble(function(t, *state.take_apart(y)))

    return on_tensors(fcn, ts, state.assemble(leaves), (), options)


def _record_inner(
    recorder: recording.Recorder,
    on_tensors: Callable[..., Any],
    fcn: Any,
    ts: Any,
    y0: Any,
    params: Any,
    options: dict[str, Any],
) -> Any:
    state, times = _State.of(y0, params, options), _times(ts, 1)
    if recorder.is_inside or any(map(options.get, ("return_status", "on_failure", "derivatives"))):
        raise Refusal("it calls solve_ivp in a way that cannot run inside a kernel")
    recorder.is_inside = True
    t, *leaves = recorder.given(state.layouts)
    slopes = state.take_apart(fcn(t, state.assemble(leaves), *params))
    recorder.is_inside = False
    if recorder.refusal:
        raise Refusal(recorder.refusal)
    require_form([(slope.shape, slope.dtype) for slope in slopes], state.layouts[1:])
    empty = state._replace(leaves=[None] * len(leaves))  # type: ignore[list-item]

    def again(function: choice.Function, leaves: Sequence[Tensor], ts: Sequence[Tensor]) -> Any:
        return empty.take_apart(_again(on_tensors, empty, options, function, leaves, ts[0]))

    codes = map(recorder.code, (slopes, state.leaves, [times]))
    layouts = [(torch.Size((times.shape[0], *shape)), dtype) for shape, dtype in state.layouts[1:]]
    return state.assemble(
        recorder.step((Inner(state.method, state.settings, again), (), *codes), layouts)
    )


def solve_event(
    on_tensors: Callable[..., Any],
    result: Callable[[Tensor, Any], Any],
    fcn: Any,
    span: tuple[Any, Any],
    y0: Any,
    event: Any,
    params: Any,
    direction: int,
    options: dict[str, Any],
) -> Any:
    """`on_tensors` takes the arguments from `fcn` on. `result` joins the time and the state."""

    def describe() -> Candidate:
        state, (first, last) = _State.of(y0, params, options), (_times(t, 0) for t in span)

        def function(t: Tensor, *leaves: Tensor) -> Sequence[Tensor]:
            copies = state.assemble([leaf.clone() for leaf in leaves])  # fcn may overwrite them.
            slopes = state.take_apart(fcn(t.clone(), copies, *params))
            return *slopes, event(t, state.assemble(leaves))

        def again(function: Any, wants_status: bool, own: Sequence[Tensor]) -> Any:
            found = on_tensors(
                lambda t, y: state.assemble(function(t, *state.take_apart(y))[:-1]),
                own[-2:],
                state.assemble(own[:-2]),
                lambda t, y: function(t, *state.take_apart(y))[-1],
                (),
                direction,
                options | {"return_status": wants_status},
            )
            (t, y), status = _split(found, wants_status)
            return torch.cat([t.to(own[0].dtype).reshape(1, 1), state.joined(y, 1)], 1), status

        def finish(out: Tensor) -> Any:
            t, y = out.view(-1).split_with_sizes([1, state.size])
            return result(t.view(()), state.unpack(y))

        return Candidate(
            Outermost("solve_event", state.method, state.atols, options["derivatives"] == "steps"),
            function,
            state.layouts,
            lambda: state.example(first),
            [*state.leaves, first, last.detach()],
            state.settings | {"direction": direction},
            again,
            finish,
            (1, 1 + state.size),
        )

    arguments = fcn, span, y0, event, params, direction, options
    return choice.solve(
        fcn, describe, options["return_status"] is True, lambda: on_tensors(*arguments)
    )
