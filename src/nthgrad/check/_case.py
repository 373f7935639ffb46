"""A check written down, for the command line to run."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from nthgrad._core.arguments import as_flag, check_callable
from nthgrad.check import _arguments
from nthgrad.check._calling.sizes import makes_inputs
from nthgrad.check._calling.subject import Function


@dataclass(frozen=True)
class Case:
    """An operator with its inputs. `nthgrad check FILE` runs every case that the file defines.

    Args:
        fcn: A function or a module.
        inputs: As in `derivatives`, as are `modes`, `require` and `rtol`.
        reference: What `fcn` must agree with, in float64 on the CPU. None means `fcn` itself.
        order: Used unless the command gives `--order`. For a kernel, 0 leaves out the backward.
        name: None takes the variable's name.
        kernel: Whether to run `kernel` in place of the other checks. It needs `reference`, and
            then `inputs` may be a function of sizes.
        allow: As in `derivatives`.
        sizes: As in `kernel`, as is `ranges`.

    >>> softmax = nthgrad.check.Case(torch.softmax, (torch.randn(3, 5), -1))
    """

    fcn: Function
    inputs: Any
    _: KW_ONLY
    reference: Function | None = None
    order: int = 2
    modes: str | Iterable[str] = ("reverse", "forward")
    require: str | Iterable[str] = ()
    rtol: float | None = None
    name: str | None = None
    kernel: bool = False
    allow: str | Iterable[str] = ()
    sizes: Mapping[str, Iterable[int]] | None = None
    ranges: str | Iterable[str] = _arguments.RANGES

    def __post_init__(self) -> None:
        check_callable("Case", "fcn", self.fcn)
        if self.reference is not None:
            check_callable("Case", "reference", self.reference)
        is_kernel = as_flag("Case", "kernel", self.kernel) or makes_inputs(self.inputs)
        _arguments.check_order("Case", self.order, lowest=0 if is_kernel else 1)
        _arguments.as_tolerance("Case", "rtol", self.rtol)
        if not isinstance(self.name, str | None):
            raise TypeError(f"Case: name must be a string, got {self.name!r}.")
        for field in ("modes", "require", "allow", "ranges"):  # An iterator would run out.
            if isinstance(value := getattr(self, field), Iterator):
                object.__setattr__(self, field, tuple(value))
        _arguments.as_allowed("Case", self.allow)
        _arguments.as_ranges("Case", self.ranges)
        if self.kernel and self.reference is None:
            raise TypeError("Case: reference must be callable with kernel=True, got None.")
        chains = _arguments.chains(_arguments.as_modes("Case", self.modes), self.order)
        _arguments.as_required("Case", self.require, chains)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of version 0.1 call the operator `fn`."""
        vars(self).update({"fcn" if key == "fn" else key: item for key, item in state.items()})
