"""`torch.func.functionalize` for this library's `autograd.Function`s.

PyTorch refuses them all, since one might write to its arguments. Ours never do, so the transform
has nothing to remove, and only needs stepping over.
"""

from typing import Any

from torch._C._functorch import TransformType
from torch._functorch.autograd_function import custom_function_call
from torch._subclasses.functional_tensor import FunctorchFunctionalizeAPI

_RULES: Any = custom_function_call.functorch_table
_for_others = _RULES[TransformType.Functionalize]


def _step_over(interpreter: Any, function: type, *operands: Any) -> Any:
    if not function.__module__.startswith("nthgrad."):
        return _for_others(interpreter, function, *operands)
    level: Any = FunctorchFunctionalizeAPI(interpreter)
    unwrapped = level.unwrap_tensors(operands)
    with level.redispatch_to_next():
        results = custom_function_call(function, *unwrapped)
    return level.wrap_tensors(results)


_RULES[TransformType.Functionalize] = _step_over
