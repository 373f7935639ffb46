"""Choosing between a kernel and the tensor path, for one solve.

A function is compiled once tensors have done about as much work for it as that takes. The work is
counted in calls, and not in seconds, so that a program takes the same paths in every run.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from nthgrad._compiled import derivatives, recording
from nthgrad._compiled.derivatives import Declined, KernelCall
from nthgrad._compiled.program import Program, Solver, explain
from nthgrad._compiled.recording import Recorder
from nthgrad._compiled.tape import Layout, Player
from nthgrad._core import backends
from nthgrad._core.private import layers, proxies, transforms
from nthgrad._graphs.scalars import Refusal
from nthgrad._implicit.effort import Repaid, meter
from nthgrad._solvers.control import Status

_Result = TypeVar("_Result")
Function = Callable[..., Sequence[Tensor]]
# Takes a function, whether to return a status, and the solver's own inputs.
OnTensors = Callable[[Function, bool, Sequence[Tensor]], tuple[Tensor, Status | None]]

PATIENCE = 1.0  # Multiplies every price. Tests choose a path with 0 or infinity.
_LONGEST_PAUSE = 64  # Solves, before a function that was refused is recorded again.
_ENTRIES_PER_CALL = 100  # A batch of so many doubles the cost of a call.


class Candidate(NamedTuple):
    """A solve that might be compiled."""

    solver: Solver
    function: Function  # Takes and returns tensors.
    layouts: tuple[Layout, ...]  # Of its arguments.
    example: Callable[[], Sequence[Tensor]]
    own: Sequence[Tensor]  # The solver's inputs. The first has the result's dtype.
    settings: dict[str, Any]
    on_tensors: OnTensors
    finish: Callable[[Tensor], Any]  # Gives the results their form.
    shape: tuple[int, int]  # Of one entry's results: its times, and its size at each.
    batch: tuple[int, ...] = ()  # Of the function's first argument, and of `own`.


class _Account:
    """Of one function's code."""

    def __init__(self, code: Any) -> None:
        self.name = str(getattr(code, "co_qualname", None) or code.__qualname__)
        self.pause = self.next_pause = 0  # In solves.


_account = functools.lru_cache(maxsize=1024)(_Account)


def forget() -> None:
    """Start anew, as if nothing had been solved."""
    _account.cache_clear()
    recording.thread.forget()


def _code(function: Any) -> Any:
    while inner := getattr(function, "__wrapped__", None) or getattr(function, "func", None):
        function = inner
    return getattr(function, "__code__", None) or type(function)


def solve(
    fcn: object,
    describe: Callable[[], Candidate],
    wants_status: bool,
    on_tensors: Callable[[], Any],
) -> Any:
    """Return a kernel's result, or else `on_tensors()`.

    `describe` raises a `Refusal` for arguments that kernels do not take, bad ones included.
    """
    if recorder := recording.thread.recorder:
        recorder.give_up(Refusal("it calls a solver that cannot run inside a kernel"))
    if meter.depth or backends.choice.name not in ("auto", "cpu") or proxies.is_intercepted():
        return on_tensors()
    account = _account(_code(fcn))
    # Both runs of a checkpoint must save the same tensors, so earlier solves have no say there.
    may_wait = not transforms.saving_hooks()
    if account.pause and may_wait:
        account.pause -= 1
        return on_tensors()
    try:
        job = describe()
    except Refusal as refusal:
        explain(account.name, str(refusal))
        return on_tensors()
    try:
        program, recorder = _recorded(job, account.name)
        if PATIENCE and not program.is_compiled and (may_wait or math.isinf(PATIENCE)):
            try:
                return _metered(program, job, on_tensors)
            except Repaid:
                pass
        if account not in program.trusted:
            _require_same(recorder, _recorded(job, account.name)[1])
            program.trusted.add(account)
        with layers.without_saving_hooks():
            kernel = program.kernel(())
        if kernel:
            return _run(program, job, recorder, wants_status)
    except Refusal as refusal:
        explain(account.name, str(refusal))
        account.pause = account.next_pause
        account.next_pause = min(2 * account.pause + 1, _LONGEST_PAUSE)
    except Declined:
        explain(account.name, "the kernel could not vouch for this solve")
    return on_tensors()


def _recorded(job: Candidate, name: str) -> tuple[Program, Recorder]:
    recorder = Recorder()
    with layers.without_saving_hooks():
        recorder.record(job.function, job.layouts, job.example)
    programs, key = recorder.last.programs, (job.solver, job.batch)
    if key not in programs:
        layouts = [(tensor.shape, tensor.dtype) for tensor in recorder.inputs]
        programs[key] = Program(
            name, job.solver, recorder.last, layouts, len(recorder.numbers), job.batch
        )
    return programs[key], recorder


def _metered(program: Program, job: Candidate, on_tensors: Callable[[], _Result]) -> _Result:
    """Raise `Repaid`, at once or midway, when the work on tensors has reached the price."""
    weight = 1 + math.prod(job.batch) * proxies.mapped_entries() / _ENTRIES_PER_CALL
    price = job.solver.price * PATIENCE
    allowed = meter.left = (price - program.credit) / weight
    try:
        if program.credit >= price or (weight > 2 and allowed < job.solver.least_calls):
            raise Repaid
        explain(program.name, "too little work has been done with it so far")
        return on_tensors()
    finally:
        done = allowed - meter.left if meter.left < math.inf else 0
        program.credit += max(done, job.solver.least_calls) * weight
        meter.left = math.inf


def _require_same(first: Recorder, second: Recorder) -> None:
    """One call must stand for all. Python's and NumPy's random numbers would show only here."""

    def is_same(*pair: Tensor) -> bool:
        one, other = ([*transforms.layers(tensor)][-1] for tensor in pair)
        with proxies.Isolated():
            return one is other or torch.allclose(one, other, 0, 0, equal_nan=True)

    if not (
        first.last is second.last
        and repr(first.numbers) == repr(second.numbers)
        and all(map(is_same, first.inputs, second.inputs))
    ):
        raise Refusal("it does something else at each call")


def _run(program: Program, job: Candidate, recorder: Recorder, wants_status: bool) -> Any:
    inputs, entries = [*job.own, *recorder.inputs], math.prod(job.batch)
    varies, rank = [entries > 1] * len(job.own) + program.varies, len(job.batch)
    if entries > 1:
        inputs = [
            tensor.expand(*job.batch, *tensor.shape[rank:]).flatten(0, rank - 1)
            if is_varying and rank > 1
            else tensor
            for tensor, is_varying in zip(inputs, varies, strict=True)
        ]
    arguments = {f"number {place}": number for place, number in enumerate(recorder.numbers)}
    one = functools.partial(_one_entry, program, job.on_tensors, len(job.own), recorder.numbers)
    call = KernelCall(
        program, arguments | job.settings, one, varies, (entries, *job.shape), wants_status
    )
    out, *notes = call(*inputs)
    if not notes:
        return job.finish(out)
    columns = notes[0].view((*job.batch, -1)).unbind(-1)
    iterations = columns[derivatives.ITERATIONS].long()
    return job.finish(out), Status(
        columns[derivatives.CONVERGED] > 0,
        iterations.amax().expand(job.batch).clone(),
        columns[derivatives.RESIDUAL].to(out.dtype),
        columns[derivatives.COMPILED] > 0,
    )


def _one_entry(
    program: Program,
    on_tensors: OnTensors,
    count: int,
    numbers: Sequence[float],
    wants_status: bool,
    inputs: Sequence[Tensor],
) -> tuple[Tensor, Status | None]:
    """Solve on tensors, from the tape. It is played on a short batch of copies of the entry.

    The first `count` inputs are the solver's own.
    """
    batch = program.batch
    short = batch.short if math.prod(batch.shape) > 1 else ()

    def spread(tensor: Tensor) -> Tensor:
        return tensor.expand((*short, *tensor.shape)).contiguous()

    def function(*arguments: Tensor) -> Sequence[Tensor]:
        pairs = zip(inputs[count:], program.varies, strict=False)
        given = [spread(tensor) if is_varying else tensor for tensor, is_varying in pairs]
        player = Player(given, [*numbers], batch.lengths, [])
        results = player.play(program.steps, [spread(each).clone() for each in arguments])
        return [result[(0,) * len(short)] for result in results]

    return on_tensors(function, wants_status, inputs[:count])
