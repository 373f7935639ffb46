"""Fixed steps in a kernel. The same steps on a derivative's equation give the steps' derivative."""

import math
from collections.abc import Callable

from nthgrad._compiled.frame import WORD
from nthgrad._compiled.scope import Scope
from nthgrad._graphs.scalars import Refusal
from nthgrad._jit.llvm.values import Value
from nthgrad.integrate._ode.compiled.march import states_of
from nthgrad.integrate._ode.compiled.methods import Explicit
from nthgrad.integrate._ode.compiled.outputs import Goal
from nthgrad.integrate._ode.compiled.system import System
from nthgrad.integrate._ode.stepping import rules
from nthgrad.integrate._ode.stepping.tableaus import FIXED


def write(
    scope: Scope, system: System, method: str, setting: Callable[[str], Value], goal: Goal
) -> None:
    if system.switches:  # Rounding would decide on which side of one a stage lies.
        raise Refusal("it has jumps or kinks, and its steps are fixed")
    assert goal.times
    frame, (first, last), size = scope.frame, goal.times, len(system.y)
    scope, y = scope.hoisted(system.slopes, [system.t, *system.states]), states_of(frame, system)
    stepper, longest = Explicit(FIXED[method], scope, system, y), setting("max_step")
    cursor, row, t = frame.cell(first), frame.cell(goal.rows), frame.read(first)
    start, steps, span = frame.cell(t), frame.cell(0), goal.end - t
    y.fill(scope.each(system.starts))
    stepper.start(t, frame.mask(True))
    # On tensors the entries of a batch share their counts of steps.
    frame.unsure.add((longest > 0) & goal.are_own_times)
    frame.unsure.add(~(t.abs() * setting("coarseness") < span.abs()))
    starts = [system.partials.index(partial) * size for partial in goal.partials]
    with frame.repeat() as (_, leave):
        found = frame.row([y[start + i] for start in starts for i in range(size)])
        frame.unsure.add(~found.all(lambda i: found[i].abs() <= setting("largest")))
        frame.deliver(row.value, found)
        leave(cursor.value < last)
        cursor.set(cursor.value + WORD)
        row.set(row.value + found.count * WORD)
        low, high = start.value, frame.read(cursor.value)
        count = (-(rules.WHOLE_STEPS - (high - low).abs() / longest).floor()).where(longest > 0, 1)
        count, done = count.clamp_min(1), frame.cell(0)
        steps.set(steps.value + count)
        is_valid = ((high - low) * span >= 0) & ((high - low).abs() < math.inf)
        frame.unsure.add(~(is_valid & ((steps.value <= setting("maxiter")) | (longest <= 0))))
        with frame.repeat(is_long=True) as (_, leave_interval):
            leave_interval(lanes := (done.value < count) & ~frame.unsure.value)
            h = (high - low) / count
            stepper.attempt(low + done.value * h, h, lanes)
            y.compute(stepper.after.__getitem__, lanes)
            stepper.accept(h, lanes)
            done.set(done.value + 1)
        start.set(high)
    frame.iterations.set(steps.value)
