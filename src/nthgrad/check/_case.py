"""A check written down, for the command line to run."""

from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

from nthgrad._core.arguments import also_spelled, check_callable
from nthgrad.check import _arguments
from nthgrad.check._calling.subject import Function


@dataclass(frozen=True)
class Case:
    """An operator with its inputs. `nthgrad check FILE` runs every case that the file defines.

    Args:
        fn: A function or a module.
        inputs: As in `derivatives`, as are `modes`, `require` and `rtol`.
        reference: What `fn` must agree with, in float64 on the CPU. None means `fn` itself.
        order: Used unless the command gives `--order`.
        name: None takes the variable's name.

    >>> softmax = nthgrad.check.Case(torch.softmax, (torch.randn(3, 5), -1))
    """

    fn: Function
    inputs: Any
    _: KW_ONLY
    reference: Function | None = None
    order: int = 2
    modes: str | Iterable[str] = ("reverse", "forward")
    require: str | Iterable[str] = ()
    rtol: float | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        check_callable("Case", "fn", self.fn)
        if self.reference is not None:
            check_callable("Case", "reference", self.reference)
        _arguments.check_order("Case", self.order)
        _arguments.as_tolerance("Case", "rtol", self.rtol)
        if not isinstance(self.name, str | None):
            raise TypeError(f"Case: name must be a string, got {self.name!r}.")
        for field in ("modes", "require"):  # An iterator would be empty by the time the case runs.
            if isinstance(value := getattr(self, field), Iterator):
                object.__setattr__(self, field, tuple(value))
        chains = _arguments.chains(_arguments.as_modes("Case", self.modes), self.order)
        _arguments.as_required("Case", self.require, chains)

    @property
    def fcn(self) -> Function:
        """The operator, which the constructor also takes under this name."""
        return self.fn


Case.__init__ = also_spelled(fcn="fn")(Case.__init__)  # type: ignore[method-assign]
