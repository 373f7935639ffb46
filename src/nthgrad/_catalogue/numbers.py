"""A tensor that is given where an operator takes a number, as t is in `torch.full((2,), t)`.

PyTorch refuses one that requires a gradient. If it has a tangent, or an outer transform follows it,
its value is read and the derivative is lost. That read looks just like the user's own `t.item()`,
so the Python call that is under way has to tell them apart.
"""

import dis
import functools
import inspect
from types import CodeType, FrameType, ModuleType
from typing import Any

from nthgrad._catalogue import routing
from nthgrad._core.private import dispatcher

_IN_BETWEEN = {__name__, routing.__name__, dispatcher.__name__}
_REFUSAL = (
    "nthgrad: {} takes a number, and got a tensor whose derivative it would drop. Write this step "
    "in arithmetic, as in `{}`, or detach the tensor if it is meant to be constant."
)


def read(call: routing.OperatorCall) -> Any:
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") in _IN_BETWEEN:
        frame = frame.f_back
    if frame and dispatcher.takes_numbers(name := _called_in(frame)):
        raise TypeError(_REFUSAL.format(name, "t * torch.ones(n)"))
    return call.proceed()


def read_ends(call: routing.OperatorCall) -> Any:
    """`linspace` also takes a tensor with a gradient, and strips any that its result is given."""
    dtype = call.kwargs.get("dtype")
    if dtype is None or dtype.is_floating_point or dtype.is_complex:
        raise TypeError(_REFUSAL.format(call.operator, "a + (b - a) * torch.linspace(0, 1, n)"))
    return call.proceed()


def below_autograd(operator: Any, resume: Any, args: Any, kwargs: Any) -> Any:
    """Outside `torch.func`, PyTorch starts a call of `linspace` there."""
    with dispatcher.with_autograd():
        routing.handle(read_ends, operator, lambda *_, **__: None, args, kwargs)
    return resume(*args, **kwargs)


def _called_in(frame: FrameType) -> str:
    """Return the name of the function or method that a frame is calling, if it may be PyTorch's."""
    variable, *attributes = _callee(frame.f_code, frame.f_lasti)
    value = frame.f_locals.get(variable, frame.f_globals.get(variable))
    while attributes and isinstance(value, ModuleType):
        value = getattr(value, attributes.pop(0), None)
    if attributes:
        return attributes[-1]
    is_foreign = not (getattr(value, "__module__", None) or "torch").startswith("torch")
    return "" if is_foreign else getattr(value, "__name__", "").partition(".")[0]


@functools.lru_cache(maxsize=1024)
def _callee(code: CodeType, offset: int) -> tuple[str, ...]:
    """Return ("a", "b", "c") for a call of `a.b.c`. Their loads start where the call does."""

    def start(instruction: dis.Instruction) -> object:
        return instruction.positions and instruction.positions[::2]

    *earlier, call = (each for each in dis.get_instructions(code) if each.offset <= offset)
    names = [""]
    for each in earlier if "CALL" in call.opname else ():
        if start(each) != start(call) or not isinstance(each.argval, str):
            continue
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            names.append(each.argval)
        elif each.opname.startswith(("LOAD_FAST", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")):
            names = [each.argval]
    return (*names,)
